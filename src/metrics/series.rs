//! Builds the series that derive from the snapshot's state, in addition to the backends' readings.

use std::cmp::Reverse;

use gpuwarden_device::{Metric, ReadingGroup, Samples, Vendor};
use gpuwarden_diagnostics::StepResult;
use strum::VariantArray;

use crate::{
    accounting::sanitize_label_name,
    health::{FaultState, HealthState, HealthStatus},
    snapshot::{Availability, BackendState, GpuState, KubeletStatus, Snapshot},
};

/// All the series of one GPU.
pub(crate) struct GpuSeries<'a> {
    pub(crate) uuid: String,
    pub(crate) state: &'a GpuState,
    pub(crate) fault_state: &'a FaultState,
    pub(crate) health_status: HealthStatus,
    pub(crate) samples: Samples,
}

impl<'a> GpuSeries<'a> {
    /// `scrape_groups` are the groups that a scrape refreshes.
    pub(crate) fn collect_from_snapshot(
        snapshot: &'a Snapshot,
        scrape_groups: &[ReadingGroup],
    ) -> Vec<Self> {
        let build_gpu_series =
            |(uuid, state, health_status): (String, &'a GpuState, HealthStatus)| {
                let fault_state = snapshot.faults.get_fault_state(&state.identity.get_location());
                let mut samples = build_state_samples(state, scrape_groups);
                append_health_samples(
                    state,
                    fault_state,
                    &health_status,
                    snapshot.faults.is_kernel_log_up,
                    &mut samples,
                );
                state.append_samples(snapshot.devices.max_process_count, &mut samples);
                Self { uuid, state, fault_state, health_status, samples }
            };
        snapshot.evaluate_gpu_health().into_iter().map(build_gpu_series).collect()
    }
}

fn format_label_value(value: Option<impl ToString>) -> String {
    value.map_or_default(|value| value.to_string())
}

fn build_state_samples(gpu: &GpuState, scrape_groups: &[ReadingGroup]) -> Samples {
    let mut samples = Samples::default();
    let identity = &*gpu.identity;
    let is_up = !gpu.is_down();
    samples.add_flag(Metric::Up, is_up);
    samples.add_flag(
        Metric::Suspended,
        (gpu.can_suspend && is_up).then_some(gpu.availability == Availability::Suspended),
    );
    samples.add_info(
        Metric::Info,
        [
            identity.vendor.to_string(),
            identity.name.clone(),
            format_label_value(identity.pci_bus_id),
            identity.serial.clone(),
            identity.architecture.clone(),
            identity.driver_version.clone(),
            identity.cuda_version.clone(),
            identity.vbios_version.clone(),
            format_label_value(identity.numa_node),
            identity.virtualization.clone(),
            format_label_value(identity.is_simulated.then_some(true)),
        ],
    );
    samples.add_info(Metric::RecoveryAction, [gpu.recovery_action.map_or("", Into::into)]);
    let read_times = scrape_groups.iter().filter_map(|group| gpu.read_times[*group]);
    samples.add_value(
        Metric::ReadingTimestamp,
        read_times.min_by_key(|time| time.time_since_boot).map(|time| time.unix_seconds),
    );
    if let Some(report) = &gpu.enforcement_report {
        report.write_samples(&mut samples);
    }
    if let Some(busy_totals) = gpu.busy_totals {
        samples.add_value(Metric::BusySeconds, busy_totals.seconds);
        samples.add_value(Metric::BusyCycles, busy_totals.cycles.round());
    }
    let round_to_milliseconds =
        |seconds: Option<f64>| seconds.map(|seconds| (seconds * 1e3).round() / 1e3);
    samples
        .add_value(Metric::StalledSeconds, round_to_milliseconds(gpu.work_totals.stalled_seconds));
    samples.add_value(
        Metric::TensorPeakSeconds,
        round_to_milliseconds(gpu.work_totals.tensor_peak_seconds),
    );
    for allocation in gpu.list_allocations() {
        let [namespace, pod, container, job_id, user, account, partition] =
            allocation.owner.get_all_labels();
        let resource = allocation.resource;
        let mig_instance = format_label_value(allocation.mig_instance);
        samples.add_info(
            Metric::AllocationInfo,
            [namespace, pod, container, job_id, user, account, partition, resource, mig_instance],
        );
    }
    gpu.usage_table.append_samples(&mut samples);
    samples
}

fn append_health_samples(
    gpu: &GpuState,
    fault_state: &FaultState,
    health_status: &HealthStatus,
    is_kernel_log_up: Option<bool>,
    samples: &mut Samples,
) {
    for state in HealthState::VARIANTS {
        samples.add_labeled_value(
            Metric::HealthState,
            [<&str>::from(state)],
            f64::from(*state == health_status.state),
        );
    }
    for report in &health_status.faults {
        samples.add_info::<&str, 3>(
            Metric::FaultInfo,
            [report.fault.into(), report.severity.into(), report.action.into()],
        );
    }
    if gpu.identity.vendor == Vendor::Nvidia {
        samples.add_labeled_value(
            Metric::FaultSourceUp,
            ["events"],
            f64::from(gpu.has_event_listener),
        );
    }
    samples.add_labeled_value(
        Metric::FaultSourceUp,
        ["kernel_log"],
        is_kernel_log_up.map(f64::from),
    );
    if let Some(record) = &fault_state.stored.diagnostic {
        samples.add_value(Metric::DiagnosticPassed, f64::from(record.result != StepResult::Failed));
        samples.add_value(Metric::DiagnosticTime, record.unix_seconds);
    }
    samples.add_value(Metric::DownSince, health_status.down_since_unix_seconds);
    for (code, count) in &fault_state.xid_counts {
        samples.add_labeled_value(Metric::XidErrors, [code.to_string()], count.get_total() as f64);
        samples.add_labeled_value(
            Metric::XidLast,
            [code.to_string()],
            count.last_seen_unix_seconds,
        );
    }
}

/// Returns the labels of `gpu_workload_labels_info`, whose names depend on the configuration.
pub(crate) fn list_pod_label_sets(gpus: &[GpuSeries]) -> Vec<Vec<(String, String)>> {
    let mut workloads: Vec<_> =
        gpus.iter().flat_map(|gpu| &gpu.state.usage_table.workloads).collect();
    workloads.retain(|usage| !usage.labels.is_empty());
    // If a pod's name has been reused, the labels are those of the latest pod.
    workloads
        .sort_by_key(|usage| (&usage.owner.namespace, &usage.owner.pod, Reverse(usage.start_time)));
    workloads.dedup_by_key(|usage| (&usage.owner.namespace, &usage.owner.pod));
    let mut label_sets = Vec::new();
    for usage in workloads {
        let mut labels = vec![
            ("namespace".into(), usage.owner.namespace.clone()),
            ("pod".into(), usage.owner.pod.clone()),
        ];
        labels.extend(
            usage
                .labels
                .iter()
                .map(|(key, value)| (format!("label_{}", sanitize_label_name(key)), value.clone())),
        );
        label_sets.push(labels);
    }
    label_sets
}

pub(crate) fn build_service_samples(snapshot: &Snapshot) -> Samples {
    let mut samples = Samples::default();
    samples.add_info(Metric::BuildInfo, [env!("CARGO_PKG_VERSION")]);
    for (vendor, state) in snapshot.devices.iter_relevant_backends() {
        samples.add_labeled_value(
            Metric::BackendUp,
            [vendor.to_string()],
            f64::from(*state == BackendState::Up),
        );
        if let Some(reason) = state.get_down_reason() {
            samples.add_info(Metric::BackendReason, [vendor.to_string(), reason.into()]);
        }
    }
    samples.add_flag(Metric::Standby, snapshot.service.is_standby.then_some(true));
    for number in &snapshot.service.unmatched_rule_numbers {
        samples.add_info(Metric::UnmatchedRule, [number.to_string()]);
    }
    for entry in &snapshot.faults.overrides.0 {
        samples
            .add_info(Metric::HealthOverride, [entry.format_match(), entry.severity.to_string()]);
    }
    samples.add_flag(Metric::Detached, snapshot.devices.is_detached);
    samples.add_flag(Metric::ConfigOk, snapshot.service.config_error.is_none());
    for (group, cost) in snapshot.devices.costs.iter().filter(|(_, cost)| cost.poll_count > 0) {
        let group = [<&str>::from(group)];
        samples.add_labeled_value(Metric::Polls, group, cost.poll_count as f64);
        samples.add_labeled_value(
            Metric::PollSeconds,
            group,
            cost.duration.as_micros() as f64 / 1e6,
        );
        samples.add_labeled_value(Metric::PollErrors, group, cost.error_count as f64);
    }
    for (metric, count) in &snapshot.devices.out_of_range_counts {
        samples.add_labeled_value(Metric::OutOfRangeReadings, [metric.clone()], *count as f64);
    }
    samples.add_value(Metric::ProcessResident, snapshot.service.resident_bytes);
    samples.add_value(Metric::ProcessFds, snapshot.service.descriptor_count);
    samples.add_value(Metric::LogDropped, crate::log::get_dropped_line_count() as f64);
    samples.add_flag(Metric::OtlpUp, snapshot.service.is_otlp_up);
    samples.add_flag(Metric::PodWatchUp, snapshot.service.is_pod_watch_up);
    samples.add_flag(Metric::NodeConditionUp, snapshot.service.is_node_condition_up);
    samples.add_flag(
        Metric::KubeletUp,
        snapshot.service.kubelet_status.map(|status| status != KubeletStatus::Down),
    );
    if snapshot.service.kubelet_status == Some(KubeletStatus::Up) {
        samples.add_value(Metric::UnmatchedDevices, snapshot.devices.unmatched_device_count as f64);
    }
    samples
}
