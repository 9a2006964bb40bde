//! Power caps. A cap takes precedence over every other source of the power limit:
//! `reconcile_settings` plans the uncapped limit, and this module clamps the result.

use gpuwarden_device::{ControlKind, SettingKind};

use super::{
    desired::ValidationError,
    step::{WriteAction, WriteTarget},
};
use crate::{
    CapValue, Policy, TargetInputs,
    journal::data::{ActiveCap, JournalEntry, UncappedLimit},
    observe::state::SettingView,
};

const POWER_LIMIT: SettingKind = SettingKind::PowerLimit;
pub(super) const MILLIWATTS_PER_WATT: u32 = 1000;

/// Returns the lowest and highest power limit in milliwatts, or `None` if it cannot be written.
pub(crate) fn get_power_range(inputs: &TargetInputs) -> Option<(u32, u32)> {
    let limits = &inputs.limits;
    let original = inputs.original.direct_values.power_limit?;
    let is_writable = limits.read_only_reason.or(limits.unsupported_reasons.power_limit).is_none();
    let min_limit = limits.min.power_limit.unwrap_or(MILLIWATTS_PER_WATT);
    is_writable.then_some((min_limit, limits.max.power_limit.unwrap_or(original)))
}

/// Returns the lowest cap in `policy` that applies to the GPU at `now`, in Unix seconds.
pub(crate) fn find_lowest_cap(
    policy: &Policy,
    inputs: &TargetInputs,
    now: u64,
) -> Result<Option<ActiveCap>, ValidationError> {
    let limits = &inputs.limits;
    let mut caps = Vec::new();
    for cap in policy.find_active_caps(&inputs.gpu, now) {
        let (min_limit, _) = get_power_range(inputs)
            .ok_or(ValidationError::Unsupported("this GPU's power limit cannot be capped"))?;
        let max_limit = limits.max.power_limit.max(cap.node_max_milliwatts).unwrap_or(u32::MAX);
        let milliwatts = match cap.at_most {
            CapValue::Milliwatts(requested) if requested > max_limit.saturating_mul(2) => {
                let [requested, max_limit] =
                    [requested, max_limit].map(|value| POWER_LIMIT.format_value(value));
                return Err(ValidationError::OutOfRange(format!(
                    "the cap of {requested} is over twice the matching GPUs' highest limit of {max_limit}; at_most applies to each GPU"
                )));
            }
            CapValue::Milliwatts(requested) if requested < min_limit => {
                let [requested, min_limit] =
                    [requested, min_limit].map(|value| POWER_LIMIT.format_value(value));
                return Err(ValidationError::OutOfRange(format!(
                    "the cap of {requested} is below this GPU's lowest limit of {min_limit}"
                )));
            }
            CapValue::Milliwatts(requested) => requested,
            CapValue::Total(total) if u64::from(total) < cap.node_min_milliwatts => {
                return Err(ValidationError::OutOfRange(format!(
                    "total_at_most of {} is below the sum of the matching GPUs' lowest limits, {} W",
                    POWER_LIMIT.format_value(total),
                    cap.node_min_milliwatts as f64 / f64::from(MILLIWATTS_PER_WATT)
                )));
            }
            // Until the total has been divided, the limit must not rise.
            CapValue::Total(_) => {
                let share = cap.division.caps.get(&inputs.gpu.get_key()).copied();
                share.or(inputs.settings.direct_values.power_limit).unwrap_or(u32::MAX)
            }
            CapValue::Percent(percent) => {
                let default = limits.default.power_limit;
                let default = default.ok_or(ValidationError::Unsupported(
                    "the driver reports no default power limit, which a percentage cap requires",
                ))?;
                (f64::from(default) * percent / 100.0) as u32
            }
        };
        // Round down to whole watts, because some drivers truncate the value.
        caps.push(ActiveCap {
            milliwatts: (milliwatts / MILLIWATTS_PER_WATT * MILLIWATTS_PER_WATT).max(min_limit),
            end_unix_seconds: cap.until,
        });
    }
    Ok(caps
        .into_iter()
        .min_by_key(|cap| (cap.milliwatts, u64::MAX - cap.end_unix_seconds.unwrap_or(u64::MAX))))
}

/// Plans the power limit write under `cap`, in milliwatts. `plan_uncapped` returns the action that
/// would apply without a cap.
pub(crate) fn plan_power_action(
    setting: SettingView,
    cap: Option<u32>,
    plan_uncapped: impl FnOnce(SettingView) -> Option<WriteAction>,
) -> Option<WriteAction> {
    let entry =
        setting.get_owned_value(ControlKind::Value).and(setting.find_entry(ControlKind::Value));
    let uncapped_limit = entry.and_then(|entry| entry.uncapped_limit);
    if cap.is_none() && uncapped_limit.is_none() {
        return plan_uncapped(setting);
    }
    let Some(current_limit) = setting.get_read_back_value(ControlKind::Value) else {
        return plan_uncapped(setting);
    };

    let mut observed = setting.observed.clone();
    let mut journal_data = setting.journal_data.clone();
    let mut value =
        uncapped_limit.map_or(current_limit, |uncapped_limit| uncapped_limit.milliwatts);
    let owned_entry = if uncapped_limit.is_none_or(|uncapped_limit| uncapped_limit.is_owned) {
        entry
    } else {
        None
    };
    let mut uncapped_entry = owned_entry.map(|entry| JournalEntry {
        value,
        is_verified: true,
        replaced_value: None,
        uncapped_limit: None,
        ..entry.clone()
    });
    observed.settings.direct_values.power_limit = Some(value);
    journal_data.set_entry(POWER_LIMIT, ControlKind::Value, uncapped_entry.clone());
    let planned_action = plan_uncapped(observed.get_setting(POWER_LIMIT, &journal_data));
    if let Some(planned_action) = &planned_action {
        value = planned_action.write_target.get_value()?;
        uncapped_entry = planned_action.entry.clone();
    }

    let is_undo = uncapped_limit.is_some()
        && planned_action.as_ref().is_none_or(|planned_action| planned_action.is_undo);
    let build_action = |value, entry, policy_target, is_undo, reason| WriteAction {
        kind: POWER_LIMIT,
        control: ControlKind::Value,
        write_target: WriteTarget::Value(value),
        entry,
        policy_target,
        is_undo,
        reason,
    };
    let Some(cap) = cap.filter(|cap| *cap < value) else {
        if uncapped_limit.is_none() {
            return planned_action;
        }
        let policy_target = uncapped_entry
            .as_ref()
            .filter(|uncapped_entry| uncapped_entry.pre_run_state.is_none())
            .map(|_| value);
        return Some(build_action(
            value,
            uncapped_entry,
            policy_target,
            is_undo,
            "power cap removed",
        ));
    };
    let capped_entry = JournalEntry {
        uncapped_limit: Some(UncappedLimit {
            milliwatts: value,
            is_owned: uncapped_entry.is_some(),
        }),
        pre_run_state: uncapped_entry.and_then(|uncapped_entry| uncapped_entry.pre_run_state),
        ..JournalEntry::new(POWER_LIMIT, ControlKind::Value, cap)
    };
    if current_limit != cap {
        Some(build_action(cap, Some(capped_entry), Some(cap), false, "power cap"))
    } else if entry != Some(&capped_entry) {
        // The cap is already applied, and only the entry's uncapped state has changed.
        Some(build_action(cap, Some(capped_entry), None, is_undo, "power cap"))
    } else {
        None
    }
}
