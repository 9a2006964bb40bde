//! Clock and power settings: their values, their limits and the write operations.

use std::{
    fmt,
    ops::{Index, IndexMut},
};

use serde::{Deserialize, Serialize};

use crate::ClockEventReasons;

const MIN_BUSY_UTILIZATION: f64 = 0.5;
/// The highest valid power reading, as a multiple of the maximum power limit.
const MAX_POWER_FACTOR: f64 = 2.0;
/// The highest valid clock reading, as a multiple of the maximum clock.
const MAX_CLOCK_FACTOR: f64 = 1.5;
/// The tolerance of a clock comparison, in SM clock steps.
const CLOCK_TOLERANCE_STEPS: u32 = 2;
/// The minimum tolerance is the setting divided by this value: 2%.
const CLOCK_TOLERANCE_DIVISOR: u32 = 50;

/// A setting that a rule can control. Clocks are in MHz, and the power limit is in milliwatts.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SettingKind {
    /// The streaming multiprocessor (shader) clock.
    Sm,
    /// The device memory clock.
    Memory,
    /// The board power limit.
    PowerLimit,
}

impl SettingKind {
    /// Every setting. `Memory` is first, since it determines which SM clocks are supported.
    pub const ALL: [Self; 3] = [Self::Memory, Self::Sm, Self::PowerLimit];
    /// The clock settings, in the order of `ALL`.
    pub const CLOCKS: [Self; 2] = [Self::Memory, Self::Sm];

    /// Converts `value` from MHz to hertz, or from milliwatts to watts.
    pub fn to_base_units(self, value: u32) -> f64 {
        match self {
            Self::PowerLimit => f64::from(value) / 1e3,
            _ => f64::from(value) * 1e6,
        }
    }

    /// Returns the name used in messages.
    pub fn get_display_name(self) -> &'static str {
        match self {
            Self::Sm => "SM clock",
            Self::Memory => "memory clock",
            Self::PowerLimit => "power limit",
        }
    }

    /// Formats `value` with its unit, such as `1410 MHz` or `300 W`.
    pub fn format_value(self, value: u32) -> String {
        match self {
            Self::PowerLimit => format!("{} W", self.to_base_units(value)),
            _ => format!("{value} MHz"),
        }
    }
}

/// One `T` for each setting, indexed by [`SettingKind`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerSetting<T> {
    /// The entry for the SM clock.
    pub sm: T,
    /// The entry for the memory clock.
    pub memory: T,
    /// The entry for the power limit.
    pub power_limit: T,
}

impl<T> PerSetting<T> {
    /// Builds each entry by calling `get_value` with its kind.
    pub fn from_fn(mut get_value: impl FnMut(SettingKind) -> T) -> Self {
        Self {
            sm: get_value(SettingKind::Sm),
            memory: get_value(SettingKind::Memory),
            power_limit: get_value(SettingKind::PowerLimit),
        }
    }
}

impl<T> Index<SettingKind> for PerSetting<T> {
    type Output = T;

    fn index(&self, kind: SettingKind) -> &T {
        match kind {
            SettingKind::Sm => &self.sm,
            SettingKind::Memory => &self.memory,
            SettingKind::PowerLimit => &self.power_limit,
        }
    }
}

impl<T> IndexMut<SettingKind> for PerSetting<T> {
    fn index_mut(&mut self, kind: SettingKind) -> &mut T {
        match kind {
            SettingKind::Sm => &mut self.sm,
            SettingKind::Memory => &mut self.memory,
            SettingKind::PowerLimit => &mut self.power_limit,
        }
    }
}

/// An optional value for each setting, in MHz or milliwatts.
pub type SettingValues = PerSetting<Option<u32>>;

/// One sample of the GPU's load. The enforcer and the mean clock computation use it on every poll.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ActivitySample {
    /// The running clocks, and the power limit setting.
    pub current: SettingValues,
    /// The fraction of the driver's last sample period in which a kernel ran.
    pub utilization: Option<f64>,
    /// The active clock event reasons, if the driver reports them.
    pub reasons: Option<ClockEventReasons>,
    /// The board power. Some GPUs average it over one second.
    pub power_watts: Option<f64>,
    /// The board power, not averaged.
    pub instant_power_watts: Option<f64>,
    /// True if the driver's time counter for a voltage or board limit has increased since the last
    /// poll.
    pub is_at_board_limit: bool,
    /// True if MIG mode is enabled on the GPU.
    pub is_mig_parent: bool,
}

impl ActivitySample {
    /// Discards the values that are invalid for a GPU with these `limits`.
    pub fn discard_out_of_range_values(&mut self, limits: &DeviceLimits) {
        for kind in SettingKind::ALL {
            self.current[kind].take_if(|value| {
                limits.get_max_valid_value(kind).is_some_and(|max| kind.to_base_units(*value) > max)
            });
        }
        let max_watts = limits.get_max_valid_value(SettingKind::PowerLimit).unwrap_or(f64::MAX);
        self.power_watts.take_if(|watts| *watts > max_watts);
        self.instant_power_watts.take_if(|watts| *watts > max_watts);
        self.utilization.take_if(|ratio| !(0.0..=1.0).contains(ratio));
    }

    /// Returns true if utilization is high enough that low load cannot explain a reduced clock.
    pub fn is_busy(&self) -> bool {
        self.utilization.is_some_and(|ratio| ratio >= MIN_BUSY_UTILIZATION)
    }

    /// Returns true unless the utilization or the clock event reasons show that no kernel runs.
    pub fn has_load(&self) -> bool {
        self.utilization.is_none_or(|utilization| utilization > 0.0) && !self.is_idle()
    }

    /// Returns true if the driver reports the `IDLE` clock event reason.
    pub fn is_idle(&self) -> bool {
        self.reasons.is_some_and(|reasons| reasons.contains(ClockEventReasons::IDLE))
    }

    /// Returns whether a throttle reason is active, or `None` if the driver reports no reasons.
    pub fn is_throttled(&self) -> Option<bool> {
        self.reasons.map(|reasons| reasons.get_throttle_reasons() != ClockEventReasons::NONE)
    }
}

/// The bounds within which the driver may scale a clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockRange {
    /// The lower bound, in MHz.
    pub min: u32,
    /// The upper bound, in MHz.
    pub max: u32,
    /// The performance level that was read with the bounds (AMD).
    pub level: Option<String>,
    /// True if `level` overrides the bounds.
    pub is_forced: bool,
    /// True if `level` pins the clock to `min`.
    #[serde(rename = "holds_min")]
    pub is_pinned_to_min: bool,
}

impl ClockRange {
    /// Returns true if the driver scales the clock automatically, as it does by default.
    pub fn is_automatic(&self) -> bool {
        self.level.as_deref() == Some("auto") && self.min < self.max
    }

    /// Returns the highest clock that the range and its level allow, in MHz.
    pub fn get_ceiling(&self) -> u32 {
        if self.is_pinned_to_min { self.min } else { self.max }
    }
}

/// The settings read back from the driver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceSettings {
    /// The application clocks and the power limit.
    #[serde(rename = "direct")]
    pub direct_values: SettingValues,
    /// The range of each clock, if it was read.
    pub range: PerSetting<Option<ClockRange>>,
    /// The value at which another setting pins a clock, regardless of that clock's own range.
    #[serde(skip)]
    pub pinned_values: SettingValues,
}

impl DeviceSettings {
    /// Returns the ceiling of the range for `kind`, if it has a range.
    pub fn get_ceiling(&self, kind: SettingKind) -> Option<u32> {
        self.range[kind].as_ref().map(ClockRange::get_ceiling)
    }

    /// Returns the direct value for `kind`, or else the ceiling of its range.
    pub fn get_value(&self, kind: SettingKind) -> Option<u32> {
        self.direct_values[kind].or(self.get_ceiling(kind))
    }

    /// Returns the value for `kind` in the form that `current` has: direct value or ceiling. A
    /// driver upgrade can remove application clocks, and a ceiling must not be compared with an
    /// application clock.
    pub fn get_comparable_value(&self, current: &Self, kind: SettingKind) -> Option<u32> {
        match (current.direct_values[kind], current.get_ceiling(kind)) {
            (Some(_), _) => self.direct_values[kind],
            (None, Some(_)) => self.get_ceiling(kind),
            (None, None) => self.get_value(kind),
        }
    }
}

/// The mechanism that controls a setting. The enforcer depends on this instead of on the vendor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlKind {
    /// A single value that can be read back. Both clocks' values are written together.
    Value,
    /// A lower and an upper bound that can be read back.
    Range,
    /// A lock with no getter. It overrides `Value`.
    WriteOnlyLock,
}

/// The SM clock that a healthy GPU reaches when it is not throttled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BoostMode {
    /// The maximum clock, under any load.
    Always,
    /// The maximum clock, under heavy load.
    UnderLoad,
    /// A clock below the maximum that depends on the chip and its temperature.
    #[default]
    Variable,
}

impl BoostMode {
    /// Returns the lowest clock that a healthy card sustains, as a percentage of the one that is
    /// set or reported. GeForce cards and the GB10, whose boost varies, sustain 80 to 96%.
    pub fn get_min_sustained_percent(self) -> u32 {
        if self == Self::Variable { 70 } else { 90 }
    }
}

/// The hardware limits and controls of each setting. Read once per attach.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceLimits {
    /// The lowest supported value of each setting.
    pub min: SettingValues,
    /// The highest supported value of each setting.
    pub max: SettingValues,
    /// The factory default of each setting.
    pub default: SettingValues,
    /// Each supported memory clock with its SM clocks. Empty if every value in range is accepted.
    pub supported_clocks: Vec<(u32, Vec<u32>)>,
    /// The controls of each setting, in order of preference.
    pub controls: PerSetting<&'static [ControlKind]>,
    /// The reason that a setting cannot be written, if it is known without attempting a write.
    pub unsupported_reasons: PerSetting<Option<&'static str>>,
    /// The reason that no setting of this GPU is written.
    pub read_only_reason: Option<&'static str>,
    /// The boost behavior of the SM clock.
    pub boost: BoostMode,
    /// True if the driver truncates a power limit to whole watts.
    pub has_integer_watts: bool,
    /// True if reading a limit or the GPU's name failed, in which case no rule can be resolved.
    pub is_partial: bool,
}

impl DeviceLimits {
    /// Returns true if the setting `kind` supports `control`.
    pub fn has_control(&self, kind: SettingKind, control: ControlKind) -> bool {
        self.controls[kind].contains(&control)
    }

    /// Returns the highest valid reading for `kind`, in hertz or watts. It exceeds `max` to allow
    /// for overclocking and power spikes.
    pub(crate) fn get_max_valid_value(&self, kind: SettingKind) -> Option<f64> {
        let factor =
            if kind == SettingKind::PowerLimit { MAX_POWER_FACTOR } else { MAX_CLOCK_FACTOR };
        self.max[kind].map(|max| kind.to_base_units(max) * factor)
    }

    /// Returns the SM clocks of the memory clock nearest to `memory_mhz`, or with `None` of the
    /// highest. Empty if they are not listed.
    pub fn list_sm_clocks(&self, memory_mhz: Option<u32>) -> &[u32] {
        let get_distance = |mhz: u32| mhz.abs_diff(memory_mhz.unwrap_or(u32::MAX));
        let nearest = self.supported_clocks.iter().min_by_key(|(mhz, _)| get_distance(*mhz));
        nearest.map_or_default(|(_, clocks)| clocks.as_slice())
    }

    /// Returns the mean interval between supported SM clocks, or 0 if they are not listed.
    pub fn get_sm_step_mhz(&self) -> u32 {
        let clock_table = self
            .supported_clocks
            .iter()
            .map(|(_, clocks)| clocks)
            .max_by_key(|clocks| clocks.len());
        match clock_table.map(Vec::as_slice) {
            Some(clocks @ [first, .., last]) => {
                first.abs_diff(*last).div_ceil(clocks.len() as u32 - 1)
            }
            _ => 0,
        }
    }

    /// Returns true if `clock` is within tolerance of `setting`. Clocks overshoot by up to two
    /// steps.
    pub fn is_near(&self, clock: u32, setting: u32) -> bool {
        clock.abs_diff(setting)
            <= (CLOCK_TOLERANCE_STEPS * self.get_sm_step_mhz())
                .max(setting / CLOCK_TOLERANCE_DIVISOR)
    }

    /// Returns true if `clock` exceeds `setting` by more than the tolerance of `is_near`.
    pub fn is_above(&self, clock: u32, setting: u32) -> bool {
        clock > setting && !self.is_near(clock, setting)
    }

    /// Returns true if `clock` is less than `setting` by more than the tolerance of `is_near`.
    pub fn is_below(&self, clock: u32, setting: u32) -> bool {
        clock < setting && !self.is_near(clock, setting)
    }
}

/// One call that changes a GPU.
#[derive(Clone, Debug, PartialEq)]
pub enum WriteOperation {
    /// Sets both application clocks.
    Application {
        /// The SM application clock, in MHz.
        sm: u32,
        /// The memory application clock, in MHz.
        memory: u32,
    },
    /// Resets both application clocks to their defaults.
    ResetApplication,
    /// Locks a clock at one frequency.
    Lock {
        /// The clock to lock.
        clock: SettingKind,
        /// The frequency to lock it at.
        mhz: u32,
    },
    /// Locks the SM clock to a range, within which the driver still scales it.
    SmCeiling {
        /// The lowest supported clock, in MHz.
        min_mhz: u32,
        /// The ceiling, in MHz.
        max_mhz: u32,
    },
    /// Removes a clock lock.
    Unlock {
        /// The clock to unlock.
        clock: SettingKind,
        /// The range to restore, if the range is itself a setting.
        restore_range: Option<ClockRange>,
    },
    /// Sets the power limit.
    PowerLimit {
        /// The new limit.
        milliwatts: u32,
    },
}

impl fmt::Display for WriteOperation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Application { sm, memory } => {
                write!(f, "set application clocks to sm {sm} MHz, memory {memory} MHz")
            }
            Self::ResetApplication => write!(f, "reset application clocks"),
            Self::Lock { clock, mhz } => write!(f, "lock {clock} clock at {mhz} MHz"),
            Self::SmCeiling { max_mhz, .. } => write!(f, "limit sm clock to {max_mhz} MHz"),
            Self::Unlock { clock, restore_range: None } => write!(f, "unlock {clock} clock"),
            Self::Unlock { clock, restore_range: Some(ClockRange { min, max, .. }) } => {
                write!(f, "return {clock} clock to {min}-{max} MHz")
            }
            Self::PowerLimit { milliwatts } => {
                write!(
                    f,
                    "set power limit to {}",
                    SettingKind::PowerLimit.format_value(*milliwatts)
                )
            }
        }
    }
}
