//! Finds a process's Slurm job, PBS job, pod or plain container from its cgroup path.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use super::{OwnerResolver, WorkloadOwner};

/// A shorter ID prefix could be the suffix of a container name, or match two containers.
const MIN_CONTAINER_ID_LENGTH: usize = 8;
/// The number of hexadecimal digits in a complete container ID.
const CONTAINER_ID_LENGTH: usize = 64;
/// The length of the ID that `docker ps` and `podman ps` print.
const SHORT_CONTAINER_ID_LENGTH: usize = 12;
/// The number of characters in a SLUID, the unique job identifier of Slurm 26.05.
const SLUID_LENGTH: usize = 14;

pub(crate) struct CgroupResolver {
    pub(crate) procfs: PathBuf,
    pub(crate) sysfs: PathBuf,
    pub(crate) container_log_directory: PathBuf,
    /// A cache of `container_log_directory`. The owner of an ID never changes, so only a cache miss
    /// triggers a rescan.
    pub(crate) owners_by_container_id: Mutex<BTreeMap<String, WorkloadOwner>>,
}

impl OwnerResolver for CgroupResolver {
    fn resolve_owners(&self, pids: &[u32]) -> Vec<Option<WorkloadOwner>> {
        let mut has_rescanned = false;
        let resolve_owner = |pid: &u32| {
            let cgroups = fs::read(self.procfs.join(format!("{pid}/cgroup"))).ok()?;
            let cgroups = String::from_utf8_lossy(&cgroups);
            let plain_container = parse_plain_container(&cgroups);
            let mut container = self.find_cached_container(&cgroups);
            if container.is_none()
                && plain_container.is_none()
                && !has_rescanned
                && parse_container_ids(&cgroups).next().is_some()
            {
                *self.owners_by_container_id.lock() =
                    list_container_owners(&self.container_log_directory);
                has_rescanned = true;
                container = self.find_cached_container(&cgroups);
            }
            let job_id = parse_slurm_job_id(&cgroups)
                .or_else(|| parse_pbs_job_id(&cgroups))
                .map(String::from)
                .or_else(|| self.resolve_job_id_from_sluid(&cgroups));
            let container = container
                .or(plain_container.filter(|_| job_id.is_none()))
                .filter(|_| !self.is_mps_server(*pid));
            let job_id = job_id.unwrap_or_default();
            Some(WorkloadOwner { job_id, ..container.unwrap_or_default() })
                .filter(|owner| *owner != WorkloadOwner::default())
        };
        pids.iter().map(resolve_owner).collect()
    }
}

impl CgroupResolver {
    /// An MPS server runs the kernels of other pods under its own PID.
    fn is_mps_server(&self, pid: u32) -> bool {
        // The kernel truncates `nvidia-cuda-mps-server` to 15 bytes.
        fs::read(self.procfs.join(format!("{pid}/comm")))
            .is_ok_and(|name| name == b"nvidia-cuda-mps\n")
    }

    fn find_cached_container(&self, cgroups: &str) -> Option<WorkloadOwner> {
        let containers = self.owners_by_container_id.lock();
        parse_container_ids(cgroups).find_map(|id| {
            let (id_prefix, owner) = containers.range(..=id.to_owned()).next_back()?;
            id.starts_with(id_prefix).then(|| owner.clone())
        })
    }

    /// Since Slurm 26.05 the path is `…/slurmstepd.scope/<SLUID>/step_0/user`. The step's
    /// `slurmstepd`, in the sibling cgroup, has the job ID in its process title. Falls back to the
    /// SLUID if that cannot be read.
    fn resolve_job_id_from_sluid(&self, cgroups: &str) -> Option<String> {
        let (scope, rest) =
            parse_slurm_paths(cgroups).find_map(|path| path.split_once("slurmstepd.scope/"))?;
        let mut parts = rest.split('/');
        let sluid = parts.next().filter(|name| {
            name.len() == SLUID_LENGTH
                && name.starts_with('s')
                && name.chars().all(|c| c.is_ascii_alphanumeric())
        })?;
        let mut read_job_id = || {
            let procs_path = format!(
                "fs/cgroup{scope}slurmstepd.scope/{sluid}/{}/slurm/cgroup.procs",
                parts.next()?
            );
            fs::read_to_string(self.sysfs.join(procs_path)).ok()?.lines().find_map(|pid| {
                let title = fs::read_to_string(self.procfs.join(format!("{pid}/cmdline"))).ok()?;
                let (id, _) = title.strip_prefix("slurmstepd: [")?.split_once('.')?;
                id.parse::<u64>().ok()
            })
        };
        Some(read_job_id().map_or(sluid.into(), |id| id.to_string()))
    }
}

/// Excludes `user.slice`, where unprivileged users can create cgroups with arbitrary names.
fn parse_slurm_paths(cgroups: &str) -> impl Iterator<Item = &str> {
    parse_cgroup_paths(cgroups).filter(|path| !path.contains("/user.slice/"))
}

fn parse_cgroup_paths(cgroups: &str) -> impl Iterator<Item = &str> {
    cgroups.lines().filter_map(|line| line.splitn(3, ':').nth(2))
}

/// v1: `/slurm/uid_1000/job_42/step_0`. v2: `/system.slice/slurmstepd.scope/job_42/step_0/user`.
fn parse_slurm_job_id(cgroups: &str) -> Option<&str> {
    parse_slurm_paths(cgroups).find_map(|path| {
        let slurm_components = path.split('/').skip_while(|part| !part.contains("slurm"));
        slurm_components
            .take_while(|part| !part.starts_with("step_"))
            .find_map(|part| part.strip_prefix("job_").filter(|id| id.parse::<u64>().is_ok()))
    })
}

/// `/pbs_jobs.service/jobid/42.server`, or `/pbspro.service` in older releases. An array's subjob is `42[1]`.
fn parse_pbs_job_id(cgroups: &str) -> Option<&str> {
    parse_cgroup_paths(cgroups).find_map(|path| {
        let prefixes = ["/pbs_jobs.service/jobid/", "/pbspro.service/jobid/"];
        let job_path = prefixes.into_iter().find_map(|prefix| path.strip_prefix(prefix))?;
        job_path.split(['.', '/']).next().filter(|id| id.starts_with(|c: char| c.is_ascii_digit()))
    })
}

/// The runtimes wrap the ID differently: `<id>`, `cri-containerd-<id>.scope`, `crio-<id>.scope`.
fn parse_container_ids(cgroups: &str) -> impl Iterator<Item = &str> {
    parse_cgroup_paths(cgroups)
        .flat_map(|path| path.split(|c: char| !c.is_ascii_hexdigit()))
        .filter(|token| token.len() == CONTAINER_ID_LENGTH)
}

/// Returns a Docker or Podman container that is not a pod's. Its cgroup is `docker/<id>`,
/// `docker-<id>.scope`, `libpod-<id>` or `libpod-<id>.scope`.
fn parse_plain_container(cgroups: &str) -> Option<WorkloadOwner> {
    if cgroups.contains("kubepods") {
        return None;
    }
    let has_runtime_prefix = |id: &&str| {
        let prefixes = ["/docker/", "/docker-", "/libpod-"];
        prefixes.iter().any(|prefix| cgroups.contains(&format!("{prefix}{id}")))
    };
    let id = parse_container_ids(cgroups).find(has_runtime_prefix)?;
    let container = id[..SHORT_CONTAINER_ID_LENGTH].into();
    Some(WorkloadOwner { container, ..WorkloadOwner::default() })
}

/// The kubelet creates a symlink named `<pod>_<namespace>_<container>-<id>.log` for each container.
/// It is the only mapping from container ID to pod that needs neither the API server nor the
/// runtime's socket. Long names are truncated to 251 characters, which leaves only a prefix of the
/// ID.
fn list_container_owners(log_directory: &Path) -> BTreeMap<String, WorkloadOwner> {
    let parse_file_name = |name: &str| {
        let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
        let [pod, namespace, container] =
            names.splitn(3, '_').map(String::from).collect::<Vec<_>>().try_into().ok()?;
        (id.len() >= MIN_CONTAINER_ID_LENGTH).then(|| {
            (id.to_owned(), WorkloadOwner { namespace, pod, container, ..WorkloadOwner::default() })
        })
    };
    let entries = fs::read_dir(log_directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_file_name(entry.file_name().to_str()?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_job_and_user_ids() -> Vec<(String, u32)> {
        let mut rng = fastrand::Rng::with_seed(4);
        (0..500).map(|_| (rng.u32(..).to_string(), rng.u32(..))).collect()
    }

    #[test]
    fn job_id_parses_from_every_slurm_layout() {
        for (job_id, uid) in generate_job_and_user_ids() {
            for cgroups in [
                format!("5:cpuset:/\n4:devices:/slurm/uid_{uid}/job_{job_id}/step_0/task_0\n"),
                format!("4:freezer:/slurm_node7/uid_{uid}/job_{job_id}/step_batch\n"),
                format!("0::/system.slice/slurmstepd.scope/job_{job_id}/step_0/user/task_0\n"),
                format!("0::/../node7_slurmstepd.scope/job_{job_id}/step_extern/user/job_1\n"),
            ] {
                assert_eq!(parse_slurm_job_id(&cgroups), Some(job_id.as_str()), "{cgroups}");
            }
        }
    }

    #[test]
    fn non_slurm_cgroup_has_no_job_id() {
        for (job_id, uid) in generate_job_and_user_ids() {
            for cgroups in [
                format!("0::/system.slice/job_{job_id}\n"),
                format!("0::/user.slice/user-{uid}.slice/user@{uid}.service/slurm/job_{job_id}\n"),
                format!("0::/system.slice/slurmd.service/job_{job_id}x\n"),
            ] {
                assert_eq!(parse_slurm_job_id(&cgroups), None, "{cgroups}");
            }
        }
    }

    #[test]
    fn pbs_job_id_parses_only_from_root_of_hierarchy() {
        for (job_id, uid) in generate_job_and_user_ids() {
            for prefix in ["pbspro", "pbs_jobs"] {
                let path = format!("/{prefix}.service/jobid/{job_id}.server1");
                assert_eq!(parse_pbs_job_id(&format!("4:devices:{path}\n")), Some(job_id.as_str()));
                assert_eq!(
                    parse_pbs_job_id(&format!("0::/user.slice/user-{uid}.slice{path}\n")),
                    None
                );
            }
        }
    }

    #[test]
    fn mps_server_has_no_owner_in_any_namespace() {
        let directory = tempfile::tempdir().unwrap();
        let id = "ab".repeat(32);
        fs::write(directory.path().join(format!("mps_dra-driver_main-{id}.log")), "").unwrap();
        for (pid, name) in [("1", "nvidia-cuda-mps\n"), ("2", "python3\n")] {
            let process_directory = directory.path().join(pid);
            fs::create_dir(&process_directory).unwrap();
            fs::write(process_directory.join("comm"), name).unwrap();
            fs::write(process_directory.join("cgroup"), format!("0::/kubepods/{id}\n")).unwrap();
        }
        let resolver = CgroupResolver {
            procfs: directory.path().into(),
            sysfs: PathBuf::new(),
            container_log_directory: directory.path().into(),
            owners_by_container_id: Mutex::default(),
        };
        let owners = resolver.resolve_owners(&[1, 2]);
        assert_eq!([owners[0].is_some(), owners[1].is_some()], [false, true]);
    }

    #[test]
    fn plain_container_parses_only_outside_pods() {
        let id = "0123456789abcdef".repeat(4);
        for (path, is_plain) in [
            (format!("/docker/{id}"), true),
            (format!("/system.slice/docker-{id}.scope"), true),
            (format!("/machine.slice/libpod-{id}.scope/container"), true),
            (format!("/user.slice/user-1000.slice/user.slice/libpod-{id}.scope"), true),
            (format!("/libpod_parent/libpod-{id}"), true),
            (format!("/machine.slice/libpod-conmon-{id}.scope"), false),
            (format!("/kubepods.slice/kubepods-pod1f2e.slice/docker-{id}.scope"), false),
        ] {
            let container = parse_plain_container(&format!("0::{path}\n"));
            let expected = is_plain.then(|| "0123456789ab".to_owned());
            assert_eq!(container.map(|owner| owner.container), expected, "{path}");
        }
    }

    #[test]
    fn container_id_parses_for_every_runtime() {
        let id = "0123456789abcdef".repeat(4);
        for path in [
            format!("/kubepods/burstable/pod1f2e3d4c-0000-4000-8000-000000000000/{id}"),
            format!("/kubepods.slice/kubepods-pod1f2e.slice/cri-containerd-{id}.scope"),
            format!("/../../kubepods-besteffort-pod1f2e.slice/crio-{id}.scope/container"),
            format!("/system.slice/containerd.service/kubepods-pod1f2e.slice:cri-containerd:{id}"),
        ] {
            assert_eq!(
                parse_container_ids(&format!("0::{path}\n")).collect::<Vec<_>>(),
                [&id],
                "{path}"
            );
        }
    }
}
