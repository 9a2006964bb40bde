//! What the running clock shows about locks, which the driver does not report.

use gpuwarden_device::{ActivitySample, ClockEventReasons};
use serde_json::json;

use super::fixture::{Fixture, MAX_SM_MHZ, parse_policy};
use crate::{DriftCause, EnforcerTask, Policy};

type SampleEdit = fn(&mut ActivitySample);

const UNCHANGED: SampleEdit = |_| {};
const POWER_CAPPED: SampleEdit = |sample| sample.reasons = Some(ClockEventReasons::SW_POWER_CAP);
const IDLE: SampleEdit = |sample| {
    sample.utilization = Some(0.0);
    sample.reasons = Some(ClockEventReasons::IDLE);
};

#[test]
fn only_unexplained_low_clock_is_external_lock() {
    for (description, clock_mhz, edit_sample, pass_count, expected) in [
        ("busy", 900, UNCHANGED, 60, Some(DriftCause::ForeignLock)),
        ("too few samples", 900, UNCHANGED, 3, None),
        ("one step below the maximum", MAX_SM_MHZ - 15, UNCHANGED, 60, None),
        ("power-capped", 900, POWER_CAPPED, 60, None),
        ("idle", 345, IDLE, 60, None),
    ] {
        let mut fixture = Fixture::new(Policy::default(), EnforcerTask::Monitor);
        fixture.run_passes(10);
        fixture.device.sm_lock_mhz = Some(clock_mhz);
        let report = fixture.run_passes_with(pass_count, edit_sample).report;
        assert_eq!(report.settings.sm.drift_cause, expected, "{description}");
    }
}

#[test]
fn own_lock_is_rewritten_only_if_lost() {
    for (description, clock_mhz, edit_sample, expected_write_count) in [
        ("at the lock", 1410, UNCHANGED, 1),
        ("one step above the lock", 1425, UNCHANGED, 1),
        ("power-capped", 1200, POWER_CAPPED, 1),
        ("at the maximum", MAX_SM_MHZ, UNCHANGED, 2),
    ] {
        let policy = parse_policy(json!({"rules": [{"sm": "1410", "mechanism": "lock"}]}));
        let mut fixture = Fixture::new(policy, EnforcerTask::Enforce);
        fixture.run_passes(10);
        fixture.device.sm_lock_mhz = Some(clock_mhz);
        fixture.run_passes_with(60, edit_sample);
        assert_eq!(fixture.device.writes.len(), expected_write_count, "{description}");
    }
}

#[test]
fn foreign_lock_is_cleared_if_new_or_under_rule() {
    // The columns are the rules, the passes before the lock, its clock, and whether it is cleared.
    for (rules, unlocked_pass_count, lock_mhz, expected) in [
        (json!([]), 10, 1005, true),
        (json!([]), 0, 1005, false),
        (json!([{"power_limit_watts": "500"}]), 10, 1005, true),
        (json!([{"sm": "default"}]), 0, 1005, true),
        (json!([{"sm": "1410"}]), 10, 1005, true),
        (json!([{"sm": "1410"}]), 10, MAX_SM_MHZ, true),
        (json!([{"sm": "1410"}]), 0, MAX_SM_MHZ, true),
    ] {
        let mut fixture =
            Fixture::new(parse_policy(json!({"rules": rules})), EnforcerTask::Enforce);
        fixture.run_passes(unlocked_pass_count);
        fixture.device.sm_lock_mhz = Some(lock_mhz);
        fixture.run_passes(30);
        assert_eq!(
            fixture.device.sm_lock_mhz.is_none(),
            expected,
            "{rules}, lock at {lock_mhz} MHz"
        );
    }
}

#[test]
fn preexisting_lock_disables_clearing() {
    let mut fixture = Fixture::new(parse_policy(json!({})), EnforcerTask::Enforce);
    for lock_mhz in [Some(1410), Some(1005), None, Some(1410)] {
        fixture.device.sm_lock_mhz = lock_mhz;
        fixture.run_passes(30);
    }
    assert_eq!(fixture.device.writes, []);
}

#[test]
fn boost_above_application_clock_gets_one_unlock() {
    for boost_mhz in [1700, MAX_SM_MHZ] {
        let mut fixture =
            Fixture::new(parse_policy(json!({"rules": [{"sm": "1410"}]})), EnforcerTask::Enforce);
        let report =
            fixture.run_passes_with(1000, |sample| sample.current.sm = Some(boost_mhz)).report;
        assert_eq!(
            (fixture.device.writes.len(), report.is_drifted),
            (2, Some(false)),
            "{boost_mhz} MHz"
        );
    }
}
