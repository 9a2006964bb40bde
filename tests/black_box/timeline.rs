//! The event log at `/api/v1/events` and the time series at `/api/v1/history`.

use gpuwarden_backends::sim::SimLoad;
use serde_json::{Value, json};

use crate::support::{ServiceProcess, TestNode, nvml, wait_until, wait_until_equal};

fn fetch_json(service: &ServiceProcess, route: &str) -> Value {
    serde_json::from_str(&service.fetch_path(&format!("/api/v1/{route}")).1).unwrap()
}

fn fetch_events(service: &ServiceProcess) -> Vec<Value> {
    fetch_json(service, "events")["events"].as_array().unwrap().clone()
}

fn wait_for_latest_event(service: &ServiceProcess, kind: &str) -> Value {
    wait_until(|| {
        fetch_events(service)
            .into_iter()
            .rfind(|event| event["kind"] == kind)
            .ok_or(format!("no event of kind {kind} in {:?}", fetch_events(service)))
    })
}

#[test]
fn drift_correction_is_recorded_with_values() {
    let node = TestNode::with_gpus(2);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    assert!(fetch_events(&service).iter().all(|event| event["kind"] == "write"));
    node.with_model(1, |gpu| gpu.direct_values.sm = Some(900));
    let correction = wait_for_latest_event(&service, "correction");
    let drift = wait_for_latest_event(&service, "drift");
    assert_eq!(
        [&drift["gpu"], &drift["from"], &drift["to"]],
        [&json!(1), &json!(1410e6), &json!(900e6)]
    );
    assert_eq!(correction["message"], "the SM clock was corrected from 900 MHz to 1410 MHz");
}

#[test]
fn repeated_throttling_is_merged_into_one_event() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    for _ in 0..2 {
        node.with_model(0, |gpu| gpu.load = SimLoad::Hot);
        wait_until_equal(|| wait_for_latest_event(&service, "throttling")["ongoing"].clone(), true);
        node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
        wait_until_equal(
            || wait_for_latest_event(&service, "throttling")["ongoing"].clone(),
            false,
        );
    }
    assert_eq!(
        fetch_events(&service).iter().filter(|event| event["reason"] == "sw_thermal").count(),
        1
    );
    assert_eq!(wait_for_latest_event(&service, "throttling")["episode_count"], 2);
    assert_eq!(
        wait_for_latest_event(&service, "fault")["message"],
        "The GPU has been throttled because of high temperature (sw thermal)"
    );
    assert_eq!(wait_for_latest_event(&service, "fault")["fault"], "thermal_slowdown");
    assert_eq!(wait_for_latest_event(&service, "throttling")["ignored"], false);
    assert_eq!(
        wait_for_latest_event(&service, "fault_ended")["message"],
        "the fault has ended: thermal slowdown"
    );
}

#[test]
fn events_of_overridden_fault_are_marked_as_ignored() {
    let node = TestNode::with_gpus(1);
    node.write_config("[[health.overrides]]\nfault = \"thermal_slowdown\"\nseverity = \"ignore\"");
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.load = SimLoad::Hot);
    for kind in ["fault", "throttling"] {
        assert_eq!(wait_for_latest_event(&service, kind)["ignored"], true);
    }
}

#[test]
fn gpu_outage_is_recorded_as_events() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    node.with_model(1, |gpu| gpu.load = SimLoad::Hot);
    wait_until_equal(|| wait_for_latest_event(&service, "throttling")["ongoing"].clone(), true);
    node.inject_fault(1, "*", nvml::GPU_IS_LOST);
    assert_eq!(wait_for_latest_event(&service, "down")["gpu"], 1);
    assert_eq!(wait_for_latest_event(&service, "throttling")["ongoing"], false);
    node.clear_faults(1);
    assert_eq!(wait_for_latest_event(&service, "up")["gpu"], 1);
}

#[test]
fn driver_outage_is_one_event_with_an_end() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    node.with_driver(|driver| driver.is_loaded = false);
    service.wait_for_metric("gpuwarden_backend_up", 0.0);
    node.reload_driver(|_| {});
    wait_for_latest_event(&service, "up");
    service.wait_for_metric("gpu_up gpu=1", 1.0);
    let events = fetch_events(&service);
    let summaries: Vec<_> =
        events.iter().map(|event| json!([event["kind"], event["gpu"]])).collect();
    assert_eq!(summaries, [json!(["down", null]), json!(["up", null])]);
}

#[test]
fn events_state_when_record_begins() {
    let node = TestNode::with_gpus(1);
    let response = fetch_json(&node.start_service(&[]), "events");
    let [start, now] =
        ["start_unix_seconds", "now_unix_seconds"].map(|key| response[key].as_f64().unwrap());
    assert!((0.0..60.0).contains(&(now - start)), "{response}");
}

#[test]
fn config_reload_is_recorded_as_event() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    node.enforce_rule("sm = 14100");
    assert_eq!(wait_for_latest_event(&service, "reload_refused")["uuid"], Value::Null);
    wait_until_equal(|| service.fetch_gpus_json()["config_error"].is_string(), true);
    node.enforce_rule("sm = 1410");
    wait_for_latest_event(&service, "reload");
}

#[test]
fn history_has_point_after_first_poll() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    let point = fetch_json(&service, "history")["gpus"][0]["points"][0].clone();
    assert_eq!(point.as_array().unwrap()[1..], [345e6, 0.0, 70.0]);
}

#[test]
fn event_log_is_bounded() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__MAX_CORRECTIONS", "1000")
        .set_option("ENFORCE__WINDOW", "1ms")
        .enforce_rule("power_limit_watts = 500");
    let service = node.start_service(&[]);
    for _ in 0..30 {
        node.with_model(0, |gpu| gpu.direct_values.power_limit = Some(300_000));
        wait_until_equal(|| crate::caps::get_power_limit_watts(&node, 0), 500);
    }
    assert_eq!(fetch_events(&service).len(), 50);
}
