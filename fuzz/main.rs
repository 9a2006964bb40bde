//! Runs the target that `FUZZ_TARGET` names under libFuzzer. See `fuzz/README.md`.
#![no_main]

use std::{env, sync::LazyLock};

use gpuwarden::fuzz_targets::{FUZZ_TARGETS, FuzzTarget};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let expected_name = env::var("FUZZ_TARGET").unwrap_or_default();
    let target = FUZZ_TARGETS.iter().find(|(name, _)| *name == expected_name);
    target.unwrap_or_else(|| panic!("unknown FUZZ_TARGET {expected_name:?}")).1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input, &env::temp_dir()));
