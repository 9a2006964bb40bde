//! Reads a job's details in a prolog, from Slurm's environment variables and configuration files.
//! Runs no Slurm command.

mod conf;
mod declared_gres;
mod gres;
mod hostlist;
pub(crate) mod job_tracker;
mod steps;

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::Context;
pub(crate) use gres::NodeGres;

use crate::{
    accounting::{JobDevice, SlurmJob, WorkloadOwner},
    time::read_timestamp,
};

pub(crate) fn get_environment_variable(name: &str) -> String {
    env::var_os(name).unwrap_or_default().to_string_lossy().into()
}

/// Returns `SLURM_JOB_ID`, validated as an integer so that it is safe in a file name.
pub(crate) fn read_job_id() -> anyhow::Result<String> {
    let id = get_environment_variable("SLURM_JOB_ID");
    Ok(id
        .parse::<u64>()
        .with_context(|| format!("cannot parse SLURM_JOB_ID={id:?} as an integer"))?
        .to_string())
}

pub(crate) fn read_gres(procfs: &Path) -> anyhow::Result<NodeGres> {
    let config_path = env::var_os("SLURM_CONF").map(PathBuf::from);
    NodeGres::read_from_config(
        &config_path.unwrap_or("/etc/slurm/slurm.conf".into()),
        procfs,
        &get_environment_variable("SLURMD_NODENAME"),
    )
}

pub(crate) fn read_job(gres: &NodeGres) -> anyhow::Result<SlurmJob> {
    let job_gpus = get_environment_variable("SLURM_JOB_GPUS");
    let visible_devices = get_environment_variable("CUDA_VISIBLE_DEVICES");
    let mut devices = Vec::new();
    let mut device_numbers = Vec::new();
    let mut visible_names = visible_devices.split(',');
    for number in job_gpus.split(',') {
        // Slurm sets the UUID for a MIG device, and since 25.11 also for an autodetected GPU.
        let uuid = visible_names
            .next()
            .filter(|name| name.starts_with("GPU-") || name.starts_with("MIG-"));
        let index =
            number.parse().with_context(|| format!("cannot parse SLURM_JOB_GPUS={job_gpus:?}"))?;
        device_numbers.push(index);
        devices.push(uuid.map_or_else(
            || gres.get_job_device(index),
            |uuid| Ok(JobDevice::Named(uuid.into())),
        )?);
    }
    let owner = WorkloadOwner {
        job_id: read_job_id()?,
        user: get_environment_variable("SLURM_JOB_USER"),
        account: get_environment_variable("SLURM_JOB_ACCOUNT"),
        partition: get_environment_variable("SLURM_JOB_PARTITION"),
        ..WorkloadOwner::default()
    };
    Ok(SlurmJob {
        owner,
        sluid: get_environment_variable("SLURM_JOB_SLUID"),
        node_name: get_environment_variable("SLURMD_NODENAME"),
        device_numbers,
        devices,
        start_time: read_timestamp().since_boot,
    })
}
