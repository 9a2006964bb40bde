//! Which tasks may write, and which holds block them.

use EnforcerTask::{Blocked, Enforce, Monitor, Pin, ReadOnly, Restore};
use gpuwarden_device::SettingKind;

use crate::{
    ActiveHolds, EnforcerCommand, EnforcerTask, ExitAction, Hold, HoldScope, Mode, Policy,
    RestoreTrigger,
};

#[test]
fn write_permission_depends_on_task_and_mode() {
    // The columns are the task, and whether it writes with the mode `on` and `dry-run`.
    for (task, expected) in [
        (Monitor, [false, false]),
        (ReadOnly, [false, false]),
        (Blocked("no lock".into()), [false, false]),
        (Enforce, [true, false]),
        (Pin(Default::default()), [true, false]),
        (Restore(RestoreTrigger::Command), [true, false]),
        (Restore(RestoreTrigger::Run), [true, false]),
        (Restore(RestoreTrigger::ModeChange), [true, true]),
        (Restore(RestoreTrigger::Exit), [true, true]),
    ] {
        let actual = [Mode::On, Mode::DryRun].map(|mode| {
            let policy = Policy { mode, ..Policy::default() }.into();
            EnforcerCommand { policy, task: task.clone() }.can_write()
        });
        assert_eq!(actual, expected, "{task:?}");
    }
}

#[test]
fn exit_task_depends_on_task_and_exit_action() {
    for (task, on_exit, expected) in [
        (Enforce, ExitAction::Restore, Restore(RestoreTrigger::Exit)),
        (Enforce, ExitAction::Keep, Monitor),
        (Restore(RestoreTrigger::ModeChange), ExitAction::Keep, Restore(RestoreTrigger::Exit)),
        (Monitor, ExitAction::Restore, Monitor),
        (Blocked("no lock".into()), ExitAction::Restore, Monitor),
    ] {
        let command =
            EnforcerCommand { policy: Policy { on_exit, ..Policy::default() }.into(), task };
        assert_eq!(command.to_exit_command().task, expected, "{command:?}");
    }
}

#[test]
fn blocking_depends_on_task_and_hold() {
    let timed_hold = Hold::Timed { owner: String::new(), scope: HoldScope::All };
    let holds = [timed_hold, Hold::Run, Hold::Unreadable(String::new())];
    for (task, expected) in [
        (Enforce, [true, true, true]),
        (Restore(RestoreTrigger::Exit), [true, true, false]),
        (Restore(RestoreTrigger::Command), [false, true, false]),
        (Restore(RestoreTrigger::Run), [false, false, false]),
        (Pin(Default::default()), [false, false, false]),
    ] {
        assert_eq!(holds.each_ref().map(|hold| task.is_blocked_by(hold)), expected, "{task:?}");
    }
}

#[test]
fn hold_covers_only_its_scope() {
    for (scope, expected) in [
        (HoldScope::All, [true, true, true]),
        (HoldScope::Clocks, [true, true, false]),
        (HoldScope::Power, [false, false, true]),
    ] {
        let holds = ActiveHolds(vec![Hold::Timed { owner: String::new(), scope }]);
        let kinds = [SettingKind::Sm, SettingKind::Memory, SettingKind::PowerLimit];
        assert_eq!(kinds.map(|kind| holds.covers_setting(kind)), expected, "{scope}");
    }
}
