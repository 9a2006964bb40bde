//! One GPU's timers: a jittered one for samples, and a maximum age for each group. The caller
//! supplies the time. `docs/performance.md` has the table of ages.

use std::time::{Duration, Instant};

use enum_map::EnumMap;
use gpuwarden_device::{ActivitySample, ReadingGroup};

use crate::config::PollConfig;

/// The number of consecutive unchanged samples after which a load counts as steady.
const STEADY_SAMPLE_COUNT: u32 = 6;
/// How many times longer the sample interval is under a steady load.
const STEADY_INTERVAL_FACTOR: u32 = 4;
/// A GPU whose utilization is above this is fully loaded.
const FULL_UTILIZATION: f64 = 0.95;
const MAX_POWER_SAMPLE_AGE: Duration = Duration::from_secs(2);
/// The part of its maximum age at which a group is read, which leaves time for the read itself.
const READ_AT_AGE_RATIO: f64 = 0.98;

pub(crate) struct Scheduler {
    timing: PollConfig,
    /// True if the policy is enforced, or is in a dry run.
    pub(crate) is_enforcing: bool,
    /// Whether usage is being attributed to a workload.
    pub(crate) has_workload: bool,
    /// Whether the workloads have changed, so that accounting needs the busy time now.
    pub(crate) has_new_workload: bool,
    /// See `CollectorConfig::exported_groups`.
    pub(crate) exported_groups: EnumMap<ReadingGroup, bool>,
    /// The last read of each group that has a timer.
    read_times: EnumMap<ReadingGroup, Option<Instant>>,
    /// The groups that have probably changed. Their maximum age is one `poll.slow_interval`.
    expedited_groups: EnumMap<ReadingGroup, bool>,
    /// The groups that the next poll reads, whatever their age.
    requested_groups: EnumMap<ReadingGroup, bool>,
    next_sample_time: Instant,
    last_sample: Option<ActivitySample>,
    unchanged_sample_count: u32,
    was_busy_at_pcie_read: bool,
    /// Whether a driver event has arrived since the last read of the memory group.
    has_new_event: bool,
}

impl Scheduler {
    /// All of `groups` are due at once.
    pub(crate) fn new(
        timing: PollConfig,
        groups: impl IntoIterator<Item = ReadingGroup>,
        now: Instant,
    ) -> Self {
        let mut scheduler = Self {
            timing,
            is_enforcing: false,
            has_workload: false,
            has_new_workload: false,
            exported_groups: EnumMap::from_fn(|_| true),
            read_times: EnumMap::default(),
            expedited_groups: EnumMap::default(),
            requested_groups: EnumMap::default(),
            next_sample_time: now,
            last_sample: None,
            unchanged_sample_count: 0,
            was_busy_at_pcie_read: false,
            has_new_event: false,
        };
        for group in groups {
            scheduler.read_times[group] = Some(now);
            scheduler.requested_groups[group] = true;
        }
        scheduler
    }

    fn get_max_age(&self, group: ReadingGroup) -> Duration {
        let slow_interval_count = match group {
            // `poll.interval` bounds the rate of reads during a burst of events.
            ReadingGroup::Memory if self.has_new_event => return self.timing.interval,
            // The driver keeps its power samples for only about 2.4 s.
            ReadingGroup::PeakPower => return MAX_POWER_SAMPLE_AGE,
            _ if self.expedited_groups[group] => 1,
            // The MIG mode decides what the enforcer may write.
            ReadingGroup::Modes if self.is_enforcing => 1,
            // Often enough to see a job of 20 s that is known only by its processes.
            ReadingGroup::Activity | ReadingGroup::Workloads => 2,
            // A workload that ends while the GPU cannot be read loses its usage since this read.
            ReadingGroup::Energy if self.has_workload && self.is_usage_exported() => 2,
            // These are cumulative, and every scrape reads them.
            ReadingGroup::Energy | ReadingGroup::Profiling => 12,
            _ => 6,
        };
        self.timing.slow_interval * slow_interval_count
    }

    fn is_usage_exported(&self) -> bool {
        self.exported_groups[ReadingGroup::Energy] && self.exported_groups[ReadingGroup::Profiling]
    }

    /// Whether a metric or a workload's record needs the busy time.
    pub(crate) fn needs_busy_time(&self) -> bool {
        self.exported_groups[ReadingGroup::Profiling] || self.has_workload || self.has_new_workload
    }

    /// Returns the time of the next read of `group`, or `None` if it has no timer.
    fn get_deadline(&self, group: ReadingGroup) -> Option<Instant> {
        // Health needs the energy, whose fall shows a reset, and enforcement the processes.
        let is_needed = self.exported_groups[group]
            || matches!(group, ReadingGroup::Energy | ReadingGroup::Workloads);
        if !is_needed {
            return None;
        }
        let age = self.get_max_age(group).mul_f64(READ_AT_AGE_RATIO);
        Some(
            self.read_times[group]?
                + if self.requested_groups[group] { Duration::ZERO } else { age },
        )
    }

    /// When the next timer expires.
    pub(crate) fn get_next_poll_time(&self) -> Instant {
        let deadlines = self.read_times.iter().filter_map(|(group, _)| self.get_deadline(group));
        deadlines.fold(self.next_sample_time, Instant::min)
    }

    /// Makes `group` due at the next poll.
    pub(crate) fn request_group(&mut self, group: ReadingGroup) {
        self.requested_groups[group] = true;
    }

    /// Call after a driver event, whose effects the memory group may show.
    pub(crate) fn record_event(&mut self) {
        self.has_new_event = true;
    }

    /// Limits the age of `group` to one `poll.slow_interval`, until its next read.
    pub(crate) fn expedite_group(&mut self, group: ReadingGroup) {
        self.expedited_groups[group] = true;
    }

    /// Returns the groups that a poll at `now` reads: those in `refreshed`, and those that are due.
    pub(crate) fn take_due_groups(
        &mut self,
        refreshed_groups: EnumMap<ReadingGroup, bool>,
        now: Instant,
    ) -> EnumMap<ReadingGroup, bool> {
        // Timers that expire almost together share one poll.
        let horizon = now + self.timing.slow_interval / 100;
        let mut due_groups = refreshed_groups.map(|group, is_refreshed| {
            is_refreshed || self.get_deadline(group).is_some_and(|deadline| deadline <= horizon)
        });
        if due_groups[ReadingGroup::Energy] {
            // Accounting needs the processes and the busy time of the same interval as the energy.
            due_groups[ReadingGroup::Workloads] = true;
            due_groups[ReadingGroup::Profiling] |= self.needs_busy_time();
            // These counters increase only during a slowdown, and are then read with the energy.
            due_groups[ReadingGroup::Throttling] |= self.expedited_groups[ReadingGroup::Throttling];
        }
        // The health rules interpret each slow group together with the fast one.
        due_groups[ReadingGroup::Activity] = due_groups.iter().any(|(group, is_due)| {
            *is_due && self.read_times[group].is_some() && group != ReadingGroup::PeakPower
        });
        for (group, is_due) in &mut due_groups {
            *is_due &= self.read_times[group].is_some();
            if *is_due {
                self.read_times[group] = Some(now);
                self.expedited_groups[group] = false;
                self.requested_groups[group] = false;
            }
        }
        self.has_new_event &= !due_groups[ReadingGroup::Memory];
        due_groups
    }

    pub(crate) fn is_sample_due(&self, now: Instant) -> bool {
        now >= self.next_sample_time
    }

    /// Records a timed sample, and schedules the next with random jitter. With `needs_full_rate`,
    /// the mean interval is `poll.interval` even under a steady load.
    pub(crate) fn record_sample(
        &mut self,
        sample: &ActivitySample,
        needs_full_rate: bool,
        now: Instant,
    ) {
        let previous = self.last_sample.replace(*sample);
        let was_steady = self.unchanged_sample_count >= STEADY_SAMPLE_COUNT;
        let is_unchanged = previous.is_some_and(|previous| is_same_load(&previous, sample));
        self.unchanged_sample_count =
            if is_unchanged { self.unchanged_sample_count.saturating_add(1) } else { 0 };
        // A process has probably started or ended.
        if was_steady && previous.is_some_and(|previous| previous.is_idle() != sample.is_idle()) {
            self.request_group(ReadingGroup::Workloads);
        }
        // An idle GPU may slow its link, so a degraded link shows only under load.
        if sample.is_busy() && !self.was_busy_at_pcie_read {
            self.expedite_group(ReadingGroup::Pcie);
        }
        if sample.reasons.is_some_and(|reasons| reasons.is_slowdown()) {
            self.expedite_group(ReadingGroup::Throttling);
        }
        let is_steady = was_steady && is_unchanged && !needs_full_rate && !self.is_enforcing;
        let interval = self.timing.interval * if is_steady { STEADY_INTERVAL_FACTOR } else { 1 };
        // Jitter prevents aliasing with a periodic load.
        let jittered_interval = interval.mul_f64(0.5 + fastrand::f64());
        // With no metric that is derived from samples, only health and the history need them.
        let has_sampled_metrics =
            self.needs_busy_time() || self.exported_groups[ReadingGroup::Clocks];
        self.next_sample_time = now
            + if is_steady && !has_sampled_metrics {
                self.timing.slow_interval
            } else {
                jittered_interval
            };
    }

    pub(crate) fn record_pcie_read(&mut self, activity: &ActivitySample) {
        self.was_busy_at_pcie_read = activity.is_busy();
        self.expedited_groups[ReadingGroup::Pcie] = false;
    }
}

/// Whether both samples are idle or both fully loaded, with the same clock and reasons.
fn is_same_load(first: &ActivitySample, second: &ActivitySample) -> bool {
    let utilizations = [first.utilization, second.utilization];
    let has_same_utilization = utilizations.iter().all(|ratio| *ratio > Some(FULL_UTILIZATION))
        || utilizations.iter().all(|ratio| *ratio <= Some(0.0));
    // A throttled clock varies all the time.
    let has_same_clock =
        first.current.sm == second.current.sm || second.is_throttled() == Some(true);
    has_same_utilization && has_same_clock && first.reasons == second.reasons
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    /// Runs the timers for an hour with no refresh. Returns each group's longest time between
    /// reads, and the number of samples. `get_utilization` takes the sample's index.
    fn simulate_hour(
        is_enforcing: bool,
        get_utilization: fn(u32) -> f64,
    ) -> (EnumMap<ReadingGroup, Duration>, u32) {
        fastrand::seed(23);
        let start_time = Instant::now();
        let mut scheduler = Scheduler::new(
            PollConfig::default(),
            ReadingGroup::VARIANTS.iter().copied(),
            start_time,
        );
        scheduler.is_enforcing = is_enforcing;
        let mut read_times = EnumMap::from_fn(|_| start_time);
        let mut max_ages = EnumMap::<ReadingGroup, Duration>::default();
        let mut sample_count = 0;
        let mut now = start_time;
        while now < start_time + HOUR {
            let sample = ActivitySample {
                utilization: Some(get_utilization(sample_count)),
                ..ActivitySample::default()
            };
            let due_groups = scheduler.take_due_groups(EnumMap::default(), now);
            for (group, _) in due_groups.iter().filter(|(_, is_due)| **is_due) {
                max_ages[group] = max_ages[group].max(now - read_times[group]);
                read_times[group] = now;
            }
            if scheduler.is_sample_due(now) {
                scheduler.record_sample(&sample, false, now);
                sample_count += 1;
            }
            if due_groups[ReadingGroup::Pcie] {
                scheduler.record_pcie_read(&sample);
            }
            now = now.max(scheduler.get_next_poll_time());
        }
        (max_ages, sample_count)
    }

    #[test]
    fn group_ages_match_documented_limits() {
        let (max_ages, _) = simulate_hour(false, |_| 1.0);
        for (groups, seconds) in [
            (&[ReadingGroup::Activity, ReadingGroup::Workloads][..], 20),
            (
                &[
                    ReadingGroup::Modes,
                    ReadingGroup::Memory,
                    ReadingGroup::Pcie,
                    ReadingGroup::Nvlink,
                    ReadingGroup::Throttling,
                ],
                60,
            ),
            (&[ReadingGroup::Energy, ReadingGroup::Profiling], 120),
        ] {
            for group in groups {
                assert_eq!(
                    max_ages[*group].as_secs_f64().div_euclid(5.0),
                    f64::from(seconds / 5 - 1),
                    "{group:?}"
                );
            }
        }
    }

    #[test]
    fn steady_load_is_sampled_less_often_with_no_sampled_metric() {
        let now = Instant::now();
        let mut scheduler = Scheduler::new(PollConfig::default(), [], now);
        scheduler.exported_groups = EnumMap::default();
        let mut get_interval = |utilization| {
            let sample =
                ActivitySample { utilization: Some(utilization), ..ActivitySample::default() };
            scheduler.record_sample(&sample, false, now);
            scheduler.get_next_poll_time() - now
        };
        assert_eq!([1.0; 10].map(&mut get_interval)[9], Duration::from_secs(10));
        assert!(get_interval(0.5) <= Duration::from_millis(1500));
    }

    #[test]
    fn running_workload_limits_age_of_energy() {
        let mut scheduler =
            Scheduler::new(PollConfig::default(), [ReadingGroup::Energy], Instant::now());
        scheduler.has_workload = true;
        assert_eq!(scheduler.get_max_age(ReadingGroup::Energy), Duration::from_secs(20));
    }

    #[test]
    fn enforcement_reads_modes_every_slow_interval() {
        assert_eq!(simulate_hour(true, |_| 1.0).0[ReadingGroup::Modes].as_secs(), 9);
    }

    #[test]
    fn steady_load_reduces_sample_rate() {
        assert!((860..950).contains(&simulate_hour(false, |_| 1.0).1));
    }

    #[test]
    fn enforcement_keeps_full_sample_rate() {
        assert!((3500..3700).contains(&simulate_hour(true, |_| 1.0).1));
    }

    #[test]
    fn varying_load_keeps_full_sample_rate() {
        assert!((3500..3700).contains(&simulate_hour(false, |index| f64::from(index % 2)).1));
    }

    #[test]
    fn fast_group_refresh_reads_no_slow_group() {
        let now = Instant::now();
        let mut scheduler =
            Scheduler::new(PollConfig::default(), ReadingGroup::VARIANTS.iter().copied(), now);
        scheduler.take_due_groups(EnumMap::default(), now);
        scheduler.expedite_group(ReadingGroup::Throttling);
        let fast_group_only = EnumMap::from_fn(|group| group == ReadingGroup::Activity);
        assert_eq!(
            scheduler.take_due_groups(fast_group_only, now + Duration::from_secs(1)),
            fast_group_only
        );
    }
}
