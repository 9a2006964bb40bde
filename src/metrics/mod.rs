//! Converts a snapshot to metric families, and encodes them in Prometheus's text format.

mod dcgm;
mod families;
pub(crate) mod otlp;
mod process;
mod reference;
mod selection;
mod series;

use dcgm::DcgmExporter;
#[cfg(feature = "fuzzing")]
pub(crate) use dcgm::read_counters_file;
pub(crate) use dcgm::{DEFAULT_COUNTERS_PATH, FieldStatus, read_job_mapping};
use families::MetricFamilyData;
use gpuwarden_device::{Metric, MetricDeclaration, MetricKind, ReadingGroup, Sample};
pub(crate) use process::{count_descriptors, read_resident_bytes};
pub use reference::render_reference_page;
pub(crate) use selection::MetricSelection;
use series::GpuSeries;
use strum::VariantArray;

use crate::{collector::SCRAPE_GROUPS, config::Config, snapshot::Snapshot};

const TYPICAL_BYTES_PER_GPU: usize = 20 << 10;

pub(crate) struct MetricsEncoder {
    pub(crate) selection: MetricSelection,
    /// The groups that a scrape refreshes.
    scrape_groups: Vec<ReadingGroup>,
    dcgm: DcgmExporter,
    process_metrics: process::ProcessMetrics,
}

impl MetricsEncoder {
    pub(crate) fn new(config: &Config) -> anyhow::Result<Self> {
        let selection = MetricSelection::from_config(config)?;
        let needed_groups = selection.get_needed_groups();
        Ok(Self {
            selection,
            scrape_groups: SCRAPE_GROUPS
                .iter()
                .copied()
                .filter(|group| needed_groups[*group])
                .collect(),
            dcgm: DcgmExporter::new(&config.dcgm),
            process_metrics: process::ProcessMetrics::new(),
        })
    }

    pub(crate) fn encode_snapshot(&self, snapshot: &Snapshot) -> Vec<u8> {
        let mut text =
            String::with_capacity(TYPICAL_BYTES_PER_GPU * (snapshot.devices.gpus.len() + 1));
        self.for_each_family(snapshot, |family| family.encode_text(&mut text));
        text.into_bytes()
    }

    /// Returns the line number, the name and the status of each field in `dcgm.counters`.
    pub(crate) fn check_dcgm_fields(&self, snapshot: &Snapshot) -> Vec<(usize, &str, FieldStatus)> {
        let gpus = GpuSeries::collect_from_snapshot(snapshot, &self.scrape_groups);
        dcgm::check_fields(&self.selection.dcgm_fields, &gpus)
    }

    /// Passes each exported family that has a series to `consume_family`.
    fn for_each_family(
        &self,
        snapshot: &Snapshot,
        mut consume_family: impl FnMut(MetricFamilyData),
    ) {
        let mut consume_family = |family: MetricFamilyData| {
            if !family.series.is_empty() {
                consume_family(family)
            }
        };
        let gpus = if snapshot.service.is_standby {
            Vec::new()
        } else {
            GpuSeries::collect_from_snapshot(snapshot, &self.scrape_groups)
        };
        let mut service_samples = series::build_service_samples(snapshot);
        self.process_metrics.append_samples(&mut service_samples);

        let mut series_by_metric = vec![Vec::new(); Metric::VARIANTS.len()];
        let mut add_samples = |samples: &[Sample], common_labels: &[(&str, &str)]| {
            for sample in samples.iter().filter(|sample| self.selection.is_exported(sample.metric))
            {
                let labels = common_labels.iter().copied().chain(sample.iter_labels());
                let series = families::build_series(
                    sample.metric.get_declaration().kind,
                    labels,
                    sample.value,
                );
                series_by_metric[sample.metric as usize].push(series);
            }
        };
        for gpu in &gpus {
            add_samples(
                &gpu.samples,
                &[("gpu", &gpu.state.identity.index.to_string()), ("uuid", &gpu.uuid)],
            );
        }
        add_samples(&service_samples, &[]);
        if self.selection.is_exported(Metric::WorkloadLabels) {
            for labels in series::list_pod_label_sets(&gpus) {
                let labels = labels.iter().map(|(name, value)| (name.as_str(), value.as_str()));
                let series = families::build_series(MetricKind::Gauge, labels, 1.0);
                series_by_metric[Metric::WorkloadLabels as usize].push(series);
            }
        }

        for (metric, series) in Metric::VARIANTS.iter().zip(series_by_metric) {
            let MetricDeclaration { name, help, kind, .. } = *metric.get_declaration();
            consume_family(MetricFamilyData { name, help, kind, series });
        }
        if !self.selection.dcgm_fields.is_empty() {
            let job_mapping = &snapshot.service.job_mapping;
            self.dcgm.for_each_family(
                &self.selection.dcgm_fields,
                &gpus,
                job_mapping,
                consume_family,
            );
        }
    }
}
