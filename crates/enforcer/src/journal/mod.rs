//! One GPU's in-memory journal, synchronised with the store that other processes share.

pub(crate) mod data;
pub(crate) mod store;

use std::{io::ErrorKind, ops::Deref};

use gpuwarden_device::GpuIdentity;

use crate::{JournalData, JournalStore, StoreLockGuard, Timestamp};

pub(crate) struct Journal {
    pub(crate) store: Box<dyn JournalStore>,
    pub(crate) data: JournalData,
    /// The error from loading the stored journal. While set, the store is not overwritten.
    pub(crate) load_error: Option<String>,
    /// Set when `load_error` clears, until the observer has read the settings for the originals.
    pub(crate) has_recovered: bool,
    /// The bytes last read from or written to the store.
    stored_bytes: Option<Vec<u8>>,
    has_been_stored: bool,
}

/// A guard that excludes other gpuwarden processes from changing this GPU or its journal.
pub(crate) struct JournalGuard<'a> {
    journal: &'a mut Journal,
    /// `Err` if the lock file cannot be opened. Saving then fails, but changes can still be undone.
    lock: Result<StoreLockGuard, String>,
}

impl Journal {
    pub(crate) fn new(store: Box<dyn JournalStore>, gpu: GpuIdentity, now: Timestamp) -> Self {
        Self {
            store,
            data: JournalData::new(gpu, now.since_boot),
            load_error: None,
            has_recovered: false,
            stored_bytes: None,
            has_been_stored: false,
        }
    }

    /// Loads changes made by other processes. Returns whether the store has changed.
    pub(crate) fn reload_from_store(&mut self) -> bool {
        let loaded = self.store.load_journal_bytes();
        if self.load_error.is_none()
            && loaded.as_ref().is_ok_and(|bytes| *bytes == self.stored_bytes)
        {
            return false;
        }
        let parsed = loaded.map_err(anyhow::Error::from).and_then(|bytes| {
            self.stored_bytes = bytes;
            self.stored_bytes.as_deref().map(JournalData::parse).transpose()
        });
        match parsed {
            Ok(stored) => {
                self.has_recovered |= self.load_error.take().is_some();
                // If the file was deleted, keep the in-memory data, which the next save rewrites.
                if let Some(stored) = stored {
                    self.merge_stored_data(stored);
                }
            }
            Err(error) => {
                let message =
                    format!("cannot load journal {}: {error:#}", self.store.get_location());
                if self.load_error.as_ref() != Some(&message) {
                    tracing::error!(gpu = %self.data.gpu, "{message}");
                }
                self.load_error = Some(message);
            }
        }
        self.load_error.is_none()
    }

    fn merge_stored_data(&mut self, stored: JournalData) {
        if self.has_been_stored && stored.creation_time > self.data.creation_time {
            // Another process recreated the deleted journal and captured this process's changes as
            // originals, so merge only its entries.
            for entry in stored.entries {
                self.data.entries.retain(|existing| {
                    (existing.kind, existing.control_kind) != (entry.kind, entry.control_kind)
                });
                self.data.entries.push(entry);
            }
        } else {
            self.data = stored;
        }
        self.has_been_stored = true;
    }

    /// Locks and reloads the journal. Returns `None` while another process holds the lock.
    pub(crate) fn try_lock(&mut self) -> Option<JournalGuard<'_>> {
        let lock = match self.store.try_lock() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            lock => lock.map_err(|error| self.format_write_error(&error)),
        };
        self.reload_from_store();
        Some(JournalGuard { journal: self, lock })
    }

    /// Applies an `edit` that no GPU write depends on. The result is saved if possible, and
    /// otherwise kept in memory.
    pub(crate) fn update_data(
        &mut self,
        edit: impl FnOnce(&mut JournalData),
    ) -> Result<(), String> {
        if let Some(mut guard) = self.try_lock() {
            if guard.load_error.is_some() {
                return Ok(());
            }
            edit(guard.data_mut());
            return if guard.store.is_read_only() { Ok(()) } else { guard.save_data() };
        }
        // The lock's owner may have recorded an original since the last reload.
        self.reload_from_store();
        edit(&mut self.data);
        Ok(())
    }

    fn format_write_error(&self, error: &dyn std::fmt::Display) -> String {
        format!("cannot write the journal {}: {error}", self.store.get_location())
    }
}

impl JournalGuard<'_> {
    pub(crate) fn data_mut(&mut self) -> &mut JournalData {
        &mut self.journal.data
    }

    pub(crate) fn store_mut(&mut self) -> &mut dyn JournalStore {
        &mut *self.journal.store
    }

    pub(crate) fn save_data(&mut self) -> Result<(), String> {
        let journal = &mut *self.journal;
        if let Some(error) = journal.load_error.as_ref().or(self.lock.as_ref().err()) {
            return Err(error.clone());
        }
        let bytes = serde_json::to_vec(&journal.data)
            .map_err(|error| journal.format_write_error(&error))?;
        if journal.stored_bytes.as_ref() != Some(&bytes) {
            journal
                .store
                .save_journal_bytes(&bytes)
                .map_err(|error| journal.format_write_error(&error))?;
            journal.stored_bytes = Some(bytes);
            journal.has_been_stored = true;
        }
        Ok(())
    }
}

impl Deref for JournalGuard<'_> {
    type Target = Journal;

    fn deref(&self) -> &Journal {
        self.journal
    }
}
