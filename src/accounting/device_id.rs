//! Resolves device IDs from Kubernetes device plugins and Slurm to GPUs and MIG instances.

use std::collections::{BTreeSet, HashMap};

use gpuwarden_device::{GpuIdentity, MigDevice, PciAddress, Vendor};

use super::{Allocation, DeviceAssignment, DeviceClaims, GresEntry, JobDevice, PodTable};

/// The prefix of the resource name for a dynamic resource allocation (DRA) claim. The driver name
/// follows it.
pub(crate) const CLAIM_PREFIX: &str = "claim/";

/// The pods and jobs that one GPU is allocated to.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct GpuAllocations {
    pub(crate) pods: BTreeSet<Allocation>,
    pub(crate) jobs: BTreeSet<Allocation>,
    /// The metadata of `pods`.
    pub(crate) pod_table: PodTable,
}

pub(crate) struct NodeAllocations {
    /// In the order of the `gpus` argument of `resolve_allocations`.
    pub(crate) by_gpu: Vec<GpuAllocations>,
    /// The number of device IDs of GPU resources that match no GPU on this node.
    pub(crate) unmatched_count: usize,
}

/// An index into `gpus`, and an optional MIG instance ID.
type DeviceIndex = (usize, Option<u32>);

pub(crate) fn resolve_allocations(
    claims: &DeviceClaims,
    gpus: &[(&GpuIdentity, &[MigDevice])],
) -> NodeAllocations {
    let indices_by_name = build_device_name_index(gpus);
    let mut allocations =
        NodeAllocations { by_gpu: vec![GpuAllocations::default(); gpus.len()], unmatched_count: 0 };
    let assigned_devices = claims.assignments.iter().flatten().flat_map(|assignment| {
        list_device_ids(assignment, &claims.pods).iter().map(move |id| (assignment, id))
    });
    for (DeviceAssignment { owner, resource, .. }, device_id) in assigned_devices {
        let claimed_size = parse_claimed_size(device_id);
        let device_id = normalize_device_id(device_id);
        let vendor = parse_resource_vendor(resource);
        // The `nvidia.com` domain also has network adapters, which use numeric IDs too.
        let is_gpu_resource = vendor.is_some()
            && ["gpu", "mig", "px_nps"].iter().any(|keyword| resource.contains(keyword));
        let vendor =
            if is_gpu_resource || device_id.parse::<u32>().is_err() { vendor } else { None };
        // A UUID is unique under any resource name. IDs such as "0" or "gpu-0" are vendor-scoped.
        let device_index = [None, vendor]
            .into_iter()
            .find_map(|scope| indices_by_name.get(&(scope, device_id.clone())));
        match device_index {
            Some(&(gpu_index, mig_instance)) => {
                let GpuAllocations { pods, pod_table, .. } = &mut allocations.by_gpu[gpu_index];
                pod_table.copy_entry(&claims.pods, owner);
                let mut allocation = Allocation {
                    owner: owner.clone(),
                    resource: resource.clone(),
                    mig_instance,
                    ..Allocation::default()
                };
                let is_same = |other: &&Allocation| {
                    (&other.owner, &other.resource, other.mig_instance)
                        == (owner, resource, mig_instance)
                };
                if let Some(existing) = pods.iter().find(is_same).cloned() {
                    pods.remove(&existing);
                    allocation = existing;
                }
                allocation.claimed_sizes.extend(claimed_size);
                pods.insert(allocation);
            }
            None => allocations.unmatched_count += usize::from(is_gpu_resource),
        }
    }
    for job in &claims.jobs {
        for device in &job.devices {
            let device_index = match device {
                JobDevice::Named(name) => {
                    let scopes = [None, Some(Vendor::Nvidia), Some(Vendor::Amd)];
                    scopes
                        .into_iter()
                        .find_map(|scope| indices_by_name.get(&(scope, name.to_ascii_lowercase())))
                        .copied()
                }
                JobDevice::Detected {
                    index,
                    vendor,
                    is_ordered_by_minor,
                    device_files,
                    declared_gpus,
                } => list_slurm_detected_indices(
                    gpus,
                    *vendor,
                    *is_ordered_by_minor,
                    device_files,
                    declared_gpus,
                )
                .get(*index)
                .map(|gpu_index| (*gpu_index, None)),
            };
            if let Some((gpu_index, mig_instance)) = device_index {
                let allocation =
                    Allocation { owner: job.owner.clone(), mig_instance, ..Allocation::default() };
                allocations.by_gpu[gpu_index].jobs.insert(allocation);
            }
        }
    }
    allocations
}

/// Whether the device ID is `<UUID>-<replica>`, where the UUID need not be that of the real GPU.
pub(super) fn is_hami_device(assignment: &DeviceAssignment) -> bool {
    const UUID_LENGTH: usize = "GPU-00000000-0000-0000-0000-000000000000".len();
    assignment.device_id.rsplit_once('-').is_some_and(|(uuid, replica)| {
        uuid.starts_with("GPU-") && uuid.len() == UUID_LENGTH && replica.parse::<u32>().is_ok()
    })
}

/// A pod's author can write HAMi's annotation, so it counts only for a device of HAMi's plugin.
fn list_device_ids<'a>(assignment: &'a DeviceAssignment, pods: &'a PodTable) -> &'a [String] {
    let owner = &assignment.owner;
    let metadata = is_hami_device(assignment).then(|| pods.get_metadata(owner)).flatten();
    metadata
        .and_then(|metadata| metadata.hami_uuids.get(&owner.container))
        .map_or(std::slice::from_ref(&assignment.device_id), Vec::as_slice)
}

/// Returns the indices in `gpus` of the non-MIG GPUs, in Slurm's detection order. Each partition of
/// an AMD GPU has a render node, and counts as one GPU.
fn list_slurm_detected_indices(
    gpus: &[(&GpuIdentity, &[MigDevice])],
    vendor: Option<Vendor>,
    is_ordered_by_minor: bool,
    device_files: &[String],
    declared_gpus: &[GresEntry],
) -> Vec<usize> {
    let vendor = vendor.or(gpus.iter().map(|(gpu, _)| gpu.vendor).min());
    let mut detected = Vec::new();
    for (gpu_index, (gpu, instances)) in gpus.iter().enumerate() {
        if Some(gpu.vendor) == vendor && instances.is_empty() {
            let gpu_files = gpu
                .aliases
                .iter()
                .filter(|alias| alias.starts_with("nvidia") || alias.starts_with("renderD"));
            let sort_key = if is_ordered_by_minor { gpu.minor } else { Some(gpu.index) };
            detected.extend(
                gpu_files
                    .filter(|file| device_files.is_empty() || device_files.contains(file))
                    .map(|_| (sort_key, gpu_index)),
            );
        }
    }
    // An entry that matches no whole GPU is a MIG profile.
    let is_whole_gpu = |entry: &&GresEntry| {
        detected.iter().any(|(_, gpu_index)| has_gres_type(gpus[*gpu_index].0, entry))
    };
    let mut remaining_entries: Vec<_> =
        declared_gpus.iter().filter(is_whole_gpu).cloned().collect();
    let declared_count: usize = remaining_entries.iter().map(|entry| entry.count).sum();
    if device_files.is_empty() && (1..detected.len()).contains(&declared_count) {
        detected.sort_by_key(|(_, gpu_index)| gpus[*gpu_index].0.minor);
        detected
            .retain(|(_, gpu_index)| take_declared_gpu(&mut remaining_entries, gpus[*gpu_index].0));
        // A declared GPU that cannot be identified would shift the positions of the others.
        if detected.len() < declared_count {
            return Vec::new();
        }
    }
    detected.sort();
    detected.into_iter().map(|(_, gpu_index)| gpu_index).collect()
}

fn has_gres_type(gpu: &GpuIdentity, entry: &GresEntry) -> bool {
    gpu.name.to_lowercase().replace(' ', "_").contains(&entry.gpu_type)
}

/// Counts `gpu` against its entry, and returns false if it has none or that is used up. Slurm gives a
/// GPU the longest type that is a part of its name.
fn take_declared_gpu(entries: &mut [GresEntry], gpu: &GpuIdentity) -> bool {
    let matching_entries = entries.iter_mut().filter(|entry| has_gres_type(gpu, entry));
    let entry = matching_entries.max_by_key(|entry| (entry.gpu_type.len(), entry.count));
    entry.filter(|entry| entry.count > 0).map(|entry| entry.count -= 1).is_some()
}

/// Parses the vendor from a resource name such as `nvidia.com/gpu.shared` or `claim/gpu.amd.com`.
fn parse_resource_vendor(resource: &str) -> Option<Vendor> {
    let domain = resource.trim_start_matches(CLAIM_PREFIX).split('/').next()?;
    domain.strip_suffix(".com")?.rsplit('.').next()?.parse().ok()
}

/// Parses the compute slice count from a DRA device name: 3 for `gpu-0-mig-3g40gb-9-4`.
fn parse_claimed_size(device_id: &str) -> Option<u32> {
    device_id.split_once("-mig-")?.1.split_once('g')?.0.parse().ok()
}

/// Converts `device_id` to lower case, and strips the suffix of a time-sliced or MPS replica.
fn normalize_device_id(device_id: &str) -> String {
    let device_id = device_id.split("::").next().unwrap_or(device_id);
    let device_id = device_id.split("/vgpu").next().unwrap_or(device_id);
    // A DRA claim identifies a MIG device by its placement, so only the parent GPU can be resolved.
    let device_id = device_id.split("-mig-").next().unwrap_or(device_id);
    device_id.parse::<PciAddress>().map_or_else(|_| device_id.to_ascii_lowercase(), String::from)
}

/// Maps every identifier of each GPU and MIG instance to its `DeviceIndex`. A key with a vendor
/// applies only to that vendor's resources.
fn build_device_name_index(
    gpus: &[(&GpuIdentity, &[MigDevice])],
) -> HashMap<(Option<Vendor>, String), DeviceIndex> {
    let mut indices_by_name = HashMap::new();
    for (gpu_index, (gpu, instances)) in gpus.iter().enumerate() {
        let mut add_name = |vendor, name: String, instance| {
            indices_by_name.insert((vendor, name.to_ascii_lowercase()), (gpu_index, instance))
        };
        let vendor_scope = Some(gpu.vendor);
        if gpu.has_uuid() {
            add_name(None, gpu.uuid.clone(), None);
        }
        if let Some(address) = gpu.pci_bus_id {
            add_name(None, address.to_string(), None);
        }
        if let (Vendor::Amd, Some(minor)) = (gpu.vendor, gpu.minor) {
            add_name(vendor_scope, format!("card{minor}"), None);
        }
        for alias in &gpu.aliases {
            add_name(vendor_scope, alias.clone(), None);
        }
        for MigDevice { id, uuid, .. } in *instances {
            add_name(None, uuid.clone(), Some(*id));
            if let Some(minor) = gpu.minor {
                add_name(vendor_scope, format!("nvidia{minor}/gi{id}"), Some(*id));
            }
        }
    }
    indices_by_name
}
