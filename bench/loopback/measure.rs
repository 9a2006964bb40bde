//! Fake nodes for the release binary, and functions that measure its latency, CPU time and memory.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use gpuwarden_backends::sim::SimLoad;

use crate::support::{ServiceProcess, TestNode};

/// The number of repetitions of each timed command.
pub const SAMPLE_COUNT: usize = 5;

/// Creates a node with `gpu_count` busy GPUs and the default poll intervals.
pub fn create_benchmark_node(gpu_count: u32) -> TestNode {
    let mut node = TestNode::with_gpus(gpu_count);
    node.binary_path =
        node.binary_path.parent().unwrap().with_file_name("release").join("gpuwarden");
    for key in ["POLL__INTERVAL", "POLL__SLOW_INTERVAL", "POLL__HANG_TIMEOUT", "ENFORCE__WINDOW"] {
        node.set_option(key, "");
    }
    node.with_driver(|driver| driver.logs_calls = false);
    (0..gpu_count)
        .for_each(|gpu_number| node.with_model(gpu_number, |gpu| gpu.load = SimLoad::Busy));
    node
}

pub fn get_cpu_time(service: &ServiceProcess) -> Duration {
    nix::time::clock_getcpuclockid(service.get_pid()).unwrap().now().unwrap().into()
}

/// Reads the field `key` of `/proc/PID/status`, in MB.
pub fn read_memory_megabytes(service: &ServiceProcess, key: &str) -> f64 {
    let status = std::fs::read_to_string(service.get_proc_path("status")).unwrap();
    let kilobytes = status
        .lines()
        .find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    kilobytes.unwrap() * 1024.0 / 1e6
}

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn measure_milliseconds(operation: impl FnOnce()) -> f64 {
    let start_time = Instant::now();
    operation();
    start_time.elapsed().as_secs_f64() * 1e3
}

/// Requests `path` with gzip encoding, as Prometheus does, and reads the entire body.
pub fn fetch_path(service: &ServiceProcess, path: &str) {
    let mut response = service
        .agent
        .get(format!("{}{path}", service.url))
        .header("accept-encoding", "gzip")
        .call()
        .unwrap();
    assert_eq!(response.status(), 200);
    response.body_mut().read_to_vec().unwrap();
}

/// Runs `wrk` on `/metrics` and returns its throughput, latency and error lines. `wrk` prints
/// error lines only if errors occurred.
pub fn run_wrk(service: &ServiceProcess, encoding: &str, connection_count: u32) -> String {
    let options = [
        "-t1",
        &format!("-c{connection_count}"),
        "-d10s",
        "--latency",
        "-H",
        &format!("Accept-Encoding: {encoding}"),
    ];
    let output = Command::new("wrk")
        .args(options)
        .arg(format!("{}/metrics", service.url))
        .output()
        .expect("cannot run wrk");
    let report = String::from_utf8(output.stdout).unwrap();
    let is_summary_line = |line: &&str| {
        ["Requests/sec", "50%", "99%", "Socket errors", "Non-2xx"]
            .iter()
            .any(|prefix| line.trim().starts_with(prefix))
    };
    report
        .lines()
        .filter(is_summary_line)
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect::<Vec<_>>()
        .join(", ")
}
