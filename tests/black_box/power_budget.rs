//! `total_at_most` in the real service. `tests/enforcer_model/power_budget.rs` tests the order of its
//! writes.

use crate::{
    caps::{configure_power_cap, get_power_limit_watts},
    support::{ServiceProcess, TestNode, nvml, wait_until_equal},
};

fn wait_for_limits(node: &TestNode, expected_watts: [u32; 3]) {
    wait_until_equal(|| [0, 1, 2].map(|gpu| get_power_limit_watts(node, gpu)), expected_watts);
}

fn create_node_with_total(total: &str) -> TestNode {
    let node = TestNode::with_gpus(3);
    configure_power_cap(&node, &format!("total_at_most = {total}"), "");
    node
}

#[test]
fn total_is_divided_and_follows_reload() {
    let node = create_node_with_total("1501");
    let service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    service.wait_for_state(2, "in_policy").assert_values("gpu_power_cap_watts gpu=2 -> 500");
    configure_power_cap(&node, "total_at_most = \"1.8kW\"", "");
    wait_for_limits(&node, [600; 3]);
    assert_eq!(node.get_writes().len(), 6, "{:?}", node.get_writes());
}

#[test]
fn restart_moves_no_limit() {
    let node = create_node_with_total("1500");
    let service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    service.assert_clean_shutdown();
    node.start_service(&[]).wait_for_polls(60);
    assert_eq!(node.get_writes().len(), 3, "{:?}", node.get_writes());
}

#[test]
fn lost_gpu_counts_at_last_limit_even_after_restart() {
    let node = create_node_with_total("1500");
    let service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    service.wait_for_state(2, "in_policy");
    node.inject_fault(2, "*", nvml::GPU_IS_LOST);
    service.wait_for_metric("gpu_up gpu=2", 0.0);
    configure_power_cap(&node, "total_at_most = 1200", "");
    wait_for_limits(&node, [350, 350, 500]);
    service.kill_process();
    configure_power_cap(&node, "total_at_most = 1300", "");
    let _service = node.start_service(&[]);
    wait_for_limits(&node, [400, 400, 500]);
}

#[test]
fn unwritable_gpu_counts_at_its_limit() {
    let node = create_node_with_total("1500");
    node.with_model(0, |gpu| gpu.quirks.denies_writes = true);
    let service = node.start_service(&[]);
    wait_for_limits(&node, [700, 400, 400]);
    configure_power_cap(&node, "total_at_most = 900", "");
    wait_for_limits(&node, [700, 200, 200]);
    service.wait_for_state(1, "unsupported");
}

#[test]
fn gpu_that_refuses_its_rule_counts_at_its_limit() {
    let node = TestNode::with_gpus(3);
    configure_power_cap(
        &node,
        "total_at_most = 1500",
        "[[enforce.rules]]\nmatch = { index = 0 }\nsm = 9000",
    );
    let _service = node.start_service(&[]);
    wait_for_limits(&node, [700, 400, 400]);
}

#[test]
fn lost_gpu_counts_at_limit_that_its_run_restores() {
    let node = create_node_with_total("1500");
    let service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    let script = "touch started; while [ -e started ]; do sleep 0.02; done";
    let _run = ServiceProcess::spawn_command(node.build_command(&[
        "run",
        "--gpu",
        "2",
        "--power-limit",
        "200",
        "--",
        "sh",
        "-c",
        script,
    ]));
    service.wait_for_metric("gpu_power_limit_applied_watts gpu=2", 200.0);
    node.inject_fault(2, "*", nvml::GPU_IS_LOST);
    service.wait_for_metric("gpu_up gpu=2", 0.0);
    configure_power_cap(&node, "total_at_most = 1600", "");
    wait_for_limits(&node, [550, 550, 200]);
    std::fs::remove_file(node.get_path("started")).unwrap();
}

#[test]
fn dry_run_after_stop_keeps_limits() {
    let node = create_node_with_total("1500");
    let service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    service.assert_clean_shutdown();
    let service = node.start_service(&["--enforce=dry-run"]);
    service.wait_for_polls(60);
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes().len(), 3, "{:?}", node.get_writes());
}

#[test]
fn refused_total_does_not_replace_working_service() {
    let mut node = create_node_with_total("1500");
    let _old_service = node.start_service(&[]);
    wait_for_limits(&node, [500; 3]);
    node.write_file(
        "new.toml",
        "standby = true\n[enforce]\nmode = 'on'\n[[enforce.power_caps]]\ntotal_at_most = 500",
    );
    let new_service = node.set_option("CONFIG", "new.toml").start_service(&[]);
    assert_eq!(new_service.fetch_path("/readyz"), (503, "the policy is refused\n".into()));
}

#[test]
fn total_in_milliwatts_is_refused() {
    create_node_with_total("1500000")
        .run_command(&["check-config"])
        .assert_failure("watts up to 100000");
}

#[test]
fn total_below_minimums_is_refused() {
    let node = create_node_with_total("599");
    let output =
        node.run_command(&["check-config"]).assert_failure("unsupported values for 3 of 3 GPUs");
    assert!(output.stdout.starts_with("The settings are not valid"), "{}", output.stdout);
    assert!(output.stdout.contains("below the sum of the matching GPUs' lowest limits, 600 W"));
    configure_power_cap(&node, "total_at_most = 599", "[[enforce.rules]]\nsm = 1410");
    let service = node.start_service(&[]);
    assert_eq!(service.fetch_path("/readyz"), (503, "the policy is refused\n".into()));
    service.wait_for_polls(60);
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn dry_run_and_check_config_show_shares() {
    let node = create_node_with_total("1500");
    let output = node.run_command(&["check-config"]).assert_success();
    assert_eq!(
        output.stdout.matches("enforcing would set power limit to 500 W").count(),
        3,
        "{}",
        output.stdout
    );
    node.start_service(&["--enforce=dry-run"]).wait_for_metric("gpu_power_cap_watts gpu=1", 500.0);
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn cap_with_both_limits_is_refused() {
    let node = create_node_with_total("1500\nat_most = 500");
    node.run_command(&["check-config"]).assert_failure("exactly one of at_most and total_at_most");
}
