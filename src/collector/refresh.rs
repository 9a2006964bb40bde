//! Refreshes the readings for a request (invariant 11), within a rate limit and a timeout.
//!
//! Each refresh has an ID. An actor reads every group that was requested after the last ID that it
//! served, so concurrent requests share one read.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use enum_map::EnumMap;
use gpuwarden_device::ReadingGroup;

use super::{Collector, SharedState};
use crate::{rate_limit::RateLimit, snapshot::Snapshot};

/// The maximum time that a request waits for the GPUs.
pub(crate) const REFRESH_TIMEOUT: Duration = Duration::from_millis(250);
/// The number of refreshes that may be made at once, before the limit of one per `poll.interval`.
const REFRESH_BURST_SIZE: u32 = 4;
/// The part of the burst that commands cannot use, so that a `status` loop leaves two Prometheus
/// servers their own readings.
const SCRAPER_RESERVE: u32 = 2;
/// A reading that a refresh has failed to replace is still served up to this age, or up to two
/// `poll.interval`s if that is longer.
const MAX_STALE_AGE: Duration = Duration::from_secs(2);

/// The groups that vary with the load, or that accumulate time or energy.
pub(crate) const SCRAPE_GROUPS: &[ReadingGroup] = &[
    ReadingGroup::Activity,
    ReadingGroup::Energy,
    ReadingGroup::Traffic,
    ReadingGroup::Fans,
    ReadingGroup::Workloads,
    ReadingGroup::Profiling,
    ReadingGroup::PeakPower,
];

/// The source of a refresh request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RefreshClient {
    /// `/metrics`.
    Scraper,
    /// A command such as `status`, which also gets the current settings.
    Command,
    /// `/api/v1/gpus`, which causes no slow driver call.
    StatusPage,
    /// A privileged command that has changed a hold, which the enforcers must see. It has no limit.
    HoldChange,
}

impl Collector {
    /// Returns the groups that a request of `client` refreshes.
    fn get_groups(&self, client: RefreshClient) -> Vec<ReadingGroup> {
        let is_exported = |group: &ReadingGroup| self.config.exported_groups[*group];
        match client {
            RefreshClient::Scraper => SCRAPE_GROUPS.iter().copied().filter(is_exported).collect(),
            RefreshClient::Command => [SCRAPE_GROUPS, &[ReadingGroup::Clocks]].concat(),
            RefreshClient::StatusPage => vec![ReadingGroup::Activity],
            RefreshClient::HoldChange => vec![ReadingGroup::Clocks],
        }
    }
}

/// The refreshes that have been requested so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct RefreshRequests {
    pub(crate) latest_id: u64,
    /// The latest refresh that included each group.
    ids_by_group: EnumMap<ReadingGroup, u64>,
}

impl RefreshRequests {
    /// The groups that have been requested since the refresh `served_id`.
    pub(crate) fn get_groups_since(&self, served_id: u64) -> EnumMap<ReadingGroup, bool> {
        self.ids_by_group.map(|_, id| id > served_id)
    }
}

/// The refresh progress of one attached actor.
struct ActorProgress {
    served_id: u64,
    /// Set during a poll.
    poll_start_time: Option<Instant>,
}

pub(crate) struct RefreshState {
    rate_limit: RateLimit,
    /// When each group was last requested.
    request_times: EnumMap<ReadingGroup, Option<Instant>>,
    /// By GPU key. A GPU that is down, or whose driver is closed, has no entry.
    actors: HashMap<Arc<str>, ActorProgress>,
}

impl RefreshState {
    pub(crate) fn new(interval: Duration) -> Self {
        Self {
            rate_limit: RateLimit::new(interval, REFRESH_BURST_SIZE),
            request_times: EnumMap::default(),
            actors: HashMap::new(),
        }
    }

    pub(crate) fn record_poll_start(&mut self, key: &str) {
        if let Some(actor) = self.actors.get_mut(key) {
            actor.poll_start_time = Some(Instant::now());
        }
    }

    pub(crate) fn record_poll_end(&mut self, key: &Arc<str>, served_id: u64) {
        self.actors.insert(key.clone(), ActorProgress { served_id, poll_start_time: None });
    }

    pub(crate) fn remove_actor(&mut self, key: &str) {
        self.actors.remove(key);
    }

    /// Whether every actor has served the refresh `id`, except those whose current poll started
    /// more than `timeout` ago.
    fn is_complete(&self, id: u64, timeout: Duration) -> bool {
        self.actors.values().all(|actor| {
            actor.served_id >= id
                || actor.poll_start_time.is_some_and(|time| time.elapsed() > timeout)
        })
    }
}

impl Collector {
    /// Refreshes the readings that `client` gets, unless the rate limit is exceeded.
    pub(crate) async fn refresh_readings(&self, client: RefreshClient) {
        let id = self.admit_request(client);
        let wait_until_complete = async {
            loop {
                let poll_ended = self.poll_ended_async.notified();
                if self.shared_state.lock().refresh_state.is_complete(id, REFRESH_TIMEOUT) {
                    return;
                }
                poll_ended.await;
            }
        };
        let _ = tokio::time::timeout(REFRESH_TIMEOUT, wait_until_complete).await;
        self.expire_hung_calls();
    }

    /// Like `refresh_readings`, for a collector that runs inside a command. There is no rate limit.
    pub(crate) fn refresh_readings_blocking(&self, timeout: Duration) {
        self.wait_for_groups(&self.get_groups(RefreshClient::Command), timeout);
        self.expire_hung_calls();
    }

    /// Like `refresh_readings` for a scraper, on a thread whose own timer limits its rate.
    pub(crate) fn refresh_for_push(&self) {
        self.wait_for_groups(&self.get_groups(RefreshClient::Scraper), REFRESH_TIMEOUT);
        self.expire_hung_calls();
    }

    /// Takes a snapshot after a refresh, without the readings that the refresh failed to replace.
    pub(crate) fn take_current_snapshot(&self, client: RefreshClient) -> Snapshot {
        let mut snapshot = self.store.take_snapshot();
        let max_age = MAX_STALE_AGE.max(self.config.timing.interval * 2);
        let mut groups = self.get_groups(client);
        // No timer bounds the age of these, unless they are exported.
        let untimed_groups = [ReadingGroup::Traffic, ReadingGroup::Fans, ReadingGroup::Profiling];
        groups.extend(
            untimed_groups.into_iter().filter(|group| !self.config.exported_groups[*group]),
        );
        snapshot.omit_stale_readings(&groups, max_age);
        snapshot
    }

    /// Attributes usage up to now, since a workload may end before the next service starts.
    pub(crate) fn close_usage_intervals(&self, timeout: Duration) {
        self.shared_state.lock().control.are_enforcers_stopped = true;
        let has_running_workload = self.store.with_devices(|devices| {
            devices.gpus.values().any(|gpu| gpu.usage_table.has_running_workload())
        });
        if has_running_workload {
            self.wait_for_groups(&[ReadingGroup::Energy], timeout);
        }
    }

    pub(super) fn wait_for_groups(&self, groups: &[ReadingGroup], timeout: Duration) {
        let shared = &mut self.shared_state.lock();
        let id = self.request_groups(shared, groups);
        self.poll_ended.wait_while_for(
            shared,
            |shared| !shared.refresh_state.is_complete(id, timeout),
            timeout,
        );
    }

    /// Returns the ID of the refresh that serves `client`: one in progress or a new one. A client
    /// over the rate limit refreshes only the groups that were not requested in the last
    /// `poll.interval`.
    fn admit_request(&self, client: RefreshClient) -> u64 {
        let shared = &mut *self.shared_state.lock();
        let mut groups = self.get_groups(client);
        let ids = groups.iter().map(|group| shared.control.refresh_requests.ids_by_group[*group]);
        let state = &shared.refresh_state;
        let is_shared = !state.is_complete(ids.min().unwrap_or_default(), REFRESH_TIMEOUT);
        let is_outdated = |group: ReadingGroup| {
            state.request_times[group]
                .is_none_or(|time| time.elapsed() >= self.config.timing.interval)
        };
        let is_admitted = match client {
            RefreshClient::HoldChange => true,
            _ if is_shared => return shared.control.refresh_requests.latest_id,
            RefreshClient::Scraper => state.rate_limit.try_acquire(),
            // The reserve does not keep a command on outdated readings, but its refresh still counts.
            RefreshClient::Command if is_outdated(ReadingGroup::Energy) => {
                state.rate_limit.try_acquire()
            }
            RefreshClient::Command => state.rate_limit.try_acquire_with_reserve(SCRAPER_RESERVE),
            RefreshClient::StatusPage => false,
        };
        groups.retain(|group| is_admitted || is_outdated(*group));
        if groups.is_empty() {
            shared.control.refresh_requests.latest_id
        } else {
            self.request_groups(shared, &groups)
        }
    }

    fn request_groups(&self, shared: &mut SharedState, groups: &[ReadingGroup]) -> u64 {
        let requests = &mut shared.control.refresh_requests;
        requests.latest_id += 1;
        for group in groups {
            requests.ids_by_group[*group] = requests.latest_id;
            shared.refresh_state.request_times[*group] = Some(Instant::now());
        }
        // If no GPU responds, nothing else invalidates a cached response whose readings are stale.
        self.store.increment_version();
        self.control_changed.notify_all();
        requests.latest_id
    }
}
