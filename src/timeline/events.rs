//! The latest events of one GPU, or of the node.

use std::collections::{BTreeSet, VecDeque};

use gpuwarden_device::{ActivitySample, Readings, Vendor};
use gpuwarden_enforcer::SettingEvent;
use serde::Serialize;

use super::throttling::{ThrottlingTracker, ThrottlingUpdate};
use crate::time::get_unix_time;

const MAX_EVENTS: usize = 50;
/// Throttling that recurs within this many seconds extends the previous event.
const THROTTLING_MERGE_GAP_SECONDS: f64 = 60.0;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct TimelineEvent {
    pub(crate) unix_seconds: f64,
    #[serde(flatten)]
    pub(crate) kind: EventKind,
    pub(crate) message: String,
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum EventKind {
    Throttling(Throttling),
    Fault {
        fault: String,
        /// Whether an override excludes the fault from the health status.
        #[serde(rename = "ignored")]
        is_ignored: bool,
    },
    FaultEnded {
        fault: String,
    },
    Down,
    Up,
    Reload,
    ReloadRefused,
    #[serde(untagged)]
    Setting(SettingEvent),
}

/// The episodes of one reason that are less than `THROTTLING_MERGE_GAP_SECONDS` apart.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Throttling {
    reason: &'static str,
    until_unix_seconds: f64,
    #[serde(rename = "ongoing")]
    is_ongoing: bool,
    episode_count: u32,
    /// The throttled time, without the gaps between the episodes.
    duration_seconds: f64,
    /// Whether the health status has had no slowdown fault during any of the episodes.
    #[serde(rename = "ignored")]
    is_ignored: bool,
}

#[derive(Default)]
pub(crate) struct EventLog {
    /// The latest `MAX_EVENTS` events, oldest first.
    pub(crate) events: VecDeque<TimelineEvent>,
    throttling_tracker: ThrottlingTracker,
    /// The drivers that are down. `None` is the log's own GPU.
    down_subjects: BTreeSet<Option<Vendor>>,
}

impl EventLog {
    pub(crate) fn add_event(&mut self, kind: EventKind, message: impl Into<String>) {
        if self.events.len() == MAX_EVENTS {
            // Throttling at the power limit is normal, so evict those events before any others.
            let is_routine = |event: &TimelineEvent| {
                matches!(
                    event.kind,
                    EventKind::Throttling(Throttling {
                        reason: "sw_power_cap",
                        is_ongoing: false,
                        ..
                    })
                )
            };
            self.events.remove(self.events.iter().position(is_routine).unwrap_or(0));
        }
        self.events.push_back(TimelineEvent {
            unix_seconds: get_unix_time(),
            kind,
            message: message.into(),
        });
    }

    pub(crate) fn add_setting_event(&mut self, event: &SettingEvent) {
        self.add_event(EventKind::Setting(event.clone()), event.to_string());
    }

    /// Adds an event at the start of an outage of `driver`, or with `None` of the log's GPU.
    pub(crate) fn record_down(&mut self, driver: Option<Vendor>, reason: &str) {
        if self.down_subjects.insert(driver) {
            let message = format!("{} is down: {reason}", format_subject(driver));
            self.add_event(EventKind::Down, message);
        }
    }

    /// Adds an event if an outage that `record_down` has recorded ends.
    pub(crate) fn record_up(&mut self, driver: Option<Vendor>) {
        if self.down_subjects.remove(&driver) {
            self.add_event(EventKind::Up, format!("{} is up again", format_subject(driver)));
        }
    }

    /// Adds the throttling that one poll shows. `readings` has only the groups of that poll.
    pub(crate) fn record_throttling(
        &mut self,
        activity: &ActivitySample,
        readings: &Readings,
        has_slowdown_fault: bool,
        now: f64,
    ) {
        for update in self.throttling_tracker.record_poll(activity, readings, now) {
            self.apply_update(&update, has_slowdown_fault, now);
        }
    }

    /// Ends the open throttling events, since the GPU's clock is unknown while it is not read.
    pub(crate) fn end_throttling(&mut self) {
        self.throttling_tracker = ThrottlingTracker::default();
        self.iter_throttling().for_each(|throttling| throttling.is_ongoing = false);
    }

    fn iter_throttling(&mut self) -> impl DoubleEndedIterator<Item = &mut Throttling> {
        self.events.iter_mut().filter_map(|event| match &mut event.kind {
            EventKind::Throttling(throttling) => Some(throttling),
            _ => None,
        })
    }

    fn apply_update(&mut self, update: &ThrottlingUpdate, has_slowdown_fault: bool, now: f64) {
        let is_extended = |throttling: &&mut Throttling| {
            throttling.reason == update.reason
                && (!update.is_new_episode
                    || now - throttling.until_unix_seconds < THROTTLING_MERGE_GAP_SECONDS)
        };
        if self.iter_throttling().rfind(is_extended).is_none() {
            let throttling = Throttling {
                reason: update.reason,
                until_unix_seconds: now,
                episode_count: (!update.is_new_episode).into(),
                is_ignored: true,
                ..Throttling::default()
            };
            let message = format!("the clock was throttled by {}", update.cause);
            self.add_event(EventKind::Throttling(throttling), message);
        }
        let Some(throttling) = self.iter_throttling().rfind(is_extended) else { return };
        if update.is_active || update.is_new_episode || throttling.is_ongoing {
            throttling.until_unix_seconds = now;
        }
        throttling.is_ongoing = update.is_active;
        throttling.is_ignored &= !has_slowdown_fault;
        throttling.episode_count += u32::from(update.is_new_episode);
        throttling.duration_seconds = (throttling.duration_seconds + update.added_seconds).max(0.0);
    }
}

fn format_subject(driver: Option<Vendor>) -> String {
    driver.map_or("the GPU".into(), |vendor| format!("the {vendor} driver"))
}

#[cfg(test)]
mod tests {
    use gpuwarden_device::{ClockEventReasons, readings::ThrottleCounter};

    use super::*;

    /// Samples every 3 s for 6 minutes, and reads `counter` every 15 s. `reasons` are active in the
    /// seconds for which `is_active` is true. Returns each event's reason, episodes and duration.
    fn simulate_polls(
        reasons: ClockEventReasons,
        counter: ThrottleCounter,
        utilization: f64,
        is_active: fn(u32) -> bool,
    ) -> Vec<(&'static str, u32, f64)> {
        let mut log = EventLog::default();
        for second in (0..360).step_by(3) {
            let activity = ActivitySample {
                utilization: Some(utilization),
                reasons: Some(if is_active(second) { reasons } else { ClockEventReasons::NONE }),
                ..ActivitySample::default()
            };
            let mut readings = Readings::default();
            readings.throttled_seconds[counter] = (second % 15 == 0)
                .then(|| (0..second).filter(|past| is_active(*past)).count() as f64);
            log.record_throttling(&activity, &readings, true, second.into());
        }
        let events = log.iter_throttling();
        events.map(|event| (event.reason, event.episode_count, event.duration_seconds)).collect()
    }

    #[test]
    fn merged_event_counts_episodes_and_throttled_time() {
        let is_active = |second| second < 300 && (10..14).contains(&(second % 50));
        assert_eq!(
            simulate_polls(
                ClockEventReasons::SW_THERMAL,
                ThrottleCounter::SwThermal,
                1.0,
                is_active
            ),
            [("sw_thermal", 6, 24.0)]
        );
    }

    #[test]
    fn power_brake_is_one_event_whether_sampled_or_not() {
        let reasons = ClockEventReasons::HW_POWER_BRAKE.0 | ClockEventReasons::HW_SLOWDOWN.0;
        let schedules: [fn(u32) -> bool; 2] =
            [|second| (31..33).contains(&second), |second| (32..34).contains(&second)];
        for is_active in schedules {
            let counter = ThrottleCounter::HwPowerBrake;
            assert_eq!(
                simulate_polls(ClockEventReasons(reasons), counter, 1.0, is_active),
                [("hw_power_brake", 1, 2.0)]
            );
        }
    }

    #[test]
    fn thermal_bit_on_idle_gpu_is_no_event() {
        let reasons = ClockEventReasons::SW_THERMAL;
        assert_eq!(simulate_polls(reasons, ThrottleCounter::SwThermal, 0.0, |_| true), []);
    }
}
