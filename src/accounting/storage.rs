//! The files in `state_dir` that hold each GPU's usage totals, and the running Slurm jobs: those
//! whose prolog has run and whose epilog has not.

use std::io;

use super::{DeviceClaims, SlurmJob, UsageAttributor};
use crate::state::{
    GpuDirectory, StateDirectory, encode_versioned, list_entries, load_or_rename, read_versioned,
};

const JOBS_DIRECTORY: &str = "jobs";
const USAGE_FILE: &str = "usage.json";

/// The recorded jobs, in order of start time.
#[derive(Default)]
pub(crate) struct JobList {
    pub(crate) jobs: Vec<SlurmJob>,
    /// Set if the directory or a file cannot be read, so that there may be other jobs.
    pub(crate) read_error: Option<io::Error>,
}

impl StateDirectory {
    /// Returns `DeviceClaims` that contain only the recorded Slurm jobs.
    pub(crate) fn load_claims(&self) -> DeviceClaims {
        let JobList { jobs, read_error } = self.load_jobs(&[]);
        DeviceClaims { jobs, has_job_read_error: read_error.is_some(), ..DeviceClaims::default() }
    }

    /// Reads the recorded jobs. One of `known_jobs` whose file cannot be read is still listed,
    /// since it has not ended (invariant 13).
    pub(crate) fn load_jobs(&self, known_jobs: &[SlurmJob]) -> JobList {
        let paths = match list_entries(&self.get_path(JOBS_DIRECTORY)) {
            Ok(paths) => paths,
            Err(error) => return JobList { jobs: known_jobs.into(), read_error: Some(error) },
        };
        let mut list = JobList::default();
        for path in paths.iter().filter(|path| path.extension() == Some("json".as_ref())) {
            let job = read_versioned(path).unwrap_or_else(|error| {
                list.read_error = Some(error);
                let matches_file =
                    |job: &&SlurmJob| path.file_stem() == Some(job.owner.job_id.as_ref());
                known_jobs.iter().find(matches_file).cloned()
            });
            list.jobs.extend(job);
        }
        list.jobs.sort_by_key(|job| job.start_time);
        list
    }

    pub(crate) fn save_job(&self, job: &SlurmJob) -> io::Result<()> {
        let name = format!("{}.json", job.owner.job_id);
        self.replace_file(&self.get_path(JOBS_DIRECTORY), &name, Some(&encode_versioned(job)?))
    }

    pub(crate) fn remove_job(&self, job_id: &str) -> io::Result<()> {
        self.replace_file(&self.get_path(JOBS_DIRECTORY), &format!("{job_id}.json"), None)
    }
}

impl GpuDirectory {
    pub(crate) fn load_usage(&self) -> UsageAttributor {
        load_or_rename(&self.get_path(USAGE_FILE), "the workload counters restart from zero")
    }

    /// Replaces the usage totals, or with `None` removes them. A file that cannot be replaced is
    /// removed too, since outdated totals would look like a counter reset.
    pub(crate) fn save_usage(&self, usage: Option<&UsageAttributor>) {
        let write_usage = |usage| self.replace_file(USAGE_FILE, Some(&encode_versioned(usage)?));
        if usage.is_none_or(|usage| write_usage(usage).is_err()) {
            let _ = self.replace_file(USAGE_FILE, None);
        }
    }
}
