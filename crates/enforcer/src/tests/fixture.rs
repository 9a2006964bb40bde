//! An enforcer with an in-memory GPU and journal.

use std::{sync::Arc, time::Duration};

use gpuwarden_device::{
    ActivitySample, BoostMode, ClockEventReasons, ControlKind, DeviceLimits, DeviceSettings, Error,
    GpuIdentity, PerSetting, Result, SettingValues, WriteOperation,
};
use serde_json::Value;

use crate::{
    Device, Enforcer, EnforcerCommand, EnforcerTask, JournalStore, MemoryStore, Mode, PassResult,
    Policy, Timestamp,
};

pub(super) const SLOW_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const MAX_SM_MHZ: u32 = 1980;
pub(super) const MEMORY_MHZ: u32 = 2619;
const DEFAULT_VALUES: SettingValues =
    PerSetting { sm: Some(MAX_SM_MHZ), memory: Some(MEMORY_MHZ), power_limit: Some(700_000) };

/// An H100's limits: SM clocks of 345 to 1980 MHz in steps of 15, and 200 to 700 W.
pub(super) fn build_limits() -> DeviceLimits {
    const CLOCK_CONTROLS: &[ControlKind] = &[ControlKind::Value, ControlKind::WriteOnlyLock];
    DeviceLimits {
        min: PerSetting { power_limit: Some(200_000), ..PerSetting::default() },
        max: DEFAULT_VALUES,
        default: DEFAULT_VALUES,
        supported_clocks: vec![(MEMORY_MHZ, (345..=MAX_SM_MHZ).step_by(15).collect())],
        controls: PerSetting {
            sm: CLOCK_CONTROLS,
            memory: CLOCK_CONTROLS,
            power_limit: &[ControlKind::Value],
        },
        boost: BoostMode::Always,
        ..DeviceLimits::default()
    }
}

pub(super) fn build_default_settings() -> DeviceSettings {
    DeviceSettings { direct_values: DEFAULT_VALUES, ..DeviceSettings::default() }
}

/// Parses the `[enforce]` section from JSON, with the mode `on`.
pub(super) fn parse_policy(section: Value) -> Policy {
    Policy { mode: Mode::On, ..serde_json::from_value(section).unwrap() }
}

#[derive(Default)]
pub(super) struct MemoryDevice {
    identity: GpuIdentity,
    pub(super) settings: DeviceSettings,
    pub(super) sm_lock_mhz: Option<u32>,
    pub(super) write_error: Option<Error>,
    /// Every attempted write.
    pub(super) writes: Vec<WriteOperation>,
}

impl Device for MemoryDevice {
    fn get_identity(&self) -> &GpuIdentity {
        &self.identity
    }

    fn read_settings(&mut self, _with_range: bool) -> Result<DeviceSettings> {
        Ok(self.settings.clone())
    }

    fn list_processes(&mut self) -> Result<Vec<u32>> {
        Ok(Vec::new())
    }

    fn write_setting(&mut self, write: &WriteOperation) -> Result<()> {
        self.writes.push(write.clone());
        self.write_error.clone().map_or(Ok(()), Err)?;
        let values = &mut self.settings.direct_values;
        match *write {
            WriteOperation::Application { sm, .. } => values.sm = Some(sm),
            WriteOperation::ResetApplication => values.sm = DEFAULT_VALUES.sm,
            WriteOperation::Lock { mhz, .. } | WriteOperation::SmCeiling { max_mhz: mhz, .. } => {
                self.sm_lock_mhz = Some(mhz)
            }
            WriteOperation::Unlock { .. } => self.sm_lock_mhz = None,
            WriteOperation::PowerLimit { milliwatts } => values.power_limit = Some(milliwatts),
        }
        Ok(())
    }
}

pub(super) struct Fixture {
    pub(super) device: MemoryDevice,
    pub(super) command: EnforcerCommand,
    enforcer: Enforcer,
    now: Timestamp,
}

impl Fixture {
    pub(super) fn new(policy: Policy, task: EnforcerTask) -> Self {
        Self::with_store(policy, task, Box::new(MemoryStore::default()))
    }

    pub(super) fn with_store(
        policy: Policy,
        task: EnforcerTask,
        store: Box<dyn JournalStore>,
    ) -> Self {
        let device = MemoryDevice { settings: build_default_settings(), ..MemoryDevice::default() };
        let identity = Arc::new(device.identity.clone());
        let now = Timestamp::default();
        let mut enforcer = Enforcer::new(identity.clone(), store, SLOW_INTERVAL, now);
        enforcer.attach_device(identity, build_limits());
        Self { device, command: EnforcerCommand { policy: policy.into(), task }, enforcer, now }
    }

    /// Runs one pass a second on a busy, unthrottled GPU, and returns the last result.
    pub(super) fn run_passes(&mut self, pass_count: u32) -> PassResult {
        self.run_passes_with(pass_count, |_| {})
    }

    /// As `run_passes`, with `edit_sample` applied to each sample.
    pub(super) fn run_passes_with(
        &mut self,
        pass_count: u32,
        edit_sample: impl Fn(&mut ActivitySample),
    ) -> PassResult {
        let mut result = PassResult::default();
        for _ in 0..pass_count {
            self.now.since_boot += Duration::from_secs(1);
            let values = self.device.settings.direct_values;
            let mut sample = ActivitySample {
                current: PerSetting { sm: self.device.sm_lock_mhz.or(values.sm), ..values },
                utilization: Some(1.0),
                reasons: Some(ClockEventReasons::NONE),
                ..ActivitySample::default()
            };
            edit_sample(&mut sample);
            result =
                self.enforcer.run_pass(&mut self.device, &sample, &self.command, self.now).unwrap();
        }
        result
    }
}
