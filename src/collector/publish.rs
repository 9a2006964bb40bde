//! The result of one poll, and its publication to the health monitor, the snapshot and the
//! timeline.

use std::{sync::Arc, time::Instant};

use gpuwarden_device::{
    ActivitySample, ClockEventReasons, DeviceLimits, DeviceOccupancy, Error, GpuIdentity, Metric,
    ReadingGroup, Readings, Result, readings::FastReadings,
};
use gpuwarden_enforcer::PassResult;

use super::{Collector, DeviceHandle};
use crate::{
    accounting::{DeviceClaims, ProcessTracer, ProcessUsage, UsageTable, WorkTotals},
    health::PollObservation,
    snapshot::{
        Availability, BackendState, BusyTotals, DeviceTable, GroupCost, PERSISTENCE_MODE_WARNING,
        ReadTime,
    },
    time::get_unix_time,
};

/// The result of one poll.
#[derive(Default)]
pub(crate) struct PollResult {
    identity: Arc<GpuIdentity>,
    start_time: Option<ReadTime>,
    /// Set on the first poll after a gap, to the uptime at which the handle was opened.
    pub(crate) attach_time: Option<f64>,
    pub(crate) activity: ActivitySample,
    pub(crate) is_timed_sample: bool,
    /// Has values only for `read_groups`.
    pub(crate) readings: Readings,
    pub(crate) read_groups: Vec<ReadingGroup>,
    pub(crate) occupancy: Option<DeviceOccupancy<ProcessUsage>>,
    pub(crate) pass_result: Option<PassResult>,
    pub(crate) busy_totals: Option<BusyTotals>,
    pub(crate) work_totals: WorkTotals,
    /// The workloads' totals, if they have changed.
    pub(crate) usage_table: Option<Arc<UsageTable>>,
    /// The clock event reasons that were not active at the previous poll.
    new_reasons: ClockEventReasons,
    pub(crate) can_suspend: bool,
    pub(crate) has_event_listener: bool,
    /// Whether the enforcer's journal has an outstanding change.
    pub(crate) has_changes: bool,
    costs: Vec<(ReadingGroup, GroupCost)>,
    out_of_range_metrics: Vec<Metric>,
}

impl PollResult {
    pub(crate) fn new(identity: Arc<GpuIdentity>) -> Self {
        Self { identity, start_time: Some(ReadTime::now()), ..Self::default() }
    }

    pub(crate) fn has_read(&self, group: ReadingGroup) -> bool {
        self.read_groups.contains(&group)
    }

    /// Runs `read`, and adds its duration and its error count to the cost of `group`.
    pub(crate) fn measure_cost<T>(
        &mut self,
        group: ReadingGroup,
        device: &mut DeviceHandle,
        read: impl FnOnce(&mut DeviceHandle) -> Result<T>,
    ) -> Result<T> {
        let start_time = Instant::now();
        let result = read(device);
        let has_failed = result.as_ref().is_err_and(|error| *error != Error::PropertiesChanged);
        let error_count = device.reader.take_error_count().max(has_failed.into());
        self.costs.push((
            group,
            GroupCost { poll_count: 1, duration: start_time.elapsed(), error_count },
        ));
        result
    }

    /// Reads the activity sample and, if `with_fast_group` is set, the rest of the fast group.
    pub(crate) fn read_activity(
        &mut self,
        device: &mut DeviceHandle,
        with_fast_group: bool,
    ) -> Result<()> {
        let mut fast = FastReadings::default();
        self.activity = self.measure_cost(ReadingGroup::Activity, device, |device| {
            device.call_reader(|reader| {
                if with_fast_group {
                    reader.read_fast_group(&mut fast)
                } else {
                    reader.read_activity()
                }
            })
        })?;
        self.activity.discard_out_of_range_values(device.reader.limits());
        self.readings.fast = fast;
        self.read_groups.extend(with_fast_group.then_some(ReadingGroup::Activity));
        Ok(())
    }

    pub(crate) fn read_group(
        &mut self,
        device: &mut DeviceHandle,
        group: ReadingGroup,
    ) -> Result<()> {
        let mut readings = std::mem::take(&mut self.readings);
        self.measure_cost(group, device, |device| {
            device.call_reader(|reader| reader.read_group(group, &mut readings))
        })?;
        self.readings = readings;
        self.read_groups.push(group);
        Ok(())
    }

    pub(crate) fn read_occupancy(
        &mut self,
        device: &mut DeviceHandle,
        process_tracer: &ProcessTracer,
        claims: &DeviceClaims,
    ) -> Result<()> {
        let mut readings = std::mem::take(&mut self.readings);
        self.occupancy = Some(self.measure_cost(ReadingGroup::Workloads, device, |device| {
            device.call_reader(|reader| {
                process_tracer.read_occupancy(reader, &claims.jobs, &mut readings)
            })
        })?);
        self.readings = readings;
        self.read_groups.push(ReadingGroup::Workloads);
        Ok(())
    }

    pub(crate) fn discard_out_of_range_values(&mut self, limits: &DeviceLimits) {
        if !self.read_groups.is_empty() {
            self.out_of_range_metrics = self.readings.discard_out_of_range_values(limits);
        }
    }

    /// Publishes the fast group early, so that slow calls do not delay it for a request. A GPU that
    /// is not up is published only at the end of the poll.
    pub(crate) fn publish_fast_group(&self, collector: &Collector, limits: &DeviceLimits) {
        let mut readings = Readings { fast: self.readings.fast.clone(), ..Readings::default() };
        readings.discard_out_of_range_values(limits);
        collector.store.update_devices(|devices| {
            if let Some(gpu) = devices.gpus.get_mut(self.identity.get_key().as_str())
                && gpu.read_times[ReadingGroup::Activity].is_some()
            {
                let gpu = Arc::make_mut(gpu);
                gpu.readings.fast = readings.fast;
                gpu.read_times[ReadingGroup::Activity] = self.start_time;
            }
        });
    }

    fn add_costs(&self, devices: &mut DeviceTable) {
        for (group, cost) in &self.costs {
            let total = &mut devices.costs[*group];
            total.poll_count += cost.poll_count;
            total.duration += cost.duration;
            total.error_count += cost.error_count;
        }
        for metric in &self.out_of_range_metrics {
            *devices
                .out_of_range_counts
                .entry(metric.get_declaration().name.into())
                .or_default() += 1;
        }
    }

    /// Moves the readings into `devices`.
    fn update_gpu(&mut self, devices: &mut DeviceTable) -> GpuChanges {
        let is_attached = self.attach_time.is_some();
        if is_attached {
            devices.remove_placeholders(&self.identity);
        }
        devices.backends.insert(self.identity.vendor, BackendState::Up);
        let is_ready = devices.is_ready;
        let gpu = devices.get_or_insert_gpu(&self.identity.get_key().into(), &self.identity);
        let mut changes = GpuChanges {
            has_recovered: is_ready && gpu.is_down(),
            has_new_devices: is_attached,
            lacks_persistence: false,
        };
        gpu.availability = Availability::Up;
        gpu.can_suspend = self.can_suspend;
        gpu.has_event_listener = self.has_event_listener;
        gpu.recovery_action = None;
        gpu.enforcement_report = self.pass_result.as_ref().map(|pass| pass.report.clone());
        gpu.busy_totals = self.busy_totals;
        gpu.work_totals = self.work_totals;
        for (bit, count) in gpu.clock_event_counts.iter_mut().enumerate() {
            *count += u32::from(self.new_reasons.contains(ClockEventReasons(1 << bit)));
        }
        if self.has_read(ReadingGroup::Activity) {
            gpu.has_fast_readings = self.readings.fast != FastReadings::default();
        }
        for group in &self.read_groups {
            gpu.readings.replace_group(*group, &mut self.readings);
            gpu.read_times[*group] = self.start_time;
        }
        if let Some(DeviceOccupancy { mig_devices, processes, .. }) = self.occupancy.take() {
            changes.has_new_devices |= mig_devices != gpu.mig_devices;
            gpu.mig_devices = mig_devices;
            gpu.processes = processes.map(Into::into);
        }
        if let Some(usage_table) = self.usage_table.take() {
            gpu.usage_table = usage_table;
        }
        GpuChanges { lacks_persistence: gpu.lacks_persistence(), ..changes }
    }
}

/// The changes from publishing a poll that need further action.
#[derive(Default)]
struct GpuChanges {
    has_recovered: bool,
    /// Whether the GPU or its MIG devices are new, so that the claims must be matched again.
    has_new_devices: bool,
    lacks_persistence: bool,
}

/// Publishes the polls of one GPU.
#[derive(Default)]
pub(crate) struct PollPublisher {
    has_logged_persistence_warning: bool,
    last_reasons: Option<ClockEventReasons>,
}

impl PollPublisher {
    /// Unless `is_valid`, only the poll's cost and the enforcer's events are published.
    pub(crate) fn publish_result(
        &mut self,
        collector: &Collector,
        result: &mut PollResult,
        is_valid: impl Fn() -> bool,
    ) {
        let store = &collector.store;
        let gpu = result.identity.clone();
        let location = gpu.get_location();
        let now = get_unix_time();
        if is_valid() {
            if let Some(reasons) = result.activity.reasons {
                let last_reasons = self.last_reasons.replace(reasons).unwrap_or(reasons);
                result.new_reasons = ClockEventReasons(reasons.0 & !last_reasons.0);
            }
            if result.attach_time.is_some() {
                store.health_monitor.attach_card(&gpu);
            }
            store.health_monitor.update_fault_state(&location, gpu.vendor, |fault_state, now| {
                fault_state.record_observation(&PollObservation {
                    gpu: &gpu,
                    activity: &result.activity,
                    readings: &result.readings,
                    attach_uptime_seconds: result.attach_time,
                    now,
                    slow_interval: collector.config.timing.slow_interval,
                });
            });
            let has_slowdown_fault = store.health_monitor.has_slowdown_fault(&location);
            let mut timeline = store.timeline.lock();
            let timeline = timeline.get_or_insert_gpu(&location);
            timeline.events.record_up(None);
            timeline.events.record_throttling(
                &result.activity,
                &result.readings,
                has_slowdown_fault,
                now,
            );
            if result.is_timed_sample {
                timeline.time_series.add_sample(&result.activity, result.activity.power_watts, now);
            }
        }
        for event in result.pass_result.iter().flat_map(|pass| &pass.events) {
            store.timeline.lock().get_or_insert_gpu(&location).events.add_setting_event(event);
        }
        let changes = store.update_devices(|devices| {
            result.add_costs(devices);
            if is_valid() { result.update_gpu(devices) } else { GpuChanges::default() }
        });
        if changes.has_new_devices {
            collector.update_allocations(|_, _| {});
        }
        if changes.has_recovered {
            tracing::info!(%gpu, "recovered");
        }
        if changes.lacks_persistence && result.has_changes && !self.has_logged_persistence_warning {
            self.has_logged_persistence_warning = true;
            tracing::warn!(%gpu, "{PERSISTENCE_MODE_WARNING}");
        }
    }
}
