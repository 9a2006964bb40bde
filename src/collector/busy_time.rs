//! Counts the time in which a GPU is busy, and its SM clock's cycles in that time.
//!
//! Invariant 12: busy time is the driver's integral. Timed samples fill in only what that does not
//! cover. The clock has no integral, so its mean comes from the samples.

use gpuwarden_device::{ActivitySample, readings::BusyTime};

use crate::snapshot::BusyTotals;

/// An integral lags the end of its window by up to one of the driver's sample periods. A difference
/// in length below this is that lag, and cancels out over consecutive windows.
const MAX_LAG_SECONDS: f64 = 0.5;
/// The maximum weight of the previous mean clock, which covers busy time that has no sample.
const MAX_CARRIED_SECONDS: f64 = 1.0;
/// The time constant of `PowerFilter::recent_utilization`.
const UTILIZATION_TIME_CONSTANT_SECONDS: f64 = 15.0;

/// A part of the window, with the utilization of the sample at its start.
struct WindowSegment {
    seconds: f64,
    utilization: f64,
}

/// The latest timed sample, whose values apply until the next one.
#[derive(Clone, Copy, Default)]
struct TimedSample {
    utilization: f64,
    hertz: f64,
    /// How much `hertz` counts towards the mean clock while busy, from 0 to 1.
    clock_weight: f64,
}

#[derive(Default)]
pub(crate) struct BusyCounter {
    /// The busy seconds and cycles. `None` until the GPU has reported a clock, and either a
    /// utilization or an integral.
    totals: Option<BusyTotals>,
    /// The time since the last `close_window`.
    segments: Vec<WindowSegment>,
    /// The weighted sums of the window's samples, whose ratio is its mean clock.
    weighted_totals: BusyTotals,
    last_sample: TimedSample,
    power_filter: PowerFilter,
    mean_hertz: Option<f64>,
    has_integral: bool,
    last_ratio: Option<f64>,
}

impl BusyCounter {
    pub(crate) fn get_totals(&self) -> Option<BusyTotals> {
        self.totals
    }

    /// The busy part of the last window.
    pub(crate) fn get_last_ratio(&self) -> Option<f64> {
        self.last_ratio
    }

    /// Whether the driver provided an integral for the last window.
    pub(crate) fn has_integral(&self) -> bool {
        self.has_integral
    }

    /// Extends the window by `seconds`, using the values of the latest sample.
    pub(crate) fn advance_time(&mut self, seconds: f64) {
        let TimedSample { utilization, hertz, clock_weight } = self.last_sample;
        match self.segments.last_mut() {
            Some(last) if last.utilization == utilization => last.seconds += seconds,
            _ => self.segments.push(WindowSegment { seconds, utilization }),
        }
        self.weighted_totals.seconds += seconds * clock_weight;
        self.weighted_totals.cycles += seconds * clock_weight * hertz;
        let filter = &mut self.power_filter;
        filter.recent_utilization += (utilization - filter.recent_utilization)
            * (seconds / UTILIZATION_TIME_CONSTANT_SECONDS).min(1.0);
    }

    /// Call only for timed samples. A scraper may be in phase with the load, and would bias the mean.
    pub(crate) fn record_sample(&mut self, activity: &ActivitySample) {
        self.last_sample = activity.current.sm.map_or_default(|mhz| TimedSample {
            utilization: activity.utilization.unwrap_or(0.0),
            hertz: f64::from(mhz) * 1e6,
            clock_weight: self.power_filter.compute_weight(activity),
        });
    }

    /// Adds the window to the totals. `integral` is the driver's value for it, and `current` is the
    /// activity at its end. Returns false if the window stays open, because it is too short.
    pub(crate) fn close_window(
        &mut self,
        integral: Option<BusyTime>,
        current: &ActivitySample,
    ) -> bool {
        let window_seconds: f64 = self.segments.iter().map(|segment| segment.seconds).sum();
        let busy_seconds = match integral {
            // The driver has no new value yet, and its next one will cover this time.
            None if self.has_integral && window_seconds < MAX_LAG_SECONDS => return false,
            None => self.sum_samples(window_seconds),
            Some(BusyTime { covered_seconds, busy_seconds }) => {
                match window_seconds - covered_seconds {
                    // An integral ends now, so what it does not cover is the start of the window.
                    uncovered_seconds if uncovered_seconds > MAX_LAG_SECONDS => {
                        busy_seconds + self.sum_samples(uncovered_seconds)
                    }
                    // The integral is longer than the window: it includes time that is already counted, or
                    // that predates a restart.
                    excess_seconds if excess_seconds < -MAX_LAG_SECONDS => {
                        busy_seconds * window_seconds / covered_seconds
                    }
                    _ => busy_seconds,
                }
            }
        };
        self.has_integral = integral.is_some();
        self.last_ratio = match integral {
            Some(time) if time.covered_seconds > window_seconds - MAX_LAG_SECONDS => {
                Some(time.busy_seconds / time.covered_seconds).filter(|ratio| ratio.is_finite())
            }
            _ if window_seconds < MAX_LAG_SECONDS => current.utilization,
            _ => current.utilization.and(Some((busy_seconds / window_seconds).min(1.0))),
        };
        self.segments.clear();
        let hertz = self
            .update_mean_clock(busy_seconds)
            .or(current.current.sm.map(|mhz| f64::from(mhz) * 1e6));
        if let Some(hertz) = hertz
            && (self.has_integral || current.utilization.is_some())
        {
            let totals = self.totals.get_or_insert_default();
            totals.seconds += busy_seconds;
            totals.cycles += busy_seconds * hertz;
        }
        true
    }

    /// The busy time in the first `seconds` of the window, according to the samples.
    fn sum_samples(&self, mut seconds: f64) -> f64 {
        let mut busy_seconds = 0.0;
        for segment in &self.segments {
            let overlap_seconds = segment.seconds.min(seconds);
            busy_seconds += overlap_seconds * segment.utilization;
            seconds -= overlap_seconds;
        }
        busy_seconds
    }

    /// Returns the window's mean clock. A short window may have only a sample from the edge of a
    /// burst, so the previous mean is used for the busy time that the samples do not cover.
    fn update_mean_clock(&mut self, busy_seconds: f64) -> Option<f64> {
        let BusyTotals { mut seconds, mut cycles } = std::mem::take(&mut self.weighted_totals);
        if seconds > 0.0 {
            if let Some(previous_hertz) = self.mean_hertz {
                let carried_seconds = (busy_seconds - seconds).clamp(0.0, MAX_CARRIED_SECONDS);
                seconds += carried_seconds;
                cycles += carried_seconds * previous_hertz;
            }
            self.mean_hertz = Some(cycles / seconds);
        }
        self.mean_hertz
    }

    /// Restarts the totals from zero, and the window from now.
    pub(crate) fn restart_totals(&mut self) {
        self.totals = self.totals.and(Some(BusyTotals::default()));
        self.segments.clear();
        self.weighted_totals = BusyTotals::default();
    }
}

/// Infers from a sample's power whether the GPU was busy when its clock was read.
///
/// The utilization is about 0.1 s older than the clock, so under short bursts it would count the
/// idle clock after each burst as busy. The instant power is as current as the clock.
#[derive(Default)]
struct PowerFilter {
    /// The instant power at the last idle sample.
    idle_watts: Option<f64>,
    recent_utilization: f64,
}

impl PowerFilter {
    /// Above this multiple of the mean power, a burst has begun.
    const BURST_POWER_RATIO: f64 = 1.5;
    /// Below both of these multiples, of the mean and of the idle power, a burst has ended.
    const ENDED_MEAN_RATIO: f64 = 0.6;
    const ENDED_IDLE_RATIO: f64 = 1.25;
    /// Above this recent utilization, low power is more often light work, such as a wait for peers.
    const HIGH_UTILIZATION_THRESHOLD: f64 = 0.6;
    /// The weight of a sample after a burst. Not zero, since very short bursts may be sampled only
    /// after they end.
    const ENDED_WEIGHT: f64 = 0.02;

    fn compute_weight(&mut self, activity: &ActivitySample) -> f64 {
        let utilization = activity.utilization.unwrap_or(0.0);
        let Some((instant_watts, mean_watts)) =
            activity.instant_power_watts.zip(activity.power_watts)
        else {
            return utilization;
        };
        if utilization == 0.0 && instant_watts <= mean_watts {
            self.idle_watts = Some(instant_watts);
        }
        let has_burst_ended = self.recent_utilization < Self::HIGH_UTILIZATION_THRESHOLD
            && instant_watts < mean_watts * Self::ENDED_MEAN_RATIO
            && self
                .idle_watts
                .is_some_and(|idle_watts| instant_watts < idle_watts * Self::ENDED_IDLE_RATIO);
        if instant_watts > mean_watts * Self::BURST_POWER_RATIO {
            1.0
        } else if has_burst_ended {
            utilization * Self::ENDED_WEIGHT
        } else {
            utilization
        }
    }
}

#[cfg(test)]
mod tests;
