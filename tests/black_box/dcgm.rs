//! The dcgm-exporter metric names and labels that `compat = "dcgm"` adds.

use gpuwarden_backends::sim::SimProcess;

use crate::{
    assert_golden,
    monitoring::{create_busy_node_with_all_features, wait_for_rates},
    support::{
        NvmlFault, TestNode,
        kubelet::{FakeKubelet, encode_devices, encode_pod},
        nvml,
    },
    workloads::{create_mig_slice, create_process},
};

#[test]
fn dcgm_metrics_match_golden_file() {
    let mut node = create_busy_node_with_all_features();
    node.set_option("COMPAT", "dcgm").set_env("NODE_NAME", "node-7");
    for field in [nvml::FIELD_RETIRED_SBE, nvml::FIELD_RETIRED_DBE, nvml::FIELD_RETIRED_PENDING] {
        node.inject_fault(0, field, NvmlFault::Value(1));
    }
    let service = node.start_service(&[]);
    assert_eq!(service.fetch_path("/health"), (200, "OK".into()));
    wait_for_rates(&service).assert_values("DCGM_FI_DEV_XID_ERRORS -> absent");
    node.with_model(0, |gpu| gpu.xids.push(79));
    service.wait_for_metric("DCGM_FI_DEV_XID_ERRORS err_code=79", 79.0);
    node.with_model(0, |gpu| gpu.xids.push(13));
    let scrape = service.wait_for_metric("DCGM_FI_DEV_XID_ERRORS err_code=13", 13.0);

    let lines = scrape
        .text
        .lines()
        .filter(|line| line.starts_with("DCGM_") || line.starts_with("# TYPE DCGM_"));
    let text: String = lines.map(|line| format!("{line}\n")).collect();
    assert_golden("tests/data/dcgm.prom", &text);
    let reference_page = gpuwarden::metrics::render_reference_page().unwrap();
    let (compat_section, _) = reference_page.split_once("## Fields that only").unwrap();
    let names =
        compat_section.lines().filter_map(|line| line.strip_prefix("| `DCGM_")?.split('`').next());
    let missing_names: Vec<_> =
        names.filter(|name| !text.contains(&format!("TYPE DCGM_{name} "))).collect();
    assert_eq!(missing_names, ["EXP_CLOCK_EVENTS_TOTAL"]);
}

#[test]
fn dcgm_series_are_labelled_per_mig_instance() {
    let mut node = TestNode::with_gpus(2);
    node.set_option("COMPAT", "dcgm")
        .set_option("DCGM__HOST_LABEL", "hostname")
        .set_env("NODE_NAME", "node-7");
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_42\n");
    node.with_model(1, |gpu| {
        gpu.mig_devices =
            Some(vec![create_mig_slice(1, "3g.40gb"), create_mig_slice(2, "1g.10gb")]);
        gpu.processes = vec![SimProcess { instance_id: Some(2), ..create_process(10, 3, 0) }];
    });
    let pods = [("alpha", "0"), ("omega", "0"), ("sliced", "nvidia1/gi1")]
        .map(|(name, id)| encode_pod("team", name, encode_devices("nvidia.com/gpu", &[id])));
    let _kubelet = FakeKubelet::start_server(node.get_path("kubelet.sock"), &pods);
    let service = node.start_service(&[]);
    node.with_gpu(1, |gpu| {
        gpu.xid_instance = Some(2);
        gpu.model.xids = vec![31];
    });
    service
        .wait_for_metric("DCGM_FI_DEV_XID_ERRORS", 31.0)
        .assert_values("DCGM_FI_DEV_XID_ERRORS GPU_I_ID=2 -> 31");
    service.wait_for_metric("gpuwarden_kubelet_up", 1.0).assert_values(
        "DCGM_FI_DEV_GPU_UTIL gpu=0 hostname=node-7 Hostname= pod=omega namespace=team container=main -> 0
         DCGM_FI_DEV_GPU_UTIL gpu=1 -> absent
         DCGM_FI_DEV_FB_USED gpu=1 GPU_I_ID= -> absent
         DCGM_FI_DEV_FB_USED GPU_I_ID=1 GPU_I_PROFILE=3g.40gb pod=sliced hpc_job= -> 0
         DCGM_FI_DEV_FB_USED GPU_I_ID=2 pod= hpc_job=42 -> 3072
         DCGM_FI_DEV_FB_FREE GPU_I_ID=2 -> 7168
         DCGM_FI_DEV_POWER_USAGE GPU_I_ID=2 -> 70",
    );
}
