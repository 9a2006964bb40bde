//! The storage interface for one GPU's journal and holds.

use std::{any::Any, io};

use crate::{ActiveHolds, Timestamp};

/// Releases a lock when dropped.
pub type StoreLockGuard = Box<dyn Any>;

/// Storage that is shared with other processes. Read-modify-write only under `try_lock`.
pub trait JournalStore: Send {
    /// Returns the journal's location, for log and error messages.
    fn get_location(&self) -> String;

    /// Whether saving is disabled, as in a command's dry run.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Acquires the journal lock. Fails with `WouldBlock` while another process holds it.
    fn try_lock(&mut self) -> io::Result<StoreLockGuard>;

    /// Reads the serialised journal. Returns `None` if none is stored.
    fn load_journal_bytes(&mut self) -> io::Result<Option<Vec<u8>>>;

    /// Replaces the journal atomically.
    fn save_journal_bytes(&mut self, journal: &[u8]) -> io::Result<()>;

    /// Returns the holds that are active on the GPU at `now`.
    fn read_holds(&mut self, now: Timestamp) -> ActiveHolds;

    /// Whether any process on the node is enforcing.
    fn has_enforcer(&mut self) -> bool;
}

/// An in-memory store for simulated GPUs, whose state also ends with the process.
#[derive(Default)]
pub struct MemoryStore(Option<Vec<u8>>);

impl JournalStore for MemoryStore {
    fn get_location(&self) -> String {
        "in memory".into()
    }

    fn try_lock(&mut self) -> io::Result<StoreLockGuard> {
        Ok(Box::new(()))
    }

    fn load_journal_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.clone())
    }

    fn save_journal_bytes(&mut self, journal: &[u8]) -> io::Result<()> {
        self.0 = Some(journal.into());
        Ok(())
    }

    fn read_holds(&mut self, _now: Timestamp) -> ActiveHolds {
        ActiveHolds::default()
    }

    fn has_enforcer(&mut self) -> bool {
        false
    }
}
