#!/usr/bin/env bash
# Usage: fuzz/run.sh TARGET SECONDS [SEED_DIRECTORY]...
set -euo pipefail
target="${1:?expected a target}" seconds="${2:?expected a duration in seconds}"
shift 2
root="$(realpath "$(dirname "$0")/..")"
output_directory="$root/target/fuzz"
host="$(rustc --print host-tuple)"

# With --target, the build scripts are not instrumented.
RUSTFLAGS="-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares" CARGO_PROFILE_DEV_OPT_LEVEL=1 \
    cargo build --manifest-path "$root/Cargo.toml" --locked --features fuzzing --example fuzz \
    --target "$host" --target-dir "$output_directory"

temporary_directory="$(mktemp -d -p /dev/shm)"
trap 'rm -r "$temporary_directory"' EXIT
mkdir -p "$output_directory/corpus/$target"
FUZZ_TARGET="$target" TMPDIR="$temporary_directory" "$output_directory/$host/debug/examples/fuzz" \
    -max_total_time="$seconds" -timeout=5 -rss_limit_mb=1024 -max_len=8192 -dict="$root/fuzz/tokens.dict" \
    -artifact_prefix="$output_directory/$target-" "$output_directory/corpus/$target" "$@"
