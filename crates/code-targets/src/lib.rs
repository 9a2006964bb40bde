//! Finds the GPU code in executables, libraries and packages, and checks whether a GPU can load it.
//!
//! This crate only reads files. It must not depend on a driver, or on any gpuwarden crate other
//! than `gpuwarden-device`. Read `scan.rs` first, then `compatibility.rs`.
#![deny(unreachable_pub, unnameable_types)]

mod amd;
mod bundle;
mod compatibility;
mod cuda;
mod elf;
mod fatbin;
mod file_range;
mod ptx;
mod scan;

use std::collections::{BTreeMap, BTreeSet};

pub use amd::AmdTarget;
pub use compatibility::{Compatibility, GpuTarget, LoadCoverage};
pub use cuda::{ArchitectureSuffix, CudaImage, CudaTarget, parse_version};
use gpuwarden_device::Vendor;
pub use scan::{ScanResult, ScannedFile, scan_paths};

/// GPU code compiled for one target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CodeImage {
    /// A cubin or a PTX module.
    Cuda(CudaImage),
    /// An AMD code object or a SPIR-V module.
    Amd(AmdTarget),
}

impl CodeImage {
    fn get_vendor(&self) -> Vendor {
        match self {
            Self::Cuda(_) => Vendor::Nvidia,
            Self::Amd(_) => Vendor::Amd,
        }
    }

    fn is_stub(&self) -> bool {
        matches!(self, Self::Cuda(image) if image.is_stub)
    }
}

/// The GPU code in one file. The driver selects an image from each fat binary or bundle
/// independently.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceCode {
    /// Each distinct set of images, with the number of fat binaries or bundles that contain exactly
    /// that set.
    pub image_sets: BTreeMap<BTreeSet<CodeImage>, usize>,
    /// The vendors whose kernels, if the file has any, are in an unsupported location or format.
    pub(crate) unreadable_vendors: BTreeSet<Vendor>,
}

impl DeviceCode {
    /// Returns true if the file has readable or unreadable code for `vendor`.
    pub fn has_code_for_vendor(&self, vendor: Vendor) -> bool {
        self.unreadable_vendors.contains(&vendor)
            || self.image_sets.keys().flatten().any(|image| image.get_vendor() == vendor)
    }

    /// Records the `images` parsed from one fat binary or bundle. If there are none, marks the code
    /// for `vendor` as unreadable.
    fn add_images(&mut self, vendor: Vendor, images: impl IntoIterator<Item = CodeImage>) {
        let images: BTreeSet<_> = images.into_iter().collect();
        if images.is_empty() {
            self.unreadable_vendors.insert(vendor);
        } else {
            *self.image_sets.entry(images).or_default() += 1;
        }
    }
}
