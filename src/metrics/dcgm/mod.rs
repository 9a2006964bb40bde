//! Derives series with dcgm-exporter's names, labels and units from gpuwarden's native series.

mod conversion;
mod counters;
mod entity;
pub(super) mod field;
mod health;
mod job_mapping;
pub(super) mod names;
pub(super) mod table;

use std::collections::BTreeSet;

pub(crate) use counters::{DEFAULT_COUNTERS_PATH, read_counters_file};
use entity::DcgmEntity;
pub(crate) use field::{DcgmField, FieldStatus, list_compat_fields};
pub(crate) use job_mapping::{JobMapping, read_job_mapping};

use super::{GpuSeries, families, families::MetricFamilyData};
use crate::config::{DcgmConfig, get_node_name};

/// The labels that only some series have. A pod's label of the same name gets a prefix.
const OPTIONAL_LABEL_NAMES: [&str; 8] = [
    "GPU_I_ID",
    "GPU_I_PROFILE",
    "clock_event",
    "err_code",
    "err_msg",
    "health_watch",
    "hpc_job",
    "xid",
];

type LabelSet = Vec<(String, String)>;

pub(crate) struct DcgmExporter {
    config: DcgmConfig,
    hostname: String,
}

/// Returns the line number, the name and the status of each of `fields` that is from a file.
pub(super) fn check_fields<'a>(
    fields: &'a [DcgmField],
    gpus: &[GpuSeries],
) -> Vec<(usize, &'a str, FieldStatus)> {
    let mut entities = DcgmEntity::list_entities(gpus);
    entities.retain(|entity| !entity.gpu.state.is_down());
    let file_fields = fields.iter().filter(|field| field.line_number > 0);
    file_fields
        .map(|field| (field.line_number, &*field.name, field.get_status(&entities)))
        .collect()
}

impl DcgmExporter {
    pub(crate) fn new(config: &DcgmConfig) -> Self {
        Self { config: config.clone(), hostname: get_node_name() }
    }

    pub(crate) fn for_each_family(
        &self,
        fields: &[DcgmField],
        gpus: &[GpuSeries],
        job_mapping: &JobMapping,
        mut consume_family: impl FnMut(MetricFamilyData),
    ) {
        let entities = DcgmEntity::list_entities(gpus);
        let build_label_sets =
            |entity| add_job_labels(self.build_labels(entity, fields), entity, job_mapping);
        let label_sets: Vec<_> = entities.iter().map(build_label_sets).collect();
        for field in fields {
            let Some(kind) = field.kind else { continue };
            let mut series = Vec::new();
            for (entity, label_sets) in entities.iter().zip(&label_sets) {
                for (field_labels, value) in field.list_values(entity) {
                    for labels in label_sets {
                        let labels = labels.iter().map(|(name, value)| (&**name, &**value));
                        let field_labels =
                            field_labels.iter().map(|(name, value)| (*name, &**value));
                        series.push(families::build_series(
                            kind,
                            labels.chain(field_labels),
                            value,
                        ));
                    }
                }
            }
            consume_family(MetricFamilyData { name: &field.name, help: &field.help, kind, series });
        }
    }

    /// If several pods share a GPU, the labels identify the last one.
    fn build_labels(&self, entity: &DcgmEntity, fields: &[DcgmField]) -> LabelSet {
        let state = entity.gpu.state;
        let identity = &state.identity;
        let mut model_name = identity.name.clone();
        if self.config.replace_blanks {
            model_name = model_name.split_whitespace().collect::<Vec<_>>().join("-");
        }
        let mut labels = vec![
            ("gpu", identity.index.to_string()),
            ("UUID", entity.gpu.uuid.clone()),
            ("pci_bus_id", identity.pci_bus_id.map_or_default(|address| address.to_nvml_string())),
            ("device", format!("nvidia{}", identity.index)),
            ("modelName", model_name),
        ];
        if let Some(instance) = entity.mig_device {
            // A compute instance's profile is its GPU instance's profile with a prefix such as
            // "1c.".
            let profile = instance
                .profile
                .split_once("c.")
                .map_or(instance.profile.as_str(), |(_, profile)| profile);
            labels
                .extend([("GPU_I_PROFILE", profile.into()), ("GPU_I_ID", instance.id.to_string())]);
        }
        for name in ["Hostname", "hostname"] {
            if [name, "both"].contains(&self.config.host_label.as_str()) {
                labels.push((name, self.hostname.clone()));
            }
        }
        for field in fields.iter().filter(|field| field.is_label()) {
            let value = field.format_label_value(entity);
            labels.extend((!value.is_empty()).then_some((field.name.as_str(), value)));
        }
        let instance_id = entity.mig_device.map(|instance| instance.id);
        let pod = state.iter_pods().rfind(|pod| pod.mig_instance == instance_id);
        if let Some(pod) = pod {
            let [namespace, pod, container, _] = pod.owner.get_labels();
            labels.extend([("container", container), ("namespace", namespace), ("pod", pod)]);
        }
        let mut labels: LabelSet =
            labels.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let metadata = pod.and_then(|pod| state.get_pod_metadata(&pod.owner));
        for (name, value) in metadata.iter().flat_map(|metadata| &metadata.dcgm_labels) {
            // A pod's author chooses its labels, and an invalid or repeated name fails the scrape.
            let is_taken = |name: &str| labels.iter().any(|(other, _)| other == name);
            let is_usable = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && !is_taken(name)
                && !OPTIONAL_LABEL_NAMES.contains(&name.as_str());
            let name = if is_usable { name.clone() } else { format!("pod_label_{name}") };
            if !is_taken(&name) {
                labels.push((name, value.clone()));
            }
        }
        labels
    }
}

/// Returns one label set for each job on `entity`, or only `labels` if there is no job.
fn add_job_labels(
    labels: LabelSet,
    entity: &DcgmEntity,
    job_mapping: &JobMapping,
) -> Vec<LabelSet> {
    let state = entity.gpu.state;
    let instance_id = entity.mig_device.map(|instance| instance.id);
    let file_name =
        format!("{}{}", state.identity.index, instance_id.map_or_default(|id| format!(".{id}")));
    let allocations = state.list_allocations().into_iter();
    let job_ids: BTreeSet<_> = allocations
        .filter(|allocation| allocation.mig_instance == instance_id)
        .map(|allocation| allocation.owner.job_id)
        .filter(|job_id| !job_id.is_empty())
        .chain(job_mapping.get(&file_name).into_iter().flatten().cloned())
        .collect();
    if job_ids.is_empty() {
        return vec![labels];
    }
    job_ids.into_iter().map(|id| [&labels[..], &[("hpc_job".into(), id)]].concat()).collect()
}
