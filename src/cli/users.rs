//! Finds the workloads on the GPUs that a command is about to change or use.

use std::collections::BTreeMap;

use anyhow::Context as _;

use super::{
    process::ProcessInfo,
    session::{Discovery, GpuSession, map_in_parallel},
    snapshot_source,
};
use crate::{
    accounting::{
        DeviceClaims, ProcessUsage, WorkloadOwner, merge_allocations, resolve_allocations,
    },
    service::AppContext,
};

/// Maximum number of processes listed for one GPU.
const MAX_NAMED_PROCESSES: usize = 4;

/// Returns a message for each GPU that has a process, or is allocated to a pod or job other than
/// the one that this command runs in.
pub(crate) fn describe_gpu_users(
    context: &AppContext,
    discovery: &Discovery,
    sessions: &mut [GpuSession],
) -> anyhow::Result<Vec<String>> {
    // Simulated GPUs have no real workloads.
    if context.demo_gpu_count.is_some() {
        return Ok(Vec::new());
    }
    let claims = snapshot_source::load_claims(context, &discovery.config);
    describe_users_from_claims(context, discovery, sessions, &claims, None)
}

/// As `describe_gpu_users`, with `claims` that are already loaded. `own_job_id` is the job of a Slurm
/// prolog or epilog, which runs outside the job's cgroup.
pub(crate) fn describe_users_from_claims(
    context: &AppContext,
    discovery: &Discovery,
    sessions: &mut [GpuSession],
    claims: &DeviceClaims,
    own_job_id: Option<&str>,
) -> anyhow::Result<Vec<String>> {
    let current_owner = discovery
        .config
        .process_tracer
        .owner_resolver
        .resolve_owners(&[std::process::id()])
        .pop()
        .flatten();
    let read_results = map_in_parallel(&mut *sessions, |session| {
        let result = session
            .read_sample()
            .and_then(|sample| Ok((sample, session.read_occupancy(&claims.jobs)?)));
        result.with_context(|| session.identity.clone())
    });
    let read_results = read_results.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let mut devices = discovery.snapshot.devices.clone();
    for (session, (_, occupancy)) in sessions.iter().zip(&read_results) {
        let gpu = &session.identity;
        devices.get_or_insert_gpu(&gpu.get_key().into(), gpu).mig_devices =
            occupancy.mig_devices.clone();
    }
    let allocations = resolve_allocations(claims, &devices.list_allocatable_gpus()).by_gpu;
    let allocations: BTreeMap<_, _> =
        devices.gpus.keys().map(|key| &**key).zip(allocations).collect();
    let is_current_owner = |other: &WorkloadOwner| {
        own_job_id.is_some_and(|job_id| !job_id.is_empty() && *other.job_id == *job_id)
            || current_owner.as_ref().is_some_and(|current_owner| {
                if other.job_id.is_empty() && other.pod.is_empty() {
                    current_owner == other
                } else if other.job_id.is_empty() {
                    (&current_owner.namespace, &current_owner.pod) == (&other.namespace, &other.pod)
                } else {
                    current_owner.job_id == other.job_id
                }
            })
    };
    let mut lines = Vec::new();
    for (session, (sample, occupancy)) in sessions.iter().zip(&read_results) {
        let gpu_allocations = &allocations[session.identity.get_key().as_str()];
        let processes = occupancy.processes.as_deref().unwrap_or_default();
        let jobs = merge_allocations(
            gpu_allocations.jobs.clone(),
            processes.iter().filter_map(ProcessUsage::get_implicit_allocation),
        );
        let owners = gpu_allocations.pods.iter().chain(&jobs).map(|allocation| &allocation.owner);
        let mut names: Vec<_> =
            owners.filter(|owner| !is_current_owner(owner)).map(WorkloadOwner::to_string).collect();
        for process in processes.iter().take(MAX_NAMED_PROCESSES) {
            let info = ProcessInfo::read_from_procfs(&context.config.procfs, process.pid);
            let details = info.map(|info| format!(" ({}, user {})", info.command, info.user));
            names.push(format!("process {}{}", process.pid, details.unwrap_or_default()));
        }
        let is_idle = sample.activity.utilization == Some(0.0);
        if occupancy.has_list_failed || (occupancy.processes.is_none() && !is_idle) {
            names.push("processes that the driver does not list".into());
        }
        if claims.has_job_read_error {
            names.push("unknown Slurm jobs (cannot read the job records)".into());
        }
        if !names.is_empty() {
            lines.push(format!("{} is in use by {}", session.identity, names.join(", ")));
        }
    }
    Ok(lines)
}
