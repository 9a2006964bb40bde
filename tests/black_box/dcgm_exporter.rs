//! The binary under the name `dcgm-exporter`, and counters files.

use gpuwarden_backends::sim::SimLoad;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    pod_labels::{FakeApiServer, build_pod, start_kubelet},
    support::{NvmlFault, TestNode, wait_until_equal},
};

fn link_as_dcgm_exporter(node: &mut TestNode) {
    let link_path = node.get_path("dcgm-exporter");
    std::os::unix::fs::symlink(&node.binary_path, &link_path).unwrap();
    node.binary_path = link_path;
    node.set_option("LISTEN", "")
        .set_env("DCGM_EXPORTER_LISTEN", "127.0.0.1:0")
        .set_env("NODE_NAME", "node-7");
}

fn create_node_with_counters(counters: impl AsRef<[u8]>) -> TestNode {
    let mut node = TestNode::with_gpus(1);
    link_as_dcgm_exporter(&mut node);
    node.write_file("counters.csv", counters);
    node.set_env("DCGM_EXPORTER_COLLECTORS", "counters.csv");
    node
}

#[test]
fn operator_environment_serves_default_fields() {
    let mut node = TestNode::with_gpus(1);
    link_as_dcgm_exporter(&mut node);
    node.set_env("DCGM_EXPORTER_KUBERNETES", "true")
        .set_env("DCGM_EXPORTER_COLLECTORS", "/etc/dcgm-exporter/dcp-metrics-included.csv")
        .set_env("DCGM_REMOTE_HOSTENGINE_INFO", "nvidia-dcgm:5555");
    let _kubelet = start_kubelet(&node, "0");
    let service = node.start_service(&["-c", "30000"]);
    assert_eq!(service.fetch_path("/health"), (200, "OK".into()));
    let scrape = service
        .wait_for_metric("DCGM_FI_DEV_SM_CLOCK pod=train Hostname=node-7 hostname=node-7", 345.0);
    scrape.assert_values(
        "DCGM_FI_DEV_SM_CLOCK_HERTZ -> 345000000
         DCGM_FI_PROF_SM_ACTIVE -> absent",
    );
    assert!(scrape.series.iter().all(|series| series.name.starts_with("DCGM_")));
}

#[test]
fn counters_file_sets_fields_types_and_labels() {
    let text = "\u{feff}# Format,,\r\nDCGM_FI_DEV_GPU_TEMP_CELSIUS, counter, Hot, or \"not\"\r\n\
                DCGM_FI_DEV_VBIOS_VERSION, label, x\r\nDCGM_FI_DEV_PCIE_MAX_LINK_GEN, label, x\r\n";
    let utf16_bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16_bytes] {
        let node = create_node_with_counters(bytes);
        let scrape =
            node.start_service(&["-n", "--replace-blanks-in-model-name=true"]).scrape_metrics();
        assert!(
            scrape.text.contains("# TYPE DCGM_FI_DEV_GPU_TEMP_CELSIUS counter"),
            "{}",
            scrape.text
        );
        assert!(
            scrape.series.len() == 1
                && scrape.series[0].labels.contains_key("DCGM_FI_DEV_VBIOS_VERSION")
        );
        scrape.assert_values(
            "DCGM_FI_DEV_GPU_TEMP_CELSIUS Hostname= DCGM_FI_DEV_PCIE_MAX_LINK_GEN=5 modelName=NVIDIA-H100-80GB-HBM3 -> 34",
        );
    }
}

#[test]
fn unserved_fields_are_listed_and_logged_once() {
    let node = create_node_with_counters(
        "DCGM_FI_DEV_SM_CLOCK,gauge\n\ndcgm_made_up,gauge\nDCGM_FI_DEV_FAN_SPEED,gauge\n",
    );
    let output = node.run_command(&["check-config"]).assert_success();
    assert!(
        output.stdout.contains(
            "Counters file: 1 of 3 fields are served.
  line 1, DCGM_FI_DEV_SM_CLOCK: served
  line 3, dcgm_made_up: not served: gpuwarden has no such field
  line 4, DCGM_FI_DEV_FAN_SPEED: not served: no GPU on this node reports it\n"
        ),
        "{}",
        output.stdout
    );
    let service = node.start_service(&[]);
    service.wait_for_log("DCGM_FI_DEV_FAN_SPEED");
    service.scrape_metrics();
    assert_eq!(service.assert_clean_shutdown().matches("a field in the counters file").count(), 2);
}

#[test]
fn missing_counters_file_is_an_error() {
    let node = create_node_with_counters("");
    node.run_command(&["-f", "other.csv"]).assert_failure("cannot read other.csv");
}

#[test]
fn long_flag_may_have_one_hyphen() {
    let mut node = TestNode::with_gpus(1);
    link_as_dcgm_exporter(&mut node);
    node.run_command(&["-collectors=absent.csv", "-debug", "check-config"])
        .assert_failure("absent.csv");
}

#[test]
fn dcgm_exporter_never_writes() {
    let mut node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let mut enforcer = node.start_service(&[]);
    enforcer.wait_for_state(0, "in_policy");
    enforcer.send_signal(Signal::SIGUSR2);
    enforcer.wait_for_exit();
    let writes = node.get_writes();

    link_as_dcgm_exporter(&mut node);
    node.set_option("ENFORCE__MODE", "on").set_option("METRICS__INCLUDE", "*");
    let service = node.start_service(&[]);
    service.wait_for_polls(20);
    service.wait_for_state(0, "off");
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), writes);
}

#[test]
fn graphics_activity_is_busy_time_before_hopper() {
    let node = create_node_with_counters(
        "DCGM_FI_PROF_GR_ENGINE_ACTIVE,gauge\nDCGM_FI_PROF_SM_ACTIVE,gauge",
    );
    node.inject_fault(0, "nvmlGpmQueryDeviceSupport", NvmlFault::Value(0));
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    let service = node.start_service(&[]);
    wait_until_equal(
        || {
            service
                .scrape_metrics()
                .get_value("DCGM_FI_PROF_GR_ENGINE_ACTIVE")
                .map(|ratio| (ratio * 100.0).round())
        },
        Some(90.0),
    );
    service.scrape_metrics().assert_values("DCGM_FI_PROF_SM_ACTIVE -> absent");
}

#[test]
fn event_counters_count_edges_and_xids() {
    let node = create_node_with_counters(
        "DCGM_EXP_CLOCK_EVENTS_TOTAL,counter\nDCGM_EXP_XID_ERRORS_TOTAL,counter",
    );
    let service = node.start_service(&[]);
    for count in [1.0, 2.0] {
        node.with_model(0, |gpu| gpu.load = SimLoad::PowerCapped);
        service.wait_for_metric("DCGM_EXP_CLOCK_EVENTS_TOTAL clock_event=power_cap", count);
        node.with_model(0, |gpu| gpu.load = SimLoad::Idle);
        service.wait_for_metric("DCGM_EXP_CLOCK_EVENTS_TOTAL clock_event=gpu_idle", count);
    }
    node.with_model(0, |gpu| gpu.xids.push(31));
    service.wait_for_metric("DCGM_EXP_XID_ERRORS_TOTAL xid=31", 1.0);
}

#[test]
fn pod_labels_never_collide_with_series_labels() {
    let mut node = create_node_with_counters("DCGM_FI_DEV_SM_CLOCK,gauge");
    let labels = json!({"a.b/team": "ml", "gpu": "big", "1x": "y", "other": "z"});
    let _api_server =
        FakeApiServer::start_server(&mut node, Some(vec![build_pod("train", labels)]));
    let _kubelet = start_kubelet(&node, "0");
    node.set_env("DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", "team$,^gpu$,^1");
    let service = node.start_service(&[
        "-k",
        "--kubernetes-enable-pod-labels",
        "--kubernetes-enable-pod-uid",
    ]);
    service.wait_for_metric(
        "DCGM_FI_DEV_SM_CLOCK gpu=0 a_b_team=ml pod_label_gpu=big pod_label_1x=y other= pod_uid=uid-1",
        345.0,
    );
}

#[test]
fn job_mapping_directory_adds_hpc_job() {
    let node = create_node_with_counters("DCGM_FI_DEV_SM_CLOCK,gauge");
    node.write_file("jobs/0", "41\r\n42\n42\n");
    let service = node.start_service(&["--hpc-job-mapping-dir", "jobs"]);
    wait_until_equal(
        || service.scrape_metrics().get_label_values("DCGM_FI_DEV_SM_CLOCK", "hpc_job"),
        ["41", "42"],
    );
}
