//! The driver reads that an HTTP request or a command triggers, at the default poll intervals.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant, UNIX_EPOCH},
};

use gpuwarden_backends::sim::SimLoad;

use crate::{
    support::{NvmlFault, Scrape, ServiceProcess, TestNode, nvml, wait_until, wait_until_equal},
    workloads::create_process,
};

const ENERGY_METRIC: &str = "gpu_energy_joules_total";
/// The documented limits of a refresh.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_STALE_AGE: Duration = Duration::from_secs(2);
const REFRESH_BURST_SIZE: usize = 4;
/// The allowed error when a reading is compared with the test's clock.
const TOLERANCE_SECONDS: f64 = 0.002;

fn create_busy_node(gpu_count: u32) -> TestNode {
    let mut node = TestNode::with_gpus(gpu_count);
    node.set_option("POLL__INTERVAL", "").set_option("POLL__SLOW_INTERVAL", "");
    for gpu_number in 0..gpu_count {
        node.start_energy_counter(gpu_number);
        node.with_model(gpu_number, |gpu| {
            gpu.load = SimLoad::PowerCapped;
            gpu.processes = vec![create_process(10, 1, 99)];
        });
    }
    node
}

/// A scrape with the start and end times of its request.
struct TimedScrape {
    scrape: Scrape,
    start_time: Instant,
    end_time: Instant,
}

/// Scrapes until a request completes within `REFRESH_TIMEOUT`, which a loaded machine can exceed.
fn scrape_within_timeout(service: &ServiceProcess) -> TimedScrape {
    wait_until(|| {
        let start_time = Instant::now();
        let scrape = service.scrape_metrics();
        let end_time = Instant::now();
        if end_time - start_time < REFRESH_TIMEOUT {
            return Ok(TimedScrape { scrape, start_time, end_time });
        }
        sleep(POLL_INTERVAL);
        Err("every scrape reached the refresh timeout".into())
    })
}

/// Asserts that `counter` increased by `rate` per second, within the timing bounds of the two
/// scrapes.
#[track_caller]
fn assert_rate(counter: &str, rate: f64, earlier: &TimedScrape, later: &TimedScrape) {
    let delta =
        later.scrape.get_value(counter).unwrap() - earlier.scrape.get_value(counter).unwrap();
    let min_seconds = (later.start_time - earlier.end_time).as_secs_f64() - TOLERANCE_SECONDS;
    let max_seconds = (later.end_time - earlier.start_time).as_secs_f64() + TOLERANCE_SECONDS;
    let expected = min_seconds * rate..=max_seconds * rate;
    assert!(expected.contains(&delta), "{counter} increased by {delta}, expected {expected:?}");
}

#[test]
fn irregular_scrapes_yield_exact_rates() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    sleep(Duration::from_millis(1300));
    let mut earlier = scrape_within_timeout(&service);
    let watts = earlier.scrape.get_value("gpu_power_watts").unwrap();
    let busy_ratio = earlier.scrape.get_value("gpu_activity_ratio unit=graphics").unwrap();
    for gap_milliseconds in [1100, 5300, 400, 2700] {
        sleep(Duration::from_millis(gap_milliseconds));
        let later = scrape_within_timeout(&service);
        assert_rate(ENERGY_METRIC, watts, &earlier, &later);
        assert_rate("gpu_unallocated_energy_joules_total", watts, &earlier, &later);
        assert_rate("gpu_busy_seconds_total", busy_ratio, &earlier, &later);
        assert_rate("gpu_activity_seconds_total unit=graphics", busy_ratio, &earlier, &later);
        earlier = later;
    }
}

#[test]
fn first_scrape_reflects_ended_load() {
    let node = create_busy_node(2);
    let service = node.start_service(&[]);
    node.with_model(1, |gpu| {
        gpu.load = SimLoad::Idle;
        gpu.processes.clear();
    });
    let request_time = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let scrape = scrape_within_timeout(&service).scrape;
    scrape.assert_values(
        "gpu_utilization_ratio gpu=1 -> 0
         gpu_power_watts gpu=1 -> 70
         gpu_memory_used_bytes gpu=1 -> 0
         gpu_processes gpu=1 -> 0
         gpu_processes gpu=0 -> 1",
    );
    assert!(
        scrape.get_value("gpu_reading_timestamp_seconds gpu=1")
            > Some(request_time - TOLERANCE_SECONDS)
    );
}

#[test]
fn status_commands_do_not_starve_scrapes() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    for _ in 0..REFRESH_BURST_SIZE * 2 {
        node.run_command(&["status"]).assert_success();
    }
    let first = scrape_within_timeout(&service);
    let second = scrape_within_timeout(&service);
    assert!(second.scrape.get_value(ENERGY_METRIC) > first.scrape.get_value(ENERGY_METRIC));
}

#[test]
fn refresh_requests_are_rate_limited() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    let initial_count = node.count_calls(nvml::FIELD_ENERGY);
    let start_time = Instant::now();
    while start_time.elapsed() < POLL_INTERVAL * 3 {
        (0..10).for_each(|_| assert_eq!(service.fetch_path("/metrics").0, 200));
        node.run_command(&["status"]).assert_success();
    }
    let read_count = node.count_calls(nvml::FIELD_ENERGY) - initial_count;
    let max_count = REFRESH_BURST_SIZE + start_time.elapsed().as_secs() as usize;
    assert!((2..=max_count).contains(&read_count), "{read_count} reads, limit {max_count}");
}

#[test]
fn concurrent_scrapes_share_reads() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    let initial_count = node.count_calls(nvml::FIELD_ENERGY);
    node.inject_fault(0, "nvmlDeviceGetMemoryInfo_v2", NvmlFault::Hang);
    thread::scope(|scope| {
        for _ in 0..REFRESH_BURST_SIZE * 2 {
            scope.spawn(|| assert_eq!(service.fetch_path("/metrics").0, 200));
        }
    });
    node.clear_faults(0);
    wait_until_equal(|| node.count_calls(nvml::FIELD_ENERGY) > initial_count, true);
    service.assert_clean_shutdown();
    // One read was in progress, and one more serves the requests that arrived after its timeout.
    assert!(node.count_calls(nvml::FIELD_ENERGY) <= initial_count + 2);
}

#[test]
fn status_page_causes_no_slow_call() {
    let mut node = create_busy_node(1);
    let service = node.set_option("POLL__SLOW_INTERVAL", "1h").start_service(&[]);
    let count_slow_calls = || {
        [
            nvml::FIELD_ENERGY,
            "nvmlGpmMetricsGet",
            nvml::FIELD_HW_THERMAL_SLOWDOWN_TIME,
            "nvmlDeviceGetProcessUtilization",
        ]
        .map(|call| node.count_calls(call))
    };
    let initial_counts = count_slow_calls();
    let initial_fast_count = node.count_calls("nvmlDeviceGetMemoryInfo_v2");
    wait_until(|| {
        for path in ["/", "/api/v1/gpus", "/api/v1/events", "/api/v1/history", "/readyz"] {
            assert_eq!(service.fetch_path(path).0, 200, "{path}");
        }
        let fast_count = node.count_calls("nvmlDeviceGetMemoryInfo_v2") - initial_fast_count;
        (fast_count >= 3).then_some(()).ok_or(format!("{fast_count} reads of the fast group"))
    });
    assert_eq!(count_slow_calls(), initial_counts);
}

#[test]
fn blocked_gpu_has_no_stale_series() {
    let node = create_busy_node(2);
    let service = node.start_service(&[]);
    node.inject_fault(0, "*", NvmlFault::Hang);
    let scrape = service.wait_for_metric(&format!("{ENERGY_METRIC} gpu=0"), None);
    scrape.assert_values(
        "gpu_up gpu=0 -> 1
         gpu_health_state gpu=0 state=ok -> 1
         gpu_power_watts gpu=0 -> absent
         gpu_processes gpu=0 -> absent
         gpu_busy_seconds_total gpu=0 -> absent
         gpu_processes gpu=1 -> 1",
    );
    node.clear_faults(0);
    service.wait_for_metric("gpu_processes gpu=0", 1.0);
}

#[test]
fn blocked_gpu_does_not_delay_scrapes() {
    let node = create_busy_node(2);
    let service = node.start_service(&[]);
    node.inject_fault(0, "*", NvmlFault::Hang);
    service.scrape_metrics();
    let earlier = scrape_within_timeout(&service);
    sleep(POLL_INTERVAL);
    let watts = earlier.scrape.get_value("gpu_power_watts gpu=1").unwrap();
    assert_rate(
        &format!("{ENERGY_METRIC} gpu=1"),
        watts,
        &earlier,
        &scrape_within_timeout(&service),
    );
}

#[test]
fn energy_counter_is_monotonic_across_hand_over() {
    let mut node = create_busy_node(1);
    node.set_option("STANDBY", "true");
    let older_service = node.start_service(&[]);
    let newer_service = node.start_service(&[]);
    // Exhausts the rate limit, so that the first scrape after the hand-over may get no refresh.
    (0..REFRESH_BURST_SIZE * 2).for_each(|_| drop(newer_service.scrape_metrics()));
    let last_joules =
        scrape_within_timeout(&older_service).scrape.get_value(ENERGY_METRIC).unwrap();
    older_service.kill_process();
    let first_joules = wait_until(|| {
        newer_service
            .scrape_metrics()
            .get_value(ENERGY_METRIC)
            .ok_or("the newer service is still on standby".into())
    });
    assert!(
        first_joules >= last_joules,
        "energy decreased from {last_joules} J to {first_joules} J"
    );
}

#[test]
fn faults_are_detected_without_scrapes() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    node.inject_fault(0, nvml::FIELD_ECC_DBE_VOLATILE, NvmlFault::Value(1));
    service.wait_for_log("uncorrectable_memory");
}

#[test]
fn usage_is_recorded_without_scrapes() {
    let node = TestNode::with_gpus(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_7\n");
    let _service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.processes = vec![create_process(10, 1, 90)]);
    wait_until(|| {
        let json = std::fs::read(node.get_journal_path(0).with_file_name("usage.json"))
            .unwrap_or_default();
        let usage: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
        let seconds = usage["ledger"]["accounts"][0]["used"]["seconds"].as_f64();
        (seconds > Some(0.0)).then_some(()).ok_or(format!("job 7 has no usage: {usage}"))
    });
}

#[test]
fn slow_gpu_keeps_fast_readings_and_counters() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    node.inject_fault(0, "nvmlDeviceGetComputeRunningProcesses_v3", NvmlFault::DelayMs(400));
    let scrape = wait_until(|| {
        sleep(MAX_STALE_AGE + POLL_INTERVAL);
        let scrape = service.scrape_metrics();
        scrape
            .get_value("gpu_power_watts")
            .map(|_| scrape)
            .ok_or("gpu_power_watts is absent".into())
    });
    assert!(
        scrape.get_value(ENERGY_METRIC).is_some()
            && scrape.get_value("gpu_busy_seconds_total").is_some()
    );
    assert_eq!(scrape.get_value("gpu_activity_ratio unit=graphics"), None);
}

#[test]
fn cached_response_expires_at_max_stale_age() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    service.scrape_metrics();
    node.inject_fault(0, "*", NvmlFault::Hang);
    service.scrape_metrics();
    sleep(MAX_STALE_AGE);
    assert_eq!(service.scrape_metrics().get_value("gpu_power_watts"), None);
}

#[test]
fn rate_limited_status_gets_current_readings() {
    let node = create_busy_node(1);
    let service = node.start_service(&[]);
    (0..REFRESH_BURST_SIZE).for_each(|_| drop(service.scrape_metrics()));
    let initial_count = node.count_calls(nvml::FIELD_ENERGY);
    sleep(POLL_INTERVAL);
    node.run_command(&["status"]).assert_success();
    wait_until_equal(|| node.count_calls(nvml::FIELD_ENERGY), initial_count + 1);
}

#[test]
fn rate_limited_status_gets_current_settings() {
    const SETTING_CALL: &str = "nvmlDeviceGetApplicationsClock";
    let mut node = create_busy_node(1);
    let service = node.set_option("POLL__SLOW_INTERVAL", "1h").start_service(&[]);
    sleep(POLL_INTERVAL);
    (0..REFRESH_BURST_SIZE).for_each(|_| drop(service.scrape_metrics()));
    let initial_count = node.count_calls(SETTING_CALL);
    node.run_command(&["status"]).assert_success();
    wait_until_equal(|| node.count_calls(SETTING_CALL) > initial_count, true);
}
