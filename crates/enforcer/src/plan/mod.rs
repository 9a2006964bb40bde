//! Plans all GPU writes from the observed state, the desired state and the journal. Has no side
//! effects.

pub(crate) mod desired;
pub(crate) mod pacing;
pub(crate) mod power_budget;
pub(crate) mod power_cap;
pub(crate) mod step;

use std::time::Duration;

use desired::SettingTarget;
use gpuwarden_device::{ControlKind, SettingKind};
use pacing::BudgetStatus;
use step::{WriteAction, WriteStep, WriteTarget, group_into_steps};

use crate::{
    DesiredState, DriftCause, EnforcementStatus, EnforcerCommand, EnforcerTask, Journal,
    JournalData, ObservedState, Policy, TargetMode,
    journal::data::{JournalEntry, PreRunState},
    observe::state::SettingView,
    policy::users,
};

/// Returns the writes to execute at `now`, and the GPU's enforcement status.
///
/// Invariant 8: every action derives from a target or a journal entry, and corrections are limited
/// by the budget.
pub(crate) fn reconcile_settings(
    observed: &ObservedState,
    desired: &DesiredState,
    journal: &Journal,
    command: &EnforcerCommand,
    now: Duration,
) -> (Vec<WriteStep>, EnforcementStatus) {
    let journal_data = &journal.data;
    let task = &command.task;
    let plan_setting = |setting: SettingView, target: &SettingTarget| {
        let is_held = observed.holds.find_blocking_hold(task, setting.kind).is_some();
        if is_held { Vec::new() } else { plan_actions(setting, target, task) }
    };
    let mut needed_actions = Vec::new();
    for clock in SettingKind::CLOCKS {
        needed_actions.extend(plan_setting(
            observed.get_setting(clock, journal_data),
            &desired.targets[clock],
        ));
    }
    let has_job_set_clocks = !matches!(task, EnforcerTask::Pin(_) | EnforcerTask::Restore(_))
        && users::has_job_set_clocks(observed, journal_data, &needed_actions);
    if has_job_set_clocks {
        needed_actions = plan_unlocks_for_job(observed, desired, journal_data, task);
    }
    let power = observed.get_setting(SettingKind::PowerLimit, journal_data);
    let cap = desired.cap.map(|cap| cap.milliwatts);
    needed_actions.extend(power_cap::plan_power_action(power, cap, |power| {
        plan_setting(power, &desired.uncapped_power_target).pop()
    }));
    let status = EnforcementStatus::evaluate_gpu(
        observed,
        desired,
        journal,
        command,
        &needed_actions,
        has_job_set_clocks,
        now,
    );

    needed_actions.retain(|action| {
        let is_safe = if action.is_undo {
            can_undo(action, observed, journal_data)
        } else {
            observed.get_write_blocker(journal).is_none()
        };
        let is_within_budget = get_action_budget_status(action, journal_data, &command.policy, now)
            == BudgetStatus::Available;
        // Invariant 4: in a restore, one failed undo does not delay other undos of the same
        // setting.
        let should_skip_backoff = action.is_undo && task.is_awaited();
        is_safe
            && is_within_budget
            && (should_skip_backoff || !observed.failures.is_backing_off(action.kind, now))
    });
    (group_into_steps(needed_actions, &observed.settings, &observed.limits), status)
}

/// Whether the undo `action` is safe. With partial limits, it is unsafe if it depends on the GPU's
/// defaults, which distinguish a reset from a write, and an owned value from a job's reset
/// (invariant 6).
fn can_undo(action: &WriteAction, observed: &ObservedState, journal_data: &JournalData) -> bool {
    let limits = &observed.limits;
    let is_application =
        action.control == ControlKind::Value && action.kind != SettingKind::PowerLimit;
    let lacks_default =
        is_application && SettingKind::CLOCKS.iter().any(|clock| limits.default[*clock].is_none());
    !limits.is_partial
        || action.control == ControlKind::WriteOnlyLock
        || (!lacks_default && journal_data.provisional_pids[action.kind].is_none())
}

/// Plans the release of owned locks that would override an application clock set by a job.
fn plan_unlocks_for_job(
    observed: &ObservedState,
    desired: &DesiredState,
    journal_data: &JournalData,
    task: &EnforcerTask,
) -> Vec<WriteAction> {
    let needs_unlock = |clock: &SettingKind| {
        desired.targets[*clock].mode != TargetMode::Keep
            && observed.holds.find_blocking_hold(task, *clock).is_none()
            && users::is_set_externally(observed, journal_data, *clock)
    };
    let clocks = SettingKind::CLOCKS.into_iter().filter(needs_unlock);
    clocks
        .filter_map(|clock| {
            plan_undo_action(
                observed.get_setting(clock, journal_data),
                ControlKind::WriteOnlyLock,
                "clock set by job",
            )
        })
        .collect()
}

/// Whether `action` reapplies a target in `last_targets`, which indicates a possible competing
/// writer.
pub(crate) fn is_correction(action: &WriteAction, journal_data: &JournalData) -> bool {
    action.policy_target.is_some() && action.policy_target == journal_data.last_targets[action.kind]
}

/// Returns the status of the budget that applies to `action`. Always `Available` unless it is a
/// correction.
pub(crate) fn get_action_budget_status(
    action: &WriteAction,
    journal_data: &JournalData,
    policy: &Policy,
    now: Duration,
) -> BudgetStatus {
    let correction_times = if action.is_cap() {
        &journal_data.cap_correction_times
    } else {
        &journal_data.correction_times
    };
    if is_correction(action, journal_data) {
        pacing::get_budget_status(correction_times, policy, now)
    } else {
        BudgetStatus::Available
    }
}

/// Selects the control for `target`. Returns `None` if the GPU has rejected all of them.
pub(crate) fn select_control(setting: SettingView, target: &SettingTarget) -> Option<ControlKind> {
    let rejected_controls = &setting.observed.failures.rejected_controls;
    let mut usable_controls = target
        .controls
        .iter()
        .copied()
        .filter(|control| !rejected_controls.contains(&(setting.kind, *control)));
    // Keep an existing fallback lock instead of retrying the preferred control.
    let is_locked = setting.find_entry(ControlKind::WriteOnlyLock).is_some();
    if is_locked && usable_controls.clone().any(|control| control == ControlKind::WriteOnlyLock) {
        return Some(ControlKind::WriteOnlyLock);
    }
    usable_controls.next()
}

fn plan_actions(
    setting: SettingView,
    target: &SettingTarget,
    task: &EnforcerTask,
) -> Vec<WriteAction> {
    let plan_undos =
        |predicate: &dyn Fn(ControlKind, &JournalEntry) -> bool, reason| -> Vec<WriteAction> {
            let controls = setting.list_controls().filter(|control| {
                setting.find_entry(*control).is_some_and(|entry| predicate(*control, entry))
            });
            controls.filter_map(|control| plan_undo_action(setting, control, reason)).collect()
        };
    if let EnforcerTask::Pin(_) = task {
        return plan_pin_action(setting, target).into_iter().collect();
    }
    // An active run holds the GPU, so any entry with a `pre_run_state` here is from an ended run.
    let stale_run_undos = plan_undos(&|_, entry| entry.pre_run_state.is_some(), "run ended");
    if target.mode == TargetMode::Monitor {
        let other_undos = plan_undos(&|_, entry| entry.pre_run_state.is_none(), "restore");
        return [stale_run_undos, other_undos].concat();
    }
    if !stale_run_undos.is_empty() {
        return stale_run_undos;
    }
    let (Some(value), TargetMode::Original | TargetMode::Default | TargetMode::Pinned) =
        (target.value, target.mode)
    else {
        return if target.mode == TargetMode::Keep {
            Vec::new()
        } else {
            plan_undos(&|_, _| true, "restore")
        };
    };

    let control = select_control(setting, target);
    match control {
        // Set the new control before undoing the old one, so that the clock is never unconstrained.
        Some(control) if !is_target_applied(setting, control, value, target) => {
            return vec![plan_set_action(setting, control, value, target)];
        }
        None if target.mode == TargetMode::Pinned => return Vec::new(),
        _ => {}
    }
    let superseded_undos = plan_undos(&|other, _| Some(other) != control, "policy");
    if superseded_undos.is_empty()
        && (target.mode != TargetMode::Original || setting.is_foreign_lock_new())
        && setting.detect_drift(target) == Some(DriftCause::ForeignLock)
    {
        return vec![WriteAction {
            policy_target: Some(value),
            ..build_action(
                setting,
                ControlKind::WriteOnlyLock,
                WriteTarget::Unlocked,
                "foreign lock",
            )
        }];
    }
    let may_have_undetected_lock = setting.observed.may_have_job_lock
        && setting
            .list_controls()
            .any(|other| other == ControlKind::WriteOnlyLock && Some(other) != control);
    if superseded_undos.is_empty()
        && target.mode != TargetMode::Original
        && setting.kind == SettingKind::Sm
        && may_have_undetected_lock
    {
        return vec![build_action(
            setting,
            ControlKind::WriteOnlyLock,
            WriteTarget::Unlocked,
            "job hold ended",
        )];
    }
    superseded_undos
}

fn build_action(
    setting: SettingView,
    control: ControlKind,
    write_target: WriteTarget,
    reason: &'static str,
) -> WriteAction {
    WriteAction {
        kind: setting.kind,
        control,
        write_target,
        entry: None,
        policy_target: None,
        is_undo: false,
        reason,
    }
}

/// Whether `control` has `value`, as a ceiling if `target` is one, and otherwise not.
fn is_target_applied(
    setting: SettingView,
    control: ControlKind,
    value: u32,
    target: &SettingTarget,
) -> bool {
    setting.has_value(control, value)
        && setting.find_entry(control).is_none_or(|entry| entry.min_value == target.min_value)
}

fn build_entry(
    setting: SettingView,
    control: ControlKind,
    value: u32,
    min_value: Option<u32>,
) -> JournalEntry {
    JournalEntry { min_value, ..JournalEntry::new(setting.kind, control, value) }
}

fn plan_set_action(
    setting: SettingView,
    control: ControlKind,
    value: u32,
    target: &SettingTarget,
) -> WriteAction {
    let reason = match (control, setting.detect_drift(target)) {
        (ControlKind::WriteOnlyLock, Some(DriftCause::LockLost)) => "lock lost",
        (ControlKind::WriteOnlyLock, Some(DriftCause::ForeignLock)) => "foreign lock",
        _ => "policy",
    };
    let original = &setting.journal_data.original;
    // Writing the original value needs no journal entry.
    let (write_target, entry) = match (control, &original.range[setting.kind]) {
        (ControlKind::Range, Some(range)) if range.get_ceiling() == value => {
            (WriteTarget::Range(range.clone()), None)
        }
        (ControlKind::Value, _) if original.direct_values[setting.kind] == Some(value) => {
            (WriteTarget::Value(value), None)
        }
        _ => (
            WriteTarget::Value(value),
            Some(build_entry(setting, control, value, target.min_value)),
        ),
    };
    let is_undo = entry.is_none() && setting.get_owned_value(control).is_some();
    WriteAction {
        entry,
        policy_target: Some(value),
        is_undo,
        ..build_action(setting, control, write_target, reason)
    }
}

fn plan_pin_action(setting: SettingView, target: &SettingTarget) -> Option<WriteAction> {
    let (TargetMode::Pinned, Some(value)) = (target.mode, target.value) else { return None };
    let control = select_control(setting, target)?;
    if is_target_applied(setting, control, value, target) {
        return None;
    }
    // Omit a journaled lock that is not confirmed as active, so that the undo does not create it.
    let owned_value =
        setting.get_owned_value(control).filter(|value| setting.has_value(control, *value));
    let existing_state = setting.find_entry(control).and_then(|entry| entry.pre_run_state.clone());
    let pre_run_state = existing_state.unwrap_or(PreRunState {
        settings: setting.observed.settings.clone(),
        owned_value,
        owned_min_value: owned_value
            .and(setting.find_entry(control))
            .and_then(|entry| entry.min_value),
    });
    let entry = JournalEntry {
        pre_run_state: Some(pre_run_state),
        ..build_entry(setting, control, value, target.min_value)
    };
    Some(WriteAction {
        entry: Some(entry),
        ..build_action(setting, control, WriteTarget::Value(value), "run")
    })
}

/// Plans the undo of an owned change, to its `pre_run_state` or else to the original.
fn plan_undo_action(
    setting: SettingView,
    control: ControlKind,
    reason: &'static str,
) -> Option<WriteAction> {
    setting.get_owned_value(control)?;
    let (baseline, owned_value, min_value) = match &setting.find_entry(control)?.pre_run_state {
        Some(state) => (&state.settings, state.owned_value, state.owned_min_value),
        None => (&setting.journal_data.original, None, None),
    };
    let write_target = match (owned_value, control) {
        (Some(value), _) => WriteTarget::Value(value),
        (None, ControlKind::Value) => WriteTarget::Value(baseline.direct_values[setting.kind]?),
        (None, ControlKind::WriteOnlyLock) => WriteTarget::Unlocked,
        (None, ControlKind::Range) => {
            let mut range = baseline.range[setting.kind].clone()?;
            // Restore the owned bounds, but preserve a performance level that was forced externally
            // since.
            if let Some(forced_range) = setting.get_range()
                && setting.is_overridden()
            {
                range = gpuwarden_device::ClockRange {
                    min: range.min,
                    max: range.max,
                    ..forced_range.clone()
                };
            }
            WriteTarget::Range(range)
        }
    };
    let entry = owned_value.map(|value| build_entry(setting, control, value, min_value));
    Some(WriteAction {
        entry,
        is_undo: true,
        ..build_action(setting, control, write_target, reason)
    })
}
