//! Service-level enforcement state: the active policy, the node lock, and the resulting command for
//! every GPU. It performs no I/O itself.

use std::sync::Arc;

use crate::{
    DesiredState, EnforcerCommand, EnforcerTask, ExitAction, Mode, Policy, PowerState,
    RestoreTrigger, TargetInputs, Timestamp, plan::power_budget::DivisionHistory,
};

/// An error from acquiring the node lock.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LockError {
    /// Another process holds the lock.
    #[error("another gpuwarden is enforcing on this node")]
    AlreadyLocked,
    /// Any other failure, with its error message.
    #[error("{0}")]
    Other(String),
}

/// The exclusive lock that permits one process to enforce on the node.
pub trait NodeLock: Send {
    /// Acquires the lock, or verifies that this process still holds it.
    fn try_acquire(&mut self) -> Result<(), LockError>;

    /// Releases the lock, if this process holds it.
    fn release_lock(&mut self);
}

/// Computes the command for all enforcers from the active policy and the node lock.
pub struct EnforcementCoordinator {
    command: EnforcerCommand,
    lock: Box<dyn NodeLock>,
    division_history: DivisionHistory,
}

impl EnforcementCoordinator {
    /// Creates a coordinator with the task `Monitor`, without acquiring `lock`.
    pub fn new(policy: Policy, lock: Box<dyn NodeLock>) -> Self {
        Self {
            command: EnforcerCommand { policy: Arc::new(policy), task: EnforcerTask::Monitor },
            lock,
            division_history: DivisionHistory::default(),
        }
    }

    /// Resumes the pending restore of a previous service instance.
    ///
    /// Invariant 5: an empty config file does not, unless a flag has set the mode.
    pub fn resume_pending_restore(&mut self, has_mode_flag: bool) {
        if has_mode_flag || !self.command.policy.is_from_empty_file {
            self.command.task = EnforcerTask::Restore(RestoreTrigger::ModeChange);
        }
    }

    /// Returns the active policy and the most recently computed task.
    pub fn command(&self) -> &EnforcerCommand {
        &self.command
    }

    /// Releases the node lock while `wait` runs. Returns whether another service has acquired it.
    pub fn offer_lock(&mut self, wait: impl FnOnce()) -> bool {
        self.lock.release_lock();
        wait();
        self.lock.try_acquire().is_err_and(|error| error == LockError::AlreadyLocked)
    }

    /// Replaces the active policy.
    ///
    /// Invariant 5: `policy` is rejected entirely, and the active policy is kept, if its file is
    /// empty or it introduces a validation error for one of `gpus`.
    pub fn reload_policy(
        &mut self,
        policy: Policy,
        gpus: &[Arc<TargetInputs>],
        now: Timestamp,
    ) -> Result<(), String> {
        let policy = policy.with_node_limits(gpus);
        let active_policy = &self.command.policy;
        if policy.is_from_empty_file && !active_policy.is_from_empty_file {
            return Err("the config file is empty".into());
        }
        // Skip validation in `Mode::Off`, so that an invalid rule cannot prevent disabling
        // enforcement.
        if policy.mode != Mode::Off {
            for gpu in gpus {
                let mut known_errors = Vec::new();
                if active_policy.mode != Mode::Off {
                    known_errors.extend(
                        DesiredState::from_policy(active_policy, gpu, now.unix_seconds)
                            .list_all_validation_errors(),
                    );
                }
                let desired = DesiredState::from_policy(&policy, gpu, now.unix_seconds);
                if let Some(error) =
                    desired.list_all_validation_errors().find(|error| !known_errors.contains(error))
                {
                    return Err(format!("unsupported rule for {}: {error}", gpu.gpu));
                }
            }
        }
        if policy.power_caps.is_empty() {
            self.division_history = DivisionHistory::default();
        }
        self.command.policy = Arc::new(policy);
        Ok(())
    }

    /// Updates the limits against which the active policy's caps are validated, and divides each
    /// total among `power_states`. Call before each command, if the policy has a cap.
    pub fn update_caps(
        &mut self,
        gpus: &[Arc<TargetInputs>],
        power_states: &[PowerState],
        now: Timestamp,
    ) {
        let policy = Policy::clone(&self.command.policy).with_node_limits(gpus);
        self.command.policy =
            self.division_history.compute_next_policy(policy, power_states, now.unix_seconds);
    }

    /// Releases the node lock for a waiting service, and returns the command of a blocked service.
    /// Call instead of `compute_next_command`.
    pub fn yield_lock(&mut self) -> EnforcerCommand {
        self.lock.release_lock();
        self.command.task = EnforcerTask::Blocked(LockError::AlreadyLocked.to_string().into());
        self.command.clone()
    }

    /// Computes the next command, and acquires or releases the node lock accordingly.
    ///
    /// Invariants 3 and 9: a service writes only while it holds the node lock. After `enforce.mode`
    /// changes from `on`, it keeps the lock and continues the restore while `may_be_changed` is
    /// true for any GPU.
    pub fn compute_next_command(&mut self, may_be_changed: bool) -> EnforcerCommand {
        let policy = &self.command.policy;
        let is_restore_pending = match self.command.task {
            EnforcerTask::Enforce => policy.on_exit != ExitAction::Keep,
            EnforcerTask::Restore(_) => may_be_changed,
            _ => false,
        };
        self.command.task = if policy.mode == Mode::On {
            match self.lock.try_acquire() {
                Ok(()) => EnforcerTask::Enforce,
                Err(error) => EnforcerTask::Blocked(error.to_string().into()),
            }
        } else if is_restore_pending && self.lock.try_acquire().is_ok() {
            EnforcerTask::Restore(RestoreTrigger::ModeChange)
        } else {
            self.lock.release_lock();
            EnforcerTask::Monitor
        };
        self.command.clone()
    }
}
