//! Driver calls that are slow or never return.

use crate::support::{
    NvmlFault, Scrape, ServiceProcess, TestNode, nvml, wait_until, wait_until_equal,
};

/// Starts a service that enforces `sm = 1410` on two GPUs, with a short `poll.hang_timeout`.
fn start_enforcing_service() -> (TestNode, ServiceProcess) {
    let mut node = TestNode::with_gpus(2);
    node.set_option("POLL__HANG_TIMEOUT", "1500ms").enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    (node, service)
}

/// Blocks the temperature call of GPU 0, and returns the first scrape that reports it down.
fn hang_first_gpu(node: &TestNode, service: &ServiceProcess) -> Scrape {
    node.inject_fault(0, nvml::FIELD_ENERGY, nvml::NOT_SUPPORTED);
    node.inject_fault(0, "nvmlDeviceGetTemperature", NvmlFault::Hang);
    service.wait_for_metric("gpu_up gpu=0", 0.0)
}

/// Fails enumeration until the service reinitializes NVML, then waits until GPU 1 is up.
fn force_driver_reopen(node: &TestNode, service: &ServiceProcess) {
    let init_count = node.count_calls("nvmlInit_v2");
    node.with_driver(|driver| {
        driver.faults.insert("nvmlDeviceGetCount_v2".into(), nvml::DRIVER_NOT_LOADED)
    });
    wait_until(|| {
        if node.count_calls("nvmlInit_v2") > init_count {
            Ok(())
        } else {
            Err(format!("nvmlInit_v2 call count is still {init_count}"))
        }
    });
    node.with_driver(|driver| driver.faults.clear());
    service.wait_for_metric("gpu_up gpu=1", 1.0);
}

#[test]
fn hung_gpu_is_isolated() {
    let (node, service) = start_enforcing_service();
    let scrape = hang_first_gpu(&node, &service);
    scrape.assert_values("gpu_up gpu=1 -> 1\ngpu_info gpu=0 -> 1\ngpu_power_watts gpu=0 -> absent\ngpu_clock_drifted gpu=0 -> absent");
    node.with_model(1, |gpu| gpu.reset_settings());
    wait_until_equal(|| node.get_writes().len(), 3);
}

#[test]
fn hung_gpu_leaks_no_threads() {
    let (node, service) = start_enforcing_service();
    hang_first_gpu(&node, &service);
    service.wait_for_polls(5);
    let initial_thread_count = service.count_threads();
    (0..2).for_each(|_| force_driver_reopen(&node, &service));
    assert!(service.count_threads() <= initial_thread_count);
}

#[test]
fn hung_gpu_recovers_after_driver_reopen() {
    let (node, service) = start_enforcing_service();
    hang_first_gpu(&node, &service);
    (0..2).for_each(|_| force_driver_reopen(&node, &service));
    node.clear_faults(0);
    service.wait_for_metric("gpu_up gpu=0", 1.0).assert_values("gpu_power_watts gpu=0 -> 70");
}

#[test]
fn hung_gpu_does_not_block_status() {
    let (node, service) = start_enforcing_service();
    node.inject_fault(0, "*", NvmlFault::Hang);
    service.wait_for_metric("gpu_up gpu=0", 0.0);
    let table = node.run_command(&["status"]).stdout;
    assert!(
        table.contains("a driver call has not returned") && table.matches("H100").count() == 2,
        "{table}"
    );
}

#[test]
fn shutdown_restores_all_but_hung_gpu() {
    let (node, service) = start_enforcing_service();
    node.inject_fault(0, "*", NvmlFault::Hang);
    service.wait_for_metric("gpu_up gpu=0", 0.0);
    service.assert_unrestored_shutdown(
        "GPU 0 (GPU-5133a7ed-0000-4000-8000-000000000000), since a driver call has not returned",
    );
    assert_eq!(node.get_writes()[2..], ["gpu1 reset application"]);
    node.run_command(&["restore"]).assert_failure("has not returned");
}

#[test]
fn service_is_not_ready_while_driver_init_hangs() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("POLL__HANG_TIMEOUT", "1s")
        .with_driver(|driver| driver.faults.insert("nvmlInit_v2".into(), NvmlFault::Hang));
    let service = ServiceProcess::start_listening(node.build_command(&[]));
    assert_eq!(service.fetch_path("/healthz").0, 200);
    service.wait_for_metric("gpuwarden_backend_up backend=nvidia", 0.0);
    wait_until_equal(
        || service.fetch_path("/readyz"),
        (503, "the driver has never been opened\n".into()),
    );
    node.run_command(&["status"]).assert_failure("has not returned");
    node.with_driver(|driver| driver.faults.clear());
    service.wait_for_metric("gpu_up", 1.0);
}

#[test]
fn readiness_waits_for_first_poll() {
    let node = TestNode::with_gpus(2);
    node.inject_fault(1, "nvmlDeviceGetName", NvmlFault::Hang);
    let service = ServiceProcess::start_listening(node.build_command(&[]));
    service.wait_for_metric("gpu_up gpu=0", 1.0);
    assert_eq!((service.fetch_path("/readyz").0, service.fetch_path("/healthz").0), (503, 200));
    node.clear_faults(1);
    wait_until_equal(|| service.fetch_path("/readyz").0, 200);
}

#[test]
fn slow_gpus_are_all_reported_up() {
    let mut node = TestNode::with_gpus(16);
    node.set_option("POLL__HANG_TIMEOUT", "");
    (0..16).for_each(|gpu_number| {
        node.inject_fault(gpu_number, "nvmlDeviceGetPowerUsage", NvmlFault::DelayMs(2000))
    });
    let service = node.start_service(&[]);
    assert_eq!(
        service
            .wait_for_polls(16)
            .select_series("gpu_up")
            .filter(|series| series.value == 1.0)
            .count(),
        16
    );
    assert!(!service.read_log().contains("down"));
}

#[test]
fn hung_driver_shutdown_marks_gpus_down() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("POLL__HANG_TIMEOUT", "1s").start_service(&[]);
    node.with_driver(|driver| {
        driver.is_loaded = false;
        driver.faults.insert("nvmlShutdown".into(), NvmlFault::Hang);
    });
    service
        .wait_for_metric("gpuwarden_backend_up backend=nvidia", 0.0)
        .assert_values("gpu_up -> 0");
    node.reload_driver(|driver| driver.faults.clear());
    service.wait_for_metric("gpu_up", 1.0);
}

#[test]
fn hung_event_wait_marks_only_source_down() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("POLL__HANG_TIMEOUT", "1s").start_service(&[]);
    node.inject_fault(0, "nvmlEventSetWait_v2", NvmlFault::Hang);
    service.wait_for_metric("gpu_fault_source_up source=events", 0.0).assert_values("gpu_up -> 1");
    node.clear_faults(0);
    service
        .wait_for_metric("gpu_fault_source_up source=events", 1.0)
        .assert_values("gpu_cores -> 16896");
}

#[test]
fn commands_exit_while_driver_shutdown_hangs() {
    let node = TestNode::with_gpus(1);
    node.with_driver(|driver| driver.faults.insert("nvmlShutdown".into(), NvmlFault::Hang));
    node.run_command(&["run", "--sm", "1200", "--", "true"]).assert_success();
    node.run_command(&["restore"]).assert_success();
}

#[test]
fn run_backs_off_from_lost_gpu() {
    let mut node = TestNode::with_gpus(2);
    node.set_option("POLL__INTERVAL", "");
    let started_file = node.get_path("started");
    let script = format!("touch {}; sleep 2", started_file.display());
    let mut child = node.build_command(&["run", "--", "sh", "-c", &script]).spawn().unwrap();
    wait_until_equal(|| started_file.exists(), true);
    let initial_count = node.count_calls("nvmlInit_v2");
    node.inject_fault(1, "*", nvml::GPU_IS_LOST);
    child.wait().unwrap();
    let reopen_count = node.count_calls("nvmlInit_v2") - initial_count;
    assert!((1..8).contains(&reopen_count), "the driver was reopened {reopen_count} times");
}
