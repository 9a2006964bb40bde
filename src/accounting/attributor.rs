//! Attributes the deltas of one GPU's counters to its workloads.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use gpuwarden_device::MigDevice;
use serde::{Deserialize, Serialize};

use super::{
    Allocation, ProcessUsage, WorkloadOwner,
    usage_table::{UsageTable, UsageTotals, WorkloadShares},
};

/// More than any GPU or module draws.
const MAX_WATTS: f64 = 5000.0;

/// The GPU's counters at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CounterSnapshot {
    /// Time since boot.
    #[serde(rename = "at")]
    pub(crate) timestamp: Duration,
    pub(crate) joules: Option<f64>,
    /// The busy-time counters restart from zero in each process, and so are not stored.
    #[serde(skip)]
    pub(crate) busy_seconds: Option<f64>,
    #[serde(skip)]
    pub(crate) busy_seconds_by_instance: BTreeMap<u32, f64>,
    #[serde(skip)]
    pub(crate) stalled_seconds: Option<f64>,
    #[serde(skip)]
    pub(crate) tensor_peak_seconds: Option<f64>,
}

/// The attribution state of one GPU. Persisted, so that the counters continue after a restart.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct UsageAttributor {
    #[serde(rename = "ledger")]
    pub(crate) usage_table: UsageTable,
    /// The allocations in effect since `last_counters`.
    #[serde(rename = "holders")]
    allocations: BTreeSet<Allocation>,
    #[serde(rename = "last")]
    last_counters: Option<CounterSnapshot>,
    /// Process busy time since `last_counters`. The key `None` collects processes with no known
    /// workload.
    #[serde(skip)]
    busy_seconds_by_workload: BTreeMap<Option<WorkloadOwner>, f64>,
    #[serde(skip)]
    active_workloads: BTreeSet<WorkloadOwner>,
    /// False after a gap in polling, during which allocations may have ended.
    #[serde(skip)]
    is_continuous: bool,
}

impl UsageAttributor {
    pub(crate) fn record_gap(&mut self) {
        self.is_continuous = false;
    }

    pub(crate) fn has_allocations(&self) -> bool {
        !self.allocations.is_empty()
    }

    pub(crate) fn iter_pod_allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.iter().filter(|allocation| !allocation.owner.pod.is_empty())
    }

    /// Whether the current interval must be closed now to attribute usage to `allocations`
    /// correctly.
    pub(crate) fn is_interval_outdated(&self, allocations: &BTreeSet<Allocation>) -> bool {
        *allocations != self.allocations || (self.has_allocations() && !self.is_continuous)
    }

    /// Accumulates the usage of `processes`, whose utilization covers the last `elapsed_seconds`.
    pub(crate) fn add_processes(&mut self, processes: &[ProcessUsage], elapsed_seconds: f64) {
        let mut memory_by_workload = BTreeMap::<&WorkloadOwner, u64>::new();
        for process in processes {
            *self.busy_seconds_by_workload.entry(process.workload.clone()).or_default() +=
                process.utilization.unwrap_or(0.0) * elapsed_seconds;
            if let Some((workload, bytes)) = process.workload.as_ref().zip(process.memory_bytes) {
                *memory_by_workload.entry(workload).or_default() += bytes;
            }
        }
        memory_by_workload
            .into_iter()
            .for_each(|(workload, bytes)| self.record_peak_memory(workload, bytes));
        self.active_workloads =
            processes.iter().filter_map(|process| process.workload.clone()).collect();
    }

    /// Records `bytes` towards the peak memory of the workload, if the GPU has a single allocation
    /// that names no MIG instance.
    pub(crate) fn add_used_memory(&mut self, bytes: u64) {
        let mut allocations = self.allocations.iter();
        if let (Some(Allocation { owner, mig_instance: None, .. }), None) =
            (allocations.next(), allocations.next())
        {
            self.record_peak_memory(&owner.clone(), bytes);
        }
    }

    fn record_peak_memory(&mut self, owner: &WorkloadOwner, bytes: u64) {
        for workload in
            self.usage_table.workloads.iter_mut().filter(|workload| workload.owner == *owner)
        {
            workload.peak_memory_bytes = workload.peak_memory_bytes.max(Some(bytes));
        }
    }

    /// Attributes the usage since the previous call to the current allocations, then starts a new
    /// interval with `next_allocations`.
    pub(crate) fn close_interval(
        &mut self,
        counters: CounterSnapshot,
        instances: &[MigDevice],
        next_allocations: BTreeSet<Allocation>,
        retention: Duration,
    ) {
        let now = counters.timestamp;
        let previous = self.last_counters.take().unwrap_or_else(|| counters.clone());
        if !self.is_continuous {
            self.allocations.retain(|allocation| next_allocations.contains(allocation));
        }
        let (interval_usage, activity_shares) =
            self.measure_interval(&previous, &counters, instances);
        let allocation_shares =
            compute_shares(&self.allocations, instances, |instance| instance.share);
        if interval_usage.allocated_seconds > 0.0 {
            self.usage_table.attribute_interval(
                interval_usage,
                &allocation_shares,
                activity_shares.as_ref().unwrap_or(&allocation_shares),
                now,
            );
        }
        self.usage_table.unallocated.get_or_insert_default().add_totals(interval_usage.to_zeroed());
        for allocation in &next_allocations {
            self.usage_table.get_or_insert_workload(&allocation.owner, interval_usage, now);
        }
        let is_present = |owner: &WorkloadOwner| {
            self.active_workloads.contains(owner)
                || next_allocations.iter().any(|allocation| allocation.owner == *owner)
        };
        self.usage_table.expire_workloads(is_present, now, retention);

        // After a failed read, keep the previous value, so that the next delta covers both
        // intervals.
        let joules = counters.joules.or(previous.joules);
        let busy_seconds = counters.busy_seconds.or(previous.busy_seconds);
        self.last_counters = Some(CounterSnapshot { joules, busy_seconds, ..counters });
        self.allocations = next_allocations;
        self.busy_seconds_by_workload = BTreeMap::new();
        self.is_continuous = true;
    }

    /// Returns the usage between `previous` and `current`, and each workload's share of the
    /// activity if it was measured.
    fn measure_interval(
        &self,
        previous: &CounterSnapshot,
        current: &CounterSnapshot,
        instances: &[MigDevice],
    ) -> (UsageTotals, Option<WorkloadShares>) {
        let allocated_seconds = current.timestamp.saturating_sub(previous.timestamp).as_secs_f64();
        // A reading slightly below the last looks like a reset that is followed by the whole counter.
        let is_glitch = current.joules < previous.joules
            && current.joules > Some(allocated_seconds * MAX_WATTS);
        let joules = if is_glitch {
            Some(0.0)
        } else {
            compute_counter_delta(previous.joules, current.joules)
        };
        let mut interval_usage = UsageTotals {
            allocated_seconds,
            busy_seconds: compute_counter_delta(previous.busy_seconds, current.busy_seconds),
            joules,
            stalled_seconds: compute_counter_delta(
                previous.stalled_seconds,
                current.stalled_seconds,
            ),
            tensor_peak_seconds: compute_counter_delta(
                previous.tensor_peak_seconds,
                current.tensor_peak_seconds,
            ),
        };
        if current.busy_seconds_by_instance.is_empty() {
            let total: f64 = self.busy_seconds_by_workload.values().sum();
            let busy_workloads =
                self.busy_seconds_by_workload.iter().filter(|(_, seconds)| **seconds > 0.0);
            let activity_shares: WorkloadShares = busy_workloads
                .filter_map(|(owner, seconds)| Some((owner.clone()?, seconds / total)))
                .collect();
            // If no process can be traced, as inside a container, the caller uses the allocation
            // shares.
            return (interval_usage, (!activity_shares.is_empty()).then_some(activity_shares));
        }
        let get_busy_seconds = |instance: &MigDevice| {
            let get_counter = |counters: &CounterSnapshot| {
                counters.busy_seconds_by_instance.get(&instance.id).copied()
            };
            instance.share
                * compute_counter_delta(get_counter(previous), get_counter(current)).unwrap_or(0.0)
        };
        let total: f64 = deduplicate_instances(instances).map(get_busy_seconds).sum();
        interval_usage.busy_seconds.get_or_insert(total);
        (
            interval_usage,
            (total > 0.0).then(|| {
                compute_shares(&self.allocations, instances, |instance| {
                    get_busy_seconds(instance) / total
                })
            }),
        )
    }
}

/// Returns the increase of a counter. A decrease is treated as a reset to zero.
pub(crate) fn compute_counter_delta(previous: Option<f64>, current: Option<f64>) -> Option<f64> {
    let current = current?;
    let previous = previous.unwrap_or(current);
    Some(if current >= previous { current - previous } else { current })
}

/// Several MIG devices can share a GPU instance.
fn deduplicate_instances(instances: &[MigDevice]) -> impl Iterator<Item = &MigDevice> {
    instances
        .iter()
        .map(|instance| (instance.id, instance))
        .collect::<BTreeMap<_, _>>()
        .into_values()
}

/// Splits each MIG instance's weight equally among its owners, and the remainder among the owners
/// of the whole GPU. A DRA claim identifies only the instance size, so it is spread over the
/// instances of that size.
fn compute_shares(
    allocations: &BTreeSet<Allocation>,
    instances: &[MigDevice],
    get_weight: impl Fn(&MigDevice) -> f64,
) -> WorkloadShares {
    let mut shares = WorkloadShares::new();
    let mut distribute_share = |owners: Vec<&WorkloadOwner>, share: f64| {
        owners.iter().for_each(|owner| {
            *shares.entry((*owner).clone()).or_default() += share / owners.len() as f64
        });
        if owners.is_empty() { 0.0 } else { share }
    };
    let list_owners = |instance_id: Option<u32>| {
        let matching = allocations.iter().filter(|allocation| {
            allocation.mig_instance == instance_id && allocation.claimed_sizes.is_empty()
        });
        Vec::from_iter(matching.map(|allocation| &allocation.owner).collect::<BTreeSet<_>>())
    };
    let total_weight = deduplicate_instances(instances).map(&get_weight).sum::<f64>().max(1.0);
    let mut remainder = 1.0;
    for instance in deduplicate_instances(instances) {
        let mut owners = list_owners(Some(instance.id));
        let mut share = get_weight(instance) / total_weight;
        if owners.is_empty() {
            for allocation in allocations {
                owners.extend(
                    allocation
                        .claimed_sizes
                        .iter()
                        .filter(|size| **size == instance.slice_count)
                        .map(|_| &allocation.owner),
                );
            }
            let same_size_instances = deduplicate_instances(instances).filter(|other| {
                other.slice_count == instance.slice_count && list_owners(Some(other.id)).is_empty()
            });
            share *= (owners.len() as f64 / same_size_instances.count() as f64).min(1.0);
        }
        remainder -= distribute_share(owners, share);
    }
    distribute_share(list_owners(None), f64::max(remainder, 0.0));
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    const RETENTION: Duration = Duration::from_mins(10);

    fn build_job_owner(id: u32) -> WorkloadOwner {
        WorkloadOwner { job_id: id.to_string(), ..WorkloadOwner::default() }
    }

    fn build_allocation(id: u32, mig_instance: Option<u32>) -> Allocation {
        Allocation { owner: build_job_owner(id), mig_instance, ..Allocation::default() }
    }

    fn build_mig_device(id: u32, size: u32) -> MigDevice {
        MigDevice::new(id, String::new(), format!("{size}g.10gb"), 7)
    }

    fn build_process(workload: Option<WorkloadOwner>, utilization: f64) -> ProcessUsage {
        ProcessUsage { workload, utilization: Some(utilization), ..ProcessUsage::default() }
    }

    fn build_counters(second: u64, busy_seconds: f64, joules: f64) -> CounterSnapshot {
        CounterSnapshot {
            timestamp: Duration::from_secs(second),
            busy_seconds: Some(busy_seconds),
            joules: Some(joules),
            ..CounterSnapshot::default()
        }
    }

    fn get_values(usage: UsageTotals) -> [f64; 3] {
        [usage.allocated_seconds, usage.busy_seconds.unwrap(), usage.joules.unwrap()]
    }

    fn get_rounded_totals(attributor: &UsageAttributor) -> Vec<[f64; 3]> {
        let all_totals = attributor
            .usage_table
            .workloads
            .iter()
            .map(|workload| workload.totals)
            .chain(attributor.usage_table.unallocated);
        all_totals.map(|usage| get_values(usage).map(f64::round)).collect()
    }

    #[test]
    fn energy_decrease_is_reset_only_if_plausible() {
        for (joules, expected_joules) in [(999_999.0, 0.0), (3000.0, 3000.0)] {
            let mut attributor = UsageAttributor::default();
            for counters in [build_counters(0, 0.0, 1e6), build_counters(10, 10.0, joules)] {
                attributor.close_interval(
                    counters,
                    &[],
                    [build_allocation(1, None)].into(),
                    RETENTION,
                );
            }
            assert_eq!(get_rounded_totals(&attributor)[0], [10.0, 10.0, expected_joules]);
        }
    }

    #[test]
    fn totals_monotonically_partition_device_usage() {
        let mut rng = fastrand::Rng::with_seed(15);
        for _ in 0..500 {
            let instances = if rng.bool() {
                vec![
                    build_mig_device(1, 3),
                    build_mig_device(1, 3),
                    build_mig_device(2, 2),
                    build_mig_device(3, 1),
                ]
            } else {
                Vec::new()
            };
            let mut attributor = UsageAttributor::default();
            let mut device_counters = build_counters(0, 0.0, 0.0);
            let mut previous_totals = BTreeMap::new();
            attributor.close_interval(
                device_counters.clone(),
                &instances,
                BTreeSet::new(),
                Duration::from_hours(24),
            );
            for _ in 0..30 {
                let seconds = rng.u64(1..60);
                let busy_seconds =
                    if rng.u8(..4) == 0 { 0.0 } else { rng.f64() * 1.02 * seconds as f64 };
                let instance_counters = instances.iter().map(|instance| {
                    (
                        instance.id,
                        device_counters.busy_seconds_by_instance.get(&instance.id).unwrap_or(&0.0)
                            + rng.f64() * f64::from(rng.bool()),
                    )
                });
                let busy_seconds_by_instance = instance_counters.collect();
                let busy_seconds = device_counters.busy_seconds.unwrap() + busy_seconds;
                let joules = device_counters.joules.unwrap() + rng.f64() * 9e3;
                device_counters = CounterSnapshot {
                    busy_seconds_by_instance,
                    ..build_counters(
                        device_counters.timestamp.as_secs() + seconds,
                        busy_seconds,
                        joules,
                    )
                };
                let processes: Vec<_> = (0..rng.u8(..4))
                    .map(|_| {
                        build_process(rng.bool().then(|| build_job_owner(rng.u32(..6))), rng.f64())
                    })
                    .collect();
                attributor.add_processes(&processes, seconds as f64);
                if rng.u8(..8) == 0 {
                    attributor.record_gap();
                }
                let next_allocations = (0..rng.u8(..5))
                    .map(|_| build_allocation(rng.u32(..6), rng.bool().then(|| rng.u32(1..5))))
                    .collect();
                attributor.close_interval(
                    device_counters.clone(),
                    &instances,
                    next_allocations,
                    Duration::from_hours(24),
                );

                let mut sum = attributor.usage_table.unallocated.unwrap();
                for workload in &attributor.usage_table.workloads {
                    sum.add_totals(workload.totals);
                    let previous = previous_totals
                        .insert(workload.owner.clone(), get_values(workload.totals))
                        .unwrap_or_default();
                    assert!(
                        get_values(workload.totals)
                            .into_iter()
                            .zip(previous)
                            .all(|(current, previous)| current >= previous)
                    );
                }
                let expected = [device_counters.timestamp.as_secs_f64(), busy_seconds, joules];
                assert!(
                    get_values(sum)
                        .into_iter()
                        .zip(expected)
                        .all(|(sum, total)| (sum - total).abs() < 1e-6),
                    "sum of totals is {sum:?}, expected {expected:?}"
                );
            }
        }
    }

    #[test]
    fn shared_gpu_split_prefers_measured_utilization() {
        let allocations = BTreeSet::from([build_allocation(1, None), build_allocation(2, None)]);
        for (processes, expected) in [
            (
                vec![
                    build_process(Some(build_job_owner(1)), 0.2),
                    build_process(Some(build_job_owner(2)), 0.6),
                ],
                [[50.0, 20.0, 300.0], [50.0, 60.0, 700.0], [0.0; 3]],
            ),
            (
                vec![build_process(Some(build_job_owner(1)), 0.4), build_process(None, 0.4)],
                [[50.0, 40.0, 500.0], [50.0, 0.0, 100.0], [0.0, 40.0, 400.0]],
            ),
            (vec![build_process(None, 0.8)], [[50.0, 40.0, 500.0], [50.0, 40.0, 500.0], [0.0; 3]]),
        ] {
            let mut attributor = UsageAttributor::default();
            attributor.close_interval(
                build_counters(0, 0.0, 5e3),
                &[],
                allocations.clone(),
                RETENTION,
            );
            attributor.add_processes(&processes, 100.0);
            attributor.close_interval(
                build_counters(100, 80.0, 6e3),
                &[],
                allocations.clone(),
                RETENTION,
            );
            assert_eq!(get_rounded_totals(&attributor), expected);
        }
    }

    #[test]
    fn mig_usage_is_attributed_per_instance() {
        let instances = [build_mig_device(1, 4), build_mig_device(2, 2)];
        let allocations =
            BTreeSet::from([build_allocation(1, Some(1)), build_allocation(2, Some(2))]);
        let mut attributor = UsageAttributor::default();
        for (second, joules) in [(0, 0.0), (70, 490.0)] {
            let busy_seconds_by_instance = [(1, second as f64), (2, 0.0)].into();
            let counters = CounterSnapshot {
                busy_seconds: None,
                busy_seconds_by_instance,
                ..build_counters(second, 0.0, joules)
            };
            attributor.close_interval(counters, &instances, allocations.clone(), RETENTION);
        }
        assert_eq!(
            get_rounded_totals(&attributor),
            [[40.0, 40.0, 400.0], [20.0, 0.0, 60.0], [10.0, 0.0, 30.0]]
        );
    }

    #[test]
    fn mig_claim_share_matches_instance_size() {
        let build_claim = |id, sizes: &[u32]| Allocation {
            claimed_sizes: sizes.into(),
            ..build_allocation(id, None)
        };
        let instances = [
            build_mig_device(1, 3),
            build_mig_device(2, 1),
            build_mig_device(3, 1),
            build_mig_device(4, 1),
        ];
        let shares = compute_shares(
            &[build_claim(1, &[1]), build_claim(2, &[3, 1])].into(),
            &instances,
            |instance| instance.share,
        );
        assert_eq!(
            Vec::from_iter(shares.values().map(|share| (share * 70.0).round())),
            [10.0, 40.0]
        );
    }

    /// Runs 1000 consecutive jobs of one second each.
    fn build_attributor_with_short_jobs() -> UsageAttributor {
        let mut attributor = UsageAttributor::default();
        for second in 0..1000 {
            attributor.close_interval(
                build_counters(second, 0.0, 0.0),
                &[],
                [build_allocation(second as u32, None)].into(),
                RETENTION,
            );
        }
        attributor
    }

    #[test]
    fn ended_workload_count_is_bounded() {
        let attributor = build_attributor_with_short_jobs();
        assert_eq!(attributor.usage_table.workloads.len(), 201);
    }

    #[test]
    fn ended_workloads_expire_only_after_scrape() {
        let mut attributor = build_attributor_with_short_jobs();
        let count_workloads_at = |attributor: &mut UsageAttributor, second| {
            let counters = build_counters(second, 0.0, 0.0);
            attributor.close_interval(counters, &[], BTreeSet::new(), RETENTION);
            attributor.usage_table.workloads.len()
        };
        assert_eq!(count_workloads_at(&mut attributor, 5000), 200);
        for workload in &mut attributor.usage_table.workloads[1..] {
            workload.retention_start_time = Some(Duration::from_secs(5000));
        }
        assert_eq!(count_workloads_at(&mut attributor, 5599), 200);
        assert_eq!(count_workloads_at(&mut attributor, 5600), 1);
        assert_eq!(count_workloads_at(&mut attributor, 30_000), 0);
    }
}
