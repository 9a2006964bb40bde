#!/usr/bin/env bash
# build.sh BINARY OUTPUT_DIRECTORY: builds an RPM from a BINARY of the host's architecture, and prints its
# path. Requires rpmbuild, on any distribution. RPM_RELEASE is the release number, and defaults to 1.
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 BINARY OUTPUT_DIRECTORY" >&2; exit 2; }
binary="$(realpath "$1")"
output_directory="$2"
script_directory="$(dirname "$(realpath "$0")")"
# shellcheck source=deploy/release/files.sh
source "$script_directory/../release/files.sh"

umask 022
build_directory="$(mktemp -d)"
trap 'rm -rf "$build_directory"' EXIT
package_root="$build_directory/root"

install_files "$binary" "$package_root" usr/lib/systemd/system usr/share/zsh/site-functions
install_from_stdin "$package_root/usr/share/licenses/gpuwarden/LICENSE" <"$script_directory/../../LICENSE"

# Generate the %files list: every file, and only the directories that are specific to gpuwarden.
find "$package_root" -mindepth 1 -type d -printf '%%dir /%P\n' -o -printf '/%P\n' | sed -E '
    \|^%dir |{ \|/gpuwarden|!d }
    s|^/etc/|%config(noreplace) &|
    s|^/usr/share/man/|%doc &|
    s|^/usr/share/licenses/|%license &|' >"$build_directory/files"

# Pass the multi-line description in an environment variable, since --define accepts only one line.
GPUWARDEN_DESCRIPTION="$description" rpmbuild -bb --quiet "$script_directory/gpuwarden.spec" \
    --define "_topdir $build_directory" --define "_dbpath $build_directory/database" \
    --define "gpuwarden_version $(get_package_version "$binary")" --define "gpuwarden_release ${RPM_RELEASE:-1}" \
    --define "gpuwarden_summary $summary" --define "gpuwarden_root $package_root" \
    --define "gpuwarden_files $build_directory/files" >&2

package="$(echo "$build_directory"/RPMS/*/*.rpm)"
install -D -m 644 -t "$output_directory" "$package"
echo "$output_directory/$(basename "$package")"
