//! Coordination between the service and the commands through `state_dir`.

use std::{fs, os::unix::fs::PermissionsExt};

use nix::sys::signal::Signal;

use crate::support::{NvmlFault, TestNode, wait_until_equal};

const NVML_ERROR_UNINITIALIZED: u32 = 1;
const NVML_ERROR_GPU_IS_LOST: u32 = 15;

#[test]
fn deleted_state_dir_allows_no_second_enforcer() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let first_service = node.start_service(&[]);
    // Suspend the first service, so that it cannot recreate `state_dir` before the second starts.
    first_service.send_signal(Signal::SIGSTOP);
    fs::rename(node.get_path("state"), node.get_path("deleted")).unwrap();
    let second_service = node.start_service(&[]);
    second_service
        .wait_for_polls(15)
        .assert_values("gpuwarden_enforcement_state state=failed -> 1");
    first_service.send_signal(Signal::SIGCONT);
    second_service.wait_for_metric("gpu_clock_original_hertz clock=sm", 1980e6);
    second_service.assert_clean_shutdown();
    first_service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", "gpu0 reset application"]);
}

#[test]
fn detach_fails_until_service_confirms() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_option("POLL__HANG_TIMEOUT", "2s").start_service(&[]);
    service.send_signal(Signal::SIGSTOP);
    fs::rename(node.get_path("state"), node.get_path("deleted")).unwrap();
    node.run_command(&["detach"]).assert_failure("did not confirm");
    service.send_signal(Signal::SIGCONT);
    assert!(
        node.run_command(&["detach"])
            .assert_success()
            .stdout
            .contains("has closed every driver handle")
    );
}

#[test]
fn insecure_state_dir_parent_is_rejected() {
    let mut node = TestNode::with_gpus(1);
    let parent = node.get_path("parent");
    fs::create_dir(&parent).unwrap();
    node.set_option("STATE_DIR", parent.join("state").to_str().unwrap());
    fs::set_permissions(&parent, fs::Permissions::from_mode(0o775)).unwrap();
    node.run_command(&[]).assert_failure("other users can replace entries");
    assert!(!parent.join("state").exists());

    fs::set_permissions(&parent, fs::Permissions::from_mode(0o755)).unwrap();
    node.run_command(&["restore"]).assert_success();
    // Only root can change a directory's owner.
    if std::os::unix::fs::chown(&parent, Some(54_321), None).is_ok() {
        node.run_command(&["restore"]).assert_failure("belongs to another user");
    }
}

#[test]
fn status_gets_fresh_snapshot_from_service() {
    let mut node = TestNode::with_gpus(1);
    let long_path = node.get_path(&"long".repeat(40));
    node.set_option("STATE_DIR", long_path.to_str().unwrap())
        .set_option("POLL__INTERVAL", "1h")
        .enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    let init_count = node.count_calls("nvmlInit_v2");
    for (command, state) in [(&["hold", "--for", "1h"][..], "held"), (&["unhold"], "in_policy")] {
        node.run_command(command).assert_success();
        assert!(
            node.run_command(&["status"])
                .assert_success()
                .stdout
                .contains(&state.replace('_', " "))
        );
        let status: serde_json::Value =
            serde_json::from_str(&node.run_command(&["status", "--json"]).stdout).unwrap();
        assert_eq!(status["gpus"][0]["clocks"], service.fetch_gpus_json()["gpus"][0]["clocks"]);
    }
    assert_eq!(
        node.count_calls("nvmlInit_v2"),
        init_count,
        "a command called nvmlInit_v2 instead of querying the service"
    );
}

#[test]
fn status_polls_directly_if_service_is_unresponsive() {
    let node = TestNode::with_gpus(1);
    let service = node.start_service(&[]);
    service.send_signal(Signal::SIGSTOP);
    let status = node.run_command(&["status"]).assert_success();
    assert!(
        status.stdout.contains("H100")
            && status.stderr.contains("cannot query the running service")
    );
}

#[test]
fn series_are_stable_when_all_gpus_are_lost() {
    for (code, backend_up) in [(NVML_ERROR_GPU_IS_LOST, 1.0), (NVML_ERROR_UNINITIALIZED, 0.0)] {
        let node = TestNode::with_gpus(2);
        let service = node.start_service(&[]);
        (0..2).for_each(|number| node.inject_fault(number, "*", NvmlFault::Code(code)));
        (0..2)
            .for_each(|number| drop(service.wait_for_metric(&format!("gpu_up gpu={number}"), 0.0)));
        service.wait_for_metric("gpuwarden_backend_up", backend_up);
        let init_count = node.count_calls("nvmlInit_v2");
        let check_series_until_reinitialized = || {
            service
                .scrape_metrics()
                .assert_values(&format!("gpuwarden_backend_up -> {backend_up}\ngpu_up gpu=0 -> 0"));
            node.count_calls("nvmlInit_v2") > init_count + 2
        };
        wait_until_equal(check_series_until_reinitialized, true);
    }
}
