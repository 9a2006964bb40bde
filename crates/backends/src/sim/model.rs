//! The state and behaviour of a simulated GPU. `Quirks` selects among undocumented behaviours.

use gpuwarden_device::{
    ActivitySample, BoostMode, ClockEventReasons, ClockRange, DeviceLimits, DeviceSettings, Error,
    PciAddress, PerSetting, Result, SettingKind, SettingValues, WriteOperation,
};
use serde::{Deserialize, Serialize};

use super::CardProfile;

/// The power limit that is assumed for a `CardProfile` without `power_limits`.
const FALLBACK_POWER_LIMIT_MILLIWATTS: u32 = 100_000;

/// The simulated workload, which determines the clocks, utilization and power.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum SimLoad {
    /// No CUDA context.
    #[default]
    Idle,
    /// A CUDA context with no work.
    Context,
    /// Under load, without throttling.
    Busy,
    /// A kernel that polls and does no work, as in a hung collective.
    Stalled,
    /// Under full load, throttled by the power cap.
    PowerCapped,
    /// Under full load, thermally throttled.
    Hot,
    /// Busy, and limited to this SM clock in MHz by a fault that sets no clock event reason.
    Stuck(u32),
    /// One sample of a recorded trace.
    Replay {
        /// The recorded SM clock.
        #[serde(rename = "sm")]
        sm_mhz: u32,
        /// The recorded clock event reasons.
        reasons: ClockEventReasons,
        /// The recorded utilization, from 0 to 100.
        #[serde(rename = "percent")]
        utilization_percent: u32,
    },
}

/// The driver's level of support for application clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ApplicationClockSupport {
    /// The getters and setters are supported.
    #[default]
    Work,
    /// The setters return success but have no effect.
    Ignored,
    /// The getters are supported, and the setters are not.
    SetterGone,
    /// Neither the getters nor the setters are supported.
    Gone,
}

/// Behaviours that vary between drivers and GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quirks {
    /// Which application clock calls are supported.
    pub application_clocks: ApplicationClockSupport,
    /// Locking a clock returns success but has no effect.
    pub ignores_locks: bool,
    /// Locking or unlocking the memory clock fails with `Error::Unsupported`.
    #[serde(rename = "refuses_memory_lock")]
    pub rejects_memory_lock: bool,
    /// The reported clock range reflects an active lock.
    pub range_shows_lock: bool,
    /// Every write fails with `Error::PermissionDenied`.
    pub denies_writes: bool,
}

/// A simulated MIG device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimMigDevice {
    /// The GPU instance ID.
    pub id: u32,
    /// The UUID, with the prefix `MIG-`.
    pub uuid: String,
    /// The MIG profile name, such as `1g.10gb`.
    pub profile: String,
    /// The instance's total memory.
    pub memory_bytes: u64,
}

/// A simulated process on a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimProcess {
    /// The process ID that the driver reports.
    pub pid: u32,
    /// The GPU memory that the process has allocated.
    pub memory_bytes: u64,
    /// The SM utilization, from 0 to 100.
    #[serde(rename = "percent")]
    pub utilization_percent: u32,
    /// The GPU instance ID, or `None` outside MIG mode.
    #[serde(rename = "instance")]
    pub instance_id: Option<u32>,
}

/// The complete state of one simulated GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SimGpu {
    /// The capabilities of the GPU model.
    pub card: CardProfile,
    /// The UUID, with the prefix `GPU-`.
    pub uuid: String,
    /// The PCI address, which `new` derives from the GPU index.
    #[serde(rename = "pci")]
    pub pci_address: PciAddress,
    /// The current workload.
    pub load: SimLoad,
    /// From 0 to 1. Varies the readings within the range of the current `load`.
    #[serde(rename = "wobble")]
    pub noise: f64,
    /// The application clocks and the power limit.
    #[serde(rename = "direct")]
    pub direct_values: SettingValues,
    /// The active clock locks, in MHz.
    pub locks: SettingValues,
    /// The lower bound of the SM lock, if it is a range.
    #[serde(default)]
    pub sm_lock_min_mhz: Option<u32>,
    /// The driver-specific behaviours.
    pub quirks: Quirks,
    /// The MIG devices, or `None` if MIG mode is disabled.
    #[serde(rename = "mig")]
    pub mig_devices: Option<Vec<SimMigDevice>>,
    /// The processes on the GPU and on its MIG devices.
    pub processes: Vec<SimProcess>,
    /// The codes of all XID events emitted so far.
    pub xids: Vec<u64>,
}

impl SimGpu {
    /// The product name that the driver reports.
    pub const NAME: &str = "NVIDIA H100 80GB HBM3";
    /// The total memory, including `RESERVED_BYTES`.
    pub const MEMORY_BYTES: u64 = 85_520_809_984;
    /// The memory that the driver reserves.
    pub const RESERVED_BYTES: u64 = 503_316_480;
    /// The H100's default application clocks in MHz and power limit in milliwatts.
    pub const DEFAULTS: SettingValues =
        SettingValues { sm: Some(1980), memory: Some(2619), power_limit: Some(700_000) };

    /// Creates an idle H100 whose UUID and PCI address are derived from `index`.
    pub fn new(index: u32) -> Self {
        Self {
            card: CardProfile::new_h100(),
            uuid: format!("GPU-5133a7ed-0000-4000-8000-{index:012x}"),
            pci_address: PciAddress {
                domain: index / 128,
                bus: 0x18 + (index % 128) as u8,
                device: 0,
                function: 0,
            },
            load: SimLoad::Idle,
            noise: 0.5,
            direct_values: Self::DEFAULTS,
            locks: SettingValues::default(),
            sm_lock_min_mhz: None,
            quirks: Quirks::default(),
            mig_devices: None,
            processes: Vec::new(),
            xids: Vec::new(),
        }
    }

    /// Restores the default settings and clears the locks, as a GPU reset or driver reload does.
    pub fn reset_settings(&mut self) {
        self.direct_values = self.card.get_default_settings();
        self.locks = SettingValues::default();
        self.sm_lock_min_mhz = None;
    }

    /// Returns the setting limits of the card profile.
    pub fn get_limits(&self) -> DeviceLimits {
        let card = &self.card;
        let defaults = card.get_default_settings();
        DeviceLimits {
            min: SettingValues {
                sm: card.sm_clock_table.map(|table| table.min_mhz),
                memory: card.memory_clocks.last().copied(),
                power_limit: card.power_limits.map(|limits| limits.min_watts * 1000),
            },
            max: card.get_max_settings(),
            default: SettingValues::from_fn(|kind| {
                defaults[kind].or(card.get_max_settings()[kind])
            }),
            supported_clocks: card
                .memory_clocks
                .iter()
                .map(|memory| (*memory, card.list_sm_clocks()))
                .collect(),
            controls: crate::nvidia::CONTROLS,
            boost: card.boost,
            ..DeviceLimits::default()
        }
    }

    fn filter_readable_values(&self, values: SettingValues) -> SettingValues {
        match self.quirks.application_clocks {
            ApplicationClockSupport::Gone => SettingValues { sm: None, memory: None, ..values },
            _ => values,
        }
    }

    /// Computes the clocks, utilization and power from the load and the settings.
    pub fn sample_activity(&self) -> ActivitySample {
        const STEP_MHZ: u32 = 15;
        let clock_table = self.card.sm_clock_table.unwrap_or_default();
        // At its default application clock a GPU boosts. No setting raises it above
        // `max_sustained_mhz`.
        let configured_mhz = self
            .locks
            .sm
            .or(self.direct_values.sm.filter(|mhz| Some(*mhz) != self.card.application_sm_mhz));
        let target_mhz = configured_mhz
            .unwrap_or(clock_table.max_sustained_mhz)
            .min(clock_table.max_sustained_mhz);
        let unboosted_mhz = if self.card.boost == BoostMode::UnderLoad {
            self.card.application_sm_mhz
        } else {
            None
        };
        let apply_throttling = |min_mhz: u32, range_mhz: f64, reason| match min_mhz
            + (range_mhz * self.noise) as u32 / STEP_MHZ * STEP_MHZ
        {
            limit_mhz if limit_mhz < target_mhz => (limit_mhz, reason, 100),
            _ => (target_mhz, ClockEventReasons::NONE, 100),
        };
        let (sm, reasons, percent) = match self.load {
            SimLoad::Idle => (
                self.sm_lock_min_mhz
                    .or(self.locks.sm)
                    .unwrap_or(clock_table.idle_mhz)
                    .min(clock_table.max_sustained_mhz),
                ClockEventReasons::IDLE,
                0,
            ),
            SimLoad::Context => (
                configured_mhz.or(unboosted_mhz).unwrap_or(target_mhz).min(target_mhz),
                ClockEventReasons::NONE,
                0,
            ),
            SimLoad::Busy => (target_mhz, ClockEventReasons::NONE, 80 + (20.0 * self.noise) as u32),
            SimLoad::Stalled => (target_mhz, ClockEventReasons::NONE, 100),
            SimLoad::PowerCapped => apply_throttling(1125, 405.0, ClockEventReasons::SW_POWER_CAP),
            SimLoad::Hot => apply_throttling(795, 150.0, ClockEventReasons::SW_THERMAL),
            SimLoad::Stuck(mhz) => (mhz.min(target_mhz), ClockEventReasons::NONE, 100),
            SimLoad::Replay { sm_mhz, reasons, utilization_percent } => {
                (sm_mhz, reasons, utilization_percent)
            }
        };
        let watts = f64::from(self.get_power_milliwatts()) / 1e3;
        ActivitySample {
            current: SettingValues {
                sm: Some(sm),
                memory: self
                    .locks
                    .memory
                    .or(self.direct_values.memory)
                    .or(self.card.get_max_settings().memory),
                ..self.direct_values
            },
            // The driver reports no utilization for a GPU in MIG mode.
            utilization: self.mig_devices.is_none().then_some(f64::from(percent) / 100.0),
            reasons: Some(reasons),
            power_watts: Some(watts),
            instant_power_watts: Some(watts),
            is_at_board_limit: false,
            is_mig_parent: self.mig_devices.is_some(),
        }
    }

    /// Returns the load as a ratio from 0 to 1.
    pub fn get_utilization(&self) -> f64 {
        match self.load {
            SimLoad::Idle | SimLoad::Replay { utilization_percent: 0, .. } => 0.0,
            SimLoad::Context | SimLoad::Stalled => 0.08,
            SimLoad::PowerCapped => 0.98 + 0.02 * self.noise,
            _ => 0.5 + 0.2 * self.noise,
        }
    }

    /// Returns the power draw, which is linear in the load and in a ceiling on the SM clock, and is
    /// capped by the power limit.
    pub fn get_power_milliwatts(&self) -> u32 {
        let max_milliwatts = self
            .card
            .power_limits
            .map_or(FALLBACK_POWER_LIMIT_MILLIWATTS, |limits| limits.default_watts * 1000);
        let ceiling_mhz =
            self.sm_lock_min_mhz.and(self.locks.sm).zip(self.card.get_max_settings().sm);
        let clock_ratio =
            ceiling_mhz.map_or(1.0, |(mhz, max_mhz)| f64::from(mhz) / f64::from(max_mhz));
        (max_milliwatts / 10
            + (f64::from(max_milliwatts / 10 * 9) * self.get_utilization() * clock_ratio) as u32)
            .min(self.direct_values.power_limit.unwrap_or(u32::MAX))
    }

    /// Returns the GPU temperature, which is linear in the load except under `SimLoad::Hot`.
    pub fn get_temperature_celsius(&self) -> u32 {
        if self.load == SimLoad::Hot { 87 } else { 34 + (36.0 * self.get_utilization()) as u32 }
    }

    /// Returns the memory used on the GPU instance `instance_id`, or on the whole GPU for `None`.
    pub fn get_used_memory_bytes(&self, instance_id: Option<u32>) -> u64 {
        let is_in_instance =
            |process: &&SimProcess| instance_id.is_none() || process.instance_id == instance_id;
        self.processes
            .iter()
            .filter(is_in_instance)
            .map(|process| process.memory_bytes)
            .fold(0, u64::saturating_add)
    }

    /// Returns the settings as the driver reports them. Clock ranges are included if `with_range`
    /// is true or the SM application clock is unreadable.
    pub fn get_settings(&self, with_range: bool) -> DeviceSettings {
        let direct_values = self.filter_readable_values(self.direct_values);
        let build_range = |kind, min| {
            let lock = if self.quirks.range_shows_lock { self.locks[kind] } else { None };
            let max = lock.or(self.card.get_max_settings()[kind])?;
            (with_range || direct_values.sm.is_none()).then(|| ClockRange {
                min: lock.map_or(min, |mhz| {
                    self.sm_lock_min_mhz.filter(|_| kind == SettingKind::Sm).unwrap_or(mhz)
                }),
                max,
                ..ClockRange::default()
            })
        };
        let range = PerSetting {
            sm: build_range(SettingKind::Sm, self.card.sm_clock_table.unwrap_or_default().min_mhz),
            memory: build_range(
                SettingKind::Memory,
                self.card.get_max_settings().memory.unwrap_or(0),
            ),
            power_limit: None,
        };
        DeviceSettings { direct_values, range, ..DeviceSettings::default() }
    }

    fn set_lock(&mut self, clock: SettingKind, mhz: Option<u32>) {
        self.locks[clock] = mhz;
        self.sm_lock_min_mhz.take_if(|_| clock == SettingKind::Sm);
    }

    /// Applies `write`, or returns the driver's error for it, according to `card` and `quirks`.
    pub fn apply_write(&mut self, write: &WriteOperation) -> Result<()> {
        if let WriteOperation::SmCeiling { min_mhz, max_mhz } = *write {
            self.apply_write(&WriteOperation::Lock { clock: SettingKind::Sm, mhz: max_mhz })?;
            self.sm_lock_min_mhz = self.locks.sm.and(Some(min_mhz));
            return Ok(());
        }
        let card = &self.card;
        let can_lock = |clock| {
            if clock == SettingKind::Sm {
                card.can_lock_sm
            } else {
                card.can_lock_memory && !self.quirks.rejects_memory_lock
            }
        };
        match *write {
            _ if self.quirks.denies_writes => return Err(Error::PermissionDenied),
            WriteOperation::Application { .. } | WriteOperation::ResetApplication
                if self.quirks.application_clocks != ApplicationClockSupport::Work
                    || card.application_sm_mhz.is_none() =>
            {
                let is_ignored = self.quirks.application_clocks == ApplicationClockSupport::Ignored;
                return if is_ignored { Ok(()) } else { Err(Error::Unsupported) };
            }
            WriteOperation::Application { sm, memory }
                if !card.list_sm_clocks().contains(&sm)
                    || !card.memory_clocks.contains(&memory) =>
            {
                return Err(Error::Other(format!(
                    "unsupported application clocks: SM {sm} MHz, memory {memory} MHz"
                )));
            }
            WriteOperation::Application { sm, memory } => {
                self.direct_values.sm = Some(sm);
                self.direct_values.memory = Some(memory);
            }
            WriteOperation::ResetApplication => {
                self.direct_values = SettingValues {
                    power_limit: self.direct_values.power_limit,
                    ..card.get_default_settings()
                }
            }
            WriteOperation::Lock { clock, .. } | WriteOperation::Unlock { clock, .. }
                if !can_lock(clock) =>
            {
                return Err(Error::Unsupported);
            }
            WriteOperation::Lock { .. } if self.quirks.ignores_locks => {}
            WriteOperation::Lock { clock, mhz } => self.set_lock(clock, Some(mhz)),
            WriteOperation::Unlock { clock, .. } => self.set_lock(clock, None),
            WriteOperation::SmCeiling { .. } => unreachable!("it has been applied as a lock"),
            WriteOperation::PowerLimit { milliwatts } => {
                let limits = card.power_limits.ok_or(Error::Unsupported)?;
                if !(limits.min_watts * 1000..=limits.max_watts * 1000).contains(&milliwatts) {
                    return Err(Error::Other(format!(
                        "power limit {milliwatts} mW is out of range"
                    )));
                }
                self.direct_values.power_limit = Some(milliwatts);
            }
        }
        Ok(())
    }
}
