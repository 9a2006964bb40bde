//! The rules for thermal and power slowdowns.

use gpuwarden_device::{ClockEventReasons, readings::*};

use super::{GRACE_INTERVALS, PollObservation, RateCounter};
use crate::health::{Fault, FaultState};

/// A longer slowdown is a fault, regardless of the interval between reads of its counter.
const MAX_IGNORED_SLOWDOWN_SECONDS: f64 = 0.75;
/// A slowdown is ignored if it lasts at most the read interval divided by this value.
const IGNORED_SLOWDOWN_DIVISOR: f64 = 20.0;
/// The enforced power limit counts as lowered below this fraction of the configured limit.
const MIN_ENFORCED_POWER_RATIO: f64 = 0.95;

impl FaultState {
    /// Detects thermal and power slowdowns. Throttling at the power cap is not a fault.
    /// `SW_THERMAL` is ignored while idle, since some GPUs then report it without any slowdown.
    pub(super) fn check_slowdown(&mut self, observation: &PollObservation) {
        let activity = observation.activity;
        let now = observation.now;
        let readings = observation.readings;
        // A laptop's firmware regulates by temperature, and shifts power between the CPU and the GPU.
        let is_laptop = ["Laptop", "Max-Q"].iter().any(|word| observation.gpu.name.contains(word));
        self.check_thermal_margin(observation);
        for (reason, counter, fault) in [
            (ClockEventReasons::HW_THERMAL, ThrottleCounter::HwThermal, Fault::ThermalSlowdown),
            (ClockEventReasons::SW_THERMAL, ThrottleCounter::SwThermal, Fault::ThermalSlowdown),
            (ClockEventReasons::HW_POWER_BRAKE, ThrottleCounter::HwPowerBrake, Fault::PowerBrake),
        ] {
            let delta = self.counter_tracker.compute_delta(
                RateCounter::Throttled(counter),
                readings.get_throttled_seconds(counter),
                now,
            );
            let was_active = delta.is_some_and(|delta| {
                delta.increase
                    > (delta.elapsed_seconds / IGNORED_SLOWDOWN_DIVISOR)
                        .min(MAX_IGNORED_SLOWDOWN_SECONDS)
            });
            let is_active = activity.reasons.is_some_and(|reasons| reasons.contains(reason));
            if (is_active || was_active)
                && ((activity.has_load() && !is_laptop) || reason != ClockEventReasons::SW_THERMAL)
            {
                self.set_fault(fault, reason.get_first_name(), now);
            }
        }
        let configured_watts =
            activity.current.power_limit.map(|milliwatts| f64::from(milliwatts) / 1e3);
        if let Some((enforced_watts, configured_watts)) =
            readings.fast.enforced_limit_watts.zip(configured_watts)
        {
            let is_lowered =
                !is_laptop && enforced_watts < configured_watts * MIN_ENFORCED_POWER_RATIO;
            let detail = if is_lowered {
                format!("{enforced_watts} W, not {configured_watts} W")
            } else {
                String::new()
            };
            self.update_fault(Fault::PowerLimitLowered, Some(is_lowered), &detail, now);
        }
    }

    /// Compares the margin with the card's own threshold for a hardware slowdown.
    fn check_thermal_margin(&mut self, observation: &PollObservation) {
        let ThermalMargin { celsius: Some(margin), slowdown_celsius } =
            observation.readings.thermal_margin
        else {
            return;
        };
        let is_exceeded = slowdown_celsius.is_some_and(|threshold| margin < threshold);
        let has_lasted =
            self.track_state("thermal_margin", is_exceeded, observation) >= GRACE_INTERVALS;
        let detail = format!("margin {margin} °C");
        self.update_fault(Fault::ThermalLimitExceeded, Some(has_lasted), &detail, observation.now);
    }
}
