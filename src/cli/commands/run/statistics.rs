//! Aggregates one GPU's samples during a run, and evaluates the stability of its clocks.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use gpuwarden_device::{
    ActivitySample, DeviceLimits, GpuIdentity, PerSetting, SettingKind, SettingValues,
};
use serde::Serialize;

use crate::cli::session::GpuSample;

/// When the trace reaches this length, every second point is dropped.
const MAX_TRACE_POINTS: usize = 20_000;

/// A longer gap between samples counts as a failed sample. A hung call or a suspended process
/// causes one.
const MAX_SAMPLE_GAP_SECONDS: f64 = 2.0;

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StabilityResult {
    Held,
    NeverWorked,
    DidNotHold,
}

#[derive(Clone, Copy, Serialize)]
struct SummaryStats {
    min: f64,
    mean: f64,
    max: f64,
    #[serde(skip)]
    sample_count: f64,
}

fn update_summary_stats(stats: &mut Option<SummaryStats>, value: Option<f64>) {
    let Some(value) = value else { return };
    let SummaryStats { min, mean, max, sample_count } =
        stats.unwrap_or(SummaryStats { min: value, mean: 0.0, max: value, sample_count: 0.0 });
    let sample_count = sample_count + 1.0;
    *stats = Some(SummaryStats {
        min: min.min(value),
        mean: mean + (value - mean) / sample_count,
        max: max.max(value),
        sample_count,
    });
}

#[derive(Serialize)]
struct TracePoint {
    #[serde(rename = "seconds")]
    elapsed_seconds: f64,
    sm_mhz: Option<u32>,
    utilization: Option<f64>,
    #[serde(rename = "watts")]
    power_watts: Option<f64>,
}

pub(crate) struct GpuRunStats {
    pinned_values: SettingValues,
    limits: Arc<DeviceLimits>,
    pub(crate) energy_joules: Option<f64>,
    /// Covers only the samples in which the GPU was busy.
    clocks_mhz: PerSetting<Option<SummaryStats>>,
    power_watts: Option<SummaryStats>,
    temperature_celsius: Option<SummaryStats>,
    /// The time under each throttle reason. `None` if the driver reports no reasons.
    throttled_seconds: Option<BTreeMap<&'static str, f64>>,
    failed_sample_count: u32,
    has_utilization: bool,
    has_power_limit_changed: bool,
    /// Whether any sample had a thermal or hardware slowdown.
    has_slowdown: bool,
    trace: Vec<TracePoint>,
    trace_interval_seconds: f64,
    last_sample_seconds: f64,
}

impl GpuRunStats {
    pub(crate) fn new(pinned_values: SettingValues, limits: Arc<DeviceLimits>) -> Self {
        Self {
            pinned_values,
            limits,
            energy_joules: None,
            clocks_mhz: PerSetting::default(),
            power_watts: None,
            temperature_celsius: None,
            throttled_seconds: None,
            failed_sample_count: 0,
            has_utilization: false,
            has_power_limit_changed: false,
            has_slowdown: false,
            trace: Vec::new(),
            trace_interval_seconds: 0.0,
            last_sample_seconds: 0.0,
        }
    }

    /// Returns the counter's increase or, on a GPU with no counter, the mean power over `seconds`.
    pub(crate) fn estimate_joules(&self, seconds: f64) -> Option<f64> {
        let measured_joules = self.energy_joules.filter(|joules| *joules > 0.0);
        measured_joules.or(self.power_watts.map(|watts| watts.mean * seconds))
    }

    /// Returns the mean SM clock under load, or `None` if no sample had a load.
    pub(crate) fn get_mean_sm_mhz(&self) -> Option<f64> {
        self.clocks_mhz.sm.map(|mhz| mhz.mean)
    }

    /// Whether a clock in `activity` is still above its pinned value.
    pub(crate) fn is_above_pin(&self, activity: &ActivitySample) -> bool {
        let is_above = |clock: SettingKind| {
            activity.current[clock]
                .zip(self.pinned_values[clock])
                .is_some_and(|(mhz, pin)| self.limits.is_above(mhz, pin))
        };
        SettingKind::CLOCKS.into_iter().any(is_above)
    }

    /// Adds a sample taken `elapsed` after the start, which represents the interval since the
    /// previous sample. `None` is a failed read.
    pub(crate) fn add_sample(&mut self, sample: Option<GpuSample>, elapsed: Duration) {
        let Some(GpuSample { activity, temperature_celsius }) = sample else {
            self.failed_sample_count += 1;
            return;
        };
        let seconds = elapsed.as_secs_f64();
        let power_watts = activity.instant_power_watts.or(activity.power_watts);
        if let Some(reasons) = activity.reasons {
            let throttled = self.throttled_seconds.get_or_insert_default();
            for (_, name) in reasons.get_throttle_reasons().iter_names() {
                *throttled.entry(name).or_default() += seconds - self.last_sample_seconds;
            }
        }
        // A value that the GPU never reports, such as utilization under MIG, is not a failure
        // unless it is pinned.
        let is_missing = |kind: SettingKind| {
            activity.current[kind].is_none()
                && (self.pinned_values[kind].is_some() || self.clocks_mhz[kind].is_some())
        };
        let is_setting_missing = SettingKind::ALL.into_iter().any(is_missing);
        let is_utilization_missing = self.has_utilization && activity.utilization.is_none();
        let are_reasons_missing = self.throttled_seconds.is_some() && activity.reasons.is_none();
        self.has_utilization |= activity.utilization.is_some();
        if is_setting_missing
            || is_utilization_missing
            || are_reasons_missing
            || seconds - self.last_sample_seconds > MAX_SAMPLE_GAP_SECONDS
        {
            self.failed_sample_count += 1;
        }
        self.last_sample_seconds = seconds;
        let power_limits = activity.current.power_limit.zip(self.pinned_values.power_limit);
        self.has_power_limit_changed |= power_limits.is_some_and(|(limit, pinned)| limit != pinned);
        self.has_slowdown |= activity.reasons.is_some_and(|reasons| reasons.is_slowdown());
        update_summary_stats(&mut self.power_watts, power_watts);
        update_summary_stats(&mut self.temperature_celsius, temperature_celsius);
        // An idle GPU may lower its clock, which does not affect the workload.
        if !activity.is_idle() && activity.utilization > Some(0.0) {
            for clock in SettingKind::CLOCKS {
                update_summary_stats(
                    &mut self.clocks_mhz[clock],
                    activity.current[clock].map(f64::from),
                );
            }
        }

        if self.trace.len() == MAX_TRACE_POINTS {
            self.trace = std::mem::take(&mut self.trace).into_iter().step_by(2).collect();
            self.trace_interval_seconds = seconds / self.trace.len() as f64;
        }
        if self
            .trace
            .last()
            .is_none_or(|last| seconds - last.elapsed_seconds >= self.trace_interval_seconds)
        {
            let elapsed_seconds = (seconds * 1e3).round() / 1e3;
            self.trace.push(TracePoint {
                elapsed_seconds,
                sm_mhz: activity.current.sm,
                utilization: activity.utilization,
                power_watts,
            });
        }
    }

    /// A clock is stable if it stayed within one step of its pin or, if unpinned, of its highest
    /// sample.
    pub(crate) fn get_stability(&self) -> StabilityResult {
        let has_deviated = |clock: SettingKind| {
            let Some(SummaryStats { min, max, .. }) = self.clocks_mhz[clock] else { return false };
            let expected_mhz = self.pinned_values[clock].map_or(max, f64::from);
            (expected_mhz - min).abs().max((expected_mhz - max).abs())
                > self.get_clock_step_mhz(expected_mhz)
        };
        let is_evaluated =
            |clock: &SettingKind| *clock == SettingKind::Sm || self.pinned_values[*clock].is_some();
        let has_unpinned_slowdown = self.has_slowdown && self.pinned_values.sm.is_none();
        if self.failed_sample_count > 0
            || self.has_power_limit_changed
            || has_unpinned_slowdown
            || SettingKind::CLOCKS.into_iter().filter(is_evaluated).any(has_deviated)
        {
            StabilityResult::DidNotHold
        } else if self.clocks_mhz.sm.is_none() {
            StabilityResult::NeverWorked
        } else {
            StabilityResult::Held
        }
    }

    /// Returns the SM clock step, or 1% of `mhz` if the GPU lists no supported clocks.
    fn get_clock_step_mhz(&self, mhz: f64) -> f64 {
        if self.limits.get_sm_step_mhz() > 0 {
            self.limits.get_sm_step_mhz().into()
        } else {
            mhz / 100.0
        }
    }

    /// If the SM clock dropped by more than one step, returns the highest supported clock that does
    /// not exceed its minimum.
    fn suggest_sm_clock_mhz(&self) -> Option<u32> {
        let SummaryStats { min, max, .. } = self.clocks_mhz.sm?;
        let expected_mhz = self.pinned_values.sm.map_or(max, f64::from);
        let steps =
            self.limits.supported_clocks.iter().flat_map(|(_, clocks)| clocks.iter().copied());
        (expected_mhz - min > self.get_clock_step_mhz(expected_mhz))
            .then(|| steps.filter(|step| f64::from(*step) <= min).max().unwrap_or(min as u32))
    }

    pub(crate) fn to_json(&self, gpu: &GpuIdentity) -> serde_json::Value {
        serde_json::json!({
            "index": gpu.index,
            "uuid": gpu.uuid,
            "name": gpu.name,
            "driver_version": gpu.driver_version,
            "verdict": self.get_stability(),
            "set": {
                "sm_mhz": self.pinned_values.sm,
                "memory_mhz": self.pinned_values.memory,
                "power_limit_watts": self.pinned_values.power_limit.map(|limit| SettingKind::PowerLimit.to_base_units(limit)),
            },
            "sm_mhz": self.clocks_mhz.sm,
            "memory_mhz": self.clocks_mhz.memory,
            "suggested_sm_mhz": self.suggest_sm_clock_mhz(),
            "energy_joules": self.energy_joules,
            "power_watts": self.power_watts,
            "temperature_celsius": self.temperature_celsius,
            "throttled_seconds": self.throttled_seconds,
            "failed_samples": self.failed_sample_count,
            "trace": self.trace,
        })
    }
}

impl fmt::Display for GpuRunStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.get_stability() {
            StabilityResult::Held => "the clocks held",
            StabilityResult::NeverWorked => {
                "no sample showed a load, so clock stability is unknown"
            }
            StabilityResult::DidNotHold => "the clocks did not hold",
        })?;
        for clock in [SettingKind::Sm, SettingKind::Memory] {
            let Some(SummaryStats { min, mean, max, .. }) = self.clocks_mhz[clock] else {
                continue;
            };
            match self.pinned_values[clock] {
                Some(pinned) => write!(f, "; {clock} pinned at {pinned} MHz")?,
                None if clock == SettingKind::Sm => write!(f, "; sm in MHz")?,
                None => continue,
            }
            write!(f, ": min {min}, mean {mean:.0}, max {max}")?;
        }
        if let Some(limit) = self.pinned_values.power_limit {
            let suffix = if self.has_power_limit_changed { ", which was changed" } else { "" };
            write!(
                f,
                "; power limited to {}{suffix}",
                SettingKind::PowerLimit.format_value(limit)
            )?;
        }
        for (reason, seconds) in self.throttled_seconds.iter().flatten() {
            write!(f, "; throttled by {reason} for {seconds:.1} s")?;
        }
        match &self.throttled_seconds {
            _ if self.failed_sample_count > 0 => {
                write!(f, "; {} samples failed", self.failed_sample_count)?
            }
            None => write!(f, "; the driver does not report throttling")?,
            Some(reasons) if reasons.is_empty() => write!(f, "; never throttled")?,
            Some(_) => {}
        }
        if let Some(joules) = self.energy_joules {
            write!(f, "; {joules:.0} J")?;
        }
        self.suggest_sm_clock_mhz().map_or(Ok(()), |mhz| write!(f, "; try --sm {mhz}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stability_requires_continuous_valid_samples() {
        let pinned = SettingValues { power_limit: Some(300_000), ..SettingValues::default() };
        let busy_sample = ActivitySample {
            current: SettingValues { sm: Some(1410), ..pinned },
            utilization: Some(0.9),
            ..ActivitySample::default()
        };
        for (activity, milliseconds, expected) in [
            (busy_sample, 100, StabilityResult::Held),
            (busy_sample, 4000, StabilityResult::DidNotHold),
            (
                ActivitySample {
                    current: SettingValues { power_limit: None, ..busy_sample.current },
                    ..busy_sample
                },
                100,
                StabilityResult::DidNotHold,
            ),
            (
                ActivitySample { utilization: None, ..busy_sample },
                100,
                StabilityResult::NeverWorked,
            ),
            (
                ActivitySample {
                    reasons: Some(gpuwarden_device::ClockEventReasons::SW_THERMAL),
                    ..busy_sample
                },
                100,
                StabilityResult::DidNotHold,
            ),
            (
                ActivitySample {
                    current: SettingValues { power_limit: Some(700_000), ..busy_sample.current },
                    ..busy_sample
                },
                100,
                StabilityResult::DidNotHold,
            ),
        ] {
            let mut stats = GpuRunStats::new(pinned, Arc::default());
            stats.add_sample(
                Some(GpuSample { activity, temperature_celsius: None }),
                Duration::from_millis(milliseconds),
            );
            assert_eq!(stats.get_stability(), expected, "{activity:?} after {milliseconds} ms");
        }
    }

    #[test]
    fn reading_lost_during_run_is_unstable() {
        let current = SettingValues { sm: Some(1410), ..SettingValues::default() };
        let busy_sample =
            ActivitySample { current, utilization: Some(0.9), ..ActivitySample::default() };
        for incomplete_sample in [
            ActivitySample { utilization: None, ..busy_sample },
            ActivitySample { current: SettingValues::default(), ..busy_sample },
        ] {
            let mut stats = GpuRunStats::new(current, Arc::default());
            stats.add_sample(
                Some(GpuSample { activity: busy_sample, temperature_celsius: None }),
                Duration::from_millis(100),
            );
            stats.add_sample(
                Some(GpuSample { activity: incomplete_sample, temperature_celsius: None }),
                Duration::from_millis(200),
            );
            assert_eq!(stats.get_stability(), StabilityResult::DidNotHold, "{incomplete_sample:?}");
        }
    }

    #[test]
    fn unreported_throttling_differs_from_none() {
        for (reasons, expected_text) in [
            (None, "does not report"),
            (Some(gpuwarden_device::ClockEventReasons::NONE), "never throttled"),
        ] {
            let mut stats = GpuRunStats::new(SettingValues::default(), Arc::default());
            stats.add_sample(
                Some(GpuSample {
                    activity: ActivitySample { reasons, ..ActivitySample::default() },
                    temperature_celsius: None,
                }),
                Duration::ZERO,
            );
            assert!(stats.to_string().contains(expected_text), "{stats}");
            assert_eq!(
                stats.to_json(&GpuIdentity::default())["throttled_seconds"].is_null(),
                reasons.is_none()
            );
        }
    }

    #[test]
    fn long_trace_is_downsampled_evenly() {
        let mut stats = GpuRunStats::new(SettingValues::default(), Arc::default());
        for tick in 0..300_000 {
            stats.add_sample(
                Some(GpuSample { activity: ActivitySample::default(), temperature_celsius: None }),
                Duration::from_millis(tick * 100),
            );
        }
        let gaps: Vec<_> = stats
            .trace
            .windows(2)
            .map(|pair| pair[1].elapsed_seconds - pair[0].elapsed_seconds)
            .collect();
        assert!((MAX_TRACE_POINTS / 2..MAX_TRACE_POINTS).contains(&gaps.len()));
        assert!(gaps.iter().all(|gap| (1.0..4.0).contains(gap)));
    }
}
