//! Checks that no other user can write to `state_dir` or replace it.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::ensure;

/// Checks `deepest_path` and each ancestor directory or symlink, both as given and canonicalized.
pub(crate) fn check_path_permissions(root: &Path, deepest_path: &Path) -> anyhow::Result<()> {
    let resolved_path = deepest_path
        .ancestors()
        .find_map(|ancestor| ancestor.canonicalize().ok())
        .unwrap_or_default();
    let resolved_root = root.canonicalize().unwrap_or_else(|_| root.into());
    for (path, root) in [(deepest_path, root), (&resolved_path, &resolved_root)] {
        for ancestor in path.ancestors() {
            if let Ok(metadata) = fs::symlink_metadata(ancestor) {
                check_entry_permissions(ancestor, &metadata, ancestor.starts_with(root))?;
            }
        }
    }
    Ok(())
}

pub(crate) fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == nix::unistd::geteuid().as_raw()
}

fn check_entry_permissions(
    path: &Path,
    metadata: &fs::Metadata,
    is_inside_root: bool,
) -> anyhow::Result<()> {
    let mode = metadata.mode() & 0o7777;
    let owner_uid = metadata.uid();
    let display_path = path.display();
    ensure!(is_trusted(owner_uid), "{display_path} belongs to another user (uid {owner_uid})");
    if metadata.is_symlink() {
        return Ok(());
    }
    let is_private = mode & 0o022 == 0;
    if is_inside_root {
        ensure!(
            is_private,
            "other users can write to {display_path} (mode {mode:o}); run chmod go-w on it"
        );
    } else {
        let is_sticky = mode & 0o1000 != 0;
        ensure!(
            is_private || is_sticky,
            "other users can replace entries in {display_path} (mode {mode:o}, no sticky bit)"
        );
    }
    Ok(())
}
