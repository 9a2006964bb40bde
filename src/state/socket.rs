//! The Unix sockets on which running services accept requests from commands.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::SystemTime,
};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use super::{StateDirectory, directory::list_entries};

/// The path of a service's listening socket.
pub(crate) struct SocketFile(PathBuf);

impl SocketFile {
    pub(crate) fn exists(&self) -> bool {
        self.0.exists()
    }
}

impl StateDirectory {
    /// Binds a socket with a unique name, and removes the stale sockets of services that have
    /// exited.
    pub(crate) fn bind_service_socket(
        &self,
        is_public: bool,
    ) -> io::Result<(UnixListener, SocketFile)> {
        let directory_path = self.boot_directory.join("services");
        self.create_directory(&directory_path)?;
        let directory = File::open(&directory_path)?;
        for path in list_sockets(&directory) {
            if connect_to_path(&path)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            {
                let _ = fs::remove_file(path);
            }
        }
        // The timestamp keeps the name unique across PID namespaces.
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("{}-{unix_nanos}.sock", std::process::id());
        let temporary_path = build_descriptor_path(&directory).join(&name).with_extension("new");
        let listener = UnixListener::bind(&temporary_path)?;
        fs::set_permissions(
            &temporary_path,
            Permissions::from_mode(if is_public { 0o666 } else { 0o600 }),
        )?;
        fs::rename(temporary_path, directory_path.join(&name))?;
        Ok((listener, SocketFile(directory_path.join(name))))
    }

    /// Whether a running service bound its socket before `own_socket`. With `None`, whether any
    /// service is running.
    pub(crate) fn has_older_service(&self, own_socket: Option<&SocketFile>) -> bool {
        let parse_bind_time =
            |path: &Path| path.file_stem()?.to_str()?.rsplit_once('-')?.1.parse::<u128>().ok();
        let Ok(directory) = File::open(self.boot_directory.join("services")) else { return false };
        let own_bind_time = own_socket.and_then(|file| parse_bind_time(&file.0));
        list_sockets(&directory).any(|path| {
            own_bind_time.is_none_or(|time| parse_bind_time(&path) < Some(time))
                && connect_to_path(&path).is_ok()
        })
    }

    /// A connection, or a connection error, for each running service that this user may access.
    pub(crate) fn connect_to_services(&self) -> Vec<io::Result<UnixStream>> {
        let Ok(directory) = File::open(self.boot_directory.join("services")) else {
            return Vec::new();
        };
        let is_inaccessible = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::ConnectionRefused | ErrorKind::NotFound | ErrorKind::PermissionDenied
            )
        };
        list_sockets(&directory)
            .map(|path| connect_to_path(&path))
            .filter(|stream| !stream.as_ref().is_err_and(is_inaccessible))
            .collect()
    }
}

/// Returns a short alias for `directory`. A socket path is limited to 107 bytes, which `state_dir`
/// alone may exceed.
fn build_descriptor_path(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}", directory.as_raw_fd()).into()
}

fn list_sockets(directory: &File) -> impl Iterator<Item = PathBuf> {
    let files = list_entries(&build_descriptor_path(directory)).unwrap_or_default();
    files.into_iter().filter(|path| path.extension() == Some("sock".as_ref()))
}

fn connect_to_path(path: &Path) -> io::Result<UnixStream> {
    connect_to_address(&UnixAddr::new(path)?)
}

/// Returns a non-blocking stream. Unlike `UnixStream::connect`, fails immediately if the listener's
/// backlog is full.
pub(super) fn connect_to_address(address: &UnixAddr) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let descriptor = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(descriptor.as_raw_fd(), address)?;
    Ok(UnixStream::from(descriptor))
}
