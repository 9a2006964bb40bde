//! Attribution of GPU time and energy to workloads.

use gpuwarden_backends::sim::{SimLoad, SimProcess};

use crate::{
    support::{
        Scrape, ServiceProcess, TestNode,
        kubelet::{FakeKubelet, encode_devices, encode_pod},
        nvml, wait_until,
    },
    workloads::{create_mig_slice, create_process},
};

fn sum_series(scrape: &Scrape, selector: &str) -> f64 {
    scrape.select_series(selector).map(|series| series.value).sum()
}

fn wait_for_allocated_seconds(
    service: &ServiceProcess,
    selector: &str,
    min_seconds: f64,
) -> Scrape {
    wait_until(|| {
        let scrape = service.scrape_metrics();
        let allocated_seconds =
            sum_series(&scrape, &format!("gpu_workload_allocated_seconds_total {selector}"));
        if allocated_seconds > min_seconds { Ok(scrape) } else { Err(scrape.text) }
    })
}

fn create_pod_on_first_gpu(name: &str) -> Vec<u8> {
    encode_pod("team", name, encode_devices("nvidia.com/gpu", &["0"]))
}

#[test]
fn shared_gpu_is_attributed_by_utilization() {
    let node = TestNode::with_gpus(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_1\n");
    node.write_file("proc/20/cgroup", "0::/slurm/uid_1/job_2\n");
    node.start_energy_counter(0);
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Busy;
        gpu.processes = vec![create_process(10, 1, 20), create_process(20, 1, 60)];
    });
    let scrape = wait_for_allocated_seconds(&node.start_service(&[]), "job_id=1", 0.5);
    let [allocated_ratio, busy_ratio, energy_ratio] =
        ["allocated_seconds", "busy_seconds", "energy_joules"].map(|name| {
            let get_job_total =
                |job_id| sum_series(&scrape, &format!("gpu_workload_{name}_total job_id={job_id}"));
            get_job_total(2) / get_job_total(1)
        });
    assert!(
        allocated_ratio == 1.0
            && (busy_ratio - 3.0).abs() < 0.05
            && (1.5..3.0).contains(&energy_ratio),
        "{}",
        scrape.text
    );
}

#[test]
fn workload_series_expires_after_pod_ends() {
    let mut node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[create_pod_on_first_gpu("brief")],
    );
    let service = node.set_option("POLL__SLOW_INTERVAL", "50ms").start_service(&[]);
    wait_for_allocated_seconds(&service, "pod=brief", 0.0);
    kubelet.set_pods(&[]);
    assert!(
        sum_series(
            &service.wait_for_metric("gpu_allocation_info", None),
            "gpu_workload_allocated_seconds_total"
        ) > 0.0
    );
    service.wait_for_metric("gpu_workload_allocated_seconds_total", None);
}

#[test]
fn new_workload_series_starts_at_zero() {
    let mut node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(node.get_path("kubelet.sock"), &[]);
    let service = node.set_option("POLL__SLOW_INTERVAL", "1h").start_service(&[]);
    for name in ["first", "second"] {
        kubelet.set_pods(&[create_pod_on_first_gpu(name)]);
        service.wait_for_metric(&format!("gpu_workload_allocated_seconds_total pod={name}"), 0.0);
    }
    service.scrape_metrics().assert_values("gpu_workload_allocated_seconds_total pod=first -> 0");
}

#[test]
fn pod_between_two_scrapes_is_accounted() {
    let node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(node.get_path("kubelet.sock"), &[]);
    let service = node.start_service(&[]);
    let usage_path = node.get_journal_path(0).with_file_name("usage.json");
    kubelet.set_pods(&[create_pod_on_first_gpu("brief")]);
    wait_until(|| std::fs::read(&usage_path).map_err(|error| error.to_string()));
    kubelet.set_pods(&[]);
    service.wait_for_metric("gpu_allocation_info", None);
    wait_for_allocated_seconds(&service, "pod=brief", 0.0);
}

#[test]
fn usage_counters_continue_across_crash() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    node.start_energy_counter(0);
    let _kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[create_pod_on_first_gpu("long")],
    );
    let service = node.start_service(&[]);
    let scrape_before_crash = wait_for_allocated_seconds(&service, "pod=long", 0.3);
    service.kill_process();
    std::thread::sleep(std::time::Duration::from_secs(1));

    let service = node.start_service(&[]);
    let first_scrape = service.scrape_metrics();
    for name in ["allocated_seconds", "busy_seconds", "energy_joules"]
        .map(|name| format!("gpu_workload_{name}_total"))
    {
        assert!(
            sum_series(&first_scrape, &name) >= sum_series(&scrape_before_crash, &name),
            "{name}"
        );
    }
    let later_scrape = wait_for_allocated_seconds(
        &service,
        "pod=long",
        sum_series(&scrape_before_crash, "gpu_workload_allocated_seconds_total") + 1.0,
    );
    let get_unallocated_seconds = |scrape| sum_series(scrape, "gpu_unallocated_seconds_total");
    assert_eq!(
        get_unallocated_seconds(&later_scrape),
        get_unallocated_seconds(&scrape_before_crash)
    );
}

#[test]
fn pod_is_accounted_across_restart_in_kubelet_outage() {
    let node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[create_pod_on_first_gpu("long")],
    );
    let service = node.start_service(&[]);
    let earlier_scrape = wait_for_allocated_seconds(&service, "pod=long", 0.0);
    drop(kubelet);
    service.assert_clean_shutdown();

    let later_scrape = wait_for_allocated_seconds(&node.start_service(&[]), "pod=long", 3.0);
    assert_eq!(
        sum_series(&later_scrape, "gpu_unallocated_seconds_total"),
        sum_series(&earlier_scrape, "gpu_unallocated_seconds_total")
    );
}

#[test]
fn ended_workload_waits_for_scraper_beyond_retention() {
    let mut node = TestNode::with_gpus(1);
    let kubelet = FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &[create_pod_on_first_gpu("brief")],
    );
    // The retention is 1.8 s.
    let service = node.set_option("POLL__SLOW_INTERVAL", "30ms").start_service(&[]);
    let usage_path = node.get_journal_path(0).with_file_name("usage.json");
    wait_until(|| std::fs::read(&usage_path).map_err(|error| error.to_string()));
    kubelet.set_pods(&[]);
    service.wait_for_log("team/brief: 1 GPU");
    std::thread::sleep(std::time::Duration::from_secs(3));
    service.scrape_metrics().assert_values("gpu_workload_allocated_seconds_total pod=brief -> 0");
    wait_for_allocated_seconds(&service, "pod=brief", 0.0);
}

#[test]
fn docker_container_is_a_workload() {
    let node = TestNode::with_gpus(1);
    node.write_file(
        "proc/10/cgroup",
        format!("0::/system.slice/docker-{}.scope\n", "ab".repeat(32)),
    );
    node.with_model(0, |gpu| gpu.processes = vec![create_process(10, 1, 20)]);
    let service = node.start_service(&[]);
    wait_for_allocated_seconds(&service, "container=abababababab pod=", 0.0);
    node.with_model(0, |gpu| gpu.processes.clear());
    service.wait_for_log("container abababababab: 1 GPU");
}

/// Creates a GPU with three MIG instances: job 1 uses two, and a process with no job uses the third.
fn create_node_with_mig_job() -> TestNode {
    let node = TestNode::with_gpus(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_1\n");
    node.with_model(0, |gpu| {
        gpu.mig_devices = Some(vec![
            create_mig_slice(1, "3g.40gb"),
            create_mig_slice(2, "1g.10gb"),
            create_mig_slice(3, "1g.10gb"),
        ]);
        let create_mig_process = |instance_id, gibibytes| SimProcess {
            instance_id: Some(instance_id),
            ..create_process(10, gibibytes, 0)
        };
        gpu.processes = vec![
            create_mig_process(1, 30),
            create_mig_process(2, 5),
            SimProcess { pid: 99, ..create_mig_process(3, 2) },
        ];
    });
    node
}

#[test]
fn mig_time_is_attributed_by_slice_size() {
    let node = create_node_with_mig_job();
    let service = node.start_service(&[]);
    let earlier_scrape = wait_for_allocated_seconds(&service, "job_id=1", 0.0);
    let later_scrape = wait_for_allocated_seconds(&service, "job_id=1", 2.0);
    let compute_delta = |name| sum_series(&later_scrape, name) - sum_series(&earlier_scrape, name);
    let ratio = compute_delta("gpu_workload_allocated_seconds_total")
        / compute_delta("gpu_unallocated_seconds_total");
    assert!((ratio - 4.0 / 3.0).abs() < 0.05, "{ratio}");
}

#[test]
fn mig_memory_is_reported_per_allocation() {
    let node = create_node_with_mig_job();
    let service = node.start_service(&[]);
    wait_for_allocated_seconds(&service, "job_id=1", 0.0);
    let gpu = &service.fetch_gpus_json()["gpus"][0];
    let memory = [
        &gpu["allocations"][0]["memory_bytes"],
        &gpu["allocations"][1]["memory_bytes"],
        &gpu["unowned_memory_bytes"],
    ];
    assert_eq!(memory.map(|bytes| bytes.as_u64().unwrap() >> 30), [30, 5, 2]);
}

#[test]
fn job_id_is_resolved_from_sluid() {
    let node = TestNode::with_gpus(1);
    let scope = "/system.slice/slurmstepd.scope";
    node.write_file("proc/10/cgroup", format!("0::{scope}/sEKNKTV3WPV500/step_0/user/task_0\n"));
    node.write_file(
        &format!("sys/fs/cgroup{scope}/sEKNKTV3WPV500/step_0/slurm/cgroup.procs"),
        "9\n",
    );
    node.write_file("proc/9/cmdline", "slurmstepd: [4711.0]\0");
    node.write_file("proc/20/cgroup", format!("0::{scope}/sEKNKTV3WPV600/step_0/user/job_1\n"));
    node.with_model(0, |gpu| gpu.processes = [10, 20].map(|pid| create_process(pid, 1, 0)).into());
    let scrape = node.start_service(&[]).scrape_metrics();
    assert_eq!(
        scrape.get_label_values("gpu_allocation_info", "job_id"),
        ["4711", "sEKNKTV3WPV600"]
    );
}

#[test]
fn container_is_resolved_from_truncated_log_name() {
    let node = TestNode::with_gpus(1);
    let container_id = "ab".repeat(32);
    let pod_name = "p".repeat(220);
    let log_name = format!("{pod_name}_team_main-{container_id}");
    node.write_file(&format!("containers/{}.log", &log_name[..251]), "");
    node.write_file("proc/30/cgroup", format!("0::/kubepods/pod1/{container_id}\n"));
    node.with_model(0, |gpu| gpu.processes = vec![create_process(30, 1, 0)]);
    let scrape = node.start_service(&[]).scrape_metrics();
    assert_eq!(
        scrape.get_label_values("gpu_workload_memory_used_bytes namespace=team", "pod"),
        [pod_name]
    );
}

#[test]
fn attribution_continues_when_process_list_fails() {
    let node = TestNode::with_gpus(1);
    node.write_file("proc/10/cgroup", "0::/slurm/uid_1/job_1\n");
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Busy;
        gpu.processes = vec![create_process(10, 1, 90)];
    });
    let service = node.start_service(&[]);
    wait_for_allocated_seconds(&service, "job_id=1", 0.0);
    node.inject_fault(0, "nvmlDeviceGetComputeRunningProcesses_v3", nvml::UNKNOWN_ERROR);
    let initial_seconds = sum_series(
        &service.wait_for_metric("gpu_processes", None),
        "gpu_workload_allocated_seconds_total",
    );
    wait_for_allocated_seconds(&service, "job_id=1", initial_seconds + 1.0);
}
