//! A GPU's enforcement report, for metrics, the JSON API and `gpuwarden status`.

pub(crate) mod event;
pub(crate) mod reason;
pub(crate) mod status;

use gpuwarden_device::{ControlKind, GpuIdentity, Metric, PerSetting, Samples, SettingKind};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::{
    DesiredState, DriftCause, EnforcementStatus, Hold, HoldScope, Journal, Mode, ObservedState,
    ReasonCode, TargetMode, ValueSource, journal::data::CorrectionCounts,
};

/// The summary of a GPU's compliance with the policy, computed in each pass.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EnforcementState {
    /// `enforce.mode` is `off`.
    #[default]
    Off,
    /// Every target is observed as applied.
    InPolicy,
    /// A setting differs from its target.
    Drifted,
    /// A hold, a run or a Slurm job controls a setting.
    Held,
    /// A correction is needed, and the correction budget is exhausted.
    Contested,
    /// A read or write failed, the node lock is unavailable, or a restore is incomplete.
    Failed,
    /// The policy cannot be applied to this GPU, or the GPU is read-only.
    Unsupported,
}

/// The values of one setting, in hertz or watts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SettingReport {
    /// The active value. `None` if it is unknown.
    pub applied: Option<f64>,
    /// How `applied` was determined. Always `None` for the power limit.
    pub source: Option<ValueSource>,
    /// The original value recorded in the journal.
    pub original: Option<f64>,
    /// The value that the policy or run requires.
    pub target: Option<f64>,
    /// False if the target is the original instead of a rule's value.
    #[serde(rename = "target_is_from_rule")]
    pub(crate) is_target_from_rule: bool,
    /// The factory default.
    pub default: Option<f64>,
    pub(crate) min: Option<f64>,
    pub(crate) max: Option<f64>,
    /// The type of drift. `None` if no drift is detected.
    #[serde(rename = "drift")]
    pub drift_cause: Option<DriftCause>,
    /// Whether a hold, a run or a job is permitted to set the current value.
    #[serde(rename = "held")]
    pub is_held: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HoldReport {
    pub(crate) owner: String,
    pub(crate) scope: HoldScope,
}

/// A GPU's settings, enforcement state and write counters after one pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EnforcementReport {
    /// The values of each clock and of the power limit.
    pub settings: PerSetting<SettingReport>,
    /// Whether any setting has drifted. `None` if no setting has both an applied value and a
    /// target.
    #[serde(rename = "drifted")]
    pub is_drifted: Option<bool>,
    /// Whether a gpuwarden write is outstanding. `None` if the settings or the journal are
    /// unreadable.
    #[serde(rename = "changed")]
    pub is_changed: Option<bool>,
    /// Whether a write is outstanding and no running process will undo it.
    #[serde(rename = "unattended")]
    pub is_unattended: Option<bool>,
    /// The GPU's compliance with the policy.
    pub state: EnforcementState,
    /// A human-readable explanation of `state`.
    pub reason: Option<String>,
    /// The stable identifier of `reason`.
    pub(crate) reason_code: Option<ReasonCode>,
    /// The 1-based number of the matching rule.
    #[serde(rename = "rule")]
    pub rule_number: Option<usize>,
    /// The active power cap, if any.
    pub cap_watts: Option<f64>,
    /// The expiry time of the active power cap, if it has one.
    pub cap_end_unix_seconds: Option<u64>,
    pub(crate) holds: Vec<HoldReport>,
    /// Descriptions of the targets that the policy resolves to on this GPU.
    #[serde(rename = "resolved")]
    pub resolved_targets: Vec<String>,
    /// Error messages for the rule values that this GPU does not support.
    #[serde(rename = "refused")]
    pub validation_errors: Vec<String>,
    /// Whether the policy has a total that has not been validated yet.
    #[serde(skip)]
    pub is_total_pending: bool,
    /// Descriptions of the writes that a dry run would make.
    pub planned_writes: Vec<String>,
    /// The number of successful writes recorded in the journal for this boot.
    #[serde(rename = "writes_ok")]
    pub successful_write_count: u64,
    /// The number of failed writes recorded in the journal for this boot.
    #[serde(rename = "writes_failed")]
    pub failed_write_count: u64,
    pub(crate) correction_counts: PerSetting<CorrectionCounts>,
    /// The start time of the most recent drift.
    pub last_drift_unix_seconds: Option<u64>,
}

impl EnforcementReport {
    /// Whether a write has failed or had no effect, and has not succeeded since.
    pub fn has_failed_write(&self) -> bool {
        self.reason_code == Some(ReasonCode::WriteFailed)
    }

    pub(super) fn new(
        observed: &ObservedState,
        desired: &DesiredState,
        journal: &Journal,
        status: EnforcementStatus,
        mode: Mode,
    ) -> Self {
        let journal_data = &journal.data;
        let limits = &observed.limits;
        let settings = PerSetting::from_fn(|kind| {
            let setting = observed.get_setting(kind, journal_data);
            let target = &desired.targets[kind];
            let to_base_units = |value: Option<u32>| value.map(|value| kind.to_base_units(value));
            let (applied, source) = setting.get_applied_value().unzip();
            let has_range = limits.has_control(kind, ControlKind::Range);
            let original_ceiling =
                if has_range { journal_data.original.get_ceiling(kind) } else { None };
            let is_over_cap = kind == SettingKind::PowerLimit
                && desired.cap.is_some_and(|cap| applied > Some(cap.milliwatts));
            SettingReport {
                applied: to_base_units(
                    applied.map(|value| observed.settings.pinned_values[kind].unwrap_or(value)),
                ),
                source: if kind == SettingKind::PowerLimit { None } else { source },
                original: to_base_units(
                    journal_data.original.get_comparable_value(&observed.settings, kind),
                ),
                target: to_base_units(target.value),
                is_target_from_rule: matches!(
                    target.mode,
                    TargetMode::Pinned | TargetMode::Default
                ),
                default: to_base_units(limits.default[kind]),
                min: to_base_units(limits.min[kind]),
                // The factory upper bound can exceed the rated maximum clock.
                max: to_base_units(
                    limits.max[kind].map(|max| max.max(original_ceiling.unwrap_or(0))),
                ),
                drift_cause: setting.detect_reported_drift(target, mode),
                is_held: observed.is_externally_managed(kind) && !is_over_cap,
            }
        });
        let is_compared =
            |kind: SettingKind| settings[kind].applied.and(settings[kind].target).is_some();
        let is_drifted = SettingKind::ALL.iter().any(|kind| settings[*kind].drift_cause.is_some());
        let is_changed = SettingKind::ALL
            .iter()
            .any(|kind| observed.get_setting(*kind, journal_data).is_changed());
        let is_known = observed.read_error.is_none() && journal.load_error.is_none();
        let holds = observed.holds.0.iter().filter_map(|hold| match hold {
            Hold::Run => Some(HoldReport { owner: "gpuwarden run".into(), scope: HoldScope::All }),
            Hold::Timed { owner, scope } => {
                Some(HoldReport { owner: owner.clone(), scope: *scope })
            }
            Hold::Unreadable(_) => None,
        });
        let build_job_hold =
            |job_id| HoldReport { owner: format!("job {job_id}"), scope: HoldScope::Clocks };
        Self {
            settings,
            is_drifted: (is_drifted || SettingKind::ALL.into_iter().any(is_compared))
                .then_some(is_drifted),
            is_changed: is_known.then_some(is_changed),
            is_unattended: None,
            state: status.state,
            reason_code: status.reason.as_ref().map(|(code, _)| *code),
            reason: status.reason.map(|(_, text)| text),
            rule_number: desired.rule_number,
            cap_watts: desired.cap.map(|cap| SettingKind::PowerLimit.to_base_units(cap.milliwatts)),
            cap_end_unix_seconds: desired.cap.and_then(|cap| cap.end_unix_seconds),
            holds: holds.chain(observed.job_id.as_ref().map(build_job_hold)).collect(),
            resolved_targets: desired.describe_targets(),
            is_total_pending: desired.is_total_pending,
            validation_errors: desired.list_all_validation_errors().collect(),
            planned_writes: Vec::new(),
            successful_write_count: journal_data.successful_write_count,
            failed_write_count: journal_data.failed_write_count,
            correction_counts: journal_data.correction_counts.clone(),
            last_drift_unix_seconds: journal_data.last_drift_unix_seconds,
        }
    }

    /// Returns the reason why drift could not be evaluated. `None` if it was evaluated, or if the
    /// GPU has no settings.
    pub fn get_unreadable_reason(&self) -> Option<&str> {
        let is_unreadable = self.is_drifted.is_none()
            && matches!(self.state, EnforcementState::Off | EnforcementState::Failed);
        if is_unreadable { self.reason.as_deref() } else { None }
    }

    /// Logs the error state and the planned writes that are new since `previous`.
    pub(super) fn log_changes(&self, previous: &Self, gpu: &GpuIdentity) {
        let is_error_state = matches!(
            self.state,
            EnforcementState::Contested | EnforcementState::Failed | EnforcementState::Unsupported
        );
        if is_error_state
            && self.reason_code != Some(ReasonCode::TotalPending)
            && (self.state, &self.reason) != (previous.state, &previous.reason)
        {
            tracing::warn!(%gpu, reason = self.reason, "enforcement is {}", self.state);
        }
        for write in &self.planned_writes {
            if !previous.planned_writes.contains(write) {
                tracing::info!(%gpu, "dry run: would {write}");
            }
        }
    }

    /// Appends the setting and enforcement metrics to `samples`.
    pub fn write_samples(&self, samples: &mut Samples) {
        for clock in SettingKind::CLOCKS {
            let name = <&str>::from(clock);
            let setting = self.settings[clock];
            for (metric, value) in [
                (Metric::ClockApplied, setting.applied),
                (Metric::ClockOriginal, setting.original),
                (Metric::ClockTarget, setting.target),
                (Metric::ClockDefault, setting.default),
                (Metric::ClockMin, setting.min),
                (Metric::ClockMax, setting.max),
            ] {
                samples.add_labeled_value(metric, [name], value);
            }
            if let Some(source) = setting.source {
                samples.add_info(Metric::ClockAppliedInfo, [name, source.into()]);
            }
        }
        let power = self.settings.power_limit;
        samples.add_value(Metric::PowerLimitApplied, power.applied);
        samples.add_value(Metric::PowerLimitOriginal, power.original);
        samples.add_value(Metric::PowerLimitTarget, power.target);
        samples.add_value(Metric::PowerLimitDefault, power.default);
        samples.add_value(Metric::PowerLimitMin, power.min);
        samples.add_value(Metric::PowerLimitMax, power.max);

        samples.add_value(Metric::PowerCap, self.cap_watts);
        samples.add_value(
            Metric::PowerCapEnd,
            self.cap_end_unix_seconds.map(|timestamp| timestamp as f64),
        );
        for HoldReport { owner, scope } in &self.holds {
            samples.add_info(Metric::HoldInfo, [owner.clone(), scope.to_string()]);
        }

        samples.add_flag(Metric::ClockDrifted, self.is_drifted);
        samples.add_flag(Metric::ClockChanged, self.is_changed);
        samples.add_flag(Metric::ClockUnattended, self.is_unattended);
        for kind in SettingKind::ALL {
            if let Some(rule) = self.rule_number
                && self.settings[kind].is_target_from_rule
            {
                samples.add_info(Metric::ClockTargetInfo, [kind.to_string(), rule.to_string()]);
            }
            if let Some(cause) = self.settings[kind].drift_cause {
                samples.add_info(Metric::ClockDriftInfo, [<&str>::from(kind), cause.into()]);
            }
        }
        samples.add_value(
            Metric::ClockLastDrift,
            self.last_drift_unix_seconds.map(|timestamp| timestamp as f64),
        );

        let is_off = self.state == EnforcementState::Off;
        for state in if is_off { &[EnforcementState::Off] } else { EnforcementState::VARIANTS } {
            samples.add_labeled_value(
                Metric::EnforcementState,
                [<&str>::from(state)],
                f64::from(*state == self.state),
            );
        }
        samples.add_info(
            Metric::EnforcementReason,
            [
                self.reason_code.map_or("", Into::into).to_owned(),
                self.reason.clone().unwrap_or_default(),
            ],
        );
        samples.add_labeled_value(Metric::ClockWrites, ["ok"], self.successful_write_count as f64);
        samples.add_labeled_value(Metric::ClockWrites, ["failed"], self.failed_write_count as f64);
        for write in &self.planned_writes {
            samples.add_info(Metric::PlannedWrite, [write.clone()]);
        }
        if self.state != EnforcementState::Off {
            self.write_correction_samples(samples);
        }
    }

    /// Each series starts at zero, so that `increase()` includes the first correction.
    fn write_correction_samples(&self, samples: &mut Samples) {
        let causes = [DriftCause::Changed, DriftCause::LockLost, DriftCause::ForeignLock];
        for kind in SettingKind::ALL {
            let can_occur = |cause: &DriftCause| {
                kind != SettingKind::PowerLimit || *cause == DriftCause::Changed
            };
            for cause in causes.into_iter().filter(can_occur) {
                let count = self.correction_counts[kind].get(&cause).copied().unwrap_or(0);
                samples.add_labeled_value(
                    Metric::Corrections,
                    [<&str>::from(kind), cause.into()],
                    count as f64,
                );
            }
        }
    }
}
