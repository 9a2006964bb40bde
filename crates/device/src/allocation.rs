//! The workload that a GPU is allocated to.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A container or a Slurm job. Fields that do not apply are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkloadOwner {
    /// The Kubernetes namespace of the pod.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The Kubernetes pod name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub pod: String,
    /// The container name within the pod, or the short ID of a Docker or Podman container.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub container: String,
    /// The Slurm job ID.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub job_id: String,
    /// The user who submitted the Slurm job.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub user: String,
    /// The Slurm account of the job.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub account: String,
    /// The Slurm partition of the job.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub partition: String,
}

impl WorkloadOwner {
    /// Returns the values of the `namespace`, `pod`, `container` and `job_id` labels.
    pub fn get_labels(&self) -> [String; 4] {
        [&self.namespace, &self.pod, &self.container, &self.job_id].map(String::clone)
    }

    /// Returns the values from `get_labels`, followed by `user`, `account` and `partition`.
    pub fn get_all_labels(&self) -> [String; 7] {
        let Self { namespace, pod, container, job_id, user, account, partition } = self;
        [namespace, pod, container, job_id, user, account, partition].map(String::clone)
    }
}

impl fmt::Display for WorkloadOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.job_id.as_str(), self.user.as_str()) {
            ("", _) if self.pod.is_empty() => write!(f, "container {}", self.container),
            ("", _) => write!(f, "{}/{}", self.namespace, self.pod),
            (job_id, "") => write!(f, "job {job_id}"),
            (job_id, user) => write!(f, "job {job_id} of {user}"),
        }
    }
}
