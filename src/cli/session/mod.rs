//! Synchronous GPU access for `run`, `selftest`, `restore` and `diagnose`.
//!
//! A [`Discovery`] lists the node's GPUs once. The command then opens a [`GpuSession`] for each GPU
//! that it selects, and calls that synchronously.

mod gpu;
mod open_gpu;

use std::{sync::Arc, thread};

use anyhow::ensure;
pub(crate) use gpu::{ExecutionResult, GpuSample, GpuSession};
use gpuwarden_device::{GpuIdentity, ReadingGroup};
use gpuwarden_enforcer::{EnforcerCommand, EnforcerTask, Mode, Policy, PowerState, TargetInputs};

use crate::{
    collector::{Collector, CollectorConfig, Watchdog},
    service::AppContext,
    snapshot::Snapshot,
    state::StateDirectory,
};

/// Whether a command intends to write to GPUs and to `state_dir`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AccessMode {
    Read,
    /// Equivalent to `Read` if `enforce.mode` is `dry-run`.
    Write,
}

/// The node's GPUs at the start of a command, including those that are down or missing.
pub(crate) struct Discovery {
    pub(crate) snapshot: Snapshot,
    /// The limits and settings of each GPU that could be read.
    pub(crate) target_inputs: Vec<Arc<TargetInputs>>,
    pub(crate) power_states: Vec<PowerState>,
    /// The configuration that each session is opened with.
    pub(crate) config: CollectorConfig,
    /// Keeps the drivers loaded until the sessions have opened them too.
    collector: Arc<Collector>,
}

impl Discovery {
    /// Polls every GPU once, without writing. Fails if there is none.
    pub(crate) fn discover_gpus(context: &AppContext, access: AccessMode) -> anyhow::Result<Self> {
        let can_write = access == AccessMode::Write && context.config.enforce.mode != Mode::DryRun;
        let config = context.build_collector_config(if can_write {
            StateDirectory::open
        } else {
            StateDirectory::open_read_only
        })?;
        let read_only_config = CollectorConfig {
            state_directory: config.state_directory.as_ref().map(StateDirectory::to_read_only),
            slow_groups: &[ReadingGroup::Modes, ReadingGroup::Workloads],
            kernel_log_path: None,
            expected_gpu_count: 0,
            ..config.clone()
        };
        let collector = Collector::start_threads(
            read_only_config,
            build_enforcer_command(context, EnforcerTask::ReadOnly),
            false,
            false,
        )?;
        collector.wait_until_ready();
        let snapshot = collector.store.take_snapshot();
        snapshot.devices.ensure_gpus()?;
        Ok(Self {
            snapshot,
            target_inputs: collector.get_target_inputs(),
            power_states: collector.get_power_states(),
            config,
            collector,
        })
    }

    /// Opens a session for each of `gpus`, and closes the handles that the discovery used.
    pub(crate) fn open_sessions(&self, gpus: &[Arc<GpuIdentity>]) -> Vec<GpuSession> {
        let watchdog = Arc::new(Watchdog::new(self.config.timing.hang_timeout));
        let devices = &self.snapshot.devices;
        let mut sessions: Vec<_> = gpus
            .iter()
            .map(|gpu| GpuSession::new(gpu.clone(), &self.config, watchdog.clone()))
            .collect();
        map_in_parallel(&mut sessions, |session| {
            // A GPU that is down or suspended is opened only by a call that needs it.
            if devices.gpus[session.identity.get_key().as_str()].enforcement_report.is_some() {
                session.execute_command(&EnforcerCommand {
                    task: EnforcerTask::ReadOnly,
                    ..EnforcerCommand::default()
                });
            }
        });
        self.collector.set_detached(true);
        sessions
    }
}

/// Builds the enforcer command for `task`. CLI commands ignore `enforce.rules`, so the policy is
/// empty, and keeps `enforce.mode` only if that is `dry-run`.
pub(crate) fn build_enforcer_command(context: &AppContext, task: EnforcerTask) -> EnforcerCommand {
    let mode = if context.config.enforce.mode == Mode::DryRun { Mode::DryRun } else { Mode::Off };
    EnforcerCommand { policy: Arc::new(Policy { mode, ..Policy::default() }), task }
}

/// Calls `function` for each item on a thread of its own, so that no GPU delays another.
pub(crate) fn map_in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    function: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let function = &function;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || function(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a session thread panicked"))
            .collect()
    })
}

/// Executes `command` on every GPU. The error names each GPU on which it failed.
pub(crate) fn execute_on_all(
    sessions: &mut [GpuSession],
    command: &EnforcerCommand,
) -> anyhow::Result<()> {
    let results = map_in_parallel(sessions, |session| {
        let reason = session.execute_command(command).failure_reason?;
        Some(format!("{}: {reason}", session.identity))
    });
    let failures: Vec<_> = results.into_iter().flatten().collect();
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(())
}
