//! The entities for which dcgm-exporter has series, and their native values.

use std::collections::BTreeMap;

use gpuwarden_device::{Metric, MigDevice, Sample, Vendor};

use crate::metrics::GpuSeries;

/// A GPU or a MIG instance. dcgm-exporter exports one set of series for each entity.
pub(crate) struct DcgmEntity<'a> {
    pub(super) gpu: &'a GpuSeries<'a>,
    /// The number of NVIDIA GPUs on the node.
    pub(super) gpu_count: usize,
    /// Sorted by metric.
    samples: Vec<&'a Sample>,
    pub(super) mig_device: Option<&'a MigDevice>,
}

impl<'a> DcgmEntity<'a> {
    /// Returns the entities of the NVIDIA GPUs among `gpus`.
    pub(super) fn list_entities(gpus: &'a [GpuSeries]) -> Vec<Self> {
        let nvidia_gpus = gpus.iter().filter(|gpu| gpu.state.identity.vendor == Vendor::Nvidia);
        let gpu_count = nvidia_gpus.clone().count();
        nvidia_gpus.flat_map(|gpu| Self::list_gpu_entities(gpu, gpu_count)).collect()
    }

    /// Returns one entity for each MIG GPU instance of `gpu`, or one for the GPU if it has none.
    fn list_gpu_entities(gpu: &'a GpuSeries, gpu_count: usize) -> Vec<Self> {
        let mut samples: Vec<_> = gpu.samples.iter().collect();
        samples.sort_by_key(|sample| sample.metric);
        let instances_by_id: BTreeMap<_, _> =
            gpu.state.mig_devices.iter().map(|instance| (instance.id, Some(instance))).collect();
        let parent_entity = instances_by_id.is_empty().then_some(None);
        instances_by_id
            .into_values()
            .chain(parent_entity)
            .map(|instance| Self { gpu, gpu_count, samples: samples.clone(), mig_device: instance })
            .collect()
    }

    pub(super) fn iter_samples(&self, metric: Metric) -> impl Iterator<Item = &Sample> {
        let start_index = self.samples.partition_point(|sample| sample.metric < metric);
        self.samples[start_index..]
            .iter()
            .copied()
            .take_while(move |sample| sample.metric == metric)
    }

    /// Returns the value of the `metric` series whose last label is `label`. For a MIG instance,
    /// the memory and activity metrics map to their per-instance equivalents.
    pub(super) fn get_value(&self, metric: Metric, label: Option<&str>) -> Option<f64> {
        let mig_metric = match metric {
            Metric::MemoryTotal => Some(Metric::MigMemoryTotal),
            Metric::MemoryUsed => Some(Metric::MigMemoryUsed),
            Metric::MemoryFree => Some(Metric::MigMemoryFree),
            Metric::MemoryReserved if self.mig_device.is_some() => {
                let [total, used, free] =
                    [Metric::MemoryTotal, Metric::MemoryUsed, Metric::MemoryFree]
                        .map(|component| self.get_value(component, None));
                return Some((total? - used? - free?).max(0.0));
            }
            Metric::Activity => Some(Metric::MigActivity),
            Metric::SmOccupancy => Some(Metric::MigSmOccupancy),
            _ => None,
        };
        let (metric, instance) = self
            .mig_device
            .zip(mig_metric)
            .map_or((metric, None), |(instance, mig_metric)| (mig_metric, Some(instance.id)));
        let is_match = |sample: &&Sample| {
            label.is_none_or(|label| sample.labels.last().is_some_and(|last| last == label))
                && instance.is_none_or(|id| sample.labels[0].parse() == Ok(id))
        };
        self.iter_samples(metric).find(is_match).map(|sample| sample.value)
    }

    pub(super) fn get_latest_xid(&self) -> Option<u64> {
        let applies_to_entity = |instance: Option<u32>| {
            instance.zip(self.mig_device).is_none_or(|(id, mig_device)| id == mig_device.id)
        };
        let xids = self
            .gpu
            .fault_state
            .latest_xids
            .iter()
            .filter(|(instance, _)| applies_to_entity(**instance));
        xids.map(|(_, latest)| latest).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(code, _)| *code)
    }
}
