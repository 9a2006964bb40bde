//! Reads the command name and user of a process from procfs, with the permissions of the caller.

use std::{fs, path::Path};

use nix::unistd::{Uid, User};

pub(crate) struct ProcessInfo {
    pub(crate) command: String,
    pub(crate) user: String,
}

impl ProcessInfo {
    pub(crate) fn read_from_procfs(procfs: &Path, pid: u32) -> Option<Self> {
        let status = fs::read(procfs.join(format!("{pid}/status"))).ok()?;
        let status = String::from_utf8_lossy(&status);
        let get_field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let uid = get_field("Uid:")?.split_whitespace().next()?.parse().ok()?;
        let user = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        Some(Self {
            command: get_field("Name:")?.trim().into(),
            user: user.map_or(uid.to_string(), |user| user.name),
        })
    }
}
