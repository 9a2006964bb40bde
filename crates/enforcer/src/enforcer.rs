//! The per-GPU enforcer, which observes, reconciles and applies settings. It persists for the
//! lifetime of the process, across driver reloads.

use std::{sync::Arc, time::Duration};

use gpuwarden_device::{
    ActivitySample, ControlKind, DeviceLimits, DeviceSettings, Error, GpuIdentity, PerSetting,
    SettingKind, SettingValues, WriteOperation,
};

use crate::{
    DesiredState, DriftCause, EnforcementReport, EnforcementState, EnforcementStatus,
    EnforcerCommand, EnforcerTask, GpuUsers, Hold, Journal, JournalData, JournalStore, Mode,
    ObservedState, PowerState, ReasonCode, RestoreTrigger, SettingEvent, SettingEventKind,
    TargetInputs, TargetMode, TaskProgress, Timestamp,
    apply::{WriteFailure, apply_step},
    journal::{JournalGuard, data::ActiveCap},
    observe::Observer,
    plan::{
        is_correction, pacing,
        pacing::WriteFailures,
        power_cap, reconcile_settings,
        step::{WriteAction, WriteStep, WriteTarget},
    },
};

/// The GPU operations that the enforcer requires. Any call may block.
pub trait Device {
    /// Returns the GPU's identifiers, name and driver version.
    fn get_identity(&self) -> &GpuIdentity;

    /// Reads the clock and power settings. `with_range` also requests the clock ranges.
    fn read_settings(&mut self, with_range: bool) -> gpuwarden_device::Result<DeviceSettings>;

    /// Returns the PIDs that the driver lists on the GPU.
    fn list_processes(&mut self) -> gpuwarden_device::Result<Vec<u32>>;

    /// Sends one write to the driver, without verifying its effect.
    fn write_setting(&mut self, write: &WriteOperation) -> gpuwarden_device::Result<()>;
}

/// The result of [`Enforcer::run_pass`].
#[derive(Clone, Debug, Default)]
pub struct PassResult {
    /// The GPU's settings and enforcement state after the pass.
    pub report: Arc<EnforcementReport>,
    /// The progress of a restore or a pin. Always `Done` for other tasks.
    pub progress: TaskProgress,
    /// Descriptions of the writes that succeeded in this pass.
    pub completed_writes: Vec<String>,
    /// The drifts, writes and write failures since the previous result.
    pub events: Vec<SettingEvent>,
    /// The inputs from which the targets were resolved, for validating a reloaded policy.
    pub target_inputs: Arc<TargetInputs>,
    /// The input for the division of a `total_at_most`.
    pub power_state: PowerState,
}

/// Observes one GPU and reconciles its settings with an [`EnforcerCommand`].
pub struct Enforcer {
    observer: Observer,
    journal: Journal,
    /// The inputs of the previous pass, for change detection.
    target_inputs: Arc<TargetInputs>,
    command: EnforcerCommand,
    desired: DesiredState,
    drift_causes: PerSetting<Option<DriftCause>>,
    applied_values: SettingValues,
    report: Arc<EnforcementReport>,
    users: Arc<GpuUsers>,
    events: Vec<SettingEvent>,
    /// Whether this process has attempted a pin. While false, any journal entry of a run belongs to
    /// another process.
    has_pinned: bool,
    has_been_attached: bool,
}

impl Enforcer {
    /// Creates an enforcer that journals to `store`. `slow_interval` is the base interval between
    /// reads of the settings.
    pub fn new(
        gpu: Arc<GpuIdentity>,
        store: Box<dyn JournalStore>,
        slow_interval: Duration,
        now: Timestamp,
    ) -> Self {
        Self {
            journal: Journal::new(store, GpuIdentity::clone(&gpu), now),
            observer: Observer::new(gpu, slow_interval),
            target_inputs: Arc::default(),
            command: EnforcerCommand::default(),
            desired: DesiredState::default(),
            drift_causes: PerSetting::default(),
            applied_values: SettingValues::default(),
            report: Arc::default(),
            users: Arc::default(),
            events: Vec::new(),
            has_pinned: false,
            has_been_attached: false,
        }
    }

    /// Sets the GPU's identity and limits. Call for each new driver handle, before its first pass.
    pub fn attach_device(&mut self, gpu: Arc<GpuIdentity>, limits: DeviceLimits) {
        if gpu.driver_version != self.observer.gpu.driver_version {
            self.observer.observed.failures = WriteFailures::default();
        }
        self.observer.gpu = gpu;
        self.observer.observed.limits = Arc::new(limits);
        // A reset or a driver reload ends the previous handle, and is not a competing writer.
        if std::mem::replace(&mut self.has_been_attached, true) {
            self.observer.exempt_next_writes(&mut self.journal, |_| true);
        }
        self.invalidate_observations();
    }

    /// Marks locks as unverified and forces a settings read. Call after a gap in monitoring,
    /// because a reset or a suspend clears locks.
    pub fn invalidate_observations(&mut self) {
        self.observer.invalidate_observations();
    }

    /// Sets whether any metric shows the settings. If none does, they are seldom read in `Mode::Off`.
    pub fn set_settings_exported(&mut self, is_exported: bool) {
        self.observer.are_settings_exported = is_exported;
    }

    /// Forces the next pass to read the settings, regardless of the read deadline.
    pub fn request_settings_read(&mut self) {
        self.observer.timer.force_read();
    }

    /// Whether lock detection has partial results and needs more samples.
    pub fn is_detection_pending(&self) -> bool {
        SettingKind::CLOCKS
            .into_iter()
            .any(|clock| self.observer.observed.lock_detectors[clock].is_detection_pending())
    }

    /// Returns the value in MHz of a lock on `clock` that gpuwarden did not write, if one has been
    /// detected.
    pub fn find_foreign_lock(&self, clock: SettingKind) -> Option<u32> {
        self.observer.observed.get_setting(clock, &self.journal.data).find_foreign_lock()
    }

    /// Returns the deadline of the next settings read, as time since boot.
    pub fn get_read_deadline(&self) -> Duration {
        self.observer.timer.get_deadline()
    }

    /// Sets the pods and jobs allocated to the GPU. Returns whether `users` differs from the
    /// previous value.
    pub fn set_users(&mut self, users: GpuUsers) -> bool {
        let has_changed = *self.users != users;
        self.users = Arc::new(users);
        has_changed
    }

    /// Whether this process's copy of the journal has any entry.
    pub fn has_changes(&self) -> bool {
        !self.journal.data.entries.is_empty()
    }

    /// Processes one `activity` sample: observes the GPU, applies the pending writes if `command`
    /// permits, and builds the report. Returns only fatal errors, which invalidate the device
    /// handle.
    pub fn run_pass(
        &mut self,
        device: &mut dyn Device,
        activity: &ActivitySample,
        command: &EnforcerCommand,
        now: Timestamp,
    ) -> gpuwarden_device::Result<PassResult> {
        if *command != self.command || command.task.is_awaited() {
            self.request_settings_read();
        }
        let users =
            if command.policy.jobs_set_clocks { &*self.users } else { &GpuUsers::default() };
        self.observer.is_enforcing = command.task == EnforcerTask::Enforce;
        self.observer.record_jobs(&mut self.journal, users);
        self.observer.observe_device(device, &mut self.journal, activity, &command.policy, now)?;
        self.update_targets(command, activity.is_mig_parent, now);
        self.record_drift(now);
        self.record_policy(now);

        let mut completed_writes = Vec::new();
        if command.can_write() {
            self.apply_pending_writes(device, now, &mut completed_writes)?;
            self.record_drift(now);
        } else {
            self.observer.observed.may_have_job_lock = false;
        }
        let (report, progress) = self.build_report(now);
        // Most passes produce an identical report, so reuse the existing allocation.
        if report != *self.report {
            report.log_changes(&self.report, &self.observer.gpu);
            self.report = Arc::new(report);
        }
        let report = self.report.clone();
        let events = std::mem::take(&mut self.events);
        Ok(PassResult {
            report,
            progress,
            completed_writes,
            events,
            target_inputs: self.target_inputs.clone(),
            power_state: self.build_power_state(command),
        })
    }

    fn build_power_state(&self, command: &EnforcerCommand) -> PowerState {
        let observed = &self.observer.observed;
        let read_limit = observed.settings.direct_values.power_limit;
        // After a failed read, a write that the journal records may have taken effect.
        let possible_limit =
            observed.read_error.as_ref().and(self.journal.data.get_last_power_limit());
        let entry = self.journal.data.find_entry(SettingKind::PowerLimit, ControlKind::Value);
        let pre_run_state = entry.and_then(|entry| entry.pre_run_state.as_ref());
        let uncapped_limit =
            pre_run_state.and_then(|state| state.settings.direct_values.power_limit);
        let cap = self.journal.data.power_cap.map_or(u32::MAX, |cap| cap.milliwatts);
        PowerState {
            pre_run_limit: uncapped_limit.map(|limit| limit.min(cap)),
            gpu: self.observer.gpu.clone(),
            limit: read_limit.max(possible_limit),
            is_responsive: observed.get_read_error().is_none(),
            range: power_cap::get_power_range(&self.target_inputs),
            is_write_blocked: observed.get_write_blocker(&self.journal).is_some()
                || observed.failures.backoff.power_limit.is_some()
                || self.desired.is_frozen
                || self.report.state == EnforcementState::Contested,
            policy: Some(command.policy.clone()),
        }
    }

    /// Stores the properties of the policy that other processes and later service instances need in
    /// the journal.
    fn record_policy(&mut self, now: Timestamp) {
        let journal_data = &self.journal.data;
        let policy = &self.command.policy;
        let previous =
            (journal_data.had_rules, journal_data.had_workload_rule, journal_data.power_cap);
        let (had_rules, had_workload_rule, _) = previous;
        let current = match self.command.task {
            _ if !self.command.can_write() => previous,
            EnforcerTask::Enforce if policy.is_from_empty_file => {
                (had_rules, had_workload_rule, self.desired.cap)
            }
            EnforcerTask::Enforce => {
                (!policy.is_empty(), self.desired.has_workload_rule, self.desired.cap)
            }
            EnforcerTask::Pin(_) => (had_rules, had_workload_rule, self.target_inputs.cap),
            EnforcerTask::Restore(RestoreTrigger::Run) => previous,
            _ => (had_rules, false, self.get_kept_cap(now)),
        };
        if current != previous {
            self.observer.update_journal(&mut self.journal, |data| {
                (data.had_rules, data.had_workload_rule, data.power_cap) = current
            });
        }
    }

    /// Returns the journal's power cap if it is still active. Without a running enforcer, it is
    /// active until it ends, and only while it equals the power limit, or did when a run set that
    /// limit.
    fn get_active_cap(&mut self, now: Timestamp) -> Option<ActiveCap> {
        let cap = self.journal.data.power_cap?;
        let is_applied =
            self.observer.observed.settings.direct_values.power_limit == Some(cap.milliwatts);
        let entry = self.journal.data.find_entry(SettingKind::PowerLimit, ControlKind::Value);
        let is_set_by_run = entry.is_some_and(|entry| entry.pre_run_state.is_some());
        let is_in_force = (is_applied || is_set_by_run) && !cap.has_ended(now.unix_seconds);
        (is_in_force || self.journal.store.has_enforcer()).then_some(cap)
    }

    /// Returns the cap that the current restore leaves in force.
    fn get_kept_cap(&self, now: Timestamp) -> Option<ActiveCap> {
        let cap = self.desired.cap.or(self.target_inputs.cap)?;
        (self.command.keeps_caps() && !cap.has_ended(now.unix_seconds)).then_some(cap)
    }

    fn update_targets(&mut self, command: &EnforcerCommand, is_mig_parent: bool, now: Timestamp) {
        let cap = self.get_active_cap(now);
        let observed = &mut self.observer.observed;
        let journal_data = &self.journal.data;
        let inputs = TargetInputs {
            gpu: self.observer.gpu.clone(),
            limits: observed.limits.clone(),
            settings: observed.settings.clone(),
            original: journal_data.original.clone(),
            is_provisional: PerSetting::from_fn(|kind| {
                journal_data.provisional_pids[kind].is_some()
            }),
            had_rules: journal_data.had_rules
                || journal_data.entries.iter().any(|entry| entry.pre_run_state.is_none()),
            had_workload_rule: journal_data.had_workload_rule,
            is_mig_parent,
            users: self.users.clone(),
            cap,
        };
        let has_cap_ended = self.desired.cap.is_some_and(|cap| cap.has_ended(now.unix_seconds));
        if inputs == *self.target_inputs && *command == self.command && !has_cap_ended {
            return;
        }
        let desired = match &command.task {
            EnforcerTask::Pin(rule) => {
                DesiredState::from_run_rule(rule, &command.policy, &inputs, now.unix_seconds)
            }
            _ => DesiredState::from_policy(&command.policy, &inputs, now.unix_seconds),
        };
        if desired != self.desired || command.task != self.command.task {
            observed.failures = WriteFailures::default();
        }
        let has_rule = (desired.rule_number.is_some() || desired.cap.is_some())
            && command.policy.mode != Mode::Off
            && !desired.is_total_pending;
        if desired != self.desired && (has_rule || matches!(command.task, EnforcerTask::Pin(_))) {
            tracing::info!(gpu = %inputs.gpu, rule = desired.rule_number, "target: {}", desired.describe_targets().join(", "));
        }
        observed.can_clear_any_lock = match command.task {
            EnforcerTask::Enforce => {
                matches!(desired.targets.sm.mode, TargetMode::Default | TargetMode::Pinned)
            }
            // The command is about to replace any lock.
            EnforcerTask::ReadOnly => true,
            _ => false,
        };
        self.target_inputs = Arc::new(inputs);
        self.command = command.clone();
        self.desired = desired;
    }

    /// Returns the desired state of a restore task, which overrides the targets of the policy or
    /// run.
    fn get_restore_state(&self, now: Timestamp) -> Option<DesiredState> {
        match self.command.task {
            EnforcerTask::Restore(RestoreTrigger::Run) => {
                Some(DesiredState::from_mode(TargetMode::Keep, self.target_inputs.cap))
            }
            EnforcerTask::Restore(_) => {
                Some(DesiredState::from_mode(TargetMode::Monitor, self.get_kept_cap(now)))
            }
            _ => None,
        }
    }

    /// Applies the pending writes sequentially, and replans after each one.
    fn apply_pending_writes(
        &mut self,
        device: &mut dyn Device,
        now: Timestamp,
        completed_writes: &mut Vec<String>,
    ) -> gpuwarden_device::Result<()> {
        let restore_state = self.get_restore_state(now);
        let desired = restore_state.as_ref().unwrap_or(&self.desired);
        let command = &self.command;
        let observed = &mut self.observer.observed;
        if command.task.is_awaited() {
            observed.failures.backoff = PerSetting::default();
        }
        let (steps, _) =
            reconcile_settings(observed, desired, &self.journal, command, now.since_boot);
        if steps.is_empty()
            && find_replaced_entries(observed, &self.journal.data, command).is_empty()
        {
            if command.task == EnforcerTask::Enforce {
                self.record_reached_targets();
            }
            return Ok(());
        }

        // The journal lock excludes new holds and other gpuwarden writers, so reread the holds and
        // settings under it.
        let Some(mut journal) = self.journal.try_lock() else { return Ok(()) };
        if journal.has_recovered {
            // The targets were computed without the originals.
            return Ok(());
        }
        let is_new_blocking_hold =
            |hold: &Hold| command.task.is_blocked_by(hold) && !observed.holds.0.contains(hold);
        if journal.store_mut().read_holds(now).0.iter().any(is_new_blocking_hold) {
            return Ok(());
        }
        observed.read_settings(device, &journal.data, true)?;
        observed.sync_lock_detectors(&journal.data);
        remove_replaced_entries(&mut journal, observed, command);

        self.has_pinned |= matches!(command.task, EnforcerTask::Pin(_));
        let is_stale_run_cleanup =
            command.task == EnforcerTask::Restore(RestoreTrigger::Run) && !self.has_pinned;
        let mut attempted_writes = Vec::new();
        loop {
            let (steps, _) =
                reconcile_settings(observed, desired, &journal, command, now.since_boot);
            let Some(step) = steps.into_iter().find(|step| !attempted_writes.contains(&step.write))
            else {
                break;
            };
            let before = get_applied_values(observed, &journal.data);
            // A run that returns to a target or a cap is not competing with another writer.
            let corrected_kinds: Vec<_> = step
                .actions
                .iter()
                .filter(|action| {
                    command.task == EnforcerTask::Enforce && is_correction(action, &journal.data)
                })
                .map(|action| action.kind)
                .collect();
            let has_correction = !corrected_kinds.is_empty();
            consume_correction_budget(journal.data_mut(), &step, has_correction, command, now);
            let outcome = apply_step(&step, &mut journal, observed, device, is_stale_run_cleanup);
            if outcome.is_ok() && has_correction {
                count_corrections(&mut journal, &corrected_kinds, self.drift_causes);
            }
            self.observer.known_write_count = journal.data.get_write_count();
            observed.sync_lock_detectors(&journal.data);
            let after = get_applied_values(observed, &journal.data);
            self.events.extend(step.actions.iter().map(|action| {
                let kind = match &outcome {
                    Err(failure) => SettingEventKind::WriteFailed(failure.to_string()),
                    Ok(()) if has_correction => SettingEventKind::Correction,
                    Ok(()) => SettingEventKind::Write(action.reason),
                };
                SettingEvent {
                    kind,
                    setting_kind: action.kind,
                    old_value: before[action.kind],
                    new_value: after[action.kind],
                }
            }));
            match outcome {
                Ok(()) => completed_writes.push(step.write.to_string()),
                Err(WriteFailure::Driver(error)) if error.is_fatal() => return Err(error),
                // An unsupported lock needs no release, so continue with the other undos.
                Err(_) if step.actions.iter().all(|action| is_released(action, &journal.data)) => {}
                Err(failure) => {
                    record_write_failure(&failure, &step, desired, observed, command, now)
                }
            }
            attempted_writes.push(step.write);
        }
        if observed.read_error.is_some() {
            self.observer.timer.force_read();
        }
        Ok(())
    }

    /// Records each reached target in `last_targets`, so that rewriting it counts as a correction.
    fn record_reached_targets(&mut self) {
        let mut last_targets = self.journal.data.last_targets;
        for kind in SettingKind::ALL {
            let observed = &mut self.observer.observed;
            let setting = observed.get_setting(kind, &self.journal.data);
            let target = &self.desired.targets[kind];
            let is_at_target =
                setting.get_applied_value().is_some() && setting.detect_drift(target).is_none();
            if is_at_target && observed.holds.find_blocking_hold(&self.command.task, kind).is_none()
            {
                last_targets[kind] = target.value;
                let needs_unlock = kind == SettingKind::Sm && observed.may_have_job_lock;
                if !setting.get_lock_detector().is_awaiting_effect() && !needs_unlock {
                    observed.failures.backoff[kind] = None;
                }
            }
        }
        if last_targets != self.journal.data.last_targets {
            self.observer.update_journal(&mut self.journal, |journal_data| {
                journal_data.last_targets = last_targets
            });
        }
    }

    /// Logs the start of each drift, and records the timestamp of the latest.
    fn record_drift(&mut self, now: Timestamp) {
        let observed = &self.observer.observed;
        let journal_data = &self.journal.data;
        if observed.get_read_error().is_some()
            || self.command.task.is_awaited()
            || self.command.task == EnforcerTask::ReadOnly
        {
            return;
        }
        let drifts = PerSetting::from_fn(|kind| {
            observed
                .get_setting(kind, journal_data)
                .detect_reported_drift(&self.desired.targets[kind], self.command.policy.mode)
        });
        let values = get_applied_values(observed, journal_data);
        for kind in SettingKind::ALL {
            if let Some(cause) = drifts[kind]
                && drifts[kind] != self.drift_causes[kind]
            {
                // Emit no event if only the target changed, or if the setting is externally
                // managed.
                let has_changed = self.applied_values[kind]
                    .is_some_and(|previous| Some(previous) != values[kind]);
                if has_changed && !observed.is_externally_managed(kind) {
                    self.events.push(SettingEvent {
                        kind: SettingEventKind::Drift,
                        setting_kind: kind,
                        old_value: self.applied_values[kind],
                        new_value: values[kind],
                    });
                }
                let applied = values[kind].map(|value| kind.format_value(value));
                let target = self.desired.targets[kind].value.map(|value| kind.format_value(value));
                let gpu = &self.observer.gpu;
                if observed.is_externally_managed(kind) {
                    tracing::info!(%gpu, setting = %kind, applied, target, "changed while held");
                } else {
                    tracing::warn!(%gpu, setting = %kind, %cause, applied, target, "drifted");
                }
            }
        }
        self.drift_causes = drifts;
        self.applied_values = values;
        let is_drifting = drifts != PerSetting::default();
        // Another service may have other targets, so only the enforcer records drift while it runs.
        if is_drifting != journal_data.is_drifting
            && (self.command.can_write() || !self.journal.store.has_enforcer())
        {
            self.observer.update_journal(&mut self.journal, |journal_data| {
                if is_drifting && !journal_data.is_drifting {
                    journal_data.last_drift_unix_seconds = Some(now.unix_seconds);
                }
                journal_data.is_drifting = is_drifting;
            });
        }
    }

    fn build_report(&mut self, now: Timestamp) -> (EnforcementReport, TaskProgress) {
        let observed = &self.observer.observed;
        let journal = &self.journal;
        let command = &self.command;
        let restore_state = self.get_restore_state(now);
        let (mut steps, mut status) = reconcile_settings(
            observed,
            restore_state.as_ref().unwrap_or(&self.desired),
            journal,
            command,
            now.since_boot,
        );
        let progress =
            status.get_progress(observed, journal, command, self.get_kept_cap(now).is_some());
        // After `enforce.mode` changes from `on`, report the restore's status until it completes.
        let is_monitoring = match (&command.task, &progress) {
            (EnforcerTask::Restore(RestoreTrigger::ModeChange), TaskProgress::Done) => {
                (steps, status) =
                    reconcile_settings(observed, &self.desired, journal, command, now.since_boot);
                true
            }
            (
                EnforcerTask::Restore(RestoreTrigger::ModeChange),
                TaskProgress::Pending(reason) | TaskProgress::Failed(reason),
            ) => {
                if status.state != EnforcementState::Held {
                    status = EnforcementStatus::new(
                        EnforcementState::Failed,
                        ReasonCode::RestorePending,
                        format!("restore pending: {reason}"),
                    );
                }
                false
            }
            (task, _) => matches!(task, EnforcerTask::Monitor | EnforcerTask::ReadOnly),
        };
        match &command.task {
            _ if status.state == EnforcementState::Held => {}
            EnforcerTask::Blocked(reason) => {
                status = EnforcementStatus::new(
                    EnforcementState::Failed,
                    ReasonCode::NotEnforcer,
                    &**reason,
                )
            }
            _ if is_monitoring && command.policy.mode == Mode::Off => {
                let reason = observed
                    .get_write_blocker(journal)
                    .map(|reason| (ReasonCode::ReadFailed, reason.into()));
                status = EnforcementStatus { state: EnforcementState::Off, reason }
            }
            _ => {}
        }
        let mut report =
            EnforcementReport::new(observed, &self.desired, journal, status, command.policy.mode);
        if command.policy.mode == Mode::DryRun && (is_monitoring || !command.can_write()) {
            report.planned_writes = steps.iter().map(|step| step.write.to_string()).collect();
        }
        let is_attended = command.can_write() || observed.holds.has_run();
        report.is_unattended = report
            .is_changed
            .map(|is_changed| is_changed && !is_attended && !self.journal.store.has_enforcer());
        (report, progress)
    }
}

fn get_applied_values(observed: &ObservedState, journal_data: &JournalData) -> SettingValues {
    SettingValues::from_fn(|kind| {
        Some(observed.get_setting(kind, journal_data).get_applied_value()?.0)
    })
}

/// Returns the journal entries whose values were overwritten externally. Held settings are
/// excluded, because the hold's owner may still restore the journaled value.
fn find_replaced_entries(
    observed: &ObservedState,
    journal_data: &JournalData,
    command: &EnforcerCommand,
) -> Vec<(SettingKind, ControlKind)> {
    let list_replaced_controls = |kind| {
        let setting = observed.get_setting(kind, journal_data);
        setting
            .list_controls()
            .filter(move |control| setting.is_replaced(*control))
            .map(move |control| (kind, control))
    };
    let is_unheld =
        |kind: &SettingKind| observed.holds.find_blocking_hold(&command.task, *kind).is_none();
    SettingKind::ALL.into_iter().filter(is_unheld).flat_map(list_replaced_controls).collect()
}

/// Invariant 2: removes an entry only on a read-back, never on inference from the running clock.
fn remove_replaced_entries(
    journal: &mut JournalGuard,
    observed: &ObservedState,
    command: &EnforcerCommand,
) {
    for (kind, control) in find_replaced_entries(observed, &journal.data, command) {
        tracing::info!(gpu = %journal.data.gpu, setting = %kind, "removing journal entry: the setting was overwritten externally");
        journal.data_mut().set_entry(kind, control, None);
    }
    save_journal_best_effort(journal);
}

/// Records a correction in its budget. Called before the write, so that a crash cannot leave a
/// correction uncounted.
fn consume_correction_budget(
    journal_data: &mut JournalData,
    step: &WriteStep,
    has_correction: bool,
    command: &EnforcerCommand,
    now: Timestamp,
) {
    let is_cap = step.actions.iter().any(WriteAction::is_cap);
    let correction_times = if is_cap {
        &mut journal_data.cap_correction_times
    } else {
        &mut journal_data.correction_times
    };
    if has_correction && correction_times.last() != Some(&now.since_boot) {
        *correction_times =
            pacing::filter_recent_corrections(correction_times, &command.policy, now.since_boot);
        correction_times.push(now.since_boot);
    }
    journal_data.last_write_time = now.since_boot;
}

/// Adds a successful correction of each of `kinds` to the journal's counters.
fn count_corrections(
    journal: &mut JournalGuard,
    kinds: &[SettingKind],
    causes: PerSetting<Option<DriftCause>>,
) {
    for kind in kinds {
        let cause = causes[*kind].unwrap_or(DriftCause::Changed);
        *journal.data_mut().correction_counts[*kind].entry(cause).or_default() += 1;
    }
    save_journal_best_effort(journal);
}

/// Saves a change that no write depends on, so a failure is only logged.
fn save_journal_best_effort(journal: &mut JournalGuard) {
    if let Err(error) = journal.save_data() {
        tracing::debug!(gpu = %journal.data.gpu, "{error}");
    }
}

fn is_released(action: &WriteAction, journal_data: &JournalData) -> bool {
    let has_entry = journal_data.find_entry(action.kind, action.control).is_some();
    action.is_undo && action.write_target == WriteTarget::Unlocked && !has_entry
}

/// Marks a control that rejects a pinned target, so that the next control is used. Schedules a
/// retry for any other failure.
fn record_write_failure(
    failure: &WriteFailure,
    step: &WriteStep,
    desired: &DesiredState,
    observed: &mut ObservedState,
    command: &EnforcerCommand,
    now: Timestamp,
) {
    let is_unsupported = *failure == WriteFailure::Driver(Error::Unsupported);
    for action in &step.actions {
        let is_ignored = match failure {
            WriteFailure::Ignored(kinds) if !kinds.contains(&action.kind) => continue,
            failure => matches!(failure, WriteFailure::Ignored(_)),
        };
        let target = &desired.targets[action.kind];
        let is_pinning = target.mode == TargetMode::Pinned
            && action.write_target != WriteTarget::Unlocked
            && (action.policy_target.is_some() || !action.is_undo);
        let has_fallback = target.controls.last() != Some(&action.control);
        let should_reject_control = if has_fallback {
            is_unsupported || is_ignored
        } else {
            is_unsupported && action.control != ControlKind::Value
        };
        if is_pinning && should_reject_control {
            observed.failures.rejected_controls.push((action.kind, action.control));
        } else {
            let is_permanent =
                is_unsupported || *failure == WriteFailure::Driver(Error::PermissionDenied);
            let reason = format!("cannot {}: {failure}", step.write);
            observed.failures.schedule_retry(
                action.kind,
                reason,
                is_permanent,
                &command.policy,
                now.since_boot,
            );
        }
    }
}
