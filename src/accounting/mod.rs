//! Attributes GPU usage to pods, Slurm jobs and processes.

mod accumulator;
mod attributor;
mod cgroup;
mod demo;
pub(crate) mod device_id;
mod job;
mod pod_metadata;
mod process_tracer;
mod scrape_log;
mod storage;
mod usage_table;

use std::{collections::BTreeSet, sync::Arc};

pub(crate) use accumulator::{UsageAccumulator, WorkTotals};
pub(crate) use attributor::{CounterSnapshot, UsageAttributor, compute_counter_delta};
pub(crate) use cgroup::CgroupResolver;
pub(crate) use demo::{DemoOwners, build_demo_claims};
pub(crate) use device_id::{GpuAllocations, NodeAllocations, resolve_allocations};
pub(crate) use gpuwarden_device::WorkloadOwner;
pub(crate) use job::{GresEntry, JobDevice, SlurmJob};
pub(crate) use pod_metadata::{LabelMap, PodMetadata, PodTable, sanitize_label_name};
pub(crate) use process_tracer::{ProcessTracer, ProcessUsage, append_process_samples};
pub(crate) use scrape_log::ScrapeLog;
use serde::{Deserialize, Serialize};
pub(crate) use storage::JobList;
pub(crate) use usage_table::{UsageTable, UsageTotals, WorkloadUsage};

/// Maps process IDs to the containers or jobs that own them.
pub(crate) trait OwnerResolver: Send + Sync {
    fn resolve_owners(&self, pids: &[u32]) -> Vec<Option<WorkloadOwner>>;
}

/// A device that the kubelet has assigned to a container, with the device plugin's resource name
/// and device ID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DeviceAssignment {
    pub(crate) owner: WorkloadOwner,
    pub(crate) resource: String,
    pub(crate) device_id: String,
}

/// The device allocations reported by the kubelet and the Slurm prologs.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeviceClaims {
    /// The kubelet's last valid response. Rules and usage attribution use it regardless of its age.
    pub(crate) assignments: Option<Vec<DeviceAssignment>>,
    /// True once `assignments` is too old to export.
    pub(crate) is_stale: bool,
    /// True until the kubelet first responds, its socket is found to be absent, or the wait times
    /// out.
    pub(crate) is_kubelet_pending: bool,
    /// True while the kubelet has no socket or has never listed a pod, with or without a GPU.
    pub(crate) are_pods_assumed: bool,
    pub(crate) jobs: Vec<SlurmJob>,
    /// True while a job file or its directory cannot be read, so that `jobs` may be incomplete.
    pub(crate) has_job_read_error: bool,
    pub(crate) pods: Arc<PodTable>,
    /// True if the pods are to be watched, and the API server has not listed them yet.
    pub(crate) is_pod_list_pending: bool,
}

impl DeviceClaims {
    /// Whether some assignments are HAMi's, and cannot be resolved until the pods are listed.
    pub(crate) fn is_hami_pending(&self) -> bool {
        self.is_pod_list_pending && self.assignments.iter().flatten().any(device_id::is_hami_device)
    }
}

/// The allocation of a GPU or a MIG instance to one workload.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Allocation {
    #[serde(flatten)]
    pub(crate) owner: WorkloadOwner,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) resource: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) mig_instance: Option<u32>,
    /// The compute slice count of each MIG device allocated by a DRA claim, which has no instance
    /// ID.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) claimed_sizes: Vec<u32>,
}

/// Adds each of `observed`, which are detected from processes, unless it is a job that is already in
/// `recorded`.
pub(crate) fn merge_allocations(
    mut recorded: BTreeSet<Allocation>,
    observed: impl Iterator<Item = Allocation>,
) -> BTreeSet<Allocation> {
    let is_new = |allocation: &Allocation| {
        let job_id = &allocation.owner.job_id;
        job_id.is_empty() || recorded.iter().all(|other| other.owner.job_id != *job_id)
    };
    let new_allocations: Vec<_> = observed.filter(is_new).collect();
    recorded.extend(new_allocations);
    recorded
}
