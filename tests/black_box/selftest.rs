//! `gpuwarden selftest`. These tests run it only against the fake NVML.

use gpuwarden_backends::sim::{ApplicationClockSupport, SimGpu, SimLoad};
use serde_json::Value;

use crate::{
    support::{
        TestNode,
        kubelet::{FakeKubelet, encode_devices, encode_pod},
    },
    workloads::create_process,
};

fn find_probe_result<'a>(report: &'a Value, setting: &str, mechanism: &str) -> &'a Value {
    let mut probes = report["trials"].as_array().unwrap().iter();
    probes.find(|probe| probe["setting"] == setting && probe["mechanism"] == mechanism).unwrap()
}

#[test]
fn selftest_probes_and_restores_each_mechanism() {
    for range_shows_lock in [false, true] {
        let node = TestNode::with_gpus(2);
        node.with_model(1, |gpu| gpu.quirks.range_shows_lock = range_shows_lock);
        let output =
            node.run_command(&["selftest", "--gpu", "1", "--json"]).assert_success().stdout;
        let report: Value = serde_json::from_str(&output).unwrap();
        assert_eq!(
            find_probe_result(&report, "sm", "lock")["reads_back"],
            range_shows_lock,
            "{output}"
        );
        assert_eq!(
            find_probe_result(&report, "power_limit", "limit")["took_effect"],
            true,
            "{output}"
        );
        assert_eq!(find_probe_result(&report, "sm", "application clock")["failure"], Value::Null);
        assert!(!output.contains(&SimGpu::new(1).uuid[4..]), "{output}");
        assert!(node.get_writes().iter().all(|write| write.starts_with("gpu1 ")));
        assert!(node.with_model(1, |gpu| gpu.direct_values == gpu.card.get_default_settings()
            && gpu.locks == Default::default()));
    }
}

#[test]
fn selftest_reports_failure_reasons_without_uuid() {
    let node = TestNode::with_card("590", "geforce");
    node.with_model(0, |gpu| gpu.quirks.denies_writes = true);
    let output = node
        .run_command(&["selftest", "--gpu", "0"])
        .assert_failure("no setting could be applied")
        .stdout;
    assert!(
        output.contains("no application clocks") && output.contains("requires root"),
        "{output}"
    );
    assert!(output.contains("GETTER") && !output.contains("GPU-"), "{output}");
}

#[test]
fn selftest_rejects_unavailable_gpu() {
    let node = TestNode::with_gpus(5);
    let _kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[encode_pod("team", "idle", encode_devices("nvidia.com/gpu", &["4"]))],
    );
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    node.with_model(1, |gpu| gpu.processes = vec![create_process(10, 1, 0)]);
    node.run_command(&["hold", "--gpu", "2", "--for", "1h"]).assert_success();
    node.with_model(3, |gpu| {
        gpu.quirks.range_shows_lock = true;
        gpu.locks.sm = Some(900);
    });
    node.with_model(3, |gpu| gpu.quirks.application_clocks = ApplicationClockSupport::Gone);
    for (gpu, reason) in
        [("0", "in use"), ("1", "in use"), ("2", "held"), ("3", "locked"), ("4", "team/idle")]
    {
        node.run_command(&["selftest", "--gpu", gpu]).assert_failure(reason);
    }
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn selftest_rejects_dry_run_mode() {
    let node = TestNode::with_gpus(1);
    node.run_command(&["selftest", "--gpu", "0", "--enforce=dry-run"])
        .assert_failure("enforce.mode is dry-run");
    assert_eq!(node.get_writes(), [""; 0]);
}
