#!/usr/bin/env bash
# Builds a binary for the host's architecture that requires only glibc 2.28 (RHEL 8), and prints its path.
# Requires Rust 1.100, and Python with venv. Zig is the C compiler and linker, since it can target that
# glibc.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/../.."

venv_directory="${XDG_CACHE_HOME:-$HOME/.cache}/gpuwarden-release"
[ -x "$venv_directory/bin/pip" ] || python3 -m venv "$venv_directory"
pip_install=("$venv_directory/bin/pip" install -q --disable-pip-version-check)
# RHEL 8's pip does not support the platform tags of these wheels.
"${pip_install[@]}" 'pip>=21' >&2
"${pip_install[@]}" -r deploy/release/requirements.txt >&2

target="$(uname -m)-unknown-linux-gnu"
PATH="$venv_directory/bin:$PATH" cargo-zigbuild zigbuild --release --locked --target "$target.2.28" >&2
realpath "${CARGO_TARGET_DIR:-target}/$target/release/gpuwarden"
