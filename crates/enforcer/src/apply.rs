//! Executes a planned write: journals the intent, writes, reads back, journals the result and logs
//! it. No other module writes to a GPU.

use gpuwarden_device::{ControlKind, Error, SettingKind};

use crate::{
    Device, JournalData, ObservedState,
    journal::{JournalGuard, data::JournalEntry},
    observe::{originals, state::SettingView},
    plan::step::{WriteAction, WriteStep, WriteTarget, group_into_steps},
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum WriteFailure {
    #[error("{0}")]
    Journal(String),
    #[error("{0}{hint}", hint = if *.0 == Error::PermissionDenied { "; requires root with CAP_SYS_ADMIN" } else { "" })]
    Driver(Error),
    #[error("the driver accepted the write, but the setting is unchanged")]
    Ignored(Vec<SettingKind>),
    #[error("the setting reads back as {0}")]
    ReadBackMismatch(String),
}

/// The observed effect of a write on one control.
#[derive(Clone, Copy, Debug, PartialEq)]
enum WriteEffect {
    Applied,
    Unchanged,
    /// The setting changed to this value, which differs from the requested one.
    OtherValue(u32),
    /// The GPU does not support this lock, so no owned lock can exist.
    LockUnsupported,
    Unknown,
}

/// Executes `step` and updates `observed`, which must have been read under the `journal` guard.
///
/// Invariant 2: the intent is stored first, and only a read-back or a completed write replaces it.
/// Invariant 4: an undo proceeds even if the journal cannot be saved. The exception is an undo to a
/// value of the service when `is_stale_run_cleanup` is true, because the service may have released
/// that value since.
/// Invariant 8: the write is read back, and rolled back if it was partially applied.
pub(crate) fn apply_step(
    step: &WriteStep,
    journal: &mut JournalGuard,
    observed: &mut ObservedState,
    device: &mut dyn Device,
    is_stale_run_cleanup: bool,
) -> Result<(), WriteFailure> {
    let previous_data = journal.data.clone();
    let before = observed.clone();
    for action in &step.actions {
        record_intent(journal.data_mut(), action, &before);
    }
    let needs_journal =
        |action: &WriteAction| !action.is_undo || (is_stale_run_cleanup && action.entry.is_some());
    if let Err(error) = journal.save_data()
        && step.actions.iter().any(needs_journal)
    {
        *journal.data_mut() = previous_data;
        return Err(WriteFailure::Journal(error));
    }

    let write_result = device.write_setting(&step.write);
    let mut effects =
        read_effects(step, &write_result, journal.data_mut(), &before, observed, device);
    let has_changed = effects
        .iter()
        .any(|effect| matches!(effect, WriteEffect::Applied | WriteEffect::OtherValue(_)));
    let is_complete = effects.iter().all(|effect| *effect == WriteEffect::Applied);
    if write_result.is_err()
        && has_changed
        && !is_complete
        && !step.actions.iter().any(|action| action.is_undo)
    {
        roll_back_step(step, &before, observed, device);
        effects = read_effects(step, &write_result, journal.data_mut(), &before, observed, device);
    }
    for (action, effect) in step.actions.iter().zip(&effects) {
        let has_read_back = observed.read_error.is_none();
        record_effect(journal.data_mut(), action, *effect, has_read_back, &previous_data);
        if action.control == ControlKind::WriteOnlyLock && *effect == WriteEffect::Applied {
            observed.lock_detectors[action.kind].record_write(action.write_target.get_value());
        }
        if (action.kind, action.control) == (SettingKind::Sm, ControlKind::WriteOnlyLock)
            && matches!(effect, WriteEffect::Applied | WriteEffect::LockUnsupported)
        {
            observed.may_have_job_lock = false;
        }
    }

    let outcome =
        write_result.map_err(WriteFailure::Driver).and_then(|()| check_effects(step, &effects));
    let journal_data = journal.data_mut();
    match outcome {
        Ok(()) => journal_data.successful_write_count += 1,
        Err(_) => journal_data.failed_write_count += 1,
    }
    let old_values = describe_step_values(step, &before, &previous_data);
    let new_values = describe_step_values(step, observed, journal_data);
    let gpu = journal_data.gpu.to_string();
    let reason = step.actions[0].reason;
    let write = &step.write;
    match &outcome {
        Ok(()) => {
            tracing::info!(%gpu, before = old_values, after = new_values, why = reason, result = "ok", "{write}")
        }
        Err(failure) => {
            tracing::warn!(%gpu, before = old_values, after = new_values, why = reason, result = failure.to_string(), "{write}")
        }
    }
    // The stored intent already covers this write, so a failure here loses only counts.
    if let Err(error) = journal.save_data() {
        tracing::warn!(%gpu, "{error}");
    }
    outcome
}

fn record_intent(journal_data: &mut JournalData, action: &WriteAction, before: &ObservedState) {
    let WriteAction { kind, control, .. } = *action;
    let Some(entry) = &action.entry else { return };
    // Recapture a provisional original now, because the write overwrites it.
    if journal_data.provisional_pids[kind].is_some() {
        originals::recapture_original(journal_data, before, kind);
    }
    let setting = before.get_setting(kind, journal_data);
    let mut replaced_value = setting.get_owned_value(control);
    // A range write is not atomic, so a crash can leave the range modified with the same ceiling.
    if control == ControlKind::Range
        && setting.get_range() == journal_data.original.range[kind].as_ref()
    {
        replaced_value = replaced_value.or(setting.get_read_back_value(control));
    }
    // Keep the existing `pre_run_state` until the run's change is confirmed to be undone.
    let existing_pre_run_state = replaced_value
        .and(setting.find_entry(control))
        .and_then(|entry| entry.pre_run_state.clone());
    let pre_run_state = entry.pre_run_state.clone().or(existing_pre_run_state);
    // An attempted lock with no read-back must not be recorded as accepted.
    let is_unreadable =
        control == ControlKind::WriteOnlyLock && !journal_data.range_shows_lock[kind];
    if is_unreadable && !setting.find_entry(control).is_some_and(JournalEntry::is_accepted) {
        replaced_value = None;
    }
    journal_data.set_entry(
        kind,
        control,
        Some(JournalEntry { is_verified: false, replaced_value, pre_run_state, ..entry.clone() }),
    );
}

fn read_effects(
    step: &WriteStep,
    write_result: &Result<(), Error>,
    journal_data: &mut JournalData,
    before: &ObservedState,
    after: &mut ObservedState,
    device: &mut dyn Device,
) -> Vec<WriteEffect> {
    match write_result {
        Err(error) if error.is_fatal() => after.read_error = Some(error.to_string()),
        // The result can be dropped, because a fatal error recurs on the next read.
        _ => drop(after.read_settings(device, journal_data, true)),
    }
    let mut effects = Vec::new();
    for action in &step.actions {
        let get_ceiling = |observed: &ObservedState| {
            observed.get_setting(action.kind, journal_data).get_range().map(|range| range.max)
        };
        let old_ceiling = get_ceiling(before);
        let new_ceiling = get_ceiling(after);
        if action.control == ControlKind::WriteOnlyLock
            && old_ceiling.is_some()
            && new_ceiling != old_ceiling
            && new_ceiling.is_some()
            && new_ceiling == action.write_target.get_value()
        {
            journal_data.range_shows_lock[action.kind] = true;
        }
        effects.push(classify_effect(
            action,
            write_result,
            before.get_setting(action.kind, journal_data),
            after.get_setting(action.kind, journal_data),
        ));
    }
    effects
}

fn classify_effect(
    action: &WriteAction,
    write_result: &Result<(), Error>,
    before: SettingView,
    after: SettingView,
) -> WriteEffect {
    let control = action.control;
    let is_release = action.is_undo || action.write_target == WriteTarget::Unlocked;
    // A previously accepted lock may still be active, even if the driver now returns `Unsupported`.
    let was_locked = after
        .find_entry(control)
        .is_some_and(|entry| entry.is_accepted() || after.get_read_back_value(control).is_some());
    let is_unsupported =
        control == ControlKind::WriteOnlyLock && *write_result == Err(Error::Unsupported);
    if is_unsupported && is_release && !was_locked {
        return WriteEffect::LockUnsupported;
    }
    let Some(read_back_value) = after.get_read_back_value(control) else {
        return match write_result {
            Ok(()) if control == ControlKind::WriteOnlyLock => WriteEffect::Applied,
            Err(Error::Unsupported | Error::PermissionDenied) => WriteEffect::Unchanged,
            _ => WriteEffect::Unknown,
        };
    };
    let has_changed = match control {
        ControlKind::Value => before.get_read_back_value(control) != Some(read_back_value),
        ControlKind::Range | ControlKind::WriteOnlyLock => before.get_range() != after.get_range(),
    };
    let is_applied = match (&action.write_target, write_result) {
        // A range that reflects locks must change on unlock, unless it was already at the original
        // ceiling.
        (WriteTarget::Unlocked, _) => {
            has_changed
                || (write_result.is_ok()
                    && Some(read_back_value)
                        >= after.journal_data.original.get_ceiling(action.kind))
        }
        (WriteTarget::Range(range), Err(_)) => after.get_range() == Some(range),
        (WriteTarget::Value(_), Err(_)) if control == ControlKind::Range => false,
        (write_target, _) => {
            Some(read_back_value) == write_target.get_value()
                && (has_changed || write_result.is_ok())
        }
    };
    match (is_applied, has_changed) {
        (true, _) => WriteEffect::Applied,
        (false, true) => WriteEffect::OtherValue(read_back_value),
        (false, false) => WriteEffect::Unchanged,
    }
}

/// Writes back the values in `before`. The caller verifies the result with a read-back.
fn roll_back_step(
    step: &WriteStep,
    before: &ObservedState,
    after: &ObservedState,
    device: &mut dyn Device,
) {
    let previous_settings = &before.settings;
    let build_reverse_action = |action: &WriteAction| {
        let write_target = match action.control {
            ControlKind::Value => WriteTarget::Value(previous_settings.direct_values[action.kind]?),
            ControlKind::Range => WriteTarget::Range(previous_settings.range[action.kind].clone()?),
            ControlKind::WriteOnlyLock => return None,
        };
        Some(WriteAction { write_target, ..action.clone() })
    };
    for step in group_into_steps(
        step.actions.iter().filter_map(build_reverse_action).collect(),
        &after.settings,
        &after.limits,
    ) {
        let result = device.write_setting(&step.write);
        tracing::warn!(?result, "rolling back a partially applied write: {}", step.write);
    }
}

fn record_effect(
    journal_data: &mut JournalData,
    action: &WriteAction,
    effect: WriteEffect,
    has_read_back: bool,
    previous_data: &JournalData,
) {
    let WriteAction { kind, control, .. } = *action;
    // Undoing one control keeps `last_targets` if another control of the setting still has an
    // entry.
    let has_other_entry = journal_data
        .entries
        .iter()
        .any(|entry| entry.kind == kind && entry.control_kind != control.into());
    if effect == WriteEffect::Applied
        && (action.policy_target.is_some() || (action.entry.is_none() && !has_other_entry))
    {
        journal_data.last_targets[kind] = action.policy_target;
    }
    let entry = match effect {
        WriteEffect::Applied if has_read_back => action.entry.clone(),
        // The driver may have ignored the lock, so the previous value remains owned if it reads
        // back.
        WriteEffect::Applied => {
            let replaced_value =
                journal_data.find_entry(kind, control).and_then(|intent| intent.replaced_value);
            action.entry.clone().map(|entry| JournalEntry { replaced_value, ..entry })
        }
        WriteEffect::Unchanged => previous_data.find_entry(kind, control).cloned(),
        // Journal the value that the driver applied, so that it is undone later.
        WriteEffect::OtherValue(value) => {
            let new_entry = JournalEntry::new(kind, control, value);
            let intent = journal_data.find_entry(kind, control).unwrap_or(&new_entry).clone();
            Some(JournalEntry {
                pre_run_state: intent.pre_run_state,
                uncapped_limit: intent.uncapped_limit,
                ..new_entry
            })
        }
        WriteEffect::LockUnsupported => None,
        WriteEffect::Unknown => return,
    };
    journal_data.set_entry(kind, control, entry);
}

fn check_effects(step: &WriteStep, effects: &[WriteEffect]) -> Result<(), WriteFailure> {
    let mut ignored_kinds = Vec::new();
    for (action, effect) in step.actions.iter().zip(effects) {
        match effect {
            WriteEffect::Applied | WriteEffect::LockUnsupported => {}
            WriteEffect::Unchanged => ignored_kinds.push(action.kind),
            WriteEffect::OtherValue(value) => {
                return Err(WriteFailure::ReadBackMismatch(action.kind.format_value(*value)));
            }
            WriteEffect::Unknown => return Err(WriteFailure::ReadBackMismatch("unknown".into())),
        }
    }
    if ignored_kinds.is_empty() { Ok(()) } else { Err(WriteFailure::Ignored(ignored_kinds)) }
}

fn describe_step_values(
    step: &WriteStep,
    observed: &ObservedState,
    journal_data: &JournalData,
) -> String {
    let describe_action = |action: &WriteAction| {
        let kind = action.kind;
        let setting = observed.get_setting(action.kind, journal_data);
        let value = match action.control {
            ControlKind::Value => setting.get_read_back_value(ControlKind::Value),
            _ => setting.get_applied_value().map(|(value, _)| value),
        };
        format!("{kind} {}", value.map_or("unknown".into(), |value| kind.format_value(value)))
    };
    step.actions.iter().map(describe_action).collect::<Vec<_>>().join(", ")
}
