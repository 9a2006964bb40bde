//! The JSON of `/api/v1/events` and `/api/v1/history`.

use serde::Serialize;

use crate::{
    snapshot::Snapshot,
    time::get_unix_time,
    timeline::{STEP_SECONDS, Timeline, TimelineEvent},
};

#[derive(Serialize)]
struct EventView<'a> {
    uuid: Option<&'a str>,
    #[serde(rename = "gpu")]
    gpu_index: Option<u32>,
    #[serde(flatten)]
    event: &'a TimelineEvent,
}

#[derive(Serialize)]
struct TimelineResponse<T> {
    now_unix_seconds: f64,
    #[serde(flatten)]
    payload: T,
}

pub(crate) fn encode_events_json(snapshot: &Snapshot, timeline: &Timeline) -> Vec<u8> {
    #[derive(Serialize)]
    struct EventsView<'a> {
        start_unix_seconds: f64,
        events: Vec<EventView<'a>>,
    }
    let gpus = snapshot.devices.list_gpus();
    let mut events: Vec<_> = timeline
        .node_events
        .events
        .iter()
        .map(|event| EventView { uuid: None, gpu_index: None, event })
        .collect();
    for (uuid, gpu) in &gpus {
        let gpu_events = timeline
            .gpus
            .get(&gpu.identity.get_location())
            .into_iter()
            .flat_map(|gpu_timeline| &gpu_timeline.events.events);
        events.extend(gpu_events.map(|event| EventView {
            uuid: Some(uuid),
            gpu_index: Some(gpu.identity.index),
            event,
        }));
    }
    events.sort_by(|left, right| left.event.unix_seconds.total_cmp(&right.event.unix_seconds));
    encode_response(EventsView { start_unix_seconds: timeline.start_unix_seconds, events })
}

pub(crate) fn encode_history_json(snapshot: &Snapshot, timeline: &Timeline) -> Vec<u8> {
    #[derive(Serialize)]
    struct GpuHistoryView<T> {
        uuid: String,
        points: T,
    }
    #[derive(Serialize)]
    struct HistoryView<T> {
        step_seconds: f64,
        gpus: Vec<GpuHistoryView<T>>,
    }
    let gpus = snapshot.devices.list_gpus().into_iter().filter_map(|(uuid, gpu)| {
        Some(GpuHistoryView {
            uuid,
            points: &timeline.gpus.get(&gpu.identity.get_location())?.time_series.points,
        })
    });
    encode_response(HistoryView { step_seconds: STEP_SECONDS, gpus: gpus.collect() })
}

fn encode_response(payload: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&TimelineResponse { now_unix_seconds: get_unix_time(), payload })
        .expect("all map keys serialize as strings")
}
