//! Computes a GPU's expected clock under load, to distinguish a lock from its maximum sustained
//! clock.

use gpuwarden_device::{ActivitySample, BoostMode, ControlKind, DeviceLimits, SettingKind};

use super::sample_history::SampleHistory;
use crate::{journal::data::SustainedClocks, observe::state::SettingView};

/// The percentage of its peak that a variable boost clock sustains. It drops by several steps as
/// the temperature rises.
const WARM_CLOCK_PERCENT: u32 = 92;

/// The expected behaviour of one clock without external changes.
pub(crate) struct ExpectedClock<'a> {
    pub(crate) kind: SettingKind,
    pub(crate) limits: &'a DeviceLimits,
    pub(crate) owned_lock_mhz: Option<u32>,
    pub(crate) application_clock_mhz: Option<u32>,
    sustained_clocks: SustainedClocks,
    sample_history: SampleHistory,
    can_clear_any_lock: bool,
    /// Whether the owned lock is only a ceiling.
    is_ceiling: bool,
}

impl<'a> ExpectedClock<'a> {
    /// Returns `None` if `setting` has no `WriteOnlyLock` control, because no inference is then
    /// needed.
    pub(crate) fn from_setting(setting: SettingView, limits: &'a DeviceLimits) -> Option<Self> {
        limits.has_control(setting.kind, ControlKind::WriteOnlyLock).then(|| Self {
            kind: setting.kind,
            limits,
            owned_lock_mhz: setting.find_entry(ControlKind::WriteOnlyLock).map(|entry| entry.value),
            application_clock_mhz: setting.observed.settings.direct_values[setting.kind],
            sustained_clocks: setting.journal_data.sustained_clocks,
            sample_history: setting.observed.sample_history,
            is_ceiling: setting
                .find_entry(ControlKind::WriteOnlyLock)
                .is_some_and(|entry| entry.min_value.is_some()),
            can_clear_any_lock: setting.observed.can_clear_any_lock,
        })
    }

    /// Whether the load is sufficient to raise the clock, and no idle or throttle reason is active.
    pub(crate) fn is_busy_and_unthrottled(&self, activity: &ActivitySample) -> bool {
        let has_load = match self.limits.boost {
            BoostMode::Always => activity.utilization > Some(0.0),
            BoostMode::UnderLoad | BoostMode::Variable => activity.is_busy(),
        };
        has_load && !activity.is_idle() && activity.is_throttled() == Some(false)
    }

    /// Whether `clock_mhz`, sampled on a busy and unthrottled GPU, is below the expected clock.
    pub(crate) fn is_clock_limited(&self, clock_mhz: u32, activity: &ActivitySample) -> bool {
        // A clock that could be the maximum sustained clock needs other evidence of a lock: an
        // earlier higher sample, or an unlock that tests it. The board limit counters are not
        // documented to stop under a lock, so they explain only such a clock.
        let is_testable = self.can_clear_any_lock
            || self.owned_lock_mhz.is_some()
            || self.sample_history.is_lock_new(clock_mhz, self.limits);
        if (activity.is_at_board_limit || !is_testable)
            && self.can_be_max_sustained_clock(clock_mhz)
        {
            return false;
        }
        let expected_mhz = [self.get_explicit_clock_mhz(), self.get_expected_clock_mhz()]
            .into_iter()
            .flatten()
            .min();
        expected_mhz.is_some_and(|expected_mhz| self.limits.is_below(clock_mhz, expected_mhz))
    }

    /// Whether `clock_mhz`, sampled on a busy GPU, is above a non-default application clock, which
    /// only a lock overrides unless the GPU is known to boost above it.
    pub(crate) fn is_above_application_clock(&self, clock_mhz: u32) -> bool {
        self.owned_lock_mhz.is_none()
            && !self.sample_history.boosts_above_application_clock
            && self.get_explicit_clock_mhz().is_some_and(|mhz| self.limits.is_above(clock_mhz, mhz))
    }

    /// Whether the idle GPU runs below the owned SM lock, which is not known to be normal for it.
    pub(crate) fn is_idle_below_lock(&self, activity: &ActivitySample) -> bool {
        let clocks = activity.current.sm.zip(self.owned_lock_mhz);
        self.kind == SettingKind::Sm
            && !self.is_ceiling
            && !self.sample_history.idles_below_lock
            && activity.is_idle()
            && activity.is_throttled() != Some(true)
            && clocks.is_some_and(|(clock_mhz, lock_mhz)| self.limits.is_below(clock_mhz, lock_mhz))
    }

    pub(crate) fn can_be_max_sustained_clock(&self, clock_mhz: u32) -> bool {
        let lower_bound_mhz = self
            .estimate_sustained_clock_lower_bound()
            .max(self.sustained_clocks.highest_observed_mhz.map(derate_for_temperature));
        lower_bound_mhz
            .is_some_and(|lower_bound_mhz| !self.limits.is_below(clock_mhz, lower_bound_mhz))
    }

    /// Updates `sustained_clocks` with `clock_mhz`, sampled while the GPU was busy, unthrottled and
    /// not limited.
    pub(crate) fn record_sustained_clock(
        &self,
        clock_mhz: u32,
        sustained_clocks: &mut SustainedClocks,
    ) {
        if self.get_explicit_clock_mhz().is_none() && Some(clock_mhz) <= self.limits.max.sm {
            sustained_clocks.highest_observed_mhz =
                sustained_clocks.highest_observed_mhz.max(Some(clock_mhz));
        }
        sustained_clocks
            .max_sustained_clock_mhz
            .take_if(|max_mhz| self.limits.is_above(clock_mhz, *max_mhz));
    }

    /// Returns the owned lock, or else a non-default application clock. The default is excluded
    /// because the GPU boosts above it.
    fn get_explicit_clock_mhz(&self) -> Option<u32> {
        let application_mhz =
            self.application_clock_mhz.filter(|mhz| Some(*mhz) != self.limits.default.sm);
        self.owned_lock_mhz.or(application_mhz)
    }

    fn get_expected_clock_mhz(&self) -> Option<u32> {
        if let Some(max_mhz) = self.sustained_clocks.max_sustained_clock_mhz {
            return Some(derate_for_temperature(max_mhz));
        }
        let (boost_mode_mhz, observed_mhz) = match self.limits.boost {
            BoostMode::Always | BoostMode::UnderLoad => {
                (self.limits.max.sm, self.sustained_clocks.highest_observed_mhz)
            }
            BoostMode::Variable => (
                self.estimate_sustained_clock_lower_bound(),
                self.sustained_clocks.highest_observed_mhz.map(derate_for_temperature),
            ),
        };
        // Boosting above the default application clock can be turned off.
        match (self.get_explicit_clock_mhz(), self.application_clock_mhz) {
            (None, Some(default)) => boost_mode_mhz.min(Some(default)).max(observed_mhz),
            _ => boost_mode_mhz.max(observed_mhz),
        }
    }

    fn estimate_sustained_clock_lower_bound(&self) -> Option<u32> {
        let percent = self.limits.boost.get_min_sustained_percent();
        self.limits.max.sm.map(|max| max * percent / 100)
    }
}

fn derate_for_temperature(max_mhz: u32) -> u32 {
    max_mhz * WARM_CLOCK_PERCENT / 100
}
