//! `gpuwarden tune`, and the clock ceiling that it recommends.

use gpuwarden_backends::sim::SimLoad;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{CommandOutput, ServiceProcess, TestNode, wait_until_equal};

fn create_busy_node() -> TestNode {
    let node = TestNode::with_gpus(2);
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    node
}

fn run_tune(node: &TestNode, flags: &[&str], script: &str) -> (CommandOutput, Value) {
    let arguments =
        [&["tune", "--gpu", "0", "--json", "tune.json"], flags, &["--", "sh", "-c", script]];
    let output = node.run_command(&arguments.concat());
    let report = std::fs::read(node.get_path("tune.json")).unwrap_or_default();
    (output, serde_json::from_slice(&report).unwrap_or_default())
}

fn assert_unlocked(node: &TestNode) {
    assert_eq!(node.with_model(0, |gpu| gpu.locks.sm), None, "{:?}", node.get_writes());
}

#[test]
fn search_uses_ceilings_between_two_baselines() {
    let node = create_busy_node();
    let (output, report) =
        run_tune(&node, &["--max-slowdown", "1000%", "--max-runs", "5"], "echo >>runs");
    let runs = report["runs"].as_array().unwrap();
    let purposes: Vec<_> = runs.iter().map(|run| run["purpose"].as_str().unwrap()).collect();
    assert_eq!(purposes, ["warm-up", "baseline", "search", "search", "baseline"]);
    assert_eq!(std::fs::read(node.get_path("runs")).unwrap().len(), 5);
    assert_eq!(node.get_writes()[..2], ["gpu0 lock sm 345 1620", "gpu0 unlock sm"]);
    assert_unlocked(&node);
    // The result depends on the machine's load, and its two forms must agree.
    match report["recommendation"]["rule"].as_str() {
        Some(rule) => assert!(output.exit_code == Some(0) && output.stdout.ends_with(rule)),
        None => assert!(
            output.exit_code == Some(3) && output.stdout.contains("No clock is recommended")
        ),
    }
}

#[test]
fn every_run_obeys_power_cap() {
    let node = create_busy_node();
    crate::caps::configure_power_cap(&node, "at_most = 300", "");
    let (_, report) = run_tune(&node, &["--max-runs", "5"], "true");
    let runs = report["runs"].as_array().unwrap();
    let cap_writes = node.get_writes().into_iter().filter(|write| write.contains(" 300"));
    assert_eq!(cap_writes.count(), runs.len(), "{:?}", node.get_writes());
}

#[test]
fn ceiling_is_rounded_down() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm_at_most = 1214");
    let _service = node.start_service(&[]);
    wait_until_equal(|| node.get_writes(), ["gpu0 lock sm 345 1200"]);
}

#[test]
fn failed_command_gives_no_recommendation() {
    let node = create_busy_node();
    let (output, report) = run_tune(&node, &[], "echo >>runs; test $(wc -l <runs) -lt 3");
    output.assert_failure("the command failed with status 1 in run 3");
    assert_eq!(report["recommendation"], Value::Null);
    assert_unlocked(&node);
}

#[test]
fn idle_gpu_is_not_tuned() {
    let node = TestNode::with_gpus(1);
    run_tune(&node, &[], "true").0.assert_failure("had no load in run 1");
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn gpu_in_use_needs_force() {
    let node = create_busy_node();
    node.with_model(0, |gpu| gpu.processes = vec![crate::workloads::create_process(10, 1, 90)]);
    run_tune(&node, &[], "true").0.assert_failure("--force");
    assert_eq!(
        run_tune(&node, &["--force", "--max-runs", "4"], "true").1["runs"]
            .as_array()
            .unwrap()
            .len(),
        4
    );
}

#[test]
fn dry_run_refuses_to_tune() {
    let node = create_busy_node();
    run_tune(&node, &["--enforce=dry-run"], "true").0.assert_failure("dry-run");
    assert_eq!(node.get_writes(), [""; 0]);
}

/// Starts a search, and waits for its first run under a ceiling. That command exits with 0 on SIGTERM.
fn start_search(node: &TestNode) -> ServiceProcess {
    let script = "trap 'exit 0' TERM; test -e writes.log || exit 0; touch started; while [ -e started ]; do sleep 0.02; done";
    let tune = ServiceProcess::spawn_command(
        node.build_command(&["tune", "--gpu", "0", "--", "sh", "-c", script]),
    );
    wait_until_equal(|| node.get_path("started").exists(), true);
    tune
}

#[test]
fn signal_ends_search_and_restores() {
    let node = create_busy_node();
    let mut tune = start_search(&node);
    tune.send_signal(Signal::SIGTERM);
    assert_eq!(tune.wait_for_exit(), Some(128 + Signal::SIGTERM as i32));
    assert_eq!(node.get_writes(), ["gpu0 lock sm 345 1620", "gpu0 unlock sm"]);
}

#[test]
fn killed_search_is_restored_by_command() {
    let node = create_busy_node();
    start_search(&node).kill_process();
    node.run_command(&["restore"]).assert_success();
    assert_unlocked(&node);
}

#[test]
fn ceiling_rule_lets_idle_gpu_clock_down() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("match = { name = \"NVIDIA H100 80GB HBM3\" }\nsm_at_most = 1200");
    let service = node.start_service(&[]);
    for (load, hertz) in [(SimLoad::Idle, 345e6), (SimLoad::Busy, 1200e6), (SimLoad::Idle, 345e6)] {
        node.with_model(0, |gpu| gpu.load = load);
        service.wait_for_metric("gpu_clock_current_hertz clock=sm", hertz);
        service.wait_for_polls(30);
        service.wait_for_state(0, "in_policy");
    }
    assert_eq!(node.get_writes(), ["gpu0 lock sm 345 1200"]);
}

#[test]
fn lost_ceiling_is_written_again() {
    let node = create_busy_node();
    node.enforce_rule("match = { index = 0 }\nsm_at_most = 1200");
    let _service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.reset_settings());
    wait_until_equal(|| node.get_writes(), ["gpu0 lock sm 345 1200"; 2]);
}

#[test]
fn ceiling_and_lock_of_same_value_replace_each_other() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm_at_most = 1200");
    let _service = node.start_service(&[]);
    node.run_command(&["run", "--sm", "1200", "--", "true"]).assert_success();
    assert_eq!(node.get_writes()[..2], ["gpu0 lock sm 345 1200", "gpu0 lock sm 1200 1200"]);
    wait_until_equal(|| node.get_writes().pop().unwrap(), "gpu0 lock sm 345 1200");
    node.enforce_rule("sm = 1200\nmechanism = \"lock\"");
    wait_until_equal(|| node.get_writes().pop().unwrap(), "gpu0 lock sm 1200 1200");
}

#[test]
fn ceiling_with_fixed_clock_is_refused() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410\nsm_at_most = 1200");
    node.run_command(&["check-config"]).assert_failure("set sm or sm_at_most, not both");
}
