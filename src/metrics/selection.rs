//! Decides which metrics are exported, and so which groups of readings a scrape needs.

use enum_map::EnumMap;
use gpuwarden_device::{Metric, ReadingGroup};
use strum::VariantArray;
use wildmatch::WildMatch;

use super::dcgm::{self, DcgmField};
use crate::config::Config;

/// The shipped alerts, and the recording rules that they use.
const ALERT_RULES: &str = include_str!("../../deploy/rules/gpuwarden.rules.yaml");

pub(crate) struct MetricSelection {
    /// Indexed by `Metric`.
    is_exported: Vec<bool>,
    /// Also has the fields that gpuwarden does not know.
    pub(super) dcgm_fields: Vec<DcgmField>,
    pub(crate) warnings: Vec<String>,
}

impl MetricSelection {
    /// Reads `dcgm.counters`, and applies `metrics.include` and `metrics.exclude`.
    pub(crate) fn from_config(config: &Config) -> anyhow::Result<Self> {
        let mut dcgm_fields = match &config.dcgm.counters {
            Some(path) => dcgm::read_counters_file(path)?,
            None if config.has_dcgm_fields() => dcgm::list_compat_fields(),
            None => Vec::new(),
        };
        let [include, exclude] =
            [&config.metrics.include, &config.metrics.exclude].map(|patterns| {
                patterns.iter().map(|pattern| WildMatch::new(pattern.trim())).collect::<Vec<_>>()
            });
        let is_selected = |name: &str| {
            let is_match = |pattern: &WildMatch| pattern.matches(name);
            (include.is_empty() || include.iter().any(is_match)) && !exclude.iter().any(is_match)
        };
        let native_names = || Metric::VARIANTS.iter().map(|metric| metric.get_declaration().name);

        let mut warnings = Vec::new();
        for (key, patterns) in [("include", &include), ("exclude", &exclude)] {
            for pattern in patterns {
                let dcgm_names = dcgm_fields.iter().map(|field| field.name.as_str());
                if !dcgm_names
                    .chain(native_names().map(|name| name as &str))
                    .any(|name| pattern.matches(name))
                {
                    warnings.push(format!(
                        "{:?} in metrics.{key} matches no metric",
                        pattern.to_string()
                    ));
                }
            }
        }
        let removed_names: Vec<_> =
            native_names().filter(|name| !is_selected(name) && is_used_by_alerts(name)).collect();
        // With only dcgm-exporter's names, the alerts are not in use.
        if !removed_names.is_empty() && native_names().any(is_selected) {
            warnings.push(format!(
                "the filter in [metrics] removes metrics that the shipped alerts use: {}",
                removed_names.join(", ")
            ));
        }
        let is_exported = native_names().map(is_selected).collect();
        // An unknown field has no series, and is kept so that it is reported.
        dcgm_fields
            .retain(|field| field.is_label() || field.is_unknown() || is_selected(&field.name));
        Ok(Self { is_exported, dcgm_fields, warnings })
    }

    pub(super) fn is_exported(&self, metric: Metric) -> bool {
        self.is_exported[metric as usize]
    }

    /// Whether any exported metric is derived from each group that a filter can make unnecessary.
    /// The other groups are always needed, for health and enforcement.
    pub(crate) fn get_needed_groups(&self) -> EnumMap<ReadingGroup, bool> {
        let native = Metric::VARIANTS.iter().copied().filter(|metric| self.is_exported(*metric));
        let sources =
            native.chain(self.dcgm_fields.iter().filter_map(DcgmField::get_source_metric));
        let mut needed_groups = EnumMap::from_fn(|group| {
            Metric::VARIANTS.iter().all(|metric| !get_optional_groups(*metric).contains(&group))
        });
        for group in sources.flat_map(get_optional_groups) {
            needed_groups[*group] = true;
        }
        // The labels of every DCGM series depend on the MIG devices and the jobs.
        needed_groups[ReadingGroup::Workloads] |= !self.dcgm_fields.is_empty();
        needed_groups
    }
}

fn is_used_by_alerts(name: &str) -> bool {
    let expressions = ALERT_RULES.lines().filter(|line| !line.trim_start().starts_with('#'));
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':';
    expressions.flat_map(|line| line.split(is_separator)).any(|token| token == name)
}

/// Returns the groups that only `metric` and others like it make necessary.
fn get_optional_groups(metric: Metric) -> &'static [ReadingGroup] {
    use Metric::*;
    use ReadingGroup as Group;
    match metric {
        Energy | ModulePower | ModulePowerLimit => &[Group::Energy],
        BusySeconds | BusyCycles | Activity | ActivitySeconds | StalledSeconds
        | TensorPeakSeconds | SmOccupancy | PcieThroughput | MigActivity | MigBusySeconds
        | MigSmOccupancy => &[Group::Profiling],
        NvlinkThroughput => &[Group::Profiling, Group::Traffic],
        NvlinkBytes | NvlinkDataRate | XgmiBytes => &[Group::Traffic],
        FanSpeed | FanRpm => &[Group::Fans],
        PowerPeak => &[Group::PeakPower],
        WorkloadAllocated | WorkloadBusy | WorkloadEnergy | WorkloadStalled
        | WorkloadTensorPeak | Unallocated | UnallocatedBusy | UnallocatedEnergy => {
            &[Group::Energy, Group::Profiling, Group::Workloads]
        }
        Processes | AllocationInfo | WorkloadMemory | WorkloadUtilization | ProcessMemory
        | ProcessUtilization | MigInfo | MigMemoryTotal | MigMemoryUsed | MigMemoryFree => {
            &[Group::Workloads]
        }
        ClockApplied | ClockAppliedInfo | ClockDrifted | ClockDriftInfo | ClockLastDrift
        | ClockChanged | ClockUnattended | ClockEventActive | PowerLimitApplied => &[Group::Clocks],
        _ => &[],
    }
}
