//! Soak, load, scaling and command-latency benchmarks of the release binary, on loopback and the
//! fake NVML. `bench/loopback.sh [PART]...` builds and runs them. The load benchmarks require
//! `wrk`.

mod commands;
mod load;
mod measure;
mod soak;
#[allow(dead_code, unused_imports, reason = "only the black-box tests use some items")]
#[path = "../../tests/support/mod.rs"]
mod support;

const BENCHMARKS: [(&str, fn()); 9] = [
    ("polls", soak::run_poll_soak_test),
    ("reloads", soak::run_reload_soak_test),
    ("throughput", load::benchmark_throughput),
    ("routes", load::benchmark_routes),
    ("scaling", load::benchmark_scaling),
    ("attribution", load::benchmark_attribution),
    ("xids", load::benchmark_xids),
    ("enforcement", commands::benchmark_enforcement),
    ("commands", commands::benchmark_commands),
];

fn main() {
    let selected_names: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, run_benchmark) in BENCHMARKS.into_iter().filter(|(name, _)| {
        selected_names.is_empty() || selected_names.iter().any(|selected| selected == name)
    }) {
        println!("\n== {name}");
        run_benchmark();
    }
}
