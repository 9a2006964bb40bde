//! Updates one GPU's observed state: settings, holds, originals and lock detectors. It never writes
//! to the GPU.

pub(crate) mod originals;
pub(crate) mod state;

use std::{sync::Arc, time::Duration};

use gpuwarden_device::{ActivitySample, GpuIdentity, PerSetting, SettingKind, SettingValues};

use crate::{
    Device, GpuUsers, Hold, Journal, JournalData, Mode, ObservedState, Policy, Timestamp,
    lock_detection::{ClockSample, LockStatus, expected_clock::ExpectedClock},
    plan::{
        pacing,
        pacing::{ReadCause, SettingsTimer, WriteFailures},
    },
};

/// The placeholder PID of a process that uses the GPU but is not listed by the driver.
pub const UNLISTED_PROCESS: u32 = 0;

/// The number of slow intervals between settings reads while `enforce.mode` is `off`.
const MONITOR_READ_INTERVAL_MULTIPLIER: u32 = 3;
/// The same, if no metric shows the settings either. A change of the running clock still causes a read.
const UNEXPORTED_READ_INTERVAL_MULTIPLIER: u32 = 60;

/// `slow_interval` divided by this is the total sample duration that lock detection requires.
const DETECTION_DURATION_DIVISOR: u32 = 4;

impl ObservedState {
    /// Reads the settings, or sets `read_error`. Returns only fatal errors, which invalidate the
    /// device handle.
    pub(crate) fn read_settings(
        &mut self,
        device: &mut dyn Device,
        journal_data: &JournalData,
        with_range: bool,
    ) -> gpuwarden_device::Result<()> {
        let shows_locks =
            SettingKind::CLOCKS.iter().any(|clock| journal_data.range_shows_lock[*clock]);
        let error = match device.read_settings(with_range || shows_locks) {
            Ok(settings)
                if !originals::has_missing_setting(
                    journal_data,
                    device.get_identity(),
                    &settings,
                ) =>
            {
                self.settings = settings;
                self.read_error = None;
                return Ok(());
            }
            Ok(_) => gpuwarden_device::Error::Other(
                "the driver no longer reports a previously readable setting".into(),
            ),
            Err(error) => error,
        };
        self.read_error = Some(format!("cannot read settings: {error}"));
        if error.is_fatal() { Err(error) } else { Ok(()) }
    }

    /// Resets each lock detector whose samples were taken under different settings.
    pub(crate) fn sync_lock_detectors(&mut self, journal_data: &JournalData) {
        let limits = self.limits.clone();
        for clock in SettingKind::CLOCKS {
            if let Some(expected) =
                ExpectedClock::from_setting(self.get_setting(clock, journal_data), &limits)
            {
                self.lock_detectors[clock].sync_expected_settings(&expected);
            }
        }
    }
}

pub(crate) struct Observer {
    pub(crate) gpu: Arc<GpuIdentity>,
    pub(crate) observed: ObservedState,
    pub(crate) timer: SettingsTimer,
    slow_interval: Duration,
    read_interval: Duration,
    /// The timestamp of the last read of the holds and the journal, as time since boot.
    last_store_read_time: Option<Duration>,
    last_poll_time: Option<Duration>,
    /// The journal's write count when the lock detectors were last synchronised with it.
    pub(crate) known_write_count: u64,
    has_logged_store_error: bool,
    /// Whether `enforce.mode` is `off`.
    is_monitoring: bool,
    /// Whether this is the process that applies the policy.
    pub(crate) is_enforcing: bool,
    pub(crate) are_settings_exported: bool,
    /// The job IDs of the previous pass. `None` until they are first known.
    previous_job_ids: Option<Vec<String>>,
}

impl Observer {
    pub(crate) fn new(gpu: Arc<GpuIdentity>, slow_interval: Duration) -> Self {
        Self {
            gpu,
            observed: ObservedState::default(),
            timer: SettingsTimer::default(),
            slow_interval,
            read_interval: slow_interval,
            last_store_read_time: None,
            last_poll_time: None,
            known_write_count: 0,
            has_logged_store_error: false,
            is_monitoring: true,
            is_enforcing: false,
            are_settings_exported: true,
            previous_job_ids: None,
        }
    }

    /// Forces a settings read and marks locks as unverified. Call after a gap in monitoring.
    pub(crate) fn invalidate_observations(&mut self) {
        self.timer.force_read();
        self.last_poll_time = None;
        for clock in SettingKind::CLOCKS {
            self.observed.lock_detectors[clock].mark_unverified();
        }
    }

    pub(crate) fn observe_device(
        &mut self,
        device: &mut dyn Device,
        journal: &mut Journal,
        activity: &ActivitySample,
        policy: &Policy,
        now: Timestamp,
    ) -> gpuwarden_device::Result<()> {
        self.is_monitoring = policy.mode == Mode::Off;
        let multiplier = match (self.is_monitoring, self.are_settings_exported) {
            (false, _) => 1,
            (true, true) => MONITOR_READ_INTERVAL_MULTIPLIER,
            (true, false) => UNEXPORTED_READ_INTERVAL_MULTIPLIER,
        };
        self.read_interval = self.slow_interval * multiplier;
        // In `Mode::Off`, reading the store once per `slow_interval` is sufficient.
        if !self.is_monitoring
            || self
                .last_store_read_time
                .is_none_or(|timestamp| now.since_boot >= timestamp + self.slow_interval)
        {
            self.read_store(journal, now);
        }

        let has_hint = pacing::has_change_hint(&self.observed, &journal.data, activity);
        let cause = self.timer.poll_read_cause(has_hint, now.since_boot);
        if let Some(cause) = cause {
            self.read_settings(device, journal, activity, cause, now)?;
        }
        if self.update_lock_detectors(journal, activity, now) && cause.is_none() {
            // Reread the settings, so that a changed application clock is not misdetected as a
            // lock.
            self.read_settings(device, journal, activity, ReadCause::Due, now)?;
        }
        self.verify_last_write(journal, activity, policy, now);
        Ok(())
    }

    fn read_store(&mut self, journal: &mut Journal, now: Timestamp) {
        self.last_store_read_time = Some(now.since_boot);
        let mut holds = journal.store.read_holds(now);
        // A monitoring process may lack access to the store, and must still report drift.
        if self.is_monitoring {
            holds.0.retain(|hold| !matches!(hold, Hold::Unreadable(_)));
        }
        if journal.reload_from_store() | std::mem::take(&mut journal.has_recovered) {
            self.timer.force_read();
        }
        if SettingKind::ALL
            .into_iter()
            .any(|kind| self.observed.holds.covers_setting(kind) && !holds.covers_setting(kind))
        {
            self.reclaim_settings(journal, |kind| !holds.covers_setting(kind));
        }
        self.observed.holds = holds;
        if journal.data.get_write_count() != self.known_write_count {
            self.known_write_count = journal.data.get_write_count();
            self.observed.lock_detectors = PerSetting::default();
        }
    }

    /// Records the jobs in `users`, which may set the GPU's clocks. Call before each poll.
    pub(crate) fn record_jobs(&mut self, journal: &mut Journal, users: &GpuUsers) {
        let is_enforcing = self.is_enforcing;
        self.observed.are_jobs_unreadable = users.are_jobs_unreadable && is_enforcing;
        if let Some(job_id) = &users.possible_job_id {
            self.observed.job_id = Some(job_id.clone());
            return;
        }
        if self.observed.are_jobs_unreadable {
            self.observed.job_id.get_or_insert_with(|| "unknown".into());
            return;
        }
        let job_ids = &users.job_ids;
        let is_first_pass = self.previous_job_ids.is_none();
        let mut previous = self.previous_job_ids.replace(job_ids.clone()).unwrap_or_default();
        // The jobs may have changed while no enforcer was running.
        if is_enforcing && is_first_pass {
            journal.reload_from_store();
            previous = journal.data.job_ids.clone();
        }
        if is_enforcing && journal.data.job_ids != *job_ids {
            self.update_journal(journal, |journal_data| journal_data.job_ids = job_ids.clone());
        }
        let have_all_ended =
            !previous.is_empty() && !previous.iter().any(|job_id| job_ids.contains(job_id));
        if have_all_ended {
            self.reclaim_settings(journal, |kind| kind != SettingKind::PowerLimit);
        }
        if !is_first_pass && (previous.is_empty() || self.observed.has_job_just_ended) {
            self.observed.pre_job_values = self.observed.settings.direct_values;
        }
        self.observed.has_job_just_ended = have_all_ended;
        self.observed.may_have_job_lock =
            have_all_ended || (self.observed.may_have_job_lock && job_ids.is_empty());
        self.observed.job_id = job_ids.first().cloned();
    }

    /// Resumes enforcement of the settings selected by `is_reclaimed` after a hold or job ends.
    fn reclaim_settings(
        &mut self,
        journal: &mut Journal,
        is_reclaimed: impl Fn(SettingKind) -> bool,
    ) {
        self.exempt_next_writes(journal, is_reclaimed);
        self.observed.failures = WriteFailures::default();
        self.invalidate_observations();
    }

    /// Keeps the next write of each setting selected by `is_exempt` from counting as a correction.
    pub(crate) fn exempt_next_writes(
        &mut self,
        journal: &mut Journal,
        is_exempt: impl Fn(SettingKind) -> bool,
    ) {
        // Only the enforcing process clears `last_targets`. Another process could detect the end
        // later and exempt a second write from the budget.
        if self.is_enforcing {
            self.update_journal(journal, |journal_data| {
                journal_data.last_targets = SettingValues::from_fn(|kind| {
                    if is_exempt(kind) { None } else { journal_data.last_targets[kind] }
                });
            });
        }
    }

    fn read_settings(
        &mut self,
        device: &mut dyn Device,
        journal: &mut Journal,
        activity: &ActivitySample,
        cause: ReadCause,
        now: Timestamp,
    ) -> gpuwarden_device::Result<()> {
        if self.last_store_read_time != Some(now.since_boot) {
            self.read_store(journal, now);
        }
        let get_values = |observed: &ObservedState| {
            SettingKind::ALL.map(|kind| observed.settings.get_value(kind))
        };
        let previous = get_values(&self.observed);
        self.observed.read_settings(device, &journal.data, self.last_poll_time.is_none())?;
        self.timer.record_read(
            cause,
            previous != get_values(&self.observed),
            self.read_interval,
            self.slow_interval,
            now.since_boot,
        );
        if self.observed.get_read_error().is_none() {
            let mut pids = Vec::new();
            if originals::needs_process_list(&journal.data, &self.observed) {
                pids = device.list_processes()?;
                if pids.is_empty() && activity.utilization > Some(0.0) {
                    pids.push(UNLISTED_PROCESS);
                }
            }
            let gpu = &self.gpu;
            let observed = &self.observed;
            let result = journal.update_data(|journal_data| {
                originals::update_originals(journal_data, observed, gpu, &pids)
            });
            self.log_store_error_once(result);
        }
        self.observed.sync_lock_detectors(&journal.data);
        Ok(())
    }

    /// Passes `activity` to the lock detectors. Returns whether any has a new `lock_status`.
    fn update_lock_detectors(
        &mut self,
        journal: &mut Journal,
        activity: &ActivitySample,
        now: Timestamp,
    ) -> bool {
        // This is also the time allowed for the clock to settle after a lock write.
        let required_duration = self.slow_interval / DETECTION_DURATION_DIVISOR;
        let duration = self.last_poll_time.map_or(Duration::ZERO, |last_time| {
            now.since_boot.saturating_sub(last_time).min(required_duration)
        });
        self.last_poll_time = Some(now.since_boot);
        if self.observed.limits.is_partial {
            return false;
        }
        if !self.observed.is_externally_managed(SettingKind::Sm) {
            self.observed.sample_history.add_sample(activity);
        }
        let has_settled = now.since_boot >= journal.data.last_write_time + required_duration;
        let sample = ClockSample { activity, duration, required_duration, has_settled };

        let limits = self.observed.limits.clone();
        let mut sustained_clocks = journal.data.sustained_clocks;
        let mut has_new_status = false;
        for clock in SettingKind::CLOCKS {
            if let Some(expected) = ExpectedClock::from_setting(
                self.observed.get_setting(clock, &journal.data),
                &limits,
            ) {
                let detector = &mut self.observed.lock_detectors[clock];
                let previous = detector.lock_status;
                detector.process_sample(&expected, &sample, &mut sustained_clocks);
                has_new_status |=
                    detector.lock_status.is_some() && detector.lock_status != previous;
                if let Some(LockStatus::LimitedTo(lock_mhz)) = detector.lock_status
                    && !self.observed.is_externally_managed(clock)
                {
                    self.observed.sample_history.record_lock(lock_mhz, &limits);
                }
            }
        }
        if sustained_clocks != journal.data.sustained_clocks {
            self.update_journal(journal, |journal_data| {
                journal_data.sustained_clocks = sustained_clocks
            });
        }
        has_new_status
    }

    /// Detects an ineffective lock write from the running clock, because a lock has no read-back.
    fn verify_last_write(
        &mut self,
        journal: &mut Journal,
        activity: &ActivitySample,
        policy: &Policy,
        now: Timestamp,
    ) {
        let limits = self.observed.limits.clone();
        for clock in SettingKind::CLOCKS {
            let Some(expected) = ExpectedClock::from_setting(
                self.observed.get_setting(clock, &journal.data),
                &limits,
            ) else {
                continue;
            };
            let reason = match self.observed.lock_detectors[clock].take_ineffective_write(&expected)
            {
                None => continue,
                Some(LockStatus::LimitedTo(mhz)) if expected.is_above_application_clock(mhz) => {
                    tracing::info!(gpu = %self.gpu, "the GPU boosts to {mhz} MHz, above its application clock: a lock reset had no effect");
                    self.observed.sample_history.boosts_above_application_clock = true;
                    self.observed.lock_detectors[clock].lock_status = None;
                    continue;
                }
                Some(LockStatus::LimitedTo(mhz)) if expected.can_be_max_sustained_clock(mhz) => {
                    tracing::info!(gpu = %self.gpu, "recording {mhz} MHz as the maximum sustained clock: a lock reset had no effect");
                    self.update_journal(journal, |journal_data| {
                        journal_data.sustained_clocks.max_sustained_clock_mhz = Some(mhz)
                    });
                    self.observed.lock_detectors[clock].lock_status = None;
                    continue;
                }
                Some(LockStatus::LimitedTo(mhz)) => {
                    format!(
                        "{clock}: stays at {mhz} MHz under load, with no throttle reason and no lock to clear"
                    )
                }
                Some(LockStatus::LockLost) if expected.is_idle_below_lock(activity) => {
                    tracing::info!(gpu = %self.gpu, "the GPU idles below its lock, so the lock is verified only under load");
                    self.observed.sample_history.idles_below_lock = true;
                    self.observed.lock_detectors[clock].record_write(expected.owned_lock_mhz);
                    continue;
                }
                Some(LockStatus::LockLost) => {
                    "the driver accepted the lock, but the running clock does not match it".into()
                }
            };
            self.observed.failures.schedule_retry(clock, reason, false, policy, now.since_boot);
        }
    }

    pub(crate) fn update_journal(
        &mut self,
        journal: &mut Journal,
        edit: impl FnOnce(&mut JournalData),
    ) {
        let result = journal.update_data(edit);
        self.log_store_error_once(result);
    }

    fn log_store_error_once(&mut self, result: Result<(), String>) {
        if let Err(error) = result
            && !self.has_logged_store_error
        {
            self.has_logged_store_error = true;
            tracing::warn!(gpu = %self.gpu, "cannot persist original settings across a restart: {error}");
        }
    }
}
