//! Resolves the GPU IDs in `--gpu` and `CUDA_VISIBLE_DEVICES`.

use std::sync::Arc;

use anyhow::{bail, ensure};
use gpuwarden_device::{GpuId, GpuIdentity, Vendor};

use crate::snapshot::Snapshot;

/// Returns the GPUs that match `ids`, or all GPUs if `ids` is empty.
pub(crate) fn select_gpus(
    snapshot: &Snapshot,
    ids: &[GpuId],
) -> anyhow::Result<Vec<Arc<GpuIdentity>>> {
    let gpus =
        snapshot.devices.list_gpus().into_iter().map(|(_, gpu)| gpu.identity.clone()).collect();
    filter_by_ids(gpus, ids, |gpu| gpu)
}

/// Keeps the GPUs that match `ids`, or all if `ids` is empty. Each ID must match exactly one GPU.
pub(crate) fn filter_by_ids<T>(
    gpus: Vec<T>,
    ids: &[GpuId],
    get_identity: impl Fn(&T) -> &GpuIdentity,
) -> anyhow::Result<Vec<T>> {
    for id in ids {
        match gpus.iter().filter(|gpu| id.matches(get_identity(gpu))).count() {
            0 => bail!("no GPU matches ID {id}; gpuwarden status lists the GPUs"),
            1 => {}
            count => bail!("ID {id} matches {count} GPUs; use a PCI address"),
        }
    }
    Ok(gpus
        .into_iter()
        .filter(|gpu| ids.is_empty() || ids.iter().any(|id| id.matches(get_identity(gpu))))
        .collect())
}

/// Parses the `value` of `CUDA_VISIBLE_DEVICES`. CUDA orders devices fastest first by default, so
/// an index is unambiguous only if `is_pci_order` is true or all GPUs are of one model.
pub(crate) fn parse_cuda_visible_devices(
    value: &str,
    is_pci_order: bool,
    gpus: &[&GpuIdentity],
) -> anyhow::Result<Vec<GpuId>> {
    let mut sorted_gpus: Vec<_> = gpus.iter().filter(|gpu| gpu.vendor == Vendor::Nvidia).collect();
    sorted_gpus.sort_by_key(|gpu| gpu.pci_bus_id);
    let is_one_model = sorted_gpus.windows(2).all(|pair| pair[0].name == pair[1].name);
    let resolve_entry = |entry: &str| {
        let matching_gpus: Vec<_> = match entry.parse::<usize>() {
            Ok(index) => {
                ensure!(
                    is_pci_order || is_one_model,
                    "index {index} is ambiguous among different models unless CUDA_DEVICE_ORDER=PCI_BUS_ID"
                );
                sorted_gpus.get(index).into_iter().collect()
            }
            // CUDA accepts any unique prefix of a UUID.
            Err(_) if entry.starts_with("GPU-") => sorted_gpus
                .iter()
                .filter(|gpu| gpu.uuid.to_lowercase().starts_with(&entry.to_lowercase()))
                .collect(),
            Err(_) => bail!("{entry:?} is not a GPU index or a GPU- UUID"),
        };
        match matching_gpus[..] {
            [gpu] => Ok(gpu.pci_bus_id.map_or_else(|| GpuId::Uuid(gpu.uuid.clone()), GpuId::Pci)),
            _ => bail!("{entry:?} does not match exactly one NVIDIA GPU"),
        }
    };
    value.split(',').map(str::trim).map(resolve_entry).collect()
}
