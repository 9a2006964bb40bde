//! Discovery of the workloads on each GPU: pods, Slurm jobs, processes and MIG instances.

use gpuwarden_backends::sim::{SimGpu, SimLoad, SimMigDevice, SimProcess};

use crate::support::{
    Scrape, TestNode,
    kubelet::{FakeKubelet, encode_claim, encode_devices, encode_pod},
    wait_until_equal,
};

const GIB: u64 = 1 << 30;

pub fn create_mig_slice(id: u32, profile: &str) -> SimMigDevice {
    SimMigDevice {
        id,
        uuid: format!("MIG-00000000-0000-4000-8000-{id:012}"),
        profile: profile.into(),
        memory_bytes: 10 * GIB,
    }
}

pub fn create_process(pid: u32, gibibytes: u64, utilization_percent: u32) -> SimProcess {
    SimProcess { pid, memory_bytes: gibibytes * GIB, utilization_percent, instance_id: None }
}

/// Returns each allocation as `pod gpu/instance`, sorted.
fn list_allocations(scrape: &Scrape) -> Vec<String> {
    let get_labels = |name| scrape.get_label_values("gpu_allocation_info", name);
    let mut allocations: Vec<_> =
        (get_labels("pod").iter().zip(get_labels("gpu")).zip(get_labels("mig_instance")))
            .map(|((pod, gpu), instance)| format!("{pod} {gpu}/{instance}"))
            .collect();
    allocations.sort();
    allocations
}

#[test]
fn every_device_id_format_resolves_to_gpu() {
    let node = TestNode::with_gpus(3);
    // Minor numbers and indices disagree: index 0 is /dev/nvidia1.
    node.with_driver(|driver| driver.gpu_numbers = vec![1, 0, 2]);
    node.with_model(2, |gpu| {
        gpu.mig_devices = Some(vec![create_mig_slice(5, "1g.10gb"), create_mig_slice(6, "1g.10gb")])
    });
    let uuid = SimGpu::new(1).uuid;
    let mig_uuid = create_mig_slice(5, "").uuid;
    let cases = [
        ("a-whole 0/", encode_devices("nvidia.com/gpu", &[&uuid])),
        (
            "b-replicas 0/",
            encode_devices(
                "nvidia.com/gpu.shared",
                &[&format!("{uuid}::3"), &format!("{uuid}::4")],
            ),
        ),
        ("c-renamed 0/", encode_devices("example.com/accelerator", &[&uuid])),
        ("d-index 1/", encode_devices("nvidia.com/gpu", &["1"])),
        ("e-gke 0/", encode_devices("nvidia.com/gpu", &["nvidia1"])),
        ("f-gke-shared 1/", encode_devices("nvidia.com/gpu", &["nvidia0/vgpu2"])),
        ("g-slice 2/5", encode_devices("nvidia.com/mig-1g.10gb", &[&mig_uuid])),
        (
            "h-slice-replica 2/5",
            encode_devices("nvidia.com/mig-1g.10gb", &[&format!("{mig_uuid}::0")]),
        ),
        ("i-gke-slice 2/6", encode_devices("nvidia.com/gpu", &["nvidia2/gi6/vgpu0"])),
        ("j-claim 0/", encode_claim("gpu.nvidia.com", "gpu-1", "k8s.gpu.nvidia.com/claim=1234")),
        ("k-claimed-slice 2/", encode_claim("gpu.nvidia.com", "gpu-2-mig-1g10gb-19-0", "")),
        ("l-old-claim 0/", encode_claim("", "", &format!("k8s.gpu.nvidia.com/device={uuid}"))),
    ];
    let mut pods: Vec<_> = cases
        .iter()
        .map(|(expected, resources)| {
            encode_pod("team", expected.split(' ').next().unwrap(), resources.clone())
        })
        .collect();
    pods.extend([
        encode_pod(
            "team",
            "stale",
            encode_devices("nvidia.com/gpu", &["GPU-ffffffff-0000-4000-8000-000000000000"]),
        ),
        encode_pod("team", "network", encode_devices("rdma/hca", &["0"])),
        encode_pod("team", "nvidias-network", encode_devices("nvidia.com/mlnxnics", &["0"])),
        encode_pod("team", "other-claim", encode_claim("gpu.example.com", "gpu-0", "")),
    ]);
    let _kubelet = FakeKubelet::start_server(node.get_path("kubelet.sock"), &pods);
    let scrape = node.start_service(&[]).wait_for_metric("gpuwarden_kubelet_up", 1.0);
    assert_eq!(list_allocations(&scrape), cases.map(|(expected, _)| expected));
    scrape.assert_values(
        "gpuwarden_kubelet_unmatched_devices -> 1
         gpu_allocation_info pod=a-whole namespace=team container=main resource=nvidia.com/gpu job_id= -> 1
         gpu_power_watts gpu=0 pod= -> 70",
    );
}

#[test]
fn large_kubelet_response_is_accepted() {
    let node = TestNode::with_gpus(1);
    let large_pod =
        encode_pod("team", "bulk", encode_devices("example.com/token", &[&"x".repeat(6 << 20)]));
    let _kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[large_pod, encode_pod("team", "first", encode_devices("nvidia.com/gpu", &["0"]))],
    );
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_allocation_info pod=first", 1.0);
}

#[test]
fn deleted_pod_is_removed_from_allocations() {
    let node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[encode_pod("team", "first", encode_devices("nvidia.com/gpu", &["0"]))],
    );
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_allocation_info pod=first", 1.0);
    kubelet.set_pods(&[encode_pod("team", "second", encode_devices("nvidia.com/gpu", &["0"]))]);
    assert_eq!(
        list_allocations(&service.wait_for_metric("gpu_allocation_info pod=second", 1.0)),
        ["second 0/"]
    );
}

#[test]
fn kubelet_outage_does_not_affect_gpu_metrics() {
    let node = TestNode::with_gpus(1);
    let pods = [encode_pod("team", "train", encode_devices("nvidia.com/gpu", &["0"]))];
    let service = node.start_service(&[]);
    let count_gpu_series = |scrape: Scrape| {
        let names = scrape.series.iter().map(|series| &series.name);
        names.filter(|name| name.starts_with("gpu_") && !name.starts_with("gpu_workload_")).count()
    };
    service.scrape_metrics().assert_values("gpuwarden_kubelet_up -> absent");
    let baseline_count = count_gpu_series(service.scrape_metrics());
    for _ in 0..2 {
        let kubelet = FakeKubelet::start_server(node.get_path("kubelet.sock"), &pods);
        service.wait_for_metric("gpu_allocation_info pod=train", 1.0);
        drop(kubelet);
        let scrape = service.wait_for_metric("gpu_allocation_info", None);
        scrape.assert_values("gpuwarden_kubelet_up -> 0");
        assert_eq!(count_gpu_series(scrape), baseline_count);
    }
    std::fs::remove_file(node.get_path("kubelet.sock")).unwrap();
    let _unresponsive_listener =
        std::os::unix::net::UnixListener::bind(node.get_path("kubelet.sock")).unwrap();
    assert_eq!(count_gpu_series(service.wait_for_polls(30)), baseline_count);
    service.assert_clean_shutdown();
}

#[test]
fn workload_metrics_sum_their_processes() {
    let node = TestNode::with_gpus(1);
    let container_id = "ab".repeat(32);
    node.write_file(&format!("containers/infer-7d9_serving_model-server-{container_id}.log"), "");
    for (pid, cgroup) in [
        (
            10,
            format!("0::/kubepods.slice/kubepods-pod1.slice/cri-containerd-{container_id}.scope\n"),
        ),
        (11, format!("3:memory:/kubepods/pod1/{container_id}\n")),
        (20, "0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0\n".into()),
        (30, "4:devices:/slurm/uid_1000/job_43/step_0\n".into()),
        (40, "0::/user.slice/session-1.scope\n".into()),
    ] {
        node.write_file(&format!("proc/{pid}/cgroup"), cgroup);
    }
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Busy;
        gpu.processes = vec![
            create_process(10, 1, 25),
            create_process(11, 2, 25),
            create_process(20, 4, 0),
            create_process(40, 8, 10),
            create_process(50, 16, 5),
        ];
        gpu.processes.push(SimProcess { memory_bytes: u64::MAX, ..create_process(30, 0, 7) });
    });
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values(
        "gpu_processes -> 6
         gpu_workload_memory_used_bytes namespace=serving pod=infer-7d9 container=model-server -> 3221225472
         gpu_workload_utilization_ratio pod=infer-7d9 -> 0.5
         gpu_workload_memory_used_bytes job_id=42 -> 4294967296
         gpu_workload_utilization_ratio job_id=42 -> 0
         gpu_workload_memory_used_bytes job_id=43 -> absent
         gpu_workload_utilization_ratio job_id=43 -> 0.07
         gpu_allocation_info job_id=42 pod= -> 1
         gpu_process_memory_used_bytes -> absent",
    );
    node.with_model(0, |gpu| gpu.processes.clear());
    service
        .wait_for_metric("gpu_processes", 0.0)
        .assert_values("gpu_workload_memory_used_bytes -> absent\ngpu_allocation_info -> absent");
}

/// Creates a GPU with 300 processes, whose memory use in bytes equals their PID.
fn create_node_with_many_processes() -> TestNode {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| {
        gpu.processes = (1..=300)
            .map(|pid| SimProcess { memory_bytes: pid.into(), ..create_process(pid, 0, 1) })
            .collect()
    });
    node
}

#[test]
fn process_utilization_is_not_read_by_default() {
    let node = create_node_with_many_processes();
    node.start_service(&[]).scrape_metrics().assert_values("gpu_processes -> 300");
    assert_eq!(
        node.count_calls("nvmlDeviceGetProcessUtilization"),
        0,
        "no series requires this slow call unless workloads.max_processes is set"
    );
}

#[test]
fn process_series_are_limited_to_largest() {
    let mut node = create_node_with_many_processes();
    let scrape =
        node.set_option("WORKLOADS__MAX_PROCESSES", "2").start_service(&[]).scrape_metrics();
    assert_eq!(scrape.get_label_values("gpu_process_memory_used_bytes", "pid"), ["300", "299"]);
    scrape.assert_values("gpu_process_utilization_ratio pid=299 -> 0.01");
}

#[test]
fn mig_series_follow_repartitioning() {
    let node = TestNode::with_gpus(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_42\n");
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| {
        gpu.mig_devices =
            Some(vec![create_mig_slice(1, "3g.40gb"), create_mig_slice(2, "1g.10gb+me")]);
        gpu.processes = vec![SimProcess { instance_id: Some(2), ..create_process(10, 3, 0) }];
    });
    service.wait_for_metric("gpu_mig_activity_ratio mig_instance=2 unit=sm", 0.59).assert_values(
        "gpu_mig_activity_ratio mig_instance=1 unit=sm -> 0
         gpu_mig_info mig_instance=2 profile=1g.10gb+me -> 1
         gpu_mig_memory_used_bytes mig_instance=2 -> 3221225472
         gpu_mig_memory_total_bytes mig_instance=1 -> 10737418240
         gpu_allocation_info job_id=42 mig_instance=2 -> 1
         gpu_workload_utilization_ratio -> absent
         gpu_utilization_ratio -> absent
         gpu_power_watts -> 448",
    );
    node.with_model(0, |gpu| gpu.mig_devices = Some(vec![create_mig_slice(9, "7g.80gb")]));
    wait_until_equal(
        || service.scrape_metrics().get_label_values("gpu_mig_sm_occupancy_ratio", "mig_instance"),
        ["9"],
    );
    node.with_model(0, |gpu| gpu.mig_devices = None);
    service.wait_for_metric("gpu_mig_info", None);
    service.wait_for_metric("gpu_utilization_ratio", 0.9).assert_values("gpu_up -> 1");
}
