//! Gets the snapshot for a read-only command, from the running service or a temporary collector.

use std::{sync::Arc, time::Duration};

use gpuwarden_enforcer::{EnforcerCommand, EnforcerTask, Mode, Policy};

use crate::{
    accounting::{DeviceAssignment, DeviceClaims},
    collector::{Collector, CollectorConfig, RefreshClient},
    config::WorkloadsConfig,
    kubernetes::KubeletClient,
    log,
    service::{AppContext, local_client},
    snapshot::Snapshot,
    state::StateDirectory,
};

/// Timeout for a kubelet query, and for a refresh of the readings.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Which data a command reads.
#[derive(Clone, Copy)]
pub(crate) enum DetailLevel {
    /// The GPU identities, their settings and the fast group of readings.
    Basic,
    /// `Basic`, plus the slow groups. A running service is not made to refresh them.
    Health,
    /// `Health`, plus each GPU's allocations, all refreshed.
    Full,
}

/// Queries the running service, preferring the enforcing one and merging their faults if there are several. Polls the GPUs
/// directly if no service responds.
pub(crate) struct SnapshotSource<'a> {
    context: &'a AppContext,
    detail_level: DetailLevel,
    /// Started by the first call of `poll_devices`.
    collector: Option<Arc<Collector>>,
}

impl<'a> SnapshotSource<'a> {
    pub(crate) fn new(context: &'a AppContext, detail_level: DetailLevel) -> Self {
        Self { context, detail_level, collector: None }
    }

    pub(crate) fn get_snapshot(&mut self) -> anyhow::Result<Snapshot> {
        if self.context.demo_gpu_count.is_some() {
            return self.poll_devices();
        }
        let state_directory = StateDirectory::open_read_only(&self.context.config.state_dir)?;
        let mut replies = Vec::new();
        let query = match self.detail_level {
            DetailLevel::Basic | DetailLevel::Health => local_client::query_devices,
            DetailLevel::Full => local_client::query_snapshots,
        };
        for reply in query(&state_directory) {
            match reply {
                Ok(reply) if reply.snapshot.devices.is_ready => replies.push(reply),
                Ok(_) => {}
                Err(error) => log::print_message(&format!("{error:#}")),
            }
        }
        replies.sort_by_key(|reply| {
            let snapshot = &reply.snapshot;
            (
                reply.is_enforcing,
                snapshot.devices.get_not_ready_reason().is_none(),
                !snapshot.service.is_standby,
            )
        });
        let Some(mut reply) = replies.pop() else { return self.poll_devices() };
        // Only one of the services may be able to read the kernel log.
        for other in &replies {
            reply.snapshot.faults.merge_faults(&other.snapshot.faults);
        }
        // Driver handles in this process would defeat a `detach` of that service.
        if let Some(collector) = &self.collector {
            collector.set_detached(true);
        }
        Ok(reply.snapshot)
    }

    /// Polls the GPUs directly. The drivers stay closed while the node is detached, as for a reset.
    pub(crate) fn poll_devices(&mut self) -> anyhow::Result<Snapshot> {
        let config = build_collector_config(self.context, self.detail_level)?;
        let is_detached = config.state_directory.as_ref().is_some_and(StateDirectory::is_detached);
        let Some(collector) = &self.collector else {
            return Ok(self
                .collector
                .insert(start_collector(self.context, config, Mode::Off, is_detached)?)
                .store
                .take_snapshot());
        };
        collector.update_claims(|claims| *claims = config.claims);
        collector.set_detached(is_detached);
        collector.refresh_readings_blocking(QUERY_TIMEOUT);
        Ok(collector.take_current_snapshot(RefreshClient::Command))
    }
}

pub(crate) fn query_or_poll_snapshot(
    context: &AppContext,
    detail_level: DetailLevel,
) -> anyhow::Result<Snapshot> {
    SnapshotSource::new(context, detail_level).get_snapshot()
}

/// Polls every GPU once. Writes neither to a GPU nor to `state_dir`.
pub(crate) fn poll_devices_once(
    context: &AppContext,
    mode: Mode,
    detail_level: DetailLevel,
) -> anyhow::Result<Snapshot> {
    let config =
        CollectorConfig { expected_gpu_count: 0, ..build_collector_config(context, detail_level)? };
    Ok(start_collector(context, config, mode, false)?.store.take_snapshot())
}

fn build_collector_config(
    context: &AppContext,
    detail_level: DetailLevel,
) -> anyhow::Result<CollectorConfig> {
    let config = context.build_collector_config(StateDirectory::open_read_only)?;
    Ok(match detail_level {
        DetailLevel::Basic => CollectorConfig { slow_groups: &[], ..config },
        DetailLevel::Health => config,
        DetailLevel::Full => CollectorConfig { claims: load_claims(context, &config), ..config },
    })
}

fn start_collector(
    context: &AppContext,
    config: CollectorConfig,
    mode: Mode,
    is_detached: bool,
) -> anyhow::Result<Arc<Collector>> {
    let policy = Policy { mode, ..context.config.enforce.clone() };
    let has_workload_rules = policy.rules.iter().any(|rule| rule.selector.has_workload_condition());
    let command = EnforcerCommand { policy: Arc::new(policy), task: EnforcerTask::Monitor };
    let collector = Collector::start_threads(config, command.clone(), is_detached, false)?;
    collector.wait_until_ready();
    // The first poll precedes allocation resolution, which rules with workload conditions need, and
    // the other GPUs' limits, which caps need.
    if has_workload_rules || !command.policy.power_caps.is_empty() {
        let policy = Policy::clone(&command.policy)
            .with_node_limits(&collector.get_target_inputs())
            .with_divided_totals(&collector.get_power_states());
        collector.set_command(EnforcerCommand { policy: Arc::new(policy), ..command });
        collector.refresh_readings_blocking(QUERY_TIMEOUT);
    }
    Ok(collector)
}

/// Loads the current pod and job claims, as far as the caller's permissions allow.
pub(crate) fn load_claims(context: &AppContext, config: &CollectorConfig) -> DeviceClaims {
    let Some(state_directory) = &config.state_directory else { return config.claims.clone() };
    DeviceClaims {
        assignments: query_kubelet(&context.config.workloads),
        are_pods_assumed: matches!(context.config.workloads.kubelet_socket.try_exists(), Ok(false)),
        ..state_directory.load_claims()
    }
}

fn query_kubelet(config: &WorkloadsConfig) -> Option<Vec<DeviceAssignment>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
    let mut client = KubeletClient::new(config);
    let reply = runtime
        .block_on(async { tokio::time::timeout(QUERY_TIMEOUT, client.fetch_assignments()).await });
    Some(reply.ok()?.ok()?.assignments)
}
