//! The reasons that the driver reports for a reduced clock.

use serde::{Deserialize, Serialize};

/// A set of clock event reasons, with NVML's bit values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockEventReasons(pub u64);

impl ClockEventReasons {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// The GPU has no work to run.
    pub const IDLE: Self = Self(0x1);
    /// The application clock setting limits the clock.
    pub(crate) const APPLICATION_CLOCKS: Self = Self(0x2);
    /// The driver reduces the clock to stay within the power limit.
    pub const SW_POWER_CAP: Self = Self(0x4);
    /// The hardware reduces the clock because of temperature, power draw or the power brake.
    pub const HW_SLOWDOWN: Self = Self(0x8);
    /// Another GPU in the same sync boost group limits the clock.
    pub const SYNC_BOOST: Self = Self(0x10);
    /// The driver reduces the clock to stay below the maximum operating temperature.
    pub const SW_THERMAL: Self = Self(0x20);
    /// The hardware reduces the clock because the temperature is too high.
    pub const HW_THERMAL: Self = Self(0x40);
    /// An external power brake signal, such as from the power supply, is asserted.
    pub const HW_POWER_BRAKE: Self = Self(0x80);
    /// The display clock setting limits the clock.
    pub const DISPLAY_CLOCK: Self = Self(0x100);
    /// The board's operating limit caps the clock.
    pub const BOARD_LIMIT: Self = Self(0x200);
    /// The reliability voltage limit caps the clock.
    pub const RELIABILITY: Self = Self(0x400);
    /// The union of `BOARD_LIMIT` and `RELIABILITY`.
    pub const CARD_LIMITS: Self = Self(Self::BOARD_LIMIT.0 | Self::RELIABILITY.0);
    /// The reasons that every NVIDIA driver supports.
    pub const COMMON: Self = Self(0x1ff);
    /// The number of reasons in `COMMON`, which are the lowest bits.
    pub const COMMON_COUNT: usize = Self::COMMON.0.count_ones() as usize;
    /// Every reason that has a name.
    pub const ALL: Self = Self(0x7ff);

    const NAMES: [(Self, &'static str); 11] = [
        (Self::IDLE, "idle"),
        (Self::APPLICATION_CLOCKS, "application_clocks"),
        (Self::SW_POWER_CAP, "sw_power_cap"),
        (Self::HW_SLOWDOWN, "hw_slowdown"),
        (Self::SYNC_BOOST, "sync_boost"),
        (Self::SW_THERMAL, "sw_thermal"),
        (Self::HW_THERMAL, "hw_thermal"),
        (Self::HW_POWER_BRAKE, "hw_power_brake"),
        (Self::DISPLAY_CLOCK, "display_clock"),
        (Self::BOARD_LIMIT, "board_limit"),
        (Self::RELIABILITY, "reliability"),
    ];

    /// Returns true if every reason in `other` is in this set.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Each reason in the set, with its name.
    pub fn iter_names(self) -> impl Iterator<Item = (Self, &'static str)> {
        Self::NAMES.into_iter().filter(move |(reason, _)| self.contains(*reason))
    }

    /// The name of the first reason in the set.
    pub fn get_first_name(self) -> &'static str {
        self.iter_names().next().map_or("", |(_, name)| name)
    }

    /// Returns true if the set has a thermal or hardware slowdown. A healthy GPU has neither.
    pub fn is_slowdown(self) -> bool {
        [Self::HW_SLOWDOWN, Self::SW_THERMAL, Self::HW_THERMAL, Self::HW_POWER_BRAKE]
            .into_iter()
            .any(|reason| self.contains(reason))
    }

    /// Returns the reasons that explain a busy GPU running below its setting, including unknown
    /// bits. `CARD_LIMITS` is excluded, since no source confirms that those bits are clear under a
    /// lock.
    pub fn get_throttle_reasons(self) -> Self {
        Self(self.0 & !(Self::IDLE.0 | Self::APPLICATION_CLOCKS.0 | Self::CARD_LIMITS.0))
    }
}
