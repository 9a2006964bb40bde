#!/usr/bin/env bash
# Runs cargo-deny on the dependencies, lints the fuzz targets, and tests `cargo install` from a git URL and from a path.
source .ci/lib.sh
install_apt_packages curl g++
install_conda_packages deny cargo-deny=0.19.0

cargo-deny --locked check licenses sources bans

cargo clippy --quiet --locked --features fuzzing --example fuzz -- -D warnings

# check_installed_binary INSTALL_ROOT
check_installed_binary() {
    local port
    port="$(find_free_port)"
    (cd "$TEMP_DIR" && exec "$1/bin/gpuwarden" --demo --listen "127.0.0.1:$port" 2>/dev/null) &
    wait_until 20 curl -fs --noproxy '*' "http://127.0.0.1:$port/readyz"
    [ "$(curl -fs --noproxy '*' "http://127.0.0.1:$port/metrics" | grep -c '^gpu_up.* 1$')" = 8 ] ||
        fail_check "$1/bin/gpuwarden --demo: expected 8 series with gpu_up = 1"
    curl -fs --noproxy '*' "http://127.0.0.1:$port/" | grep -c '<script>' >/dev/null ||
        fail_check "$1/bin/gpuwarden --demo: expected a <script> element in the status page"
    echo "installed $(basename "$1"), and it serves the demo"
}

# Use debug builds and one target directory to save time, since only the installation is under test.
install_command=(cargo install --quiet --locked --debug --target-dir "$TEMP_DIR/target")
"${install_command[@]}" --git "file://$PWD" --root "$TEMP_DIR/from-git"
check_installed_binary "$TEMP_DIR/from-git"

"${install_command[@]}" --path . --root "$TEMP_DIR/from-path"
check_installed_binary "$TEMP_DIR/from-path"
