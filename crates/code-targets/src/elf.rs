//! Finds the GPU code in an ELF file: in a host program's sections, or the file itself.

use anyhow::{Context, ensure};
use gpuwarden_device::Vendor;
use object::{
    Endianness, ReadCache,
    elf::{FileHeader64, SHF_EXECINSTR},
    read::elf::{FileHeader, SectionHeader},
};

use crate::{
    AmdTarget, CodeImage, CudaImage, DeviceCode, bundle,
    cuda::ArchitectureSuffix,
    fatbin,
    file_range::{FileSpan, read_integer},
};

/// Matches only 64-bit little-endian ELF, the only kind that CUDA and ROCm run.
pub(crate) const MAGIC: &[u8] = b"\x7fELF\x02\x01";
const CUDA_MACHINE: u64 = 190;
const AMDGPU_MACHINE: u64 = 224;
const ABI_VERSION_OFFSET: usize = 8;
const MAX_SECTION_COUNT: usize = 200_000;
const MAX_NOTE_BYTES: u64 = 64 << 20;

struct Section<'a> {
    name: Vec<u8>,
    /// The contents, or `None` for a section that occupies no bytes in the file.
    data: Option<FileSpan<'a>>,
    is_code: bool,
}

pub(crate) fn read_elf(file: FileSpan, device_code: &mut DeviceCode) -> anyhow::Result<()> {
    let sections = read_sections(file).context("the ELF section table is truncated or corrupt")?;
    let find_section = |name: &str| sections.iter().find(|section| section.name == name.as_bytes());
    let read_note = |name| {
        find_section(name)
            .and_then(|note| note.data)
            .map_or(Ok(Vec::new()), |data| data.read_prefix(MAX_NOTE_BYTES))
    };
    let header = file.read_header::<64>()?;
    match read_integer(&header, 18, 2) {
        CUDA_MACHINE => {
            let is_stub = !sections.iter().any(|section| section.is_code);
            device_code.add_images(
                Vendor::Nvidia,
                [CodeImage::Cuda(CudaImage {
                    is_stub,
                    ..parse_cubin_header(&header, &read_note(".note.nv.tkinfo")?)
                })],
            )
        }
        AMDGPU_MACHINE => device_code.add_images(
            Vendor::Amd,
            parse_code_object_target(&read_note(".note")?).map(CodeImage::Amd),
        ),
        _ => {}
    }
    // A linked file retains the relocatable code as well, so prefer `.nv_fatbin`.
    if let Some(data) = find_section(".nv_fatbin")
        .or(find_section("__nv_relfatbin"))
        .and_then(|section| section.data)
    {
        fatbin::read_fat_binaries(data, device_code)
            .context("the fat binary section is truncated or corrupt")?;
    }
    // ROCm's official packages move the code into separate files and reference it in this section.
    if find_section(".rocm_kpack_ref").is_some() {
        device_code.unreadable_vendors.insert(Vendor::Amd);
    } else if let Some(section) = find_section(".hip_fatbin") {
        let previous_code = device_code.clone();
        if let Some(data) = section.data {
            bundle::read_bundles(data, device_code)
                .context("the .hip_fatbin section is truncated or corrupt")?;
        }
        if *device_code == previous_code {
            device_code.unreadable_vendors.insert(Vendor::Amd);
        }
    }
    // Clang's offload driver stores code for either vendor here, in a format that is not parsed.
    if find_section(".llvm.offloading").is_some() {
        device_code.unreadable_vendors.extend([Vendor::Nvidia, Vendor::Amd]);
    }
    // An object for relocatable HIP code has a section for each target.
    let ids = sections.iter().filter_map(|section| section.name.strip_prefix(bundle::MAGIC));
    let images: Vec<_> = ids
        .filter_map(|id| AmdTarget::from_id(&String::from_utf8_lossy(id)))
        .map(CodeImage::Amd)
        .collect();
    if !images.is_empty() {
        device_code.add_images(Vendor::Amd, images);
    }
    Ok(())
}

fn read_sections(file: FileSpan) -> anyhow::Result<Vec<Section>> {
    let cache = ReadCache::new(file.file);
    let endian = Endianness::Little;
    let data = cache.range(file.start, file.len);
    let header = FileHeader64::<Endianness>::parse(data)?;
    let section_count = header.shnum(endian, data)? as usize;
    ensure!(
        section_count <= MAX_SECTION_COUNT,
        "ELF section count exceeds the limit of {MAX_SECTION_COUNT}, got {section_count}"
    );
    let table = header.sections(endian, data)?;
    let mut sections = Vec::new();
    for section in table.iter() {
        let is_code = section.sh_flags(endian).contains(SHF_EXECINSTR);
        // An object can have tens of thousands of code sections, and each name requires a read.
        let name = if is_code { &[] } else { table.section_name(endian, section)? };
        let range = section.file_range(endian).map(|(offset, size)| file.slice_range(offset, size));
        sections.push(Section { name: name.into(), data: range.transpose()?, is_code });
    }
    Ok(sections)
}

/// The `e_flags` layout changed in version 8 of NVIDIA's ABI. Later toolkits omit the suffix from
/// the flags, so `toolkit_note` takes precedence.
fn parse_cubin_header(header: &[u8], toolkit_note: &[u8]) -> CudaImage {
    let flags = read_integer(header, 48, 4) as u32;
    let note = String::from_utf8_lossy(toolkit_note);
    let image_from_note = note
        .split_once("-arch ")
        .and_then(|(_, rest)| CudaImage::from_cubin_name(rest.split([' ', '\0']).next()?));
    let (architecture, architecture_specific_flag) = if header[ABI_VERSION_OFFSET] >= 8 {
        (flags >> 8 & 0xff, 0x8)
    } else {
        (flags & 0xff, 0x800)
    };
    let suffix = if flags & architecture_specific_flag == 0 {
        ArchitectureSuffix::None
    } else {
        ArchitectureSuffix::Architecture
    };
    image_from_note.unwrap_or(CudaImage {
        capability: (architecture / 10, architecture % 10),
        suffix,
        ptx_version: None,
        is_stub: false,
    })
}

/// From code object version 4, the metadata `note` contains the target as a MessagePack string.
fn parse_code_object_target(note: &[u8]) -> Option<AmdTarget> {
    const KEY: &[u8] = b"amdhsa.target";
    const STR8: u8 = 0xd9;
    const FIXSTR_MIN: u8 = 0xa0;
    const FIXSTR_MAX: u8 = 0xbf;
    let value = &note[note.windows(KEY.len()).rposition(|window| window == KEY)? + KEY.len()..];
    let text = match value {
        [STR8, length, text @ ..] => text.get(..usize::from(*length))?,
        [tag @ FIXSTR_MIN..=FIXSTR_MAX, text @ ..] => text.get(..usize::from(tag - FIXSTR_MIN))?,
        _ => return None,
    };
    AmdTarget::from_id(&String::from_utf8_lossy(text))
}
