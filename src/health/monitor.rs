//! Owns the fault state of every location. Persists each change, and logs each fault and XID.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use gpuwarden_device::{GpuIdentity, Vendor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    CardStore, EventTime, Fault, FaultState, HealthOverrides, RemediationAction, StoredFaultState,
    card_store::get_card_id,
};
use crate::{
    state::StateDirectory,
    timeline::{EventKind, Timeline},
};

/// The location whose fault state all of the node's NVSwitches share.
pub(crate) const NVSWITCH_LOCATION: &str = "nvswitches";
/// Repeats of an XID within this time are not logged.
const XID_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The fault state of the whole node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FaultTable {
    /// Increases with every change.
    pub(crate) version: u64,
    /// By location, since the kernel log identifies a GPU only by its PCI address.
    #[serde(rename = "histories")]
    pub(crate) fault_states: BTreeMap<String, Arc<FaultState>>,
    /// The locations whose file is corrupt or has a newer format version. Such a file may contain
    /// an active fault.
    pub(crate) unreadable_locations: BTreeSet<String>,
    /// Whether the kernel log can be read and parsed. `None` if reading it is disabled.
    pub(crate) is_kernel_log_up: Option<bool>,
    /// The sequence number of the last record, while the log is being followed.
    pub(crate) log_sequence: Option<u64>,
    pub(crate) overrides: HealthOverrides,
    /// `poll.slow_interval`, the unit of `ClearCondition::AfterIntervals`.
    pub(crate) slow_interval: Duration,
}

impl FaultTable {
    pub(crate) fn get_current_time(&self) -> EventTime {
        EventTime::now(self.log_sequence)
    }

    /// Adds the faults that only `other`, the table of another service on the node, has.
    pub(crate) fn merge_faults(&mut self, other: &Self) {
        self.is_kernel_log_up = self.is_kernel_log_up.max(other.is_kernel_log_up);
        self.log_sequence = self.log_sequence.max(other.log_sequence);
        for (location, other_state) in &other.fault_states {
            let faults =
                &mut self.get_fault_state_mut(location, other_state.stored.vendor).stored.faults;
            for (fault, active) in &other_state.stored.faults {
                faults.entry(*fault).or_insert_with(|| active.clone());
            }
        }
    }

    pub(crate) fn get_fault_state(&self, location: &str) -> &FaultState {
        static EMPTY: LazyLock<FaultState> = LazyLock::new(FaultState::default);
        self.fault_states.get(location).map_or(&EMPTY, |fault_state| fault_state)
    }

    pub(crate) fn get_fault_state_mut(
        &mut self,
        location: &str,
        vendor: Vendor,
    ) -> &mut FaultState {
        let fault_state = Arc::make_mut(self.fault_states.entry(location.into()).or_default());
        fault_state.stored.vendor = vendor;
        fault_state
    }
}

/// What has been logged and stored so far.
#[derive(Default)]
struct ReportedState {
    /// Each location's state when it was last logged.
    states: BTreeMap<String, StoredFaultState>,
    /// The locations whose entry in `states` has not been saved yet.
    unsaved_locations: BTreeSet<String>,
    has_logged_save_error: bool,
    logged_file_errors: BTreeSet<String>,
    link_faults: BTreeSet<(String, Fault)>,
    xid_log_times: HashMap<(String, u64), Instant>,
}

/// Shared by the collector, the event listeners and the kernel log reader.
pub(crate) struct HealthMonitor {
    table: Mutex<FaultTable>,
    /// Held during file writes, and so never locked while `table` is.
    reported: Mutex<ReportedState>,
    state_directory: Option<StateDirectory>,
    card_store: Option<CardStore>,
    /// False for a command, whose state lacks what the service has recorded since it started.
    should_save: bool,
    timeline: Arc<Mutex<Timeline>>,
}

impl HealthMonitor {
    /// Loads the faults that are stored in `state_directory`.
    pub(crate) fn load_state(
        state_directory: Option<StateDirectory>,
        card_store: Option<CardStore>,
        overrides: HealthOverrides,
        should_save: bool,
        slow_interval: Duration,
        timeline: Arc<Mutex<Timeline>>,
    ) -> Self {
        let mut table = FaultTable { slow_interval, overrides, ..FaultTable::default() };
        let mut reported = ReportedState::default();
        for (location, stored) in state_directory.iter().flat_map(StateDirectory::load_health) {
            match stored {
                Ok(stored) => {
                    reported.states.insert(location.clone(), stored.clone());
                    table
                        .fault_states
                        .insert(location, Arc::new(FaultState::new(stored, EventTime::now(None))));
                }
                Err(error) => {
                    tracing::error!(gpu = location, %error, "cannot read the stored faults");
                    table.unreadable_locations.insert(location);
                }
            }
        }
        Self {
            table: table.into(),
            reported: reported.into(),
            state_directory,
            card_store,
            should_save,
            timeline,
        }
    }

    pub(crate) fn with_table<T>(&self, read: impl FnOnce(&FaultTable) -> T) -> T {
        read(&self.table.lock())
    }

    /// Whether the GPU at `location` has a slowdown fault that no override ignores.
    pub(crate) fn has_slowdown_fault(&self, location: &str) -> bool {
        self.with_table(|table| {
            [Fault::ThermalSlowdown, Fault::PowerBrake].into_iter().any(|fault| {
                table.get_fault_state(location).stored.faults.contains_key(&fault)
                    && table.overrides.get_severity(fault, None).is_some()
            })
        })
    }

    /// Changes the table in memory. The next `save_changes` logs and stores the result.
    pub(crate) fn update_table<T>(&self, edit: impl FnOnce(&mut FaultTable) -> T) -> T {
        let table = &mut self.table.lock();
        table.version += 1;
        edit(table)
    }

    /// Changes one location's state, and logs and stores the result.
    pub(crate) fn update_fault_state(
        &self,
        location: &str,
        vendor: Vendor,
        edit: impl FnOnce(&mut FaultState, EventTime),
    ) {
        let stored = self.update_table(|table| {
            let now = table.get_current_time();
            let fault_state = table.get_fault_state_mut(location, vendor);
            edit(fault_state, now);
            fault_state.stored.clone()
        });
        if self.reported.lock().states.get(location) != Some(&stored) {
            self.save_changes();
        }
    }

    /// Records which card is at the location of `gpu`, and loads its faults from earlier boots. Call
    /// for each new driver handle.
    pub(crate) fn attach_card(&self, gpu: &Arc<GpuIdentity>) {
        let record = self.card_store.as_ref().map_or(Ok(None), |store| store.load_record(gpu));
        if let Err(error) = &record {
            tracing::error!(%gpu, %error, "cannot read the card's stored faults");
        }
        self.update_fault_state(&gpu.get_location(), gpu.vendor, |fault_state, now| {
            fault_state.has_unreadable_card = record.is_err();
            let stored = &mut fault_state.stored;
            let previous_gpu = stored.gpu.replace(gpu.clone());
            if let Some(previous_gpu) = &previous_gpu {
                if get_card_id(previous_gpu) == get_card_id(gpu) {
                    return;
                }
                // The history belongs to the card that has been swapped out.
                stored.faults.retain(|fault, _| {
                    fault.get_declaration().action != RemediationAction::Replace
                });
                stored.reset_times.clear();
                stored.ended_faults.clear();
            }
            if let (Some(store), Ok(Some(record))) = (&self.card_store, record) {
                store.merge_record(record, fault_state, now);
            }
        });
    }

    /// Applies the results of `gpuwarden diagnose`, and then the requests from `gpuwarden health
    /// --clear`. An unreadable file is logged and ignored.
    pub(crate) fn apply_command_files(&self) {
        let Some(state_directory) = &self.state_directory else { return };
        for (location, record) in state_directory.load_diagnostics() {
            match record {
                Ok(Some(record)) => self.update_table(|table| {
                    let now = table.get_current_time();
                    table
                        .get_fault_state_mut(&location, Vendor::Nvidia)
                        .apply_diagnostic(record, now);
                }),
                Ok(None) => {}
                Err(error) => self.log_unreadable_file(&error),
            }
        }
        for (location, request) in state_directory.load_clear_requests() {
            match request {
                Ok(request) => self.update_table(|table| {
                    if let Some((fault_state, request)) =
                        table.fault_states.get_mut(&location).zip(request)
                    {
                        Arc::make_mut(fault_state)
                            .apply_clear_request(request, EventTime::now(None));
                    }
                }),
                Err(error) => self.log_unreadable_file(&error),
            }
        }
        if self.with_table(|table| !table.unreadable_locations.is_empty()) {
            let files = state_directory.load_health().into_iter();
            let unreadable =
                files.filter_map(|(location, stored)| stored.err().and(Some(location)));
            self.update_table(|table| table.unreadable_locations = unreadable.collect());
        }
        self.save_changes();
    }

    fn log_unreadable_file(&self, error: &std::io::Error) {
        if self.reported.lock().logged_file_errors.insert(error.to_string()) {
            tracing::warn!(%error, "ignoring an unreadable file");
        }
    }

    /// Clears the transient faults that have expired, including those of the NVSwitches, which are
    /// not polled. Also retries failed saves.
    pub(crate) fn expire_faults(&self) {
        self.update_table(|table| {
            let now = table.get_current_time();
            for fault_state in table.fault_states.values_mut() {
                if !fault_state.stored.faults.is_empty() {
                    Arc::make_mut(fault_state).expire_faults(now, table.slow_interval);
                }
            }
        });
        self.save_changes();
    }

    /// Logs the faults that have started or ended, and stores each state whose file is outdated.
    pub(crate) fn save_changes(&self) {
        let reported = &mut *self.reported.lock();
        let changed: Vec<_> = self.with_table(|table| {
            let states = table
                .fault_states
                .iter()
                .map(|(location, fault_state)| (location, &fault_state.stored));
            states
                .filter(|(location, stored)| reported.states.get(*location) != Some(stored))
                .map(|(location, stored)| (location.clone(), stored.clone()))
                .collect()
        });
        for (location, stored) in changed {
            let previous = reported.states.insert(location.clone(), stored.clone());
            self.log_changes(&location, &previous.unwrap_or_default(), &stored);
            reported.unsaved_locations.insert(location);
        }
        let Some(state_directory) = self.state_directory.as_ref().filter(|_| self.should_save)
        else {
            return;
        };
        reported.unsaved_locations.retain(|location| {
            // Invariant 13: a file that cannot be read is kept.
            if self.with_table(|table| table.unreadable_locations.contains(location)) {
                return false;
            }
            let stored = &reported.states[location];
            let has_unreadable_card = self.with_table(|table| table.get_fault_state(location).has_unreadable_card);
            let card_store = self.card_store.as_ref().filter(|_| !has_unreadable_card);
            let card_result = card_store.map_or(Ok(()), |store| store.save_record(stored));
            let Err(error) = state_directory.save_health(location, stored).and(card_result) else { return false };
            if !stored.faults.is_empty() && !reported.has_logged_save_error {
                reported.has_logged_save_error = true;
                tracing::warn!(
                    "cannot save fault state for {location}, so a restart or a reboot can lose it: {error}"
                );
            }
            true
        });
    }

    fn log_changes(&self, location: &str, previous: &StoredFaultState, current: &StoredFaultState) {
        for (fault, active) in &current.faults {
            if !previous.faults.contains_key(fault) {
                self.log_fault(location, *fault, &active.evidence.detail);
            }
        }
        for fault in previous.faults.keys().filter(|fault| !current.faults.contains_key(fault)) {
            self.log_fault_end(location, *fault);
        }
    }

    /// Logs changes in the link faults, which are derived by peer comparison and so are not part of
    /// any `FaultState`. `details` maps each active location and fault to its detail text.
    pub(crate) fn log_link_faults(&self, details: BTreeMap<(String, Fault), String>) {
        let logged = &mut self.reported.lock().link_faults;
        for (key @ (location, fault), detail) in &details {
            if !logged.contains(key) {
                self.log_fault(location, *fault, detail);
            }
        }
        for (location, fault) in logged.iter().filter(|key| !details.contains_key(key)) {
            self.log_fault_end(location, *fault);
        }
        *logged = details.into_keys().collect();
    }

    fn log_fault(&self, location: &str, fault: Fault, detail: &str) {
        let declaration = fault.get_declaration();
        let severity = self.with_table(|table| {
            table.overrides.get_severity(fault, super::ErrorCode::parse(detail))
        });
        let kind = EventKind::Fault { fault: fault.to_string(), is_ignored: severity.is_none() };
        let severity = severity.map_or("ignore", <&str>::from);
        tracing::warn!(gpu = location, %fault, %severity, action = %declaration.action, detail, "{}", declaration.description);
        self.add_event(
            location,
            kind,
            format!(
                "{} ({})",
                declaration.description.trim_end_matches('.'),
                detail.replace('_', " ")
            ),
        );
    }

    fn log_fault_end(&self, location: &str, fault: Fault) {
        tracing::info!(gpu = location, %fault, "fault cleared");
        let message = format!("the fault has ended: {}", fault.to_string().replace('_', " "));
        self.add_event(location, EventKind::FaultEnded { fault: fault.to_string() }, message);
    }

    fn add_event(&self, location: &str, kind: EventKind, message: String) {
        let mut timeline = self.timeline.lock();
        let events = if location == NVSWITCH_LOCATION {
            &mut timeline.node_events
        } else {
            &mut timeline.get_or_insert_gpu(location).events
        };
        events.add_event(kind, message);
    }

    pub(super) fn log_xid(&self, location: &str, xid: u64) {
        let times = &mut self.reported.lock().xid_log_times;
        times.retain(|_, time| time.elapsed() < XID_LOG_INTERVAL);
        times.entry((location.into(), xid)).or_insert_with(|| {
            tracing::warn!(gpu = location, xid, "XID error");
            Instant::now()
        });
    }
}
