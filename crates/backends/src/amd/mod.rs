//! The AMD backend, which uses only the sysfs attributes of amdgpu and KFD.

mod clocks;
mod gpu_metrics;
mod kfd;
mod properties;
mod ras;
mod reader;
mod sysfs;
mod target;
mod telemetry;
mod throttling;
mod writer;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub use clocks::{read_limits, read_settings};
#[cfg(feature = "fuzzing")]
pub use gpu_metrics::exercise_metrics_parser;
use gpuwarden_device::{
    Backend, BusDevice, DeviceReader, DeviceWriter, DriverSession, Error, GpuIdentity, PciAddress,
    Result, Vendor,
};
pub use sysfs::SysfsAttributes;
use sysfs::SysfsDirectory;
pub use writer::AmdWriter;

use crate::is_suspended;

pub(crate) struct AmdBackend {
    sysfs: PathBuf,
}

/// A DRM card whose PCI device is bound to amdgpu. The secondary partitions of an MI300 are DRM
/// cards without a PCI device.
#[derive(Clone, PartialEq)]
struct DrmCard {
    address: PciAddress,
    minor: u32,
    device: SysfsDirectory,
}

impl AmdBackend {
    pub(crate) fn new(sysfs: &Path) -> Self {
        Self { sysfs: sysfs.into() }
    }
}

/// Lists the amdgpu cards, sorted by PCI address.
fn list_cards(sysfs: &SysfsDirectory) -> Vec<DrmCard> {
    let parse_card = |(name, card): (String, SysfsDirectory)| {
        let minor = name.parse().ok()?;
        let device = card.join("device");
        Some(DrmCard { address: device.read_amdgpu_address()?, minor, device })
    };
    let mut cards: Vec<_> =
        sysfs.join("class/drm").list_children("card").filter_map(parse_card).collect();
    cards.sort_by_key(|card| card.address);
    cards
}

impl Backend for AmdBackend {
    fn get_vendor(&self) -> Vendor {
        Vendor::Amd
    }

    fn list_bus_devices(&self) -> Vec<BusDevice> {
        crate::bus::scan_devices(&self.sysfs, Vendor::Amd, "amdgpu")
    }

    fn open(&self) -> Result<Arc<dyn DriverSession>> {
        let sysfs = SysfsDirectory(self.sysfs.clone());
        match list_cards(&sysfs) {
            cards if cards.is_empty() => Err(Error::Absent(format!(
                "no amdgpu device in {}/class/drm",
                self.sysfs.display()
            ))),
            cards => Ok(Arc::new(AmdSession { sysfs, cards })),
        }
    }
}

struct AmdSession {
    sysfs: SysfsDirectory,
    cards: Vec<DrmCard>,
}

impl AmdSession {
    fn get_card(&self, index: u32) -> Result<&DrmCard> {
        self.cards.get(index as usize).ok_or(Error::Lost)
    }
}

impl DriverSession for AmdSession {
    fn count_devices(&self) -> Result<u32> {
        // A removed card keeps its index, so that the indices of the other cards do not change.
        match list_cards(&self.sysfs).iter().all(|card| self.cards.contains(card)) {
            true => Ok(self.cards.len() as u32),
            false => Err(Error::DriverUnavailable(format!(
                "the amdgpu cards in {}/class/drm have changed",
                self.sysfs.0.display()
            ))),
        }
    }

    fn identify_suspended_device(&self, index: u32) -> Option<GpuIdentity> {
        let card = self.get_card(index).ok().filter(|card| is_suspended(&card.device.0))?;
        Some(properties::read_identity(
            &self.sysfs,
            card,
            index,
            &kfd::Topology::from_sysfs(&self.sysfs),
        ))
    }

    fn open_reader(self: Arc<Self>, index: u32) -> Result<Box<dyn DeviceReader>> {
        Ok(Box::new(reader::AmdReader::attach_device(&self.sysfs, self.get_card(index)?, index)?))
    }

    fn describe_getters(&self, gpu: &GpuIdentity) -> Result<Vec<(String, String)>> {
        let device = &self.get_card(gpu.index)?.device;
        let describe_attribute = |file: &str| match device.read_text(file) {
            Some(text) => (file.to_owned(), text.lines().collect::<Vec<_>>().join(" | ")),
            None => (file.to_owned(), "missing or empty".into()),
        };
        Ok([clocks::PERFORMANCE_LEVEL_FILE, clocks::OVERDRIVE_FILE, "pp_dpm_sclk", "pp_dpm_mclk"]
            .map(describe_attribute)
            .into())
    }

    fn open_writer(self: Arc<Self>, gpu: &GpuIdentity) -> Result<Box<dyn DeviceWriter>> {
        Ok(Box::new(AmdWriter::new(self.get_card(gpu.index)?.device.clone(), gpu)))
    }
}
