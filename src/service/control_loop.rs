//! The thread that periodically checks the config files, the node lock, detach requests, Slurm's
//! job files and the local socket. It never calls a driver.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender},
    },
    time::{Duration, Instant},
};

use anyhow::bail;
use gpuwarden_device::Vendor;
use gpuwarden_enforcer::{EnforcementCoordinator, EnforcerTask, Mode};
use parking_lot::Mutex;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

use super::{
    AppContext, abort, local_server::LocalServer, reload::ConfigReloader, succession::Succession,
    summary_logger::SummaryLogger,
};
use crate::{
    collector::Collector,
    http::HttpState,
    metrics::{count_descriptors, read_job_mapping, read_resident_bytes},
    slurm::job_tracker::JobMonitor,
    snapshot::BackendState,
    state::StateDirectory,
    time::read_timestamp,
};

/// The loop runs every `poll.interval`, clamped to this range.
const MIN_LOOP_INTERVAL: Duration = Duration::from_millis(20);
const MAX_LOOP_INTERVAL: Duration = Duration::from_secs(1);
/// Multiplies the loop interval while the service only monitors and has no pending work.
const IDLE_INTERVAL_FACTOR: u32 = 10;

pub(crate) enum ControlRequest {
    /// SIGHUP.
    Reload,
    /// A command may have changed `state_dir`. The sender acknowledges that it has been reread.
    Rescan(oneshot::Sender<()>),
}

pub(crate) struct ControlLoop {
    collector: Arc<Collector>,
    reloader: ConfigReloader,
    /// Shared with `exit::shut_down`.
    coordinator: Arc<Mutex<EnforcementCoordinator>>,
    /// True while a previous service's restore is pending and this one does not hold the node lock.
    has_pending_restore: bool,
    has_mode_flag: bool,
    succession: Succession,
    job_monitor: JobMonitor,
    job_mapping_directory: Option<PathBuf>,
    summary_logger: Arc<SummaryLogger>,
    local_server: Option<LocalServer>,
    next_process_stats_time: Instant,
    /// When each vendor last had a GPU that was not down.
    last_up_times: BTreeMap<Vendor, Instant>,
}

impl ControlLoop {
    pub(crate) fn new(
        context: AppContext,
        collector: Arc<Collector>,
        http_state: Arc<HttpState>,
        coordinator: Arc<Mutex<EnforcementCoordinator>>,
        has_pending_restore: bool,
        request_sender: SyncSender<ControlRequest>,
        summary_logger: Arc<SummaryLogger>,
    ) -> Self {
        let local_server = collector.config.state_directory.clone().map(|state_directory| {
            LocalServer::new(
                state_directory,
                context.config.web.config_file.is_none(),
                collector.clone(),
                request_sender,
            )
        });
        let mut control_loop = Self {
            collector,
            has_mode_flag: context.sources.has_flag("enforce.mode"),
            job_monitor: JobMonitor::new(&context.config),
            job_mapping_directory: context.config.dcgm.job_mapping_dir.clone(),
            summary_logger,
            reloader: ConfigReloader::new(context, http_state),
            coordinator,
            has_pending_restore,
            succession: Succession::default(),
            local_server,
            next_process_stats_time: Instant::now(),
            last_up_times: BTreeMap::new(),
        };
        control_loop
            .succession
            .update_leases(&control_loop.collector, &control_loop.collector.get_control().command);
        control_loop.publish_service_status();
        control_loop
    }

    /// Never returns, since the node lock must stay held until the restore at exit completes.
    pub(crate) fn run_loop(
        mut self,
        request_receiver: &Receiver<ControlRequest>,
        error_sender: &UnboundedSender<anyhow::Error>,
    ) -> ! {
        let interval =
            self.collector.config.timing.interval.clamp(MIN_LOOP_INTERVAL, MAX_LOOP_INTERVAL);
        let mut next_tick_time = Instant::now() + interval;
        loop {
            let request = request_receiver
                .recv_timeout(next_tick_time.saturating_duration_since(Instant::now()))
                .ok();
            if Instant::now() >= next_tick_time {
                self.collector.expire_hung_calls();
                self.collector.store.update_health();
                self.summary_logger.log_ended_workloads(&self.collector);
                self.reload_config(false);
                if let Err(error) = self.check_liveness() {
                    let _ = error_sender.send(error);
                }
                // Commands and scrapes do not depend on this timer, so only enforcement needs the
                // short interval.
                let is_idle = self.collector.get_control().command.task == EnforcerTask::Monitor
                    && self.reloader.is_up_to_date()
                    && self.job_mapping_directory.is_none()
                    && !self.collector.get_control().is_standby;
                next_tick_time = Instant::now()
                    + if is_idle { interval * IDLE_INTERVAL_FACTOR } else { interval };
            }
            if let Some(ControlRequest::Reload) = request {
                self.reload_config(true);
            }
            self.poll_state_directory();
            self.update_collector_control();
            self.publish_service_status();
            if let Some(ControlRequest::Rescan(ack_sender)) = request {
                self.collector.store.health_monitor.apply_command_files();
                let _ = ack_sender.send(());
            }
        }
    }

    fn reload_config(&mut self, is_forced: bool) {
        let collector = &self.collector;
        let apply_policy = |policy| {
            self.coordinator.lock().reload_policy(
                policy,
                &collector.get_target_inputs(),
                read_timestamp(),
            )
        };
        self.reloader.poll_config(is_forced, &collector.store, apply_policy);
    }

    fn poll_state_directory(&mut self) {
        let collector = &self.collector;
        let Some(state_directory) = &collector.config.state_directory else {
            return;
        };
        self.job_monitor.rescan_jobs(state_directory, collector);
        let own_socket = self.local_server.as_ref().and_then(LocalServer::get_socket);
        if collector.get_control().is_standby && !state_directory.has_older_service(own_socket) {
            tracing::info!("leaving standby: the older service has exited");
            collector.end_standby();
        }
    }

    fn update_collector_control(&mut self) {
        let collector = self.collector.clone();
        let mut coordinator = self.coordinator.lock();
        if collector.is_exiting() {
            return;
        }
        self.has_pending_restore = self.has_pending_restore
            && self
                .collector
                .config
                .state_directory
                .as_ref()
                .is_some_and(StateDirectory::has_pending_restore);
        if self.has_pending_restore {
            coordinator.resume_pending_restore(self.has_mode_flag);
        }
        let may_have_changes = collector.may_have_changes();
        if !coordinator.command().policy.power_caps.is_empty() {
            let gpus = collector.get_target_inputs();
            coordinator.update_caps(&gpus, &collector.get_power_states(), read_timestamp());
        }
        let command = if Succession::should_yield_lock(&collector, coordinator.command()) {
            coordinator.yield_lock()
        } else {
            coordinator.compute_next_command(may_have_changes)
        };
        // Invariant 3: the flag outlives a crash until the restore is complete or an enforcer has
        // taken over the changes.
        let is_restored = self.has_pending_restore && !may_have_changes;
        if let Some(state_directory) = &collector.config.state_directory
            && (is_restored || command.task == EnforcerTask::Enforce)
            && state_directory.has_pending_restore()
        {
            let _ = state_directory.set_pending_restore(false);
        }
        drop(coordinator);
        abort::set_restore_required(&command);
        self.succession.update_leases(&collector, &command);
        let is_detached =
            self.collector.config.state_directory.as_ref().is_some_and(StateDirectory::is_detached);
        let previous_control = collector.get_control();
        if is_detached != previous_control.is_detached {
            tracing::info!(
                "{}",
                if is_detached {
                    "detaching from the drivers"
                } else {
                    "reattaching to the drivers"
                }
            );
        }
        if command != previous_control.command {
            collector.set_command(command);
        }
        if is_detached != previous_control.is_detached {
            collector.set_detached(is_detached);
        }
    }

    /// Returns the 1-based numbers of the rules that match no GPU, if every GPU has been identified.
    fn find_unmatched_rules(&self) -> Vec<usize> {
        let policy = self.collector.get_control().command.policy;
        let gpus = self.collector.get_target_inputs();
        let gpu_count = self.collector.store.with_devices(|devices| devices.gpus.len());
        let are_all_identified =
            gpus.len() >= gpu_count.max(1) && gpus.iter().all(|gpu| !gpu.limits.is_partial);
        if policy.mode == Mode::Off || !are_all_identified {
            return Vec::new();
        }
        let identities: Vec<_> = gpus.iter().map(|inputs| &*inputs.gpu).collect();
        policy.find_unmatched_rules(&identities)
    }

    fn publish_service_status(&mut self) {
        if let Some(local_server) = &mut self.local_server {
            local_server.ensure_listening();
        }
        let are_process_stats_due = Instant::now() >= self.next_process_stats_time;
        let process_stats =
            are_process_stats_due.then(|| (read_resident_bytes(), count_descriptors()));
        if are_process_stats_due {
            self.next_process_stats_time =
                Instant::now() + self.collector.config.timing.slow_interval;
        }
        let unmatched_rule_numbers = self.find_unmatched_rules();
        let job_mapping = self.job_mapping_directory.as_deref().map_or_default(read_job_mapping);
        // This also invalidates the cached responses, when no GPU is being polled.
        self.collector.store.update_service(|service| {
            for rule in unmatched_rule_numbers
                .iter()
                .filter(|number| !service.unmatched_rule_numbers.contains(number))
            {
                tracing::warn!(rule, "a rule in enforce.rules matches no GPU on this node");
            }
            service.unmatched_rule_numbers = unmatched_rule_numbers;
            service.job_mapping = job_mapping.into();
            service.config_error = self.reloader.get_error();
            if let Some(process_stats) = process_stats {
                (service.resident_bytes, service.descriptor_count) = process_stats;
            }
        });
    }

    /// Fails if a vendor has had no GPU up for `poll.exit_after_down`, whether its driver cannot be
    /// opened, or is open and no GPU responds.
    fn check_liveness(&mut self) -> anyhow::Result<()> {
        let Some(exit_after_down) = self.collector.config.timing.exit_after_down else {
            return Ok(());
        };
        let now = Instant::now();
        self.collector.store.with_devices(|devices| {
            if devices.is_detached {
                self.last_up_times.clear();
            } else {
                let up_gpus = devices.gpus.values().filter(|gpu| !gpu.is_down());
                self.last_up_times.extend(up_gpus.map(|gpu| (gpu.identity.vendor, now)));
                // A container that started before the driver loaded must restart to get the GPUs.
                for (vendor, state) in &devices.backends {
                    if matches!(state, BackendState::Down(_)) {
                        self.last_up_times.entry(*vendor).or_insert(now);
                    }
                }
            }
        });
        if let Some((vendor, _)) = self
            .last_up_times
            .iter()
            .find(|(_, last_up_time)| now - **last_up_time > exit_after_down)
        {
            bail!(
                "every {vendor} GPU has been down for over {}",
                humantime::format_duration(exit_after_down)
            );
        }
        Ok(())
    }
}
