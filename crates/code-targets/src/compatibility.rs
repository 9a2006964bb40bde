//! Computes which part of a file's GPU code a target can load.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use gpuwarden_device::Vendor;
use serde::Serialize;

use crate::{AmdTarget, CodeImage, CudaImage, CudaTarget, DeviceCode};

/// The GPU architecture that code is checked against.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuTarget {
    /// An NVIDIA GPU and its driver version.
    Cuda(CudaTarget),
    /// An AMD processor and its feature settings.
    Amd(AmdTarget),
}

/// The part of a file's GPU code that a target can load, in increasing order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadCoverage {
    /// The file has code only for the other vendor's GPUs.
    OtherVendor,
    /// Every fat binary or bundle has a loadable image.
    All,
    /// The result depends on code that cannot be read.
    Unknown,
    /// Some fat binaries or bundles have a loadable image, and others do not.
    Part,
    /// No fat binary or bundle has a loadable image.
    None,
}

/// The result of checking one file against one target.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Compatibility {
    /// The part of the file's code that the target can load.
    #[serde(rename = "loads")]
    pub coverage: LoadCoverage,
    /// The selected images, or the reason that none is loadable, for display.
    pub detail: String,
}

const UNREADABLE_CODE_MESSAGE: &str = "unknown: no readable kernels; they may be stored externally";
const UNKNOWN_GENERIC_MESSAGE: &str = "unknown: the generic target is newer than this release";

/// The result of the driver's image selection for one fat binary or bundle.
enum ImageSelection {
    OtherVendor,
    Loadable(String),
    Incompatible(&'static str),
    UnknownGenericTarget,
}

impl GpuTarget {
    /// Checks which part of `device_code` this target can load. Stub cubins are ignored.
    pub fn check_compatibility(&self, device_code: &DeviceCode) -> Compatibility {
        let build_result =
            |coverage, detail: &str| Compatibility { coverage, detail: detail.into() };
        let has_unreadable_code = device_code.unreadable_vendors.contains(&self.get_vendor());
        let mut unknown_reason = has_unreadable_code.then_some(UNREADABLE_CODE_MESSAGE);
        let mut has_loadable = false;
        let mut has_incompatible = false;
        let mut outcomes = BTreeMap::<String, usize>::new();
        for (images, count) in &device_code.image_sets {
            let (is_loadable, outcome) = match self.select_image(images) {
                ImageSelection::OtherVendor => continue,
                ImageSelection::Loadable(image) => (true, image),
                ImageSelection::Incompatible(reason) => (false, reason.into()),
                ImageSelection::UnknownGenericTarget => {
                    unknown_reason = Some(UNKNOWN_GENERIC_MESSAGE);
                    continue;
                }
            };
            if !images.iter().all(CodeImage::is_stub) {
                has_loadable |= is_loadable;
                has_incompatible |= !is_loadable;
                *outcomes.entry(outcome).or_default() += *count;
            }
        }
        let coverage = if !device_code.has_code_for_vendor(self.get_vendor()) {
            return build_result(LoadCoverage::OtherVendor, "compiled for another vendor's GPUs");
        } else if !has_loadable && (unknown_reason.is_some() || !has_incompatible) {
            let reason = unknown_reason.unwrap_or(UNREADABLE_CODE_MESSAGE);
            return build_result(LoadCoverage::Unknown, reason);
        } else if !has_loadable {
            LoadCoverage::None
        } else if has_incompatible {
            LoadCoverage::Part
        } else if let Some(reason) = unknown_reason {
            outcomes.insert(reason.into(), 1);
            LoadCoverage::Unknown
        } else {
            LoadCoverage::All
        };
        let is_uniform = outcomes.len() == 1;
        let mut outcomes = Vec::from_iter(outcomes);
        outcomes.sort_by_key(|(_, count)| Reverse(*count));
        let format_outcome = |(outcome, count): (String, usize)| {
            if is_uniform { outcome } else { format!("{outcome} ({count})") }
        };
        build_result(
            coverage,
            &outcomes.into_iter().map(format_outcome).collect::<Vec<_>>().join("; "),
        )
    }

    fn get_vendor(&self) -> Vendor {
        match self {
            Self::Cuda(_) => Vendor::Nvidia,
            Self::Amd(_) => Vendor::Amd,
        }
    }

    fn select_image(&self, images: &BTreeSet<CodeImage>) -> ImageSelection {
        let build_selection = |image: &dyn fmt::Display, is_compiled_at_load| {
            ImageSelection::Loadable(format!(
                "{} {image}",
                if is_compiled_at_load { "compiled at start-up from" } else { "native" }
            ))
        };
        let mut cuda = Vec::new();
        let mut amd = Vec::new();
        for image in images {
            match image {
                CodeImage::Cuda(image) => cuda.push(*image),
                CodeImage::Amd(image) => amd.push(image),
            }
        }
        match self {
            Self::Cuda(_) if cuda.is_empty() => ImageSelection::OtherVendor,
            Self::Amd(_) if amd.is_empty() => ImageSelection::OtherVendor,
            Self::Cuda(gpu) => match gpu.select_image(&cuda) {
                Some(image) => build_selection(&image, image.ptx_version.is_some()),
                None if cuda.iter().any(|image| gpu.is_compatible(image)) => {
                    ImageSelection::Incompatible("none: the PTX needs a newer driver")
                }
                None => ImageSelection::Incompatible("none"),
            },
            Self::Amd(gpu) => {
                match amd.iter().filter_map(|code| Some((gpu.rank_code(code)?, code))).max() {
                    Some((_, code)) => build_selection(code, code.is_compiled_at_load()),
                    None if amd.iter().any(|code| code.is_unknown_generic()) => {
                        ImageSelection::UnknownGenericTarget
                    }
                    None if amd.iter().any(|code| code.processor == gpu.processor) => {
                        ImageSelection::Incompatible(
                            "none: it needs another setting of xnack or sramecc",
                        )
                    }
                    None => ImageSelection::Incompatible("none"),
                }
            }
        }
    }

    /// Returns the compiler command and flags that generate native code for this target.
    pub fn format_compile_command(&self) -> String {
        match self {
            Self::Cuda(CudaTarget { capability: (major, minor), .. }) => {
                format!("nvcc -gencode arch=compute_{major}{minor},code=sm_{major}{minor}")
            }
            // Code compiled without a feature suffix runs with either xnack setting.
            Self::Amd(gpu) => format!("hipcc --offload-arch={}", gpu.processor),
        }
    }
}

impl FromStr for GpuTarget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let capability = CudaImage::from_cubin_name(&text)
            .map(|image| image.capability)
            .or_else(|| crate::parse_version(&text).filter(|(_, minor)| *minor < 10));
        let cuda =
            capability.map(|capability| Self::Cuda(CudaTarget { capability, cuda_version: None }));
        cuda.or(text.parse().ok().map(Self::Amd))
            .ok_or("expected a target such as sm_120, 12.0, gfx1100 or gfx942:sramecc+:xnack-")
    }
}

impl fmt::Display for GpuTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(CudaTarget { capability: (major, minor), .. }) => {
                write!(f, "sm_{major}{minor}")
            }
            Self::Amd(gpu) => gpu.fmt(f),
        }
    }
}
