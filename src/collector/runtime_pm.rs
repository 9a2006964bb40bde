//! Runtime power management: a suspended GPU is not resumed, and polling of an idle GPU is paused
//! so that it can autosuspend.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use gpuwarden_backends::is_suspended;
use gpuwarden_device::GpuIdentity;

/// Assumed if the driver does not expose `autosuspend_delay_ms`, as with NVIDIA's.
const DEFAULT_AUTOSUSPEND_DELAY: Duration = Duration::from_secs(15);
const MAX_PAUSE_DURATION: Duration = Duration::from_secs(30);
/// The minimum time between pauses, as a multiple of the pause duration. A GPU that does not
/// suspend during a pause is kept active by something else, so it is polled normally.
const PAUSE_BACKOFF_FACTOR: u32 = 20;
/// The number of consecutive idle polls before a pause.
const MIN_IDLE_POLL_COUNT: u32 = 3;
/// The maximum time by which a pause exceeds the autosuspend delay.
const MAX_PAUSE_MARGIN: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub(crate) enum RuntimePmState {
    Active,
    /// Idle and not polled, so that its autosuspend timer can expire.
    Paused,
    Suspended,
}

pub(crate) struct RuntimePm {
    /// The PCI device, if it has runtime power management.
    device_path: Option<PathBuf>,
    is_suspend_allowed: bool,
    idle_poll_count: u32,
    pause_deadline: Option<Instant>,
    next_pause_time: Instant,
}

impl RuntimePm {
    pub(crate) fn new(gpu: &GpuIdentity, sysfs: &Path) -> Self {
        let device_path = if gpu.is_simulated {
            None
        } else {
            gpu.pci_bus_id.map(|address| address.get_sysfs_directory(sysfs))
        };
        let has_runtime_pm = |device_path: &PathBuf| {
            read_power_attribute(device_path, "runtime_status")
                .is_some_and(|status| status != "unsupported")
        };
        let device_path = device_path.filter(has_runtime_pm);
        let is_suspend_allowed = device_path.as_deref().is_some_and(is_autosuspend_enabled);
        Self {
            device_path,
            is_suspend_allowed,
            idle_poll_count: 0,
            pause_deadline: None,
            next_pause_time: Instant::now(),
        }
    }

    pub(crate) fn can_suspend(&self) -> bool {
        self.is_suspend_allowed
    }

    pub(crate) fn poll_state(&mut self, now: Instant) -> RuntimePmState {
        if self.device_path.as_deref().is_some_and(is_suspended) {
            self.idle_poll_count = 0;
            self.pause_deadline = None;
            self.next_pause_time = now;
            RuntimePmState::Suspended
        } else if self.pause_deadline.is_some_and(|deadline| now < deadline) {
            RuntimePmState::Paused
        } else {
            RuntimePmState::Active
        }
    }

    /// Records whether a poll was idle, and starts a pause after `MIN_IDLE_POLL_COUNT` idle polls.
    pub(crate) fn record_sample(&mut self, is_idle: bool, now: Instant) {
        self.idle_poll_count = if is_idle { self.idle_poll_count.saturating_add(1) } else { 0 };
        if self.idle_poll_count < MIN_IDLE_POLL_COUNT || now < self.next_pause_time {
            return;
        }
        let Some(device_path) = &self.device_path else { return };
        let delay = read_power_attribute(device_path, "autosuspend_delay_ms")
            .and_then(|ms| ms.parse().ok())
            .map_or(DEFAULT_AUTOSUSPEND_DELAY, Duration::from_millis);
        // The kernel rounds a long timer up to the next second.
        let pause_duration = (delay + delay.min(MAX_PAUSE_MARGIN)).min(MAX_PAUSE_DURATION);
        self.is_suspend_allowed = is_autosuspend_enabled(device_path);
        self.pause_deadline = self.is_suspend_allowed.then_some(now + pause_duration);
        self.next_pause_time = now + pause_duration * PAUSE_BACKOFF_FACTOR;
    }
}

/// `control` is `on` where runtime suspend is forbidden, as it is by default on servers.
fn is_autosuspend_enabled(device_path: &Path) -> bool {
    read_power_attribute(device_path, "control").as_deref() == Some("auto")
}

fn read_power_attribute(device_path: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(device_path.join("power").join(name)).ok()?.trim().into())
}
