//! The test oracle: checks each write's effect on the hardware against the operator's
//! configuration. It never reads the journal.

use std::collections::{BTreeMap, BTreeSet};

use gpuwarden_backends::sim::SimGpu;
use gpuwarden_device::{DeviceLimits, SettingKind};
use gpuwarden_enforcer::{CapValue, ClockValue, GpuUsers, Policy, Rule};

use crate::{
    hardware::{HardwareState, SettingSlot, SlotValue},
    scenario::TENANT_NAMESPACE,
};

/// The SM clock that a job sets. No other writer uses this value.
pub const JOB_SM_CLOCK_MHZ: u32 = 600;

/// The writes that the operator's configuration or command permits the current process.
#[derive(Clone, Debug, Default)]
pub enum WritePermission {
    #[default]
    Denied,
    /// The process may revert changes that gpuwarden made.
    Undo,
    /// The process started with an empty config file. It enforces originals, and must not revert
    /// gpuwarden's changes.
    EmptyFile,
    /// The process started with a rejected rule or lacks the GPU's limits. It may only revert a
    /// `run`'s changes.
    RejectedRule,
    Policy(Policy),
    Run(Rule),
}

#[derive(Default)]
pub struct Oracle {
    permission: WritePermission,
    /// Every value that a rule has requested. An identical external value is indistinguishable from
    /// one that gpuwarden wrote.
    requested_values: BTreeSet<(SettingKind, u32)>,
    /// The slots whose current value gpuwarden wrote.
    owned_slots: BTreeSet<SettingSlot>,
    /// The locks that gpuwarden may have set and has not released, even if since overwritten.
    unreleased_locks: BTreeSet<SettingSlot>,
    /// The slots that a run has changed.
    run_slots: BTreeSet<SettingSlot>,
    /// Every value that external writers have set in each slot.
    external_values: BTreeMap<SettingSlot, Vec<SlotValue>>,
    pub has_job_ended: bool,
    /// Every power cap that a policy has had.
    pub known_caps_milliwatts: BTreeSet<u32>,
    /// The rule that currently applies under `permission`.
    rule: Option<Rule>,
    cap_milliwatts: Option<u32>,
    is_rule_unknown: bool,
}

/// Returns the rule of `policy` that matches `users`, computed independently of the product's
/// matching code.
pub fn find_expected_rule<'a>(policy: &'a Policy, users: &GpuUsers) -> Option<&'a Rule> {
    let is_tenant_only = users.job_ids.is_empty()
        && users
            .pods
            .as_ref()
            .is_some_and(|pods| pods.len() == 1 && pods[0].namespace == TENANT_NAMESPACE);
    policy.rules.iter().find(|rule| rule.selector.namespace.is_none() || is_tenant_only)
}

pub fn find_expected_cap(policy: &Policy, now: u64) -> Option<u32> {
    let caps = policy.power_caps.iter().filter(|cap| cap.until.is_none_or(|until| now < until));
    caps.filter_map(
        |cap| if let CapValue::Milliwatts(value) = cap.at_most { Some(value) } else { None },
    )
    .min()
}

impl Oracle {
    pub fn grant_permission(
        &mut self,
        permission: WritePermission,
        limits: &DeviceLimits,
        users: &GpuUsers,
        now: u64,
    ) {
        (self.rule, self.cap_milliwatts, self.is_rule_unknown) = match &permission {
            WritePermission::Policy(policy) => {
                let has_pod_selector =
                    policy.rules.iter().any(|rule| rule.selector.namespace.is_some());
                (
                    find_expected_rule(policy, users).cloned(),
                    find_expected_cap(policy, now),
                    has_pod_selector && users.pods.is_none(),
                )
            }
            WritePermission::Run(rule) => (Some(rule.clone()), None, false),
            _ => (None, None, false),
        };
        // Under a cap, a run's write may leave the power limit unchanged, so record the slot here.
        if matches!(&permission, WritePermission::Run(rule) if rule.power_limit_watts.is_some()) {
            self.run_slots.insert(SettingSlot::Value(SettingKind::PowerLimit));
        }
        if let Some(rule) = &self.rule {
            for kind in SettingKind::ALL {
                let value = match rule.get_value(kind) {
                    Some(ClockValue::Exact(value)) => Some(value),
                    Some(ClockValue::Max | ClockValue::Default) => limits.max[kind],
                    _ => None,
                };
                self.requested_values.extend(value.map(|value| (kind, value)));
            }
        }
        self.permission = permission;
    }

    pub fn record_external_change(&mut self, before: &HardwareState, after: &HardwareState) {
        for (slot, slot_value) in after {
            if before.get(slot) != Some(slot_value) {
                self.owned_slots.remove(slot);
            }
            // A reset may write the value that the slot already has.
            if before.get(slot) != Some(slot_value)
                || slot_value.ceiling == SimGpu::DEFAULTS[slot.get_setting_kind()]
            {
                self.external_values.entry(*slot).or_default().push(slot_value.clone());
            }
        }
    }

    pub fn record_lock_attempt(&mut self, kind: SettingKind) {
        self.unreleased_locks.insert(SettingSlot::Lock(kind));
        if let WritePermission::Run(_) = self.permission {
            self.run_slots.insert(SettingSlot::Lock(kind));
        }
    }

    /// Checks and records a write. Unless `can_be_journaled`, the next process may repeat an
    /// unlock.
    pub fn record_write(
        &mut self,
        before: &HardwareState,
        after: &HardwareState,
        can_be_journaled: bool,
    ) {
        assert!(
            !matches!(self.permission, WritePermission::Denied),
            "invariants 9 and 10: this process may not write"
        );
        for (slot, new) in after {
            if before[slot] != *new {
                self.check_slot_change(*slot, &before[slot], new);
                self.owned_slots.insert(*slot);
                if let WritePermission::Run(_) = self.permission {
                    self.run_slots.insert(*slot);
                }
                if new.ceiling.is_none() && can_be_journaled {
                    self.unreleased_locks.remove(slot);
                }
            }
        }
    }

    fn check_slot_change(&self, slot: SettingSlot, old: &SlotValue, new: &SlotValue) {
        let change =
            format!("{slot:?} changed from {old:?} to {new:?} under {:?}", self.permission);
        // A write that fails midway can change the level and leave the clock.
        let is_job_clock = new.ceiling == Some(JOB_SM_CLOCK_MHZ) && old.ceiling != new.ceiling;
        assert!(!(is_job_clock && self.has_job_ended), "invariant 6: {change}");
        let is_requested_value = old.ceiling.is_some_and(|ceiling| {
            self.requested_values.contains(&(slot.get_setting_kind(), ceiling))
        });
        let is_owned = self.owned_slots.contains(&slot)
            || self.unreleased_locks.contains(&slot)
            || is_requested_value;
        let reverts_run = is_owned && self.run_slots.contains(&slot);
        let sets_slot = |rule: &Rule| rule.get_value(slot.get_setting_kind()).is_some();
        if slot.get_setting_kind() == SettingKind::PowerLimit {
            assert!(
                self.cap_milliwatts.is_none_or(|cap| new.ceiling <= Some(cap)),
                "power limit exceeds cap: {change}"
            );
            let is_cap = |slot_value: &SlotValue| {
                slot_value
                    .ceiling
                    .is_some_and(|ceiling| self.known_caps_milliwatts.contains(&ceiling))
            };
            if is_cap(old) || is_cap(new) {
                // A cap only lowers the limit, and is replaced by an external value or one that a
                // rule requests.
                let is_requested = new.ceiling.is_some_and(|ceiling| {
                    self.requested_values.contains(&(SettingKind::PowerLimit, ceiling))
                });
                let is_set_by_rule = self.rule.as_ref().is_some_and(sets_slot)
                    || matches!(&self.permission, WritePermission::Policy(policy) if policy.keep_originals);
                let is_permitted = if is_cap(new) {
                    new.ceiling < old.ceiling || is_owned || is_set_by_rule
                } else {
                    is_requested || self.external_values[&slot].contains(new)
                };
                return assert!(is_permitted, "invalid change to or from a cap: {change}");
            }
        }
        match &self.permission {
            WritePermission::Denied => unreachable!(),
            WritePermission::Policy(_) if self.is_rule_unknown => {
                assert!(reverts_run || (is_owned && new.ceiling.is_none()), "invariant 5: {change}")
            }
            WritePermission::Undo => assert!(is_owned, "invariant 7: {change}"),
            WritePermission::RejectedRule => assert!(reverts_run, "invariant 5: {change}"),
            WritePermission::EmptyFile => {
                let overwrites_policy_value =
                    self.is_changed(slot, old) && !reverts_run && old.ceiling != new.ceiling;
                assert!(!overwrites_policy_value, "invariant 5: {change}");
            }
            WritePermission::Policy(policy)
                if policy.keep_originals && !self.rule.as_ref().is_some_and(sets_slot) => {}
            WritePermission::Policy(_) | WritePermission::Run(_) => {
                let rule = &self.rule.clone().unwrap_or_default();
                assert!(is_owned || sets_slot(rule), "invariant 8: {change}");
                // Only the power limit is checked, since switching between application clocks and a
                // lock changes clock slots without changing the effective clock.
                if let (
                    Some(ClockValue::Exact(value)),
                    SettingSlot::Value(SettingKind::PowerLimit),
                ) = (rule.get_value(slot.get_setting_kind()), slot)
                {
                    assert!(new.ceiling == Some(value) || reverts_run, "invariant 5: {change}");
                }
            }
        }
    }

    /// Whether gpuwarden wrote `slot_value`, and it is not a restored external value.
    fn is_changed(&self, slot: SettingSlot, slot_value: &SlotValue) -> bool {
        let is_restored = match slot {
            SettingSlot::Lock(_) => slot_value.ceiling.is_none(),
            // The default value may be restored instead of a job's value.
            _ if slot_value.ceiling == SimGpu::DEFAULTS[slot.get_setting_kind()]
                && self.external_values[&slot]
                    .iter()
                    .any(|external_value| external_value.ceiling == Some(JOB_SM_CLOCK_MHZ)) =>
            {
                true
            }
            _ => self.external_values[&slot].contains(slot_value),
        };
        self.owned_slots.contains(&slot) && !is_restored
    }

    /// Returns the slots that still have a value changed by gpuwarden.
    pub fn list_changed_slots(&self, state: &HardwareState) -> Vec<SettingSlot> {
        state
            .iter()
            .filter(|(slot, slot_value)| self.is_changed(**slot, slot_value))
            .map(|(slot, _)| *slot)
            .collect()
    }
}
