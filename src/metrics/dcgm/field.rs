//! A field of dcgm-exporter: its name as the user wrote it, its type, and the source of its values.

use gpuwarden_device::{ClockEventReasons, Metric, MetricKind, readings::FabricState};

use super::{
    conversion::Scale,
    entity::DcgmEntity,
    health::compute_subsystem_health,
    names::{BASE_UNIT_FIELDS, RENAMED_FIELDS},
    table::{COMPAT_TABLE, MetricMapping, OPTIONAL_TABLE, XID_FIELD_NAME},
};
use crate::{health::ErrorCode, snapshot::Availability};

const FIELD_PREFIX: &str = "DCGM_FI_";
const DRIVER_VERSION_NAME: &str = "DCGM_FI_DRIVER_VERSION";

/// The labels that a series has besides those of its entity, and its value.
pub(super) type FieldValue = (Vec<(&'static str, String)>, f64);
type TextGetter = fn(&DcgmEntity) -> String;

/// The fields that can only be labels.
pub(crate) const TEXT_FIELDS: [(&str, TextGetter); 8] = [
    (DRIVER_VERSION_NAME, |entity| entity.gpu.state.identity.driver_version.clone()),
    ("DCGM_FI_DEV_NAME", |entity| entity.gpu.state.identity.name.clone()),
    ("DCGM_FI_DEV_SERIAL", |entity| entity.gpu.state.identity.serial.clone()),
    ("DCGM_FI_DEV_VBIOS_VERSION", |entity| entity.gpu.state.identity.vbios_version.clone()),
    ("DCGM_FI_DEV_UUID", |entity| entity.gpu.uuid.clone()),
    ("DCGM_FI_DEV_PCI_BUSID", |entity| {
        entity.gpu.state.identity.pci_bus_id.map_or_default(|address| address.to_nvml_string())
    }),
    ("DCGM_FI_DEV_FABRIC_CLUSTER_UUID", |entity| get_fabric_ids(entity).unwrap_or_default().0),
    ("DCGM_FI_DEV_FABRIC_CLIQUE_ID", |entity| get_fabric_ids(entity).unwrap_or_default().1),
];

/// A field that dcgm-exporter computes itself, with several series for each entity.
pub(crate) struct ExporterField {
    pub(crate) name: &'static str,
    pub(crate) kind: MetricKind,
    pub(crate) metric: Metric,
    pub(crate) unit: &'static str,
    list_values: fn(&DcgmEntity) -> Vec<FieldValue>,
}

/// dcgm-exporter's name for each bit of the clock event reasons.
const CLOCK_EVENT_NAMES: [&str; ClockEventReasons::COMMON_COUNT] = [
    "gpu_idle",
    "clocks_setting",
    "power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display_clocks",
];

pub(crate) const EXPORTER_FIELDS: &[ExporterField] = &[
    ExporterField {
        name: "DCGM_EXP_GPU_HEALTH_STATUS",
        kind: MetricKind::Gauge,
        metric: Metric::FaultInfo,
        unit: "0 for pass, 10 for warn and 20 for fail, by health_watch",
        list_values: |entity| {
            compute_subsystem_health(&entity.gpu.health_status, entity.gpu.state.is_down())
                .map(|(subsystem, status)| (vec![("health_watch", subsystem.into())], status))
                .collect()
        },
    },
    ExporterField {
        name: "DCGM_EXP_XID_ERRORS_TOTAL",
        kind: MetricKind::Counter,
        metric: Metric::XidErrors,
        unit: "count, by xid",
        list_values: |entity| {
            let samples = entity.iter_samples(Metric::XidErrors);
            samples
                .map(|sample| (vec![("xid", sample.labels[0].to_string())], sample.value))
                .collect()
        },
    },
    ExporterField {
        name: "DCGM_EXP_CLOCK_EVENTS_TOTAL",
        kind: MetricKind::Counter,
        metric: Metric::ClockEventActive,
        unit: "the times that a reason became active between two samples, by clock_event",
        list_values: |entity| {
            let counts = CLOCK_EVENT_NAMES.into_iter().zip(entity.gpu.state.clock_event_counts);
            counts
                .filter(|(_, count)| *count > 0)
                .map(|(name, count)| (vec![("clock_event", name.into())], count.into()))
                .collect()
        },
    },
];

fn get_fabric_ids(entity: &DcgmEntity) -> Option<(String, String)> {
    match &entity.gpu.state.readings.links.fabric.as_ref()?.state {
        FabricState::Completed { cluster_uuid, clique_id, .. } => {
            Some((cluster_uuid.clone(), clique_id.to_string()))
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum FieldSource {
    Number(MetricMapping),
    Text(TextGetter),
    Exporter(&'static ExporterField),
    Unknown,
}

/// Whether a field of a counters file is served.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub(crate) enum FieldStatus {
    #[strum(to_string = "served")]
    Served,
    #[strum(to_string = "not served: no GPU on this node reports it")]
    Unavailable,
    #[strum(to_string = "not served: gpuwarden has no such field")]
    Unknown,
    #[strum(
        to_string = "not served: a text can only be a label, and a field with several series cannot"
    )]
    WrongType,
}

pub(crate) struct DcgmField {
    pub(crate) name: String,
    pub(super) help: String,
    /// `None` for a field that is a label of every series.
    pub(super) kind: Option<MetricKind>,
    /// 0 unless the field is from a file.
    pub(super) line_number: usize,
    source: FieldSource,
}

impl DcgmField {
    /// Looks up `name`. The field has its usual type, and its unit as the help text.
    pub(super) fn from_name(name: &str) -> Self {
        let find_old_name = |pairs: &[(&str, &str)]| {
            let short_name = name.strip_prefix(FIELD_PREFIX)?;
            let (_, old_name) = pairs.iter().find(|(new_name, _)| *new_name == short_name)?;
            Some(format!("{FIELD_PREFIX}{old_name}"))
        };
        let scaled_name = find_old_name(BASE_UNIT_FIELDS);
        let old_name = scaled_name.clone().or(find_old_name(RENAMED_FIELDS)).unwrap_or(name.into());
        let mut rows = COMPAT_TABLE.iter().chain(OPTIONAL_TABLE).copied();
        let (source, kind, help) = if let Some(mut row) = rows.find(|row| row.name == old_name) {
            if scaled_name.is_some() {
                row.conversion.scale = Scale::Identity;
                row.unit = "base units";
            }
            (FieldSource::Number(row), Some(row.kind), row.unit)
        } else if let Some((_, get_text)) = TEXT_FIELDS.iter().find(|(other, _)| *other == old_name)
        {
            (FieldSource::Text(*get_text), None, "")
        } else if let Some(field) = EXPORTER_FIELDS.iter().find(|field| field.name == name) {
            (FieldSource::Exporter(field), Some(field.kind), field.unit)
        } else {
            (FieldSource::Unknown, None, "")
        };
        Self { name: name.into(), help: help.into(), kind, line_number: 0, source }
    }

    pub(crate) fn is_label(&self) -> bool {
        self.kind.is_none()
    }

    pub(crate) fn is_unknown(&self) -> bool {
        matches!(self.source, FieldSource::Unknown)
    }

    /// Returns the native metric whose readings this field needs.
    pub(crate) fn get_source_metric(&self) -> Option<Metric> {
        match self.source {
            FieldSource::Number(row) => Some(row.metric),
            FieldSource::Exporter(field) => Some(field.metric),
            FieldSource::Text(_) | FieldSource::Unknown => None,
        }
    }

    /// Returns the value as a label. It is empty if `entity` has none.
    pub(super) fn format_label_value(&self, entity: &DcgmEntity) -> String {
        match self.source {
            FieldSource::Text(get_text) => get_text(entity),
            FieldSource::Number(row) => {
                row.compute_value(entity).map_or_default(|value| value.to_string())
            }
            FieldSource::Exporter(_) | FieldSource::Unknown => String::new(),
        }
    }

    pub(super) fn list_values(&self, entity: &DcgmEntity) -> Vec<FieldValue> {
        match self.source {
            // The XID of a GPU that is down is often its cause.
            FieldSource::Number(row) if row.name == XID_FIELD_NAME => {
                Vec::from_iter(row.compute_value(entity).map(|code| {
                    let message = ErrorCode::Xid(code as u64).get_description();
                    (vec![("err_code", code.to_string()), ("err_msg", message.into())], code)
                }))
            }
            FieldSource::Number(row) if entity.gpu.state.availability == Availability::Up => {
                Vec::from_iter(row.compute_value(entity).map(|value| (Vec::new(), value)))
            }
            FieldSource::Exporter(field) => (field.list_values)(entity),
            _ => Vec::new(),
        }
    }

    /// With no `entities`, every field that can be served counts as served.
    pub(super) fn get_status(&self, entities: &[DcgmEntity]) -> FieldStatus {
        let has_value = |entity| !self.format_label_value(entity).is_empty();
        match (self.source, self.kind) {
            (FieldSource::Unknown, _) => FieldStatus::Unknown,
            (FieldSource::Text(_), Some(_)) | (FieldSource::Exporter(_), None) => {
                FieldStatus::WrongType
            }
            // These have no series until an event occurs.
            (FieldSource::Exporter(_), _) => FieldStatus::Served,
            (FieldSource::Number(row), _) if row.name == XID_FIELD_NAME => FieldStatus::Served,
            _ if entities.is_empty() || entities.iter().any(has_value) => FieldStatus::Served,
            _ => FieldStatus::Unavailable,
        }
    }
}

/// Returns the fields of `compat = ["dcgm"]`.
pub(crate) fn list_compat_fields() -> Vec<DcgmField> {
    let names = COMPAT_TABLE.iter().map(|row| row.name);
    let names = names.chain(EXPORTER_FIELDS.iter().map(|field| field.name));
    names.chain([DRIVER_VERSION_NAME]).map(DcgmField::from_name).collect()
}

/// Returns the fields that dcgm-exporter serves by default: those of its releases up to 4.8, and
/// those that 4.9 has in their place.
pub(super) fn list_default_fields() -> Vec<DcgmField> {
    /// The first rows of `COMPAT_TABLE` are the established defaults.
    const DEFAULT_ROW_COUNT: usize = 25;
    let mut names: Vec<_> =
        COMPAT_TABLE[..DEFAULT_ROW_COUNT].iter().map(|row| row.name.to_owned()).collect();
    names.push(DRIVER_VERSION_NAME.into());
    let is_default = |old_name: &str| {
        old_name == "DEV_FB_TOTAL" || names.contains(&format!("{FIELD_PREFIX}{old_name}"))
    };
    let pairs = RENAMED_FIELDS.iter().chain(BASE_UNIT_FIELDS);
    let new_names: Vec<_> = pairs
        .filter(|(_, old_name)| is_default(old_name))
        .map(|(new_name, _)| format!("{FIELD_PREFIX}{new_name}"))
        .collect();
    names.iter().chain(&new_names).map(|name| DcgmField::from_name(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_new_name_resolves() {
        for (name, _) in RENAMED_FIELDS.iter().chain(BASE_UNIT_FIELDS) {
            let field = DcgmField::from_name(&format!("{FIELD_PREFIX}{name}"));
            assert_eq!(field.get_status(&[]), FieldStatus::Served, "{name}");
        }
    }
}
