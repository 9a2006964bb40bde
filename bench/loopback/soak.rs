//! Soak tests that detect leaks of memory, file descriptors and threads.

use std::{thread::sleep, time::Duration};

use gpuwarden_backends::sim::{SimLoad, SimProcess};

use crate::{
    measure::{create_benchmark_node, fetch_path, read_memory_megabytes},
    support::{ServiceProcess, TestNode, wait_until_equal},
};

fn start_fast_polling_service(
    gpu_count: u32,
    interval: &str,
    slow_interval: &str,
) -> (TestNode, ServiceProcess) {
    let mut node = create_benchmark_node(gpu_count);
    node.set_option("POLL__INTERVAL", interval)
        .set_option("POLL__SLOW_INTERVAL", slow_interval)
        .set_option("COMPAT", "dcgm");
    node.set_option("WORKLOADS__MAX_PROCESSES", "8")
        .set_option("ENFORCE__WINDOW", "1ms")
        .enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    (node, service)
}

fn print_resource_usage(stage: String, service: &ServiceProcess) {
    let anonymous_megabytes = read_memory_megabytes(service, "RssAnon");
    let descriptor_count = service.list_file_descriptors().len();
    println!(
        "{stage}: {anonymous_megabytes:.2} MB anonymous, {descriptor_count} descriptors, {} threads",
        service.count_threads()
    );
}

/// Scrapes continuously while jobs, drift, throttling and faults start and end.
pub fn run_poll_soak_test() {
    let (node, service) = start_fast_polling_service(2, "1ms", "10ms");
    let mut pid = 0;
    for target_poll_count in [10_000.0, 50_000.0, 100_000.0, 200_000.0, 300_000.0] {
        while service.scrape_metrics().get_value("gpuwarden_polls_total group=activity")
            < Some(target_poll_count)
        {
            pid += 1;
            node.write_file(&format!("proc/{pid}/cgroup"), format!("0::/slurm/job_{pid}\n"));
            node.with_model(pid % 2, |gpu| {
                gpu.processes = vec![SimProcess {
                    pid,
                    memory_bytes: 1,
                    utilization_percent: 1,
                    instance_id: None,
                }];
                gpu.load = if pid % 20 < 2 { SimLoad::Hot } else { SimLoad::Busy };
                gpu.direct_values.sm = Some(900);
            });
            fetch_path(&service, "/api/v1/events");
            sleep(Duration::from_millis(50));
        }
        print_resource_usage(format!("{target_poll_count} polls, {pid} jobs"), &service);
    }
}

pub fn run_reload_soak_test() {
    let (node, service) = start_fast_polling_service(2, "2ms", "10ms");
    for cycle in 1..=4000 {
        node.with_driver(|driver| driver.is_loaded = false);
        service.wait_for_metric("gpuwarden_backend_up backend=nvidia", 0.0);
        node.reload_driver(|_| {});
        wait_until_equal(
            || service.scrape_metrics().select_series("gpu_sm_occupancy_ratio").count(),
            2,
        );
        if [100, 1000, 2000, 3000, 4000].contains(&cycle) {
            print_resource_usage(
                format!("{cycle} cycles, {} writes", node.get_writes().len()),
                &service,
            );
        }
    }
}
