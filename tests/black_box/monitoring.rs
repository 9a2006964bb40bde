//! The metrics that a healthy node exports, and the driver calls that produce them.

use std::io::Read;

use gpuwarden_backends::sim::{ApplicationClockSupport, SimLoad, SimProcess};

use crate::{
    assert_golden,
    support::{NvmlFault, Scrape, ServiceProcess, TestNode},
};

/// Masks the values that depend on timing.
pub fn mask_timing_values(text: &str) -> String {
    const TIMING_DEPENDENT_PREFIXES: [&str; 9] = [
        "gpu_reading_timestamp",
        "gpu_unallocated_",
        "gpu_activity_seconds",
        "gpu_busy_",
        "gpu_tensor_peak_seconds",
        "gpuwarden_poll_seconds",
        "gpuwarden_polls",
        "process_",
        "gpuwarden_build_info",
    ];
    let mask_line = |line: &str| match TIMING_DEPENDENT_PREFIXES
        .iter()
        .any(|prefix| line.starts_with(prefix))
    {
        true => format!(
            "{} 1\n",
            line.rsplit_once(' ').unwrap().0.replace(env!("CARGO_PKG_VERSION"), "VERSION")
        ),
        false => format!("{line}\n"),
    };
    text.lines().map(mask_line).collect()
}

pub fn create_busy_node_with_all_features() -> TestNode {
    let node = TestNode::with_gpus(1);
    node.with_gpu(0, |gpu| {
        gpu.nvlink_count = 3;
        gpu.fan_count = 2;
        gpu.model.load = SimLoad::PowerCapped;
        gpu.has_errors = true;
        gpu.fabric = (3, 0, 0x1aa);
        gpu.nvlink_states = [(1, 0)].into();
        gpu.pcie.generation = 4;
        gpu.pcie.width = 8;
        gpu.model.processes = vec![SimProcess {
            pid: 700,
            memory_bytes: 916_455_424,
            utilization_percent: 97,
            instance_id: None,
        }];
    });
    node.write_file("sys/bus/pci/devices/0000:18:00.0/numa_node", "1\n");
    node
}

/// Waits for the rate series. A rate needs two readings, so these series appear last.
pub fn wait_for_rates(service: &ServiceProcess) -> Scrape {
    service.wait_for_metric("gpu_nvlink_data_bytes_per_second direction=tx", 0.0)
}

#[test]
fn scrape_matches_golden_file() {
    let node = create_busy_node_with_all_features();
    assert_golden(
        "tests/data/scrape.prom",
        &mask_timing_values(&wait_for_rates(&node.start_service(&[])).text),
    );
}

#[test]
fn metrics_page_matches_declarations() {
    assert_golden("docs/metrics.md", &gpuwarden::metrics::render_reference_page().unwrap());
}

#[test]
fn read_only_modes_never_write() {
    let node = TestNode::with_gpus(2);
    node.write_config("[[enforce.rules]]\nsm = 1410\nmemory = 1593\npower_limit_watts = 500\n");
    for arguments in [&[][..], &["--enforce=dry-run"], &["--enforce=off"]] {
        let service = node.start_service(arguments);
        node.with_model(0, |gpu| {
            gpu.load = SimLoad::Busy;
            gpu.direct_values.sm = Some(1200);
            gpu.locks.sm = Some(900);
        });
        service.wait_for_metric("gpu_clock_drift_info gpu=0 setting=sm cause=foreign_lock", 1.0);
        service.assert_clean_shutdown();
    }
    for command in [
        &["status"][..],
        &["status", "--json"],
        &["check-config"],
        &["hold", "--for", "1s"],
        &["unhold"],
    ] {
        node.run_command(&[command, &["--enforce"]].concat()).assert_success();
    }
    assert_eq!(node.get_writes(), [""; 0]);
    let is_setter = |call: &&String| call.contains("DeviceSet") || call.contains("Reset");
    assert_eq!(node.get_calls().iter().find(is_setter), None);
}

#[test]
fn busy_time_is_integrated_from_every_source() {
    let node = TestNode::with_gpus(3);
    (0..3).for_each(|gpu_number| node.with_model(gpu_number, |gpu| gpu.load = SimLoad::Busy));
    // With the utilization fixed at zero, only GPM or the sample buffer can increase the counter.
    (0..2).for_each(|gpu_number| {
        node.inject_fault(gpu_number, "nvmlDeviceGetUtilizationRates", NvmlFault::Value(0))
    });
    node.inject_fault(1, "nvmlGpmQueryDeviceSupport", NvmlFault::Value(0));
    node.with_model(2, |gpu| {
        gpu.mig_devices = Some(vec![
            crate::workloads::create_mig_slice(1, "3g.40gb"),
            crate::workloads::create_mig_slice(2, "1g.10gb"),
        ]);
        gpu.processes = vec![SimProcess {
            pid: 7,
            memory_bytes: 1,
            utilization_percent: 0,
            instance_id: Some(2),
        }];
    });
    let service = node.start_service(&[]);
    for counter in [
        "gpu_busy_seconds_total gpu=0",
        "gpu_activity_seconds_total gpu=0 unit=tensor",
        "gpu_busy_seconds_total gpu=1",
        "gpu_mig_busy_seconds_total mig_instance=2",
    ] {
        crate::support::wait_until_equal(
            || service.scrape_metrics().get_value(counter) > Some(0.3),
            true,
        );
    }
    service.scrape_metrics().assert_values("gpu_mig_busy_seconds_total mig_instance=1 -> 0");
}

#[test]
fn changed_application_clock_is_drift() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    service
        .scrape_metrics()
        .assert_values("gpu_clock_last_drift_timestamp_seconds gpu=1 -> absent");
    node.with_model(1, |gpu| gpu.direct_values.sm = Some(1410));
    let scrape = service.wait_for_metric("gpu_clock_drifted gpu=1", 1.0);
    scrape.assert_values(
        "gpu_clock_drifted gpu=0 -> 0
         gpu_clock_applied_hertz gpu=1 clock=sm -> 1410e6
         gpu_clock_original_hertz gpu=1 clock=sm -> 1980e6
         gpu_clock_drift_info gpu=1 setting=sm cause=changed -> 1
         gpu_clock_changed gpu=1 -> 0",
    );
    assert!(scrape.get_value("gpu_clock_last_drift_timestamp_seconds gpu=1") > Some(1.7e9));
    node.with_model(1, |gpu| gpu.reset_settings());
    service.wait_for_metric("gpu_clock_drifted gpu=1", 0.0);
}

#[test]
fn changed_power_limit_is_drift() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    node.with_model(1, |gpu| gpu.direct_values.power_limit = Some(400_000));
    service
        .wait_for_metric("gpu_clock_drift_info gpu=1 setting=power_limit", 1.0)
        .assert_values("gpu_power_limit_applied_watts gpu=1 -> 400");
}

fn create_node_with_drift_after_shutdown() -> TestNode {
    let node = TestNode::with_gpus(1);
    node.start_service(&[]).assert_clean_shutdown();
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1410));
    node
}

#[test]
fn drift_persists_across_restart() {
    let node = create_node_with_drift_after_shutdown();
    node.start_service(&[])
        .scrape_metrics()
        .assert_values("gpu_clock_drifted -> 1\ngpu_clock_original_hertz clock=sm -> 1980e6");
}

#[test]
fn original_clock_is_recaptured_after_reboot() {
    let node = create_node_with_drift_after_shutdown();
    std::fs::rename(node.get_boot_directory(), node.get_path("state/boot-earlier")).unwrap();
    node.start_service(&[])
        .scrape_metrics()
        .assert_values("gpu_clock_drifted -> 0\ngpu_clock_original_hertz clock=sm -> 1410e6");
}

#[test]
fn monitoring_works_without_writable_state_dir() {
    let node = TestNode::with_gpus(1);
    node.write_file("state", "not a directory");
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1410));
    service
        .wait_for_metric("gpu_clock_drifted", 1.0)
        .assert_values("gpu_clock_original_hertz clock=sm -> 1980e6");
    assert_eq!(
        service.assert_clean_shutdown().matches("cannot persist original settings").count(),
        1
    );
}

#[test]
fn clock_range_replaces_missing_application_clock() {
    let node = TestNode::with_gpus(1);
    node.with_gpu(0, |gpu| {
        gpu.model.quirks.application_clocks = ApplicationClockSupport::Gone;
        gpu.has_idle_level = true;
        gpu.model.quirks.range_shows_lock = true;
    });
    let service = node.start_service(&[]);
    for load in [SimLoad::Busy, SimLoad::Idle] {
        node.with_model(0, |gpu| gpu.load = load);
        service.wait_for_polls(15).assert_values(
            "gpu_clock_applied_hertz clock=sm -> 1980e6
             gpu_clock_original_hertz clock=memory -> 2619e6
             gpu_clock_applied_info clock=sm source=range -> 1
             gpu_clock_default_hertz clock=sm -> 1980e6
             gpu_clock_last_drift_timestamp_seconds -> absent",
        );
    }
    node.with_model(0, |gpu| gpu.locks.sm = Some(1200));
    service
        .wait_for_metric("gpu_clock_drifted", 1.0)
        .assert_values("gpu_clock_applied_hertz clock=sm -> 1200e6");
}

#[test]
fn busy_counters_yield_mean_busy_clock() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    service.wait_for_polls(3).assert_values("gpu_busy_seconds_total -> 0");
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Busy;
        gpu.direct_values.sm = Some(1410);
    });
    let scrape = service.wait_for_polls(10);
    let mean_hertz = scrape.get_value("gpu_busy_cycles_total").unwrap()
        / scrape.get_value("gpu_busy_seconds_total").unwrap();
    assert!((mean_hertz / 1410e6 - 1.0).abs() < 1e-6, "{mean_hertz}");
}

#[test]
fn scrape_encoding_follows_accept_encoding() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    let fetch_metrics = |accept_encoding| {
        service
            .agent
            .get(format!("{}/metrics", service.url))
            .header("accept-encoding", accept_encoding)
            .call()
            .unwrap()
    };
    let mut response = fetch_metrics("zstd, GZip;q=0.5");
    assert_eq!(response.headers()["content-encoding"], "gzip");
    let mut text = String::new();
    flate2::read::GzDecoder::new(response.body_mut().as_reader())
        .read_to_string(&mut text)
        .unwrap();
    assert!(text.contains("\ngpu_up{"));
    for accept_encoding in ["identity", "gzip;q=0"] {
        assert_eq!(fetch_metrics(accept_encoding).headers().get("content-encoding"), None);
    }
}

#[test]
fn status_json_matches_api_response() {
    let node = TestNode::with_gpus(2);
    let mut api_json = node.start_service(&[]).fetch_gpus_json();
    let mut status_json: serde_json::Value =
        serde_json::from_str(&node.run_command(&["status", "--json"]).assert_success().stdout)
            .unwrap();
    for gpus in [&mut status_json["gpus"], &mut api_json["gpus"]] {
        for gpu in gpus.as_array_mut().unwrap() {
            assert!(gpu["read_unix_seconds"].take()["energy"].as_f64() > Some(1.7e9));
        }
    }
    assert_eq!(status_json, api_json);
    assert_eq!(status_json["gpus"][1]["clocks"]["settings"]["sm"]["original"], 1980e6);
}

#[test]
fn status_reports_drift_without_service() {
    let node = TestNode::with_gpus(2);
    node.start_service(&[]).assert_clean_shutdown();
    node.with_model(1, |gpu| gpu.direct_values.sm = Some(1410));
    let table = node.run_command(&["status"]).assert_success().get_normalized_stdout();
    assert!(
        table.contains("the SM clock has drifted (changed): applied 1410 MHz, target 1980 MHz"),
        "{table}"
    );
}

#[test]
fn demo_exports_simulated_gpus() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&["--demo"]);
    let scrape = service.wait_for_metric("gpu_clock_drifted gpu=3", 1.0);
    assert_eq!(scrape.select_series("gpu_info simulated=true").count(), 8);
    scrape.assert_values(
        "gpu_clock_event_active gpu=0 reason=sw_power_cap -> 1
         gpu_clock_drifted gpu=0 -> 0
         gpu_clock_event_active gpu=4 reason=idle -> 1
         gpu_allocation_info gpu=4 -> 1",
    );
    assert!(node.get_calls().is_empty() && !node.get_path("state").exists());
}

#[test]
fn demo_corrects_drift_when_enforcing() {
    let node = TestNode::with_gpus(1);
    node.start_service(&["--demo", "--enforce"])
        .wait_for_metric("gpuwarden_clock_writes_total gpu=3 result=ok", 1.0)
        .assert_values("gpu_clock_drifted gpu=3 -> 0");
}

#[test]
fn json_log_format_has_structured_fields() {
    let node = TestNode::with_gpus(1);
    let log = node.start_service(&["--log.format", "json"]).assert_clean_shutdown();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["level"] == "INFO"
            && line["backend"] == "nvidia"
            && line["gpus"] == 1),
        "{log}"
    );
}
