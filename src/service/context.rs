//! The startup context that the service and every command share.

use std::{path::Path, sync::Arc};

use gpuwarden_backends::sim;
use gpuwarden_device::ReadingGroup;
use strum::VariantArray;

use crate::{
    accounting::{CgroupResolver, DemoOwners, OwnerResolver, ProcessTracer, build_demo_claims},
    collector::CollectorConfig,
    config::{Config, ConfigSources},
    health::CardStore,
    state::StateDirectory,
};

/// The loaded configuration, and whether the GPUs are real or simulated.
pub(crate) struct AppContext {
    pub(crate) sources: ConfigSources,
    /// The text from which `config` was parsed.
    pub(crate) config_text: String,
    pub(crate) config: Config,
    /// The number of simulated GPUs that replace the real ones, with `--demo`.
    pub(crate) demo_gpu_count: Option<u32>,
}

impl AppContext {
    /// Selects the backends and opens `state_dir`. Simulated GPUs never use the real `state_dir`.
    pub(crate) fn build_collector_config(
        &self,
        open_state_directory: fn(&Path) -> anyhow::Result<StateDirectory>,
    ) -> anyhow::Result<CollectorConfig> {
        let config = &self.config;
        let (backends, state_directory, owner_resolver): (_, _, Arc<dyn OwnerResolver>) =
            match self.demo_gpu_count {
                Some(count) => {
                    (vec![Arc::new(sim::DemoBackend::new(count)) as _], None, Arc::new(DemoOwners))
                }
                None => {
                    let cgroup_resolver = CgroupResolver {
                        procfs: config.procfs.clone(),
                        sysfs: config.sysfs.clone(),
                        container_log_directory: config.workloads.container_logs.clone(),
                        owners_by_container_id: Default::default(),
                    };
                    (
                        gpuwarden_backends::create_hardware_backends(
                            &config.nvidia.library,
                            &config.sysfs,
                            &config.procfs,
                        ),
                        Some(open_state_directory(&config.state_dir)?),
                        Arc::new(cgroup_resolver),
                    )
                }
            };
        let process_tracer = ProcessTracer {
            owner_resolver,
            has_process_series: config.workloads.max_processes > 0,
            system_namespaces: config.workloads.system_namespaces.clone(),
        };
        let claims = state_directory.as_ref().map_or_default(StateDirectory::load_claims);
        Ok(CollectorConfig {
            backends,
            timing: config.poll.clone(),
            sysfs: config.sysfs.clone(),
            card_store: state_directory
                .as_ref()
                .and_then(|state| CardStore::open(&config.data_dir, state).ok()),
            health_overrides: config.health.overrides.clone(),
            has_admin_capability: has_admin_capability(&config.procfs),
            state_directory,
            process_tracer,
            claims: self.demo_gpu_count.map_or(claims, build_demo_claims),
            max_process_count: config.workloads.max_processes,
            kernel_log_path: self
                .demo_gpu_count
                .is_none()
                .then(|| config.health.kernel_log.clone()),
            expected_gpu_count: config.health.expect_gpus,
            is_service: false,
            slow_groups: ReadingGroup::VARIANTS,
            exported_groups: enum_map::EnumMap::from_fn(|_| true),
            peak_power_window: None,
        })
    }
}

/// Returns `None` if `procfs` does not show this process.
fn has_admin_capability(procfs: &Path) -> Option<bool> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = std::fs::read_to_string(procfs.join("self/status")).unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    mask.map(|mask| mask & CAP_SYS_ADMIN != 0)
}
