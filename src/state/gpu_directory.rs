//! One GPU's state directory: its journal, lock file, holds and usage counters.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

use gpuwarden_device::GpuIdentity;
use gpuwarden_enforcer::{ActiveHolds, Hold, HoldScope, JournalStore, StoreLockGuard, Timestamp};

use super::{
    Lease, StateDirectory,
    directory::{ignore_not_found, list_entries, read_journal},
    encode_versioned, read_versioned,
};
use crate::time::read_timestamp;

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) struct GpuDirectory {
    path: PathBuf,
    state_directory: StateDirectory,
}

impl StateDirectory {
    pub(crate) fn get_gpu_directory(&self, gpu: &GpuIdentity) -> GpuDirectory {
        GpuDirectory {
            path: self.boot_directory.join("gpus").join(gpu.get_key()),
            state_directory: self.clone(),
        }
    }
}

impl GpuDirectory {
    /// Holds the GPU until `expiry_time` (time since boot), unless `owner` already has a later
    /// expiry. Blocks until any write in progress completes. `owner` must be safe in a file name.
    pub(crate) fn acquire_timed_hold(
        &self,
        owner: &str,
        scope: HoldScope,
        expiry_time: Duration,
        deadline: Instant,
    ) -> io::Result<()> {
        let _lock = self.acquire_lock(deadline)?;
        let name = format_hold_name(owner, scope);
        let expiry_time = self.read_hold_expiry(&name)?.max(expiry_time);
        for file in self
            .read_hold_files()
            .into_iter()
            .filter(|file| file.expiry_time <= read_timestamp().since_boot)
        {
            self.state_directory.replace_file(&self.path, &file.name, None)?;
        }
        self.state_directory.replace_file(&self.path, &name, Some(&encode_versioned(&expiry_time)?))
    }

    /// Removes the holds of `owner` in every scope. Other owners' holds are unaffected.
    pub(crate) fn release_holds(&self, owner: &str) -> io::Result<()> {
        let scopes = [HoldScope::All, HoldScope::Clocks, HoldScope::Power];
        scopes.into_iter().try_for_each(|scope| {
            self.state_directory.replace_file(&self.path, &format_hold_name(owner, scope), None)
        })
    }

    pub(crate) fn load_active_holds(&self, now: Timestamp) -> ActiveHolds {
        let active_files =
            self.read_hold_files().into_iter().filter(|file| file.expiry_time > now.since_boot);
        let mut holds: Vec<_> = active_files.map(|file| file.hold).collect();
        if Lease::is_live(&self.path.join("run")) {
            holds.push(Hold::Run);
        }
        holds.sort();
        ActiveHolds(holds)
    }

    fn read_hold_files(&self) -> Vec<HoldFile> {
        let build_unreadable_hold = |reason: String| HoldFile {
            name: String::new(),
            hold: Hold::Unreadable(reason),
            expiry_time: Duration::MAX,
        };
        let read_hold_file = |path: PathBuf| {
            let name = path.file_name()?.to_str()?;
            let hold = parse_hold_name(name)?;
            Some(match self.read_hold_expiry(name) {
                Ok(expiry_time) => HoldFile { name: name.into(), hold, expiry_time },
                Err(error) => build_unreadable_hold(error.to_string()),
            })
        };
        match list_entries(&self.path) {
            Ok(paths) => paths.into_iter().filter_map(read_hold_file).collect(),
            Err(error) => {
                vec![build_unreadable_hold(format!("cannot list {}: {error}", self.path.display()))]
            }
        }
    }

    /// Whether the stored journal has an outstanding change, or cannot be read (invariant 13).
    pub(crate) fn may_have_changes(&self) -> bool {
        read_journal(&self.path)
            .map_or(true, |journal| journal.is_some_and(|journal| !journal.entries.is_empty()))
    }

    /// The path of `name` in this GPU's directory.
    pub(crate) fn get_path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Replaces a file in this GPU's directory atomically, or with `None` removes it.
    pub(crate) fn replace_file(&self, name: &str, contents: Option<&[u8]>) -> io::Result<()> {
        self.state_directory.replace_file(&self.path, name, contents)
    }

    /// Holds the GPU until the lease is dropped. Returns `None` if another `gpuwarden run` holds
    /// it.
    pub(crate) fn acquire_run_hold(&self, deadline: Instant) -> io::Result<Option<Lease>> {
        let _lock = self.acquire_lock(deadline)?;
        let path = self.path.join("run");
        if Lease::is_live(&path) { Ok(None) } else { Lease::publish_file(&path).map(Some) }
    }

    pub(crate) fn read_run_pid(&self) -> Option<u32> {
        fs::read_to_string(self.path.join("run")).ok()?.parse().ok()
    }

    fn acquire_lock(&self, deadline: Instant) -> io::Result<File> {
        let file = self.state_directory.open_lock_file(&self.path, "lock")?;
        loop {
            match file.try_lock() {
                Err(fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_RETRY_INTERVAL)
                }
                Err(fs::TryLockError::WouldBlock) => {
                    return Err(io::Error::other(format!(
                        "timed out acquiring lock file {}: another gpuwarden process holds it",
                        self.path.join("lock").display()
                    )));
                }
                result => return Ok(result.map(|()| file)?),
            }
        }
    }

    /// Returns the expiry in the hold file `name`, or zero if it does not exist.
    fn read_hold_expiry(&self, name: &str) -> io::Result<Duration> {
        Ok(read_versioned(&self.path.join(name))?.unwrap_or_default())
    }
}

struct HoldFile {
    name: String,
    hold: Hold,
    expiry_time: Duration,
}

fn parse_hold_name(name: &str) -> Option<Hold> {
    let (scope, owner) =
        if name == "hold" { ("all", "") } else { name.strip_prefix("hold.")?.split_once('.')? };
    Some(Hold::Timed { owner: owner.into(), scope: scope.parse().ok()? })
}

fn format_hold_name(owner: &str, scope: HoldScope) -> String {
    if owner.is_empty() && scope == HoldScope::All {
        "hold".into()
    } else {
        format!("hold.{scope}.{owner}")
    }
}

impl JournalStore for GpuDirectory {
    fn get_location(&self) -> String {
        self.path.join("journal.json").display().to_string()
    }

    fn is_read_only(&self) -> bool {
        self.state_directory.is_read_only()
    }

    fn try_lock(&mut self) -> io::Result<StoreLockGuard> {
        let file = self.state_directory.open_lock_file(&self.path, "lock")?;
        file.try_lock()?;
        Ok(Box::new(file))
    }

    fn load_journal_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        ignore_not_found(fs::read(self.path.join("journal.json")))
    }

    fn save_journal_bytes(&mut self, journal: &[u8]) -> io::Result<()> {
        self.state_directory.replace_file(&self.path, "journal.json", Some(journal))
    }

    fn read_holds(&mut self, now: Timestamp) -> ActiveHolds {
        self.load_active_holds(now)
    }

    fn has_enforcer(&mut self) -> bool {
        self.state_directory.has_enforcer()
    }
}
