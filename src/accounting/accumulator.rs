//! Attributes one GPU's counters to its workloads as the collector reads them, and stores the totals.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuwarden_device::{DeviceOccupancy, MigDevice, Readings, readings::Unit};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Allocation, CounterSnapshot, DeviceClaims, GpuAllocations, PodTable, ProcessUsage, ScrapeLog,
    UsageAttributor, UsageTable, merge_allocations,
};
use crate::{state::GpuDirectory, time::read_timestamp};

/// How long an ended workload's series are retained, in slow intervals. `increase()` extrapolates
/// past the end of a series, and a long constant period reduces that error.
const RETENTION_INTERVALS: u32 = 60;
/// A workload whose peak memory is below this has not been observed on the GPU yet.
const MIN_USED_MEMORY_BYTES: u64 = 1 << 20;

/// What the busy time was spent on. The totals are `None` for a GPU with no profiling counters.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct WorkTotals {
    pub(crate) stalled_seconds: Option<f64>,
    /// The tensor work, as seconds at the maximum SM clock.
    pub(crate) tensor_peak_seconds: Option<f64>,
    /// Whether the latest profiling window was stalled.
    pub(crate) is_stalled: bool,
    /// The busy part of that window, also on a GPU with no profiling counters.
    pub(crate) busy_ratio: Option<f64>,
}

impl WorkTotals {
    pub(crate) fn clear_gauges(&mut self) {
        self.is_stalled = false;
        self.busy_ratio = None;
    }
}

/// The usage totals of one GPU's workloads.
#[derive(Default)]
pub(crate) struct UsageAccumulator {
    attributor: UsageAttributor,
    store: Option<GpuDirectory>,
    retention: Duration,
    /// True while an older service does the accounting.
    is_standby: bool,
    /// The allocations from the kubelet and Slurm's prologs. `None` until they are known.
    declared_allocations: Option<BTreeSet<Allocation>>,
    /// The jobs and containers that are detected only from their processes' cgroups.
    observed_allocations: BTreeSet<Allocation>,
    pods: Arc<PodTable>,
    mig_devices: Vec<MigDevice>,
    process_read_time: Option<Instant>,
    has_unpublished_changes: bool,
}

impl UsageAccumulator {
    /// Continues from the totals in `store`, if there is one.
    pub(crate) fn new(store: Option<GpuDirectory>, slow_interval: Duration) -> Self {
        let retention = slow_interval * RETENTION_INTERVALS;
        let mut accumulator = Self { store, retention, ..Self::default() };
        accumulator.load_totals();
        accumulator
    }

    fn load_totals(&mut self) {
        self.attributor = self.store.as_ref().map_or_default(GpuDirectory::load_usage);
        self.has_unpublished_changes = true;
    }

    /// Call after a time in which the GPU was not read, and its workloads may have ended.
    pub(crate) fn record_gap(&mut self) {
        self.attributor.record_gap();
    }

    /// Whether usage is being attributed to any workload.
    pub(crate) fn has_running_workload(&self) -> bool {
        self.attributor.usage_table.has_running_workload()
    }

    /// Whether the GPU has exactly one workload, whose memory usage has not been observed yet.
    pub(crate) fn lacks_peak_memory(&self) -> bool {
        let mut running =
            self.attributor.usage_table.workloads.iter().filter(|usage| usage.end_time.is_none());
        self.mig_devices.is_empty()
            && running
                .next()
                .is_some_and(|workload| workload.peak_memory_bytes < Some(MIN_USED_MEMORY_BYTES))
            && running.next().is_none()
    }

    /// Whether the allocations have changed, so that the current interval must be closed now.
    pub(crate) fn is_interval_outdated(&self) -> bool {
        self.get_allocations()
            .is_some_and(|allocations| self.attributor.is_interval_outdated(&allocations))
    }

    fn get_allocations(&self) -> Option<BTreeSet<Allocation>> {
        let declared = self.declared_allocations.clone()?;
        Some(merge_allocations(declared, self.observed_allocations.iter().cloned()))
    }

    /// `allocations` are this GPU's part of `claims`, or `None` if that is not known yet.
    pub(crate) fn set_allocations(
        &mut self,
        claims: &DeviceClaims,
        allocations: Option<&GpuAllocations>,
    ) {
        // No pod starts or ends while the kubelet is down, so its last response stays valid.
        let known_allocations = allocations.filter(|_| !claims.is_kubelet_pending);
        // For the same reason, the stored pods are assumed to be running until they can be listed.
        let are_pods_unknown =
            claims.assignments.is_none() || claims.are_pods_assumed || claims.is_hami_pending();
        let stored_pods = self.attributor.iter_pod_allocations().filter(|_| are_pods_unknown);
        self.declared_allocations = known_allocations
            .map(|gpu| gpu.pods.iter().chain(&gpu.jobs).chain(stored_pods).cloned().collect());
        self.pods = claims.pods.clone();
        self.update_labels();
    }

    fn update_labels(&mut self) {
        for usage in &mut self.attributor.usage_table.workloads {
            if let Some(metadata) = self.pods.get_metadata(&usage.owner)
                && usage.labels != metadata.labels
            {
                usage.labels = metadata.labels.clone();
                self.has_unpublished_changes = true;
            }
        }
    }

    /// When standby ends, the totals continue from those that the older service stored.
    pub(crate) fn set_standby(&mut self, is_standby: bool) {
        if self.is_standby && !is_standby {
            self.load_totals();
        }
        self.is_standby = is_standby;
    }

    pub(crate) fn record_occupancy(&mut self, occupancy: &DeviceOccupancy<ProcessUsage>) {
        self.mig_devices = occupancy.mig_devices.clone();
        // After a failed call, assume that the processes are unchanged.
        if occupancy.has_list_failed {
            return;
        }
        let processes = occupancy.processes.as_deref().unwrap_or_default();
        let previous_read = self.process_read_time.replace(Instant::now());
        let seconds = previous_read.map_or(0.0, |time| time.elapsed().as_secs_f64());
        self.attributor.add_processes(processes, seconds);
        self.observed_allocations =
            processes.iter().filter_map(ProcessUsage::get_implicit_allocation).collect();
    }

    pub(crate) fn record_used_memory(&mut self, bytes: f64) {
        self.attributor.add_used_memory(bytes as u64);
    }

    /// Attributes the time since the previous call. `readings` must have the energy and profiling
    /// groups of one poll, and `busy_seconds` and `work` are the GPU's totals at that poll.
    pub(crate) fn close_interval(
        &mut self,
        readings: &Readings,
        busy_seconds: Option<f64>,
        work: WorkTotals,
    ) {
        let next_allocations = match self.get_allocations() {
            Some(allocations) => allocations,
            // The workloads that the previous service stored may still be running.
            None if self.attributor.has_allocations() => return,
            None => BTreeSet::new(),
        };
        let instances = readings.profiling.instances.iter();
        let counters = CounterSnapshot {
            timestamp: read_timestamp().since_boot,
            joules: readings.energy.joules,
            busy_seconds,
            stalled_seconds: work.stalled_seconds,
            tensor_peak_seconds: work.tensor_peak_seconds,
            busy_seconds_by_instance: instances
                .filter_map(|(id, activity)| Some((*id, activity.seconds[Unit::Graphics]?)))
                .collect(),
        };
        let had_workloads = !self.attributor.usage_table.workloads.is_empty();
        self.attributor.close_interval(
            counters,
            &self.mig_devices,
            next_allocations,
            self.retention,
        );
        self.update_labels();
        self.has_unpublished_changes = true;
        if let Some(store) = &self.store
            && had_workloads
            && self.attributor.usage_table.workloads.is_empty()
            && !self.is_standby
        {
            store.save_usage(None);
        }
    }

    /// Returns the totals if they have changed. Saves them first, so that the counters never
    /// decrease across a restart. `now` is the time since boot.
    pub(crate) fn take_changed_totals(
        &mut self,
        scrape_log: &Mutex<ScrapeLog>,
        now: Duration,
    ) -> Option<Arc<UsageTable>> {
        let is_scraped_since = |time| scrape_log.lock().is_scraped_by_all_clients(time, now);
        for usage in &mut self.attributor.usage_table.workloads {
            if !usage.is_exported && is_scraped_since(usage.start_time) {
                usage.is_exported = true;
                self.has_unpublished_changes = true;
            }
            if usage.is_exported && usage.retention_start_time.is_none() {
                let is_scraped = usage.end_time.is_some_and(is_scraped_since);
                usage.retention_start_time = is_scraped.then_some(now);
            }
        }
        if !self.has_unpublished_changes || self.is_standby {
            return None;
        }
        self.has_unpublished_changes = false;
        if let Some(store) = &self.store
            && !self.attributor.usage_table.workloads.is_empty()
        {
            store.save_usage(Some(&self.attributor));
        }
        Some(Arc::new(self.attributor.usage_table.clone()))
    }
}
