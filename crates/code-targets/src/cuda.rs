//! CUDA's compatibility rules for cubins and PTX.

use std::fmt;

/// A compute capability, or any other `major.minor`.
pub(crate) type Capability = (u32, u32);

/// The suffix of a target name such as `sm_90a`, which restricts the compatible GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ArchitectureSuffix {
    /// No suffix: the default compatibility rules apply.
    None,
    /// `f`: the same major version, and this minor version or later.
    Family,
    /// `a`: exactly this capability.
    Architecture,
}

/// A cubin or a PTX module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaImage {
    /// The compute capability that the image was compiled for.
    pub capability: Capability,
    /// The suffix of its target name.
    pub suffix: ArchitectureSuffix,
    /// The PTX ISA version; `None` for a cubin.
    pub ptx_version: Option<Capability>,
    /// A cubin with no code, such as the one that nvcc adds when it links.
    pub is_stub: bool,
}

/// Parses `text` in the form `major.minor`.
pub fn parse_version(text: &str) -> Option<Capability> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

impl CudaImage {
    /// Parses a target `name` such as `sm_90a`.
    pub(crate) fn from_cubin_name(name: &str) -> Option<Self> {
        let name = name.strip_prefix("sm_")?;
        let (number, suffix) = match name.split_at_checked(name.len().saturating_sub(1))? {
            (number, "a") => (number, ArchitectureSuffix::Architecture),
            (number, "f") => (number, ArchitectureSuffix::Family),
            _ => (name, ArchitectureSuffix::None),
        };
        let number = number.parse::<u32>().ok().filter(|number| (10..1000).contains(number))?;
        Some(Self {
            capability: (number / 10, number % 10),
            suffix,
            ptx_version: None,
            is_stub: false,
        })
    }
}

impl fmt::Display for CudaImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.ptx_version.is_some() { "compute" } else { "sm" };
        let (major, minor) = self.capability;
        write!(f, "{prefix}_{major}{minor}{}", ["", "f", "a"][self.suffix as usize])
    }
}

/// An NVIDIA GPU and its driver version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CudaTarget {
    /// The GPU's compute capability.
    pub capability: Capability,
    /// The highest CUDA version that the driver supports. If `None`, any PTX version is accepted.
    pub cuda_version: Option<Capability>,
}

impl CudaTarget {
    /// Returns the image that the driver selects from one fat binary: the newest compatible cubin,
    /// or else the newest compatible PTX.
    pub(crate) fn select_image(self, images: &[CudaImage]) -> Option<CudaImage> {
        let loadable_images =
            images.iter().filter(|image| self.is_compatible(image) && !self.is_ptx_too_new(image));
        loadable_images.max_by_key(|image| (image.ptx_version.is_none(), **image)).copied()
    }

    pub(crate) fn is_compatible(self, image: &CudaImage) -> bool {
        let gpu_capability = self.capability;
        let image_capability = image.capability;
        match image.suffix {
            ArchitectureSuffix::Architecture => gpu_capability == image_capability,
            ArchitectureSuffix::None if image.ptx_version.is_some() => {
                gpu_capability >= image_capability
            }
            ArchitectureSuffix::None | ArchitectureSuffix::Family => {
                gpu_capability.0 == image_capability.0 && gpu_capability.1 >= image_capability.1
            }
        }
    }

    /// A driver cannot compile PTX from a toolkit newer than itself.
    pub(crate) fn is_ptx_too_new(self, image: &CudaImage) -> bool {
        // CUDA N.x has PTX (N-4).x, except that CUDA 12.6 did not increment the PTX version.
        let max_ptx_version =
            self.cuda_version.filter(|(major, _)| *major >= 11).map(|version| match version {
                (12, minor @ 6..) => (8, minor - 1),
                (major, minor) => (major - 4, minor),
            });
        image
            .ptx_version
            .zip(max_ptx_version)
            .is_some_and(|(required, max_ptx_version)| required > max_ptx_version)
    }
}
