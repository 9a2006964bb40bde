//! Parses the target list at the start of each Clang offload bundle, compressed or uncompressed.
//! Clang's ClangOffloadBundler document specifies the layouts.

use std::io::{self, BufReader, Read};

use anyhow::{bail, ensure};
use gpuwarden_device::Vendor;

use crate::{
    AmdTarget, CodeImage, DeviceCode,
    file_range::{FileSpan, read_integer},
};

pub(crate) const MAGIC: &[u8; 24] = b"__CLANG_OFFLOAD_BUNDLE__";
pub(crate) const COMPRESSED_MAGIC: &[u8; 4] = b"CCOB";
const PADDING_READ_BYTES: u64 = 4096;
const ZLIB_METHOD: u64 = 0;
const ZSTD_METHOD: u64 = 1;
const MAX_TARGET_COUNT: u64 = 1024;
const MAX_ID_BYTES: u64 = 1024;
/// A version 1 compressed bundle has no size field, so it is decompressed to find its end.
const MAX_DECOMPRESSED_BYTES: u64 = 4 << 30;

pub(crate) fn read_bundles(section: FileSpan, device_code: &mut DeviceCode) -> anyhow::Result<()> {
    let mut offset = 0;
    while offset < section.len {
        let remaining = section.skip_bytes(offset)?;
        let prefix = remaining.read_prefix(PADDING_READ_BYTES)?;
        // The padding between bundles depends on the linker.
        let size = match prefix.iter().take_while(|byte| **byte == 0).count() {
            0 if prefix.starts_with(COMPRESSED_MAGIC) => {
                read_compressed_bundle(remaining, device_code)?
            }
            0 => read_uncompressed_bundle(BufReader::new(remaining), device_code)?,
            padding_size => padding_size as u64,
        };
        ensure!(
            size <= remaining.len,
            "the bundle at offset {offset} is truncated: expected {size} bytes"
        );
        offset += size;
    }
    Ok(())
}

/// Returns the bundle's size.
fn read_compressed_bundle(bundle: FileSpan, device_code: &mut DeviceCode) -> anyhow::Result<u64> {
    let header = bundle.read_header::<32>()?;
    let (size, header_size) = match read_integer(&header, 4, 2) {
        1 => (None, 20),
        2 => (Some(read_integer(&header, 8, 4)), 24),
        3 => (Some(read_integer(&header, 8, 8)), 32),
        version => {
            bail!("unsupported compressed bundle version {version}, expected 1 to 3")
        }
    };
    ensure!(
        size.is_none_or(|size| size > header_size),
        "compressed bundle size must exceed its header size of {header_size} bytes, got {}",
        size.unwrap_or_default()
    );
    let mut compressed = BufReader::new(bundle.skip_bytes(header_size)?);
    let mut decompressed: Box<dyn Read> = match read_integer(&header, 6, 2) {
        ZLIB_METHOD => Box::new(flate2::bufread::ZlibDecoder::new(&mut compressed)),
        ZSTD_METHOD => Box::new(ruzstd::decoding::StreamingDecoder::new(&mut compressed)?),
        method => {
            bail!(
                "unsupported bundle compression method {method}, expected {ZLIB_METHOD} (zlib) or {ZSTD_METHOD} (zstd)"
            )
        }
    };
    read_uncompressed_bundle(&mut decompressed, device_code)?;
    if let Some(size) = size {
        return Ok(size);
    }
    io::copy(&mut decompressed.take(MAX_DECOMPRESSED_BYTES), &mut io::sink())?;
    Ok(bundle.len - compressed.get_ref().len - compressed.buffer().len() as u64)
}

/// Returns the bundle's size.
fn read_uncompressed_bundle(
    mut bundle: impl Read,
    device_code: &mut DeviceCode,
) -> anyhow::Result<u64> {
    let mut header = [0; 32];
    bundle.read_exact(&mut header)?;
    ensure!(header.starts_with(MAGIC), "invalid offload bundle magic number");
    let target_count = read_integer(&header, 24, 8);
    let mut table_size = header.len() as u64;
    let mut size = table_size;
    let mut images = Vec::new();
    ensure!(
        target_count <= MAX_TARGET_COUNT,
        "bundle target count {target_count} exceeds the limit of {MAX_TARGET_COUNT}"
    );
    for _ in 0..target_count {
        let mut entry = [0; 24];
        bundle.read_exact(&mut entry)?;
        let [offset, code_size, id_size] = [0, 8, 16].map(|offset| read_integer(&entry, offset, 8));
        ensure!(
            id_size <= MAX_ID_BYTES,
            "bundle entry ID size {id_size} exceeds the limit of {MAX_ID_BYTES} bytes"
        );
        let mut id = vec![0; id_size as usize];
        bundle.read_exact(&mut id)?;
        table_size += entry.len() as u64 + id_size;
        size = size.max(table_size).max(offset.saturating_add(code_size));
        images.extend(AmdTarget::from_id(&String::from_utf8_lossy(&id)).map(CodeImage::Amd));
    }
    device_code.add_images(Vendor::Amd, images);
    Ok(size)
}
