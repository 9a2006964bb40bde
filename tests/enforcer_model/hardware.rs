//! The simulated NVIDIA or AMD GPU, and its actual state.

use std::collections::BTreeMap;

use gpuwarden_backends::sim::{ApplicationClockSupport, Quirks, SimGpu, SimLoad};
use gpuwarden_device::{
    ActivitySample, DeviceLimits, DeviceSettings, Error, GpuIdentity, SettingKind, WriteOperation,
};
use gpuwarden_enforcer::Device;

use crate::amdgpu::{AmdGpu, ChipFamily, FACTORY_BOUNDS_MHZ};

/// One hardware control of a setting: its direct value, its lock or its bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettingSlot {
    Value(SettingKind),
    Lock(SettingKind),
    Bounds(SettingKind),
}

impl SettingSlot {
    pub fn get_setting_kind(self) -> SettingKind {
        let (Self::Value(kind) | Self::Lock(kind) | Self::Bounds(kind)) = self;
        kind
    }
}

/// The value of a slot. `ceiling` is the direct value, the locked clock or the upper bound, and is
/// `None` if there is no lock.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlotValue {
    pub ceiling: Option<u32>,
    /// The AMD performance level and lower bound. Empty for every other slot.
    pub level_and_lower_bound: String,
}

pub type HardwareState = BTreeMap<SettingSlot, SlotValue>;

pub enum Hardware {
    Nvidia(SimGpu),
    Amd(AmdGpu, ChipFamily),
}

impl Hardware {
    pub fn generate_random_gpu(choices: &mut crate::choices::Choices) -> Self {
        use ApplicationClockSupport::*;
        if choices.choose_flag_with_odds(4) {
            let chip = choices.choose_option([ChipFamily::Instinct, ChipFamily::Rdna]);
            let (level, bounds) =
                choices.choose_option([("auto", FACTORY_BOUNDS_MHZ), ("manual", [800, 1500])]);
            return Self::Amd(AmdGpu::new(chip, level, bounds), chip);
        }
        let mut gpu = SimGpu::new(0);
        gpu.quirks = Quirks {
            application_clocks: choices
                .choose_option([Work, Work, Work, Ignored, SetterGone, Gone]),
            rejects_memory_lock: choices.choose_flag(),
            range_shows_lock: choices.choose_flag(),
            ..Quirks::default()
        };
        if gpu.quirks.application_clocks == Work && choices.choose_flag() {
            gpu.direct_values.sm = Some(1755);
        }
        Self::Nvidia(gpu)
    }

    pub fn as_nvidia_mut(&mut self) -> Option<&mut SimGpu> {
        match self {
            Self::Nvidia(gpu) => Some(gpu),
            Self::Amd(..) => None,
        }
    }

    pub fn has_application_clocks(&self) -> bool {
        matches!(self, Self::Nvidia(gpu) if gpu.quirks.application_clocks == ApplicationClockSupport::Work)
    }

    pub fn get_identity(&self) -> GpuIdentity {
        match self {
            Self::Nvidia(gpu) => GpuIdentity { uuid: gpu.uuid.clone(), ..GpuIdentity::default() },
            Self::Amd(gpu, _) => gpu.identity.clone(),
        }
    }

    pub fn get_limits(&self) -> DeviceLimits {
        match self {
            Self::Nvidia(gpu) => gpu.get_limits(),
            Self::Amd(gpu, _) => gpu.read_limits(),
        }
    }

    pub fn get_state(&self) -> HardwareState {
        let to_slot_value = |ceiling| SlotValue { ceiling, level_and_lower_bound: String::new() };
        match self {
            Self::Nvidia(gpu) => {
                let values = SettingKind::ALL
                    .map(|kind| (SettingSlot::Value(kind), to_slot_value(gpu.direct_values[kind])));
                let locks = SettingKind::CLOCKS
                    .map(|kind| (SettingSlot::Lock(kind), to_slot_value(gpu.locks[kind])));
                values.into_iter().chain(locks).collect()
            }
            Self::Amd(gpu, _) => {
                let driver = gpu.card.0.lock();
                let sm = SlotValue {
                    ceiling: Some(driver.bounds_mhz[1]),
                    level_and_lower_bound: format!(
                        "{} {}",
                        driver.performance_level, driver.bounds_mhz[0]
                    ),
                };
                [
                    (SettingSlot::Bounds(SettingKind::Sm), sm),
                    (
                        SettingSlot::Bounds(SettingKind::Memory),
                        to_slot_value(Some(driver.memory_clocks_mhz[0])),
                    ),
                ]
                .into()
            }
        }
    }

    /// Returns the effective upper limit of the setting `kind`.
    pub fn get_effective_limit(&self, kind: SettingKind) -> Option<u32> {
        let state = self.get_state();
        [SettingSlot::Lock(kind), SettingSlot::Bounds(kind), SettingSlot::Value(kind)]
            .iter()
            .find_map(|slot| state.get(slot)?.ceiling)
    }

    pub fn get_activity(&self) -> ActivitySample {
        match self {
            Self::Nvidia(gpu) => gpu.sample_activity(),
            Self::Amd(..) => ActivitySample::default(),
        }
    }

    pub fn read_settings(&mut self, with_range: bool) -> DeviceSettings {
        match self {
            Self::Nvidia(gpu) => gpu.get_settings(with_range),
            Self::Amd(gpu, _) => gpu.read_settings(with_range).unwrap(),
        }
    }

    pub fn write_setting(&mut self, write: &WriteOperation) -> gpuwarden_device::Result<()> {
        match self {
            Self::Nvidia(gpu) => gpu.apply_write(write),
            Self::Amd(gpu, _) => gpu.write_setting(write),
        }
    }

    /// Applies only the first part of a multi-part `write`, and returns an error.
    pub fn apply_partial_write(&mut self, write: &WriteOperation) -> gpuwarden_device::Result<()> {
        match (&mut *self, write) {
            (Self::Nvidia(gpu), WriteOperation::Application { sm, .. }) => {
                gpu.apply_write(&WriteOperation::Application {
                    sm: *sm,
                    memory: gpu.direct_values.memory.unwrap(),
                })?;
            }
            (Self::Nvidia(_), _) => {}
            (Self::Amd(gpu, _), _) => {
                gpu.card.0.lock().commands_until_failure = Some(1);
                let result = gpu.write_setting(write);
                gpu.card.0.lock().commands_until_failure = None;
                return result;
            }
        }
        Err(Error::Other("injected failure after partial write".into()))
    }

    /// Sets the SM clock to `mhz` as an external writer, if the GPU has a control that reads back.
    pub fn set_sm_clock(&mut self, mhz: u32) {
        let has_application_clocks = self.has_application_clocks();
        match self {
            Self::Nvidia(gpu) if has_application_clocks => gpu.direct_values.sm = Some(mhz),
            Self::Nvidia(_) => {}
            Self::Amd(gpu, _) => {
                let mut driver = gpu.card.0.lock();
                driver.performance_level = "manual".into();
                driver.bounds_mhz = [500, mhz];
                driver.staged_bounds_mhz = [500, mhz];
            }
        }
    }

    pub fn reset_gpu(&mut self) {
        match self {
            Self::Nvidia(gpu) => gpu.reset_settings(),
            Self::Amd(gpu, chip) => *gpu = AmdGpu::new(*chip, "auto", FACTORY_BOUNDS_MHZ),
        }
    }

    pub fn set_load(&mut self, load: SimLoad) {
        if let Some(gpu) = self.as_nvidia_mut() {
            gpu.load = load;
        }
    }
}
