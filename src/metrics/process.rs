//! This process's own metrics. The prometheus crate's collector reports CPU time in integer
//! seconds, which for this process would increase only about once in eight minutes.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use gpuwarden_device::{Metric, Samples};
use nix::{
    time::ClockId,
    unistd::{SysconfVar, sysconf},
};

pub(crate) struct ProcessMetrics {
    start_unix_seconds: f64,
}

impl ProcessMetrics {
    pub(crate) fn new() -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { start_unix_seconds: now.as_secs() as f64 }
    }

    pub(crate) fn append_samples(&self, samples: &mut Samples) {
        let cpu_time = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok().map(Duration::from);
        samples.add_value(
            Metric::ProcessCpu,
            cpu_time.map(|cpu_time| cpu_time.as_micros() as f64 / 1e6),
        );
        samples.add_value(Metric::ProcessStart, self.start_unix_seconds);
    }
}

/// Reads the resident set size. This function and `count_descriptors` read files, so they run once
/// per `poll.slow_interval` and never during a scrape.
pub(crate) fn read_resident_bytes() -> Option<f64> {
    let statm = fs::read_to_string("/proc/self/statm").ok()?;
    let page_count: f64 = statm.split(' ').nth(1)?.parse().ok()?;
    Some(page_count * sysconf(SysconfVar::PAGE_SIZE).ok()?? as f64)
}

pub(crate) fn count_descriptors() -> Option<f64> {
    // Exclude the descriptor that `read_dir` opens.
    Some(fs::read_dir("/proc/self/fd").ok()?.count() as f64 - 1.0)
}
