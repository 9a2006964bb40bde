#!/usr/bin/env bash
# Runs the formatter, the linter and the tests. Contributors run this check, so it must not require root.
source .ci/lib.sh

cargo fmt --all --check
cargo clippy --locked --all-targets -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps --document-private-items --lib
cargo test --locked --no-fail-fast

# Run the #[ignore] tests whose prerequisites (root, the AMD sysfs captures) are available.
if [ "$(id -u)" = 0 ]; then
    cargo test --locked --test black_box -- --ignored under_sudo
fi
captures_directory="$PWD/../shared/data/amd-sysfs"
if [ -d "$captures_directory" ]; then
    AMD_SYSFS_CAPTURES="$captures_directory:$captures_directory-odd" cargo test --locked --test black_box -- --ignored amd::captures
fi
