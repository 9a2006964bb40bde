//! Times driver calls. A call cannot be cancelled, so one that hangs is only reported.

use std::{
    collections::HashMap,
    sync::Arc,
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use gpuwarden_device::{GpuIdentity, Vendor};
use parking_lot::Mutex;

/// The driver or GPU that is marked as down if a call hangs.
#[derive(Clone)]
pub(crate) enum CallTarget {
    Driver(Vendor),
    /// A GPU that has not been identified yet, by its index.
    Slot(Vendor, u32),
    Gpu(Arc<GpuIdentity>),
}

struct RunningCall {
    target: CallTarget,
    start_time: Instant,
    is_expired: bool,
}

/// The running driver calls of one process.
pub(crate) struct Watchdog {
    timeout: Duration,
    calls: Mutex<HashMap<ThreadId, RunningCall>>,
    last_write_time: Mutex<Option<Instant>>,
}

impl Watchdog {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, calls: Mutex::default(), last_write_time: Mutex::default() }
    }

    /// Runs `call`. Returns its result, and whether `expire_calls` reported it as hung meanwhile.
    pub(crate) fn run_call<T>(&self, target: CallTarget, call: impl FnOnce() -> T) -> (T, bool) {
        let id = thread::current().id();
        let running = RunningCall { target, start_time: Instant::now(), is_expired: false };
        self.calls.lock().insert(id, running);
        let result = call();
        (result, self.calls.lock().remove(&id).is_some_and(|call| call.is_expired))
    }

    /// Reports each call that has exceeded the timeout, once. The call cannot return during
    /// `report_hang`, so no reading is published between the two.
    pub(crate) fn expire_calls(&self, report_hang: impl Fn(&CallTarget)) {
        for call in self.calls.lock().values_mut() {
            if !call.is_expired && call.start_time.elapsed() > self.timeout {
                call.is_expired = true;
                report_hang(&call.target);
            }
        }
    }

    pub(crate) fn record_write(&self) {
        *self.last_write_time.lock() = Some(Instant::now());
    }

    /// When to stop waiting for a command that began at `start_time`. Writes queue on one lock in
    /// the driver, so each successful write to any GPU extends the deadline.
    pub(crate) fn get_deadline(&self, start_time: Instant) -> Instant {
        self.last_write_time.lock().map_or(start_time, |time| time.max(start_time)) + self.timeout
    }

    pub(crate) fn get_timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn describe_timeout(&self) -> String {
        format!("a driver call has not returned in {}", humantime::format_duration(self.timeout))
    }
}
