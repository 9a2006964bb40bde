//! Captures a GPU's original settings, and recaptures the provisional ones.

use gpuwarden_device::{ClockRange, ControlKind, DeviceSettings, GpuIdentity, SettingKind};

use crate::{JournalData, ObservedState};

/// Invariant 1: a value that this driver version reported before, and that `settings` lacks,
/// indicates a failed read.
pub(crate) fn has_missing_setting(
    journal_data: &JournalData,
    gpu: &GpuIdentity,
    settings: &DeviceSettings,
) -> bool {
    let is_missing = |kind: SettingKind| {
        journal_data.original.direct_values[kind].is_some()
            && settings.direct_values[kind].is_none()
    };
    journal_data.read_driver_version.as_ref() == Some(&gpu.driver_version)
        && SettingKind::ALL.into_iter().any(is_missing)
}

/// Whether `update_originals` needs the GPU's process list, which is expensive to read.
pub(crate) fn needs_process_list(journal_data: &JournalData, observed: &ObservedState) -> bool {
    SettingKind::ALL.into_iter().any(|kind| {
        let is_new = journal_data.original.get_comparable_value(&observed.settings, kind).is_none();
        journal_data.provisional_pids[kind].is_some() || (is_new && is_non_default(observed, kind))
    })
}

/// Captures each missing original. `pids` are the processes on the GPU.
///
/// Invariant 6: a non-default original that was captured during a hold or while a process used the
/// GPU is provisional. It is recaptured after the hold and those processes end.
pub(crate) fn update_originals(
    journal_data: &mut JournalData,
    observed: &ObservedState,
    gpu: &GpuIdentity,
    pids: &[u32],
) {
    journal_data.gpu = gpu.clone();
    journal_data.read_driver_version = Some(gpu.driver_version.clone());
    for kind in SettingKind::ALL {
        // Only a driver change can remove a control, and loading the new driver reverted the owned
        // change.
        if observed.settings.direct_values[kind].is_none()
            && journal_data.original.direct_values[kind].take().is_some()
        {
            journal_data.set_entry(kind, ControlKind::Value, None);
        }
        if journal_data.provisional_pids[kind].is_some()
            && is_owned(journal_data, observed, kind)
            && recapture_original(journal_data, observed, kind)
        {
            journal_data.provisional_pids[kind] = None;
        }
        match &mut journal_data.provisional_pids[kind] {
            Some(_) if observed.is_externally_managed(kind) => {}
            // Keep the original provisional for one more read, because a job's clean-up runs after
            // its exit.
            Some(provisional_pids) if !provisional_pids.is_empty() => {
                provisional_pids.retain(|pid| pids.contains(pid))
            }
            Some(_) => {
                journal_data.provisional_pids[kind] = None;
                if recapture_original(journal_data, observed, kind) {
                    mark_provisional_if_in_use(journal_data, observed, kind, pids);
                }
            }
            None => {}
        }
        if journal_data.entries.iter().all(|entry| entry.kind != kind) {
            let original = &mut journal_data.original;
            let settings = &observed.settings;
            let is_new = original.get_comparable_value(settings, kind).is_none();
            original.direct_values[kind] =
                original.direct_values[kind].or(settings.direct_values[kind]);
            if original.range[kind].is_none() {
                original.range[kind] = settings.range[kind].clone();
            }
            if is_new {
                mark_provisional_if_in_use(journal_data, observed, kind, pids);
            }
        }
    }
}

/// Stores the current value as the original, unless it is owned. Returns whether it was stored.
///
/// An owned value is also stored if it equals the factory default, because it is indistinguishable
/// from a job's reset.
pub(crate) fn recapture_original(
    journal_data: &mut JournalData,
    observed: &ObservedState,
    kind: SettingKind,
) -> bool {
    let settings = &observed.settings;
    let has_range = observed.limits.has_control(kind, ControlKind::Range);
    let is_factory_default = !is_non_default(observed, kind)
        && (!has_range || settings.range[kind].as_ref().is_some_and(ClockRange::is_automatic));
    if is_owned(journal_data, observed, kind) && !is_factory_default {
        return false;
    }
    let may_show_owned_lock =
        !has_range && journal_data.find_entry(kind, ControlKind::WriteOnlyLock).is_some();
    if settings.range[kind].is_some() && !may_show_owned_lock {
        journal_data.original.range[kind] = settings.range[kind].clone();
    }
    journal_data.original.direct_values[kind] = settings.direct_values[kind];
    true
}

/// Whether the setting has an owned value. A `WriteOnlyLock` is excluded, because it does not
/// modify the underlying value.
fn is_owned(journal_data: &JournalData, observed: &ObservedState, kind: SettingKind) -> bool {
    let setting = observed.get_setting(kind, journal_data);
    setting.list_controls().any(|control| {
        control != ControlKind::WriteOnlyLock && setting.get_owned_value(control).is_some()
    })
}

fn mark_provisional_if_in_use(
    journal_data: &mut JournalData,
    observed: &ObservedState,
    kind: SettingKind,
    pids: &[u32],
) {
    let is_in_use = observed.is_externally_managed(kind) || !pids.is_empty();
    if is_in_use && is_non_default(observed, kind) {
        journal_data.provisional_pids[kind] = Some(pids.to_vec());
    }
}

fn is_non_default(observed: &ObservedState, kind: SettingKind) -> bool {
    let settings = &observed.settings;
    let default = observed.limits.default[kind].or(observed.limits.max[kind]);
    let is_forced = settings.range[kind].as_ref().is_some_and(|range| range.is_forced);
    is_forced || settings.get_value(kind).is_some_and(|value| Some(value) != default)
}
