//! `metrics.include`, `metrics.exclude` and `metrics.peak_power_window`.

use std::collections::BTreeSet;

use gpuwarden_backends::sim::SimLoad;

use crate::{
    slurm::{create_default_slurm_node, run_hook},
    support::{TestNode, nvml},
};

const BASIC_FILTER: &str =
    "[metrics]\ninclude = [\"gpu_power_watts\", \"gpu_health_state\", \"gpuwarden_polls_total\"]";

#[test]
fn exclude_overrides_include() {
    let node = TestNode::with_gpus(1);
    node.write_config(
        "compat = [\"dcgm\"]\n[metrics]\ninclude = [\"gpu_memory_*d_bytes\", \"*FB_*ED\"]\nexclude = [\"*reserved*\", \"*RESERVED\"]",
    );
    let scrape = node.start_service(&[]).scrape_metrics();
    let names: BTreeSet<_> = scrape.series.iter().map(|series| series.name.as_str()).collect();
    assert_eq!(names, ["DCGM_FI_DEV_FB_USED", "gpu_memory_used_bytes"].into());
}

#[test]
fn unneeded_groups_are_not_read() {
    let node = TestNode::with_gpus(1);
    node.write_config(BASIC_FILTER);
    let scrape = node.start_service(&[]).wait_for_polls(100);
    let groups = scrape.get_label_values("gpuwarden_polls_total", "group");
    assert!(
        groups
            .iter()
            .all(|group| !["profiling", "fans", "traffic", "peak_power"].contains(&&**group)),
        "{groups:?}"
    );
    assert!(scrape.get_value("gpuwarden_polls_total group=energy") < Some(30.0));
}

#[test]
fn health_works_without_its_readings_exported() {
    let node = TestNode::with_gpus(1);
    node.write_config(BASIC_FILTER);
    let service = node.start_service(&[]);
    node.inject_fault(0, nvml::FIELD_REMAP_FAILURE, crate::support::NvmlFault::Value(1));
    service.wait_for_metric("gpu_health_state state=failed", 1.0);
}

#[test]
fn workload_record_is_complete_without_usage_series() {
    let node = create_default_slurm_node(1);
    node.write_config(BASIC_FILTER);
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    let service = node.start_service(&[]);
    run_hook(&node, "prolog", 42, "0");
    service.wait_for_polls(50);
    run_hook(&node, "epilog", 42, "0");
    service.wait_for_log("job 42: 1 GPU for ");
    assert!(service.read_log().contains("stalled_ratio"), "{}", service.read_log());
}

#[test]
fn filter_warns_of_alert_metrics_and_typos() {
    let node = TestNode::with_gpus(1);
    node.write_config("[metrics]\nexclude = [\"gpu_health_state\", \"gpu_cores\", \"gpu_powr*\"]");
    let output = node.run_command(&["check-config"]).assert_success();
    assert!(
        output.stdout.contains("the shipped alerts use: gpu_health_state.\n"),
        "{}",
        output.stdout
    );
    assert!(output.stdout.contains("\"gpu_powr*\" in metrics.exclude matches no metric"));
}

#[test]
fn minimal_set_keeps_alerts_in_40_series() {
    let node = crate::monitoring::create_busy_node_with_all_features();
    node.write_config(include_str!("../../deploy/rules/minimal-metrics.toml"));
    assert!(!node.run_command(&["check-config"]).stdout.contains("Warning"));
    let scrape = node.start_service(&[]).scrape_metrics();
    let series_count = scrape
        .series
        .iter()
        .filter(|series| series.labels.get("gpu").is_some_and(|index| index == "0"))
        .count();
    assert!((10..=40).contains(&series_count), "{}", scrape.text);
}

#[test]
fn peak_power_outlasts_burst() {
    let node = TestNode::with_gpus(1);
    node.start_service(&[]).scrape_metrics().assert_values("gpu_power_peak_watts -> absent");
    node.write_config("[metrics]\npeak_power_window = \"1h\"");
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_power_peak_watts", 70.0);
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    service.wait_for_metric("gpu_power_peak_watts", 448.0);
    node.with_model(0, |gpu| gpu.load = SimLoad::Idle);
    service.wait_for_metric("gpu_power_watts", 70.0).assert_values("gpu_power_peak_watts -> 448");
}
