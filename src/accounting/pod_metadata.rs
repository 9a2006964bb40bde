//! What the API server knows about this node's pods, and the kubelet does not report.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::WorkloadOwner;

/// Label values by label name.
pub(crate) type LabelMap = BTreeMap<String, String>;

/// By `namespace/pod`. A pod with no metadata of interest has no entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PodTable(pub(crate) BTreeMap<String, PodMetadata>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PodMetadata {
    /// The labels that `workloads.pod_labels` allows, by their Kubernetes keys.
    pub(crate) labels: LabelMap,
    /// The labels and the UID that `dcgm.pod_labels` and `dcgm.pod_uid` add to the DCGM series.
    pub(crate) dcgm_labels: LabelMap,
    /// By container name: the UUIDs of the GPUs that HAMi's scheduler has assigned.
    #[serde(skip)]
    pub(crate) hami_uuids: BTreeMap<String, Vec<String>>,
}

impl PodTable {
    pub(crate) fn format_key(namespace: &str, pod: &str) -> String {
        format!("{namespace}/{pod}")
    }

    pub(crate) fn get_metadata(&self, owner: &WorkloadOwner) -> Option<&PodMetadata> {
        self.0.get(&Self::format_key(&owner.namespace, &owner.pod))
    }

    /// Copies the entry of `owner`'s pod from `source`, if it has one.
    pub(super) fn copy_entry(&mut self, source: &Self, owner: &WorkloadOwner) {
        let entry = source.0.get_key_value(&Self::format_key(&owner.namespace, &owner.pod));
        self.0.extend(entry.map(|(key, metadata)| (key.clone(), metadata.clone())));
    }
}

/// Replaces each character of a Kubernetes label key that a Prometheus label name cannot have.
pub(crate) fn sanitize_label_name(key: &str) -> String {
    key.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}
