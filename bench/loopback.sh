#!/bin/sh
# Runs bench/loopback against the release binary. The harness and the fake NVML use the dev profile, since
# the dev-dependencies would otherwise change the release binary that is measured.
set -eu
cd "$(dirname "$0")/.."
cargo build --release
cargo build --examples
cargo bench --profile dev --bench loopback -- "$@"
