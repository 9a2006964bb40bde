//! The correction budget and the retry delays, at the default policy.

use std::time::Duration;

use gpuwarden_device::SettingKind;

use crate::{
    Policy,
    plan::pacing::{BudgetStatus, WriteFailures, get_budget_status},
};

#[test]
fn budget_depends_on_recent_corrections() {
    for (correction_seconds, now_seconds, expected) in [
        (&[][..], 0, BudgetStatus::Available),
        (&[100], 101, BudgetStatus::Available),
        (&[100, 101], 102, BudgetStatus::BackingOff),
        (&[100, 101], 103, BudgetStatus::Available),
        (&[100, 101, 103, 107], 114, BudgetStatus::BackingOff),
        (&[100, 101, 103, 107], 115, BudgetStatus::Available),
        // A second write in the same pass belongs to the same correction.
        (&[100, 101, 103, 107, 115], 115, BudgetStatus::Available),
        (&[100, 101, 103, 107, 115], 699, BudgetStatus::Exhausted),
        (&[100, 101, 103, 107, 115], 700, BudgetStatus::Available),
    ] {
        let corrections: Vec<_> =
            correction_seconds.iter().copied().map(Duration::from_secs).collect();
        let status =
            get_budget_status(&corrections, &Policy::default(), Duration::from_secs(now_seconds));
        assert_eq!(status, expected, "{correction_seconds:?} at {now_seconds} s");
    }
}

#[test]
fn retry_delay_grows_to_one_hour() {
    for (is_permanent, expected_seconds) in
        [(false, [10, 40, 160, 640, 3600, 3600]), (true, [640, 3600, 3600, 3600, 3600, 3600])]
    {
        let mut failures = WriteFailures::default();
        let delays = expected_seconds.map(|_| {
            failures.schedule_retry(
                SettingKind::Sm,
                String::new(),
                is_permanent,
                &Policy::default(),
                Duration::ZERO,
            );
            failures.backoff.sm.as_ref().unwrap().retry_time.as_secs()
        });
        assert_eq!(delays, expected_seconds);
    }
}
