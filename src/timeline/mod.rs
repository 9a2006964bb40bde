//! Recent events and per-GPU time series, for the status page. The data is bounded in size and is
//! not persisted.

mod events;
mod throttling;
mod time_series;

use std::collections::BTreeMap;

pub(crate) use events::{EventKind, EventLog, TimelineEvent};
pub(crate) use time_series::{STEP_SECONDS, TimeSeries};

pub(crate) struct Timeline {
    /// Nothing is known about the time before this.
    pub(crate) start_unix_seconds: f64,
    pub(crate) node_events: EventLog,
    /// Keyed by GPU location.
    pub(crate) gpus: BTreeMap<String, GpuTimeline>,
}

#[derive(Default)]
pub(crate) struct GpuTimeline {
    pub(crate) events: EventLog,
    pub(crate) time_series: TimeSeries,
}

impl Timeline {
    pub(crate) fn new() -> Self {
        let start_unix_seconds = crate::time::get_unix_time();
        Self { start_unix_seconds, node_events: EventLog::default(), gpus: BTreeMap::new() }
    }

    pub(crate) fn get_or_insert_gpu(&mut self, location: &str) -> &mut GpuTimeline {
        self.gpus.entry(location.into()).or_default()
    }
}
