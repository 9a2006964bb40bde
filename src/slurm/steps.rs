//! Finds a job's steps on this node. Each step listens on a socket named `NODE_JOB.STEP`.

use std::{fs, path::Path};

use crate::accounting::SlurmJob;

/// The IDs from this one on are those of the interactive, batch and extern steps, in `slurm.h`.
const FIRST_LIFETIME_STEP_ID: u32 = 0xffff_fffa;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StepKind {
    /// A step that `srun` has started.
    Regular,
    /// A step that lasts as long as its job.
    Lifetime,
}

/// The kernel's table of Unix sockets.
pub(super) struct StepSockets(String);

impl StepSockets {
    pub(super) fn read_from_procfs(procfs: &Path) -> Option<Self> {
        Some(Self(String::from_utf8_lossy(&fs::read(procfs.join("net/unix")).ok()?).into()))
    }

    /// Returns the kind of the job's longest-lived step, or `None` if it has no step.
    pub(super) fn find_step_kind(&self, job: &SlurmJob) -> Option<StepKind> {
        let prefix = format!("/{}_{}.", job.node_name, job.owner.job_id);
        let step_ids = self.0.lines().filter_map(|line| Some(line.split_once(&prefix)?.1));
        let get_kind = |step_id: &str| match step_id.parse::<u32>() {
            Ok(FIRST_LIFETIME_STEP_ID..) => StepKind::Lifetime,
            _ => StepKind::Regular,
        };
        step_ids.map(get_kind).max()
    }
}
