#!/usr/bin/env bash
# build.sh BINARY OUTPUT_DIRECTORY: builds a .deb from a BINARY of the host's architecture, and prints its
# path. Requires binutils. DEB_MAINTAINER is "Name <address>", and defaults to the last commit's author.
set -euo pipefail
[ $# -eq 2 ] || { echo "usage: $0 BINARY OUTPUT_DIRECTORY" >&2; exit 2; }
binary="$(realpath "$1")"
output_directory="$2"
script_directory="$(dirname "$(realpath "$0")")"
# shellcheck source=deploy/release/files.sh
source "$script_directory/../release/files.sh"
maintainer="${DEB_MAINTAINER:-$(git -C "$script_directory" log -1 --format='%an <%ae>')}"
version="$(get_package_version "$binary")"
arch="$(dpkg --print-architecture)"

umask 022
build_directory="$(mktemp -d)"
trap 'rm -rf "$build_directory"' EXIT
package_root="$build_directory/root"

install_files "$binary" "$package_root" lib/systemd/system usr/share/zsh/vendor-completions
install_from_stdin "$package_root/usr/share/doc/gpuwarden/copyright" <"$script_directory/copyright"
install_from_stdin "$package_root/usr/share/lintian/overrides/gpuwarden" <"$script_directory/lintian-overrides"
gzip -9n <<EOF | install_from_stdin "$package_root/usr/share/doc/gpuwarden/changelog.gz"
gpuwarden ($version) stable; urgency=medium

  * See CHANGELOG.md in the source.

 -- $maintainer  $(date -Ru -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")
EOF

# dpkg-shlibdeps would always require glibc 2.34, the version that merged libpthread into libc.
depends="libc6 (>= $(get_required_glibc_version "$binary"))"
if readelf --dynamic "$binary" | grep -F libgcc_s >/dev/null; then depends+=", libgcc-s1"; fi
indented_description="${description//$'\n'/$'\n' }"
install_from_stdin "$package_root/DEBIAN/control" <<EOF
Package: gpuwarden
Version: $version
Architecture: $arch
Maintainer: $maintainer
Installed-Size: $(du -sk --apparent-size "$package_root" | cut -f1)
Depends: $depends
Section: admin
Priority: optional
Description: $summary
 $indented_description
EOF
echo /etc/gpuwarden/config.toml | install_from_stdin "$package_root/DEBIAN/conffiles"
(cd "$package_root" && find lib usr -type f | sort | xargs md5sum) | install_from_stdin "$package_root/DEBIAN/md5sums"
install "$script_directory"/{postinst,prerm,postrm} "$package_root/DEBIAN"

mkdir -p "$output_directory"
package="$output_directory/gpuwarden_${version}_$arch.deb"
dpkg-deb --root-owner-group -Zxz --build "$package_root" "$package" >&2
echo "$package"
