#!/usr/bin/env bash
# Builds the .deb and the RPM, then installs, runs, upgrades and removes each in a minimal Debian 12 root
# filesystem: first in a chroot, then under systemd. That root has no GPU driver and no access to the host's
# /sys.
source .ci/lib.sh
source .ci/deploy/common.sh
source deploy/systemd/tests/lifecycle.sh
install_apt_packages binutils git lintian mount rpm

root="$TEMP_DIR/root"
# A command prefix, not a function, so that $! is the program's process ID and not a subshell's.
# shellcheck disable=SC2016
in_chroot=(unshare --mount sh -c 'mount -t proc proc "$0/proc" && exec chroot "$0" "$@"' "$root")
# shellcheck disable=SC2317,SC2329
systemctl() { fail_check "systemctl $* was called on the host: call it through in_chroot or run_on_node"; }

# build_package FORMAT: prints the package's file name.
build_package() {
    local package
    package="$("deploy/$1/build.sh" "$GPUWARDEN" "$TEMP_DIR/packages" 2>"$TEMP_DIR/build.log")" ||
        fail_check "deploy/$1/build.sh failed: $(cat "$TEMP_DIR/build.log")"
    basename "$package"
}

# prepare_root FORMAT: recreates $root, and sets $install_command, $upgrade_command and $remove_command.
prepare_root() {
    rm -rf "$root"
    create_debian_root "$root"
    cp "$TEMP_DIR"/packages/* "$root/tmp"
    if [ "$1" = deb ]; then
        # dpkg also runs the upgrade scripts when it reinstalls the same version.
        install_command=(dpkg --install "/tmp/$deb")
        upgrade_command=("${install_command[@]}")
        remove_command=(dpkg --purge gpuwarden)
    else
        "${in_chroot[@]}" sh -c 'apt-get -qq update && apt-get -qq install -y --no-install-recommends rpm' \
            >"$TEMP_DIR/apt.log" 2>&1 || fail_check "cannot install rpm in $root: $(tail "$TEMP_DIR/apt.log")"
        # Use --nodeps, since rpm does not read dpkg's database. check_rhel_8 verifies the dependencies.
        local rpm_command=(rpm --force-debian --upgrade --nodeps)
        install_command=("${rpm_command[@]}" "/tmp/$rpm")
        upgrade_command=("${rpm_command[@]}" "/tmp/$next_rpm")
        remove_command=(rpm --force-debian --erase gpuwarden)
    fi
}

check_files() {
    assert_equal "installing does not enable the service" disabled \
        "$("${in_chroot[@]}" systemctl --root / is-enabled gpuwarden || true)"
    assert_equal "the man page is installed" 1 \
        "$(zgrep -c '^\.TH gpuwarden 1' "$root/usr/share/man/man1/gpuwarden.1.gz")"
    # shellcheck disable=SC2016
    assert_equal "bash completes a command" check-config "$("${in_chroot[@]}" bash -c '
        source /usr/share/bash-completion/completions/gpuwarden
        COMP_WORDS=(gpuwarden che) COMP_CWORD=1 && _gpuwarden gpuwarden che gpuwarden
        echo "${COMPREPLY[@]}"')"
    diff -r deploy/slurm "$root/usr/share/gpuwarden/slurm"
    diff deploy/rules/gpuwarden.rules.yaml "$root/usr/share/gpuwarden/"
    assert_equal "the installed Slurm scripts are executable" \
        "$(cd deploy && find slurm -type f -executable | sort)" \
        "$(cd "$root/usr/share/gpuwarden" && find slurm -type f -executable | sort)"
}

# check_unit DESCRIPTION MAX_EXPOSURE_TENTHS: systemd-analyze verify exits with 0 on an unknown key, so any
# output is treated as a failure.
check_unit() {
    local unit_path=/lib/systemd/system/gpuwarden.service
    assert_equal "systemd-analyze verify passes $1" "" \
        "$("${in_chroot[@]}" systemd-analyze verify --man=no $unit_path gpuwarden-devices.service 2>&1 || echo failed)"
    "${in_chroot[@]}" systemd-analyze security --offline=true --threshold="$2" $unit_path | tail -n 1
    "${in_chroot[@]}" systemd-analyze security --offline=true --json=short $unit_path >"$TEMP_DIR/security.json"
    assert_equal "the service has read-only access to the kernel log" "CAP_SYSLOG ProtectKernelLogs /dev/kmsg:r" "$(jq -r '
        [(.[] | select(.set == false).name | scan("CAP_SYSLOG|ProtectKernelLogs")),
         (.[].description // "" | scan("/dev/kmsg:[rwm]*"))] | sort_by(startswith("/"), .) | join(" ")' "$TEMP_DIR/security.json")"
}

check_units() {
    check_unit "the unit" 28
    local drop_in_directory="$root/etc/systemd/system/gpuwarden.service.d"
    install -D -m 644 -t "$drop_in_directory" "$root/usr/share/gpuwarden/enforce.conf"
    check_unit "the unit with the drop-in" 31
    rm -r "$drop_in_directory"
}

check_config() {
    "${in_chroot[@]}" gpuwarden check-config | grep -F '(/etc/gpuwarden/config.toml). Enforcement is off' >/dev/null ||
        fail_check "check-config did not report /etc/gpuwarden/config.toml with enforcement off"
    sed -E 's/^#([a-z])/\1/; s/^# (\[\[|[a-z_]+ = )/\1/' deploy/systemd/config.toml >"$root/tmp/all.toml"
    "${in_chroot[@]}" gpuwarden --demo --config /tmp/all.toml check-config | grep -F 'rules: 1; power caps: 1.' >/dev/null ||
        fail_check "check-config did not report 1 rule and 1 power cap for the uncommented deploy/systemd/config.toml"
    echo "ok: the default config is read, and is valid with every setting uncommented"
}

# start_service FLAG...: runs as root with no capabilities, since the unit needs CAP_SYSLOG only for the
# kernel log.
start_service() {
    address="127.0.0.1:$(find_free_port)"
    "${in_chroot[@]}" setpriv --no-new-privs --bounding-set=-all --inh-caps=-all \
        gpuwarden --listen "$address" "$@" 2>"$TEMP_DIR/serve.log" &
    server_pid=$!
    wait_until 20 curl -fsS "http://$address/readyz"
}

stop_service() {
    kill "$server_pid"
    wait "$server_pid" || fail_check "the service exited with status $? on SIGTERM"
}

check_service() {
    start_service --demo
    assert_equal "the installed binary serves the demo" 8 "$(count_series gpu_up "http://$address/metrics")"
    kill -HUP "$server_pid"
    wait_until 10 grep -q "reloaded the policy" "$TEMP_DIR/serve.log"
    echo "ok: SIGHUP reloads the policy"
    stop_service

    start_service
    wait_until 10 compgen -G "$root/run/gpuwarden/boot-*/services/*.sock"
    assert_equal "a command run as root connects to a service that has no capabilities" Detached \
        "$("${in_chroot[@]}" gpuwarden detach | cut -d: -f1)"
    stop_service
}

check_upgrade_and_removal() {
    local config_path="$root/etc/gpuwarden/config.toml"
    cp -p "$config_path" "$TEMP_DIR/config.toml"
    echo '# edited' >>"$config_path"
    "${in_chroot[@]}" "${upgrade_command[@]}" >/dev/null
    assert_equal "an upgrade keeps an edited config" "# edited" "$(tail -n 1 "$config_path")"
    # Restore the original config, since rpm saves a modified one as .rpmsave on removal.
    cp -p "$TEMP_DIR/config.toml" "$config_path"

    "${in_chroot[@]}" systemctl --root / --quiet enable gpuwarden
    "${in_chroot[@]}" "${remove_command[@]}" >/dev/null
    assert_equal "removal leaves only the journal" "$root/run/gpuwarden" \
        "$(find "$root" -path "$root/tmp" -prune -o -name '*gpuwarden*' -print)"
}

# conda-forge's sysroot package contains glibc 2.28 from a RHEL 8 rebuild.
check_rhel_8() {
    local sysroot=sysroot_linux-aarch64 glibc_directory
    if [ "$(uname -m)" = x86_64 ]; then sysroot=sysroot_linux-64; fi
    install_conda_packages glibc $sysroot=2.28
    glibc_directory="$TOOLS_DIR/conda-glibc/$(uname -m)-conda-linux-gnu/sysroot/lib64"

    deploy/release/check-glibc.sh "$GPUWARDEN"
    assert_equal "the .deb depends only on glibc 2.28" "libc6 (>= 2.28)" \
        "$(dpkg-deb --field "$TEMP_DIR/packages/$deb" Depends)"
    {
        /usr/lib/rpm/elfdeps --provides "$glibc_directory"/*-2.28.so
        printf '%s\n' /bin/sh 'config(gpuwarden)' 'rtld(GNU_HASH)'
        # RHEL 8's rpm 4.14 provides these features.
        printf 'rpmlib(%s)\n' CompressedFileNames FileDigests PayloadFilesHavePrefix PayloadIsXz TildeInVersions
    } >"$TEMP_DIR/provided"
    rpm --dbpath "$TEMP_DIR/database" --query --package --requires "$TEMP_DIR/packages/$rpm" >"$TEMP_DIR/required"
    assert_equal "RHEL 8 provides every dependency of the RPM" "" \
        "$(cut -d' ' -f1 "$TEMP_DIR/required" | grep -vxFf "$TEMP_DIR/provided")"

    address="127.0.0.1:$(find_free_port)"
    "$glibc_directory/ld-2.28.so" --library-path "$glibc_directory" "$GPUWARDEN" --demo --listen "$address" 2>"$TEMP_DIR/serve.log" &
    server_pid=$!
    wait_until 20 curl -fsS "http://$address/readyz"
    assert_equal "the binary loads only glibc 2.28 libraries" "$(realpath "$glibc_directory")" \
        "$(grep -o '/.*\.so[.0-9]*$' "/proc/$server_pid/maps" | xargs dirname | sort -u)"
    assert_equal "the binary serves the demo with glibc 2.28" 8 "$(count_series gpu_up "http://$address/metrics")"
    stop_service
}

deb="$(build_package deb)"
rpm="$(build_package rpm)"
next_rpm="$(RPM_RELEASE=2 build_package rpm)"
lintian --allow-root --fail-on error,warning "$TEMP_DIR/packages/$deb"
echo "ok: lintian passes $deb"

for format in deb rpm; do
    echo "--- ${!format} ($(du -h --apparent-size "$TEMP_DIR/packages/${!format}" | cut -f1))"
    prepare_root $format
    "${in_chroot[@]}" "${install_command[@]}" >/dev/null
    check_files
    check_units
    check_config
    check_service
    check_upgrade_and_removal
    check_under_systemd
done

echo "--- RHEL 8"
check_rhel_8
