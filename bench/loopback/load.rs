//! HTTP benchmarks: throughput, latency per route, scaling with the GPU count, and workload
//! attribution.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use gpuwarden_backends::sim::{SimMigDevice, SimProcess};

use crate::{
    measure::{
        SAMPLE_COUNT, compute_median, create_benchmark_node, fetch_path, get_cpu_time,
        measure_milliseconds, read_memory_megabytes, run_wrk,
    },
    support::{
        NvmlFault, ServiceProcess, TestNode,
        kubelet::{FakeKubelet, encode_devices, encode_pod},
        tls::{CertificateAuthority, create_http_agent},
    },
};

pub fn benchmark_throughput() {
    let node = create_benchmark_node(8);
    node.with_driver(|driver| driver.logs_calls = true);
    let service = node.start_service(&[]);
    let count_calls_during = |operation: &dyn Fn() -> String| {
        let initial_call_count = node.get_calls().len();
        format!("{}; {} driver calls", operation(), node.get_calls().len() - initial_call_count)
    };
    sleep(Duration::from_secs(2));
    println!(
        "no scrapes: {}",
        count_calls_during(&|| format!(
            "{:.0} ms",
            measure_milliseconds(|| sleep(Duration::from_secs(10)))
        ))
    );
    for encoding in ["gzip", "identity"] {
        println!("8 GPUs, {encoding}: {}", count_calls_during(&|| run_wrk(&service, encoding, 8)));
    }
    node.inject_fault(3, "*", NvmlFault::Hang);
    println!(
        "hung GPU reported down after {:.0} ms",
        measure_milliseconds(|| drop(service.wait_for_metric("gpu_up gpu=3", 0.0)))
    );
    println!("one GPU hung, gzip: {}", run_wrk(&service, "gzip", 8));
}

/// Creates `slice_count` MIG instances on each GPU, and distributes `pod_count` pods with one
/// process each over the devices.
fn create_workloads(
    node: &TestNode,
    gpu_count: u32,
    slice_count: u32,
    pod_count: u32,
) -> FakeKubelet {
    let format_slice_uuid = |gpu: u32, id: u32| format!("MIG-00000000-0000-4000-{gpu:04}-{id:012}");
    for gpu_number in (0..gpu_count).filter(|_| slice_count > 0) {
        let create_slice = |id| SimMigDevice {
            id,
            uuid: format_slice_uuid(gpu_number, id),
            profile: "1g.10gb".into(),
            memory_bytes: 10 << 30,
        };
        node.with_model(gpu_number, |gpu| {
            gpu.mig_devices = Some((0..slice_count).map(create_slice).collect())
        });
    }
    let add_pod = |pid: u32| {
        let gpu_number = pid % gpu_count;
        let instance_id = (slice_count > 0).then(|| pid / gpu_count % slice_count);
        node.with_model(gpu_number, |gpu| {
            gpu.processes.push(SimProcess {
                pid,
                memory_bytes: 1 << 20,
                utilization_percent: 1,
                instance_id,
            })
        });
        node.write_file(&format!("proc/{pid}/cgroup"), format!("0::/kubepods/pod1/{pid:064x}\n"));
        node.write_file(&format!("containers/job-{pid}_team_main-{pid:064x}.log"), "");
        let device =
            instance_id.map_or(gpu_number.to_string(), |id| format_slice_uuid(gpu_number, id));
        encode_pod(
            "team",
            &format!("job-{pid}"),
            encode_devices("nvidia.com/gpu", &[&format!("{device}::{pid}")]),
        )
    };
    FakeKubelet::start_server(
        node.get_path("kubelet.sock"),
        &(1..=pod_count).map(add_pod).collect::<Vec<_>>(),
    )
}

/// Requests `paths` once a second, so that each scrape is encoded again. Returns the median
/// latency of each path in ms, and the CPU time in ms per second.
fn measure_steady_state(
    service: &ServiceProcess,
    duration_seconds: u32,
    paths: &[&str],
) -> (Vec<f64>, f64) {
    let start_time = Instant::now();
    let initial_cpu_time = get_cpu_time(service);
    let mut latencies_ms = vec![Vec::new(); paths.len()];
    for _ in 0..duration_seconds {
        sleep(Duration::from_secs(1));
        paths.iter().zip(&mut latencies_ms).for_each(|(path, latencies_ms)| {
            latencies_ms.push(measure_milliseconds(|| fetch_path(service, path)))
        });
    }
    (
        latencies_ms.into_iter().map(compute_median).collect(),
        (get_cpu_time(service) - initial_cpu_time).as_secs_f64()
            / start_time.elapsed().as_secs_f64()
            * 1e3,
    )
}

pub fn benchmark_routes() {
    println!("median ms: /metrics, the same from cache, /api/v1/gpus, events, history, /, /readyz");
    for gpu_count in [1, 8, 80] {
        for features in [
            "none",
            "compat",
            "attribution",
            "tls",
            "enforcement",
            "compat attribution tls enforcement",
        ] {
            let mut node = create_benchmark_node(gpu_count);
            let authority = CertificateAuthority::new("bench");
            if features.contains("compat") {
                node.set_option("COMPAT", "dcgm");
            }
            if features.contains("enforcement") {
                node.enforce_rule("sm = 1410");
            }
            if features.contains("tls") {
                let server_credentials = authority.issue_loopback_certificate();
                node.write_file("web.yml", serde_json::json!({ "tls_server_config": { "cert": server_credentials.certificate_pem, "key": server_credentials.key_pem } }).to_string());
                node.set_option("WEB__CONFIG_FILE", "web.yml");
            }
            let _kubelet = features
                .contains("attribution")
                .then(|| create_workloads(&node, gpu_count, 0, gpu_count * 4));
            let mut service = ServiceProcess::start_listening(node.build_command(&[]));
            service.agent = create_http_agent(Some(&authority), None);
            sleep(Duration::from_secs(1));
            let (latencies_ms, _) = measure_steady_state(
                &service,
                3,
                &[
                    "/metrics",
                    "/metrics",
                    "/api/v1/gpus",
                    "/api/v1/events",
                    "/api/v1/history",
                    "/",
                    "/readyz",
                ],
            );
            println!("{gpu_count} GPUs, {features}: {latencies_ms:.2?}");
        }
    }
}

/// Uses `--demo`, whose reads have negligible cost, to measure only gpuwarden's overhead.
pub fn benchmark_scaling() {
    for gpu_count in [1, 8, 80] {
        let node = create_benchmark_node(0);
        let service = node.start_service(&[&format!("--demo={gpu_count}"), "--enforce"]);
        let (latencies_ms, cpu_ms_per_second) = measure_steady_state(&service, 20, &["/metrics"]);
        println!(
            "{gpu_count} GPUs: {cpu_ms_per_second:.2} ms of CPU per second, {:.1} MB resident, scrape {:.2} ms",
            read_memory_megabytes(&service, "VmRSS"),
            latencies_ms[0]
        );
    }
}

pub fn benchmark_attribution() {
    for (gpu_count, pod_count) in [(8, 500), (80, 5000)] {
        let node = create_benchmark_node(gpu_count);
        let _kubelet = create_workloads(&node, gpu_count, 7, pod_count);
        let service = node.start_service(&[]);
        service.wait_for_metric("gpuwarden_kubelet_unmatched_devices", 0.0);
        let (latencies_ms, cpu_ms_per_second) =
            measure_steady_state(&service, 20, &["/metrics", "/api/v1/gpus"]);
        let scrape = service.scrape_metrics();
        let [poll_seconds, poll_count] = ["poll_seconds", "polls"].map(|name| {
            scrape.get_value(&format!("gpuwarden_{name}_total group=workloads")).unwrap()
        });
        let allocation_count = scrape.select_series("gpu_allocation_info").count();
        let series_count = scrape.series.len();
        println!(
            "{gpu_count} GPUs of 7 slices, {allocation_count} pods, {series_count} series: /metrics and /api/v1/gpus {latencies_ms:.1?} ms, {cpu_ms_per_second:.1} ms of CPU per second, {:.1} MB",
            read_memory_megabytes(&service, "VmRSS")
        );
        println!(
            "  status {:.0} ms; one GPU's workloads poll {:.2} ms, including time in the fake driver",
            compute_median(
                (0..SAMPLE_COUNT)
                    .map(|_| measure_milliseconds(|| drop(
                        node.run_command(&["status"]).assert_success()
                    )))
                    .collect()
            ),
            poll_seconds / poll_count * 1e3
        );
    }
}

pub fn benchmark_xids() {
    const XID_GRAPHICS_EXCEPTION: u32 = 13;
    const XID_GPU_LOST: u32 = 79;
    let node = create_benchmark_node(8);
    let service = node.start_service(&[]);
    let format_record = |sequence| {
        format!(
            "4,{sequence},1,-;NVRM: Xid (PCI:0000:18:00): {}, pid=1, name=a, fault\n",
            if sequence == 100_000 { XID_GPU_LOST } else { XID_GRAPHICS_EXCEPTION }
        )
    };
    let records: String = (0..=100_000).map(format_record).collect();
    let detection_ms = measure_milliseconds(|| {
        std::fs::write(node.get_path("kmsg"), records).unwrap();
        service.wait_for_metric("gpu_health_state gpu=0 state=failed", 1.0);
    });
    let (latencies_ms, _) =
        measure_steady_state(&service, 5, &["/metrics", "/api/v1/gpus", "/api/v1/events"]);
    println!(
        "fault queued after 100,000 XIDs reported in {detection_ms:.0} ms; then /metrics, gpus and events {latencies_ms:.2?} ms, {:.1} MB",
        read_memory_megabytes(&service, "VmRSS")
    );
}
