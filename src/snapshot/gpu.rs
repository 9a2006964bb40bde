//! The published state of one GPU.

use std::{sync::Arc, time::Duration};

use enum_map::EnumMap;
use gpuwarden_device::{
    ClockEventReasons, GpuIdentity, MigDevice, ReadingGroup, Readings, Samples,
    readings::RecoveryAction,
};
use gpuwarden_enforcer::EnforcementReport;
use serde::{Deserialize, Serialize};

use crate::{
    accounting::{
        Allocation, GpuAllocations, PodMetadata, ProcessUsage, UsageTable, WorkTotals,
        WorkloadOwner, append_process_samples, merge_allocations,
    },
    health::Availability,
    time::{get_unix_time, read_timestamp},
};

pub(crate) const PERSISTENCE_MODE_WARNING: &str = "persistence mode is off, so the driver may reset a setting while no process has the GPU open; enable it with nvidia-smi -pm 1";

/// When a group was read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ReadTime {
    /// For computing ages, since the wall clock can be stepped.
    pub(crate) time_since_boot: Duration,
    pub(crate) unix_seconds: f64,
}

impl ReadTime {
    pub(crate) fn now() -> Self {
        let unix_seconds = (get_unix_time() * 1e3).floor() / 1e3;
        Self { time_since_boot: read_timestamp().since_boot, unix_seconds }
    }
}

/// The time in which a kernel ran, and the SM clock integrated over that time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BusyTotals {
    pub(crate) seconds: f64,
    pub(crate) cycles: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GpuState {
    pub(crate) identity: Arc<GpuIdentity>,
    pub(crate) availability: Availability,
    /// Whether runtime power management may suspend it.
    pub(crate) can_suspend: bool,
    /// Whether its event listener is working.
    pub(crate) has_event_listener: bool,
    pub(crate) readings: Readings,
    pub(crate) read_times: EnumMap<ReadingGroup, Option<ReadTime>>,
    /// False if the last read of the fast group returned no values.
    pub(crate) has_fast_readings: bool,
    pub(crate) enforcement_report: Option<Arc<EnforcementReport>>,
    pub(crate) busy_totals: Option<BusyTotals>,
    pub(crate) work_totals: WorkTotals,
    /// By bit: how often each clock event reason has become active between two polls.
    pub(crate) clock_event_counts: [u32; ClockEventReasons::COMMON_COUNT],
    /// The recovery action that the driver reported after the GPU went down.
    pub(crate) recovery_action: Option<RecoveryAction>,
    pub(crate) mig_devices: Vec<MigDevice>,
    /// The processes on the GPU, or `None` if the driver does not list them.
    pub(crate) processes: Option<Arc<[ProcessUsage]>>,
    /// The GPU's allocations, or `None` until the device claims have been matched to GPUs.
    pub(crate) allocations: Option<Arc<GpuAllocations>>,
    /// True once the pods in `allocations` are too old to export.
    pub(crate) are_pods_stale: bool,
    pub(crate) usage_table: Arc<UsageTable>,
}

impl GpuState {
    /// Removes the readings and sets `availability`. The counters that gpuwarden accumulates are
    /// kept, and so is the last process list of a GPU that is down.
    pub(crate) fn clear_readings(&mut self, availability: Availability) {
        self.has_event_listener &= availability != Availability::NotEnumerated;
        self.availability = availability;
        self.readings = Readings::default();
        self.read_times.clear();
        self.has_fast_readings = false;
        self.work_totals.clear_gauges();
        self.enforcement_report = None;
        if !matches!(self.availability, Availability::Down(..)) {
            self.processes = None;
        }
    }

    /// Removes the readings of `group`, and the counters that are derived from them.
    pub(super) fn omit_group(&mut self, group: ReadingGroup) {
        self.readings.replace_group(group, &mut Readings::default());
        match group {
            ReadingGroup::Profiling => (self.busy_totals, self.work_totals) = Default::default(),
            ReadingGroup::Energy => self.usage_table = Arc::default(),
            _ => {}
        }
    }

    /// Removes the readings of `group` that are not cumulative.
    pub(super) fn omit_gauges(&mut self, group: ReadingGroup) {
        match group {
            ReadingGroup::Energy => self.readings.energy.module_power_watts = None,
            ReadingGroup::Profiling => {
                self.readings.profiling.clear_gauges();
                self.work_totals.clear_gauges();
            }
            ReadingGroup::Traffic => {}
            _ => self.omit_group(group),
        }
    }

    pub(crate) fn is_down(&self) -> bool {
        matches!(self.availability, Availability::Down(..) | Availability::NotEnumerated)
    }

    pub(crate) fn lacks_persistence(&self) -> bool {
        self.readings.modes.is_persistent == Some(false)
    }

    /// Appends the readings, and the series of at most `max_process_count` processes.
    pub(crate) fn append_samples(&self, max_process_count: usize, samples: &mut Samples) {
        self.readings.append_samples(samples);
        if let Some(processes) = &self.processes
            && self.readings.process_count.is_some()
        {
            append_process_samples(processes, max_process_count, samples);
        }
    }

    pub(crate) fn iter_pods(&self) -> impl DoubleEndedIterator<Item = &Allocation> {
        let allocations = if self.are_pods_stale { None } else { self.allocations.as_ref() };
        allocations.into_iter().flat_map(|allocations| &allocations.pods)
    }

    pub(crate) fn get_pod_metadata(&self, owner: &WorkloadOwner) -> Option<&PodMetadata> {
        self.allocations.as_ref()?.pod_table.get_metadata(owner)
    }

    /// Returns the pods, then the jobs that a prolog has recorded, and the jobs and plain containers
    /// that have a process on the GPU.
    pub(crate) fn list_allocations(&self) -> Vec<Allocation> {
        let recorded_jobs =
            self.allocations.iter().flat_map(|allocations| allocations.jobs.iter().cloned());
        let processes = self.processes.iter().flat_map(|processes| processes.iter());
        let others = merge_allocations(
            recorded_jobs.collect(),
            processes.filter_map(ProcessUsage::get_implicit_allocation),
        );
        self.iter_pods().cloned().chain(others).collect()
    }

    /// The memory of the allocation's processes, if any can be traced to a workload.
    pub(crate) fn get_allocation_memory_bytes(&self, allocation: &Allocation) -> Option<u64> {
        let is_in_allocation = |process: &&ProcessUsage| {
            process.workload.as_ref() == Some(&allocation.owner)
                && allocation.mig_instance.is_none_or(|id| process.mig_instance == Some(id))
        };
        self.get_traced_processes()?
            .iter()
            .filter(is_in_allocation)
            .map(|process| process.memory_bytes)
            .sum()
    }

    /// The used memory that does not belong to any allocation's processes.
    pub(crate) fn get_unowned_memory_bytes(&self) -> Option<u64> {
        let used_bytes = self.readings.fast.memory.used_bytes? as u64;
        let allocations = self.list_allocations();
        if allocations.is_empty() {
            return Some(used_bytes);
        }
        let is_unowned = |process: &&ProcessUsage| {
            allocations
                .iter()
                .all(|allocation| process.workload.as_ref() != Some(&allocation.owner))
        };
        self.get_traced_processes()?
            .iter()
            .filter(is_unowned)
            .map(|process| process.memory_bytes)
            .sum()
    }

    /// Returns the processes if at least one has a known owner. In a container, processes can be
    /// hidden or untraceable, which must not be reported as no usage. The last list of a GPU that is
    /// down is outdated.
    fn get_traced_processes(&self) -> Option<&[ProcessUsage]> {
        self.processes
            .as_deref()
            .filter(|_| !self.is_down())
            .filter(|processes| processes.iter().any(|process| process.owner.is_some()))
    }
}
