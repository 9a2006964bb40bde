# shellcheck shell=bash
# Functions that every check sources. $GPUWARDEN is the binary under test, and $TEMP_DIR is a temporary
# directory. On exit, all background jobs are terminated and $TEMP_DIR is removed.
set -euo pipefail

TOOLS_DIR="${CI_TOOLS:-$HOME/.cache/gpuwarden-ci}"
TEMP_DIR="$(mktemp -d)"
NODE_MAJOR_VERSION=26
mkdir -p "$TOOLS_DIR"

release_resources() {
    jobs -p | xargs -r kill 2>/dev/null || true
    wait
    rm -rf "$TEMP_DIR"
}
trap release_resources EXIT

# fail_check MESSAGE...: prints MESSAGE to stderr and exits with status 1.
fail_check() {
    echo "FAILED: $*" >&2
    exit 1
}

# install_apt_packages PACKAGE...: installs Debian packages without starting their services.
install_apt_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    [ "$(id -u)" = 0 ] || fail_check "install these Debian packages, or run this check as root: $*"
    local apt_command=(apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt_command[@]}" update
    run_without_starting_services env DEBIAN_FRONTEND=noninteractive \
        "${apt_command[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# run_without_starting_services COMMAND...: runs COMMAND with a policy-rc.d that denies service starts.
# An existing policy-rc.d is used unchanged.
run_without_starting_services() {
    local policy_path=/usr/sbin/policy-rc.d exit_status=0
    if [ -e "$policy_path" ]; then
        "$@"
        return
    fi
    printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$policy_path"
    "$@" || exit_status=$?
    rm "$policy_path"
    return "$exit_status"
}

# install_conda_packages NAME PACKAGE...: installs conda-forge packages in $TOOLS_DIR/conda-NAME, and
# appends its bin directory to PATH. A cached environment is recreated if the PACKAGE list has changed.
install_conda_packages() {
    local prefix="$TOOLS_DIR/conda-$1"
    shift
    if ! grep -qsxF "$*" "$prefix/requested-packages"; then
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >/dev/null ||
            fail_check "micromamba cannot install $* in $prefix"
        echo "$*" >"$prefix/requested-packages"
    fi
    PATH="$PATH:$prefix/bin"
}

# install_nodejs: installs Node.js $NODE_MAJOR_VERSION and npm, and prepends them to PATH.
install_nodejs() {
    install_conda_packages node "nodejs=$NODE_MAJOR_VERSION"
    PATH="$TOOLS_DIR/conda-node/bin:$PATH"
    [[ $(node --version) == "v$NODE_MAJOR_VERSION".* && $(command -v npm) == "$TOOLS_DIR"/* ]] ||
        fail_check "expected Node.js $NODE_MAJOR_VERSION and npm in $TOOLS_DIR," \
            "found $(node --version) and $(command -v npm)"
}

# install_shellcheck: installs ShellCheck and prepends it to PATH, since Debian's version is older.
install_shellcheck() {
    install_conda_packages shellcheck shellcheck=0.11.0
    PATH="$TOOLS_DIR/conda-shellcheck/bin:$PATH"
}

# install_venv_module: installs Python's venv module, which Debian packages separately.
install_venv_module() {
    python3 -c 'import ensurepip' 2>/dev/null || install_apt_packages python3-venv
}

# install_pip_packages PACKAGE...: installs PyPI packages in a virtual environment, and prepends its
# bin directory to PATH.
install_pip_packages() {
    install_venv_module
    [ -d "$TOOLS_DIR/venv" ] || python3 -m venv "$TOOLS_DIR/venv"
    "$TOOLS_DIR/venv/bin/pip" install -q --disable-pip-version-check "$@"
    PATH="$TOOLS_DIR/venv/bin:$PATH"
}

find_free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# wait_until TIMEOUT_SECONDS COMMAND...: retries COMMAND until it succeeds, and fails the check on timeout.
wait_until() {
    local timeout_seconds=$1 deadline=$((SECONDS + $1))
    shift
    until "$@" >/dev/null 2>&1; do
        [ $SECONDS -lt $deadline ] || fail_check "timed out after $timeout_seconds s waiting for: $*"
        sleep 0.2
    done
}
