# shellcheck shell=bash
# The files and metadata common to the .deb and the RPM. Sourced by the build scripts and check-glibc.sh.

deploy_directory="$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")"

# get_package_version BINARY: prints the version with - replaced by ~, which dpkg and rpm sort as a
# pre-release.
get_package_version() { "$1" --version | cut -d' ' -f2 | tr - '~'; }

# get_required_glibc_version BINARY: prints the highest GLIBC_ symbol version. Non-numeric versions, such as
# ABI_DT_RELR, sort after numeric ones.
get_required_glibc_version() {
    LC_ALL=C readelf --version-info "$1" | sed -n 's/.*Name: GLIBC_\([^ ]*\).*/\1/p' | sort -V | tail -n 1
}

# shellcheck disable=SC2034
{
    summary="Prometheus exporter for GPUs that can correct clock drift"
    description="Serves the identity, health, activity and clocks of NVIDIA and AMD GPUs, and
the workloads on each. Optionally corrects clocks that drift from a policy."
}

# install_from_stdin PATH: writes stdin to PATH with mode 644, creating its parent directories.
install_from_stdin() { install -D -m 644 /dev/stdin "$1"; }

# install_files BINARY ROOT UNIT_DIRECTORY ZSH_DIRECTORY: installs the package's files under ROOT. The two
# directories are relative to ROOT, and depend on the distribution.
install_files() {
    local binary="$1" package_root="$2"
    local unit_directory="$2/$3" zsh_directory="$2/$4" share_directory="$2/usr/share"

    install -D "$binary" "$package_root/usr/bin/gpuwarden"
    install -D -m 644 -t "$package_root/etc/gpuwarden" "$deploy_directory/systemd/config.toml"
    install -D -m 644 -t "$unit_directory" "$deploy_directory"/systemd/*.service
    install -D "$deploy_directory/systemd/restart.sh" "$package_root/usr/libexec/gpuwarden/restart"
    install -D "$deploy_directory/systemd/before-removal.sh" "$package_root/usr/libexec/gpuwarden/before-removal"

    # These files are used at runtime, so they are not in /usr/share/doc, which minimal installations
    # exclude.
    install -D -m 644 -t "$share_directory/gpuwarden" "$deploy_directory/systemd/enforce.conf" \
        "$deploy_directory"/rules/gpuwarden{,.usage}.rules.yaml "$deploy_directory/rules/minimal-metrics.toml"
    cp -r "$deploy_directory/slurm" "$share_directory/gpuwarden/"
    chmod -R u=rwX,go=rX "$share_directory/gpuwarden/slurm"

    "$binary" man | gzip -9n | install_from_stdin "$share_directory/man/man1/gpuwarden.1.gz"
    "$binary" completions bash | install_from_stdin "$share_directory/bash-completion/completions/gpuwarden"
    "$binary" completions zsh | install_from_stdin "$zsh_directory/_gpuwarden"
    "$binary" completions fish | install_from_stdin "$share_directory/fish/vendor_completions.d/gpuwarden.fish"
}
