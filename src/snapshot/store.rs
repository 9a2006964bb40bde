//! Holds the published state, and records the transitions of drivers and GPUs in it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use gpuwarden_device::{GpuIdentity, Vendor};
use parking_lot::Mutex;

use super::{Availability, BackendState, DeviceTable, ServiceStatus, Snapshot};
use crate::{
    health::{Fault, HealthMonitor},
    time::get_unix_time,
    timeline::Timeline,
};

/// The parts of a [`Snapshot`], each under its own lock. Keep the closures short, since they block
/// polls.
pub(crate) struct SnapshotStore {
    devices: Mutex<DeviceTable>,
    service: Mutex<ServiceStatus>,
    change_count: AtomicU64,
    pub(crate) health_monitor: Arc<HealthMonitor>,
    pub(crate) timeline: Arc<Mutex<Timeline>>,
}

impl SnapshotStore {
    pub(crate) fn new(health_monitor: HealthMonitor, timeline: Arc<Mutex<Timeline>>) -> Self {
        Self {
            devices: Mutex::default(),
            service: Mutex::default(),
            change_count: AtomicU64::new(0),
            health_monitor: Arc::new(health_monitor),
            timeline,
        }
    }

    /// A number that increases with every change.
    pub(crate) fn get_version(&self) -> u64 {
        self.change_count.load(Ordering::Relaxed)
            + self.health_monitor.with_table(|table| table.version)
    }

    /// Invalidates the responses that were encoded from earlier snapshots.
    pub(crate) fn increment_version(&self) {
        self.change_count.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn take_snapshot(&self) -> Snapshot {
        // A poll publishes its faults before its readings, so the faults are never the older part.
        let devices = self.with_devices(Clone::clone);
        let faults = self.health_monitor.with_table(Clone::clone);
        Snapshot { devices, faults, service: self.service.lock().clone() }
    }

    pub(crate) fn with_devices<T>(&self, read: impl FnOnce(&DeviceTable) -> T) -> T {
        read(&self.devices.lock())
    }

    pub(crate) fn update_devices<T>(&self, edit: impl FnOnce(&mut DeviceTable) -> T) -> T {
        let devices = &mut self.devices.lock();
        self.increment_version();
        edit(devices)
    }

    pub(crate) fn update_service(&self, edit: impl FnOnce(&mut ServiceStatus)) {
        let service = &mut self.service.lock();
        self.increment_version();
        edit(service);
    }

    /// Lists the GPUs that are expected and absent, and records when they went down.
    pub(crate) fn update_missing_gpus(&self) {
        self.update_devices(|devices| {
            self.health_monitor.update_table(|faults| devices.update_missing_gpus(faults))
        });
    }

    /// Expires faults and logs link faults, which are not part of any single GPU's poll.
    pub(crate) fn update_health(&self) {
        self.health_monitor.expire_faults();
        let snapshot = self.take_snapshot();
        if snapshot.devices.is_ready {
            self.health_monitor.log_link_faults(snapshot.find_link_faults());
        }
    }

    pub(crate) fn mark_backend_up(&self, vendor: Vendor) {
        if self.with_devices(|devices| devices.backends.get(&vendor) != Some(&BackendState::Up)) {
            self.update_devices(|devices| devices.backends.insert(vendor, BackendState::Up));
        }
        self.timeline.lock().node_events.record_up(Some(vendor));
    }

    pub(crate) fn mark_backend_down(&self, vendor: Vendor, reason: String) {
        let state = BackendState::Down(reason.clone());
        if self.update_devices(|devices| devices.backends.insert(vendor, state.clone()))
            != Some(state)
        {
            tracing::error!(backend = %vendor, "down: {reason}");
            self.timeline.lock().node_events.record_down(Some(vendor), &reason);
        }
    }

    /// `fault` is `None` if the cause is not the GPU itself.
    pub(crate) fn mark_gpu_down(
        &self,
        identity: &Arc<GpuIdentity>,
        reason: String,
        fault: Option<Fault>,
    ) {
        let location = identity.get_location();
        self.health_monitor.update_table(|faults| {
            let fault_state = faults.get_fault_state_mut(&location, identity.vendor);
            fault_state.stored.down_since_unix_seconds.get_or_insert_with(get_unix_time);
            fault_state.stored.down_cause = fault.map(|fault| (fault, reason.clone()));
        });
        let availability = Availability::Down(reason.clone(), fault);
        let has_changed = self.update_devices(|devices| {
            let gpu = devices.get_or_insert_gpu(&identity.get_key().into(), identity);
            let has_changed = gpu.availability != availability;
            gpu.clear_readings(availability);
            has_changed
        });
        self.end_throttling_events(identity);
        if has_changed {
            tracing::error!(gpu = %identity, "down: {reason}");
            self.timeline.lock().get_or_insert_gpu(&location).events.record_down(None, &reason);
        }
    }

    /// Clears the readings of a GPU that is suspended, or whose polling is paused so that it can
    /// suspend.
    pub(crate) fn mark_gpu_paused(&self, identity: &Arc<GpuIdentity>, is_suspended: bool) {
        self.update_devices(|devices| {
            let gpu = devices.get_or_insert_gpu(&identity.get_key().into(), identity);
            gpu.can_suspend = true;
            gpu.clear_readings(if is_suspended {
                Availability::Suspended
            } else {
                Availability::Up
            });
        });
        self.end_throttling_events(identity);
    }

    /// Marks the GPUs of `vendor` while its driver is being closed. Returns whether it has any.
    pub(crate) fn mark_gpus_not_enumerated(&self, vendor: Vendor) -> bool {
        let mut identities = Vec::new();
        self.update_devices(|devices| {
            for gpu in devices.gpus.values_mut().filter(|gpu| gpu.identity.vendor == vendor) {
                identities.push(gpu.identity.clone());
                if !matches!(gpu.availability, Availability::Down(..)) {
                    Arc::make_mut(gpu).clear_readings(Availability::NotEnumerated);
                }
            }
        });
        identities.iter().for_each(|identity| self.end_throttling_events(identity));
        !identities.is_empty()
    }

    fn end_throttling_events(&self, gpu: &GpuIdentity) {
        self.timeline.lock().get_or_insert_gpu(&gpu.get_location()).events.end_throttling();
    }
}
