//! Reads the identity, setting limits and static properties of a GPU from NVML, once per attach.
//!
//! They are exported as `gpu_info`, `gpu_target_info`, `gpu_cores`, `gpu_memory_bus_width_bytes`,
//! `gpu_pcie_link_max_*`, `gpu_temperature_threshold_celsius`, and the clock and power limits.

use std::{fs, path::Path};

use gpuwarden_device::{
    BoostMode, DeviceLimits, GpuIdentity, PciAddress, Vendor, filter_sentinel, readings,
    readings::{ClockDomain, CodeTarget, Sensor},
};
use nvml_wrapper::enum_wrappers::device::{Api, Clock, TemperatureThreshold};

use super::{
    calls::NvmlCaller,
    raw::{EventSet, NvmlHandle},
};

/// Returns the name of the enum value `code`, or `unknown_<code>` for one from a newer driver.
pub(crate) fn get_enum_name(names: &[&'static str], code: u32) -> String {
    names
        .get(code as usize)
        .filter(|name| !name.is_empty())
        .map_or_else(|| format!("unknown_{code}"), |name| (*name).into())
}

const ARCHITECTURES: &[&str] = &[
    "",
    "",
    "Kepler",
    "Maxwell",
    "Pascal",
    "Volta",
    "Turing",
    "Ampere",
    "Ada",
    "Hopper",
    "Blackwell",
    "",
    "",
    "Rubin",
];
const VIRTUALIZATION_MODES: &[&str] = &["none", "passthrough", "vgpu", "host_vgpu", "host_vsga"];

/// Reads the UUID and PCI address, which together identify a GPU.
pub(crate) fn read_uuid_and_address(caller: &mut NvmlCaller) -> (String, Option<PciAddress>) {
    let uuid = caller.query_value(NvmlHandle::read_uuid).unwrap_or_default();
    (
        uuid,
        caller
            .query_value(|gpu| gpu.as_device().pci_info())
            .and_then(|pci| pci.bus_id.parse().ok()),
    )
}

pub(crate) struct DeviceInfo {
    pub(crate) identity: GpuIdentity,
    pub(crate) limits: DeviceLimits,
    pub(crate) properties: readings::DeviceProperties,
    pub(crate) events: Option<EventSet>,
}

pub(crate) fn read_device_info(
    caller: &mut NvmlCaller,
    index: u32,
    uuid_and_address: (String, Option<PciAddress>),
    sysfs: &Path,
) -> DeviceInfo {
    let initial_error_count = caller.error_count;
    let name = caller.query_value(NvmlHandle::read_name);
    let virtualization = caller.query_value(NvmlHandle::read_virtualization_mode);
    let limits = read_limits(caller);
    let is_partial = caller.error_count > initial_error_count;
    let identity = GpuIdentity {
        name: name.unwrap_or_default(),
        virtualization: virtualization
            .map_or_default(|code| get_enum_name(VIRTUALIZATION_MODES, code)),
        ..read_identity(caller, index, uuid_and_address, sysfs)
    };
    DeviceInfo {
        limits: DeviceLimits {
            read_only_reason: identity.get_read_only_reason(),
            is_partial,
            ..limits
        },
        identity,
        properties: read_properties(caller),
        events: caller.query_value(EventSet::register_events),
    }
}

/// Whether all the calls whose failure sets `DeviceLimits::is_partial` succeed now.
pub(crate) fn can_read_all_properties(caller: &mut NvmlCaller) -> bool {
    let read_required_properties = |caller: &mut NvmlCaller| {
        (
            caller.query_value(NvmlHandle::read_name),
            caller.query_value(NvmlHandle::read_virtualization_mode),
            read_limits(caller),
        )
    };
    caller.try_read(read_required_properties).is_some()
}

fn read_identity(
    caller: &mut NvmlCaller,
    index: u32,
    uuid_and_address: (String, Option<PciAddress>),
    sysfs: &Path,
) -> GpuIdentity {
    let (uuid, pci_bus_id) = uuid_and_address;
    // NVML reports the NUMA node of the GPU's own memory. sysfs reports the one nearest its PCI
    // slot.
    let read_numa_node = |address: PciAddress| {
        fs::read_to_string(address.get_sysfs_directory(sysfs).join("numa_node"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    let cuda_version = caller.query_value(|gpu| gpu.nvml.sys_cuda_driver_version());
    let minor = caller.query_integer(0, |gpu| gpu.as_device().minor_number());
    // The device names used by the device plugin's index strategy, GKE's plugin and the DRA driver.
    let minor_aliases =
        minor.into_iter().flat_map(|minor| [format!("nvidia{minor}"), format!("gpu-{minor}")]);
    let aliases = minor_aliases.chain([index.to_string()]).collect();
    GpuIdentity {
        vendor: Vendor::Nvidia,
        index,
        uuid,
        pci_bus_id,
        minor,
        aliases,
        serial: caller.query_value(NvmlHandle::read_serial).unwrap_or_default(),
        architecture: caller
            .query_integer(0, NvmlHandle::read_architecture)
            .map_or_default(|code| get_enum_name(ARCHITECTURES, code)),
        driver_version: caller.query_value(|gpu| gpu.nvml.sys_driver_version()).unwrap_or_default(),
        cuda_version: cuda_version
            .map_or_default(|version| format!("{}.{}", version / 1000, version % 1000 / 10)),
        vbios_version: caller.query_value(NvmlHandle::read_vbios_version).unwrap_or_default(),
        numa_node: pci_bus_id.and_then(read_numa_node),
        ..GpuIdentity::default()
    }
}

/// Only data-centre chips have the compute capabilities matched here. An H100 stays at its maximum
/// clock even without load, while earlier GPUs stay at their default application clock.
fn detect_boost_mode(caller: &mut NvmlCaller) -> BoostMode {
    const TESLA_BRAND: u32 = 2;
    const NVIDIA_BRAND: u32 = 14;
    let capability = caller
        .query_value(|gpu| gpu.as_device().cuda_compute_capability())
        .map(|capability| (capability.major, capability.minor));
    match (capability, caller.query_value(NvmlHandle::read_brand)) {
        (Some((9, 0) | (10, 0 | 3)), _) => BoostMode::Always,
        (Some((8, 0)), _) | (Some((..=8, _)), Some(TESLA_BRAND | NVIDIA_BRAND)) => {
            BoostMode::UnderLoad
        }
        _ => BoostMode::Variable,
    }
}

fn read_limits(caller: &mut NvmlCaller) -> DeviceLimits {
    let mut limits = DeviceLimits {
        controls: super::CONTROLS,
        boost: detect_boost_mode(caller),
        ..DeviceLimits::default()
    };
    for memory_mhz in
        caller.query_value(|gpu| gpu.as_device().supported_memory_clocks()).unwrap_or_default()
    {
        let clocks =
            caller.query_with_argument(memory_mhz, |gpu| gpu.read_supported_sm_clocks(memory_mhz));
        if let Some(mut clocks) = clocks {
            clocks.sort_unstable();
            clocks.dedup();
            limits.supported_clocks.push((memory_mhz, clocks));
        }
    }
    limits.min.memory = limits.supported_clocks.iter().map(|(memory_mhz, _)| *memory_mhz).min();
    limits.min.sm = limits.supported_clocks.iter().flat_map(|(_, clocks)| clocks).copied().min();
    for (kind, clock) in super::clocks::SETTABLE_CLOCKS {
        limits.max[kind] =
            caller.query_integer(clock.as_c(), |gpu| gpu.as_device().max_clock_info(clock));
        let default = caller.try_read(|caller| {
            caller.query_integer(clock.as_c(), |gpu| {
                gpu.as_device().default_applications_clock(clock)
            })
        });
        // Without an application clock, an unlocked GPU can run up to its maximum clock.
        limits.default[kind] = default.and_then(|default| default.or(limits.max[kind]));
    }
    let power_range =
        caller.query_value(|gpu| gpu.as_device().power_management_limit_constraints());
    limits.min.power_limit =
        power_range.as_ref().and_then(|range| filter_sentinel(range.min_limit));
    limits.max.power_limit =
        power_range.as_ref().and_then(|range| filter_sentinel(range.max_limit));
    limits.default.power_limit =
        caller.query_milliwatts(|gpu| gpu.as_device().power_management_limit_default());
    limits
}

fn read_properties(caller: &mut NvmlCaller) -> readings::DeviceProperties {
    use readings::TemperatureThreshold::{MaxOperating, Shutdown, Slowdown};
    let capability = caller.query_value(|gpu| gpu.as_device().cuda_compute_capability());
    let bus_bits = caller.query_integer(0, |gpu| gpu.as_device().memory_bus_width());
    let mut properties = readings::DeviceProperties {
        code_target: capability.map(|capability| CodeTarget::Cuda {
            major: capability.major.cast_unsigned(),
            minor: capability.minor.cast_unsigned(),
        }),
        core_count: caller.query_integer(0, |gpu| gpu.as_device().num_cores()).map(f64::from),
        memory_bus_bytes: bus_bits.map(|bits| f64::from(bits) / 8.0),
        max_pcie_generation: caller
            .query_integer(0, |gpu| gpu.as_device().max_pcie_link_gen())
            .map(f64::from),
        max_pcie_width: caller
            .query_integer(0, |gpu| gpu.as_device().max_pcie_link_width())
            .map(f64::from),
        are_clocks_restricted: caller
            .query_value(|gpu| gpu.as_device().is_api_restricted(Api::ApplicationClocks)),
        ..readings::DeviceProperties::default()
    };
    for (domain, clock) in
        [(ClockDomain::Graphics, Clock::Graphics), (ClockDomain::Video, Clock::Video)]
    {
        let mhz = caller.query_integer(clock.as_c(), |gpu| gpu.as_device().max_clock_info(clock));
        properties.max_clock_hertz[domain] = mhz.map(|mhz| f64::from(mhz) * 1e6);
    }
    for (sensor, key, threshold) in [
        (Sensor::Gpu, MaxOperating, TemperatureThreshold::GpuMax),
        (Sensor::Gpu, Slowdown, TemperatureThreshold::Slowdown),
        (Sensor::Gpu, Shutdown, TemperatureThreshold::Shutdown),
        (Sensor::Memory, MaxOperating, TemperatureThreshold::MemoryMax),
    ] {
        let celsius = caller.query_integer(threshold.as_c(), |gpu| {
            gpu.as_device().temperature_threshold(threshold)
        });
        properties.threshold_celsius[sensor][key] =
            celsius.filter(|celsius| *celsius > 0).map(f64::from);
    }
    properties
}
