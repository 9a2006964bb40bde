//! Parses CUDA fat binary headers. Code is read only from cubins small enough to be stubs.
//!
//! NVIDIA does not document the entry header. The offsets and flags here are those that nvcc 13.2
//! writes, and `.ci/checks/targets.sh` compares the result with cuobjdump's.

use std::io::Read;

use anyhow::ensure;
use gpuwarden_device::Vendor;
use object::{
    Endianness,
    elf::{FileHeader64, SHF_EXECINSTR},
    read::elf::{FileHeader, SectionHeader},
};

use crate::{
    CodeImage, DeviceCode,
    cuda::{ArchitectureSuffix, CudaImage},
    file_range::{FileSpan, read_integer},
};

pub(crate) const MAGIC: [u8; 4] = [0x50, 0xed, 0x55, 0xba];
const PTX_KIND: u64 = 1;
const CUBIN_KIND: u64 = 2;
const LZ4_FLAG: u64 = 1 << 13;
const ZSTD_FLAG: u64 = 1 << 15;
const ARCHITECTURE_SPECIFIC_FLAG: u64 = 1 << 20;
const FAMILY_SPECIFIC_FLAG: u64 = 1 << 21;
const ALIGNMENT: u64 = 8;
const MIN_HEADER_BYTES: u64 = 16;
const MAX_STUB_BYTES: u64 = 4096;
/// Bounds the scan time. NVIDIA's largest library has a few thousand headers.
const MAX_HEADER_COUNT: u32 = 1_000_000;

pub(crate) fn read_fat_binaries(
    mut remaining: FileSpan,
    device_code: &mut DeviceCode,
) -> anyhow::Result<()> {
    let start = remaining.start;
    let mut header_count = 0;
    let mut count_header = || {
        header_count += 1;
        ensure!(
            header_count <= MAX_HEADER_COUNT,
            "fat binary header count exceeds the limit of {MAX_HEADER_COUNT}"
        );
        Ok(())
    };
    while remaining.len > 0 {
        count_header()?;
        // The linker pads between its inputs.
        if remaining.read_header::<1>()? == [0] {
            remaining = remaining.skip_bytes(
                (ALIGNMENT - (remaining.start - start) % ALIGNMENT).min(remaining.len),
            )?;
            continue;
        }
        let header = remaining.read_header::<16>()?;
        ensure!(
            header.starts_with(&MAGIC),
            "invalid fat binary magic number at offset {}",
            remaining.start
        );
        let mut entries =
            take_body(&mut remaining, read_integer(&header, 6, 2), read_integer(&header, 8, 8))?;
        let mut images = Vec::new();
        let is_empty = entries.len == 0;
        while entries.len > 0 {
            count_header()?;
            let entry = entries.read_header::<64>()?;
            let code =
                take_body(&mut entries, read_integer(&entry, 4, 4), read_integer(&entry, 8, 8))?;
            images.extend(parse_image(&entry, code).map(CodeImage::Cuda));
        }
        if !is_empty {
            device_code.add_images(Vendor::Nvidia, images);
        }
    }
    Ok(())
}

/// Advances `remaining` past a header of `header_size` bytes and a body of `size` bytes. Returns
/// the body.
fn take_body<'a>(
    remaining: &mut FileSpan<'a>,
    header_size: u64,
    size: u64,
) -> anyhow::Result<FileSpan<'a>> {
    ensure!(
        header_size >= MIN_HEADER_BYTES,
        "header size {header_size} is below the minimum of {MIN_HEADER_BYTES} bytes"
    );
    let body = remaining.slice_range(header_size, size)?;
    *remaining = remaining.skip_bytes(header_size + size)?;
    Ok(body)
}

/// Returns `None` for entry kinds that the driver does not load, such as LTO IR.
fn parse_image(entry: &[u8], code: FileSpan) -> Option<CudaImage> {
    let architecture = read_integer(entry, 28, 4) as u32;
    let flags = read_integer(entry, 40, 8);
    let suffix = match (flags & ARCHITECTURE_SPECIFIC_FLAG, flags & FAMILY_SPECIFIC_FLAG) {
        (0, 0) => ArchitectureSuffix::None,
        (0, _) => ArchitectureSuffix::Family,
        _ => ArchitectureSuffix::Architecture,
    };
    let ptx_version = match read_integer(entry, 0, 2) {
        PTX_KIND => Some((read_integer(entry, 26, 2) as u32, read_integer(entry, 24, 2) as u32)),
        CUBIN_KIND => None,
        _ => return None,
    };
    let is_stub = ptx_version.is_none()
        && read_small_cubin(entry, code).is_some_and(|cubin| has_code(&cubin) == Some(false));
    Some(CudaImage {
        capability: (architecture / 10, architecture % 10),
        suffix,
        ptx_version,
        is_stub,
    })
}

/// Returns the decompressed cubin, or `None` if it is larger than `MAX_STUB_BYTES`.
fn read_small_cubin(entry: &[u8], code: FileSpan) -> Option<Vec<u8>> {
    let flags = read_integer(entry, 40, 8);
    if flags & (LZ4_FLAG | ZSTD_FLAG) == 0 {
        return (code.len <= MAX_STUB_BYTES).then(|| code.read_prefix(MAX_STUB_BYTES).ok())?;
    }
    let compressed_size = read_integer(entry, 16, 4);
    let size = read_integer(entry, 56, 8);
    if size > MAX_STUB_BYTES {
        return None;
    }
    let compressed = code.read_prefix(compressed_size.min(2 * MAX_STUB_BYTES)).ok()?;
    let mut cubin = vec![0; size as usize];
    if flags & LZ4_FLAG != 0 {
        lz4_flex::block::decompress_into(&compressed, &mut cubin).ok()?;
    } else {
        ruzstd::decoding::StreamingDecoder::new(&compressed[..])
            .ok()?
            .read_exact(&mut cubin)
            .ok()?;
    }
    Some(cubin)
}

fn has_code(cubin: &[u8]) -> Option<bool> {
    let sections = FileHeader64::<Endianness>::parse(cubin)
        .ok()?
        .section_headers(Endianness::Little, cubin)
        .ok()?;
    Some(
        sections.iter().any(|section| section.sh_flags(Endianness::Little).contains(SHF_EXECINSTR)),
    )
}
