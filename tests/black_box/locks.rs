//! Clock locks, which have no getter. The tests assert the exact writes.

use gpuwarden_backends::sim::{ApplicationClockSupport, SimGpu, SimLoad};

use crate::support::{TestNode, wait_until_equal};

const LOCK_WRITE: &str = "gpu0 lock sm 1410 1410";
const UNLOCK_WRITE: &str = "gpu0 unlock sm";

fn create_busy_node(rule: &str) -> TestNode {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    node.enforce_rule(rule);
    node
}

#[test]
fn auto_uses_lock_without_application_clocks() {
    const ATTEMPTED_WRITE: &str = "gpu0 application 1410 2619";
    for (quirk, expected_writes) in [
        (ApplicationClockSupport::SetterGone, &[ATTEMPTED_WRITE, LOCK_WRITE, UNLOCK_WRITE][..]),
        (ApplicationClockSupport::Ignored, &[ATTEMPTED_WRITE, LOCK_WRITE, UNLOCK_WRITE]),
        (ApplicationClockSupport::Gone, &[LOCK_WRITE, UNLOCK_WRITE]),
    ] {
        let node = create_busy_node("sm = 1410");
        node.with_model(0, |gpu| gpu.quirks.application_clocks = quirk);
        let service = node.start_service(&[]);
        service.wait_for_polls(25).assert_values(
            "gpuwarden_enforcement_state state=in_policy -> 1
             gpu_clock_applied_hertz clock=sm -> 1410e6
             gpu_clock_applied_info clock=sm source=written -> 1
             gpu_clock_original_hertz clock=sm -> 1980e6",
        );
        service.assert_clean_shutdown();
        assert_eq!(node.get_writes(), expected_writes, "{quirk:?}");
    }
}

#[test]
fn auto_uses_lock_when_symbols_are_missing() {
    let node = create_busy_node("sm = 1410");
    node.remove_symbols(&[
        "nvmlDeviceGetApplicationsClock",
        "nvmlDeviceGetDefaultApplicationsClock",
        "nvmlDeviceSetApplicationsClocks",
    ]);
    node.start_service(&[]).assert_clean_shutdown();
    assert_eq!(node.get_writes(), [LOCK_WRITE, UNLOCK_WRITE]);
}

#[test]
fn rejected_memory_lock_is_attempted_once() {
    for (memory, mhz, state) in [("\"max\"", 2619, "in_policy"), ("1593", 1593, "unsupported")] {
        let node = create_busy_node(&format!("sm = 1410\nmemory = {memory}\nmechanism = \"lock\""));
        node.with_model(0, |gpu| gpu.quirks.rejects_memory_lock = true);
        let service = node.start_service(&[]);
        service
            .wait_for_polls(25)
            .assert_values(&format!("gpuwarden_enforcement_state state={state} -> 1"));
        service.assert_clean_shutdown();
        assert_eq!(
            node.get_writes(),
            [&format!("gpu0 lock memory {mhz} {mhz}"), LOCK_WRITE, UNLOCK_WRITE]
        );
    }
}

#[test]
fn unapplied_journaled_lock_does_not_block_restore() {
    let node = create_busy_node("memory = 1593\nmechanism = \"application\"");
    node.start_service(&[]).kill_process();
    node.run_command(&["run", "--force", "--memory", "2619", "--", "sh", "-c", "kill -9 $PPID"]);
    // Simulate a run that was killed after journaling the lock and before the driver rejected it.
    node.with_model(0, |gpu| {
        assert_eq!(gpu.locks.memory.take(), Some(2619));
        gpu.quirks.rejects_memory_lock = true;
    });
    let journal_path = node.get_journal_path(0);
    let text = std::fs::read_to_string(&journal_path).unwrap();
    std::fs::write(journal_path, text.replace("\"verified\":true", "\"verified\":false")).unwrap();
    node.run_command(&["restore"]).assert_success();
    assert_eq!(node.with_model(0, |gpu| gpu.direct_values.memory), Some(2619));
}

#[test]
fn lock_stays_journaled_while_unlock_fails() {
    let node = create_busy_node("memory = 1593\nmechanism = \"lock\"");
    node.start_service(&[]).kill_process();
    node.with_model(0, |gpu| gpu.quirks.rejects_memory_lock = true);
    node.run_command(&["restore"]).assert_failure("not supported");
    assert_eq!(node.with_model(0, |gpu| gpu.locks.memory), Some(1593));
    node.with_model(0, |gpu| gpu.quirks.rejects_memory_lock = false);
    node.run_command(&["restore"]).assert_success();
    assert_eq!(node.with_model(0, |gpu| gpu.locks.memory), None);
}

#[test]
fn lost_lock_is_reapplied() {
    let node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    service.wait_for_polls(3);
    node.with_model(0, |gpu| gpu.reset_settings());
    let scrape = service.wait_for_metric("gpuwarden_clock_writes_total result=ok", 2.0);
    assert!(scrape.get_value("gpu_clock_last_drift_timestamp_seconds").is_some());
    service.wait_for_log(r#"before="sm 1980 MHz" after="sm 1410 MHz" why="lock lost""#);
    assert_eq!(node.get_writes(), [LOCK_WRITE, LOCK_WRITE]);
}

#[test]
fn lost_lock_is_not_reported_as_applied() {
    let mut node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    node.set_option("ENFORCE__ON_EXIT", "keep");
    node.start_service(&[]).assert_clean_shutdown();
    let monitor = node.start_service(&["--enforce=off"]);
    monitor.scrape_metrics().assert_values("gpu_clock_applied_info clock=sm source=written -> 1");
    node.with_model(0, |gpu| gpu.reset_settings());
    monitor.wait_for_metric("gpu_clock_drift_info cause=lock_lost", 1.0);
    node.with_model(0, |gpu| gpu.load = SimLoad::Idle);
    monitor.wait_for_polls(15).assert_values("gpu_clock_applied_hertz clock=sm -> 1980e6\ngpu_clock_changed -> 0\ngpu_clock_drifted -> 1");
    assert!(node.run_command(&["status"]).assert_success().stdout.contains("(lock_lost)"));
}

#[test]
fn lock_is_reapplied_once_after_driver_reload() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    node.reload_driver(|_| {});
    service.wait_for_metric("gpuwarden_clock_writes_total result=ok", 2.0);
    service.kill_process();
    node.start_service(&[]).wait_for_polls(15);
    assert_eq!(node.get_writes(), [LOCK_WRITE, LOCK_WRITE]);
}

#[test]
fn clock_range_serves_as_lock_read_back() {
    let node = TestNode::with_gpus(1);
    node.with_model(0, |gpu| gpu.quirks.range_shows_lock = true);
    node.enforce_rule("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    service.scrape_metrics().assert_values("gpu_clock_applied_info clock=sm source=range -> 1\ngpu_clock_applied_hertz clock=sm -> 1410e6");
    // The GPU is idle, so only the read-back can detect the reset.
    node.with_model(0, |gpu| gpu.reset_settings());
    wait_until_equal(|| node.get_writes(), [LOCK_WRITE, LOCK_WRITE]);
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), [LOCK_WRITE, LOCK_WRITE, UNLOCK_WRITE]);
}

#[test]
fn foreign_lock_is_only_reported_without_target() {
    for rule in ["sm = \"original\"", "power_limit_watts = 700"] {
        let node = create_busy_node(rule);
        node.with_model(0, |gpu| gpu.locks.sm = Some(900));
        let service = node.start_service(&[]);
        service.wait_for_metric("gpu_clock_drift_info cause=foreign_lock", 1.0);
        service.wait_for_polls(15).assert_values("gpuwarden_enforcement_state state=drifted -> 1");
        node.with_model(0, |gpu| gpu.reset_settings());
        service.wait_for_metric("gpu_clock_drifted", 0.0);
        assert_eq!(node.get_writes(), [""; 0]);
    }
}

#[test]
fn foreign_lock_is_cleared_under_explicit_target() {
    for rule in ["sm = \"default\"", "sm = \"max\""] {
        let node = create_busy_node(rule);
        node.with_model(0, |gpu| gpu.locks.sm = Some(900));
        let service = node.start_service(&[]);
        service.wait_for_metric("gpu_clock_current_hertz clock=sm", 1980e6);
        service.assert_clean_shutdown();
        assert_eq!(node.get_writes(), [UNLOCK_WRITE]);
    }
}

#[test]
fn write_only_lock_is_always_released_on_exit() {
    let mut node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    node.set_option("ENFORCE__MAX_CORRECTIONS", "1").set_option("ENFORCE__WINDOW", "1h");
    let service = node.start_service(&[]);
    for state in ["in_policy", "contested"] {
        service.wait_for_polls(3);
        node.with_model(0, |gpu| gpu.locks.sm = Some(900));
        wait_until_equal(|| node.get_writes().len(), 2);
        service.wait_for_state(0, state);
    }
    assert!(node.run_command(&["status"]).assert_success().stdout.contains("(foreign_lock)"));
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), [LOCK_WRITE, LOCK_WRITE, UNLOCK_WRITE]);
}

#[test]
fn foreign_lock_with_read_back_is_kept_on_exit() {
    let mut node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    node.set_option("POLL__INTERVAL", "1h").set_option("POLL__SLOW_INTERVAL", "1h");
    node.with_model(0, |gpu| gpu.quirks.range_shows_lock = true);
    let service = node.start_service(&[]);
    // Waits for the startup polls, which would otherwise correct the external lock.
    node.run_command(&["status"]).assert_success();
    node.with_model(0, |gpu| gpu.locks.sm = Some(900));
    service.assert_clean_shutdown();
    assert_eq!(node.get_writes(), [LOCK_WRITE]);
}

#[test]
fn writes_to_stuck_clock_back_off() {
    let node = create_busy_node("sm = \"max\"");
    node.with_model(0, |gpu| gpu.load = SimLoad::Stuck(705));
    let start_time = std::time::Instant::now();
    let service = node.start_service(&[]);
    assert!(
        service
            .wait_for_state(0, "failed")
            .get_label_values("gpuwarden_enforcement_reason_info", "reason")[0]
            .contains("stays at 705 MHz")
    );
    wait_until_equal(|| node.get_writes().len() >= 3, true);
    service
        .wait_for_polls(50)
        .assert_values("gpuwarden_enforcement_state state=failed -> 1\ngpu_clock_drifted -> 1");
    // The first retry delay is 0.2 s, and each is 4 times the previous one.
    let earliest_write_seconds = [0.0, 0.2, 1.0, 4.2, 17.0, 89.0];
    let writes = node.get_writes();
    assert!(writes.iter().all(|write| write == UNLOCK_WRITE), "{writes:?}");
    assert!(
        start_time.elapsed().as_secs_f64() >= earliest_write_seconds[writes.len() - 1],
        "{writes:?}"
    );
    node.with_model(0, |gpu| gpu.load = SimLoad::Busy);
    service.wait_for_state(0, "in_policy");
}

#[test]
fn ignored_lock_is_reported_as_failed() {
    let mut node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    node.set_option("ENFORCE__WINDOW", "1h").with_model(0, |gpu| gpu.quirks.ignores_locks = true);
    let service = node.start_service(&[]);
    service.wait_for_state(0, "failed");
    service.wait_for_polls(25).assert_values(
        "gpu_clock_applied_hertz clock=sm -> 1980e6\ngpuwarden_enforcement_state state=failed -> 1",
    );
    assert_eq!(node.get_writes(), [LOCK_WRITE]);
}

#[test]
fn mechanism_change_applies_new_before_undoing_old() {
    let node = create_busy_node("sm = 1410");
    let service = node.start_service(&[]);
    node.enforce_rule("sm = 1410\nmechanism = \"lock\"");
    wait_until_equal(|| node.get_writes().len(), 3);
    service.assert_clean_shutdown();
    assert_eq!(
        node.get_writes(),
        ["gpu0 application 1410 2619", LOCK_WRITE, "gpu0 reset application", UNLOCK_WRITE]
    );
}

/// Creates a node whose service exited with its SM lock still applied, then applies `change`.
fn create_node_with_leftover_lock(change: fn(&mut SimGpu)) -> TestNode {
    let mut node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    let service = node.set_option("ENFORCE__ON_EXIT", "keep").start_service(&[]);
    service.wait_for_polls(10);
    service.assert_clean_shutdown();
    node.with_model(0, change);
    node
}

#[test]
fn commands_detect_replaced_journaled_lock() {
    let node = create_node_with_leftover_lock(|gpu| gpu.locks.sm = Some(1755));
    assert!(node.run_command(&["status"]).assert_success().stdout.contains("(lock_lost)"));
    node.run_command(&["restore"]).assert_success();
    assert_eq!(node.get_writes(), [LOCK_WRITE, UNLOCK_WRITE]);
}

#[test]
fn run_does_not_reapply_cleared_journaled_lock() {
    let node = create_node_with_leftover_lock(|gpu| {
        gpu.locks.sm = None;
        gpu.load = SimLoad::Idle;
    });
    node.run_command(&["run", "--sm", "1200", "--", "true"]).assert_success();
    assert_eq!(node.get_writes(), [LOCK_WRITE, "gpu0 lock sm 1200 1200", UNLOCK_WRITE]);
}

#[test]
fn lost_lock_is_detected_under_power_throttling() {
    let node = create_busy_node("sm = 1410\nmechanism = \"lock\"");
    let service = node.start_service(&[]);
    service.wait_for_polls(3);
    node.with_model(0, |gpu| {
        gpu.locks.sm = None;
        gpu.load = SimLoad::PowerCapped;
        gpu.noise = 0.0;
    });
    for noise in [1.0, 0.0].repeat(5) {
        node.with_model(0, |gpu| gpu.noise = noise);
        service.wait_for_polls(1);
    }
    assert_eq!(node.get_writes(), [LOCK_WRITE, LOCK_WRITE]);
}

#[test]
fn failed_unlock_does_not_block_other_restores() {
    for mechanism in ["lock", "application"] {
        let node = create_busy_node(&format!("memory = 1593\nmechanism = \"{mechanism}\""));
        node.start_service(&[]).kill_process();
        node.run_command(&[
            "run",
            "--force",
            "--memory",
            "2619",
            "--",
            "sh",
            "-c",
            "kill -9 $PPID",
        ]);
        node.with_model(0, |gpu| gpu.quirks.rejects_memory_lock = true);
        node.run_command(&["restore"]).assert_failure("not supported");
        let get_memory_clocks =
            || node.with_model(0, |gpu| (gpu.direct_values.memory, gpu.locks.memory));
        assert_eq!(get_memory_clocks(), (Some(2619), Some(2619)), "{mechanism}");
        node.with_model(0, |gpu| gpu.quirks.rejects_memory_lock = false);
        node.run_command(&["restore"]).assert_success();
        assert_eq!(get_memory_clocks(), (Some(2619), None), "{mechanism}");
    }
}

#[test]
fn new_foreign_lock_is_cleared_without_rules() {
    for support in [ApplicationClockSupport::Work, ApplicationClockSupport::Gone] {
        let node = TestNode::with_gpus(1);
        node.with_model(0, |gpu| {
            gpu.load = SimLoad::Busy;
            gpu.quirks.application_clocks = support;
        });
        let service = node.start_service(&["--enforce"]);
        service.wait_for_polls(3);
        node.with_model(0, |gpu| gpu.locks.sm = Some(1005));
        service.wait_for_metric("gpuwarden_corrections_total setting=sm cause=foreign_lock", 1.0);
        assert_eq!(node.get_writes(), [UNLOCK_WRITE], "{support:?}");
    }
}

#[test]
fn foreign_lock_above_application_clock_is_cleared() {
    let node = create_busy_node("sm = 1410");
    let service = node.start_service(&[]);
    node.with_model(0, |gpu| gpu.locks.sm = Some(1980));
    service.wait_for_metric("gpuwarden_corrections_total setting=sm cause=foreign_lock", 1.0);
    service.wait_for_metric("gpu_clock_current_hertz clock=sm", 1410e6);
    assert_eq!(node.get_writes(), ["gpu0 application 1410 2619", UNLOCK_WRITE]);
}

#[test]
fn lock_lost_on_idle_gpu_is_rewritten() {
    let node = TestNode::with_gpus(1);
    node.enforce_rule("sm = 1410\nmechanism = 'lock'");
    let service = node.start_service(&[]);
    service.wait_for_polls(10);
    node.with_model(0, |gpu| gpu.locks.sm = None);
    service.wait_for_metric("gpuwarden_corrections_total setting=sm cause=lock_lost", 1.0);
    assert_eq!(node.get_writes(), [LOCK_WRITE; 2]);
}

/// No source says that every card keeps a locked clock while it is idle.
#[test]
fn gpu_that_idles_below_lock_stays_in_policy() {
    let node = TestNode::with_gpus(1);
    let reasons = gpuwarden_device::ClockEventReasons::IDLE;
    node.with_model(0, |gpu| {
        gpu.load = SimLoad::Replay { sm_mhz: 345, reasons, utilization_percent: 0 }
    });
    node.enforce_rule("sm = 1410\nmechanism = 'lock'");
    let service = node.start_service(&[]);
    service.wait_for_log("idles below its lock");
    service.wait_for_polls(20).assert_values("gpuwarden_enforcement_state state=in_policy -> 1");
    assert_eq!(node.get_writes(), [LOCK_WRITE]);
}

#[test]
fn run_refuses_to_replace_foreign_lock() {
    for (range_shows_lock, mhz) in [(false, 1500), (false, 1830), (true, 1500)] {
        let node = TestNode::with_gpus(1);
        node.with_model(0, |gpu| {
            (gpu.load, gpu.locks.sm) = (SimLoad::Busy, Some(mhz));
            gpu.quirks.range_shows_lock = range_shows_lock;
            gpu.quirks.application_clocks = ApplicationClockSupport::Gone;
        });
        node.run_command(&["run", "--force", "--sm", "1410", "--", "true"])
            .assert_failure(&format!("has locked the sm clock at {mhz} MHz"));
        assert_eq!(node.get_writes(), [""; 0]);
    }
}
