//! The capabilities of a GPU model. `tests/data/profiles` defines one `CardProfile` per model.

use gpuwarden_device::{BoostMode, SettingValues};
use serde::{Deserialize, Serialize};

/// SM clocks, in MHz.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockTable {
    #[serde(rename = "min")]
    pub(crate) min_mhz: u32,
    /// The highest supported SM clock.
    #[serde(rename = "max")]
    pub max_mhz: u32,
    #[serde(rename = "step")]
    pub(crate) step_mhz: f64,
    #[serde(rename = "idle")]
    pub(crate) idle_mhz: u32,
    /// The clock under load when no clock event reason is active.
    #[serde(rename = "top")]
    pub max_sustained_mhz: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PowerLimits {
    #[serde(rename = "min")]
    pub(crate) min_watts: u32,
    #[serde(rename = "max")]
    pub(crate) max_watts: u32,
    #[serde(rename = "default")]
    pub(crate) default_watts: u32,
}

/// The clocks, power limits and lock support of one GPU model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardProfile {
    /// The supported SM clocks, or `None` if the model reports none.
    #[serde(rename = "sm")]
    pub sm_clock_table: Option<ClockTable>,
    /// The supported memory clocks in MHz, in descending order.
    pub(crate) memory_clocks: Vec<u32>,
    /// The default application clocks.
    #[serde(rename = "application_sm")]
    pub(crate) application_sm_mhz: Option<u32>,
    #[serde(rename = "application_memory")]
    pub(crate) application_memory_mhz: Option<u32>,
    /// Whether the model supports locking the SM clock.
    #[serde(rename = "locks_sm")]
    pub can_lock_sm: bool,
    #[serde(rename = "locks_memory")]
    pub(crate) can_lock_memory: bool,
    #[serde(rename = "power")]
    pub(crate) power_limits: Option<PowerLimits>,
    pub(crate) boost: BoostMode,
}

impl CardProfile {
    /// Measured on an H100, except for lock support, which could not be tested.
    pub(crate) fn new_h100() -> Self {
        Self {
            sm_clock_table: Some(ClockTable {
                min_mhz: 345,
                max_mhz: 1980,
                step_mhz: 15.0,
                idle_mhz: 345,
                max_sustained_mhz: 1980,
            }),
            memory_clocks: vec![2619, 1593],
            application_sm_mhz: Some(1980),
            application_memory_mhz: Some(2619),
            can_lock_sm: true,
            can_lock_memory: true,
            power_limits: Some(PowerLimits { min_watts: 200, max_watts: 700, default_watts: 700 }),
            boost: BoostMode::Always,
        }
    }

    /// Returns the default application clocks in MHz and power limit in milliwatts.
    pub fn get_default_settings(&self) -> SettingValues {
        SettingValues {
            sm: self.application_sm_mhz,
            memory: self.application_memory_mhz,
            power_limit: self.power_limits.map(|limits| limits.default_watts * 1000),
        }
    }

    /// Returns the maximum clocks in MHz and power limit in milliwatts.
    pub fn get_max_settings(&self) -> SettingValues {
        SettingValues {
            sm: self.sm_clock_table.map(|table| table.max_mhz),
            memory: self.memory_clocks.first().copied(),
            power_limit: self.power_limits.map(|limits| limits.max_watts * 1000),
        }
    }

    /// Lists the supported SM clocks in MHz, in descending order.
    pub(crate) fn list_sm_clocks(&self) -> Vec<u32> {
        let Some(ClockTable { min_mhz, max_mhz, step_mhz, .. }) = self.sm_clock_table else {
            return Vec::new();
        };
        let step_count = (f64::from(max_mhz - min_mhz) / step_mhz).round() as u32;
        (0..=step_count).rev().map(|index| min_mhz + (f64::from(index) * step_mhz) as u32).collect()
    }
}
