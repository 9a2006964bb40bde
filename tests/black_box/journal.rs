//! The journal file: format, durability and permissions.

use std::{fs, os::unix::fs::PermissionsExt};

use gpuwarden_enforcer::JournalData;

use crate::support::{NvmlFault, ServiceProcess, TestNode, wait_until};

const RELEASED_JOURNAL_V1: &str = include_str!("../data/state/journal-v1.json");

#[test]
fn version_1_journal_round_trips() {
    let journal_data =
        serde_json::to_value(JournalData::parse(RELEASED_JOURNAL_V1.as_bytes()).unwrap()).unwrap();
    assert_eq!(
        journal_data,
        serde_json::from_str::<serde_json::Value>(RELEASED_JOURNAL_V1).unwrap()
    );
}

#[test]
fn version_1_journal_is_restored() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| {
        gpu.direct_values.sm = Some(1410);
        gpu.direct_values.power_limit = Some(500_000);
        gpu.locks.sm = Some(1200);
    });
    node.write_file(node.get_journal_path(0).to_str().unwrap(), RELEASED_JOURNAL_V1);
    node.run_command(&["restore"]).assert_success();
    assert_eq!(
        node.get_writes(),
        ["gpu0 application 1755 2619", "gpu0 unlock sm", "gpu0 power 700000"]
    );
}

#[test]
fn corrupt_or_newer_journal_blocks_writes() {
    let newer_journal = RELEASED_JOURNAL_V1.replace("\"version\": 1", "\"version\": 2");
    for (contents, cause) in [
        (&RELEASED_JOURNAL_V1[..200], "corrupt journal data"),
        ("", "corrupt journal data"),
        (&newer_journal, "format version 2"),
    ] {
        let node = TestNode::with_gpus(2);
        node.write_file(node.get_journal_path(0).to_str().unwrap(), contents);
        node.enforce_rule("sm = 1410");
        let service = node.start_service(&[]);
        let scrape = service.wait_for_polls(30);
        scrape.assert_values(
            "gpuwarden_enforcement_state gpu=0 state=failed -> 1
             gpu_clock_original_hertz gpu=0 clock=sm -> absent
             gpu_clock_applied_hertz gpu=0 clock=sm -> 1980e6",
        );
        assert!(
            scrape.get_label_values("gpuwarden_enforcement_reason_info gpu=0", "reason")[0]
                .contains(cause)
        );
        node.run_command(&["restore", "--gpu", "0"]).assert_failure(cause);
        node.run_command(&["run", "--gpu", "0", "--sm", "900", "--", "true"]).assert_failure(cause);
        assert_eq!(node.get_writes(), ["gpu1 application 1410 2619"]);
        assert_eq!(fs::read_to_string(node.get_journal_path(0)).unwrap(), contents);

        fs::remove_file(node.get_journal_path(0)).unwrap();
        service
            .wait_for_state(0, "in_policy")
            .assert_values("gpu_clock_original_hertz gpu=0 clock=sm -> 1980e6");
    }
}

#[test]
fn unwritable_journal_blocks_writes() {
    let node = TestNode::with_gpus(1);
    node.write_file("state", "a regular file instead of a directory");
    node.enforce_rule("sm = 1410");
    let scrape = node.start_service(&[]).wait_for_state(0, "failed");
    assert!(
        scrape.get_label_values("gpuwarden_enforcement_reason_info", "reason")[0]
            .contains("cannot acquire the node lock")
    );
    node.run_command(&["run", "--sm", "900", "--", "true"]).assert_failure("state_dir");
    assert_eq!(node.get_writes(), [""; 0]);
}

#[test]
fn journal_is_saved_before_driver_call() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    node.inject_fault(0, "nvmlDeviceSetApplicationsClocks", NvmlFault::Hang);
    let service = ServiceProcess::start_listening(node.build_command(&[]));
    wait_until(|| {
        if node.count_calls("nvmlDeviceSetApplicationsClocks") > 0 {
            Ok(())
        } else {
            Err("nvmlDeviceSetApplicationsClocks was not called".into())
        }
    });
    service.kill_process();
    // Simulate a write that was applied after the process was killed.
    node.clear_faults(0);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(1410));
    node.start_service(&["--enforce=off"])
        .scrape_metrics()
        .assert_values("gpu_clock_original_hertz clock=sm -> 1980e6\ngpu_clock_changed -> 1");
    node.run_command(&["restore"]).assert_success();
    assert_eq!(node.get_writes(), ["gpu0 reset application"]);
}

#[test]
fn deleted_journal_is_recreated() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    fs::remove_file(node.get_journal_path(0)).unwrap();
    service.wait_for_polls(5);
    service.kill_process();
    node.start_service(&[])
        .scrape_metrics()
        .assert_values("gpu_clock_original_hertz clock=sm -> 1980e6");
}

fn set_state_dir_mode(node: &TestNode, mode: u32) {
    fs::set_permissions(node.get_path("state"), fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn state_dir_writable_by_others_is_rejected() {
    let node = TestNode::with_gpus(1);
    node.start_service(&[]).assert_clean_shutdown();
    for mode in [0o775, 0o757, 0o1777] {
        set_state_dir_mode(&node, mode);
        for command in
            [&[][..], &["hold", "--for", "1h"], &["restore"], &["detach"], &["check-config"]]
        {
            node.run_command(command).assert_failure("other users can write to");
        }
    }
}

#[test]
fn state_dir_in_world_writable_parent_is_rejected() {
    let mut node = TestNode::with_gpus(1);
    node.start_service(&[]).assert_clean_shutdown();
    set_state_dir_mode(&node, 0o777);
    let nested_directory = node.get_path("state/inner");
    node.set_option("STATE_DIR", nested_directory.to_str().unwrap())
        .run_command(&[])
        .assert_failure("other users can replace entries");
}

#[test]
fn state_file_modes_ignore_umask() {
    let node = TestNode::with_gpus(1);
    let script = format!("umask 0; exec {} hold --for 1h", env!("CARGO_BIN_EXE_gpuwarden"));
    let variables: Vec<_> = node
        .build_command(&[])
        .get_envs()
        .map(|(name, value)| (name.to_owned(), value.unwrap().to_owned()))
        .collect();
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &script])
            .envs(variables)
            .output()
            .unwrap()
            .status
            .success()
    );
    let gpu_directory = node.get_journal_path(0).with_file_name("");
    for (path, mode) in [
        (node.get_path("state"), 0o755),
        (gpu_directory.join("hold"), 0o644),
        (gpu_directory.join("lock"), 0o600),
        (gpu_directory, 0o755),
    ] {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, mode, "{path:?}");
    }
}
