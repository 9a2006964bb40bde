# shellcheck shell=bash
# Installs a root file system with Slurm 26.05 in $SLURM_ROOT. Source this file after .ci/lib.sh.
# Only Debian unstable has that release, and it requires a newer C library than Debian 12's, so the packages are
# unpacked with all their dependencies. apt uses a temporary source list and state.
SLURM_ROOT="$TOOLS_DIR/slurm-root"
SLURM_ROOT_PACKAGES=(slurmctld slurmd slurm-client slurm-wlm-basic-plugins base-files bash dash coreutils grep sed)

unpack_slurm_root() {
    local apt_directory="$TEMP_DIR/apt" package_path
    local apt_command=(apt-get -qq -o "Dir::Etc::SourceList=$apt_directory/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$apt_directory/lists" -o "Dir::State::status=$apt_directory/status"
        -o "Dir::Cache=$apt_directory" -o APT::Sandbox::User=root -o Acquire::Languages=none)
    mkdir -p "$apt_directory"/{lists,archives}/partial
    touch "$apt_directory/status"
    echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian unstable main' \
        >"$apt_directory/sources.list"
    "${apt_command[@]}" update
    "${apt_command[@]}" install -y --download-only --no-install-recommends "${SLURM_ROOT_PACKAGES[@]}"
    rm -rf "$SLURM_ROOT"
    for package_path in "$apt_directory"/archives/*.deb; do dpkg -x "$package_path" "$SLURM_ROOT"; done
    echo "${SLURM_ROOT_PACKAGES[*]}" >"$SLURM_ROOT/requested-packages"
}

grep -qsxF "${SLURM_ROOT_PACKAGES[*]}" "$SLURM_ROOT/requested-packages" || unpack_slurm_root
