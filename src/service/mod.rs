//! The long-running service: connects the collector to the HTTP server, and runs until a
//! termination signal or a fatal error.

mod abort;
mod context;
mod control_loop;
mod exit;
pub(crate) mod local_client;
mod local_server;
mod reload;
mod succession;
mod summary;
mod summary_logger;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::ensure;
pub(crate) use context::AppContext;
use control_loop::{ControlLoop, ControlRequest};
use exit::ExitMode;
use gpuwarden_enforcer::{EnforcementCoordinator, Mode, NodeLock, Policy};
use parking_lot::Mutex;
pub(crate) use summary::SummaryLog;
use tokio::{
    runtime::Handle,
    signal::unix::{SignalKind, signal},
};

use crate::{
    collector::{Collector, CollectorConfig},
    config::Config,
    health::CardStore,
    http,
    http::{HttpState, WebSecurity},
    kubernetes::pod_watcher::PodWatcher,
    metrics::{
        FieldStatus, MetricsEncoder,
        otlp::{self, OtlpSettings},
    },
    snapshot::{DeviceTable, KubeletStatus},
    state::{EnforcerLock, NoopLock, StateDirectory},
};

const CONTROL_QUEUE_CAPACITY: usize = 4;
/// The timeout for the last energy read at exit, which closes the usage intervals.
const FINAL_USAGE_TIMEOUT: Duration = Duration::from_millis(500);

/// The main thread serves HTTP and signals, and neither reads a file nor writes the log.
pub(crate) fn run_service(context: AppContext) -> anyhow::Result<()> {
    let config = context.config.clone();
    let encoder = Arc::new(MetricsEncoder::new(&config)?);
    let otlp_settings = OtlpSettings::from_config(&config.otlp)?;
    let mut collector_config = CollectorConfig {
        is_service: true,
        exported_groups: encoder.selection.get_needed_groups(),
        peak_power_window: config.metrics.peak_power_window,
        ..context.build_collector_config(StateDirectory::open)?
    };
    collector_config.claims.is_kubelet_pending = context.demo_gpu_count.is_none();
    let should_watch_pods = config.needs_pod_watch() && context.demo_gpu_count.is_none();
    collector_config.claims.is_pod_list_pending = should_watch_pods;
    let is_standby = config.standby
        && collector_config
            .state_directory
            .as_ref()
            .is_some_and(|state_directory| state_directory.has_older_service(None));
    let node_name = std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
    let should_maintain_condition =
        config.health.node_condition && context.demo_gpu_count.is_none();
    ensure!(
        !should_maintain_condition || node_name.is_some(),
        "health.node_condition requires the NODE_NAME environment variable"
    );
    ensure!(
        !should_watch_pods || node_name.is_some(),
        "pod labels, pod UIDs and workloads.hami require the NODE_NAME environment variable"
    );
    let security = WebSecurity::load_config(config.web.config_file.as_deref())?;
    security.get_config().get_warning().inspect(|warning| tracing::warn!("{warning}"));
    let listener = http::bind_listener(&config.listen)?;
    // One thread is enough to serve cached responses, and has the lowest wake-up cost.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let runtime_guard = runtime.enter();

    // Install the signal handlers before the first write, so that no signal can terminate the
    // process without a restore.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut quit = signal(SignalKind::quit())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut restart = signal(SignalKind::user_defined2())?;
    let scheme = if security.get_config().tls_acceptor.is_some() { "https" } else { "http" };
    let mode =
        Some(config.enforce.mode).filter(|mode| *mode != Mode::Off).map(tracing::field::display);
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        enforce = mode,
        "listening on {scheme}://{}",
        listener.local_addr()?
    );
    encoder.selection.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let listener = tokio::net::TcpListener::from_std(listener)?;
    if let Some(state_directory) = &collector_config.state_directory
        && let Err(error) = CardStore::open(&config.data_dir, state_directory)
    {
        tracing::warn!("faults are not kept across reboots: {error:#}");
    }

    let lock: Box<dyn NodeLock> = match &collector_config.state_directory {
        Some(state_directory) => Box::new(EnforcerLock::new(state_directory.clone())),
        None => Box::new(NoopLock),
    };
    let mut coordinator = EnforcementCoordinator::new(config.enforce.clone(), lock);
    let has_pending_restore = !context.sources.is_read_only
        && collector_config
            .state_directory
            .as_ref()
            .is_some_and(|state| should_resume_restore(state, &config.enforce));
    if has_pending_restore {
        coordinator.resume_pending_restore(context.sources.has_flag("enforce.mode"));
    }
    let is_detached =
        collector_config.state_directory.as_ref().is_some_and(StateDirectory::is_detached);
    let command = coordinator.compute_next_command(true);
    if collector_config.state_directory.is_some() {
        abort::set_restore_required(&command);
        abort::register_abort_handler(&config)?;
    }
    let collector = Collector::start_threads(collector_config, command, is_detached, is_standby)?;
    let http_state =
        Arc::new(HttpState::new(&config, collector.clone(), security, encoder.clone()));
    runtime.spawn(http::serve_http(listener, http_state.clone(), config.web.clone()));

    let (request_sender, request_receiver) = mpsc::sync_channel(CONTROL_QUEUE_CAPACITY);
    let (error_sender, mut error_receiver) = tokio::sync::mpsc::unbounded_channel();
    let demo_gpu_count = context.demo_gpu_count;
    let coordinator = Arc::new(Mutex::new(coordinator));
    let summary_logger = Arc::<summary_logger::SummaryLogger>::default();
    let control_loop = ControlLoop::new(
        context,
        collector.clone(),
        http_state,
        coordinator.clone(),
        has_pending_restore,
        request_sender.clone(),
        summary_logger.clone(),
    );
    let serve = async {
        thread::Builder::new()
            .name("control-loop".into())
            .spawn(move || control_loop.run_loop(&request_receiver, &error_sender))?;
        if should_watch_pods && let Some(name) = &node_name {
            let watcher = PodWatcher::new(collector.clone(), &config, name)?;
            thread::Builder::new().name("pod-watcher".into()).spawn(move || watcher.run_loop())?;
        }
        if should_maintain_condition && let Some(name) = node_name {
            let collector = collector.clone();
            let credentials_directory = config.health.credentials_dir.clone();
            thread::Builder::new().name("node-condition".into()).spawn(move || {
                crate::kubernetes::node_condition::maintain_condition(
                    &collector,
                    &name,
                    &credentials_directory,
                )
            })?;
        }
        if let Some(settings) = otlp_settings {
            let collector = collector.clone();
            let encoder = encoder.clone();
            thread::Builder::new()
                .name("otlp".into())
                .spawn(move || otlp::push_periodically(&collector, &encoder, &settings))?;
        }
        spawn_attribution_thread(collector.clone(), encoder, config, demo_gpu_count)?;
        loop {
            tokio::select! {
                _ = hangup.recv() => drop(request_sender.try_send(ControlRequest::Reload)),
                Some(error) = error_receiver.recv() => return Err(error),
                _ = terminate.recv() => return Ok(ExitMode::Stop),
                _ = interrupt.recv() => return Ok(ExitMode::Stop),
                _ = restart.recv() => return Ok(ExitMode::Restart),
                _ = quit.recv() => return Ok(ExitMode::Stop),
            }
        }
    };
    let exit_result = runtime.block_on(serve);
    tracing::info!("stopping");
    // Close every client connection, so that the restore has free file descriptors.
    drop(runtime_guard);
    runtime.shutdown_background();

    let shutdown_result =
        exit::shut_down(&collector, &coordinator, *exit_result.as_ref().unwrap_or(&ExitMode::Stop));
    collector.close_usage_intervals(FINAL_USAGE_TIMEOUT);
    summary_logger.log_ended_workloads(&collector);
    if let (Err(error), Err(_)) = (&exit_result, &shutdown_result) {
        tracing::error!("{error:#}");
    }
    shutdown_result.and(exit_result).map(drop)
}

fn spawn_attribution_thread(
    collector: Arc<Collector>,
    encoder: Arc<MetricsEncoder>,
    config: Config,
    demo_gpu_count: Option<u32>,
) -> std::io::Result<()> {
    let runtime = Handle::current();
    let run_attribution = move || {
        collector.wait_until_ready();
        if let Some(reason) = collector.store.with_devices(DeviceTable::get_no_gpus_reason) {
            tracing::warn!("{reason}");
        }
        for (line, field, status) in encoder.check_dcgm_fields(&collector.store.take_snapshot()) {
            if status != FieldStatus::Served {
                tracing::warn!(line, field, "a field in the counters file is {status}");
            }
        }
        match demo_gpu_count {
            Some(_) => collector
                .store
                .update_service(|service| service.kubelet_status = Some(KubeletStatus::Up)),
            None => crate::kubernetes::kubelet_poller::poll_kubelet(
                &collector,
                &config.workloads,
                &runtime,
            ),
        }
    };
    thread::Builder::new().name("attribution".into()).spawn(run_attribution).map(drop)
}

/// A stop leaves caps as a pending restore. A dry run of a policy with caps must not lift them.
fn should_resume_restore(state_directory: &StateDirectory, policy: &Policy) -> bool {
    let is_cap_dry_run = policy.mode == Mode::DryRun && !policy.power_caps.is_empty();
    let has_only_caps = || {
        let journals = state_directory.load_journals();
        journals.iter().all(|journal| journal.entries.is_empty() || journal.has_only_cap())
    };
    state_directory.has_pending_restore() && !(is_cap_dry_run && has_only_caps())
}
