#!/bin/sh
# unpack-glibc.sh ARCH ROOT: creates a root filesystem with only the libraries that the binary and NVML link
# against, and the CA certificates. It executes no ARCH binary, so cross-building requires no
# emulator.
set -eu
arch="$1" root="$2"

dpkg --add-architecture "$arch"
apt-get -qq update
cd "$(mktemp -d)"
chown _apt .
apt-get -qq download "base-files:$arch" "libc6:$arch" "libgcc-s1:$arch" "gcc-12-base:$arch"

# Vulnerability scanners read status.d in images that have no dpkg database.
mkdir -p "$root/var/lib/dpkg/status.d"
for package in *.deb; do
    dpkg-deb --extract "$package" "$root"
    dpkg-deb --field "$package" >"$root/var/lib/dpkg/status.d/${package%%_*}"
done

# OTLP over HTTPS needs the roots, but not the package's scripts.
apt-get -qq download ca-certificates
dpkg-deb --extract ca-certificates_*.deb certificates
mkdir -p "$root/etc/ssl/certs"
awk 1 certificates/usr/share/ca-certificates/mozilla/*.crt >"$root/etc/ssl/certs/ca-certificates.crt"
install -D -m 644 -t "$root/usr/share/doc/ca-certificates" certificates/usr/share/doc/ca-certificates/copyright

# Remove the unused character set converters, which account for most of the size of libc6.
rm -r "$root"/usr/lib/*/gconv
# NVIDIA's container toolkit runs the node's ldconfig on this root.
echo 'include /etc/ld.so.conf.d/*.conf' >"$root/etc/ld.so.conf"
printf '%s\n' root:x:0:0::/: nonroot:x:65532:65532::/: >"$root/etc/passwd"
printf '%s\n' root:x:0: nonroot:x:65532: >"$root/etc/group"
