//! Reads the GPUs, runs each one's enforcer, and publishes the results in a [`SnapshotStore`].
//!
//! A `supervisor` thread for each vendor opens the driver, and starts a `worker` thread for each
//! GPU. The worker runs the GPU's `actor`, which outlives both threads and every driver handle.
//! An actor polls when a client requests a `refresh`, when a timer of its `scheduler` expires, and
//! when its `control` inputs change. Read `actor.rs` first.

mod actor;
mod busy_time;
mod control;
mod device_handle;
mod enforcer_status;
mod kernel_log;
mod peak_power;
mod publish;
mod refresh;
mod runtime_pm;
mod scheduler;
mod supervisor;
mod watchdog;
mod work;
mod worker;

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use actor::GpuActor;
pub(crate) use control::CollectorControl;
pub(crate) use device_handle::DeviceHandle;
pub(crate) use enforcer_status::CommandOutcome;
use enum_map::EnumMap;
use gpuwarden_device::{Backend, GpuIdentity, ReadingGroup};
use gpuwarden_enforcer::{Enforcer, EnforcerCommand, JournalStore, MemoryStore};
use parking_lot::{Condvar, Mutex};
pub(crate) use refresh::{RefreshClient, SCRAPE_GROUPS};
pub(crate) use watchdog::{CallTarget, Watchdog};

use crate::{
    accounting::{DeviceClaims, ProcessTracer, ScrapeLog},
    config::PollConfig,
    health::{CardStore, Fault, HealthMonitor, HealthOverrides},
    snapshot::SnapshotStore,
    state::StateDirectory,
    timeline::Timeline,
};

/// The retry interval while a process is waiting for a restore or a pin.
pub(crate) const BLOCKING_RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// What a collector reads, and where it keeps its state.
#[derive(Clone)]
pub(crate) struct CollectorConfig {
    pub(crate) backends: Vec<Arc<dyn Backend>>,
    pub(crate) timing: PollConfig,
    pub(crate) sysfs: PathBuf,
    /// The directory that stores the journals. `None` keeps them in memory.
    pub(crate) state_directory: Option<StateDirectory>,
    pub(crate) card_store: Option<CardStore>,
    pub(crate) health_overrides: HealthOverrides,
    /// Whether the process has `CAP_SYS_ADMIN`, which NVML's setters and XID events in MIG mode need.
    pub(crate) has_admin_capability: Option<bool>,
    pub(crate) process_tracer: ProcessTracer,
    /// The initial value of [`CollectorControl::claims`].
    pub(crate) claims: DeviceClaims,
    pub(crate) kernel_log_path: Option<PathBuf>,
    pub(crate) expected_gpu_count: usize,
    pub(crate) max_process_count: usize,
    /// False for a command, which neither listens for events nor stores health or usage.
    pub(crate) is_service: bool,
    /// The slow groups that may be read. Most commands need few of them, or none.
    pub(crate) slow_groups: &'static [ReadingGroup],
    /// False for a group from which no exported metric is derived. It is read only as often as
    /// health and accounting need, or for a command.
    pub(crate) exported_groups: EnumMap<ReadingGroup, bool>,
    /// The window of `gpu_power_peak_watts`, or `None` if the power samples are not read.
    pub(crate) peak_power_window: Option<Duration>,
}

impl CollectorConfig {
    /// Creates the enforcer of one GPU, with its journal.
    pub(crate) fn create_enforcer(&self, gpu: &Arc<GpuIdentity>) -> Enforcer {
        let store: Box<dyn JournalStore> = match &self.state_directory {
            Some(state) => Box::new(state.get_gpu_directory(gpu)),
            None => Box::new(MemoryStore::default()),
        };
        Enforcer::new(gpu.clone(), store, self.timing.slow_interval, crate::time::read_timestamp())
    }

    /// The timeout of one wait for a GPU's events. Closing a driver can take as long.
    fn get_event_timeout(&self) -> Duration {
        (self.timing.interval * 3).min(Duration::from_secs(3))
    }
}

/// The state that the collector's threads and its clients share.
pub(crate) struct Collector {
    pub(crate) config: CollectorConfig,
    pub(crate) store: SnapshotStore,
    /// Lock this before any lock in `store`.
    shared_state: Mutex<SharedState>,
    /// Wakes the supervisors and workers.
    control_changed: Condvar,
    /// `poll_ended` wakes the threads that wait for the actors, and `poll_ended_async` the tasks.
    poll_ended: Condvar,
    poll_ended_async: tokio::sync::Notify,
    watchdog: Arc<Watchdog>,
    pub(crate) scrape_log: Mutex<ScrapeLog>,
    /// By GPU key. The worker that is attached to a GPU keeps its actor locked.
    actors: Mutex<HashMap<String, Arc<Mutex<GpuActor>>>>,
    start_time: Instant,
}

struct SharedState {
    control: CollectorControl,
    /// True once the service is exiting. Only `set_final_command` then changes the enforcers'
    /// command.
    is_exiting: bool,
    refresh_state: refresh::RefreshState,
    /// By GPU key.
    enforcers: BTreeMap<Arc<str>, enforcer_status::EnforcerStatus>,
}

/// Held by each thread until its first read. The collector is ready when the last clone is dropped.
struct StartupGuard(Arc<Collector>);

impl Drop for StartupGuard {
    fn drop(&mut self) {
        self.0.mark_ready();
    }
}

impl Collector {
    /// Starts the threads, which run until the process exits.
    pub(crate) fn start_threads(
        config: CollectorConfig,
        command: EnforcerCommand,
        is_detached: bool,
        is_standby: bool,
    ) -> std::io::Result<Arc<Self>> {
        let timing = &config.timing;
        let timeline = Arc::new(Mutex::new(Timeline::new()));
        let health_monitor = HealthMonitor::load_state(
            config.state_directory.clone(),
            config.card_store.clone(),
            config.health_overrides.clone(),
            config.is_service,
            timing.slow_interval,
            timeline.clone(),
        );
        let store = SnapshotStore::new(health_monitor, timeline);
        store.update_service(|service| {
            service.is_running = config.is_service;
            service.is_standby = is_standby;
        });
        store.update_devices(|devices| {
            devices.is_detached = is_detached;
            devices.expected_gpu_count = config.expected_gpu_count;
            devices.max_process_count = config.max_process_count;
        });
        let claims = Arc::new(config.claims.clone());
        let collector = Arc::new(Self {
            shared_state: Mutex::new(SharedState {
                control: CollectorControl {
                    command,
                    is_detached,
                    is_standby,
                    claims,
                    ..CollectorControl::default()
                },
                is_exiting: false,
                refresh_state: refresh::RefreshState::new(timing.interval),
                enforcers: BTreeMap::new(),
            }),
            control_changed: Condvar::new(),
            poll_ended: Condvar::new(),
            poll_ended_async: tokio::sync::Notify::new(),
            watchdog: Arc::new(Watchdog::new(timing.hang_timeout)),
            scrape_log: Mutex::new(ScrapeLog::new(timing.slow_interval)),
            actors: Mutex::default(),
            start_time: Instant::now(),
            store,
            config,
        });
        let guard = Arc::new(StartupGuard(collector.clone()));
        collector.start_log_reader(guard.clone())?;
        for backend in collector.config.backends.clone() {
            let name = backend.get_vendor().to_string();
            let supervisor = supervisor::Supervisor::new(collector.clone(), backend, guard.clone());
            thread::Builder::new().name(name).spawn(move || supervisor.run_loop())?;
        }
        Ok(collector)
    }

    fn get_actor(&self, gpu: &Arc<GpuIdentity>) -> Arc<Mutex<GpuActor>> {
        let create_actor = || Arc::new(Mutex::new(GpuActor::new(gpu.clone(), &self.config)));
        self.actors.lock().entry(gpu.get_key()).or_insert_with(create_actor).clone()
    }

    /// Returns when every GPU has been polled once, or that has timed out.
    pub(crate) fn wait_until_ready(&self) {
        // The margin lets the calls that began just after the start time out first.
        let deadline = self.start_time + self.config.timing.hang_timeout.mul_f64(1.1);
        let is_starting = |shared: &mut SharedState| shared.control.allocations.is_none();
        self.poll_ended.wait_while_until(&mut self.shared_state.lock(), is_starting, deadline);
        self.expire_hung_calls();
        self.mark_ready();
    }

    fn mark_ready(&self) {
        if !self.store.with_devices(|devices| devices.is_ready) {
            self.add_journaled_gpus();
            self.store.health_monitor.apply_command_files();
            self.store.update_missing_gpus();
            self.update_allocations(|_, devices| devices.is_ready = true);
        }
    }

    /// Marks as down each driver or GPU that has been in a call for `poll.hang_timeout`.
    pub(crate) fn expire_hung_calls(&self) {
        self.watchdog.expire_calls(|target| {
            self.mark_target_down(target, self.watchdog.describe_timeout(), Some(Fault::Hung))
        });
    }

    fn mark_target_down(&self, target: &CallTarget, reason: String, fault: Option<Fault>) {
        match target {
            CallTarget::Driver(vendor) => self.store.mark_backend_down(*vendor, reason),
            CallTarget::Gpu(identity) => self.store.mark_gpu_down(identity, reason, fault),
            CallTarget::Slot(vendor, index) => {
                let identity =
                    self.store.with_devices(|devices| devices.identify_slot(*vendor, *index));
                self.store.mark_gpu_down(&identity, reason, fault);
            }
        }
    }

    fn notify_poll_ended(&self) {
        self.poll_ended.notify_all();
        self.poll_ended_async.notify_waiters();
    }
}
