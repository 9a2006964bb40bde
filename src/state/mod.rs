//! `state_dir`, the files through which the service and the commands share state.
//!
//! ```text
//! boot-<boot id>/enforcer.lock, enforcer, successor, debt, detached, services/<name>.sock
//! boot-<boot id>/gpus/<gpu key>/journal.json, lock, hold, hold.<scope>.<owner>, run, usage.json
//! boot-<boot id>/jobs/<job id>.json
//! boot-<boot id>/health/<location>.json, <location>.clear
//! ```

mod directory;
mod gpu_directory;
mod lease;
mod liveness;
mod node_lock;
mod permissions;
mod socket;
mod versioned;

pub(crate) use directory::{StateDirectory, ignore_not_found, list_entries};
pub(crate) use gpu_directory::GpuDirectory;
pub(crate) use lease::{Lease, replace_file};
pub(crate) use liveness::{LivenessSocket, SocketRole};
pub(crate) use node_lock::{EnforcerLock, NoopLock};
pub(crate) use permissions::{check_path_permissions, is_trusted};
pub(crate) use socket::SocketFile;
pub(crate) use versioned::{encode_versioned, load_or_rename, read_versioned};
