//! The JSON of `/api/v1/gpus` and `gpuwarden status --json`.

use std::collections::BTreeMap;

use gpuwarden_device::{
    GpuIdentity, MigDevice, ReadingGroup, Samples, Vendor, readings::RecoveryAction,
};
use gpuwarden_enforcer::EnforcementReport;
use serde::Serialize;

use crate::{
    accounting::{Allocation, LabelMap},
    config::get_node_name,
    health::HealthStatus,
    snapshot::{Availability, KubeletStatus, Snapshot},
};

#[derive(Serialize)]
struct NodeView<'a> {
    version: &'static str,
    #[serde(rename = "node")]
    node_name: String,
    #[serde(rename = "ready")]
    is_ready: bool,
    #[serde(rename = "detached")]
    is_detached: bool,
    config_error: Option<&'a str>,
    #[serde(rename = "kubelet")]
    kubelet_status: Option<KubeletStatus>,
    backends: Vec<BackendView<'a>>,
    /// The reason that no GPU was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    gpus: Vec<GpuView<'a>>,
}

#[derive(Serialize)]
struct BackendView<'a> {
    name: Vendor,
    #[serde(rename = "up")]
    is_up: bool,
    reason: Option<&'a str>,
}

#[derive(Serialize)]
struct GpuView<'a> {
    #[serde(flatten)]
    identity: GpuIdentity,
    #[serde(rename = "health")]
    availability: &'static str,
    #[serde(rename = "reason")]
    down_reason: Option<String>,
    recovery_action: Option<RecoveryAction>,
    #[serde(rename = "verdict")]
    health_status: HealthStatus,
    #[serde(rename = "stalled")]
    is_stalled: bool,
    clocks: Option<&'a EnforcementReport>,
    #[serde(rename = "mig")]
    mig_devices: &'a [MigDevice],
    allocations: Vec<AllocationView>,
    unowned_memory_bytes: Option<u64>,
    xids: Vec<XidView>,
    readings: Samples,
    /// When each group of `readings` was read.
    read_unix_seconds: BTreeMap<ReadingGroup, f64>,
}

#[derive(Serialize)]
struct AllocationView {
    memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "LabelMap::is_empty")]
    labels: LabelMap,
    #[serde(flatten)]
    allocation: Allocation,
}

#[derive(Serialize)]
struct XidView {
    xid: u64,
    count: u64,
    last_unix_seconds: f64,
}

pub(crate) fn encode_node_json(
    snapshot: &Snapshot,
    should_include: impl Fn(&GpuIdentity) -> bool,
) -> Vec<u8> {
    let backends = snapshot.devices.iter_relevant_backends().map(|(name, state)| BackendView {
        name,
        is_up: state.get_down_reason().is_none(),
        reason: state.get_down_reason(),
    });
    let gpus = snapshot
        .evaluate_gpu_health()
        .into_iter()
        .filter(|(_, gpu, _)| should_include(&gpu.identity))
        .map(|(uuid, gpu, health_status)| {
            let mut readings = Samples::default();
            gpu.append_samples(snapshot.devices.max_process_count, &mut readings);
            let read_times = gpu.read_times.iter();
            let availability = match gpu.availability {
                Availability::Up => "up",
                Availability::Suspended => "asleep",
                Availability::Down(..) | Availability::NotEnumerated => "down",
            };
            GpuView {
                identity: GpuIdentity { uuid, ..GpuIdentity::clone(&gpu.identity) },
                availability,
                down_reason: snapshot.devices.get_down_reason(gpu),
                recovery_action: gpu
                    .recovery_action
                    .or(gpu.readings.memory.recovery_action)
                    .filter(|action| *action != RecoveryAction::None),
                health_status,
                is_stalled: gpu.work_totals.is_stalled,
                clocks: gpu.enforcement_report.as_deref(),
                mig_devices: &gpu.mig_devices,
                allocations: gpu
                    .list_allocations()
                    .into_iter()
                    .map(|allocation| AllocationView {
                        memory_bytes: gpu.get_allocation_memory_bytes(&allocation),
                        labels: gpu
                            .get_pod_metadata(&allocation.owner)
                            .map_or_default(|pod| pod.labels.clone()),
                        allocation,
                    })
                    .collect(),
                unowned_memory_bytes: gpu.get_unowned_memory_bytes(),
                xids: snapshot
                    .faults
                    .get_fault_state(&gpu.identity.get_location())
                    .xid_counts
                    .iter()
                    .map(|(&xid, count)| XidView {
                        xid,
                        count: count.get_total(),
                        last_unix_seconds: count.last_seen_unix_seconds,
                    })
                    .collect(),
                readings,
                read_unix_seconds: read_times
                    .filter_map(|(group, time)| Some((group, time.as_ref()?.unix_seconds)))
                    .collect(),
            }
        });
    let node = NodeView {
        version: env!("CARGO_PKG_VERSION"),
        node_name: get_node_name(),
        is_ready: snapshot.devices.is_ready,
        is_detached: snapshot.devices.is_detached,
        config_error: snapshot.service.config_error.as_deref(),
        kubelet_status: snapshot.service.kubelet_status,
        backends: backends.collect(),
        message: snapshot.devices.get_no_gpus_reason(),
        gpus: gpus.collect(),
    };
    serde_json::to_vec(&node).expect("all map keys serialize as strings")
}
