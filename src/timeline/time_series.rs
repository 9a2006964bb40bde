//! The SM clock, utilization and power of one GPU over the last 15 minutes. Uses the regular polls,
//! and makes no driver calls.

use std::collections::VecDeque;

use gpuwarden_device::ActivitySample;
use serde::Serialize;

pub(crate) const STEP_SECONDS: f64 = 10.0;
const RETENTION_SECONDS: f64 = 900.0;

/// A Unix time, and the means over the preceding step: SM clock in hertz, utilization as a ratio,
/// and power in watts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct DataPoint(u64, Option<f32>, Option<f32>, Option<f32>);

#[derive(Default)]
pub(crate) struct TimeSeries {
    /// In chronological order.
    pub(crate) points: VecDeque<DataPoint>,
    /// The sum and sample count of each quantity since the last point.
    sums: [(f64, u32); 3],
}

impl TimeSeries {
    pub(crate) fn add_sample(&mut self, activity: &ActivitySample, watts: Option<f64>, now: f64) {
        let elapsed_seconds =
            self.points.back().map_or(f64::INFINITY, |last| (now - last.0 as f64).abs());
        // Discard samples from before an outage, so that they do not skew the next point.
        if elapsed_seconds > STEP_SECONDS * 2.0 {
            self.sums = Default::default();
        }
        let hertz = activity.current.sm.map(|mhz| f64::from(mhz) * 1e6);
        for ((sum, count), value) in self.sums.iter_mut().zip([hertz, activity.utilization, watts])
        {
            *sum += value.unwrap_or(0.0);
            *count += u32::from(value.is_some());
        }
        if elapsed_seconds >= STEP_SECONDS {
            let compute_mean =
                |(sum, count): (f64, u32)| (count > 0).then(|| (sum / f64::from(count)) as f32);
            let [hertz, utilization, watts] = std::mem::take(&mut self.sums).map(compute_mean);
            self.points.retain(|point| (0.0..RETENTION_SECONDS).contains(&(now - point.0 as f64)));
            self.points.push_back(DataPoint(now as u64, hertz, utilization, watts));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples once per second from 0 s to 3000 s, with an outage from 2505 s to 2800 s.
    fn build_series_with_outage() -> TimeSeries {
        let mut series = TimeSeries::default();
        for second in (0..=3000).filter(|second| !(2505..2800).contains(second)) {
            let watts = if second < 2800 { 100.0 } else { 500.0 };
            let activity = ActivitySample {
                utilization: Some(f64::from(second % 2)),
                ..ActivitySample::default()
            };
            series.add_sample(&activity, Some(watts), f64::from(second));
        }
        series
    }

    #[test]
    fn series_retains_last_15_minutes() {
        let series = build_series_with_outage();
        let times: Vec<_> = series.points.iter().map(|point| point.0).collect();
        assert_eq!(
            times,
            (2110..=2500).step_by(10).chain((2800..=3000).step_by(10)).collect::<Vec<_>>()
        );
    }

    #[test]
    fn mean_excludes_samples_before_outage() {
        let series = build_series_with_outage();
        assert_eq!(series.points[40].3, Some(500.0));
    }

    #[test]
    fn point_contains_mean_of_each_quantity() {
        let series = build_series_with_outage();
        assert_eq!(series.points.back(), Some(&DataPoint(3000, None, Some(0.5), Some(500.0))));
    }
}
