# shellcheck shell=bash
# Functions for the checks of deploy/. Source this file after .ci/lib.sh.
install_apt_packages curl jq python3
# Prevent the binary from reading the host's kernel log.
export GPUWARDEN_HEALTH__KERNEL_LOG=/dev/null

# assert_equal DESCRIPTION EXPECTED ACTUAL
assert_equal() {
    [ "$2" = "$3" ] || fail_check "$1: expected [$2], found [$3]"
    echo "ok: $1"
}

# count_series METRIC_NAME CURL_ARGUMENT...: prints the number of series of METRIC_NAME in the response.
count_series() {
    curl -fsS "${@:2}" | grep -c "^$1{" || true
}

# create_debian_root DIRECTORY: creates a minimal Debian 12 root filesystem, with systemd installed.
create_debian_root() {
    local cached_root="$TOOLS_DIR/debian-root"
    if [ ! -d "$cached_root" ]; then
        install_apt_packages debootstrap
        debootstrap --variant=minbase --include=systemd,init-system-helpers bookworm \
            "$TEMP_DIR/debootstrap" >"$TEMP_DIR/debootstrap.log" ||
            fail_check "debootstrap failed: $(tail "$TEMP_DIR/debootstrap.log")"
        rm -f "$TEMP_DIR"/debootstrap/var/cache/apt/archives/*.deb
        mv "$TEMP_DIR/debootstrap" "$cached_root"
    fi
    cp -a "$cached_root" "$1"
}
