//! One GPU's actor. A poll samples the GPU, runs its enforcer, reads the groups that are requested
//! or due, and publishes the result.
//!
//! The actor outlives every driver handle, so the enforcer's lock detection, back-off and pending
//! restore survive a reopened driver.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use enum_map::EnumMap;
use gpuwarden_device::{GpuIdentity, ReadingGroup, Result};
use gpuwarden_enforcer::{Enforcer, Mode, TaskProgress};

use super::{
    Collector, CollectorConfig, CollectorControl, DeviceHandle,
    busy_time::BusyCounter,
    peak_power::PeakPowerWindow,
    publish::{PollPublisher, PollResult},
    runtime_pm::{RuntimePm, RuntimePmState},
    scheduler::Scheduler,
    work::WorkCounter,
};
use crate::{
    accounting::{UsageAccumulator, WorkTotals},
    health::EventListener,
    time::read_timestamp,
};

pub(crate) struct GpuActor {
    gpu_key: Arc<str>,
    identity: Arc<GpuIdentity>,
    enforcer: Enforcer,
    scheduler: Scheduler,
    runtime_pm: RuntimePm,
    busy_counter: BusyCounter,
    work_counter: WorkCounter,
    peak_power: PeakPowerWindow,
    usage_accumulator: UsageAccumulator,
    publisher: PollPublisher,
    /// The inputs of the last poll.
    control: Option<CollectorControl>,
    /// True once the restore at exit has ended, successfully or not.
    has_finished_task: bool,
    /// The time of the last poll. `None` until the first poll after an attachment, a hang or a
    /// suspend.
    last_poll_time: Option<Instant>,
    process_ids: Vec<u32>,
}

impl GpuActor {
    pub(crate) fn new(identity: Arc<GpuIdentity>, config: &CollectorConfig) -> Self {
        let usage_store = config.state_directory.as_ref().filter(|_| config.is_service);
        let mut enforcer = config.create_enforcer(&identity);
        enforcer.set_settings_exported(config.exported_groups[ReadingGroup::Clocks]);
        Self {
            gpu_key: identity.get_key().into(),
            enforcer,
            peak_power: PeakPowerWindow::default(),
            scheduler: Scheduler::new(config.timing.clone(), [], Instant::now()),
            runtime_pm: RuntimePm::new(&identity, &config.sysfs),
            busy_counter: BusyCounter::default(),
            work_counter: WorkCounter::default(),
            usage_accumulator: UsageAccumulator::new(
                usage_store.map(|state| state.get_gpu_directory(&identity)),
                config.timing.slow_interval,
            ),
            publisher: PollPublisher::default(),
            control: None,
            has_finished_task: false,
            last_poll_time: None,
            process_ids: Vec::new(),
            identity,
        }
    }

    /// Call with each new driver handle, before the first poll through it.
    pub(crate) fn attach_device(&mut self, device: &DeviceHandle, config: &CollectorConfig) {
        self.identity = device.identity.clone();
        self.runtime_pm = RuntimePm::new(&self.identity, &config.sysfs);
        self.enforcer.attach_device(self.identity.clone(), device.reader.limits().clone());
        self.record_gap(device, config);
    }

    /// Call after a period in which the GPU was not read. The next poll reads every group.
    fn record_gap(&mut self, device: &DeviceHandle, config: &CollectorConfig) {
        let slow_groups = device
            .reader
            .get_slow_groups()
            .iter()
            .filter(|group| config.slow_groups.contains(group))
            .filter(|group| {
                **group != ReadingGroup::PeakPower || config.peak_power_window.is_some()
            });
        let groups = slow_groups.copied().chain([ReadingGroup::Activity]);
        self.scheduler = Scheduler::new(config.timing.clone(), groups, Instant::now());
        self.scheduler.exported_groups = config.exported_groups;
        self.last_poll_time = None;
        self.enforcer.invalidate_observations();
        self.usage_accumulator.record_gap();
    }

    /// Whether `control` has an input that the last poll did not have.
    pub(crate) fn has_new_inputs(&self, control: &CollectorControl) -> bool {
        let get_versions = |control: &CollectorControl| {
            [control.generation, control.allocations_generation, control.refresh_requests.latest_id]
        };
        self.control.as_ref().map(get_versions) != Some(get_versions(control))
    }

    /// When the next poll is due if no input changes.
    pub(crate) fn get_next_poll_time(&self, interval: Duration) -> Instant {
        let now = Instant::now();
        match &self.control {
            Some(control) if control.command.task.is_awaited() => {
                now + control.limit_retry_delay(interval)
            }
            _ if self.last_poll_time.is_none() => now + interval,
            _ => {
                let timer_deadline = self.scheduler.get_next_poll_time();
                // A read of the settings that is already overdue has failed, and waits for a sample.
                let time_until_settings_read =
                    self.enforcer.get_read_deadline().checked_sub(read_timestamp().since_boot);
                time_until_settings_read
                    .map_or(timer_deadline, |remaining| timer_deadline.min(now + remaining))
            }
        }
    }

    /// Polls the GPU once. `is_driver_open` is checked when the readings are published, so that none
    /// outlives its driver. Only an error that ends the attachment is returned.
    pub(crate) fn poll_gpu(
        &mut self,
        device: &mut DeviceHandle,
        listener: Option<&EventListener>,
        collector: &Collector,
        is_driver_open: impl Fn() -> bool,
    ) -> Result<()> {
        let control = collector.begin_poll(&self.gpu_key, &self.identity);
        let was_standby = self.control.as_ref().is_some_and(|previous| previous.is_standby);
        let refreshed_groups = self.apply_inputs(&control);
        if listener.is_some_and(EventListener::acknowledge_events) {
            self.scheduler.record_event();
        }
        let power_state = self.runtime_pm.poll_state(Instant::now());
        if power_state != RuntimePmState::Active
            && collector.try_skip_poll(
                &self.identity,
                power_state == RuntimePmState::Suspended,
                &control,
            )
        {
            self.record_gap(device, &collector.config);
            return Ok(());
        }

        device.was_hung = false;
        let mut result = PollResult::new(self.identity.clone());
        result.can_suspend = self.runtime_pm.can_suspend();
        result.has_event_listener = listener
            .is_some_and(|listener| listener.is_working(collector.config.timing.hang_timeout));
        let read_result = self.read_gpu(device, collector, &control, refreshed_groups, &mut result);
        result.has_event_listener &=
            !result.activity.is_mig_parent || collector.config.has_admin_capability == Some(true);
        let is_valid = read_result.is_ok() && !device.was_hung;
        if is_valid {
            self.update_counters(device, control.is_standby || was_standby, &mut result);
            if let Some(window) = collector.config.peak_power_window
                && result.has_read(ReadingGroup::PeakPower)
            {
                let watts = &mut result.readings.peak_power_watts;
                *watts = self.peak_power.add_read(*watts, window, Instant::now());
            }
        } else if device.was_hung {
            self.record_gap(device, &collector.config);
        }
        result.usage_table = self
            .usage_accumulator
            .take_changed_totals(&collector.scrape_log, read_timestamp().since_boot);
        result.has_changes = self.enforcer.has_changes();
        self.publisher.publish_result(collector, &mut result, || is_valid && is_driver_open());

        let pass = result.pass_result.filter(|_| read_result.is_ok());
        if let Some(pass) = &pass {
            self.has_finished_task = control.command.task.is_awaited()
                && !matches!(pass.progress, TaskProgress::Pending(_));
        }
        collector.end_poll(&self.gpu_key, &control, result.has_changes, pass);
        read_result
    }

    /// Applies the inputs that changed since the last poll, and returns the groups to refresh.
    fn apply_inputs(&mut self, control: &CollectorControl) -> EnumMap<ReadingGroup, bool> {
        let previous = self.control.replace(control.clone());
        let previous = previous.as_ref();
        self.scheduler.is_enforcing = control.command.policy.mode != Mode::Off;
        self.scheduler.has_workload = self.usage_accumulator.has_running_workload();
        let refreshed_groups = control
            .refresh_requests
            .get_groups_since(previous.map_or(0, |previous| previous.refresh_requests.latest_id));
        let has_new_command =
            previous.is_none_or(|previous| previous.generation != control.generation);
        self.has_finished_task &= !has_new_command;
        if has_new_command || refreshed_groups[ReadingGroup::Clocks] {
            self.enforcer.request_settings_read();
        }
        if previous.is_none_or(|previous| {
            previous.allocations_generation != control.allocations_generation
        }) {
            self.usage_accumulator.set_standby(control.is_standby);
            self.usage_accumulator
                .set_allocations(&control.claims, control.get_allocations(&self.gpu_key));
            if self.enforcer.set_users(control.get_gpu_users(&self.gpu_key)) {
                self.scheduler.request_group(ReadingGroup::Workloads);
            }
            let has_left_standby =
                previous.is_some_and(|previous| previous.is_standby && !control.is_standby);
            if has_left_standby || self.usage_accumulator.is_interval_outdated() {
                self.scheduler.request_group(ReadingGroup::Energy);
            }
        }
        self.scheduler.has_new_workload = !self.scheduler.exported_groups[ReadingGroup::Profiling]
            && self.usage_accumulator.is_interval_outdated();
        refreshed_groups
    }

    fn read_gpu(
        &mut self,
        device: &mut DeviceHandle,
        collector: &Collector,
        control: &CollectorControl,
        refreshed_groups: EnumMap<ReadingGroup, bool>,
        result: &mut PollResult,
    ) -> Result<()> {
        let now = Instant::now();
        let previous_poll_time = self.last_poll_time.replace(now);
        if previous_poll_time.is_none() {
            result.attach_time = Some(device.open_time);
            result.readings.properties = device.reader.properties().clone();
            result.read_groups.push(ReadingGroup::Properties);
        }
        // Invariant 4: no slow read delays the restore at exit.
        let is_restoring = control.command.task.is_awaited() && !control.are_enforcers_stopped;
        let due_groups = if is_restoring {
            EnumMap::default()
        } else {
            self.scheduler.take_due_groups(refreshed_groups, now)
        };

        result.read_activity(device, due_groups[ReadingGroup::Activity])?;
        if device.was_hung {
            return Ok(());
        }
        if refreshed_groups[ReadingGroup::Activity] && result.has_read(ReadingGroup::Activity) {
            result.publish_fast_group(collector, device.reader.limits());
        }
        if !self.has_finished_task && !control.are_enforcers_stopped {
            let activity = result.activity;
            result.pass_result =
                Some(result.measure_cost(ReadingGroup::Clocks, device, |device| {
                    self.enforcer.run_pass(device, &activity, &control.command, read_timestamp())
                })?);
        }
        self.busy_counter
            .advance_time(previous_poll_time.map_or(0.0, |time| (now - time).as_secs_f64()));
        if self.scheduler.is_sample_due(now) {
            self.record_sample(result, now);
        }

        let is_cancelled = |control: &CollectorControl| {
            control.is_detached
                || (control.command.task.is_awaited() && !control.are_enforcers_stopped)
        };
        for (group, _) in due_groups
            .into_iter()
            .filter(|(group, is_due)| *is_due && *group != ReadingGroup::Activity)
        {
            let remaining_warmup = if group == ReadingGroup::Profiling {
                device.reader.get_remaining_warmup()
            } else {
                Duration::ZERO
            };
            if device.was_hung
                || collector.wait_for_control(Instant::now() + remaining_warmup, is_cancelled)
            {
                // A detach can be reverted before the worker acts on it.
                self.scheduler.request_group(group);
            } else if group == ReadingGroup::Workloads {
                result.read_occupancy(device, &collector.config.process_tracer, &control.claims)?;
            } else {
                result.read_group(device, group)?;
            }
        }
        Ok(())
    }

    /// Uses the poll's activity as the timed sample.
    fn record_sample(&mut self, result: &mut PollResult, now: Instant) {
        let activity = &result.activity;
        let is_busy_time_sampled = self.scheduler.needs_busy_time()
            && !self.busy_counter.has_integral()
            && activity.utilization.is_some();
        let needs_full_rate = is_busy_time_sampled || self.enforcer.is_detection_pending();
        self.scheduler.record_sample(activity, needs_full_rate, now);
        self.busy_counter.record_sample(activity);
        self.runtime_pm.record_sample(activity.utilization == Some(0.0), now);
        // A short job might otherwise end before its memory usage is read.
        if !activity.is_idle()
            && self.usage_accumulator.lacks_peak_memory()
            && !result.has_read(ReadingGroup::Activity)
        {
            self.scheduler.request_group(ReadingGroup::Activity);
        }
        result.is_timed_sample = true;
    }

    /// Adds a successful poll to the busy time and to the workloads' usage.
    fn update_counters(
        &mut self,
        device: &mut DeviceHandle,
        is_standby: bool,
        result: &mut PollResult,
    ) {
        result.discard_out_of_range_values(device.reader.limits());
        if let Some(bytes) = result.readings.fast.memory.used_bytes {
            self.usage_accumulator.record_used_memory(bytes);
        }
        if let Some(occupancy) = &result.occupancy {
            self.usage_accumulator.record_occupancy(occupancy);
            let process_ids: Vec<_> =
                occupancy.processes.iter().flatten().map(|process| process.pid).collect();
            // Each process maps a part of BAR1, which is in the memory group.
            if std::mem::replace(&mut self.process_ids, process_ids) != self.process_ids
                && !result.has_read(ReadingGroup::Memory)
            {
                self.scheduler.expedite_group(ReadingGroup::Memory);
            }
        }
        if result.has_read(ReadingGroup::Pcie) {
            self.scheduler.record_pcie_read(&result.activity);
        }
        // If the filter leaves the profiling group unread, the samples give the busy time.
        let is_window_due = result.has_read(ReadingGroup::Profiling)
            || (result.has_read(ReadingGroup::Energy) && !self.scheduler.needs_busy_time());
        let is_window_open = is_window_due
            && !self
                .busy_counter
                .close_window(result.readings.profiling.busy_time, &result.activity);
        if result.has_read(ReadingGroup::Profiling)
            && !is_window_open
            && !result.activity.is_mig_parent
            && let Some(busy_totals) = self.busy_counter.get_totals()
        {
            let max_sm_hertz = device.reader.limits().max.sm.map(|mhz| f64::from(mhz) * 1e6);
            self.work_counter.add_window(&result.readings.profiling.gpu, busy_totals, max_sm_hertz);
        }
        // The older service has already counted this time. Prometheus treats the handover as a
        // counter reset, and would add the value of this service's counters again.
        if is_standby {
            self.busy_counter.restart_totals();
            self.work_counter.restart_totals();
            device.reader.restart_counters();
            result.readings.profiling.reset_counters();
        }
        result.busy_totals = self.busy_counter.get_totals();
        result.work_totals = if result.activity.is_mig_parent {
            WorkTotals::default()
        } else {
            WorkTotals {
                busy_ratio: self.busy_counter.get_last_ratio(),
                ..self.work_counter.get_totals()
            }
        };
        // Energy is divided by the busy time of the same interval, so both must close together.
        if result.has_read(ReadingGroup::Energy)
            && (!is_window_open || self.usage_accumulator.is_interval_outdated())
        {
            self.usage_accumulator.close_interval(
                &result.readings,
                result.busy_totals.map(|busy| busy.seconds),
                result.work_totals,
            );
        } else if result.occupancy.is_some() && self.usage_accumulator.is_interval_outdated() {
            self.scheduler.request_group(ReadingGroup::Energy);
        }
    }
}
