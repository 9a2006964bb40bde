//! Rate limits: the correction budget, retry back-off and the schedule of settings reads. Delays
//! scale with `policy.window` and `slow_interval`.

use std::time::Duration;

use gpuwarden_device::{ActivitySample, ControlKind, ExponentialBackoff, PerSetting, SettingKind};

use crate::{JournalData, ObservedState, Policy};

/// `policy.window` divided by this is the minimum delay after the first correction.
const CORRECTION_DELAYS_PER_WINDOW: u32 = 600;

/// The maximum number of times that the delay between corrections doubles.
const MAX_CORRECTION_DELAY_EXPONENT: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BudgetStatus {
    Available,
    BackingOff,
    Exhausted,
}

/// Returns the `correction_times` within `policy.window` before `now`.
pub(crate) fn filter_recent_corrections(
    correction_times: &[Duration],
    policy: &Policy,
    now: Duration,
) -> Vec<Duration> {
    correction_times
        .iter()
        .copied()
        .filter(|timestamp| now.saturating_sub(*timestamp) < policy.window)
        .collect()
}

/// Returns whether the budget permits a correction at `now`. At the default window of 10 minutes,
/// corrections are at least 1, 2, 4 and 8 s apart.
pub(crate) fn get_budget_status(
    correction_times: &[Duration],
    policy: &Policy,
    now: Duration,
) -> BudgetStatus {
    let recent_times = filter_recent_corrections(correction_times, policy, now);
    match recent_times.last() {
        // All writes of one pass count as one correction.
        Some(last_time) if *last_time == now => BudgetStatus::Available,
        _ if recent_times.len() >= policy.max_corrections as usize => BudgetStatus::Exhausted,
        Some(last_time)
            if now
                < *last_time
                    + policy.window / CORRECTION_DELAYS_PER_WINDOW
                        * (1 << (recent_times.len() - 1).min(MAX_CORRECTION_DELAY_EXPONENT)) =>
        {
            BudgetStatus::BackingOff
        }
        _ => BudgetStatus::Available,
    }
}

/// A GPU's write failures since its targets last changed.
#[derive(Clone, Debug, Default)]
pub(crate) struct WriteFailures {
    pub(crate) backoff: PerSetting<Option<Backoff>>,
    /// Controls whose writes the GPU has rejected or ignored. The next control is the fallback.
    pub(crate) rejected_controls: Vec<(SettingKind, ControlKind)>,
}

/// The retry state after consecutive write failures of one setting.
#[derive(Clone, Debug)]
pub(crate) struct Backoff {
    pub(crate) reason: String,
    pub(crate) retry_time: Duration,
    /// Whether an immediate retry is certain to fail.
    pub(crate) is_permanent: bool,
    delays: ExponentialBackoff,
}

impl WriteFailures {
    /// Records a failure and schedules the retry. At the default window, the delays are 10 s, 40 s,
    /// 160 s, 11 min, then 1 h. With `is_permanent`, they start at 11 min.
    pub(crate) fn schedule_retry(
        &mut self,
        kind: SettingKind,
        reason: String,
        is_permanent: bool,
        policy: &Policy,
        now: Duration,
    ) {
        const GROWTH_FACTOR: u32 = 4;
        /// `policy.window` divided by this is the first retry delay.
        const DELAYS_PER_WINDOW: u32 = 60;
        const MAX_UNCAPPED_MULTIPLIER: u32 = 64;
        /// The maximum retry delay, as a multiple of `policy.window`.
        const MAX_DELAY_WINDOWS: u32 = 6;
        /// The number of initial back-off steps that a permanent failure skips.
        const PERMANENT_FAILURE_SKIPPED_STEPS: u32 = 3;
        let mut delays = self.backoff[kind].as_ref().map_or_default(|previous| previous.delays);
        if is_permanent {
            delays.skip_to(PERMANENT_FAILURE_SKIPPED_STEPS);
        }
        let delay = match delays.record_failure(GROWTH_FACTOR) {
            multiplier @ ..=MAX_UNCAPPED_MULTIPLIER => {
                policy.window / DELAYS_PER_WINDOW * multiplier
            }
            _ => policy.window * MAX_DELAY_WINDOWS,
        };
        self.backoff[kind] =
            Some(Backoff { reason, retry_time: now + delay, is_permanent, delays });
    }

    pub(crate) fn is_backing_off(&self, kind: SettingKind, now: Duration) -> bool {
        self.backoff[kind].as_ref().is_some_and(|backoff| now < backoff.retry_time)
    }
}

/// Schedules settings reads. They have high latency, so they occur every slow interval, and in
/// between only when the fast readings indicate a change.
#[derive(Debug, Default)]
pub(crate) struct SettingsTimer {
    deadline: Duration,
    hint_resume_time: Duration,
    was_hinting: bool,
}

/// The number of slow intervals for which hints are ignored after a false positive. It bounds the
/// overhead of hints.
const FALSE_HINT_COOLDOWN_INTERVALS: u32 = 5;

/// `slow_interval` divided by this is the margin by which a read is scheduled early.
const READ_MARGIN_DIVISOR: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReadCause {
    Due,
    Hint,
}

impl SettingsTimer {
    /// Returns the deadline of the next read, as time since boot.
    pub(crate) fn get_deadline(&self) -> Duration {
        self.deadline
    }

    pub(crate) fn force_read(&mut self) {
        self.deadline = Duration::ZERO;
    }

    pub(crate) fn poll_read_cause(&mut self, is_hinting: bool, now: Duration) -> Option<ReadCause> {
        let is_new_hint = is_hinting && !self.was_hinting;
        self.was_hinting = is_hinting;
        if now >= self.deadline {
            Some(ReadCause::Due)
        } else {
            (is_new_hint && now >= self.hint_resume_time).then_some(ReadCause::Hint)
        }
    }

    pub(crate) fn record_read(
        &mut self,
        cause: ReadCause,
        has_changed: bool,
        read_interval: Duration,
        slow_interval: Duration,
        now: Duration,
    ) {
        // Subtract a margin for the duration of the read itself.
        self.deadline = now + read_interval - slow_interval / READ_MARGIN_DIVISOR;
        self.was_hinting &= !has_changed;
        if cause == ReadCause::Hint && !has_changed {
            self.hint_resume_time = now + slow_interval * FALSE_HINT_COOLDOWN_INTERVALS;
        }
    }
}

/// Whether `activity` is inconsistent with the last read settings.
pub(crate) fn has_change_hint(
    observed: &ObservedState,
    journal_data: &JournalData,
    activity: &ActivitySample,
) -> bool {
    let limits = &observed.limits;
    let is_busy_and_unthrottled = activity.is_busy() && activity.is_throttled() == Some(false);
    SettingKind::ALL.into_iter().any(|kind| {
        match (activity.current[kind], observed.get_setting(kind, journal_data).get_applied_value())
        {
            (Some(current), Some((applied, _))) if kind == SettingKind::PowerLimit => {
                current != applied
            }
            (Some(current), Some((applied, _))) => {
                limits.is_above(current, applied)
                    || (is_busy_and_unthrottled && limits.is_below(current, applied))
            }
            _ => false,
        }
    })
}
