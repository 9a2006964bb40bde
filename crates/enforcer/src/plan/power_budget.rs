//! Divides each `total_at_most` among its GPUs. Has no side effects.
//!
//! Each GPU's enforcer runs on its own thread, so a change is made in two phases. Until every GPU
//! has applied the current command and is within its share, no GPU's cap rises. The sum of the limits
//! therefore never rises above the total.

use std::{collections::BTreeMap, sync::Arc};

use gpuwarden_device::GpuIdentity;

use super::power_cap::MILLIWATTS_PER_WATT;
use crate::{CapValue, Mode, Policy, PowerCap};

/// What the division needs to know about one GPU. All values are in milliwatts.
#[derive(Clone, Debug, Default)]
pub struct PowerState {
    /// The GPU's identity. An empty name is unknown.
    pub gpu: Arc<GpuIdentity>,
    /// The last known power limit, after the writes of the last pass.
    pub limit: Option<u32>,
    /// False if the GPU is down or suspended, so that its limit cannot be read or written.
    pub is_responsive: bool,
    /// The lowest and highest limit, or `None` if the limit cannot be written.
    pub(crate) range: Option<(u32, u32)>,
    /// The limit that a run restores when it ends.
    pub(crate) pre_run_limit: Option<u32>,
    /// Whether a read or write has failed, the GPU refuses the policy, or the correction budget is
    /// spent.
    pub(crate) is_write_blocked: bool,
    /// The policy of the last pass.
    pub(crate) policy: Option<Arc<Policy>>,
}

impl PowerState {
    /// Creates the state of a GPU that this process has never read.
    pub fn from_last_known_limit(gpu: Arc<GpuIdentity>, limit: Option<u32>) -> Self {
        Self { gpu, limit, ..Self::default() }
    }

    fn get_writable_range(&self) -> Option<(u32, u32)> {
        self.range.filter(|_| self.is_responsive && self.limit.is_some())
    }
}

/// Power caps in milliwatts, by GPU key.
type CapTable = BTreeMap<String, u32>;

/// The current division of one `total_at_most`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BudgetDivision {
    pub(crate) caps: CapTable,
    /// True if the GPUs that cannot be lowered leave the others less than their lowest limits.
    pub(crate) is_unreachable: bool,
    /// False until every GPU has been polled.
    is_complete: bool,
}

/// The divisions that the enforcers have been given, which a reload does not replace.
#[derive(Default)]
pub(crate) struct DivisionHistory {
    /// The policy of the last command.
    policy: Arc<Policy>,
    /// Each GPU's lowest cap under any total of `policy`.
    caps: CapTable,
    /// For each GPU whose last pass had an older policy, its highest cap since then.
    pending_caps: CapTable,
}

impl DivisionHistory {
    /// Returns `policy` with each total divided among `gpus` at `now`, in Unix seconds.
    pub(crate) fn compute_next_policy(
        &mut self,
        policy: Policy,
        gpus: &[PowerState],
        now: u64,
    ) -> Arc<Policy> {
        for state in gpus {
            let key = state.gpu.get_key();
            if self.is_current(state) {
                self.pending_caps.remove(&key);
            } else if let Some(cap) = self.caps.get(&key) {
                let pending_cap = self.pending_caps.entry(key).or_default();
                *pending_cap = (*cap).max(*pending_cap);
            }
        }
        let mut policy = policy.divide_totals(gpus, Some(self));
        self.caps.clear();
        for cap in policy.power_caps.iter().filter(|cap| cap.is_active(now)) {
            for (key, milliwatts) in &cap.division.caps {
                let lowest = self.caps.entry(key.clone()).or_insert(*milliwatts);
                *lowest = (*milliwatts).min(*lowest);
            }
        }
        // A share above another total's has no effect, so it must not make the command differ.
        for (key, milliwatts) in policy.power_caps.iter_mut().flat_map(|cap| &mut cap.division.caps)
        {
            *milliwatts = self.caps.get(key).copied().unwrap_or(*milliwatts);
        }
        self.policy = Arc::new(policy);
        self.policy.clone()
    }

    fn is_current(&self, state: &PowerState) -> bool {
        state.policy.as_ref() == Some(&self.policy)
    }
}

impl PowerCap {
    pub(crate) fn is_undivided_total(&self) -> bool {
        matches!(self.at_most, CapValue::Total(_)) && !self.division.is_complete
    }
}

impl Policy {
    /// Whether any cap is a `total_at_most`.
    pub fn has_total_cap(&self) -> bool {
        self.power_caps.iter().any(|cap| matches!(cap.at_most, CapValue::Total(_)))
    }

    /// Returns this policy with each `total_at_most` divided among `gpus`, for a command.
    pub fn with_divided_totals(self, gpus: &[PowerState]) -> Self {
        self.divide_totals(gpus, None)
    }

    fn divide_totals(mut self, gpus: &[PowerState], history: Option<&DivisionHistory>) -> Self {
        // A dry run lowers no limit, so it shows the final shares.
        let is_dry_run = self.mode == Mode::DryRun;
        for cap in &mut self.power_caps {
            if let CapValue::Total(total) = cap.at_most
                && !gpus.is_empty()
            {
                cap.division = divide_total(total, &list_members(cap, gpus), history, is_dry_run);
            }
        }
        self
    }
}

/// A GPU whose name is unknown may match by name. A responsive one with no limit has none to count.
fn list_members<'a>(cap: &PowerCap, gpus: &'a [PowerState]) -> Vec<&'a PowerState> {
    let nameless_selector = crate::GpuSelector { name: None, ..cap.selector.clone() };
    let is_member = |state: &&PowerState| {
        let selector = if state.gpu.name.is_empty() { &nameless_selector } else { &cap.selector };
        selector.matches(&state.gpu) && (state.limit.is_some() || !state.is_responsive)
    };
    gpus.iter().filter(is_member).collect()
}

/// Returns the highest equal limit in whole watts, clamped to each of `ranges`, whose sum is at most
/// `total`. If there is none, each range gets its minimum.
fn compute_shares(total: u64, ranges: &[(u32, u32)]) -> Vec<u32> {
    let clamp_level = |watts: u32| {
        ranges.iter().map(move |(min, max)| (watts * MILLIWATTS_PER_WATT).min(*max).max(*min))
    };
    let max_watts = ranges.iter().map(|(_, max)| max.div_ceil(MILLIWATTS_PER_WATT)).max();
    let levels: Vec<u32> = (1..=max_watts.unwrap_or(0)).collect();
    let level =
        levels.partition_point(|watts| clamp_level(*watts).map(u64::from).sum::<u64>() <= total);
    clamp_level(level as u32).collect()
}

fn divide_total(
    total: u32,
    members: &[&PowerState],
    history: Option<&DivisionHistory>,
    is_dry_run: bool,
) -> BudgetDivision {
    let get_previous_cap = |state: &PowerState| history?.caps.get(&state.gpu.get_key()).copied();
    // A limit that has never been read is assumed to be the highest that its peers can have.
    let highest_limit = members.iter().filter_map(|state| Some(state.range?.1)).max().unwrap_or(0);
    let get_range = |state: &&PowerState| {
        state.get_writable_range().unwrap_or_else(|| {
            // A GPU that was lost during a pass may have applied that pass's cap.
            let pending_cap =
                history.and_then(|history| history.pending_caps.get(&state.gpu.get_key()));
            let limit = state
                .limit
                .max(pending_cap.copied())
                .max(state.pre_run_limit)
                .unwrap_or(highest_limit);
            (limit, limit)
        })
    };
    let mut ranges: Vec<_> = members.iter().map(get_range).collect();
    let nominal_shares = compute_shares(total.into(), &ranges);

    // A GPU that cannot be lowered to its share counts at its limit, and is still asked to lower it.
    for ((state, range), share) in members.iter().zip(&mut ranges).zip(&nominal_shares) {
        if let Some(limit) = state.limit.filter(|limit| state.is_write_blocked && limit > share) {
            *range = (limit, limit);
        }
    }
    let shares = compute_shares(total.into(), &ranges);
    let is_unreachable = shares.iter().copied().map(u64::from).sum::<u64>() > total.into();

    let is_within_share = |(state, share): (&&PowerState, &u32)| {
        let is_settled = history.is_none_or(|history| {
            history.is_current(state) && get_previous_cap(state).is_some_and(|cap| cap <= *share)
        });
        state.get_writable_range().is_none() || (is_settled && state.limit <= Some(*share))
    };
    let can_raise = is_dry_run || members.iter().zip(&shares).all(is_within_share);
    // A raise that was granted earlier is withdrawn while any limit has yet to be lowered.
    let is_lowering = members.iter().zip(&shares).any(|(state, share)| state.limit > Some(*share));
    let mut caps = CapTable::new();
    for ((state, share), nominal_share) in members.iter().zip(shares).zip(nominal_shares) {
        // An unresponsive GPU gets no cap, so it keeps its limit when it responds.
        let Some(limit) = state.limit.filter(|_| state.is_responsive) else { continue };
        let previous_cap = get_previous_cap(state).unwrap_or(limit);
        let max_cap = if can_raise {
            share
        } else if is_lowering {
            limit.min(previous_cap)
        } else {
            limit.max(previous_cap)
        };
        caps.insert(state.gpu.get_key(), share.min(nominal_share).min(max_cap));
    }
    BudgetDivision { caps, is_unreachable, is_complete: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_equal_within_each_range() {
        let ranges = [(200, 700), (200, 700), (40, 70)].map(|(min, max)| (min * 1000, max * 1000));
        for (total_watts, expected_watts) in [
            (1071, [500, 500, 70]),
            (450, [200, 200, 50]),
            (100, [200, 200, 40]),
            (5000, [700, 700, 70]),
        ] {
            assert_eq!(
                compute_shares(total_watts * 1000, &ranges),
                expected_watts.map(|watts| watts * 1000)
            );
        }
    }
}
