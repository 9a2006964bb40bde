//! Parses the `.target` and `.version` directives at the start of a PTX file.

use anyhow::Context;
use gpuwarden_device::Vendor;

use crate::{CodeImage, CudaImage, DeviceCode, file_range::FileSpan, parse_version};

/// The number of leading bytes that are searched for the directives.
const MAX_PREFIX_BYTES: u64 = 64 << 10;

pub(crate) fn read_ptx(file: FileSpan, device_code: &mut DeviceCode) -> anyhow::Result<()> {
    let prefix = file.read_prefix(MAX_PREFIX_BYTES)?;
    let text = encoding_rs::UTF_8.decode(&prefix).0;
    let find_directive = |name| {
        let rest = text.lines().find_map(|line| line.trim_start().strip_prefix(name))?;
        rest.trim_start().split([',', ' ', '\t', '/']).next()
    };
    let image = find_directive(".target")
        .and_then(CudaImage::from_cubin_name)
        .context("the PTX file has no valid .target directive")?;
    let version = find_directive(".version")
        .and_then(parse_version)
        .context("the PTX file has no valid .version directive")?;
    device_code.add_images(
        Vendor::Nvidia,
        [CodeImage::Cuda(CudaImage { ptx_version: Some(version), ..image })],
    );
    Ok(())
}
