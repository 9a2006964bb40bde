//! Maps the driver's per-process memory and utilization readings to workloads.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use gpuwarden_device::{
    DeviceOccupancy, DeviceReader, GpuProcess, Metric, Readings, Result, Samples,
};
use serde::{Deserialize, Serialize};

use super::{Allocation, OwnerResolver, SlurmJob, WorkloadOwner};

#[derive(Clone)]
pub(crate) struct ProcessTracer {
    pub(crate) owner_resolver: Arc<dyn OwnerResolver>,
    /// Whether per-process series are exported, which requires per-process utilization.
    pub(crate) has_process_series: bool,
    pub(crate) system_namespaces: Vec<String>,
}

/// The usage of one process on a GPU or a MIG instance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProcessUsage {
    pub(crate) pid: u32,
    #[serde(rename = "instance")]
    pub(crate) mig_instance: Option<u32>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) utilization: Option<f64>,
    /// The container that it runs in, or its job, or both.
    pub(crate) owner: Option<WorkloadOwner>,
    /// The workload that its usage is attributed to. A Slurm job takes precedence over a container.
    #[serde(rename = "payer")]
    pub(crate) workload: Option<WorkloadOwner>,
}

impl ProcessUsage {
    /// Returns the implicit allocation of a job or a plain container that has a process on the GPU.
    /// Only the kubelet allocates a GPU to a pod.
    pub(crate) fn get_implicit_allocation(&self) -> Option<Allocation> {
        let owner = self.workload.clone().filter(|workload| workload.pod.is_empty())?;
        Some(Allocation { owner, mig_instance: self.mig_instance, ..Allocation::default() })
    }
}

impl ProcessTracer {
    /// Reads `ReadingGroup::Workloads`, and traces each process to its workload.
    pub(crate) fn read_occupancy(
        &self,
        gpu: &mut dyn DeviceReader,
        jobs: &[SlurmJob],
        readings: &mut Readings,
    ) -> Result<DeviceOccupancy<ProcessUsage>> {
        let DeviceOccupancy { mig_devices, processes, has_list_failed } =
            gpu.read_occupancy(readings)?;
        readings.process_count = processes.as_ref().map(|processes| {
            processes.iter().map(|process| process.pid).collect::<BTreeSet<_>>().len() as f64
        });
        let processes = processes.map(|processes| self.trace_processes(&processes, jobs, gpu));
        Ok(DeviceOccupancy { mig_devices, processes, has_list_failed })
    }

    fn trace_processes(
        &self,
        processes: &[GpuProcess],
        jobs: &[SlurmJob],
        gpu: &mut dyn DeviceReader,
    ) -> Vec<ProcessUsage> {
        let pids: Vec<_> = processes.iter().map(|process| process.pid).collect();
        let owners = self.owner_resolver.resolve_owners(&pids);
        let needs_utilization =
            owners.iter().any(Option::is_some) || (self.has_process_series && !pids.is_empty());
        let utilization_by_pid =
            if needs_utilization { gpu.read_process_utilization() } else { None };
        let build_usage = |(process, mut owner): (&GpuProcess, Option<WorkloadOwner>)| {
            let get_utilization = |utilization_by_pid: &std::collections::HashMap<u32, f64>| {
                utilization_by_pid.get(&process.pid).copied().unwrap_or(0.0)
            };
            let workload = owner.as_ref().and_then(|owner| self.resolve_workload(owner, jobs));
            if let Some((owner, workload)) = owner.as_mut().zip(workload.as_ref()) {
                owner.job_id = workload.job_id.clone();
            }
            ProcessUsage {
                pid: process.pid,
                mig_instance: process.instance_id,
                memory_bytes: process.memory_bytes,
                utilization: utilization_by_pid
                    .as_ref()
                    .map(get_utilization)
                    .filter(|utilization| utilization.is_finite()),
                owner,
                workload,
            }
        };
        processes.iter().zip(owners).map(build_usage).collect()
    }

    fn resolve_workload(&self, owner: &WorkloadOwner, jobs: &[SlurmJob]) -> Option<WorkloadOwner> {
        let id = &owner.job_id;
        if id.is_empty() {
            // Exclude `system_namespaces`: an MPS server runs its clients' kernels under its own
            // PID.
            return (!self.system_namespaces.contains(&owner.namespace)).then(|| owner.clone());
        }
        let recorded_job = jobs.iter().find(|job| job.owner.job_id == *id || job.sluid == *id);
        Some(
            recorded_job
                .map_or(WorkloadOwner { job_id: id.clone(), ..WorkloadOwner::default() }, |job| {
                    job.owner.clone()
                }),
        )
    }
}

/// Appends the series of each workload, and of the `max_process_count` largest processes.
pub(crate) fn append_process_samples(
    processes: &[ProcessUsage],
    max_process_count: usize,
    samples: &mut Samples,
) {
    for (owner, (bytes, utilization)) in
        sum_usage_by_key(processes, |process| process.owner.as_ref())
    {
        samples.add_labeled_value(Metric::WorkloadMemory, owner.get_labels(), bytes);
        samples.add_labeled_value(Metric::WorkloadUtilization, owner.get_labels(), utilization);
    }
    let by_pid = sum_usage_by_key(processes, |process| {
        (max_process_count > 0).then_some((process.pid, &process.owner))
    });
    let mut largest: Vec<_> = by_pid.into_iter().collect();
    largest.sort_by_key(|(_, (bytes, _))| Reverse(bytes.map(|bytes| bytes as u64)));
    for ((pid, owner), (bytes, utilization)) in largest.into_iter().take(max_process_count) {
        let [namespace, pod, container, job_id] =
            owner.as_ref().map(WorkloadOwner::get_labels).unwrap_or_default();
        let labels = [pid.to_string(), namespace, pod, container, job_id];
        samples.add_labeled_value(Metric::ProcessMemory, labels.clone(), bytes);
        samples.add_labeled_value(Metric::ProcessUtilization, labels, utilization);
    }
}

/// Sums memory and utilization by key. A sum is `None` if any of its terms is missing.
fn sum_usage_by_key<'a, K: Ord>(
    processes: &'a [ProcessUsage],
    get_key: impl Fn(&'a ProcessUsage) -> Option<K>,
) -> BTreeMap<K, (Option<f64>, Option<f64>)> {
    let add_optional = |sum: Option<f64>, term: Option<f64>| Some(sum? + term?);
    let mut sums = BTreeMap::new();
    for process in processes {
        if let Some(key) = get_key(process) {
            let (bytes, utilization) = sums.entry(key).or_insert((Some(0.0), Some(0.0)));
            *bytes = add_optional(*bytes, process.memory_bytes.map(|bytes| bytes as f64));
            *utilization = add_optional(*utilization, process.utilization);
        }
    }
    sums
}
