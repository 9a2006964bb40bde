#!/usr/bin/env bash
# check-glibc.sh BINARY: fails if BINARY requires a library outside glibc, or a glibc newer than 2.28 (RHEL
# 8).
set -euo pipefail
[ $# -eq 1 ] || { echo "usage: $0 BINARY" >&2; exit 2; }
# shellcheck source=deploy/release/files.sh
source "$(dirname "$(realpath "$0")")/files.sh"
MAX_GLIBC_VERSION=2.28

dynamic_section="$(LC_ALL=C readelf --dynamic "$1")"
if grep -F '(NEEDED)' <<<"$dynamic_section" | grep -vE '\[(lib(c|m|dl|pthread|rt|util)|ld-linux[-a-z0-9]*)\.so' >&2; then
    echo "$1 requires the libraries listed above, which are not part of glibc" >&2
    exit 1
fi
required_version="$(get_required_glibc_version "$1")"
if ! printf '%s\n' "$required_version" $MAX_GLIBC_VERSION | sort -VC; then
    echo "$1 requires glibc $required_version, but RHEL 8 has $MAX_GLIBC_VERSION." \
        "Build it with deploy/release/build.sh." >&2
    exit 1
fi
echo "ok: the binary requires glibc $required_version and no other library"
