//! Tracks the jobs that `gpuwarden slurm` records, and checks each against what runs on the node.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use super::steps::{StepKind, StepSockets};
use crate::{
    accounting::{JobDevice, JobList, SlurmJob},
    collector::Collector,
    config::Config,
    snapshot::DeviceTable,
    state::StateDirectory,
    time::read_timestamp,
};

/// What has been observed of one run of a job.
#[derive(Default)]
struct JobObservation {
    had_lifetime_step: bool,
    /// Whether the previous check found no step. A read of the socket table is not atomic, so one
    /// check is no proof.
    had_no_step: bool,
    /// Replaces the recorded devices, if the job's processes contradict them.
    observed_devices: Option<Vec<JobDevice>>,
}

pub(crate) struct JobMonitor {
    procfs: PathBuf,
    /// Maximum time from a job's prolog to its first step.
    startup_timeout: Duration,
    last_check_time: Option<Instant>,
    /// By the job's start time, which identifies a run.
    observations: BTreeMap<Duration, JobObservation>,
    has_warned: bool,
}

impl JobMonitor {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            procfs: config.procfs.clone(),
            startup_timeout: config.poll.slow_interval,
            last_check_time: None,
            observations: BTreeMap::new(),
            has_warned: false,
        }
    }

    /// Removes the jobs whose epilog did not run. Such a job has no step, and either a later job has
    /// its GPU, or it had a step that lasts as long as the job. Any other may be between two steps.
    fn remove_stale_jobs(&mut self, state_directory: &StateDirectory, jobs: &mut Vec<SlurmJob>) {
        let is_recent = |check_time: Instant| check_time.elapsed() < self.startup_timeout / 2;
        if jobs.is_empty() || self.last_check_time.is_some_and(is_recent) {
            return;
        }
        self.last_check_time = Some(Instant::now());
        let Some(sockets) = StepSockets::read_from_procfs(&self.procfs) else { return };
        let all_jobs = jobs.clone();
        jobs.retain(|job| {
            let step = sockets.find_step_kind(job);
            let observation = self.observations.entry(job.start_time).or_default();
            observation.had_lifetime_step |= step == Some(StepKind::Lifetime);
            let had_no_step = std::mem::replace(&mut observation.had_no_step, step.is_none());
            let is_superseded = read_timestamp().since_boot > job.start_time + self.startup_timeout
                && all_jobs.iter().any(|other_job| {
                    other_job.start_time > job.start_time && other_job.has_shared_device(job)
                });
            let is_stale =
                step.is_none() && (is_superseded || (had_no_step && observation.had_lifetime_step));
            !(is_stale && state_directory.remove_job(&job.owner.job_id).is_ok())
        });
    }

    /// Replaces the devices that are only positions in Slurm's detection order, if the job runs on
    /// other GPUs.
    fn correct_devices(&mut self, collector: &Collector, job: &mut SlurmJob) {
        if !job.devices.iter().any(|device| matches!(device, JobDevice::Detected { .. })) {
            return;
        }
        let observation = self.observations.entry(job.start_time).or_default();
        if let Some(devices) = collector.store.with_devices(|table| find_other_devices(table, job))
        {
            tracing::warn!(
                job_id = job.owner.job_id,
                "the job's processes are not on the GPUs that its GRES indices resolve to, so its usage is attributed by its processes"
            );
            observation.observed_devices = Some(devices);
        }
        if let Some(devices) = &observation.observed_devices {
            job.devices = devices.clone();
        }
    }

    pub(crate) fn rescan_jobs(&mut self, state_directory: &StateDirectory, collector: &Collector) {
        let claims = collector.get_control().claims;
        let JobList { mut jobs, read_error } = state_directory.load_jobs(&claims.jobs);
        if let Some(error) = &read_error
            && !self.has_warned
        {
            tracing::warn!(
                "cannot read Slurm's jobs in {}: {error}",
                state_directory.get_root().display()
            );
        }
        let has_read_error = read_error.is_some();
        self.has_warned = has_read_error;
        self.remove_stale_jobs(state_directory, &mut jobs);
        self.observations.retain(|time, _| jobs.iter().any(|job| job.start_time == *time));
        // A job that the collector does not have yet has no allocation to compare with.
        let is_known = |job: &&mut SlurmJob| {
            claims.jobs.iter().any(|known| known.start_time == job.start_time)
        };
        jobs.iter_mut().filter(is_known).for_each(|job| self.correct_devices(collector, job));
        if jobs != claims.jobs || has_read_error != claims.has_job_read_error {
            collector.update_claims(|claims| {
                claims.jobs = jobs;
                claims.has_job_read_error = has_read_error;
            });
        }
    }
}

/// Returns the GPUs that have a process of `job`, if one of them is not allocated to it and they
/// are no more than it requested. A job that exceeds its request shows nothing about its indices.
fn find_other_devices(table: &DeviceTable, job: &SlurmJob) -> Option<Vec<JobDevice>> {
    let used_gpus = table.gpus.values().filter(|gpu| {
        let mut processes = gpu.processes.iter().flat_map(|processes| processes.iter());
        processes.any(|process| process.workload.as_ref() == Some(&job.owner))
    });
    let mut devices = Vec::new();
    let mut has_unallocated_gpu = false;
    for gpu in used_gpus {
        let allocated_jobs = &gpu.allocations.as_ref()?.jobs;
        has_unallocated_gpu |= allocated_jobs.iter().all(|other| other.owner != job.owner);
        let name = gpu.identity.pci_bus_id.map_or(gpu.identity.uuid.clone(), String::from);
        devices.push(JobDevice::Named(name));
    }
    (has_unallocated_gpu && devices.len() <= job.devices.len()).then_some(devices)
}
