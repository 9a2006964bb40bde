//! Measures each reason's throttled time, from the samples and the driver's counters.
//!
//! A sample shows at once that throttling is active. A counter is read later, and then corrects the
//! duration and reveals an episode that fell between two samples.

use gpuwarden_device::{ActivitySample, ClockEventReasons, Readings, readings::ThrottleCounter};

/// Each reason, with its counter and its name in a message.
const REASONS: [(ClockEventReasons, Option<ThrottleCounter>, &str); 5] = [
    (ClockEventReasons::SW_POWER_CAP, Some(ThrottleCounter::SwPowerCap), "the power limit"),
    (ClockEventReasons::SW_THERMAL, Some(ThrottleCounter::SwThermal), "software thermal slowdown"),
    (ClockEventReasons::HW_THERMAL, Some(ThrottleCounter::HwThermal), "hardware thermal slowdown"),
    (ClockEventReasons::HW_POWER_BRAKE, Some(ThrottleCounter::HwPowerBrake), "the power brake"),
    (ClockEventReasons::HW_SLOWDOWN, None, "a hardware slowdown"),
];
/// A smaller increase of a counter is not an episode.
const MIN_COUNTED_SECONDS: f64 = 0.1;

/// What one poll adds to the throttling of one reason.
pub(super) struct ThrottlingUpdate {
    pub(super) reason: &'static str,
    pub(super) cause: &'static str,
    pub(super) is_active: bool,
    pub(super) is_new_episode: bool,
    /// Negative if the samples had overestimated the time.
    pub(super) added_seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct ReasonState {
    is_active: bool,
    counter_seconds: Option<f64>,
    /// The next three fields cover the time since `counter_seconds` was read.
    sampled_seconds: f64,
    was_active: bool,
    was_relevant: bool,
}

#[derive(Default)]
pub(super) struct ThrottlingTracker {
    states: [ReasonState; REASONS.len()],
    last_poll_unix_seconds: f64,
}

impl ThrottlingTracker {
    /// Returns an update for each reason that is active, or has been since the previous poll.
    pub(super) fn record_poll(
        &mut self,
        activity: &ActivitySample,
        readings: &Readings,
        now: f64,
    ) -> Vec<ThrottlingUpdate> {
        let elapsed_seconds =
            (now - std::mem::replace(&mut self.last_poll_unix_seconds, now)).max(0.0);
        let reasons = activity.reasons.unwrap_or_default();
        let mut updates = Vec::new();
        for ((reason, counter, cause), state) in REASONS.into_iter().zip(&mut self.states) {
            let is_relevant = match reason {
                // Some GPUs report these while idle, without any slowdown.
                ClockEventReasons::SW_POWER_CAP | ClockEventReasons::SW_THERMAL => {
                    activity.has_load()
                }
                // The driver also sets this bit for the two specific hardware reasons.
                ClockEventReasons::HW_SLOWDOWN => {
                    !reasons.contains(ClockEventReasons::HW_THERMAL)
                        && !reasons.contains(ClockEventReasons::HW_POWER_BRAKE)
                }
                _ => true,
            };
            let is_active = is_relevant && reasons.contains(reason);
            let mut update = ThrottlingUpdate {
                reason: reason.get_first_name(),
                cause,
                is_active,
                is_new_episode: is_active && !state.is_active,
                added_seconds: if state.is_active { elapsed_seconds } else { 0.0 },
            };
            let has_ended = std::mem::replace(&mut state.is_active, is_active) && !is_active;
            state.sampled_seconds += update.added_seconds;
            state.was_active |= is_active;
            state.was_relevant |= is_relevant;
            if let Some(seconds) =
                counter.and_then(|counter| readings.get_throttled_seconds(counter))
            {
                let increase = seconds - state.counter_seconds.unwrap_or(seconds);
                if increase >= MIN_COUNTED_SECONDS && state.was_relevant {
                    update.added_seconds += increase - state.sampled_seconds;
                    update.is_new_episode |= !state.was_active;
                }
                *state = ReasonState {
                    is_active,
                    counter_seconds: Some(seconds),
                    sampled_seconds: 0.0,
                    was_active: is_active,
                    was_relevant: is_relevant,
                };
            }
            if is_active || has_ended || update.added_seconds != 0.0 {
                updates.push(update);
            }
        }
        updates
    }
}
