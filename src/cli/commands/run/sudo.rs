//! The user who invoked sudo. Root privileges are used only for the GPU settings, and never for a
//! path or command that the user supplies.

use std::{
    collections::BTreeMap,
    env,
    ffi::{CString, OsStr, OsString},
    fs::{self, File},
    io::ErrorKind,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::unistd::{self, Gid, Uid, User};

use crate::state::check_path_permissions;

/// sudo overwrites these variables with root's values. It only removes the others.
const SUDO_OVERRIDDEN_VARIABLES: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "MAIL"];

pub(crate) type Environment = BTreeMap<OsString, OsString>;

#[derive(Clone)]
pub(crate) struct SudoUser {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    passwd_entry: Option<User>,
}

impl SudoUser {
    pub(crate) fn from_environment() -> anyhow::Result<Option<Self>> {
        let Some(uid) = env::var_os("SUDO_UID") else { return Ok(None) };
        if !unistd::geteuid().is_root() {
            return Ok(None);
        }
        let uid = Uid::from_raw(
            uid.to_string_lossy()
                .parse()
                .with_context(|| format!("cannot parse SUDO_UID={uid:?}"))?,
        );
        let gid = env::var("SUDO_GID").unwrap_or_default();
        let gid =
            Gid::from_raw(gid.parse().with_context(|| format!("cannot parse SUDO_GID={gid:?}"))?);
        let passwd_entry = User::from_uid(uid)?;
        // GPU device files usually belong to a group such as video or render.
        let groups = match &passwd_entry {
            Some(user) => unistd::getgrouplist(&CString::new(user.name.clone())?, gid)?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, passwd_entry }))
    }

    /// Permanently switches to this user's IDs. Neither allocates nor locks, so it is safe after
    /// `fork`.
    pub(crate) fn drop_privileges(&self) -> nix::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        unistd::setuid(self.uid)
    }

    /// Runs `operation` with this user's effective IDs. They apply to the whole process, so call
    /// this before any other thread needs root privileges.
    pub(crate) fn run_as_user<T>(
        &self,
        operation: impl FnOnce() -> std::io::Result<T>,
    ) -> std::io::Result<T> {
        let gid = unistd::getegid();
        let groups = unistd::getgroups()?;
        unistd::setgroups(&self.groups)?;
        unistd::setegid(self.gid)?;
        unistd::seteuid(self.uid)?;
        let result = operation();
        unistd::seteuid(Uid::from_raw(0))?;
        unistd::setegid(gid)?;
        unistd::setgroups(&groups)?;
        result
    }

    /// Checks the config file at `path`, and returns its canonical path. The file names a library
    /// that root loads, so it must be owned by root. It must also be readable by the user, since an
    /// error message can quote it.
    pub(crate) fn resolve_trusted_config(&self, path: &Path) -> anyhow::Result<PathBuf> {
        let validate_path = || {
            let path = self.run_as_user(|| {
                let path = path.canonicalize()?;
                if path.is_file() {
                    File::open(&path).map(|_| path)
                } else {
                    Err(ErrorKind::InvalidInput.into())
                }
            })?;
            check_path_permissions(&path, &path)?;
            let has_config_extension =
                ["toml", "yaml", "yml"].iter().any(|name| path.extension() == Some(name.as_ref()));
            ensure!(has_config_extension, "the file extension must be toml, yaml or yml");
            Ok(path)
        };
        validate_path().with_context(|| {
            format!(
                "under sudo, run requires a config file owned by root; cannot use {}",
                path.display()
            )
        })
    }
}

/// Returns the child's environment, and whether it has all of the user's variables. Those that sudo
/// removed are read from the sudo process. They are passed only to the child, which runs as that
/// user.
pub(crate) fn build_child_environment(sudo_user: Option<&SudoUser>) -> (Environment, bool) {
    let mut environment: Environment = env::vars_os().collect();
    let Some(sudo_user) = sudo_user else {
        return (environment, env::var_os("SUDO_UID").is_none());
    };
    if let Some(user) = &sudo_user.passwd_entry {
        let user_variables = [
            ("HOME", user.dir.as_os_str()),
            ("USER", user.name.as_ref()),
            ("LOGNAME", user.name.as_ref()),
        ];
        environment.extend(user_variables.map(|(name, value)| (name.into(), value.into())));
    }
    let Some(sudo_environment) = read_sudo_environment() else { return (environment, false) };
    for entry in sudo_environment.split(|byte| *byte == 0) {
        let mut parts = entry.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        if let (Some(name), Some(value)) = (parts.next(), parts.next())
            && (!environment.contains_key(name)
                || SUDO_OVERRIDDEN_VARIABLES.iter().any(|overridden| name == *overridden))
        {
            environment.insert(name.into(), value.into());
        }
    }
    (environment, true)
}

fn read_sudo_environment() -> Option<Vec<u8>> {
    let parent = PathBuf::from(format!("/proc/{}", unistd::getppid()));
    let is_sudo =
        fs::read_link(parent.join("exe")).ok()?.file_name()?.as_bytes().starts_with(b"sudo");
    is_sudo.then(|| fs::read(parent.join("environ")).ok())?
}
