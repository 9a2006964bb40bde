//! Formats and prints the terminal output of the commands.

pub(super) mod gpu_table;
pub(super) mod notes;
pub(super) mod screen;
pub(super) mod table;
pub(super) mod workload_tables;

use std::io::{ErrorKind, Write};

use crate::{health::HealthStatus, snapshot::GpuState};

/// One GPU as `status` shows it.
pub(crate) struct GpuStatus<'a> {
    /// The GPU's index, prefixed with its vendor if the node has several vendors.
    pub(crate) label: String,
    pub(crate) state: &'a GpuState,
    pub(crate) health: HealthStatus,
}

/// Writes `text` to standard output. A closed pipe, as `head` causes, is not an error.
pub(crate) fn write_stdout(text: impl AsRef<[u8]>) -> std::io::Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
