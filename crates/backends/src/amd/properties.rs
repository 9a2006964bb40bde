//! Reads the identity and static properties of a card from sysfs and KFD, once per attach.
//!
//! They are exported as `gpu_info`, `gpu_target_info`, `gpu_cores`, `gpu_pcie_link_max_*` and
//! `gpu_temperature_threshold_celsius`.

use gpuwarden_device::{
    GpuIdentity, Vendor,
    readings::{DeviceProperties, TemperatureThreshold},
};

use super::{
    DrmCard,
    kfd::{KfdNode, Topology},
    sysfs::{SysfsAttributes, SysfsDirectory},
    target, telemetry,
};

/// PCI device IDs of SR-IOV virtual functions. In a guest, the ID is the only way to detect one.
const VIRTUAL_FUNCTION_IDS: [&str; 13] = [
    "686C", "73AE", "73CE", "7410", "7461", "74B5", "74B6", "74B9", "74BC", "74BD", "75B0", "75B3",
    "75B8",
];
/// Stream processors per compute unit, which is the same in every GPU generation.
const CORES_PER_COMPUTE_UNIT: f64 = 64.0;

/// Reads only attributes that the driver caches, so it does not resume a suspended card.
pub(crate) fn read_identity(
    sysfs: &SysfsDirectory,
    card: &DrmCard,
    index: u32,
    topology: &Topology,
) -> GpuIdentity {
    let device = &card.device;
    let nodes = topology.find_nodes(card.address);
    let read_text = |name| device.read_text(name).unwrap_or_default();
    let pci_id = read_text("uevent")
        .lines()
        .find_map(|line| line.strip_prefix("PCI_ID=1002:"))
        .unwrap_or_default()
        .to_owned();
    let is_virtual =
        VIRTUAL_FUNCTION_IDS.contains(&pci_id.as_str()) || device.0.join("physfn").exists();
    // Only AMD's out-of-tree module has a version. The in-tree driver uses the kernel release.
    let read_kernel_release =
        || Some(nix::sys::utsname::uname().ok()?.release().to_string_lossy().into_owned());
    GpuIdentity {
        vendor: Vendor::Amd,
        index,
        uuid: device.read_uuid(),
        pci_bus_id: Some(card.address),
        minor: Some(card.minor),
        aliases: read_aliases(sysfs, device, &nodes),
        name: device
            .read_text("product_name")
            .unwrap_or_else(|| format!("AMD GPU {}", pci_id.to_lowercase())),
        serial: read_text("serial_number"),
        architecture: nodes
            .first()
            .and_then(|node| target::format_processor_name(node.get_gfx_version()))
            .unwrap_or_default(),
        driver_version: sysfs
            .read_text("module/amdgpu/version")
            .or_else(read_kernel_release)
            .unwrap_or_default(),
        vbios_version: read_text("vbios_version"),
        numa_node: device.parse_attribute("numa_node"),
        virtualization: if is_virtual { "vgpu".into() } else { String::new() },
        ..GpuIdentity::default()
    }
}

/// Returns the device names that schedulers use. The device plugin names a partition after its
/// platform device, the DRA driver uses `gpu-<card>-<render node>`, and Slurm uses render nodes.
fn read_aliases(sysfs: &SysfsDirectory, device: &SysfsDirectory, nodes: &[KfdNode]) -> Vec<String> {
    let minors: Vec<_> =
        nodes.iter().filter_map(|node| node.get_property("drm_render_minor")).collect();
    let has_render_node = |dir: &SysfsDirectory| {
        minors.iter().any(|minor| dir.0.join(format!("drm/renderD{minor}")).exists())
    };
    let partitions: Vec<_> = sysfs
        .join("devices/platform")
        .list_children("amdgpu_xcp")
        .filter(|(_, dir)| has_render_node(dir))
        .collect();
    let read_claim_name = |dir: &SysfsDirectory| {
        let find_number = |prefix| Some(dir.join("drm").list_children(prefix).next()?.0);
        Some(format!("gpu-{}-{}", find_number("card")?, find_number("renderD")?))
    };
    let claim_names =
        partitions.iter().map(|(_, dir)| dir).chain([device]).filter_map(read_claim_name);
    let render_node_names = minors.iter().map(|minor| format!("renderD{minor}"));
    partitions
        .iter()
        .map(|(suffix, _)| format!("amdgpu_xcp{suffix}"))
        .chain(claim_names)
        .chain(render_node_names)
        .collect()
}

/// Returns the maximum lane count of the path to the CPU. The card's own link ends at an on-board
/// bridge, so it does not reflect the slot's width.
fn read_max_link_width(device: &SysfsDirectory) -> Option<f64> {
    let path = device.0.canonicalize().ok()?;
    let widths = path
        .ancestors()
        .map_while(|dir| SysfsDirectory(dir.into()).parse_attribute::<f64>("max_link_width"));
    widths.filter(|lanes| *lanes > 0.0).reduce(f64::min)
}

pub(crate) fn read_properties(
    sysfs: &SysfsDirectory,
    device: &SysfsDirectory,
    hwmon: &SysfsDirectory,
    topology: &Topology,
    nodes: &[KfdNode],
) -> DeviceProperties {
    let mut properties = DeviceProperties::default();
    if let Some(node) = nodes.first() {
        let noretry = sysfs
            .parse_attribute("module/amdgpu/parameters/noretry")
            .unwrap_or(target::NORETRY_AUTO);
        let has_xnack =
            target::is_xnack_default(topology.0.iter().map(KfdNode::get_gfx_version), noretry);
        properties.code_target = target::get_code_target(node, has_xnack);
    }
    let compute_unit_count = nodes
        .iter()
        .map(|node| node.get_property("simd_count")?.checked_div(node.get_property("simd_per_cu")?))
        .sum::<Option<u64>>();
    properties.core_count = compute_unit_count
        .filter(|count| *count > 0)
        .map(|count| count as f64 * CORES_PER_COMPUTE_UNIT);
    properties.max_pcie_generation = telemetry::read_link_speed(device, "max_link_speed")
        .and_then(telemetry::get_pcie_generation);
    properties.max_pcie_width = read_max_link_width(device);
    for (number, sensor) in telemetry::SENSORS {
        for (file, threshold) in [
            ("crit", TemperatureThreshold::Slowdown),
            ("emergency", TemperatureThreshold::Shutdown),
        ] {
            let celsius = hwmon
                .read_scaled_value(&format!("temp{number}_{file}"), 1e3)
                .filter(|celsius| *celsius > 0.0);
            properties.threshold_celsius[sensor][threshold] = celsius;
        }
    }
    properties
}
