//! Listens for one GPU's driver events on a dedicated thread, so that a hung poll cannot hide an XID.

use std::{
    os::unix::thread::JoinHandleExt,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use gpuwarden_device::{EventSource, GpuEvent, GpuIdentity};
use nix::sys::{pthread::pthread_kill, signal::Signal};
use parking_lot::Mutex;

use super::{ErrorCode, HealthMonitor, XidSource, fault_state::FaultEvidence};
use crate::rate_limit::RateLimit;

/// Maximum events per batch. Each batch is published before the next is read.
const MAX_BATCH_SIZE: usize = 4096;
/// An iteration that returns no events lasts at least the wait timeout divided by this value.
const MIN_WAIT_DIVISOR: u32 = 3;
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(2);
const MAX_INTERRUPT_COUNT: u32 = 500;

/// A handle to the listener thread.
pub(crate) struct EventListener {
    status: Arc<ListenerStatus>,
    wait_timeout: Duration,
    thread: JoinHandle<()>,
}

#[derive(Default)]
struct ListenerStatus {
    is_stopped: AtomicBool,
    is_failing: AtomicBool,
    has_new_events: AtomicBool,
    wait_start_time: Mutex<Option<Instant>>,
}

impl EventListener {
    /// Starts the thread. `wait_timeout` bounds each wait in the driver, and so the time that the
    /// thread can take to stop. `on_new_events` is called after a batch, at most once in that time.
    pub(crate) fn start_thread(
        mut events: Box<dyn EventSource>,
        gpu: Arc<GpuIdentity>,
        monitor: Arc<HealthMonitor>,
        wait_timeout: Duration,
        on_new_events: impl Fn() + Send + 'static,
    ) -> std::io::Result<Self> {
        let status = Arc::new(ListenerStatus::default());
        let notify_limit = RateLimit::new(wait_timeout, 1);
        let thread_status = status.clone();
        let thread =
            thread::Builder::new().name(format!("events-{}", gpu.index)).spawn(move || {
                while let Some(batch) = wait_for_batch(&mut *events, &thread_status, wait_timeout) {
                    record_batch(&batch, &gpu, &monitor);
                    thread_status.has_new_events.store(true, Ordering::Relaxed);
                    if notify_limit.try_acquire() {
                        on_new_events();
                    }
                }
            })?;
        Ok(Self { status, wait_timeout, thread })
    }

    /// False while the wait fails, or has overrun its timeout by `hang_timeout`.
    pub(crate) fn is_working(&self, hang_timeout: Duration) -> bool {
        let start_time = *self.status.wait_start_time.lock();
        let is_hung =
            start_time.is_some_and(|time| time.elapsed() > hang_timeout + self.wait_timeout);
        !is_hung && !self.status.is_failing.load(Ordering::Relaxed)
    }

    pub(crate) fn has_new_events(&self) -> bool {
        self.status.has_new_events.load(Ordering::Relaxed)
    }

    /// Returns `has_new_events`, and resets it.
    pub(crate) fn acknowledge_events(&self) -> bool {
        self.status.has_new_events.swap(false, Ordering::Relaxed)
    }

    /// Requests a stop. The driver stays open until the returned thread has ended.
    pub(crate) fn request_stop(self) -> JoinHandle<()> {
        self.status.is_stopped.store(true, Ordering::Relaxed);
        self.thread
    }

    /// Joins a `thread` from `request_stop`. The signal is repeated, since one that arrives before
    /// the wait does not end it.
    pub(crate) fn join_thread(thread: JoinHandle<()>) {
        for _ in (0..MAX_INTERRUPT_COUNT).take_while(|_| !thread.is_finished()) {
            interrupt_wait(&thread);
            thread::sleep(INTERRUPT_INTERVAL);
        }
        let _ = thread.join();
    }
}

/// NVML ends its wait early on a signal.
fn interrupt_wait(thread: &JoinHandle<()>) {
    // SIGURG is ignored by default, and only a signal with a handler interrupts a system call.
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        let _ = signal_hook::flag::register(Signal::SIGURG as i32, Arc::default());
    });
    let _ = pthread_kill(thread.as_pthread_t(), Signal::SIGURG);
}

/// Blocks until there is at least one event. Returns `None` once a stop has been requested.
fn wait_for_batch(
    events: &mut dyn EventSource,
    status: &ListenerStatus,
    timeout: Duration,
) -> Option<Vec<GpuEvent>> {
    loop {
        let start_time = Instant::now();
        *status.wait_start_time.lock() = Some(start_time);
        let first_event = events.wait_for_next_event(timeout);
        status.is_failing.store(first_event.is_err(), Ordering::Relaxed);
        let mut batch = Vec::from_iter(first_event.ok().flatten());
        if !batch.is_empty() {
            let queued = std::iter::from_fn(|| events.wait_for_next_event(Duration::ZERO).ok()?);
            batch.extend(queued.take(MAX_BATCH_SIZE));
        }
        // Discard the batch: either a newer listener also receives it, or the driver is being
        // closed.
        if status.is_stopped.load(Ordering::Relaxed) {
            return None;
        }
        if !batch.is_empty() {
            return Some(batch);
        }
        // A failing wait returns at once, which would otherwise make this a busy loop.
        thread::sleep((timeout / MIN_WAIT_DIVISOR).saturating_sub(start_time.elapsed()));
    }
}

fn record_batch(batch: &[GpuEvent], gpu: &GpuIdentity, monitor: &HealthMonitor) {
    let overrides = monitor.with_table(|table| table.overrides.clone());
    let mut codes = Vec::new();
    monitor.update_fault_state(&gpu.get_location(), gpu.vendor, |fault_state, now| {
        for event in batch {
            match *event {
                GpuEvent::Xid(xid) => {
                    fault_state.count_xid(xid, XidSource::DriverEvent, now);
                    if !codes.contains(&xid.code) {
                        codes.push(xid.code);
                    }
                }
                GpuEvent::Unavailable => fault_state.record_unavailable_event(now),
                GpuEvent::Other => {}
            }
        }
        for number in &codes {
            let code = ErrorCode::Xid(*number);
            if let Some(fault) = code.get_fault().or(overrides.get_added_fault(code))
                && !fault_state.is_xid_regraded(*number, now)
            {
                let is_from_override = code.get_fault().is_none();
                fault_state.set_fault(
                    fault,
                    FaultEvidence { is_from_override, ..code.into() },
                    now,
                );
            }
        }
    });
    codes.into_iter().for_each(|code| monitor.log_xid(&gpu.get_location(), code));
}

#[cfg(test)]
mod tests {
    use nix::{
        errno::Errno,
        poll::{PollTimeout, poll},
    };

    use super::*;

    #[test]
    fn signal_interrupts_blocked_wait() {
        let thread =
            thread::spawn(|| assert_eq!(poll(&mut [], PollTimeout::NONE), Err(Errno::EINTR)));
        while !thread.is_finished() {
            interrupt_wait(&thread);
            thread::sleep(Duration::from_millis(1));
        }
        thread.join().unwrap();
    }
}
