//! Drivers that are missing, reloaded, inaccessible or detached.

use crate::support::{NvmlFault, ServiceProcess, TestNode, nvml, wait_until, wait_until_equal};

fn start_service_without_library() -> (TestNode, ServiceProcess) {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    std::fs::rename(node.get_path("libnvidia-ml.so.1"), node.get_path("library.disabled")).unwrap();
    let service = node.start_service(&[]);
    service.wait_for_log("--demo");
    (node, service)
}

#[test]
fn missing_library_is_reported_with_reason() {
    let (node, service) = start_service_without_library();
    let scrape = service.wait_for_metric("gpuwarden_backend_up backend=nvidia", 0.0);
    assert!(
        scrape.get_label_values("gpuwarden_backend_reason_info backend=nvidia", "reason")[0]
            .contains("No such file")
    );
    node.run_command(&["status"]).assert_failure("--demo");
}

#[test]
fn driver_loaded_after_start_is_opened() {
    let (node, service) = start_service_without_library();
    node.with_driver(|driver| driver.is_loaded = false);
    std::fs::rename(node.get_path("library.disabled"), node.get_path("libnvidia-ml.so.1")).unwrap();
    service.wait_for_log("driver is not loaded");
    node.with_driver(|driver| driver.is_loaded = true);
    service
        .wait_for_state(0, "in_policy")
        .assert_values("gpuwarden_backend_up -> 1\ngpuwarden_backend_reason_info -> absent");
}

#[test]
fn driver_upgrade_reloads_library() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    node.remove_symbols(&["nvmlDeviceGetApplicationsClock"]);
    node.reload_driver(|driver| driver.release.version = "590.44.01".into());
    service.wait_for_metric("gpu_info driver_version=590.44.01", 1.0);
    service.wait_for_state(0, "in_policy");
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", "gpu0 lock sm 1410 1410"]);
}

fn revoke_driver_access(node: &TestNode) {
    node.with_driver(|driver| driver.faults.insert("*".into(), nvml::UNKNOWN_ERROR));
}

#[test]
fn service_exits_after_down_timeout() {
    let mut node = TestNode::with_gpus(2);
    let mut service = node.set_option("POLL__EXIT_AFTER_DOWN", "300ms").start_service(&[]);
    service.wait_for_polls(10);
    revoke_driver_access(&node);
    assert_eq!(service.wait_for_exit(), Some(1));
    assert!(service.read_log().contains("has been down for over 300ms"));
}

#[test]
fn down_timeout_applies_if_driver_never_opens() {
    let mut node = TestNode::with_gpus(2);
    node.set_option("POLL__EXIT_AFTER_DOWN", "300ms");
    revoke_driver_access(&node);
    let mut service = ServiceProcess::start_listening(node.build_command(&[]));
    assert_eq!(service.wait_for_exit(), Some(1));
}

#[test]
fn service_retries_failed_driver_by_default() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    revoke_driver_access(&node);
    service
        .wait_for_metric("gpuwarden_backend_up backend=nvidia", 0.0)
        .assert_values("gpu_up gpu=0 -> 0\ngpu_up gpu=1 -> 0");
    node.with_driver(|driver| driver.faults.clear());
    service.wait_for_metric("gpu_up gpu=1", 1.0);
}

fn has_driver_open(service: &ServiceProcess) -> bool {
    let is_mapped =
        std::fs::read_to_string(service.get_proc_path("maps")).unwrap().contains("fake_nvml");
    is_mapped || service.list_file_descriptors().iter().any(|target| target.ends_with("/device"))
}

fn start_and_detach_service() -> (TestNode, ServiceProcess) {
    let node = TestNode::with_gpus(2);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    service.wait_for_polls(4);
    assert!(has_driver_open(&service));
    node.run_command(&["detach"]).assert_success();
    (node, service)
}

#[test]
fn detach_closes_every_driver_handle() {
    let (_node, service) = start_and_detach_service();
    assert!(!has_driver_open(&service));
    service.scrape_metrics().assert_values(
        "gpuwarden_detached -> 1\ngpu_up gpu=0 -> 0\ngpu_power_watts gpu=0 -> absent",
    );
}

#[test]
fn service_started_detached_opens_no_driver() {
    let (node, _service) = start_and_detach_service();
    let second_service = node.start_service(&["--enforce=off"]);
    assert!(!has_driver_open(&second_service));
    assert_eq!(second_service.fetch_gpus_json()["gpus"][0]["reason"], "detached");
    second_service.assert_clean_shutdown();
}

#[test]
fn attach_resumes_enforcement() {
    let (node, service) = start_and_detach_service();
    node.reload_driver(|_| {});
    node.run_command(&["attach"]).assert_success();
    wait_until_equal(|| node.get_writes().len(), 4);
    service.wait_for_metric("gpu_up gpu=1", 1.0).assert_values("gpuwarden_detached -> 0");
}

#[test]
fn detach_fails_while_driver_call_hangs() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("POLL__HANG_TIMEOUT", "1s").start_service(&[]);
    node.inject_fault(0, "nvmlDeviceGetTemperature", NvmlFault::Hang);
    service.wait_for_metric("gpu_up", 0.0);
    node.run_command(&["detach"]).assert_failure("did not confirm the request");
}

#[test]
fn driver_reopen_leaks_no_resources() {
    let node = TestNode::with_gpus(2);
    let service = node.start_service(&[]);
    let count_resources = || {
        (
            service
                .list_file_descriptors()
                .iter()
                .filter(|target| target.ends_with("/device"))
                .count(),
            service.count_threads(),
        )
    };
    let initial_counts = count_resources();
    for cycle in 0..8 {
        node.reload_driver(|driver| driver.release.version = format!("580.178.{cycle}"));
        wait_until_equal(
            || {
                service
                    .scrape_metrics()
                    .select_series(&format!("gpu_info driver_version=580.178.{cycle}"))
                    .count()
            },
            2,
        );
    }
    wait_until(|| {
        if count_resources().0 == initial_counts.0 && count_resources().1 <= initial_counts.1 {
            Ok(())
        } else {
            Err(format!(
                "descriptor and thread counts changed from {initial_counts:?} to {:?}",
                count_resources()
            ))
        }
    });
}

#[test]
fn driver_is_down_when_every_gpu_fails() {
    let mut node = TestNode::with_gpus(2);
    let mut service = node.set_option("POLL__EXIT_AFTER_DOWN", "1s").start_service(&[]);
    service.wait_for_polls(10);
    (0..2).for_each(|gpu_number| node.inject_fault(gpu_number, "*", nvml::UNKNOWN_ERROR));
    assert_eq!(service.wait_for_exit(), Some(1));
}
