//! The actors' inputs, and the methods through which the service changes them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuwarden_enforcer::{EnforcerCommand, GpuUsers};

use super::{BLOCKING_RETRY_INTERVAL, Collector, SharedState, refresh::RefreshRequests};
use crate::{
    accounting::{DeviceClaims, GpuAllocations, NodeAllocations, resolve_allocations},
    snapshot::DeviceTable,
};

/// Every input of the actors. Each poll works on one copy of it.
#[derive(Clone, Default)]
pub(crate) struct CollectorControl {
    /// The command for every enforcer.
    pub(crate) command: EnforcerCommand,
    /// True while the drivers must stay closed.
    pub(crate) is_detached: bool,
    /// Increases when `command` or `is_detached` is set. Each actor then polls immediately.
    pub(super) generation: u64,
    /// True once shutdown no longer needs the enforcers.
    pub(super) are_enforcers_stopped: bool,
    /// True while an older service exports and accounts for the GPUs.
    pub(crate) is_standby: bool,
    /// What the kubelet and Slurm's prologs have reported.
    pub(crate) claims: Arc<DeviceClaims>,
    /// `claims` by GPU key. `None` until every GPU has been identified.
    pub(super) allocations: Option<Arc<BTreeMap<Arc<str>, Arc<GpuAllocations>>>>,
    /// Increases when `is_standby`, `claims` or `allocations` is set.
    pub(super) allocations_generation: u64,
    pub(super) refresh_requests: RefreshRequests,
}

impl CollectorControl {
    /// Shortens a retry `delay` while a process is waiting for the restore.
    pub(super) fn limit_retry_delay(&self, delay: Duration) -> Duration {
        if self.command.task.is_awaited() { delay.min(BLOCKING_RETRY_INTERVAL) } else { delay }
    }

    pub(super) fn get_allocations(&self, key: &str) -> Option<&GpuAllocations> {
        Some(self.allocations.as_ref()?.get(key)?)
    }

    /// The pods and jobs of one GPU, as its enforcer needs them.
    pub(super) fn get_gpu_users(&self, key: &str) -> GpuUsers {
        let are_jobs_unreadable = self.claims.has_job_read_error;
        let Some(GpuAllocations { pods, jobs, .. }) = self.get_allocations(key) else {
            let possible_job_id = self.claims.jobs.first().map(|job| job.owner.job_id.clone());
            return GpuUsers { possible_job_id, are_jobs_unreadable, ..GpuUsers::default() };
        };
        let are_pods_assumed = self.claims.are_pods_assumed;
        let pods = pods.iter().map(|allocation| allocation.owner.clone());
        let are_pods_known = (self.claims.assignments.is_some() || are_pods_assumed)
            && !self.claims.is_hami_pending();
        GpuUsers {
            pods: are_pods_known.then(|| pods.collect()),
            are_pods_assumed,
            job_ids: jobs.iter().map(|job| job.owner.job_id.clone()).collect(),
            possible_job_id: None,
            are_jobs_unreadable,
        }
    }
}

impl Collector {
    pub(crate) fn get_control(&self) -> CollectorControl {
        self.shared_state.lock().control.clone()
    }

    /// Sets the enforcers' command, unless the service is exiting.
    pub(crate) fn set_command(&self, command: EnforcerCommand) {
        self.update_control(false, |control| control.command = command);
    }

    /// Closes or reopens the drivers, unless the service is exiting.
    pub(crate) fn set_detached(&self, is_detached: bool) {
        self.update_control(false, |control| control.is_detached = is_detached);
    }

    /// After this call, only `set_final_command` changes the enforcers' command.
    pub(crate) fn begin_exit(&self) {
        self.shared_state.lock().is_exiting = true;
    }

    pub(crate) fn is_exiting(&self) -> bool {
        self.shared_state.lock().is_exiting
    }

    pub(crate) fn set_final_command(&self, command: EnforcerCommand) {
        self.update_control(true, |control| control.command = command);
    }

    fn update_control(&self, is_from_exit: bool, edit: impl FnOnce(&mut CollectorControl)) {
        let SharedState { control, is_exiting, .. } = &mut *self.shared_state.lock();
        if is_from_exit || !*is_exiting {
            edit(control);
            control.generation += 1;
            self.store.update_devices(|devices| devices.is_detached = control.is_detached);
            self.control_changed.notify_all();
        }
    }

    pub(crate) fn update_claims(&self, edit: impl FnOnce(&mut DeviceClaims)) {
        self.update_allocations(|control, _| edit(Arc::make_mut(&mut control.claims)));
    }

    pub(crate) fn end_standby(&self) {
        self.update_allocations(|control, _| control.is_standby = false);
        // The hand-over is published after a refresh, so that no counter falls below the older
        // service's last value.
        self.wait_for_groups(super::SCRAPE_GROUPS, super::refresh::REFRESH_TIMEOUT);
        self.store.update_service(|service| service.is_standby = false);
    }

    /// Applies `edit`, matches the claims to the GPUs again, and publishes the result. The actors
    /// get it under the same lock, so that no later refresh reaches them first.
    pub(super) fn update_allocations(
        &self,
        edit: impl FnOnce(&mut CollectorControl, &mut DeviceTable),
    ) {
        let control = &mut self.shared_state.lock().control;
        self.store.update_devices(|devices| {
            edit(control, devices);
            // Slurm's device numbers cannot be resolved until every GPU has been identified.
            if devices.is_ready {
                control.allocations = Some(Arc::new(match_claims(&control.claims, devices)));
            }
        });
        control.allocations_generation += 1;
        self.control_changed.notify_all();
        self.notify_poll_ended();
    }

    /// Blocks a collector thread until `condition` is true or `deadline` passes, and returns its
    /// value. Call `wake_threads` after changing any input of `condition` outside
    /// `CollectorControl`.
    pub(super) fn wait_for_control(
        &self,
        deadline: Instant,
        condition: impl Fn(&CollectorControl) -> bool,
    ) -> bool {
        let shared = &mut self.shared_state.lock();
        self.control_changed.wait_while_until(
            shared,
            |shared| !condition(&shared.control),
            deadline,
        );
        condition(&shared.control)
    }

    pub(super) fn wake_threads(&self) {
        // Under the lock, so that no thread is between its check and its wait.
        let _shared = self.shared_state.lock();
        self.control_changed.notify_all();
    }
}

/// Returns each GPU's allocations by key, and publishes them in `devices`.
fn match_claims(
    claims: &DeviceClaims,
    devices: &mut DeviceTable,
) -> BTreeMap<Arc<str>, Arc<GpuAllocations>> {
    let NodeAllocations { by_gpu, unmatched_count } =
        resolve_allocations(claims, &devices.list_allocatable_gpus());
    devices.unmatched_device_count = unmatched_count;
    let mut allocations_by_key = BTreeMap::new();
    for ((key, gpu), allocations) in devices.gpus.iter_mut().zip(by_gpu.into_iter().map(Arc::new)) {
        let gpu = Arc::make_mut(gpu);
        gpu.allocations = Some(allocations.clone());
        gpu.are_pods_stale = claims.is_stale;
        allocations_by_key.insert(key.clone(), allocations);
    }
    allocations_by_key
}
