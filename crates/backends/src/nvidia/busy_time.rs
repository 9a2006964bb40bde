//! Computes `gpu_busy_seconds_total` from the driver's ring buffer of utilization samples. It is
//! the source on GPUs without GPM, and replaces GPM's value where that is biased.

use std::time::{Duration, Instant, SystemTime};

use gpuwarden_device::readings::{BusyTime, FastReadings, Reading, ThrottleCounter};
use nvml_wrapper::{enum_wrappers::device::Sampling, enums::device::SampleValue};

use super::calls::NvmlCaller;

/// Outside this range of busy ratios, GPM's bias is negligible.
const BIASED_RATIOS: std::ops::Range<f64> = 0.05..0.95;
/// How long the ring buffer remains the source after a biased window. Its samples lag GPM's by up
/// to 0.2 s, so switching for each short window would accumulate error.
const RING_HOLD_TIME: Duration = Duration::from_secs(10);
/// A window shorter than this may contain no ring buffer sample.
const MAX_SAMPLE_GAP_SECONDS: f64 = 0.5;

/// Selects GPM or the ring buffer as the source of busy time for one GPU.
#[derive(Default)]
pub(crate) struct BusyTimeSource {
    /// The timestamp of the newest counted sample, in microseconds since the Unix epoch.
    last_timestamp: Option<u64>,
    last_biased_window: Option<Instant>,
    /// Whether the clock has been throttled since the last window.
    was_throttled: bool,
    power_capped_seconds: Reading,
}

impl BusyTimeSource {
    /// Call with each read of the fast group, or of a part of it.
    pub(crate) fn record_throttling(&mut self, fast_readings: &FastReadings) {
        self.was_throttled |= fast_readings.active_reasons.get_throttle_reasons().0 != 0;
        // The counter detects throttling that occurred between samples.
        if let Some(seconds) = fast_readings.throttled_seconds[ThrottleCounter::SwPowerCap] {
            self.was_throttled |= self.power_capped_seconds.is_some_and(|last| seconds > last);
            self.power_capped_seconds = Some(seconds);
        }
    }

    /// Returns the busy time since the previous call, limited to the interval in the ring buffer.
    pub(crate) fn drain_ring(&mut self, caller: &mut NvmlCaller) -> Option<BusyTime> {
        let last_timestamp = self.last_timestamp;
        let samples = caller
            .query_value(|gpu| gpu.as_device().samples(Sampling::GpuUtilization, last_timestamp))?;
        let mut samples: Vec<_> = samples
            .into_iter()
            .filter_map(|sample| match sample.value {
                SampleValue::U32(percent @ ..=100) if Some(sample.timestamp) > last_timestamp => {
                    Some((sample.timestamp, f64::from(percent) / 100.0))
                }
                _ => None,
            })
            .collect();
        samples.sort_by_key(|(timestamp, _)| *timestamp);
        let oldest_timestamp = samples.first()?.0;
        let newest_timestamp = samples.last()?.0;
        let sample_count = samples.len() as f64;
        self.last_timestamp = Some(newest_timestamp);
        // The first call only initializes `last_timestamp`.
        let elapsed_seconds = (newest_timestamp - last_timestamp?) as f64 / 1e6;
        let period_seconds = if sample_count > 1.0 {
            (newest_timestamp - oldest_timestamp) as f64 / 1e6 / (sample_count - 1.0)
        } else {
            elapsed_seconds
        };
        let covered_seconds = elapsed_seconds.min(period_seconds * sample_count);
        let mean_ratio = samples.iter().map(|(_, ratio)| ratio).sum::<f64>() / sample_count;
        Some(BusyTime { covered_seconds, busy_seconds: covered_seconds * mean_ratio })
    }

    /// Returns the busy time of a GPM `window` that has just closed, or `None` if it will be
    /// included in the next one.
    ///
    /// GPM counts cycles and not time, so it reads low if the clock is throttled during bursts and
    /// high between them. The ring buffer is then used instead, at a cost of 1.6 ms.
    pub(crate) fn correct_window(
        &mut self,
        window: BusyTime,
        caller: &mut NvmlCaller,
    ) -> Option<BusyTime> {
        let ratio = window.busy_seconds / window.covered_seconds;
        if std::mem::take(&mut self.was_throttled) && BIASED_RATIOS.contains(&ratio) {
            self.last_biased_window = Some(Instant::now());
        }
        if self.last_biased_window.is_none_or(|time| time.elapsed() > RING_HOLD_TIME) {
            self.last_timestamp = None;
            return Some(window);
        }
        self.last_timestamp.get_or_insert_with(|| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            now.saturating_sub(Duration::from_secs_f64(window.covered_seconds)).as_micros() as u64
        });
        match self.drain_ring(caller) {
            Some(ring_time) => Some(combine_sources(window, ring_time)),
            None if window.covered_seconds < MAX_SAMPLE_GAP_SECONDS => None,
            None => {
                self.last_timestamp = None;
                Some(window)
            }
        }
    }
}

/// `ring_time` covers the end of `window`. A long uncovered start uses the window's mean ratio.
fn combine_sources(window: BusyTime, ring_time: BusyTime) -> BusyTime {
    let uncovered_seconds = window.covered_seconds - ring_time.covered_seconds;
    // The collector's samples fill a short gap better, since the load may be in phase with it.
    if uncovered_seconds < (window.covered_seconds / 5.0).max(MAX_SAMPLE_GAP_SECONDS) {
        return ring_time;
    }
    let ratio = window.busy_seconds / window.covered_seconds;
    let busy_seconds =
        (ring_time.busy_seconds + ratio * uncovered_seconds).min(window.covered_seconds);
    BusyTime { busy_seconds, ..window }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_time(covered_seconds: f64, busy_seconds: f64) -> BusyTime {
        BusyTime { covered_seconds, busy_seconds }
    }

    #[test]
    fn ring_buffer_replaces_nearly_covered_window() {
        for (window, ring_time) in [((15.0, 9.0), (14.0, 9.8)), ((0.3, 0.1), (0.2, 0.2))] {
            let ring_time = build_time(ring_time.0, ring_time.1);
            assert_eq!(combine_sources(build_time(window.0, window.1), ring_time), ring_time);
        }
    }

    #[test]
    fn long_gap_uses_window_mean() {
        let combined = combine_sources(build_time(60.0, 30.0), build_time(20.0, 14.0));
        assert_eq!(combined, build_time(60.0, 34.0));
    }
}
