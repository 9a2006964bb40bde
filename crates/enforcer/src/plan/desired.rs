//! Resolves a policy, a run's rule or a restore into one GPU's targets.

use std::sync::Arc;

use gpuwarden_device::{
    ClockRange, ControlKind, DeviceLimits, DeviceSettings, GpuIdentity, PerSetting, SettingKind,
};

use super::power_cap::{self, MILLIWATTS_PER_WATT};
use crate::{
    ClockMechanism, ClockValue, GpuUsers, Policy, ReasonCode, Rule, journal::data::ActiveCap,
};

/// Memory clocks are few and far apart, so a value further than this from all of them is an error.
const MAX_MEMORY_ROUNDING_PERCENT: u32 = 2;

/// The inputs of target resolution, other than the policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TargetInputs {
    /// The identity against which selectors are matched.
    pub gpu: Arc<GpuIdentity>,
    /// The GPU's supported values, defaults and controls.
    pub limits: Arc<DeviceLimits>,
    /// The most recently read settings.
    pub settings: DeviceSettings,
    /// The original settings recorded in the journal.
    pub original: DeviceSettings,
    pub(crate) is_provisional: PerSetting<bool>,
    /// Whether the journal shows that an earlier policy had rules.
    pub(crate) had_rules: bool,
    pub(crate) had_workload_rule: bool,
    pub(crate) is_mig_parent: bool,
    pub(crate) users: Arc<GpuUsers>,
    /// The active power cap according to the journal.
    pub(crate) cap: Option<ActiveCap>,
}

impl TargetInputs {
    /// Returns the lowest and highest SM clock that can be set, in MHz.
    pub fn get_sm_range(&self) -> Option<(u32, u32)> {
        let steps = self.limits.list_sm_clocks(self.settings.direct_values.memory).iter().copied();
        let original = self.original.range.sm.as_ref();
        let min_mhz =
            steps.clone().min().or(self.limits.min.sm).or(original.map(|range| range.min));
        min_mhz.zip(steps.max().or(self.limits.max.sm).or(original.map(|range| range.max)))
    }
}

/// How a setting's target is enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum TargetMode {
    /// Undo owned changes. Report external changes without correcting them.
    #[default]
    Monitor,
    /// Keep the current value, even if it is owned.
    Keep,
    Original,
    /// Enforce the factory default, with no lock.
    Default,
    Pinned,
}

/// The resolved target of one setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SettingTarget {
    /// The target in MHz or milliwatts. `None` if there is no known value.
    pub value: Option<u32>,
    pub(crate) mode: TargetMode,
    /// Set if `value` is only a ceiling, to the lowest clock that the GPU supports.
    pub(crate) min_value: Option<u32>,
    /// The controls that can set `value`, in order of preference.
    pub(crate) controls: Vec<ControlKind>,
    /// The requested value, if `value` was rounded.
    pub(crate) rounded_from: Option<u32>,
    /// Set if the rule's value is invalid for this GPU.
    pub validation_error: Option<ValidationError>,
}

/// The reason why a rule's value is invalid for a GPU.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ValidationError {
    /// The value is outside the GPU's range. This is probably a typo, so it invalidates the whole
    /// rule.
    #[error("{0}")]
    OutOfRange(String),
    /// The value is in range, but far from every supported one. Only this setting is affected.
    #[error("{0}")]
    NoNearbyValue(String),
    /// The GPU or its driver does not support the requested setting, value or mechanism.
    #[error("{0}")]
    Unsupported(&'static str),
}

/// The targets of one GPU, resolved from a policy, a run's rule or a restore.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DesiredState {
    /// The target of each setting, with the power cap applied.
    pub targets: PerSetting<SettingTarget>,
    /// The 1-based number of the matching rule.
    pub(crate) rule_number: Option<usize>,
    /// Whether the matching or unresolved rule has a workload condition.
    pub(crate) has_workload_rule: bool,
    /// The reason why the GPU is never written.
    pub(crate) read_only_reason: Option<&'static str>,
    /// The active power cap. It is applied to `targets.power_limit`, but not to
    /// `uncapped_power_target`.
    pub(crate) cap: Option<ActiveCap>,
    pub(crate) uncapped_power_target: SettingTarget,
    /// The reason why a valid policy cannot currently be applied to this GPU.
    pub(crate) unsupported_reason: Option<(ReasonCode, &'static str)>,
    /// Whether an invalid or empty policy keeps every setting, and the previous cap.
    pub(crate) is_frozen: bool,
    /// Whether every setting is kept until a total has been validated.
    pub(crate) is_total_pending: bool,
    /// Validation errors of the rules whose workloads are not currently on the GPU.
    pub(crate) inactive_rule_errors: Vec<String>,
}

impl DesiredState {
    /// Creates a state with `mode` for every setting and no target values.
    pub(crate) fn from_mode(mode: TargetMode, cap: Option<ActiveCap>) -> Self {
        let targets = PerSetting::from_fn(|_| SettingTarget { mode, ..SettingTarget::default() });
        Self { targets, ..Self::default() }.with_cap(cap)
    }

    /// Resolves `policy` for one GPU at `now`, in Unix seconds.
    pub(crate) fn from_policy(policy: &Policy, inputs: &TargetInputs, now: u64) -> Self {
        // Invariant 5: a missing name could match a different rule, and a missing clock step could
        // change the value of "max". Even an expired cap is kept, because another cap may succeed
        // it.
        if inputs.limits.is_partial {
            let desired = Self::from_mode(TargetMode::Keep, inputs.cap);
            return Self { has_workload_rule: inputs.had_workload_rule, ..desired };
        }
        let rules = policy.find_matching_rules(&inputs.gpu);
        // Invariant 5: only a kubelet that lists pods can end a workload rule.
        let unknown_users = GpuUsers::default();
        let is_unknown = inputs.users.are_pods_assumed && inputs.had_workload_rule;
        let users = if is_unknown { &unknown_users } else { &inputs.users };
        let may_match = |rule: &Rule| rule.selector.matches_users(users) != Some(false);
        let mut selected_rule = rules.iter().copied().find(|(_, rule)| may_match(rule));
        let unresolved_rule =
            selected_rule.take_if(|(_, rule)| rule.selector.matches_users(users).is_none());
        let (rule_number, rule) = selected_rule.unzip();
        let fallback_mode = match unresolved_rule {
            // Invariant 5: an unresponsive kubelet changes no setting.
            Some(_) => TargetMode::Keep,
            None if policy.keep_originals => TargetMode::Original,
            None => TargetMode::Monitor,
        };
        let mut desired = Self::from_rule(rule.unwrap_or(&Rule::default()), fallback_mode, inputs);
        desired.rule_number = rule_number;
        desired.has_workload_rule = rule.is_some_and(|rule| rule.selector.has_workload_condition())
            || (unresolved_rule.is_some() && inputs.had_workload_rule);
        desired.unsupported_reason = unresolved_rule.map(|_| {
            (
                ReasonCode::KubeletPending,
                "its rule depends on its pods, and the kubelet has not responded",
            )
        });
        for (other_number, rule) in
            rules.into_iter().filter(|(other_number, _)| Some(*other_number) != rule_number)
        {
            let errors: Vec<_> =
                Self::from_rule(rule, fallback_mode, inputs).list_validation_errors().collect();
            desired
                .inactive_rule_errors
                .extend(errors.iter().map(|error| format!("rule {other_number}: {error}")));
        }

        let mut cap = None;
        match power_cap::find_lowest_cap(policy, inputs, now) {
            Ok(lowest_cap) => cap = lowest_cap,
            // One integrated or virtual GPU must not invalidate a fleet-wide cap.
            Err(ValidationError::Unsupported(reason)) => {
                desired.unsupported_reason = Some((ReasonCode::CapUnsupported, reason))
            }
            Err(error) => desired.targets.power_limit.validation_error = Some(error),
        }
        if policy.find_active_caps(&inputs.gpu, now).any(|cap| cap.division.is_unreachable) {
            desired.unsupported_reason = Some((
                ReasonCode::CapUnsupported,
                "total_at_most cannot be met, since a lost or unwritable GPU counts at its last known limit",
            ));
        }
        desired.is_frozen = desired.freeze_targets_if_policy_invalid(policy, inputs);
        // Invariant 5: a total may yet be refused, when the other GPUs' limits are known.
        desired.is_total_pending =
            policy.find_active_caps(&inputs.gpu, now).any(|cap| cap.is_undivided_total());
        if desired.is_total_pending {
            SettingKind::ALL
                .into_iter()
                .for_each(|kind| desired.targets[kind].mode = TargetMode::Keep);
            desired.unsupported_reason = Some((
                ReasonCode::TotalPending,
                "total_at_most is divided once every GPU has been read",
            ));
        }
        if desired.is_frozen || desired.is_total_pending {
            cap = inputs.cap.filter(|cap| !cap.has_ended(now));
        }
        desired.with_cap(cap)
    }

    fn with_cap(mut self, cap: Option<ActiveCap>) -> Self {
        let power = &mut self.targets.power_limit;
        self.cap = cap;
        self.uncapped_power_target = power.clone();
        if let Some(cap) = cap {
            power.value = power.value.map(|value| value.min(cap.milliwatts));
        }
        self
    }

    /// Resolves the `rule` of `gpuwarden run`. The specified settings are pinned, preferably with a
    /// lock, and the others are kept. The power limit obeys the caps of `policy` at `now`, in Unix
    /// seconds, even if no service applies them.
    pub fn from_run_rule(rule: &Rule, policy: &Policy, inputs: &TargetInputs, now: u64) -> Self {
        let configured_cap = power_cap::find_lowest_cap(policy, inputs, now);
        let cap_milliwatts = configured_cap.clone().ok().flatten().map(|cap| cap.milliwatts);
        let current_milliwatts = inputs.settings.direct_values.power_limit;
        let lowered_limit = cap_milliwatts.filter(|cap| Some(*cap) < current_milliwatts);
        let power_limit_watts = rule.power_limit_watts.or(lowered_limit.map(ClockValue::Exact));
        let rule = &Rule { power_limit_watts, ..rule.clone() };
        let mut desired = Self::from_rule(rule, TargetMode::Keep, inputs);
        for kind in SettingKind::ALL {
            let target = &mut desired.targets[kind];
            if rule.get_value(kind).is_none()
                || target.validation_error.is_some()
                || desired.read_only_reason.is_some()
            {
                target.mode = TargetMode::Keep;
            } else if target.value.is_none() {
                target.mode = TargetMode::Keep;
                target.validation_error = Some(ValidationError::Unsupported(
                    "the original value of this setting is unknown",
                ));
            } else {
                if target.mode != TargetMode::Pinned {
                    target.controls = list_usable_controls(kind, inputs).collect();
                }
                target.mode = TargetMode::Pinned;
                target.controls.reverse();
            }
        }
        let power = &mut desired.targets.power_limit;
        match (configured_cap, power.value) {
            (Ok(Some(cap)), Some(value)) if power.mode == TargetMode::Pinned => {
                power.value = Some(value.min(cap.milliwatts))
            }
            (Err(error @ ValidationError::OutOfRange(_)), _) => {
                power.mode = TargetMode::Keep;
                power.validation_error = Some(error);
            }
            _ => {}
        }
        desired.with_cap(inputs.cap)
    }

    fn from_rule(rule: &Rule, fallback_mode: TargetMode, inputs: &TargetInputs) -> Self {
        let read_only_reason = if inputs.is_mig_parent && !rule.mig {
            inputs
                .limits
                .read_only_reason
                .or(Some("the GPU is in MIG mode, and no matching rule sets mig = true"))
        } else {
            inputs.limits.read_only_reason
        };
        let mut targets = PerSetting::<SettingTarget>::default();
        let mut memory = inputs.settings.get_value(SettingKind::Memory);
        for kind in SettingKind::ALL {
            let build_original_target = |mode| SettingTarget {
                value: inputs.original.get_comparable_value(&inputs.settings, kind),
                mode,
                controls: list_readable_controls(kind, inputs),
                ..SettingTarget::default()
            };
            let resolve_pinned =
                |requested| resolve_pinned_target(kind, requested, rule, memory, inputs);
            let resolved = match (rule.get_value(kind), inputs.limits.unsupported_reasons[kind]) {
                _ if read_only_reason.is_some() => Ok(build_original_target(TargetMode::Monitor)),
                // A rule's memory clock may not support the original SM clock.
                (None, None)
                    if kind == SettingKind::Sm
                        && fallback_mode == TargetMode::Original
                        && !is_original_sm_supported(memory, inputs) =>
                {
                    Ok(build_original_target(TargetMode::Monitor))
                }
                (None, None) => Ok(build_original_target(fallback_mode)),
                (None, Some(_)) => Ok(build_original_target(TargetMode::Monitor)),
                (Some(_), Some(reason)) => Err(ValidationError::Unsupported(reason)),
                (Some(ClockValue::Original), None) => {
                    Ok(build_original_target(TargetMode::Original))
                }
                (Some(ClockValue::Default), None) => match inputs.limits.default[kind] {
                    Some(value) => Ok(SettingTarget {
                        value: Some(value),
                        ..build_original_target(TargetMode::Default)
                    }),
                    None => Err(ValidationError::Unsupported(
                        "the driver reports no default value for this setting",
                    )),
                },
                (Some(ClockValue::Max), None) => resolve_pinned(None),
                (Some(ClockValue::Exact(value)), None) => resolve_pinned(Some(value)),
            };
            targets[kind] = resolved.unwrap_or_else(|error| SettingTarget {
                validation_error: Some(error),
                ..build_original_target(TargetMode::Keep)
            });
            if kind == SettingKind::Memory
                && !matches!(targets.memory.mode, TargetMode::Monitor | TargetMode::Keep)
            {
                memory = targets.memory.value.or(memory);
            }
        }
        Self { targets, read_only_reason, ..Self::default() }
    }

    /// Restricts the target modes if the policy is invalid or empty, and returns whether it is.
    ///
    /// Invariants 5 and 6: a rejected or empty policy changes no setting, and a provisional
    /// original never overwrites an external change.
    fn freeze_targets_if_policy_invalid(&mut self, policy: &Policy, inputs: &TargetInputs) -> bool {
        let is_out_of_range = |kind: &SettingKind| {
            matches!(self.targets[*kind].validation_error, Some(ValidationError::OutOfRange(_)))
        };
        let has_out_of_range_value = SettingKind::ALL.iter().any(is_out_of_range);
        let is_emptied = policy.is_from_empty_file && inputs.had_rules;
        for kind in SettingKind::ALL {
            let target = &mut self.targets[kind];
            if has_out_of_range_value {
                target.mode = TargetMode::Keep;
            } else if is_emptied {
                target.mode = TargetMode::Keep;
                target.validation_error = Some(ValidationError::Unsupported(
                    "the config file is empty; keeping the value from the previous policy",
                ));
            } else if target.mode == TargetMode::Original && inputs.is_provisional[kind] {
                target.mode = TargetMode::Monitor;
            }
        }
        has_out_of_range_value || is_emptied
    }

    /// Returns the matching rule's validation errors, each prefixed with its setting's name.
    pub(crate) fn list_validation_errors(&self) -> impl Iterator<Item = String> {
        SettingKind::ALL.into_iter().filter_map(|kind| {
            Some(format!("{kind}: {}", self.targets[kind].validation_error.as_ref()?))
        })
    }

    pub(crate) fn list_all_validation_errors(&self) -> impl Iterator<Item = String> {
        self.list_validation_errors().chain(self.inactive_rule_errors.iter().cloned())
    }

    /// Returns one description for each setting that is enforced or has a validation error.
    pub(crate) fn describe_targets(&self) -> Vec<String> {
        let cap = self.cap.map(|cap| cap.to_string());
        if let Some(reason) = self.read_only_reason {
            return [reason.into()].into_iter().chain(cap).collect();
        }
        let describe_target = |kind: SettingKind| {
            let target = if kind == SettingKind::PowerLimit {
                &self.uncapped_power_target
            } else {
                &self.targets[kind]
            };
            let suffix = match (target.mode, target.rounded_from) {
                (TargetMode::Monitor | TargetMode::Keep, _) => {
                    return target
                        .validation_error
                        .as_ref()
                        .map(|error| format!("refused {kind}: {error}"));
                }
                (TargetMode::Original, _) => " (original)".into(),
                (TargetMode::Default, _) => " (default)".into(),
                (TargetMode::Pinned, Some(requested)) => {
                    format!(" (rounded from {})", kind.format_value(requested))
                }
                (TargetMode::Pinned, None) => String::new(),
            };
            let prefix = if target.min_value.is_some() { "at most " } else { "" };
            Some(format!("{kind} {prefix}{}{suffix}", kind.format_value(target.value?)))
        };
        [SettingKind::Sm, SettingKind::Memory, SettingKind::PowerLimit]
            .into_iter()
            .filter_map(describe_target)
            .chain(cap)
            .collect()
    }
}

/// Returns the declared controls whose writes can be undone.
fn list_usable_controls(
    kind: SettingKind,
    inputs: &TargetInputs,
) -> impl Iterator<Item = ControlKind> {
    let has_value = |kind| {
        inputs.settings.direct_values[kind].and(inputs.original.direct_values[kind]).is_some()
    };
    inputs.limits.controls[kind].iter().copied().filter(move |control| match control {
        ControlKind::Value if kind == SettingKind::PowerLimit => has_value(kind),
        ControlKind::Value => SettingKind::CLOCKS.into_iter().all(has_value),
        ControlKind::Range => inputs.original.range[kind].is_some(),
        ControlKind::WriteOnlyLock => true,
    })
}

/// Returns the usable controls except `WriteOnlyLock`, because originals and defaults are unlocked
/// states.
fn list_readable_controls(kind: SettingKind, inputs: &TargetInputs) -> Vec<ControlKind> {
    list_usable_controls(kind, inputs)
        .filter(|control| *control != ControlKind::WriteOnlyLock)
        .collect()
}

fn resolve_pinned_target(
    kind: SettingKind,
    requested: Option<u32>,
    rule: &Rule,
    memory: Option<u32>,
    inputs: &TargetInputs,
) -> Result<SettingTarget, ValidationError> {
    let is_ceiling = kind == SettingKind::Sm && rule.sm_at_most.is_some();
    let mechanism = match kind {
        SettingKind::PowerLimit => ClockMechanism::Auto,
        _ if is_ceiling => ClockMechanism::Lock,
        _ => rule.mechanism,
    };
    let is_allowed = |control: &ControlKind| match mechanism {
        ClockMechanism::Auto => true,
        ClockMechanism::Application => *control == ControlKind::Value,
        ClockMechanism::Lock => *control != ControlKind::Value,
    };
    let mut controls: Vec<_> = list_usable_controls(kind, inputs).filter(is_allowed).collect();
    if controls.is_empty() {
        return Err(ValidationError::Unsupported(match mechanism {
            ClockMechanism::Application => "the driver has no application clocks",
            _ => "the driver does not report this setting",
        }));
    }
    let original_range =
        if controls == [ControlKind::Range] { inputs.original.range[kind].as_ref() } else { None };
    let mut target = find_nearest_target(kind, requested, &inputs.limits, memory, original_range)?;
    if is_ceiling && let Some(requested) = requested {
        let steps = inputs.limits.list_sm_clocks(memory).iter().copied();
        target.value = steps.filter(|step| *step <= requested).max().or(target.value);
    }
    // The default application clock is not an upper bound, because the GPU boosts above it.
    let would_boost = kind == SettingKind::Sm
        && target.value == inputs.limits.default.sm
        && target.value < inputs.limits.max.sm;
    if would_boost && controls.contains(&ControlKind::WriteOnlyLock) {
        controls = vec![ControlKind::WriteOnlyLock];
    }
    let min_value = inputs.get_sm_range().filter(|_| is_ceiling).map(|(min_mhz, _)| min_mhz);
    Ok(SettingTarget { controls, min_value, ..target })
}

/// Returns the supported value nearest to `requested`, or the maximum if `requested` is `None`.
fn find_nearest_target(
    kind: SettingKind,
    requested: Option<u32>,
    limits: &DeviceLimits,
    memory: Option<u32>,
    original_range: Option<&ClockRange>,
) -> Result<SettingTarget, ValidationError> {
    let steps: Vec<u32> = match kind {
        SettingKind::Memory => limits.supported_clocks.iter().map(|(memory, _)| *memory).collect(),
        SettingKind::Sm => limits.list_sm_clocks(memory).into(),
        SettingKind::PowerLimit => Vec::new(),
    };
    // With a `Range` control, modified bounds can hide the limits, so also use `original_range`.
    // Its maximum can exceed the rated clock, and "max" must not lower it.
    let factory_min = original_range.filter(|range| range.is_automatic()).map(|range| range.min);
    let min = steps.iter().copied().min().or(limits.min[kind]).or(factory_min).unwrap_or(1);
    let max =
        steps.iter().copied().max().or(limits.max[kind]).max(original_range.map(|range| range.max));
    let max = max.ok_or(ValidationError::Unsupported(
        "the driver reports no supported range for this setting",
    ))?;
    let requested = requested.unwrap_or(max);
    if !(min..=max).contains(&requested) {
        let [requested, min, max] = [requested, min, max].map(|value| kind.format_value(value));
        return Err(ValidationError::OutOfRange(format!(
            "{requested} is outside this GPU's range of {min} to {max}"
        )));
    }
    let continuous_value = if kind == SettingKind::PowerLimit && limits.has_integer_watts {
        (requested / MILLIWATTS_PER_WATT).max(1) * MILLIWATTS_PER_WATT
    } else {
        requested
    };
    let value = steps
        .iter()
        .copied()
        .min_by_key(|step| (step.abs_diff(requested), *step))
        .unwrap_or(continuous_value);
    if kind == SettingKind::Memory
        && value.abs_diff(requested) > requested * MAX_MEMORY_ROUNDING_PERCENT / 100
    {
        let supported: Vec<_> = steps.iter().map(u32::to_string).collect();
        return Err(ValidationError::NoNearbyValue(format!(
            "{requested} MHz is not one of this GPU's memory clocks: {} MHz",
            supported.join(", ")
        )));
    }
    Ok(SettingTarget {
        value: Some(value),
        mode: TargetMode::Pinned,
        rounded_from: (value != requested).then_some(requested),
        ..SettingTarget::default()
    })
}

/// Whether the original SM application clock is within the range that `memory_mhz` supports.
fn is_original_sm_supported(memory_mhz: Option<u32>, inputs: &TargetInputs) -> bool {
    let mut tables = inputs.limits.supported_clocks.iter();
    let table = tables.find(|(table_memory_mhz, _)| Some(*table_memory_mhz) == memory_mhz);
    table.is_none_or(|(_, sm_clocks)| {
        inputs.original.direct_values.sm <= sm_clocks.iter().copied().max()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_limits() -> DeviceLimits {
        DeviceLimits {
            supported_clocks: vec![(5001, vec![300, 900, 1500]), (405, vec![300, 600])],
            controls: PerSetting::from_fn(|_| &[ControlKind::WriteOnlyLock][..]),
            ..DeviceLimits::default()
        }
    }

    fn find_sm_target(requested: u32) -> Result<SettingTarget, ValidationError> {
        find_nearest_target(SettingKind::Sm, Some(requested), &build_limits(), Some(5001), None)
    }

    #[test]
    fn clock_in_range_rounds_to_nearest_step() {
        for requested in 300..=1500 {
            let target = find_sm_target(requested).unwrap();
            let value = target.value.unwrap();
            assert!([300, 900, 1500].contains(&value) && value.abs_diff(requested) <= 300);
            assert_eq!(target.rounded_from, (value != requested).then_some(requested));
        }
    }

    #[test]
    fn clock_out_of_range_is_rejected() {
        for requested in (1..300).chain(1501..2000) {
            assert!(find_sm_target(requested).is_err(), "expected an error for {requested} MHz");
        }
    }

    #[test]
    fn max_sm_clock_depends_on_memory_target() {
        let rule = Rule {
            sm: Some(ClockValue::Max),
            memory: Some(ClockValue::Exact(405)),
            ..Rule::default()
        };
        let inputs = TargetInputs { limits: build_limits().into(), ..TargetInputs::default() };
        let desired = DesiredState::from_run_rule(&rule, &Policy::default(), &inputs, 0);
        assert_eq!(desired.targets.sm.value, Some(600));
    }
}
