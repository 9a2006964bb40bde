//! The read model: everything that is known about the node at one moment.
//!
//! A [`Snapshot`] is output only. The collector and the service publish into a [`SnapshotStore`],
//! and the metrics, the HTTP API and the commands read copies. No input reaches an actor this way.

mod devices;
mod gpu;
mod health;
mod inventory;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub(crate) use devices::{BackendState, DeviceTable, GroupCost};
pub(crate) use gpu::{BusyTotals, GpuState, PERSISTENCE_MODE_WARNING, ReadTime};
use gpuwarden_device::ReadingGroup;
pub(crate) use inventory::DeviceInventory;
use serde::{Deserialize, Serialize};
pub(crate) use store::SnapshotStore;

pub(crate) use crate::health::Availability;
use crate::{health::FaultTable, time::read_timestamp};

/// A copy of the published state. Copying is cheap, since each GPU's state is shared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) devices: DeviceTable,
    pub(crate) faults: FaultTable,
    pub(crate) service: ServiceStatus,
}

/// The state of the service's own tasks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ServiceStatus {
    /// False in the snapshot of a command that has polled the GPUs itself.
    pub(crate) is_running: bool,
    /// True while an older service exports the GPUs' series.
    pub(crate) is_standby: bool,
    /// Why the configuration files on disk are not in effect.
    pub(crate) config_error: Option<String>,
    /// The 1-based numbers of the rules that match no GPU on this node.
    pub(crate) unmatched_rule_numbers: Vec<usize>,
    pub(crate) kubelet_status: Option<KubeletStatus>,
    /// Whether the last update of the node condition succeeded, or `None` if
    /// `health.node_condition` is disabled.
    pub(crate) is_node_condition_up: Option<bool>,
    /// Whether the pods are being watched. `None` until the first attempt, or if no setting needs them.
    pub(crate) is_pod_watch_up: Option<bool>,
    /// Whether the last OTLP push succeeded.
    pub(crate) is_otlp_up: Option<bool>,
    /// The contents of `dcgm.job_mapping_dir`.
    #[serde(skip)]
    pub(crate) job_mapping: Arc<BTreeMap<String, BTreeSet<String>>>,
    pub(crate) resident_bytes: Option<f64>,
    pub(crate) descriptor_count: Option<f64>,
}

/// Whether the last request to the kubelet succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum KubeletStatus {
    Up,
    Down,
}

impl Snapshot {
    /// Invariant 11: removes those of `groups` whose last read is older than `max_age`.
    ///
    /// If a GPU's fast group is current, the GPU is slow but responsive, and may miss every refresh
    /// timeout. Its counters are kept, and `gpu_reading_timestamp_seconds` reports their age.
    pub(crate) fn omit_stale_readings(&mut self, groups: &[ReadingGroup], max_age: Duration) {
        let now = read_timestamp().since_boot;
        for gpu in self.devices.gpus.values_mut() {
            let is_stale = gpu
                .read_times
                .map(|_, time| time.is_some_and(|time| now > time.time_since_boot + max_age));
            for group in groups.iter().filter(|group| is_stale[**group]) {
                if is_stale[ReadingGroup::Activity] {
                    Arc::make_mut(gpu).omit_group(*group);
                } else {
                    Arc::make_mut(gpu).omit_gauges(*group);
                }
            }
        }
    }
}
