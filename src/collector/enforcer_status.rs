//! Tracks what each GPU's enforcer has changed, so that the service can wait for a restore.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use gpuwarden_device::GpuIdentity;
use gpuwarden_enforcer::{
    EnforcerCommand, EnforcerTask, PassResult, PowerState, TargetInputs, TaskProgress,
};

use super::{Collector, CollectorControl, SharedState};
use crate::state::StateDirectory;

/// How often a wait for the enforcers checks for hung calls.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The state of one GPU's enforcer, as of its last poll.
#[derive(Default)]
pub(crate) struct EnforcerStatus {
    gpu: Arc<GpuIdentity>,
    /// Whether its journal has an outstanding change.
    has_changes: bool,
    /// True during a poll that may make a new change.
    is_enforcing: bool,
    /// The `CollectorControl::generation` of the last completed pass, and its result.
    generation: Option<u64>,
    progress: TaskProgress,
    target_inputs: Option<Arc<TargetInputs>>,
    power_state: Option<PowerState>,
}

/// The result of a command on one GPU.
pub(crate) struct CommandOutcome {
    pub(crate) gpu: Arc<GpuIdentity>,
    /// Why the command was not completed.
    pub(crate) failure_reason: Option<String>,
}

impl SharedState {
    fn get_enforcer_mut(&mut self, key: &Arc<str>, gpu: &Arc<GpuIdentity>) -> &mut EnforcerStatus {
        let status = self.enforcers.entry(key.clone()).or_default();
        status.gpu = gpu.clone();
        status
    }
}

/// Methods that the actors call.
impl Collector {
    /// Returns the inputs of a poll that is about to start.
    pub(super) fn begin_poll(&self, key: &Arc<str>, gpu: &Arc<GpuIdentity>) -> CollectorControl {
        let shared = &mut *self.shared_state.lock();
        shared.get_enforcer_mut(key, gpu).is_enforcing =
            shared.control.command.task == EnforcerTask::Enforce;
        shared.refresh_state.record_poll_start(key);
        shared.control.clone()
    }

    /// `pass` is `None` if the GPU failed, or the enforcer did not run.
    pub(super) fn end_poll(
        &self,
        key: &Arc<str>,
        control: &CollectorControl,
        has_changes: bool,
        pass: Option<PassResult>,
    ) {
        let shared = &mut *self.shared_state.lock();
        shared.refresh_state.record_poll_end(key, control.refresh_requests.latest_id);
        let status = shared.enforcers.entry(key.clone()).or_default();
        status.has_changes = has_changes;
        status.is_enforcing = false;
        if let Some(pass) = pass {
            status.generation = Some(control.generation);
            status.progress = pass.progress;
            status.power_state = Some(pass.power_state);
            // Prefer older complete limits to partial ones for validating a new policy.
            if status.target_inputs.is_none() || !pass.target_inputs.limits.is_partial {
                status.target_inputs = Some(pass.target_inputs);
            }
        }
        self.notify_poll_ended();
    }

    /// Ends a poll without reading a GPU that is suspended or may suspend, and returns true, unless
    /// a restore has a change to undo on it.
    pub(super) fn try_skip_poll(
        &self,
        gpu: &Arc<GpuIdentity>,
        is_suspended: bool,
        control: &CollectorControl,
    ) -> bool {
        let key = &gpu.get_key().into();
        let has_changes = self.shared_state.lock().get_enforcer_mut(key, gpu).has_changes;
        if has_changes && matches!(control.command.task, EnforcerTask::Restore(_)) {
            return false;
        }
        self.store.mark_gpu_paused(gpu, is_suspended);
        let shared = &mut *self.shared_state.lock();
        shared.refresh_state.remove_actor(key);
        let status = shared.get_enforcer_mut(key, gpu);
        status.is_enforcing = false;
        if !status.has_changes {
            status.generation = Some(control.generation);
            status.progress = TaskProgress::Done;
        }
        self.notify_poll_ended();
        true
    }

    /// Call when an actor's worker stops polling it, so that no refresh waits for it.
    pub(super) fn record_detachment(&self, key: &str) {
        self.shared_state.lock().refresh_state.remove_actor(key);
        self.notify_poll_ended();
    }

    /// Lists the GPUs that have a journal from this boot, and records whether they have changes.
    pub(super) fn add_journaled_gpus(&self) {
        for journal_data in
            self.config.state_directory.iter().flat_map(StateDirectory::load_journals)
        {
            let power_limit = journal_data.get_last_power_limit();
            let gpu = Arc::new(journal_data.gpu);
            let shared = &mut *self.shared_state.lock();
            let create_status = || EnforcerStatus { gpu: gpu.clone(), ..EnforcerStatus::default() };
            let status = shared.enforcers.entry(gpu.get_key().into()).or_insert_with(create_status);
            status
                .power_state
                .get_or_insert_with(|| PowerState::from_last_known_limit(gpu.clone(), power_limit));
            status.has_changes |= !journal_data.entries.is_empty();
            self.store.update_devices(|devices| devices.add_journaled_gpu(&gpu));
        }
    }
}

/// Methods that the service calls.
impl Collector {
    /// Whether any GPU has an outstanding change, or may get one in a poll that is in progress.
    pub(crate) fn may_have_changes(&self) -> bool {
        let shared = self.shared_state.lock();
        !self.store.with_devices(|devices| devices.is_ready)
            || shared.enforcers.values().any(|status| status.has_changes || status.is_enforcing)
    }

    /// The inputs from which the targets of each GPU that has been read are computed.
    pub(crate) fn get_target_inputs(&self) -> Vec<Arc<TargetInputs>> {
        self.shared_state
            .lock()
            .enforcers
            .values()
            .filter_map(|status| status.target_inputs.clone())
            .collect()
    }

    /// The state of every listed GPU, for the division of a total. Empty until all have been polled.
    pub(crate) fn get_power_states(&self) -> Vec<PowerState> {
        let shared = self.shared_state.lock();
        self.store.with_devices(|devices| {
            let gpus = devices.gpus.iter().filter(|_| devices.is_ready);
            let states = gpus.map(|(key, gpu)| {
                let state = shared.enforcers.get(key).and_then(|status| status.power_state.clone());
                let mut state = state.unwrap_or_else(|| {
                    PowerState::from_last_known_limit(gpu.identity.clone(), None)
                });
                state.is_responsive &= gpu.enforcement_report.is_some();
                state
            });
            states.collect()
        })
    }

    /// Sends the enforcers their final command, and waits for the result on each GPU.
    ///
    /// Invariant 4: each GPU has its own thread, and the wait continues while any write succeeds.
    /// So a slow driver gets enough time, and a hung GPU delays no other.
    pub(crate) fn execute_final_command(&self, command: EnforcerCommand) -> Vec<CommandOutcome> {
        self.add_journaled_gpus();
        self.set_final_command(command);
        let start_time = Instant::now();
        while Instant::now() < self.watchdog.get_deadline(start_time) {
            self.expire_hung_calls();
            let shared = &mut self.shared_state.lock();
            let is_pending = |status| {
                matches!(self.get_progress(&shared.control, status), TaskProgress::Pending(_))
            };
            if !shared.enforcers.values().any(is_pending) {
                break;
            }
            self.poll_ended.wait_for(shared, CHECK_INTERVAL);
        }
        // Reload the journals, since a hung write has already recorded its entry there.
        self.add_journaled_gpus();
        self.expire_hung_calls();
        let shared = self.shared_state.lock();
        let build_outcome = |status: &EnforcerStatus| CommandOutcome {
            gpu: status.gpu.clone(),
            failure_reason: match self.get_progress(&shared.control, status) {
                TaskProgress::Pending(reason) if status.has_changes => Some(reason),
                TaskProgress::Failed(reason) => Some(reason),
                TaskProgress::Done | TaskProgress::Pending(_) => None,
            },
        };
        let mut outcomes: Vec<_> = shared.enforcers.values().map(build_outcome).collect();
        outcomes.sort_by_key(|outcome| (outcome.gpu.vendor, outcome.gpu.index));
        outcomes
    }

    fn get_progress(&self, control: &CollectorControl, status: &EnforcerStatus) -> TaskProgress {
        let is_current = status.generation == Some(control.generation);
        let is_restoring = matches!(control.command.task, EnforcerTask::Restore(_));
        let down_reason = self.store.with_devices(|devices| {
            devices.get_down_reason(devices.gpus.get(status.gpu.get_key().as_str())?)
        });
        match down_reason {
            _ if is_current && !matches!(status.progress, TaskProgress::Pending(_)) => {
                status.progress.clone()
            }
            None if is_current => status.progress.clone(),
            None if !control.is_detached => {
                TaskProgress::Pending("a driver call has not returned".into())
            }
            _ if !is_restoring || !status.has_changes => TaskProgress::Done,
            Some(reason) if !control.is_detached => TaskProgress::Pending(reason),
            _ => TaskProgress::Failed("the service is detached".into()),
        }
    }
}
