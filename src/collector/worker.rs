//! The thread for one slot of an open driver. It attaches to the GPU there, runs that GPU's actor,
//! and retries with back-off if the GPU fails.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Instant,
};

use gpuwarden_device::{
    DriverSession, Error, ExponentialBackoff, Result, Vendor, readings::RecoveryAction,
};

use super::{CallTarget, Collector, CollectorControl, DeviceHandle, StartupGuard};
use crate::health::{EventListener, Fault};

/// If this many listener threads have not stopped as requested, they are hung, and no more start.
const MAX_STOPPING_LISTENERS: usize = 16;

/// The state that the workers of one open driver share.
pub(crate) struct OpenDriver {
    pub(crate) session: Arc<dyn DriverSession>,
    vendor: Vendor,
    /// By slot: whether its GPU is failing.
    failing_slots: Vec<AtomicBool>,
    /// The session's result. Set by a worker that finds the driver unavailable, or else by the
    /// supervisor.
    pub(crate) end_result: OnceLock<Result<()>>,
}

impl OpenDriver {
    pub(crate) fn new(session: Arc<dyn DriverSession>, vendor: Vendor, gpu_count: u32) -> Self {
        let failing_slots = (0..gpu_count).map(|_| false.into()).collect();
        Self { session, vendor, failing_slots, end_result: OnceLock::new() }
    }

    pub(crate) fn count_gpus(&self) -> u32 {
        self.failing_slots.len() as u32
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.end_result.get().is_some()
    }

    pub(crate) fn should_close(&self, control: &CollectorControl) -> bool {
        control.is_detached || self.has_ended()
    }

    pub(crate) fn are_all_gpus_failing(&self) -> bool {
        self.failing_slots.iter().all(|is_failing| is_failing.load(Ordering::Relaxed))
    }
}

pub(crate) struct Worker {
    collector: Arc<Collector>,
    driver: Arc<OpenDriver>,
    slot: u32,
    startup_guard: Option<Arc<StartupGuard>>,
    /// `device` and `listener` are kept after a failure, to receive a lost GPU's last events.
    device: Option<DeviceHandle>,
    listener: Option<EventListener>,
    /// The listener threads of earlier handles.
    stopping_listeners: Vec<JoinHandle<()>>,
    backoff: ExponentialBackoff,
}

impl Worker {
    pub(crate) fn new(
        collector: Arc<Collector>,
        driver: Arc<OpenDriver>,
        slot: u32,
        startup_guard: Option<Arc<StartupGuard>>,
    ) -> Self {
        Self {
            collector,
            driver,
            slot,
            startup_guard,
            device: None,
            listener: None,
            stopping_listeners: Vec::new(),
            backoff: ExponentialBackoff::default(),
        }
    }

    /// Returns when the driver is to be closed, and no thread of this worker uses it any more.
    pub(crate) fn run_loop(mut self) {
        self.poll_with_retries();
        self.stop_listener();
        self.stopping_listeners.drain(..).for_each(EventListener::join_thread);
    }

    fn poll_with_retries(&mut self) {
        let timing = self.collector.config.timing.clone();
        let mut last_change_time = None;
        while !self.driver.should_close(&self.collector.get_control()) {
            let generation = self.collector.get_control().generation;
            let result = self.attach_and_poll();
            if let Some(device) = &self.device {
                self.collector.record_detachment(&device.identity.get_key());
            }
            let retry_time = match result {
                Ok(()) => continue,
                // A GPU whose properties keep changing is attached once in each interval.
                Err(Error::PropertiesChanged) => {
                    let now = Instant::now();
                    *last_change_time.insert(
                        last_change_time
                            .map_or(now, |time: Instant| now.max(time + timing.interval)),
                    )
                }
                Err(error @ Error::DriverUnavailable(_)) => {
                    self.driver.end_result.get_or_init(|| Err(error));
                    return self.collector.wake_threads();
                }
                Err(error) => {
                    self.report_failure(&error);
                    let delay = (timing.interval * self.backoff.record_failure(2))
                        .min(timing.slow_interval);
                    Instant::now() + self.collector.get_control().limit_retry_delay(delay)
                }
            };
            self.wait_for_retry(retry_time, generation);
        }
    }

    /// Returns `Ok` if the driver is to be closed, or the GPU is suspended.
    fn attach_and_poll(&mut self) -> Result<()> {
        let collector = self.collector.clone();
        let driver = self.driver.clone();
        let interval = collector.config.timing.interval;
        // Attaching would resume some cards.
        if let Some(identity) = driver.session.identify_suspended_device(self.slot).map(Arc::new)
            && let control = collector.get_control()
            && collector.try_skip_poll(&identity, true, &control)
        {
            self.record_response(false);
            self.wait_for_retry(Instant::now() + interval, control.generation);
            return Ok(());
        }
        let mut device = DeviceHandle::open(
            &driver.session,
            self.slot,
            &collector.watchdog,
            self.get_call_target(),
        )?;
        let actor = collector.get_actor(&device.identity);
        let mut actor = actor
            .try_lock()
            .ok_or(Error::Other("an earlier driver call has not returned".into()))?;
        actor.attach_device(&device, &collector.config);
        self.stop_listener();
        self.listener = self.start_listener(&mut device);
        self.device = Some(device);

        while let Some(device) = &mut self.device {
            actor.poll_gpu(device, self.listener.as_ref(), &collector, || !driver.has_ended())?;
            self.record_response(false);
            self.backoff = ExponentialBackoff::default();
            collector.wait_for_control(actor.get_next_poll_time(interval), |control| {
                actor.has_new_inputs(control)
                    || driver.should_close(control)
                    || self.listener.as_ref().is_some_and(EventListener::has_new_events)
            });
            if driver.should_close(&collector.get_control()) {
                break;
            }
        }
        Ok(())
    }

    fn get_call_target(&self) -> CallTarget {
        self.device
            .as_ref()
            .map_or(CallTarget::Slot(self.driver.vendor, self.slot), DeviceHandle::get_call_target)
    }

    fn start_listener(&self, device: &mut DeviceHandle) -> Option<EventListener> {
        let events = device.reader.take_events()?;
        let collector = self.collector.clone();
        if !collector.config.is_service || self.stopping_listeners.len() >= MAX_STOPPING_LISTENERS {
            return None;
        }
        let monitor = collector.store.health_monitor.clone();
        let timeout = collector.config.get_event_timeout();
        EventListener::start_thread(events, device.identity.clone(), monitor, timeout, move || {
            collector.wake_threads()
        })
        .ok()
    }

    fn stop_listener(&mut self) {
        self.stopping_listeners.retain(|thread| !thread.is_finished());
        self.stopping_listeners.extend(self.listener.take().map(EventListener::request_stop));
    }

    fn report_failure(&mut self, error: &Error) {
        let fault = match error {
            Error::Lost => Some(Fault::Lost),
            Error::ResetRequired => Some(Fault::ResetRequired),
            Error::Other(_) => Some(Fault::NotAnswering),
            _ => None,
        };
        let store = &self.collector.store;
        self.collector.mark_target_down(&self.get_call_target(), error.to_string(), fault);
        if let Some(device) = &mut self.device {
            let action = device.call_reader(|reader| reader.read_recovery_action());
            let action =
                action.or((*error == Error::ResetRequired).then_some(RecoveryAction::GpuReset));
            let gpu = &device.identity;
            store.health_monitor.update_fault_state(
                &gpu.get_location(),
                gpu.vendor,
                |fault_state, now| {
                    if let Some(action) = action {
                        fault_state.record_recovery_action(action, now);
                    }
                },
            );
            let hang_timeout = self.collector.config.timing.hang_timeout;
            store.update_devices(|devices| {
                let state = devices.get_or_insert_gpu(&gpu.get_key().into(), gpu);
                state.has_event_listener = self
                    .listener
                    .as_ref()
                    .is_some_and(|listener| listener.is_working(hang_timeout));
                state.recovery_action = action.or(state.recovery_action);
            });
        }
        self.record_response(true);
    }

    /// Call when the GPU has responded, successfully or not. Either way its driver is up.
    fn record_response(&mut self, is_failing: bool) {
        self.driver.failing_slots[self.slot as usize].store(is_failing, Ordering::Relaxed);
        if !self.driver.has_ended() {
            self.collector.store.mark_backend_up(self.driver.vendor);
        }
        self.startup_guard = None;
    }

    /// Waits for `deadline`, or for a command that is newer than `generation`.
    fn wait_for_retry(&self, deadline: Instant, generation: u64) {
        self.collector.wait_for_control(deadline, |control| {
            control.generation != generation || self.driver.should_close(control)
        });
    }
}
