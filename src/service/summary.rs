//! Logs one record for each workload that ends, which outlasts Prometheus's retention.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    accounting::{LabelMap, UsageTotals, WorkloadOwner, WorkloadUsage},
    snapshot::{DeviceTable, GpuState},
    state::{StateDirectory, encode_versioned, load_or_rename, read_versioned},
};

const SUMMARY_FILE: &str = "summaries.json";
/// A GPU that was busy for less than this has not been used.
const MIN_USED_SECONDS: f64 = 0.01;

/// The entries of the usage tables that have been logged. It is stored, so that a restart neither
/// loses nor repeats a record.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SummaryLog {
    /// By GPU key: each entry as it was last logged. A requeued job continues the counters of its
    /// earlier run.
    logged: BTreeMap<Arc<str>, Vec<WorkloadUsage>>,
}

/// One run of a workload, on all of its GPUs.
#[derive(Default)]
pub(crate) struct WorkloadSummary {
    owner: WorkloadOwner,
    labels: LabelMap,
    totals: UsageTotals,
    /// By GPU index. A process that outlives its job's epilog adds a second entry on its GPU.
    wall_seconds: BTreeMap<u32, f64>,
    peak_memory_bytes: Option<u64>,
    /// By GPU index.
    busy_seconds: BTreeMap<u32, Option<f64>>,
}

/// The table of a GPU that is down is not updated, so its allocations show the end.
fn has_ended(gpu: &GpuState, usage: &WorkloadUsage) -> bool {
    let is_deallocated = || {
        gpu.allocations.as_ref().is_some_and(|allocations| {
            let mut all_allocations = allocations.pods.iter().chain(&allocations.jobs);
            all_allocations.all(|allocation| allocation.owner != usage.owner)
        })
    };
    usage.end_time.is_some() || (gpu.is_down() && is_deallocated())
}

fn iter_entries(
    devices: &DeviceTable,
) -> impl Iterator<Item = (&Arc<str>, &GpuState, &WorkloadUsage)> {
    devices.gpus.iter().flat_map(|(key, gpu)| {
        gpu.usage_table.workloads.iter().map(move |usage| (key, &**gpu, usage))
    })
}

impl SummaryLog {
    pub(crate) fn load_from(state_directory: &StateDirectory) -> Self {
        let path = state_directory.get_path(SUMMARY_FILE);
        if state_directory.is_read_only() {
            return read_versioned(&path).ok().flatten().unwrap_or_default();
        }
        load_or_rename(&path, "the records of recent workloads may be repeated")
    }

    fn save_to(&self, state_directory: &StateDirectory) {
        let directory = state_directory.get_path("");
        let result = encode_versioned(self)
            .and_then(|json| state_directory.replace_file(&directory, SUMMARY_FILE, Some(&json)));
        if let Err(error) = result {
            tracing::warn!(%error, "cannot save {SUMMARY_FILE}, so a restart may repeat a record");
        }
    }

    fn get_logged_entry(&self, gpu_key: &str, usage: &WorkloadUsage) -> Option<&WorkloadUsage> {
        self.logged.get(gpu_key)?.iter().find(|logged| logged.is_same_entry(usage))
    }

    fn is_logged(&self, gpu_key: &str, gpu: &GpuState, usage: &WorkloadUsage) -> bool {
        has_ended(gpu, usage)
            && self
                .get_logged_entry(gpu_key, usage)
                .is_some_and(|logged| logged.totals == usage.totals)
    }

    /// Logs each workload that has ended on all of its GPUs.
    pub(crate) fn log_ended_workloads(
        &mut self,
        devices: &DeviceTable,
        state_directory: Option<&StateDirectory>,
    ) {
        let mut entries_by_workload = BTreeMap::<_, Vec<_>>::new();
        for (key, gpu, usage) in iter_entries(devices) {
            if !self.is_logged(key, gpu, usage) {
                // A process that outlives its job's epilog is known only by the job's ID.
                let job_id = &usage.owner.job_id;
                let workload = (job_id, job_id.is_empty().then_some(&usage.owner));
                entries_by_workload.entry(workload).or_default().push((key, gpu, usage));
            }
        }
        entries_by_workload
            .retain(|_, entries| entries.iter().all(|(_, gpu, usage)| has_ended(gpu, usage)));
        for entries in entries_by_workload.values() {
            let mut summary = WorkloadSummary::default();
            for (key, gpu, usage) in entries {
                summary.add_usage(gpu.identity.index, usage, self.get_logged_entry(key, usage));
                let logged_entries = self.logged.entry(Arc::clone(key)).or_default();
                logged_entries.retain(|logged| {
                    let mut current_entries = gpu.usage_table.workloads.iter();
                    logged.owner != usage.owner
                        && current_entries.any(|current| current.is_same_entry(logged))
                });
                logged_entries.push(WorkloadUsage::clone(usage));
            }
            summary.log_record();
        }
        if let Some(state_directory) = state_directory
            && !entries_by_workload.is_empty()
        {
            self.save_to(state_directory);
        }
    }

    /// Returns the usage of the job's current run, or `None` if it has none.
    pub(crate) fn summarize_job(
        &self,
        devices: &DeviceTable,
        job_id: &str,
    ) -> Option<WorkloadSummary> {
        let mut summary = None::<WorkloadSummary>;
        for (key, gpu, usage) in iter_entries(devices) {
            if usage.owner.job_id == job_id && !self.is_logged(key, gpu, usage) {
                let earlier_run = self.get_logged_entry(key, usage);
                summary.get_or_insert_default().add_usage(gpu.identity.index, usage, earlier_run);
            }
        }
        summary
    }
}

impl WorkloadSummary {
    fn add_usage(
        &mut self,
        gpu_index: u32,
        usage: &WorkloadUsage,
        earlier_run: Option<&WorkloadUsage>,
    ) {
        let mut totals = usage.totals;
        totals.subtract_totals(earlier_run.map_or_default(|earlier| earlier.totals));
        self.totals.add_totals(totals);
        self.owner = usage.owner.clone().max(std::mem::take(&mut self.owner));
        self.labels.extend(usage.labels.clone());
        let earlier_seconds = earlier_run.map_or(0.0, |earlier| earlier.wall_seconds);
        *self.wall_seconds.entry(gpu_index).or_default() += usage.wall_seconds - earlier_seconds;
        self.peak_memory_bytes = self.peak_memory_bytes.max(usage.peak_memory_bytes);
        let busy_seconds = self.busy_seconds.entry(gpu_index).or_default();
        *busy_seconds = totals.busy_seconds.map(|seconds| seconds + busy_seconds.unwrap_or(0.0));
    }

    fn get_wall_seconds(&self) -> f64 {
        self.wall_seconds.values().copied().fold(0.0, f64::max)
    }

    fn compute_ratio(&self, seconds: Option<f64>) -> Option<f64> {
        let allocated_seconds = self.totals.allocated_seconds;
        seconds
            .filter(|_| allocated_seconds > 0.0)
            .map(|seconds| (seconds / allocated_seconds * 1e3).round() / 1e3)
    }

    /// The indices of the GPUs on which no kernel has run, separated by commas.
    fn format_unused_gpus(&self) -> String {
        let unused_gpus = self
            .busy_seconds
            .iter()
            .filter(|(_, seconds)| seconds.is_some_and(|seconds| seconds < MIN_USED_SECONDS));
        unused_gpus.map(|(index, _)| index.to_string()).collect::<Vec<_>>().join(",")
    }

    fn log_record(&self) {
        let omit_empty = |text: &String| (!text.is_empty()).then(|| text.clone());
        let round_quantity = |value: f64| (value * 1e6).round() / 1e6;
        let labels: Vec<_> =
            self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let Self { owner, totals, .. } = self;
        tracing::info!(
            namespace = omit_empty(&owner.namespace),
            pod = omit_empty(&owner.pod),
            container = omit_empty(&owner.container),
            job_id = omit_empty(&owner.job_id),
            user = omit_empty(&owner.user),
            account = omit_empty(&owner.account),
            partition = omit_empty(&owner.partition),
            labels = omit_empty(&labels.join(",")),
            gpu_count = self.busy_seconds.len(),
            wall_seconds = self.get_wall_seconds().round() as u64,
            gpu_hours = round_quantity(totals.allocated_seconds / 3600.0),
            busy_ratio = self.compute_ratio(totals.busy_seconds),
            stalled_ratio = self.compute_ratio(totals.stalled_seconds),
            flop_efficiency = self.compute_ratio(totals.tensor_peak_seconds),
            peak_memory_bytes = self.peak_memory_bytes,
            energy_kwh = totals.joules.map(|joules| round_quantity(joules / 3.6e6)),
            unused_gpus = omit_empty(&self.format_unused_gpus()),
            "{}",
            self.format_message()
        );
    }

    pub(crate) fn format_message(&self) -> String {
        let gpu_count = self.busy_seconds.len();
        let duration =
            humantime::format_duration(Duration::from_secs(self.get_wall_seconds().round() as u64));
        let mut parts = vec![format!(
            "{gpu_count} GPU{} for {duration}",
            if gpu_count == 1 { "" } else { "s" }
        )];
        let format_share =
            |seconds, name| Some(format!("{:.0}% {name}", self.compute_ratio(seconds)? * 100.0));
        let omit_zero = |seconds: Option<f64>| seconds.filter(|seconds| *seconds > 0.0);
        parts.extend(format_share(self.totals.busy_seconds, "busy"));
        parts.extend(format_share(omit_zero(self.totals.stalled_seconds), "stalled"));
        parts.extend(format_share(
            omit_zero(self.totals.tensor_peak_seconds),
            "estimated FLOP efficiency",
        ));
        parts
            .extend(self.peak_memory_bytes.map(|bytes| format!("peak memory {} MiB", bytes >> 20)));
        parts.extend(self.totals.joules.map(|joules| format!("{:.1} kJ", joules / 1e3)));
        let unused_gpus = self.format_unused_gpus();
        parts.extend((!unused_gpus.is_empty()).then(|| format!("no kernel on GPU {unused_gpus}")));
        let name = match &self.owner.job_id {
            job_id if job_id.is_empty() => self.owner.to_string(),
            job_id => format!("job {job_id}"),
        };
        format!("{name}: {}", parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_summary_averages_busy_time_over_gpus() {
        let mut summary = WorkloadSummary::default();
        for (gpu_index, busy_seconds, joules) in [(0, 0.0, 1400.0), (1, 10.0, 5300.0)] {
            let usage = WorkloadUsage {
                owner: WorkloadOwner { job_id: "1".into(), ..WorkloadOwner::default() },
                totals: UsageTotals {
                    allocated_seconds: 20.0,
                    busy_seconds: Some(busy_seconds),
                    joules: Some(joules),
                    ..UsageTotals::default()
                },
                wall_seconds: 20.0,
                ..WorkloadUsage::default()
            };
            summary.add_usage(gpu_index, &usage, None);
        }
        assert_eq!(
            summary.format_message(),
            "job 1: 2 GPUs for 20s, 25% busy, 6.7 kJ, no kernel on GPU 0"
        );
    }
}
