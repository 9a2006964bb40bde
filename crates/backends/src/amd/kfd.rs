//! Reads KFD's topology, which has one node per GPU or GPU partition, and its process list, which
//! is the source of `gpu_processes` and `gpu_process_memory_used_bytes`.

use std::collections::HashMap;

use gpuwarden_device::{GpuProcess, PciAddress};

use super::sysfs::{SysfsAttributes, SysfsDirectory};

#[derive(Clone)]
pub(crate) struct KfdNode {
    properties: HashMap<String, u64>,
    /// Identifies the node in the per-process `vram_<gpu_id>` attributes.
    gpu_id: Option<u64>,
}

impl KfdNode {
    pub(crate) fn get_property(&self, key: &str) -> Option<u64> {
        self.properties.get(key).copied()
    }

    pub(crate) fn get_gfx_version(&self) -> u64 {
        self.get_property("gfx_target_version").unwrap_or(0)
    }
}

/// The readable GPU nodes. A node is unreadable if the device cgroup denies access to its GPU.
pub(crate) struct Topology(pub Vec<KfdNode>);

impl Topology {
    pub(crate) fn from_sysfs(sysfs: &SysfsDirectory) -> Self {
        let read_node = |(_, dir): (String, SysfsDirectory)| {
            let parse_property = |line: &str| {
                line.split_once(' ')
                    .and_then(|(key, value)| Some((key.into(), value.trim().parse().ok()?)))
            };
            Some(KfdNode {
                properties: dir
                    .read_text("properties")?
                    .lines()
                    .filter_map(parse_property)
                    .collect(),
                gpu_id: dir.parse_attribute("gpu_id"),
            })
        };
        let nodes =
            sysfs.join("class/kfd/kfd/topology/nodes").list_children("").filter_map(read_node);
        Self(nodes.filter(|node| node.get_property("simd_count") > Some(0)).collect())
    }

    pub(crate) fn find_nodes(&self, address: PciAddress) -> Vec<KfdNode> {
        let base_location_id = u64::from(address.bus) << 8 | u64::from(address.device) << 3;
        // The PCI function bits contain the partition number, or the function number of a virtual
        // function.
        let functions = if address.function == 0 {
            0..=7
        } else {
            address.function.into()..=address.function.into()
        };
        let matches_address = |node: &&KfdNode| {
            node.get_property("domain").unwrap_or(0) == u64::from(address.domain)
                && node.get_property("location_id").is_some_and(|location| {
                    location & !7 == base_location_id && functions.contains(&(location & 7))
                })
        };
        self.0.iter().filter(matches_address).cloned().collect()
    }
}

/// Lists the compute processes that have allocated memory on `nodes`.
pub(crate) fn list_processes(sysfs: &SysfsDirectory, nodes: &[KfdNode]) -> Option<Vec<GpuProcess>> {
    let file_names: Vec<_> =
        nodes.iter().filter_map(|node| Some(format!("vram_{}", node.gpu_id?))).collect();
    let read_process = |(pid, dir): (String, SysfsDirectory)| {
        let bytes = file_names
            .iter()
            .filter_map(|file| dir.parse_attribute::<u64>(file))
            .fold(0, u64::saturating_add);
        (bytes > 0).then_some(GpuProcess {
            pid: pid.parse().ok()?,
            memory_bytes: Some(bytes),
            instance_id: None,
        })
    };
    let process_directory = sysfs.join("class/kfd/kfd/proc");
    (!file_names.is_empty() && process_directory.0.read_dir().is_ok())
        .then(|| process_directory.list_children("").filter_map(read_process).collect())
}
