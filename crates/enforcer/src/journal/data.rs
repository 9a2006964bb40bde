//! The journal's stored format. There is one journal per GPU and boot.
//!
//! Every release must read all earlier released versions without loss, which
//! `tests/data/state/journal-v1.json` tests. A change to any type serialised here, including
//! [`GpuIdentity`] and [`DeviceSettings`], needs a default or a new version with a migration.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use gpuwarden_device::{
    ControlKind, DeviceSettings, GpuIdentity, PerSetting, SettingKind, SettingValues,
};
use serde::{Deserialize, Serialize};

use crate::DriftCause;

const FORMAT_VERSION: u32 = 1;

/// The contents of one GPU's journal: originals, outstanding changes and counters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalData {
    version: u32,
    /// The GPU's identity at the last settings read.
    pub gpu: GpuIdentity,
    /// The settings before gpuwarden's first write. Each is captured once, and recaptured only
    /// while its `provisional_pids` is set.
    pub(crate) original: DeviceSettings,
    /// The outstanding changes, at most one per setting and stored control kind.
    #[serde(rename = "changes")]
    pub entries: Vec<JournalEntry>,
    /// Whether the driver's reported range reflects locks. Set once an owned lock appears in it.
    pub(crate) range_shows_lock: PerSetting<bool>,
    /// The targets last written or observed as applied. Rewriting one is a correction and consumes
    /// budget.
    #[serde(rename = "pursued")]
    pub(crate) last_targets: SettingValues,
    /// The timestamps of recent corrections, as time since boot.
    #[serde(rename = "corrections")]
    pub(crate) correction_times: Vec<Duration>,
    #[serde(rename = "writes_ok")]
    pub(crate) successful_write_count: u64,
    #[serde(rename = "writes_failed")]
    pub(crate) failed_write_count: u64,
    /// The timestamp of the last write, as time since boot.
    #[serde(rename = "last_write")]
    pub(crate) last_write_time: Duration,
    /// Whether any setting was drifted at the last observation.
    pub(crate) is_drifting: bool,
    pub(crate) last_drift_unix_seconds: Option<u64>,
    /// For each original that a job may have set, the PIDs on the GPU when it was captured.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "provisional")]
    pub(crate) provisional_pids: PerSetting<Option<Vec<u32>>>,
    /// The version of the driver under which every original value could be read.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "read_by_driver")]
    pub(crate) read_driver_version: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "reach")]
    pub(crate) sustained_clocks: SustainedClocks,
    /// Whether the last enforced policy had any rule, for any GPU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) had_rules: bool,
    /// Whether the GPU's last enforced rule matched by namespace or pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) had_workload_rule: bool,
    /// The creation timestamp, as time since boot. It distinguishes two journals of one GPU.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "began")]
    pub(crate) creation_time: Duration,
    /// The enforcer's active power cap, stored so that runs also apply it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) power_cap: Option<ActiveCap>,
    /// The timestamps of recent power cap corrections. The budget is separate, so that a write
    /// conflict on the clocks cannot disable the cap.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "cap_corrections")]
    pub(crate) cap_correction_times: Vec<Duration>,
    /// The IDs of the Slurm jobs that the enforcer last observed on the GPU.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "jobs")]
    pub(crate) job_ids: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) correction_counts: PerSetting<CorrectionCounts>,
}

/// The number of successful corrections of one setting in this boot, by cause. A cause with none
/// is absent.
pub(crate) type CorrectionCounts = BTreeMap<DriftCause, u64>;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The SM clocks observed under load, in MHz.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SustainedClocks {
    /// The highest clock observed under load with no lock or non-default application clock.
    #[serde(rename = "highest")]
    pub(crate) highest_observed_mhz: Option<u32>,
    /// The clock that remained unchanged after a lock reset.
    #[serde(rename = "natural_top")]
    pub(crate) max_sustained_clock_mhz: Option<u32>,
}

/// The control through which a setting was written. A setting can have an entry of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StoredControlKind {
    /// Application clocks, or the power limit.
    Direct,
    Lock,
}

impl From<ControlKind> for StoredControlKind {
    fn from(control: ControlKind) -> Self {
        match control {
            ControlKind::Value => Self::Direct,
            ControlKind::Range | ControlKind::WriteOnlyLock => Self::Lock,
        }
    }
}

/// A gpuwarden write that is about to be made or has not been undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    #[serde(rename = "knob")]
    pub(crate) kind: SettingKind,
    #[serde(rename = "via")]
    pub(crate) control_kind: StoredControlKind,
    pub(crate) value: u32,
    /// False from before the write until its result is recorded.
    #[serde(rename = "verified")]
    pub(crate) is_verified: bool,
    /// The previous owned value, kept until the write is verified. After a crash, either value may
    /// be active.
    #[serde(rename = "replaces")]
    pub(crate) replaced_value: Option<u32>,
    /// Set for changes made by `gpuwarden run`, which are undone to this state instead of the
    /// original.
    #[serde(rename = "before_run")]
    pub(crate) pre_run_state: Option<PreRunState>,
    /// Set if `value` is a power cap.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "uncapped")]
    pub(crate) uncapped_limit: Option<UncappedLimit>,
    /// Set if `value` is only a ceiling, to the lower bound that was written with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) min_value: Option<u32>,
}

impl JournalEntry {
    pub(crate) fn new(kind: SettingKind, control: ControlKind, value: u32) -> Self {
        let control_kind = control.into();
        Self {
            kind,
            control_kind,
            value,
            is_verified: true,
            replaced_value: None,
            pre_run_state: None,
            uncapped_limit: None,
            min_value: None,
        }
    }

    /// Whether the GPU has accepted this write, or the one that it replaces.
    pub(crate) fn is_accepted(&self) -> bool {
        self.is_verified || self.replaced_value.is_some()
    }
}

/// The power cap that currently applies to a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveCap {
    /// The upper bound of the power limit.
    pub milliwatts: u32,
    /// The expiry time. `None` if the cap does not expire.
    #[serde(rename = "until")]
    pub end_unix_seconds: Option<u64>,
}

impl ActiveCap {
    pub(crate) fn has_ended(&self, now_unix_seconds: u64) -> bool {
        self.end_unix_seconds.is_some_and(|end| now_unix_seconds >= end)
    }
}

impl fmt::Display for ActiveCap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "power capped at {}", SettingKind::PowerLimit.format_value(self.milliwatts))?;
        let Some(end_unix_seconds) = self.end_unix_seconds else { return Ok(()) };
        write!(
            f,
            " until {}",
            humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(end_unix_seconds))
        )
    }
}

/// The power limit to restore when a cap ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct UncappedLimit {
    #[serde(rename = "value")]
    pub(crate) milliwatts: u32,
    #[serde(rename = "is_ours")]
    pub(crate) is_owned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PreRunState {
    pub(crate) settings: DeviceSettings,
    /// The value that was active before the run, if gpuwarden had written it.
    #[serde(rename = "ours")]
    pub(crate) owned_value: Option<u32>,
    /// The `JournalEntry::min_value` of `owned_value`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) owned_min_value: Option<u32>,
}

impl JournalData {
    pub(crate) fn new(gpu: GpuIdentity, creation_time: Duration) -> Self {
        Self {
            version: FORMAT_VERSION,
            gpu,
            original: DeviceSettings::default(),
            entries: Vec::new(),
            range_shows_lock: PerSetting::default(),
            last_targets: SettingValues::default(),
            correction_times: Vec::new(),
            successful_write_count: 0,
            failed_write_count: 0,
            last_write_time: Duration::ZERO,
            is_drifting: false,
            last_drift_unix_seconds: None,
            provisional_pids: PerSetting::default(),
            read_driver_version: None,
            sustained_clocks: SustainedClocks::default(),
            had_rules: false,
            had_workload_rule: false,
            creation_time,
            power_cap: None,
            cap_correction_times: Vec::new(),
            job_ids: Vec::new(),
            correction_counts: PerSetting::default(),
        }
    }

    /// Parses a stored journal. Fails if `json` is corrupt or has an unsupported format version.
    pub fn parse(json: &[u8]) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct VersionHeader {
            version: u32,
        }
        let VersionHeader { version } =
            serde_json::from_slice(json).context("corrupt journal data")?;
        ensure!(
            version == FORMAT_VERSION,
            "unsupported format version {version}, expected {FORMAT_VERSION}"
        );
        serde_json::from_slice(json).context("corrupt journal data")
    }

    /// Returns the highest power limit that the last recorded write can have left, or else the
    /// original one, in milliwatts.
    pub fn get_last_power_limit(&self) -> Option<u32> {
        let original = self.original.direct_values.power_limit;
        match self.find_entry(SettingKind::PowerLimit, ControlKind::Value) {
            Some(entry) if entry.is_verified => Some(entry.value),
            Some(entry) => entry.replaced_value.or(original).max(Some(entry.value)),
            None => original,
        }
    }

    /// Whether a power cap is the only outstanding change.
    pub fn has_only_cap(&self) -> bool {
        matches!(&self.entries[..], [entry] if entry.uncapped_limit.is_some())
    }

    pub(crate) fn find_entry(
        &self,
        kind: SettingKind,
        control: ControlKind,
    ) -> Option<&JournalEntry> {
        self.entries.iter().find(|entry| entry.kind == kind && entry.control_kind == control.into())
    }

    pub(crate) fn set_entry(
        &mut self,
        kind: SettingKind,
        control: ControlKind,
        entry: Option<JournalEntry>,
    ) {
        self.entries
            .retain(|existing| existing.kind != kind || existing.control_kind != control.into());
        self.entries.extend(entry);
    }

    pub(crate) fn get_write_count(&self) -> u64 {
        self.successful_write_count + self.failed_write_count
    }
}
