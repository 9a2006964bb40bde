//! The usage totals of each workload on one GPU, and the unallocated remainder.

use std::{collections::BTreeMap, time::Duration};

use gpuwarden_device::{Metric, Samples};
use serde::{Deserialize, Serialize};

use super::{LabelMap, WorkloadOwner};

/// Maximum ended workloads retained per GPU. Bounds series cardinality under high workload churn.
const MAX_ENDED_WORKLOADS: usize = 200;
/// How many times longer an ended workload is retained while it waits to be scraped.
const UNSCRAPED_RETENTION_FACTOR: u32 = 36;

/// Cumulative GPU usage. A quantity that the GPU does not report is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UsageTotals {
    #[serde(rename = "seconds")]
    pub(crate) allocated_seconds: f64,
    pub(crate) busy_seconds: Option<f64>,
    pub(crate) joules: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) stalled_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tensor_peak_seconds: Option<f64>,
}

impl UsageTotals {
    pub(crate) fn add_totals(&mut self, other: Self) {
        self.add_multiple(other, 1.0);
    }

    pub(crate) fn subtract_totals(&mut self, other: Self) {
        self.add_multiple(other, -1.0);
    }

    fn add_multiple(&mut self, other: Self, factor: f64) {
        self.allocated_seconds += factor * other.allocated_seconds;
        for (total, addend) in [
            (&mut self.busy_seconds, other.busy_seconds),
            (&mut self.joules, other.joules),
            (&mut self.stalled_seconds, other.stalled_seconds),
            (&mut self.tensor_peak_seconds, other.tensor_peak_seconds),
        ] {
            *total = addend.map(|addend| total.unwrap_or(0.0) + factor * addend).or(*total);
        }
    }

    /// Returns the usage of a workload with `allocation_share` of the GPU and `activity_share` of
    /// its busy time. Energy is split by activity while busy, and by allocation while idle.
    fn compute_share(self, allocation_share: f64, activity_share: f64) -> Self {
        let busy_ratio =
            self.busy_seconds.map_or(0.0, |seconds| (seconds / self.allocated_seconds).min(1.0));
        Self {
            allocated_seconds: self.allocated_seconds * allocation_share,
            busy_seconds: self.busy_seconds.map(|seconds| seconds * activity_share),
            stalled_seconds: self.stalled_seconds.map(|seconds| seconds * activity_share),
            tensor_peak_seconds: self.tensor_peak_seconds.map(|seconds| seconds * activity_share),
            joules: self.joules.map(|joules| {
                joules * (busy_ratio * activity_share + (1.0 - busy_ratio) * allocation_share)
            }),
        }
    }

    pub(crate) fn to_zeroed(self) -> Self {
        Self {
            allocated_seconds: 0.0,
            busy_seconds: self.busy_seconds.and(Some(0.0)),
            joules: self.joules.and(Some(0.0)),
            stalled_seconds: self.stalled_seconds.and(Some(0.0)),
            tensor_peak_seconds: self.tensor_peak_seconds.and(Some(0.0)),
        }
    }

    fn to_rounded_values(self) -> [Option<f64>; 5] {
        [
            Some(self.allocated_seconds),
            self.busy_seconds,
            self.joules,
            self.stalled_seconds,
            self.tensor_peak_seconds,
        ]
        .map(|value| Some((value? * 1e3).round() / 1e3))
    }
}

/// A fraction from 0 to 1 for each workload. The remainder up to 1 is unallocated.
pub(crate) type WorkloadShares = BTreeMap<WorkloadOwner, f64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkloadUsage {
    pub(crate) owner: WorkloadOwner,
    /// The last known labels of its pod, which outlast the pod.
    #[serde(default, skip_serializing_if = "LabelMap::is_empty")]
    pub(crate) labels: LabelMap,
    #[serde(rename = "used")]
    pub(crate) totals: UsageTotals,
    /// Elapsed time. Unlike `totals.allocated_seconds`, it is not scaled by the workload's share.
    #[serde(rename = "held_seconds")]
    pub(crate) wall_seconds: f64,
    pub(crate) peak_memory_bytes: Option<u64>,
    /// `start_time` and `end_time` are measured from boot.
    #[serde(rename = "opened")]
    pub(crate) start_time: Duration,
    #[serde(rename = "ended")]
    pub(crate) end_time: Option<Duration>,
    /// While false, the series are exported as 0, since `increase()` ignores a series' first value.
    #[serde(rename = "is_shown")]
    pub(crate) is_exported: bool,
    /// When every scraper had been active since the end, and the final totals were exported.
    #[serde(skip)]
    pub(crate) retention_start_time: Option<Duration>,
}

impl WorkloadUsage {
    /// Whether both are the same series, perhaps at different times.
    pub(crate) fn is_same_entry(&self, other: &Self) -> bool {
        self.start_time == other.start_time && self.owner == other.owner
    }

    fn get_expiry_time(&self, retention: Duration) -> Option<Duration> {
        let unscraped_expiry_time = self.end_time? + retention * UNSCRAPED_RETENTION_FACTOR;
        Some(self.retention_start_time.map_or(unscraped_expiry_time, |time| time + retention))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct UsageTable {
    #[serde(rename = "accounts")]
    pub(crate) workloads: Vec<WorkloadUsage>,
    /// The usage attributed to no workload, or `None` before the GPU has been read.
    pub(crate) unallocated: Option<UsageTotals>,
}

impl UsageTable {
    /// Whether any workload has not ended.
    pub(crate) fn has_running_workload(&self) -> bool {
        self.workloads.iter().any(|usage| usage.end_time.is_none())
    }

    /// Splits `interval_usage` among the workloads and the unallocated remainder.
    pub(crate) fn attribute_interval(
        &mut self,
        interval_usage: UsageTotals,
        allocation_shares: &WorkloadShares,
        activity_shares: &WorkloadShares,
        now: Duration,
    ) {
        let get_share = |shares: &WorkloadShares, owner| shares.get(owner).copied().unwrap_or(0.0);
        let unallocated_owners =
            activity_shares.keys().filter(|owner| !allocation_shares.contains_key(owner));
        for owner in allocation_shares.keys().chain(unallocated_owners) {
            let workload = self.get_or_insert_workload(owner, interval_usage, now);
            workload.totals.add_totals(interval_usage.compute_share(
                get_share(allocation_shares, owner),
                get_share(activity_shares, owner),
            ));
            workload.wall_seconds += interval_usage.allocated_seconds;
        }
        let compute_remainder =
            |shares: &WorkloadShares| (1.0 - shares.values().sum::<f64>()).max(0.0);
        self.unallocated.get_or_insert_default().add_totals(interval_usage.compute_share(
            compute_remainder(allocation_shares),
            compute_remainder(activity_shares),
        ));
    }

    /// Returns the entry for `owner`, marked as running. Each quantity that is present in
    /// `template` and absent from the entry is initialized to zero.
    pub(crate) fn get_or_insert_workload(
        &mut self,
        owner: &WorkloadOwner,
        template: UsageTotals,
        now: Duration,
    ) -> &mut WorkloadUsage {
        let index = self.workloads.iter().position(|workload| workload.owner == *owner);
        let index = index.unwrap_or_else(|| {
            self.workloads.push(WorkloadUsage {
                owner: owner.clone(),
                start_time: now,
                ..WorkloadUsage::default()
            });
            self.workloads.len() - 1
        });
        let workload = &mut self.workloads[index];
        workload.totals.add_totals(template.to_zeroed());
        workload.end_time = None;
        workload.retention_start_time = None;
        workload
    }

    /// Marks the workloads that fail `is_present` as ended, and removes them `retention` after
    /// they have been scraped.
    pub(crate) fn expire_workloads(
        &mut self,
        is_present: impl Fn(&WorkloadOwner) -> bool,
        now: Duration,
        retention: Duration,
    ) {
        for workload in self.workloads.iter_mut().filter(|workload| !is_present(&workload.owner)) {
            workload.end_time.get_or_insert(now);
        }
        self.workloads
            .retain(|workload| workload.get_expiry_time(retention).is_none_or(|time| now < time));
        let ended_workloads = self
            .workloads
            .iter()
            .filter_map(|workload| Some((workload.end_time?, workload.owner.clone())));
        let mut ended_workloads: Vec<_> = ended_workloads.collect();
        ended_workloads.sort();
        let evicted = &ended_workloads[..ended_workloads.len().saturating_sub(MAX_ENDED_WORKLOADS)];
        self.workloads.retain(|workload| evicted.iter().all(|(_, owner)| *owner != workload.owner));
    }

    pub(crate) fn append_samples(&self, samples: &mut Samples) {
        let metrics = [
            Metric::WorkloadAllocated,
            Metric::WorkloadBusy,
            Metric::WorkloadEnergy,
            Metric::WorkloadStalled,
            Metric::WorkloadTensorPeak,
        ];
        for WorkloadUsage { owner, totals, is_exported, .. } in &self.workloads {
            let exported_totals = if *is_exported { *totals } else { totals.to_zeroed() };
            for (metric, value) in metrics.into_iter().zip(exported_totals.to_rounded_values()) {
                samples.add_labeled_value(metric, owner.get_all_labels(), value);
            }
        }
        let metrics = [Metric::Unallocated, Metric::UnallocatedBusy, Metric::UnallocatedEnergy];
        for (metric, value) in metrics
            .into_iter()
            .zip(self.unallocated.into_iter().flat_map(UsageTotals::to_rounded_values))
        {
            samples.add_value(metric, value);
        }
    }
}
