//! A liveness indicator that survives deletion of `state_dir`: an abstract socket with no data.
//!
//! It supplements the lock files and cannot replace them, since it is visible only in one network
//! namespace. Any user can bind an abstract name, so only a socket that is bound by root or by this
//! process's user is trusted.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixListener},
        },
    },
    path::PathBuf,
};

use nix::sys::socket::{UnixAddr, getsockopt, sockopt::PeerCredentials};

use super::{StateDirectory, permissions, socket};

const MAX_ACCEPTS_PER_DRAIN: usize = 256;

/// The variant names are part of the socket name, so they must not change between releases.
#[derive(Clone, Copy, strum::Display)]
pub(crate) enum SocketRole {
    Service,
    Enforcer,
}

pub(crate) struct LivenessSocket(UnixListener);

impl LivenessSocket {
    pub(crate) fn bind_role(
        state_directory: &StateDirectory,
        role: SocketRole,
    ) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(
            build_socket_name(state_directory, role),
        )?)?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub(crate) fn is_bound(state_directory: &StateDirectory, role: SocketRole) -> bool {
        let Ok(address) =
            UnixAddr::new_abstract(build_socket_name(state_directory, role).as_bytes())
        else {
            return false;
        };
        let Ok(stream) = socket::connect_to_address(&address) else { return false };
        getsockopt(&stream, PeerCredentials).is_ok_and(|peer| permissions::is_trusted(peer.uid()))
    }

    /// Accepts and closes pending connections. Call periodically, so that `is_bound` probes do not
    /// fill the listen backlog.
    pub(crate) fn drain_backlog(&self) {
        for _ in 0..MAX_ACCEPTS_PER_DRAIN {
            if self.0.accept().is_err() {
                return;
            }
        }
    }
}

/// Hashes the `state_dir` path, which can exceed the maximum length of a socket name.
fn build_socket_name(state_directory: &StateDirectory, role: SocketRole) -> String {
    let root: PathBuf = state_directory.get_root().components().collect();
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, root.as_os_str().as_bytes());
    let hex: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("gpuwarden/{role}/{hex}")
}
