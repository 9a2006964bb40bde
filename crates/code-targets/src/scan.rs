//! Scans files, directories, wheels and static archives for GPU code.

use std::{
    collections::HashSet,
    fs,
    io::{self, BufReader, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use object::{ReadCache, read::archive::ArchiveFile};
use walkdir::WalkDir;

use crate::{DeviceCode, bundle, elf, fatbin, file_range::FileSpan, ptx};

const MAX_NESTING_DEPTH: u32 = 3;
const MAX_MEMBER_COUNT: usize = 200_000;
/// The path of every nested member repeats its parents' names.
const MAX_MEMBER_NAME_BYTES: usize = 1024;
/// The limit on the total size extracted from one input file. Each member is extracted to a
/// temporary file, which is deleted after it is scanned.
const MAX_EXTRACTED_BYTES: u64 = 16 << 30;
const MAX_MEMBER_BYTES: u64 = 4 << 30;
const CORRUPT_ARCHIVE_MESSAGE: &str = "the archive is truncated or corrupt";

/// A file that contains GPU code.
pub struct ScannedFile {
    /// The file's path. A member of a wheel has the form `wheel!member`.
    pub path: String,
    /// The GPU code found in the file.
    pub contents: DeviceCode,
}

/// The result of [`scan_paths`].
#[derive(Default)]
pub struct ScanResult {
    /// The files that contain GPU code, in scan order.
    pub files: Vec<ScannedFile>,
    /// The number of files with no GPU code.
    pub skipped_file_count: usize,
    /// The path and error message of each file that cannot be read.
    pub errors: Vec<(String, String)>,
    visited_inodes: HashSet<(u64, u64)>,
    extracted_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum BinaryFormat {
    Elf,
    FatBinary,
    Bundle,
    Ptx,
    Archive,
    Wheel,
}

const MAGIC_BYTES: u64 = 24;

impl BinaryFormat {
    /// A zip file without the `.whl` extension is opened only if `is_explicit_path`, since data
    /// sets are also zip files.
    fn detect_format(name: &str, prefix: &[u8], is_explicit_path: bool) -> Option<Self> {
        let magics = [
            (elf::MAGIC, Self::Elf),
            (&fatbin::MAGIC, Self::FatBinary),
            (bundle::MAGIC, Self::Bundle),
            (bundle::COMPRESSED_MAGIC, Self::Bundle),
            (b"!<arch>\n", Self::Archive),
            (b"!<thin>\n", Self::Archive),
        ];
        if name.ends_with(".whl") || (is_explicit_path && prefix.starts_with(b"PK\x03\x04")) {
            Some(Self::Wheel)
        } else if name.ends_with(".ptx") {
            Some(Self::Ptx)
        } else {
            magics
                .into_iter()
                .find(|(magic, _)| prefix.starts_with(magic))
                .map(|(_, format)| format)
        }
    }
}

/// Scans `paths` recursively. A file with several links is scanned once.
pub fn scan_paths(paths: &[PathBuf]) -> ScanResult {
    let mut scan = ScanResult::default();
    for root in paths {
        for entry in WalkDir::new(root).sort_by_file_name() {
            match entry {
                Ok(entry) => {
                    let result = scan.visit_path(entry.path(), entry.depth() == 0);
                    scan.record_error(&entry.path().to_string_lossy(), result);
                }
                Err(error) => {
                    let path = error.path().unwrap_or(root).to_string_lossy().into_owned();
                    scan.record_error(
                        &path,
                        Err(error
                            .into_io_error()
                            .map_or(anyhow::anyhow!("file system loop detected"), Into::into)),
                    );
                }
            }
        }
    }
    scan
}

impl ScanResult {
    fn record_error(&mut self, path: &str, result: anyhow::Result<()>) {
        self.errors.extend(result.err().map(|error| (path.into(), format!("{error:#}"))));
    }

    fn visit_path(&mut self, path: &Path, is_explicit_path: bool) -> anyhow::Result<()> {
        let metadata = match path.metadata() {
            Ok(metadata) if metadata.is_file() => metadata,
            Ok(metadata) if is_explicit_path && !metadata.is_dir() => {
                anyhow::bail!("not a regular file")
            }
            Err(error) if is_explicit_path => return Err(error.into()),
            // A directory, a device or a dangling symlink.
            _ => return Ok(()),
        };
        if !self.visited_inodes.insert((metadata.dev(), metadata.ino())) {
            return Ok(());
        }
        let file = fs::File::open(path)?;
        let name = path.to_string_lossy();
        let span = FileSpan { file: &file, start: 0, len: metadata.len() };
        self.extracted_bytes = 0;
        self.read_file(
            &name,
            BinaryFormat::detect_format(&name, &span.read_prefix(MAGIC_BYTES)?, is_explicit_path),
            span,
            0,
        )
    }

    fn read_file(
        &mut self,
        name: &str,
        format: Option<BinaryFormat>,
        file: FileSpan,
        depth: u32,
    ) -> anyhow::Result<()> {
        let mut contents = DeviceCode::default();
        match format {
            Some(BinaryFormat::Wheel) => return self.read_wheel(name, file.file, depth + 1),
            Some(format) => read_code(format, file, depth, &mut contents)?,
            None => {}
        }
        if contents == DeviceCode::default() {
            self.skipped_file_count += 1;
        } else {
            self.files.push(ScannedFile { path: name.into(), contents });
        }
        Ok(())
    }

    fn read_wheel(&mut self, name: &str, file: &fs::File, depth: u32) -> anyhow::Result<()> {
        check_depth(depth)?;
        let mut wheel =
            zip::ZipArchive::new(BufReader::new(file)).context(CORRUPT_ARCHIVE_MESSAGE)?;
        ensure!(
            wheel.len() <= MAX_MEMBER_COUNT,
            "archive member count exceeds the limit of {MAX_MEMBER_COUNT}, got {}",
            wheel.len()
        );
        for index in 0..wheel.len() {
            let mut member = wheel.by_index(index).context(CORRUPT_ARCHIVE_MESSAGE)?;
            ensure!(
                member.name_raw().len() <= MAX_MEMBER_NAME_BYTES,
                "member name of {} bytes exceeds the limit of {MAX_MEMBER_NAME_BYTES}",
                member.name_raw().len()
            );
            let mut prefix = Vec::new();
            let path = format!("{name}!{}", String::from_utf8_lossy(member.name_raw()));
            let size = member.size();
            (&mut member)
                .take(MAGIC_BYTES)
                .read_to_end(&mut prefix)
                .context(CORRUPT_ARCHIVE_MESSAGE)?;
            let Some(format) = BinaryFormat::detect_format(&path, &prefix, false) else {
                self.skipped_file_count += usize::from(!member.is_dir());
                continue;
            };
            self.extracted_bytes = self.extracted_bytes.saturating_add(size);
            ensure!(
                size <= MAX_MEMBER_BYTES,
                "member {path:?} of {size} bytes exceeds the limit of {} GiB",
                MAX_MEMBER_BYTES >> 30
            );
            ensure!(
                self.extracted_bytes <= MAX_EXTRACTED_BYTES,
                "total extracted size exceeds the limit of {} GiB at member {path:?}",
                MAX_EXTRACTED_BYTES >> 30
            );
            let mut temporary_file = tempfile::tempfile().with_context(|| {
                format!("cannot create a temporary file in {}", std::env::temp_dir().display())
            })?;
            // Read one byte past `size` to reach EOF, where the zip reader verifies the checksum.
            let copy_result =
                io::copy(&mut prefix.chain(member).take(size + 1), &mut temporary_file);
            let result = match copy_result.context("cannot extract the archive member") {
                Ok(copied_bytes) if copied_bytes == size => self.read_file(
                    &path,
                    Some(format),
                    FileSpan::from_file(&temporary_file)?,
                    depth,
                ),
                outcome => outcome.and(Err(anyhow::anyhow!(CORRUPT_ARCHIVE_MESSAGE))),
            };
            self.record_error(&path, result);
        }
        Ok(())
    }
}

fn read_code(
    format: BinaryFormat,
    file: FileSpan,
    depth: u32,
    contents: &mut DeviceCode,
) -> anyhow::Result<()> {
    match format {
        BinaryFormat::Elf => elf::read_elf(file, contents),
        BinaryFormat::FatBinary => fatbin::read_fat_binaries(file, contents)
            .context("the fat binary is truncated or corrupt"),
        BinaryFormat::Bundle => bundle::read_bundles(file, contents)
            .context("the offload bundle is truncated or corrupt"),
        BinaryFormat::Ptx => ptx::read_ptx(file, contents),
        BinaryFormat::Archive => read_archive(file, depth + 1, contents),
        BinaryFormat::Wheel => anyhow::bail!("a wheel inside a static archive is not supported"),
    }
}

/// Merges the code of all members into `contents`, so that a static library is reported as one
/// file, like a shared library.
fn read_archive(file: FileSpan, depth: u32, contents: &mut DeviceCode) -> anyhow::Result<()> {
    check_depth(depth)?;
    let cache = ReadCache::new(file.file);
    let archive =
        ArchiveFile::parse(cache.range(file.start, file.len)).context(CORRUPT_ARCHIVE_MESSAGE)?;
    ensure!(
        !archive.is_thin(),
        "thin archives are not supported: they contain only the paths of their objects"
    );
    for (index, member) in archive.members().enumerate() {
        ensure!(
            index < MAX_MEMBER_COUNT,
            "archive member count exceeds the limit of {MAX_MEMBER_COUNT}"
        );
        let member = member.context(CORRUPT_ARCHIVE_MESSAGE)?;
        let name = String::from_utf8_lossy(member.name());
        let (offset, size) = member.file_range();
        let member = file.slice_range(offset, size).context(CORRUPT_ARCHIVE_MESSAGE)?;
        if let Some(format) =
            BinaryFormat::detect_format(&name, &member.read_prefix(MAGIC_BYTES)?, false)
        {
            read_code(format, member, depth, contents)
                .with_context(|| format!("archive member {name}"))?;
        }
    }
    Ok(())
}

fn check_depth(depth: u32) -> anyhow::Result<()> {
    ensure!(
        depth <= MAX_NESTING_DEPTH,
        "archive nesting depth exceeds the limit of {MAX_NESTING_DEPTH}, got {depth}"
    );
    Ok(())
}
