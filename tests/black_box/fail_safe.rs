//! Fail-safe behavior: invalid policies, failed reads, external settings and dry runs leave the
//! current settings unchanged.

use gpuwarden_backends::sim::{ApplicationClockSupport, SimProcess};
use nix::sys::signal::Signal;

use crate::support::{TestNode, nvml, wait_until_equal};

const POWER_CAP_WRITE: &str = "gpu0 power 560000";

#[test]
fn power_limit_survives_out_of_range_rule() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("power_limit_watts = 560\nsm = 1410");
    let service = node.start_service(&[]);
    let writes = node.get_writes();
    node.enforce_rule("power_limit_watts = 56");
    service.wait_for_log("56 W is outside this GPU's range");
    service.wait_for_metric("gpuwarden_config_last_reload_successful", 0.0);
    service.wait_for_polls(15).assert_values(
        "gpu_power_limit_target_watts -> 560\ngpuwarden_enforcement_state state=in_policy -> 1",
    );
    service.kill_process();

    let service = node.start_service(&[]);
    service.wait_for_polls(15).assert_values(
        "gpu_power_limit_applied_watts -> 560\ngpuwarden_enforcement_state state=unsupported -> 1",
    );
    assert_eq!(node.get_writes(), writes);
    // The out-of-range value does not prevent disabling enforcement.
    node.write_config("[[enforce.rules]]\npower_limit_watts = 56");
    service.wait_for_metric("gpu_power_limit_applied_watts", 700.0);
}

#[test]
fn empty_config_file_changes_no_setting() {
    for empty_config in ["", " \n", "# managed by a tool\n"] {
        let mut node = TestNode::with_gpus(2);
        node.set_option("ENFORCE__KEEP_ORIGINALS", "false");
        node.enforce_rule("match = { index = 0 }\npower_limit_watts = 560");
        let service = node.start_service(&["--enforce"]);
        node.with_model(1, |gpu| gpu.direct_values.sm = Some(900));
        node.write_config(empty_config);
        service.send_signal(Signal::SIGHUP);
        service.wait_for_metric("gpuwarden_config_last_reload_successful", 0.0);
        service.wait_for_polls(30);
        service.kill_process();
        node.start_service(&["--enforce"])
            .wait_for_polls(30)
            .assert_values("gpuwarden_enforcement_state gpu=0 state=unsupported -> 1");
        assert_eq!(node.get_writes(), [POWER_CAP_WRITE]);
    }
}

#[test]
fn maintenance_commands_work_with_invalid_policy() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__ON_EXIT", "keep").enforce_rule("power_limit_watts = 560");
    node.start_service(&[]).assert_clean_shutdown();
    let state_dir = node.get_path("state").display().to_string();
    node.set_option("STATE_DIR", "");
    let assert_commands_ignore_policy = |node: &TestNode| {
        for command in [
            &["status"][..],
            &["hold", "--for", "1s"],
            &["unhold"],
            &["detach"],
            &["attach"],
            &["restore"],
        ] {
            assert!(
                node.run_command(command)
                    .assert_success()
                    .stderr
                    .contains("ignoring the invalid part of the configuration")
            );
        }
        node.run_command(&["check-config"]).assert_failure("invalid configuration");
    };
    for invalid_rule in
        ["match = { pci_bus_id = \"3b:00\" }", "sm = = 1410", "[[enforce.rules]\nsm = 1"]
    {
        node.write_config(format!(
            "state_dir = \"{state_dir}\"\n[[enforce.rules]]\n{invalid_rule}\n[log]\nlevel = \"warn\""
        ));
        assert_commands_ignore_policy(&node);
    }
    node.use_yaml();
    node.write_config(format!("enforce:\n  rules:\n  - {{sm: [}}\nstate_dir: {state_dir}\n"));
    assert_commands_ignore_policy(&node);
    node.write_config(format!("enforce:\n  rules:\n  - {{sm: [}}\n\"state_dir\": {state_dir}\n"));
    assert_commands_ignore_policy(&node);
    node.write_config(format!(
        r#"{{"enforce": {{"rules": [{{"sm": "fast"}}]}}, "state_dir": "{state_dir}"}}"#
    ));
    assert_commands_ignore_policy(&node);
    assert_eq!(node.get_writes(), [POWER_CAP_WRITE, "gpu0 power 700000"]);
}

#[test]
fn invalid_policy_blocks_run_and_selftest() {
    let mut node = TestNode::with_gpus(1);
    node.use_yaml();
    for policy in [
        "{mode: on, rules: [{sm: fast}]}",
        "{mode: dryrun, rules: 1}",
        "{mode: off, rules: [{sm: [}",
    ] {
        node.write_config(format!("enforce: {policy}"));
        node.run_command(&["run", "--sm", "1410", "--", "true"])
            .assert_failure("add --enforce=off");
        node.run_command(&["run", "--enforce=on", "--sm", "1410", "--", "true"])
            .assert_failure("add --enforce=off");
        node.run_command(&["selftest", "--gpu", "0"]).assert_failure("add --enforce=off");
        node.run_command(&["run", "--", "true"]).assert_success();
    }
    assert_eq!(node.get_writes(), [""; 0]);
    node.run_command(&["run", "--enforce=off", "--sm", "1410", "--", "true"]).assert_success();
    assert_eq!(node.get_writes().len(), 2);
}

#[test]
fn restore_honors_dry_run_in_invalid_policy() {
    for (mode_variable, policy, should_restore) in [
        ("", "mode = \"dry-run\"\n[[enforce.rules]]\nsm = \"fast\"", false),
        ("", "mode = \"Dry_Run\"\nunknown_key = 1", false),
        ("dry-run", "sm = = 1", false),
        ("", "mode = \"on\"\n[[enforce.rules]]\nsm = \"fast\"", true),
        ("", "mode = \"on\"\n[[enforce.rules]]\nsm = = 1", true),
    ] {
        let mut node = TestNode::with_gpus(1);
        node.set_option("ENFORCE__ON_EXIT", "keep").enforce_rule("power_limit_watts = 560");
        node.start_service(&[]).assert_clean_shutdown();
        node.set_option("ENFORCE__MODE", mode_variable)
            .write_config(format!("[enforce]\n{policy}"));
        assert_eq!(node.run_command(&["restore"]).exit_code == Some(0), should_restore, "{policy}");
        assert_eq!(node.get_writes().len(), 1 + usize::from(should_restore), "{policy}");
    }
}

#[test]
fn clock_set_by_job_is_never_restored() {
    for is_held in [true, false] {
        let node = TestNode::with_gpus(1);
        if is_held {
            node.run_command(&["hold", "--for", "1h"]).assert_success();
        }
        let job = SimProcess { pid: 7, memory_bytes: 1, utilization_percent: 1, instance_id: None };
        node.with_model(0, |gpu| {
            gpu.direct_values.sm = Some(600);
            gpu.processes = Vec::from_iter((!is_held).then_some(job));
        });
        let service = node.start_service(&["--enforce"]);
        node.with_model(0, |gpu| gpu.reset_settings());
        service.wait_for_metric("gpu_clock_applied_hertz clock=sm", 1980e6);
        service.wait_for_polls(15);
        node.with_model(0, |gpu| gpu.processes.clear());
        node.run_command(&["unhold"]).assert_success();
        service.wait_for_metric("gpu_clock_original_hertz clock=sm", 1980e6);
        service.wait_for_state(0, "in_policy");
        assert_eq!(node.get_writes(), [""; 0]);

        node.with_model(0, |gpu| gpu.direct_values.sm = Some(900));
        wait_until_equal(|| node.get_writes(), ["gpu0 reset application"]);
    }
}

#[test]
fn temporarily_unsupported_getter_is_read_error() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410");
    let service = node.start_service(&[]);
    node.inject_fault(0, "nvmlDeviceGetApplicationsClock", nvml::NOT_SUPPORTED);
    let scrape = service.wait_for_state(0, "failed");
    scrape.assert_values("gpu_clock_applied_hertz clock=sm -> absent\ngpu_clock_drifted -> absent");
    assert!(scrape.get_value("gpuwarden_poll_errors_total group=clocks") > Some(0.0));
    service.kill_process();

    // After a restart, only the journal records that the getter was supported.
    let service = node.start_service(&[]);
    service.wait_for_polls(15).assert_values("gpuwarden_enforcement_state state=failed -> 1");
    node.clear_faults(0);
    service.wait_for_state(0, "in_policy");
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619"]);
}

#[test]
fn dry_run_writes_nothing_under_any_command() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("ENFORCE__ON_EXIT", "keep").enforce_rule("power_limit_watts = 560");
    node.start_service(&[]).assert_clean_shutdown();
    let restore_output = node.run_command(&["restore", "--enforce=dry-run"]).assert_success();
    assert!(
        restore_output.stdout.contains("a dry run would set power limit to 700 W"),
        "{}",
        restore_output.stdout
    );
    let run_output = node
        .run_command(&["run", "--enforce=dry-run", "--sm", "1200", "--", "true"])
        .assert_success();
    assert!(
        run_output.stderr.contains("a dry run would lock sm clock at 1200 MHz"),
        "{}",
        run_output.stderr
    );
    node.write_config("[enforce]\nmode = \"dry-run\"");
    node.run_command(&["restore"]).assert_failure("add --enforce=off");
    node.start_service(&[]).assert_clean_shutdown();
    node.run_command(&["run", "--sm", "1200", "--", "true"]).assert_failure("add --enforce=off");
    assert_eq!(node.get_writes(), [POWER_CAP_WRITE]);
    node.run_command(&["restore", "--enforce=off"]).assert_success();
    assert_eq!(node.get_writes().len(), 2);
}

#[test]
fn check_config_rejects_missing_application_clocks() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.quirks.application_clocks = ApplicationClockSupport::Gone);
    for sm in ["1410", "\"max\""] {
        node.enforce_rule(&format!("sm = {sm}\nmechanism = \"application\""));
        assert!(
            node.run_command(&["check-config"])
                .assert_failure("has unsupported values")
                .stdout
                .contains("no application clocks")
        );
    }
}

#[test]
fn original_is_provisional_if_process_list_fails() {
    let node = TestNode::with_gpus(1);
    node.inject_fault(0, "nvmlDeviceGetComputeRunningProcesses_v3", nvml::UNKNOWN_ERROR);
    node.with_model(0, |gpu| gpu.direct_values.sm = Some(600));
    let service = node.start_service(&["--enforce"]);
    node.with_model(0, |gpu| gpu.reset_settings());
    service.wait_for_metric("gpu_clock_applied_hertz clock=sm", 1980e6);
    service.wait_for_polls(15);
    assert_eq!(node.get_writes(), [""; 0]);
}
