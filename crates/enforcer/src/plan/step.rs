//! The write types that `reconcile_settings` plans and `apply_step` executes.

use gpuwarden_device::{
    ClockRange, ControlKind, DeviceLimits, DeviceSettings, SettingKind, WriteOperation,
};

use crate::journal::data::JournalEntry;

/// A planned change to one control.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WriteAction {
    pub(crate) kind: SettingKind,
    pub(crate) control: ControlKind,
    pub(crate) write_target: WriteTarget,
    /// The control's journal entry after the write. `None` if no owned change remains.
    pub(crate) entry: Option<JournalEntry>,
    /// The policy's target value that this action enforces.
    pub(crate) policy_target: Option<u32>,
    /// Whether the action undoes a change recorded in the journal.
    pub(crate) is_undo: bool,
    pub(crate) reason: &'static str,
}

impl WriteAction {
    pub(crate) fn is_cap(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.uncapped_limit.is_some())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WriteTarget {
    Value(u32),
    Range(ClockRange),
    Unlocked,
}

impl WriteTarget {
    /// Returns the expected read-back value, or `None` for an unlock.
    pub(crate) fn get_value(&self) -> Option<u32> {
        match self {
            Self::Value(value) => Some(*value),
            Self::Range(range) => Some(range.get_ceiling()),
            Self::Unlocked => None,
        }
    }
}

/// One driver write and the actions that it implements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WriteStep {
    pub(crate) write: WriteOperation,
    pub(crate) actions: Vec<WriteAction>,
}

/// Groups `actions` into driver writes. Both application clocks share one write, in which a clock
/// without an action keeps its value from `settings`.
pub(crate) fn group_into_steps(
    actions: Vec<WriteAction>,
    settings: &DeviceSettings,
    limits: &DeviceLimits,
) -> Vec<WriteStep> {
    let (application_clock_actions, other_actions): (Vec<_>, Vec<_>) =
        actions.into_iter().partition(|action| {
            action.control == ControlKind::Value && action.kind != SettingKind::PowerLimit
        });
    let mut steps = Vec::new();
    let mut clocks = settings.direct_values;
    for action in &application_clock_actions {
        clocks[action.kind] = action.write_target.get_value();
    }
    if let (Some(sm), Some(memory)) = (clocks.sm, clocks.memory)
        && !application_clock_actions.is_empty()
    {
        // Writing the default values would leave automatic boost off; a reset does not.
        let is_default =
            SettingKind::CLOCKS.iter().all(|kind| clocks[*kind] == limits.default[*kind]);
        let write = if is_default {
            WriteOperation::ResetApplication
        } else {
            WriteOperation::Application { sm, memory }
        };
        steps.push(WriteStep { write, actions: application_clock_actions });
    }
    for action in other_actions {
        let write = match (action.kind, action.write_target.clone()) {
            (SettingKind::PowerLimit, WriteTarget::Value(milliwatts)) => {
                WriteOperation::PowerLimit { milliwatts }
            }
            (SettingKind::Sm, WriteTarget::Value(max_mhz))
                if let Some(min_mhz) = action.entry.as_ref().and_then(|entry| entry.min_value) =>
            {
                WriteOperation::SmCeiling { min_mhz, max_mhz }
            }
            (clock, WriteTarget::Value(mhz)) => WriteOperation::Lock { clock, mhz },
            (clock, WriteTarget::Range(range)) => {
                WriteOperation::Unlock { clock, restore_range: Some(range) }
            }
            (clock, WriteTarget::Unlocked) => WriteOperation::Unlock { clock, restore_range: None },
        };
        steps.push(WriteStep { write, actions: vec![action] });
    }
    steps
}
