//! Black-box tests: they run the gpuwarden binary, with the real `nvml-wrapper`, on a fake NVML
//! library.

mod accounting;
mod amd;
mod cap_continuity;
mod caps;
mod config;
mod config_values;
mod dcgm;
mod dcgm_exporter;
mod diagnose;
mod docs;
mod enforcement;
mod fail_safe;
mod faults;
mod hand_over;
mod health;
mod holds;
mod http;
mod journal;
mod locks;
mod metric_filter;
mod monitoring;
mod otlp;
mod pod_labels;
mod power_budget;
mod profiles;
mod refresh;
mod restoring;
mod run;
mod selftest;
mod slurm;
mod stalls;
mod state_dir;
mod status;
#[path = "../support/mod.rs"]
mod support;
mod targets;
mod timeline;
mod tune;
mod unreadable_state;
mod workload_rules;
mod workloads;

use std::path::Path;

/// Asserts that `actual` equals the repository file at `relative_path`. `UPDATE_GOLDEN=1 cargo
/// test` rewrites the file.
#[track_caller]
fn assert_golden(relative_path: &str, actual: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(relative_path);
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&path, actual).unwrap();
    }
    let expected = std::fs::read_to_string(&path).unwrap();
    let first_difference =
        expected.lines().zip(actual.lines()).find(|(expected, actual)| expected != actual);
    assert!(
        expected == actual,
        "{relative_path} differs from the output at {first_difference:?}; update it with UPDATE_GOLDEN=1 cargo test"
    );
}
