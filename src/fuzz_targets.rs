//! The entry points of `fuzz/main.rs`. Each must return without a panic for any input, and within
//! bounded time and memory.

use std::{fs, path::Path};

use crate::{health::KernelLogRecord, metrics::read_counters_file, slurm::NodeGres};

/// Parses `input`. The second argument is a directory for temporary files.
pub type FuzzTarget = fn(&[u8], &Path);

/// The name and entry point of each target.
pub const FUZZ_TARGETS: [(&str, FuzzTarget); 5] = [
    ("kernel_log", parse_kernel_log),
    ("gres", parse_gres),
    ("counters", parse_counters),
    ("gpu_metrics", |input, _| gpuwarden_backends::amd::exercise_metrics_parser(input)),
    ("targets", scan_binary),
];

fn write_input(directory: &Path, name: &str, input: &[u8]) -> std::path::PathBuf {
    let path = directory.join(name);
    fs::write(&path, input).expect("cannot write the input");
    path
}

fn parse_kernel_log(input: &[u8], _: &Path) {
    if let Some(record) = KernelLogRecord::parse(&String::from_utf8_lossy(input)) {
        record.parse_message();
        record.get_anonymized_text();
    }
}

/// `input` is slurm.conf, a zero byte, and gres.conf.
fn parse_gres(input: &[u8], directory: &Path) {
    // An `Include` must not name a file outside `directory`.
    if input.contains(&b'/') && String::from_utf8_lossy(input).to_lowercase().contains("includ") {
        return;
    }
    let mut files = input.splitn(2, |byte| *byte == 0);
    let [slurm_conf, _] = ["slurm.conf", "gres.conf"]
        .map(|name| write_input(directory, name, files.next().unwrap_or_default()));
    if let Ok(gres) = NodeGres::read_from_config(&slurm_conf, directory, "n1") {
        let _ = gres.get_job_device(1);
    }
}

fn parse_counters(input: &[u8], directory: &Path) {
    let _ = read_counters_file(&write_input(directory, "counters.csv", input));
}

fn scan_binary(input: &[u8], directory: &Path) {
    let paths = ["input", "input.ptx"].map(|name| write_input(directory, name, input));
    for file in gpuwarden_code_targets::scan_paths(&paths).files {
        for name in ["sm_90", "gfx942"] {
            let target: gpuwarden_code_targets::GpuTarget = name.parse().expect("a valid target");
            target.check_compatibility(&file.contents);
        }
    }
}
