//! Selects the GPUs of a run, and restricts the child process to them.

use std::{ffi::OsStr, sync::Arc};

use anyhow::{Context, bail, ensure};
use gpuwarden_device::{GpuId, GpuIdentity, Vendor};

use super::sudo::Environment;
use crate::cli::{select, session::Discovery};

const CUDA_VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const ROCR_VISIBLE_DEVICES: &str = "ROCR_VISIBLE_DEVICES";
const HIP_VISIBLE_DEVICES: &str = "HIP_VISIBLE_DEVICES";

/// Selects GPUs by `ids`, or else by `CUDA_VISIBLE_DEVICES` in `environment`.
/// `is_environment_incomplete` is true if sudo may have removed that variable.
pub(crate) fn select_run_gpus(
    discovery: &Discovery,
    ids: &[GpuId],
    environment: &Environment,
    is_environment_incomplete: bool,
) -> anyhow::Result<Vec<Arc<GpuIdentity>>> {
    let snapshot = &discovery.snapshot;
    let mut gpus = select::select_gpus(snapshot, ids)?;
    // If a GPU is down, both the set of all GPUs and CUDA's indices are unreliable.
    for (key, gpu) in &snapshot.devices.gpus {
        if let Some(reason) = snapshot.devices.get_down_reason(gpu)
            && gpus.iter().any(|selected| selected.get_key() == **key)
        {
            bail!("{}: {reason}", gpu.identity);
        }
    }
    if !ids.is_empty() {
        gpus.sort_by_key(|gpu| ids.iter().position(|id| id.matches(gpu)));
        return Ok(gpus);
    }
    if let Some(error) = snapshot.devices.iter_backend_errors().next() {
        bail!(error);
    }
    let get_variable = |name: &str| environment.get(OsStr::new(name));
    // Slurm sets every vendor's variable, whichever GPUs the node has.
    if gpus.iter().any(|gpu| gpu.vendor == Vendor::Amd)
        && let Some(name) = [HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES]
            .into_iter()
            .find(|name| get_variable(name).is_some())
    {
        bail!("cannot resolve {name} to GPUs; select the GPUs with --gpu");
    }
    let Some(visible_devices) = get_variable(CUDA_VISIBLE_DEVICES) else {
        // Exclude a GPU that cannot be pinned, such as an integrated one, if there are others.
        let target_inputs = &discovery.target_inputs;
        let can_be_pinned = |gpu: &Arc<GpuIdentity>| {
            target_inputs
                .iter()
                .any(|inputs| inputs.gpu == *gpu && inputs.limits.unsupported_reasons.sm.is_none())
        };
        if gpus.iter().any(can_be_pinned) {
            gpus.retain(can_be_pinned);
        }
        // Pinning every GPU could then affect other users' jobs.
        ensure!(
            gpus.len() == 1 || !is_environment_incomplete,
            "sudo may have removed CUDA_VISIBLE_DEVICES; select the GPUs with --gpu"
        );
        return Ok(gpus);
    };
    let is_pci_order = get_variable("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let identities: Vec<_> = gpus.iter().map(|gpu| &**gpu).collect();
    let ids = select::parse_cuda_visible_devices(
        &visible_devices.to_string_lossy(),
        is_pci_order,
        &identities,
    );
    let ids = ids.with_context(|| {
        format!(
            "cannot resolve CUDA_VISIBLE_DEVICES={visible_devices:?}; select the GPUs with --gpu"
        )
    })?;
    select::filter_by_ids(gpus, &ids, |gpu| gpu)
}

/// Sets the `*_VISIBLE_DEVICES` variables to the `gpus` from `--gpu`. Uses UUIDs, since each
/// runtime has its own index order.
pub(crate) fn restrict_visible_devices(
    environment: &mut Environment,
    gpus: &[Arc<GpuIdentity>],
    discovery: &Discovery,
) -> anyhow::Result<()> {
    let snapshot = &discovery.snapshot;
    // Keep a list of MIG instances on these GPUs, since it is more specific than their parents.
    let mig_devices: Vec<_> = gpus
        .iter()
        .flat_map(|gpu| &snapshot.devices.gpus[gpu.get_key().as_str()].mig_devices)
        .collect();
    let visible_devices =
        environment.get(OsStr::new(CUDA_VISIBLE_DEVICES)).map(|names| names.to_string_lossy());
    if visible_devices.is_some_and(|names| {
        names.split(',').all(|name| mig_devices.iter().any(|mig_device| mig_device.uuid == name))
    }) {
        return Ok(());
    }
    if gpus.iter().any(|gpu| gpu.vendor == Vendor::Amd) {
        for name in [ROCR_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES, "GPU_DEVICE_ORDINAL"] {
            environment.remove(OsStr::new(name));
        }
    }
    environment.remove(OsStr::new(CUDA_VISIBLE_DEVICES));
    for (vendor, name) in
        [(Vendor::Nvidia, CUDA_VISIBLE_DEVICES), (Vendor::Amd, ROCR_VISIBLE_DEVICES)]
    {
        let gpu_count = snapshot.devices.count_gpus(vendor);
        let selected_gpus: Vec<_> = gpus.iter().filter(|gpu| gpu.vendor == vendor).collect();
        // HIP also reads `CUDA_VISIBLE_DEVICES`, so it is never set to an empty value.
        if selected_gpus.is_empty() {
            continue;
        }
        match selected_gpus.iter().find(|gpu| !gpu.has_uuid()) {
            Some(_) if selected_gpus.len() == gpu_count => {}
            Some(gpu) => bail!("{gpu} has no UUID, so {name} cannot select it"),
            None => {
                let uuids = selected_gpus
                    .iter()
                    .map(|gpu| format!("GPU-{}", gpu.uuid.trim_start_matches("GPU-")));
                environment.insert(name.into(), uuids.collect::<Vec<_>>().join(",").into());
            }
        }
    }
    Ok(())
}
