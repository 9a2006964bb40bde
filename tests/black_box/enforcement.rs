//! Enforcement of application clocks and the power limit. The tests assert the exact writes.

use gpuwarden_backends::sim::{ApplicationClockSupport, SimGpu, SimLoad};
use gpuwarden_device::ClockEventReasons;
use nix::sys::signal::Signal;

use crate::support::{TestNode, nvml, wait_until_equal};

const NO_WRITES: [&str; 0] = [];

#[test]
fn empty_policy_writes_only_after_drift() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1755));
    let service = node.start_service(&["--enforce"]);
    service.wait_for_polls(25).assert_values("gpuwarden_enforcement_state state=in_policy -> 1");
    assert_eq!(node.get_writes(), NO_WRITES);

    node.with_model(0, |gpu| {
        gpu.direct_values.sm = Some(900);
        gpu.direct_values.power_limit = Some(300_000);
    });
    let scrape = service.wait_for_metric("gpuwarden_clock_writes_total result=ok", 2.0);
    scrape.assert_values("gpu_clock_drifted -> 0\ngpu_clock_changed -> 0");
    assert!(scrape.get_value("gpu_clock_last_drift_timestamp_seconds").is_some());
    let log = service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu0 application 1755 2619", "gpu0 power 700000"]);
    assert!(
        log.contains(r#"before="sm 900 MHz" after="sm 1755 MHz" why="policy" result="ok""#),
        "{log}"
    );
}

#[test]
fn original_survives_sigkill_and_restart() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1755));
    node.enforce_rule("sm = 1410");
    node.start_service(&[]).kill_process();
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values(
        "gpu_clock_default_hertz clock=sm -> 1980e6
         gpu_clock_original_hertz clock=sm -> 1755e6
         gpu_clock_applied_hertz clock=sm -> 1410e6
         gpu_clock_target_info setting=sm rule=1 -> 1
         gpu_clock_target_info setting=memory -> absent
         gpu_clock_changed -> 1",
    );
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", "gpu0 application 1755 2619"]);
}

#[test]
fn default_original_is_restored_by_reset() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = \"1412MHz\"\nmemory = 1593\npower_limit_watts = 600");
    let log = node.start_service(&[]).assert_clean_shutdown();
    assert_eq!(
        node.get_writes(),
        [
            "gpu0 application 1410 1593",
            "gpu0 power 600000",
            "gpu0 reset application",
            "gpu0 power 700000"
        ]
    );
    assert!(log.contains("sm 1410 MHz (rounded from 1412 MHz)"), "{log}");
}

#[test]
fn external_value_is_kept_on_exit() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("POLL__INTERVAL", "1h").enforce_rule("sm = 1410\npower_limit_watts = 600");
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1200));
    service.assert_clean_shutdown();
    assert_eq!(
        node.get_writes(),
        ["gpu0 application 1410 2619", "gpu0 power 600000", "gpu0 power 700000"]
    );
}

#[test]
fn on_exit_keep_defers_to_restore_command() {
    let mut node = TestNode::with_gpus(2);
    node.set_option("ENFORCE__ON_EXIT", "keep").enforce_rule("sm = 1410\nmatch = { index = 1 }");
    node.start_service(&[]).assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu1 application 1410 2619"]);
    assert!(
        node.run_command(&["restore"]).assert_success().stdout.contains("reset application clocks")
    );
    assert_eq!(
        node.run_command(&["restore"])
            .assert_success()
            .stdout
            .matches("nothing to restore")
            .count(),
        2
    );
    assert_eq!(node.get_writes()[1..], ["gpu1 reset application"]);
}

fn read_recorded_loads() -> Vec<SimLoad> {
    let parse_load = |row: &str| {
        let fields: Vec<u32> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
        SimLoad::Replay {
            sm_mhz: fields[0],
            reasons: ClockEventReasons(fields[1].into()),
            utilization_percent: fields[2],
        }
    };
    let rows = include_str!("../data/h100-trace.csv").lines().filter(|line| !line.starts_with('#'));
    let mut loads: Vec<_> = rows.map(parse_load).collect();
    loads.dedup();
    loads
}

#[test]
fn only_sustained_low_clock_is_drift() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("POLL__SLOW_INTERVAL", "2s");
    // A readiness probe is not a scrape, so until the first scrape the service only samples
    // activity.
    let service = node.start_service(&[]);
    let apply_load = |load, poll_count: usize| {
        node.with_model(0, |gpu| gpu.load = load);
        let count_polls = || node.count_calls("nvmlDeviceGetUtilizationRates");
        let target_count = count_polls() + poll_count;
        wait_until_equal(|| count_polls() >= target_count, true);
    };
    for _ in 0..15 {
        apply_load(SimLoad::Stuck(1905), 1);
        apply_load(SimLoad::Busy, 3);
    }
    assert!(!service.read_log().contains("drifted"), "{}", service.read_log());
    node.with_model(0, |gpu| gpu.load = SimLoad::Stuck(1005));
    service.wait_for_log("foreign_lock");
}

#[test]
fn recorded_h100_loads_cause_no_drift() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("POLL__INTERVAL", "2ms")
        .set_option("POLL__SLOW_INTERVAL", "20ms")
        .enforce_rule("sm = \"max\"");
    let service = node.start_service(&[]);
    for load in read_recorded_loads() {
        let SimLoad::Replay { sm_mhz, .. } = load else { unreachable!() };
        node.with_model(0, |gpu| gpu.load = load);
        service
            .wait_for_metric("gpu_clock_current_hertz clock=sm", f64::from(sm_mhz) * 1e6)
            .assert_values("gpu_clock_drifted -> 0");
    }
    for load in [SimLoad::Idle, SimLoad::Context, SimLoad::PowerCapped, SimLoad::Hot] {
        node.with_model(0, |gpu| gpu.load = load);
        service
            .wait_for_polls(40)
            .assert_values("gpu_clock_last_drift_timestamp_seconds -> absent");
    }
    assert_eq!(node.get_writes(), NO_WRITES);
}

fn create_node_with_overlapping_rules() -> TestNode {
    let node = TestNode::with_gpus(5);
    node.with_gpu(3, |gpu| gpu.name = "NVIDIA L40S".into());
    node.write_config(format!(
        r#"[enforce]
           mode = "on"
           rules = [
               {{ match = {{ vendor = "amd" }}, sm = 600 }},
               {{ match = {{ uuid = "{}" }}, sm = 705 }},
               {{ match = {{ pci_bus_id = "19:00.0" }}, sm = 810 }},
               {{ match = {{ index = 2, vendor = "NVIDIA" }}, power_limit_watts = 350.5 }},
               {{ match = {{ name = "*l40?" }}, sm = 900 }},
               {{ match = {{ index = 0 }}, sm = 1005 }},
           ]"#,
        SimGpu::new(0).uuid.to_uppercase()
    ));
    node
}

#[test]
fn only_first_matching_rule_is_enforced() {
    let mut node = create_node_with_overlapping_rules();
    node.set_option("ENFORCE__KEEP_ORIGINALS", "false");
    let service = node.start_service(&[]);
    for number in [2, 4] {
        node.with_model(number, |gpu| gpu.direct_values.sm = Some(1200));
        service.wait_for_state(number, "drifted");
    }
    service.wait_for_polls(60);
    let mut writes = node.get_writes();
    writes.sort();
    assert_eq!(
        writes,
        [
            "gpu0 application 705 2619",
            "gpu1 application 810 2619",
            "gpu2 power 350500",
            "gpu3 application 900 2619"
        ]
    );
}

#[test]
fn check_config_reports_rule_matches() {
    let node = create_node_with_overlapping_rules();
    let report = node.run_command(&["check-config"]).assert_success().stdout;
    for line in [
        "HBM3: rule 3\n  sm 810 MHz",
        "no rule, so enforcing keeps its original settings",
        "Rule 1 matches no GPU",
        "Rule 6 matches only GPUs that earlier",
    ] {
        assert!(report.contains(line), "no {line:?} in:\n{report}");
    }
}

#[test]
fn opt_out_leaves_clock_without_rule() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__KEEP_ORIGINALS", "false");
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.direct_values.memory = Some(1593));
    service.wait_for_metric("gpu_clock_drift_info setting=memory", 1.0);
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", "gpu0 application 1980 1593"]);
}

#[test]
fn out_of_range_clock_is_rejected() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 2500");
    let reasons = node
        .start_service(&[])
        .wait_for_state(0, "unsupported")
        .get_label_values("gpuwarden_enforcement_reason_info", "reason");
    assert_eq!(reasons, ["sm: 2500 MHz is outside this GPU's range of 345 MHz to 1980 MHz"]);
    assert!(
        node.run_command(&["check-config"])
            .assert_failure("has unsupported values")
            .stdout
            .contains("outside this GPU's range")
    );
    assert_eq!(node.get_writes(), NO_WRITES);
}

#[test]
fn dry_run_plan_matches_actual_writes() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410\npower_limit_watts = 600");
    let service = node.start_service(&["--enforce=dry-run"]);
    let planned_writes =
        service.wait_for_polls(15).get_label_values("gpuwarden_clock_planned_write_info", "write");
    assert_eq!(
        planned_writes,
        ["set application clocks to sm 1410 MHz, memory 2619 MHz", "set power limit to 600 W"]
    );
    assert_eq!(service.assert_clean_shutdown().matches("dry run: would set").count(), 2);
    assert_eq!(node.get_writes(), NO_WRITES);
    let log = node.start_service(&[]).assert_clean_shutdown();
    assert!(planned_writes.iter().all(|write| log.contains(write)), "{log}");
}

#[test]
fn competing_writer_causes_contested_state() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__WINDOW", "10min")
        .set_option("ENFORCE__MAX_CORRECTIONS", "")
        .write_config("[enforce]\nmode = \"on\"\nmax_corrections = 2");
    let service = node.start_service(&[]);
    for correction_count in [1, 2] {
        node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
        // An external change before the read-back would count as a failed write, not a correction.
        service
            .wait_for_metric("gpuwarden_clock_writes_total result=ok", f64::from(correction_count));
    }
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
    service.wait_for_state(0, "contested");
    service.kill_process();
    let service = node.start_service(&[]);
    service
        .wait_for_polls(25)
        .assert_values("gpuwarden_enforcement_state state=contested -> 1\ngpu_clock_drifted -> 1");
    assert!(
        node.run_command(&["status"])
            .assert_success()
            .stdout
            .contains("contested: corrected 2 times in 10m")
    );
    assert_eq!(node.get_writes(), ["gpu0 reset application"; 2]);
    service.assert_clean_shutdown();

    node.set_option("ENFORCE__WINDOW", "1s");
    node.start_service(&[]).wait_for_state(0, "in_policy");
}

#[test]
fn uuid_rule_survives_gpu_index_change() {
    let node = TestNode::with_gpus(2);
    node.with_model(1, |gpu| gpu.direct_values.sm = Some(1755));
    let uuid = SimGpu::new(1).uuid;
    node.enforce_rule(&format!("match = {{ uuid = \"{uuid}\" }}\nsm = 1410"));
    let service = node.start_service(&[]);
    node.reload_driver(|driver| driver.gpu_numbers = vec![1, 0]);
    service.wait_for_metric(&format!("gpu_clock_applied_hertz gpu=0 uuid={uuid} clock=sm"), 1410e6);
    service.assert_clean_shutdown();
    assert_eq!(
        node.get_writes(),
        ["gpu1 application 1410 2619", "gpu1 application 1410 2619", "gpu1 application 1755 2619"]
    );
}

#[test]
fn mismatched_handle_is_reopened_before_write() {
    let mut node = TestNode::with_gpus(2);
    node.set_option("POLL__INTERVAL", "1h").enforce_rule("match = { index = 0 }\nsm = 1410");
    let service = node.start_service(&[]);
    node.with_model(1, |gpu| gpu.direct_values.sm = Some(1410));
    node.with_driver(|driver| driver.gpu_numbers = vec![1, 0]);
    assert!(service.assert_clean_shutdown().contains("NVML handle mismatch"));
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", "gpu0 reset application"]);
}

#[test]
fn permission_error_is_not_retried_immediately() {
    let mut node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.quirks.denies_writes = true);
    node.set_option("ENFORCE__WINDOW", "").enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    let scrape = service.wait_for_polls(50);
    scrape.assert_values("gpu_up -> 1\ngpu_clock_changed -> 0\ngpuwarden_enforcement_state state=failed -> 1\ngpuwarden_clock_writes_total result=failed -> 1");
    assert!(
        scrape.get_label_values("gpuwarden_enforcement_reason_info", "reason")[0]
            .contains("CAP_SYS_ADMIN")
    );
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619"]);
}

#[test]
fn ineffective_or_failed_write_is_retried() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.quirks.application_clocks = ApplicationClockSupport::Ignored);
    node.enforce_rule("sm = 1410\nmechanism = \"application\"");
    let service = node.start_service(&[]);
    assert!(
        service
            .wait_for_state(0, "failed")
            .get_label_values("gpuwarden_enforcement_reason_info", "reason")[0]
            .contains("the setting is unchanged")
    );
    node.inject_fault(0, "nvmlDeviceSetApplicationsClocks", nvml::UNKNOWN_ERROR);
    node.with_model(0, |gpu| gpu.quirks.application_clocks = ApplicationClockSupport::Work);
    service.wait_for_log("internal driver error");
    node.clear_faults(0);
    service.wait_for_state(0, "in_policy");
    assert!(node.get_writes().iter().all(|write| write == "gpu0 application 1410 2619"));
}

#[test]
fn vgpus_and_mig_parents_are_skipped_by_default() {
    let node = TestNode::with_gpus(3);
    node.with_gpu(0, |gpu| gpu.virtualization = 2);
    for number in [1, 2] {
        node.with_model(number, |gpu| gpu.mig_devices = Some(Vec::new()));
    }
    node.enforce_rule("match = { index = 1 }\nsm = 1410\n[[enforce.rules]]\nsm = 1410\nmig = true");
    let service = node.start_service(&[]);
    service.wait_for_polls(45).assert_values(
        "gpuwarden_enforcement_state gpu=0 state=unsupported -> 1
         gpuwarden_enforcement_state gpu=1 state=unsupported -> 1
         gpu_vgpu_licensed gpu=0 -> 1",
    );
    assert_eq!(node.get_writes(), ["gpu2 application 1410 2619"]);
}

#[test]
fn reload_applies_latest_valid_policy() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    node.enforce_rule("sm = 1200\npower_limit_watts = 500");
    service.wait_for_metric("gpu_power_limit_applied_watts", 500.0);
    node.enforce_rule("sm = \"fast\"");
    service
        .wait_for_metric("gpuwarden_config_last_reload_successful", 0.0)
        .assert_values("gpu_clock_target_hertz clock=sm -> 1200e6");
    node.enforce_rule("sm = 1200");
    service
        .wait_for_metric("gpu_power_limit_applied_watts", 700.0)
        .assert_values("gpuwarden_config_last_reload_successful -> 1");
    node.write_config("[enforce]\nmode = \"off\"");
    service.wait_for_state(0, "off").assert_values("gpu_clock_changed -> 0");
    assert_eq!(
        node.get_writes(),
        [
            "gpu0 application 1410 2619",
            "gpu0 application 1200 2619",
            "gpu0 power 500000",
            "gpu0 power 700000",
            "gpu0 reset application"
        ]
    );
}

#[test]
fn symlink_swap_and_sighup_trigger_reload() {
    let node = TestNode::with_gpus(1);
    let swap_config = |version: &str, sm: u32| {
        node.write_file(&format!("{version}/config.toml"), format!("[[enforce.rules]]\nsm = {sm}"));
        std::os::unix::fs::symlink(version, node.get_path("..data_tmp")).unwrap();
        std::fs::rename(node.get_path("..data_tmp"), node.get_path("..data")).unwrap();
    };
    swap_config("..v1", 1410);
    std::fs::remove_file(node.get_path("config.toml")).unwrap();
    std::os::unix::fs::symlink("..data/config.toml", node.get_path("config.toml")).unwrap();
    let service = node.start_service(&["--enforce"]);
    swap_config("..v2", 1200);
    service.wait_for_metric("gpu_clock_applied_hertz clock=sm", 1200e6);
    service.send_signal(Signal::SIGHUP);
    wait_until_equal(|| service.read_log().matches("reloaded the policy").count(), 2);
    assert_eq!(node.get_writes().len(), 2);
}

#[test]
fn unmatched_rule_is_reported() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("match = { name = \"H100\" }\nsm = 1410");
    let service = node.start_service(&[]);
    service.wait_for_log("matches no GPU on this node");
    service.wait_for_metric("gpuwarden_unmatched_rule_info rule=1", 1.0);
    let status = node.run_command(&["status"]).assert_success().get_normalized_stdout();
    assert!(status.contains("Rule 1 matches no GPU"), "{status}");
    node.enforce_rule("match = { name = \"*H100*\" }\nsm = 1410");
    service.wait_for_metric("gpuwarden_unmatched_rule_info rule=1", None);
}
