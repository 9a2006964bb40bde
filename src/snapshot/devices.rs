//! The published state of the node's drivers and GPUs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use enum_map::EnumMap;
use gpuwarden_device::{GpuIdentity, ReadingGroup, Vendor};
use gpuwarden_enforcer::EnforcementState;
use serde::{Deserialize, Serialize};

use super::{Availability, DeviceInventory, GpuState};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DeviceTable {
    /// True once every GPU has been polled once, or that has timed out.
    #[serde(rename = "ready")]
    pub(crate) is_ready: bool,
    /// True between `gpuwarden detach` and `gpuwarden attach`.
    #[serde(rename = "detached")]
    pub(crate) is_detached: bool,
    /// True while `enforce.mode` is `on` and `state_dir` cannot store a file.
    #[serde(skip)]
    pub(crate) is_journal_unwritable: bool,
    /// True while `enforce.mode` is `on` and the process lacks `CAP_SYS_ADMIN`.
    #[serde(skip)]
    pub(crate) lacks_admin_capability: bool,
    /// By GPU key.
    pub(crate) gpus: BTreeMap<Arc<str>, Arc<GpuState>>,
    pub(crate) backends: BTreeMap<Vendor, BackendState>,
    #[serde(rename = "censuses")]
    pub(crate) inventories: BTreeMap<Vendor, DeviceInventory>,
    /// The value of `health.expect_gpus`.
    #[serde(rename = "expected_gpus")]
    pub(crate) expected_gpu_count: usize,
    /// The value of `workloads.max_processes`.
    pub(crate) max_process_count: usize,
    pub(crate) costs: EnumMap<ReadingGroup, GroupCost>,
    /// The number of discarded readings, by metric name.
    #[serde(rename = "impossible_readings")]
    pub(crate) out_of_range_counts: BTreeMap<String, u64>,
    /// The number of GPU IDs in the kubelet's response that match no GPU here.
    #[serde(rename = "unmatched_devices")]
    pub(crate) unmatched_device_count: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum BackendState {
    Up,
    /// The node has no GPU from this vendor.
    Absent(String),
    Down(String),
    /// `is_closed` is true once no driver handle is open.
    Detached {
        #[serde(rename = "closed")]
        is_closed: bool,
    },
}

impl BackendState {
    pub(crate) fn get_down_reason(&self) -> Option<&str> {
        match self {
            Self::Up => None,
            Self::Absent(reason) | Self::Down(reason) => Some(reason),
            Self::Detached { .. } => Some("detached"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GroupCost {
    #[serde(rename = "polls")]
    pub(crate) poll_count: u64,
    #[serde(rename = "time")]
    pub(crate) duration: Duration,
    #[serde(rename = "errors")]
    pub(crate) error_count: u64,
}

impl DeviceTable {
    pub(crate) fn get_or_insert_gpu(
        &mut self,
        key: &Arc<str>,
        identity: &Arc<GpuIdentity>,
    ) -> &mut GpuState {
        let gpu = Arc::make_mut(self.gpus.entry(key.clone()).or_default());
        gpu.identity = identity.clone();
        gpu
    }

    /// The GPUs in order of vendor and index, each with its `uuid` label. If a UUID is missing or
    /// duplicated, the label is the PCI location.
    pub(crate) fn list_gpus(&self) -> Vec<(String, &GpuState)> {
        let mut uuid_counts = HashMap::<&str, usize>::new();
        for gpu in self.gpus.values() {
            *uuid_counts.entry(&gpu.identity.uuid).or_default() += 1;
        }
        let get_uuid_label = |gpu: &GpuIdentity| {
            if gpu.has_uuid() && uuid_counts[gpu.uuid.as_str()] == 1 {
                gpu.uuid.clone()
            } else {
                gpu.get_location()
            }
        };
        let mut gpus: Vec<_> =
            self.gpus.values().map(|gpu| (get_uuid_label(&gpu.identity), &**gpu)).collect();
        gpus.sort_by_key(|(_, gpu)| (gpu.identity.vendor, gpu.identity.index));
        gpus
    }

    /// Iterates over the backends, and omits those with no GPUs unless every backend is absent.
    pub(crate) fn iter_relevant_backends(&self) -> impl Iterator<Item = (Vendor, &BackendState)> {
        let is_absent = |state: &BackendState| matches!(state, BackendState::Absent(_));
        let are_all_absent = self.is_ready && self.backends.values().all(is_absent);
        let has_gpus = |vendor: Vendor| self.gpus.values().any(|gpu| gpu.identity.vendor == vendor);
        let backends = self.backends.iter().map(|(vendor, state)| (*vendor, state));
        backends
            .filter(move |(vendor, state)| are_all_absent || !is_absent(state) || has_gpus(*vendor))
    }

    pub(crate) fn get_down_reason(&self, gpu: &GpuState) -> Option<String> {
        match (&gpu.availability, self.backends.get(&gpu.identity.vendor)) {
            (Availability::Up | Availability::Suspended, _) => None,
            (Availability::Down(reason, _), _) => Some(reason.clone()),
            (Availability::NotEnumerated, Some(BackendState::Up)) => {
                Some("seen earlier in this boot, but the driver does not list it".into())
            }
            (Availability::NotEnumerated, Some(BackendState::Detached { .. })) => {
                Some("detached".into())
            }
            (Availability::NotEnumerated, _) => Some("the driver is down".into()),
        }
    }

    /// True once a detach has closed every driver handle.
    pub(crate) fn is_closed(&self) -> bool {
        let is_closed = |state: &BackendState| {
            matches!(state, BackendState::Detached { is_closed: true } | BackendState::Absent(_))
        };
        self.is_detached && self.is_ready && self.backends.values().all(is_closed)
    }

    /// The error message of each relevant backend that is not up.
    pub(crate) fn iter_backend_errors(&self) -> impl Iterator<Item = String> {
        self.iter_relevant_backends()
            .filter_map(|(vendor, state)| Some(format!("{vendor}: {}", state.get_down_reason()?)))
    }

    /// The reason that this service is not ready, which blocks a rollout and a handover of
    /// settings.
    pub(crate) fn get_not_ready_reason(&self) -> Option<&'static str> {
        let is_unopened = |(vendor, state): (&Vendor, &BackendState)| {
            let has_gpus = matches!(state, BackendState::Down(_))
                || self.gpus.values().any(|gpu| gpu.identity.vendor == *vendor);
            has_gpus && !self.is_detached && !self.inventories.contains_key(vendor)
        };
        let mut reports = self.gpus.values().filter_map(|gpu| gpu.enforcement_report.as_ref());
        if !self.is_ready || reports.clone().any(|report| report.is_total_pending) {
            Some("starting")
        } else if self.backends.iter().any(is_unopened) {
            Some("the driver has never been opened")
        } else if reports.any(|report| {
            report.state != EnforcementState::Off && !report.validation_errors.is_empty()
        }) {
            Some("the policy is refused")
        } else if self.is_journal_unwritable {
            Some("state_dir is not writable, so the policy cannot be enforced")
        } else if self.lacks_admin_capability && self.count_gpus(Vendor::Nvidia) > 0 {
            Some("the process lacks CAP_SYS_ADMIN, so the policy cannot be enforced")
        } else {
            None
        }
    }

    /// Only the enforcer can know this, so it blocks a rollout but not a handover.
    pub(crate) fn has_failed_write(&self) -> bool {
        self.gpus.values().any(|gpu| {
            gpu.enforcement_report.as_ref().is_some_and(|report| report.has_failed_write())
        })
    }

    pub(crate) fn count_gpus(&self, vendor: Vendor) -> usize {
        self.gpus.values().filter(|gpu| gpu.identity.vendor == vendor).count()
    }

    pub(crate) fn ensure_gpus(&self) -> anyhow::Result<()> {
        self.get_no_gpus_reason().map_or(Ok(()), |reason| Err(anyhow::anyhow!(reason)))
    }

    /// Returns an error message if startup is complete and no GPU was found.
    pub(crate) fn get_no_gpus_reason(&self) -> Option<String> {
        let backend_errors: Vec<_> = self.iter_backend_errors().collect();
        (self.is_ready && self.gpus.is_empty()).then(|| {
            format!("no GPUs found ({}); use --demo to simulate GPUs", backend_errors.join("; "))
        })
    }
}
