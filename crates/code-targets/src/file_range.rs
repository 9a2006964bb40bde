//! A byte range of an open file. Only headers are read, so scanning a large library is fast.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
};

use anyhow::{Context, ensure};

#[derive(Clone, Copy)]
pub(crate) struct FileSpan<'a> {
    pub(crate) file: &'a File,
    pub(crate) start: u64,
    pub(crate) len: u64,
}

impl<'a> FileSpan<'a> {
    pub(crate) fn from_file(file: &'a File) -> io::Result<Self> {
        Ok(Self { file, start: 0, len: file.metadata()?.len() })
    }

    pub(crate) fn slice_range(self, offset: u64, len: u64) -> anyhow::Result<Self> {
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= self.len),
            "{len} bytes at offset {offset} are out of bounds for a range of {} bytes",
            self.len
        );
        Ok(Self { start: self.start + offset, len, ..self })
    }

    pub(crate) fn skip_bytes(self, offset: u64) -> anyhow::Result<Self> {
        self.slice_range(offset, self.len.saturating_sub(offset))
    }

    pub(crate) fn read_header<const N: usize>(self) -> anyhow::Result<[u8; N]> {
        let mut header = [0; N];
        { self }
            .read_exact(&mut header)
            .with_context(|| format!("cannot read a {N}-byte header at offset {}", self.start))?;
        Ok(header)
    }

    /// Reads at most `max_bytes` from the start of the range.
    pub(crate) fn read_prefix(self, max_bytes: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len.min(max_bytes) as usize];
        self.file.read_exact_at(&mut bytes, self.start)?;
        Ok(bytes)
    }
}

impl Read for FileSpan<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let max_bytes = self.len.min(buffer.len() as u64) as usize;
        let byte_count = self.file.read_at(&mut buffer[..max_bytes], self.start)?;
        self.start += byte_count as u64;
        self.len -= byte_count as u64;
        Ok(byte_count)
    }
}

/// Decodes the little-endian integer of `size` bytes at `offset` in `header`.
pub(crate) fn read_integer(header: &[u8], offset: usize, size: usize) -> u64 {
    header[offset..offset + size]
        .iter()
        .rev()
        .fold(0, |number, byte| number << 8 | u64::from(*byte))
}
