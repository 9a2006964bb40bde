//! GPU identity, and the identifiers that select a GPU.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// A GPU manufacturer.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = String, parse_err_fn = format_unknown_vendor_error)]
pub enum Vendor {
    /// NVIDIA, accessed through NVML.
    #[default]
    Nvidia,
    /// AMD, accessed through the amdgpu driver.
    Amd,
}

fn format_unknown_vendor_error(text: &str) -> String {
    format!("unknown vendor {text:?}: expected one of nvidia, amd")
}

/// The identifiers and versions of one GPU. A string that the driver does not provide is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuIdentity {
    /// The manufacturer.
    pub vendor: Vendor,
    /// The GPU's index, exported as the `gpu` label.
    pub index: u32,
    /// The UUID that the driver reports. It may be empty or all zeros; see `has_uuid`.
    pub uuid: String,
    /// The PCI address, if the driver reports one.
    pub pci_bus_id: Option<PciAddress>,
    /// The N of `/dev/nvidiaN` or `/dev/dri/cardN`.
    pub minor: Option<u32>,
    /// The IDs that Slurm and the vendor's Kubernetes plugins use, other than the UUID and PCI
    /// address.
    pub aliases: Vec<String>,
    /// The product name.
    pub name: String,
    /// The board serial number.
    pub serial: String,
    /// The name of the GPU architecture.
    pub architecture: String,
    /// The version of the kernel driver.
    pub driver_version: String,
    /// The highest CUDA version that the driver supports.
    pub cuda_version: String,
    /// The version of the video BIOS.
    pub vbios_version: String,
    /// The NUMA node that the GPU is attached to.
    pub numa_node: Option<u32>,
    /// The virtualization mode, such as `none` or `vgpu`.
    pub virtualization: String,
    /// True if the GPU belongs to the simulator backend.
    #[serde(rename = "simulated")]
    pub is_simulated: bool,
}

impl GpuIdentity {
    /// Returns false if `uuid` is empty or all zeros.
    pub fn has_uuid(&self) -> bool {
        let digits = self.uuid.trim_prefix("GPU-");
        digits.chars().any(|c| c != '0' && c != '-')
    }

    /// Returns the reason that this GPU must not be written, if any. A vGPU shares its clocks with
    /// other guests, and so does the physical GPU on its host.
    pub fn get_read_only_reason(&self) -> Option<&'static str> {
        self.virtualization.contains("vgpu").then_some("virtual GPUs are never written")
    }

    /// Returns the fallback identifier for a GPU whose UUID is missing or duplicated.
    pub fn get_location(&self) -> String {
        match self.pci_bus_id {
            Some(address) => address.to_location(),
            None => format!("{}-{}", self.vendor, self.index),
        }
    }

    /// Returns a key that is stable for one boot, even if `index` changes, and is a safe file name.
    pub fn get_key(&self) -> String {
        let is_safe_character = |c: &char| c.is_ascii_alphanumeric() || *c == '-';
        let uuid: String = self.uuid.chars().filter(is_safe_character).collect();
        match (self.pci_bus_id, self.has_uuid()) {
            (_, false) => self.get_location(),
            (None, true) => uuid,
            (Some(_), true) => format!("{}_{uuid}", self.get_location()),
        }
    }
}

impl fmt::Display for GpuIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_uuid() {
            write!(f, "GPU {} ({})", self.index, self.uuid.escape_debug())
        } else {
            write!(f, "GPU {} ({})", self.index, self.get_location())
        }
    }
}

/// A PCI address in the form `domain:bus:device.function`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciAddress {
    /// The PCI domain (segment) number.
    pub domain: u32,
    /// The bus number.
    pub bus: u8,
    /// The device number, from 0 to 31.
    pub device: u8,
    /// The function number, from 0 to 7.
    pub function: u8,
}

impl PciAddress {
    const DEVICES_PER_BUS: u8 = 32;
    const FUNCTIONS_PER_DEVICE: u8 = 8;

    /// Returns the value of [`GpuIdentity::get_location`] for the GPU at this address.
    pub fn to_location(self) -> String {
        format!("pci-{self}")
    }

    /// Parses the output of [`Self::to_location`].
    pub fn from_location(location: &str) -> Option<Self> {
        location.strip_prefix("pci-")?.parse().ok()
    }

    /// Returns the device's directory under `sysfs_root`.
    pub fn get_sysfs_directory(self, sysfs_root: &Path) -> PathBuf {
        sysfs_root.join(format!("bus/pci/devices/{self}"))
    }

    /// Formats the address as NVML and `nvidia-smi` do.
    pub fn to_nvml_string(self) -> String {
        let Self { domain, bus, device, function } = self;
        format!("{domain:08X}:{bus:02X}:{device:02X}.{function:X}")
    }

    fn parse(text: &str) -> Option<Self> {
        let (slot, function) = text.rsplit_once('.')?;
        let (domain, bus, device) = match slot.split(':').collect::<Vec<_>>()[..] {
            [domain, bus, device] => (domain, bus, device),
            [bus, device] => ("0", bus, device),
            _ => return None,
        };
        let parse_hex_byte = |digits| u8::from_str_radix(digits, 16).ok();
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: parse_hex_byte(bus)?,
            device: parse_hex_byte(device).filter(|device| *device < Self::DEVICES_PER_BUS)?,
            function: parse_hex_byte(function)
                .filter(|function| *function < Self::FUNCTIONS_PER_DEVICE)?,
        })
    }
}

impl FromStr for PciAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text.trim())
            .ok_or_else(|| format!("{text:?} is not a PCI address such as 0000:3b:00.0"))
    }
}

impl TryFrom<String> for PciAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PciAddress> for String {
    fn from(address: PciAddress) -> Self {
        address.to_string()
    }
}

/// Formats the address as the kernel does.
impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

/// A user-supplied GPU identifier.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuId {
    /// Matches `GpuIdentity::index`.
    Index(u32),
    /// Matches `GpuIdentity::pci_bus_id`.
    Pci(PciAddress),
    /// Matches a UUID, with or without the `GPU-` prefix, or a location. Case-insensitive.
    Uuid(String),
}

impl GpuId {
    /// Returns true if this identifier selects `gpu`.
    pub fn matches(&self, gpu: &GpuIdentity) -> bool {
        let normalize_uuid =
            |uuid: &str| uuid.to_ascii_lowercase().trim_start_matches("gpu-").to_owned();
        match self {
            Self::Index(index) => gpu.index == *index,
            Self::Pci(address) => gpu.pci_bus_id == Some(*address),
            Self::Uuid(uuid) => {
                (gpu.has_uuid() && normalize_uuid(uuid) == normalize_uuid(&gpu.uuid))
                    || uuid.eq_ignore_ascii_case(&gpu.get_location())
            }
        }
    }
}

impl FromStr for GpuId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.is_empty() {
            Err("a GPU ID cannot be empty: expected an index, a UUID or a PCI address".into())
        } else if let Ok(index) = text.parse() {
            Ok(Self::Index(index))
        } else if text.contains(':') {
            text.trim_start_matches("pci-").parse().map(Self::Pci)
        } else {
            Ok(Self::Uuid(text.into()))
        }
    }
}

impl fmt::Display for GpuId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Pci(address) => address.fmt(f),
            Self::Uuid(uuid) => uuid.escape_debug().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_address_formats_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let domain = if rng.bool() { 0 } else { rng.u32(..) };
            let address =
                PciAddress { domain, bus: rng.u8(..), device: rng.u8(..32), function: rng.u8(..8) };
            assert_eq!(address.to_string().parse(), Ok(address));
            assert_eq!(address.to_nvml_string().parse(), Ok(address));
            if domain == 0 {
                assert_eq!(address.to_string()[5..].parse(), Ok(address));
            }
        }
    }

    #[test]
    fn malformed_pci_address_is_rejected() {
        for text in ["", "3b:00", "3b.0", "0:0:0:0.0", "3b:20.0", "3b:00.8", "zz:00.0"] {
            assert!(text.parse::<PciAddress>().is_err(), "expected a parse error for {text:?}");
        }
    }

    #[test]
    fn gpu_key_omits_path_separators() {
        let gpu = GpuIdentity { uuid: "../../etc/GPU-1".into(), ..GpuIdentity::default() };
        assert_eq!(gpu.get_key(), "etcGPU-1");
    }
}
