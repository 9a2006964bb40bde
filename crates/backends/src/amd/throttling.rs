//! Converts the firmware's throttle residency counters, in ticks, to `gpu_clock_event_active` and
//! `gpu_clock_event_seconds_total`. Performs no I/O.

use std::time::Instant;

use gpuwarden_device::{
    ClockEventReasons,
    readings::{FastReadings, ThrottleCounter},
};

use super::gpu_metrics::{GpuMetrics, MetricsField, THROTTLE_REASONS};

/// In the order of `THROTTLE_REASONS`.
const TICK_FIELDS: [MetricsField; 3] =
    [MetricsField::PowerTicks, MetricsField::ThermalTicks, MetricsField::ProchotTicks];
const THROTTLE_COUNTERS: [ThrottleCounter; 3] =
    [ThrottleCounter::SwPowerCap, ThrottleCounter::SwThermal, ThrottleCounter::HwThermal];
/// A tick is about 1 ms, so a delta above this rate indicates a counter reset.
const MAX_TICKS_PER_SECOND: f64 = 100_000.0;

struct TickCounts {
    timestamp: Instant,
    /// The total tick count. `None` on an APU, for which throttled seconds cannot be computed.
    total_ticks: Option<u32>,
    throttled_ticks: [Vec<Option<u32>>; 3],
}

#[derive(Default)]
pub(crate) struct ThrottleTracker {
    last_counts: Option<TickCounts>,
    /// Per reason: whether it was active in the last interval, and its cumulative seconds.
    active_flags: [Option<bool>; 3],
    throttled_seconds: [Option<f64>; 3],
}

impl ThrottleTracker {
    /// Returns the reasons that were active since the previous `table`, or `None` until two tables
    /// have been read.
    pub(crate) fn update_counters(
        &mut self,
        table: &GpuMetrics,
        now: Instant,
        out: &mut FastReadings,
    ) -> Option<ClockEventReasons> {
        let total_ticks =
            table.get_value(MetricsField::Ticks).map(|total_ticks| total_ticks as u32);
        // One driver version has been observed to report the total tick count as a residency
        // counter.
        let filter_valid_count = |count: Option<u64>| {
            count.map(|count| count as u32).filter(|count| Some(*count) != total_ticks)
        };
        let throttled_ticks =
            TICK_FIELDS.map(|field| table.iter_values(field).map(filter_valid_count).collect());
        let counts = TickCounts { timestamp: now, total_ticks, throttled_ticks };
        // The driver returns a cached table if the interval between reads is too short.
        let is_duplicate = self
            .last_counts
            .as_ref()
            .is_some_and(|last| total_ticks.is_some() && last.total_ticks == total_ticks);
        if !is_duplicate {
            if let Some(last) = self.last_counts.take() {
                self.add_interval(&last, &counts);
            }
            self.last_counts = Some(counts);
        }
        for (index, reason) in THROTTLE_REASONS.into_iter().enumerate() {
            out.throttled_seconds[THROTTLE_COUNTERS[index]] = self.throttled_seconds[index];
            if let Some(is_active) = self.active_flags[index] {
                out.known_reasons.0 |= reason.0;
                out.active_reasons.0 |= if is_active { reason.0 } else { 0 };
            }
        }
        (out.known_reasons != ClockEventReasons::NONE).then_some(out.active_reasons)
    }

    fn add_interval(&mut self, last: &TickCounts, counts: &TickCounts) {
        let elapsed_seconds = (counts.timestamp - last.timestamp).as_secs_f64();
        let compute_delta =
            |new: Option<u32>, old: Option<u32>| Some(f64::from(new?.wrapping_sub(old?)));
        let total_delta = compute_delta(counts.total_ticks, last.total_ticks);
        let was_reset = total_delta > Some(MAX_TICKS_PER_SECOND * elapsed_seconds.max(1.0));
        for index in 0..TICK_FIELDS.len() {
            let count_pairs =
                counts.throttled_ticks[index].iter().zip(&last.throttled_ticks[index]);
            let throttled_delta =
                count_pairs.filter_map(|(new, old)| compute_delta(*new, *old)).reduce(f64::max);
            let throttled_delta = throttled_delta.filter(|throttled_delta| {
                !was_reset && total_delta.is_none_or(|total| *throttled_delta <= total)
            });
            self.active_flags[index] = throttled_delta.map(|throttled_delta| throttled_delta > 0.0);
            if let Some((throttled_delta, total)) = throttled_delta.zip(total_delta) {
                *self.throttled_seconds[index].get_or_insert(0.0) +=
                    elapsed_seconds * throttled_delta / total;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn build_table(ticks: u32, power_ticks: u32, thermal_ticks: u32) -> GpuMetrics {
        let mut bytes = [&2208_u16.to_le_bytes()[..], &[1, 7]].concat();
        bytes.resize(2208, 0);
        bytes[40..56].copy_from_slice(
            &[ticks, 0, power_ticks, thermal_ticks].map(u32::to_le_bytes).concat(),
        );
        GpuMetrics::parse(bytes).unwrap()
    }

    #[test]
    fn tracker_distinguishes_wraparound_from_reset() {
        let mut tracker = ThrottleTracker::default();
        let start_time = Instant::now();
        let mut update_tracker = |second, ticks, power_ticks| {
            // The thermal counter is invalid, since it equals the total tick count.
            let timestamp = start_time + Duration::from_secs(second);
            let reasons = tracker.update_counters(
                &build_table(ticks, power_ticks, ticks),
                timestamp,
                &mut FastReadings::default(),
            );
            (reasons, tracker.throttled_seconds[0], tracker.throttled_seconds[1])
        };
        assert_eq!(update_tracker(0, u32::MAX - 999, u32::MAX - 99), (None, None, None));
        assert_eq!(
            update_tracker(4, 3000, 2900),
            (Some(ClockEventReasons::SW_POWER_CAP), Some(3.0), Some(0.0))
        );
        assert_eq!(
            update_tracker(5, 4000, 2900),
            (Some(ClockEventReasons::NONE), Some(3.0), Some(0.0))
        );
        assert_eq!(update_tracker(9, 50, 7), (None, Some(3.0), Some(0.0)));
    }
}
