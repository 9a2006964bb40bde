//! `gpuwarden health`, and the health status in `gpuwarden status`.

use super::{log_xid, wait_for_health};
use crate::support::{NvmlFault, TestNode, nvml};

#[track_caller]
fn assert_health_output(
    node: &TestNode,
    arguments: &[&str],
    expected_code: i32,
    expected_prefix: &str,
) {
    let output = node.run_command(&[&["health"], arguments].concat());
    assert_eq!(output.exit_code, Some(expected_code), "{}{}", output.stdout, output.stderr);
    assert!(
        output.stdout.starts_with(expected_prefix) && output.stdout.lines().count() == 1,
        "{}",
        output.stdout
    );
}

#[test]
fn health_exit_code_follows_worst_gpu() {
    for has_service in [false, true] {
        let node = TestNode::with_gpus(2);
        let service = has_service.then(|| node.start_service(&[]));
        assert_health_output(&node, &["--strict", "--expect", "2"], 0, "ok: 2 GPUs");
        assert_health_output(&node, &["--expect", "3"], 1, "failed: 2 of 3 GPUs found");

        node.inject_fault(1, nvml::FIELD_REMAP_PENDING, NvmlFault::Value(1));
        service
            .iter()
            .for_each(|service| _ = wait_for_health(service, 1, "degraded", &["repair_pending"]));
        assert_health_output(&node, &[], 0, "degraded: GPU 1 at 0000:19:00.0: repair_pending");
        assert_health_output(&node, &["--strict"], 1, "degraded: ");

        log_xid(&node, 0, 79);
        service.iter().for_each(|service| _ = wait_for_health(service, 0, "failed", &["lost"]));
        assert_health_output(
            &node,
            &[],
            1,
            "failed: GPU 0 at 0000:18:00.0: lost (XID 79), so reboot the node; GPU 1",
        );
        let json: serde_json::Value =
            serde_json::from_str(&node.run_command(&["health", "--json"]).stdout).unwrap();
        assert_eq!(
            (&json["state"], &json["gpus"][0]["faults"][0]["action"]),
            (&"failed".into(), &"reboot".into())
        );
        let status = node.run_command(&["status"]);
        assert!(
            status.exit_code == Some(1)
                && status.get_normalized_stdout().contains("reboot the node"),
            "{}",
            status.stdout
        );
    }
}

#[test]
fn status_json_lists_faults_with_advice() {
    let node = TestNode::with_gpus(3);
    log_xid(&node, 0, 79);
    node.inject_fault(1, nvml::FIELD_REMAP_FAILURE, NvmlFault::Value(1));
    node.inject_fault(2, nvml::FIELD_RECOVERY_ACTION, NvmlFault::Value(1));
    let status = node.run_command(&["status", "--json"]);
    let json: serde_json::Value = serde_json::from_str(&status.stdout).unwrap();
    for (gpu_index, fault) in ["lost", "remap_failed", "reset_required"].into_iter().enumerate() {
        let reported_fault = &json["gpus"][gpu_index]["verdict"]["faults"][0];
        assert!(
            reported_fault["fault"] == fault && reported_fault["advice"].is_string(),
            "{reported_fault}"
        );
    }
    assert_eq!(
        (status.exit_code, &json["gpus"][2]["recovery_action"]),
        (Some(1), &"gpu_reset".into())
    );
}

#[test]
fn health_is_unknown_while_detached() {
    let node = TestNode::with_gpus(1);
    node.run_command(&["detach"]).assert_success();
    assert_health_output(&node, &["--expect", "1"], 2, "unknown: ");
    node.run_command(&["health", "--clear"]);
    node.run_command(&["status"]);
    assert_eq!(node.get_calls(), [""; 0], "a driver call while detached would block a GPU reset");
}

#[test]
fn health_is_unknown_without_driver() {
    let node = TestNode::with_gpus(1);
    node.with_driver(|driver| driver.is_loaded = false);
    assert_health_output(&node, &[], 2, "unknown: nvidia: cannot start NVML");
}

#[test]
fn health_is_unknown_with_invalid_config() {
    let node = TestNode::with_gpus(1);
    node.write_config("listen = 7\n[helth]");
    assert_eq!(node.run_command(&["health"]).exit_code, Some(2));
}

#[test]
fn health_queries_service_without_driver_calls() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("POLL__INTERVAL", "1h").set_option("POLL__HANG_TIMEOUT", "5s");
    let service = node.start_service(&[]);
    // Waits for the polls that follow the start.
    node.run_command(&["status"]).assert_success();
    // The event thread makes its own calls, so count only those of an attachment or a poll.
    let count_calls =
        || ["nvmlInit_v2", "nvmlDeviceGetUtilizationRates"].map(|call| node.count_calls(call));
    let initial_counts = count_calls();
    assert!(!initial_counts.contains(&0), "{initial_counts:?}");
    assert_health_output(&node, &[], 0, "ok");
    assert_eq!(count_calls(), initial_counts);
    service.assert_clean_shutdown();
}

#[test]
fn hung_gpu_does_not_block_health() {
    let mut node = TestNode::with_gpus(1);
    node.start_service(&[]).assert_clean_shutdown();
    node.set_option("POLL__HANG_TIMEOUT", "500ms").inject_fault(0, "*", NvmlFault::Hang);
    assert_ne!(node.run_command(&["health"]).exit_code, Some(0));
}
