//! Opens one vendor's driver, runs a worker for each of its GPUs, and reopens it after a failure.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use gpuwarden_device::{Backend, DriverSession, Error, ExponentialBackoff, Vendor};

use super::{
    CallTarget, Collector, StartupGuard,
    worker::{OpenDriver, Worker},
};
use crate::snapshot::{BackendState, DeviceInventory, DeviceTable};

/// The timeout for joining a closing session's workers. A worker that is still in a call is
/// skipped.
const JOIN_TIMEOUT: Duration = Duration::from_millis(500);
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Supervisor {
    collector: Arc<Collector>,
    backend: Arc<dyn Backend>,
    vendor: Vendor,
    startup_guard: Option<Arc<StartupGuard>>,
    /// Kept until its failure has been reported, since closing it can hang too.
    session: Option<Arc<dyn DriverSession>>,
    /// By slot. A slot gets no new worker until its previous one exits, which bounds the thread
    /// count.
    workers: BTreeMap<u32, JoinHandle<()>>,
}

impl Supervisor {
    pub(crate) fn new(
        collector: Arc<Collector>,
        backend: Arc<dyn Backend>,
        startup_guard: Arc<StartupGuard>,
    ) -> Self {
        Self {
            collector,
            vendor: backend.get_vendor(),
            backend,
            startup_guard: Some(startup_guard),
            session: None,
            workers: BTreeMap::new(),
        }
    }

    pub(crate) fn run_loop(mut self) {
        let collector = self.collector.clone();
        let slow_interval = collector.config.timing.slow_interval;
        let max_delay = slow_interval * 3;
        let mut backoff = ExponentialBackoff::default();
        loop {
            let control = collector.get_control();
            if control.is_detached {
                self.wait_while_detached();
                backoff = ExponentialBackoff::default();
                continue;
            }
            let open_time = Instant::now();
            let result = self.run_session();
            let has_gpus = collector.store.mark_gpus_not_enumerated(self.vendor);
            if let Err(error) = &result {
                self.report_failure(error.clone(), has_gpus);
            }
            self.join_workers();
            let session = self.session.take();
            self.call_driver(|| drop(session));
            if result.is_err() {
                self.startup_guard = None;
                if open_time.elapsed() > max_delay {
                    backoff = ExponentialBackoff::default();
                }
                let delay = (slow_interval / 10 * backoff.record_failure(2)).min(max_delay);
                // A new task, such as a restore, does not wait for the back-off.
                let deadline = Instant::now() + collector.get_control().limit_retry_delay(delay);
                collector.wait_for_control(deadline, |current| {
                    current.is_detached || current.command.task != control.command.task
                });
            }
        }
    }

    fn call_driver<T>(&self, call: impl FnOnce() -> T) -> T {
        self.collector.watchdog.run_call(CallTarget::Driver(self.vendor), call).0
    }

    /// Runs one session, until it fails or is to be closed.
    fn run_session(&mut self) -> Result<(), Error> {
        let session = self.call_driver(|| self.backend.open())?;
        self.session = Some(session.clone());
        let gpu_count = self.call_driver(|| session.count_devices())?;
        if gpu_count == 0 {
            return Err(Error::DriverUnavailable("the driver lists no GPUs".into()));
        }
        tracing::info!(backend = %self.vendor, gpus = gpu_count, "the driver is open");
        // Invariant 1: a driver that was down stays so until a GPU responds, or no alert would fire.
        let store = &self.collector.store;
        if !store.with_devices(|devices| {
            matches!(devices.backends.get(&self.vendor), Some(BackendState::Down(_)))
        }) {
            store.mark_backend_up(self.vendor);
        }
        self.update_inventory(gpu_count);
        let driver = Arc::new(OpenDriver::new(session, self.vendor, gpu_count));
        let result = self.supervise_workers(&driver);
        let result = driver.end_result.get_or_init(|| result).clone();
        self.collector.wake_threads();
        result
    }

    /// Returns `Ok` for a detach, and when every GPU is failing: reopening the driver may help
    /// then, but it is the GPUs that are down.
    fn supervise_workers(&mut self, driver: &Arc<OpenDriver>) -> Result<(), Error> {
        let collector = self.collector.clone();
        let store = &collector.store;
        let mut were_all_failing = false;
        let mut is_inventory_incomplete = true;
        loop {
            self.spawn_workers(driver)?;
            let deadline = Instant::now() + collector.config.timing.slow_interval;
            if collector.wait_for_control(deadline, |control| driver.should_close(control)) {
                return Ok(());
            }
            if self.call_driver(|| driver.session.count_devices())? != driver.count_gpus() {
                return Err(Error::DriverUnavailable("the driver's GPU count has changed".into()));
            }
            // Scanning the bus is slow, so it is repeated only while a GPU is unidentified or down.
            if is_inventory_incomplete || store.with_devices(DeviceTable::has_down_gpu) {
                self.update_inventory(driver.count_gpus());
                store.update_missing_gpus();
            }
            is_inventory_incomplete =
                !store.with_devices(|devices| devices.are_all_gpus_identified(self.vendor));
            if were_all_failing && driver.are_all_gpus_failing() {
                return Ok(());
            }
            were_all_failing = driver.are_all_gpus_failing();
        }
    }

    fn update_inventory(&self, enumerated_count: u32) {
        let bus_devices = self.backend.list_bus_devices();
        self.collector.store.update_devices(|devices| {
            let inventory = devices.inventories.entry(self.vendor).or_default();
            *inventory = DeviceInventory {
                enumerated_count,
                max_enumerated_count: inventory.max_enumerated_count.max(enumerated_count),
                bus_devices,
            };
        });
    }

    fn spawn_workers(&mut self, driver: &Arc<OpenDriver>) -> Result<(), Error> {
        self.workers.retain(|_, worker| !worker.is_finished());
        for slot in 0..driver.count_gpus() {
            if let Entry::Vacant(entry) = self.workers.entry(slot) {
                let worker = Worker::new(
                    self.collector.clone(),
                    driver.clone(),
                    slot,
                    self.startup_guard.clone(),
                );
                let spawn_result = thread::Builder::new()
                    .name(format!("{}-{slot}", self.vendor))
                    .spawn(move || worker.run_loop());
                entry.insert(spawn_result.map_err(|error| {
                    Error::Other(format!("cannot spawn the worker thread for GPU {slot}: {error}"))
                })?);
            }
        }
        self.startup_guard = None;
        Ok(())
    }

    /// Joins the workers that exit within the timeout. The driver library must unload for an
    /// upgrade, and cannot until its last worker exits.
    fn join_workers(&mut self) {
        let deadline = Instant::now() + JOIN_TIMEOUT + self.collector.config.get_event_timeout();
        while self.workers.values().any(|worker| !worker.is_finished()) && Instant::now() < deadline
        {
            thread::sleep(JOIN_POLL_INTERVAL);
        }
        let workers = std::mem::take(&mut self.workers).into_iter();
        let (finished_workers, hung_workers): (BTreeMap<_, _>, _) =
            workers.partition(|(_, worker)| worker.is_finished());
        self.workers = hung_workers;
        for worker in finished_workers.into_values() {
            let _ = worker.join();
        }
    }

    fn report_failure(&self, error: Error, has_gpus: bool) {
        let store = &self.collector.store;
        match error {
            Error::Absent(reason) if !has_gpus => {
                store.update_devices(|devices| {
                    devices.backends.insert(self.vendor, BackendState::Absent(reason))
                });
            }
            error => store.mark_backend_down(self.vendor, error.to_string()),
        }
    }

    fn wait_while_detached(&mut self) {
        self.startup_guard = None;
        let is_closed = self.workers.is_empty();
        self.collector.store.update_devices(|devices| {
            if !matches!(devices.backends.get(&self.vendor), Some(BackendState::Absent(_))) {
                devices.backends.insert(self.vendor, BackendState::Detached { is_closed });
            }
        });
        if is_closed {
            let deadline = Instant::now() + Duration::from_hours(1);
            self.collector.wait_for_control(deadline, |control| !control.is_detached);
        }
        self.join_workers();
    }
}
