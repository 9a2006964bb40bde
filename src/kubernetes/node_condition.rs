//! Maintains the `GpuUnhealthy` condition on this pod's Node, and posts an Event when it changes.

use std::{
    path::Path,
    time::{Instant, SystemTime},
};

use anyhow::Context;
use serde_json::{Value, json};

use super::api_server::ApiServerClient;
use crate::{
    collector::Collector,
    health::{HealthState, NodeHealth},
    log::escape_control_characters,
};

const CONDITION_TYPE: &str = "GpuUnhealthy";
/// The heartbeat period, in slow intervals. A heartbeat also restores a deleted condition.
const HEARTBEAT_INTERVALS: u32 = 30;

#[derive(Clone, PartialEq)]
struct NodeCondition {
    status: &'static str,
    reason: String,
    message: String,
    is_healthy: bool,
}

impl NodeCondition {
    fn from_health(health: &NodeHealth) -> Self {
        let worst_fault =
            health.list_unhealthy_gpus().into_iter().find_map(|gpu| gpu.status.faults.first());
        let (status, reason) = match (health.compute_state(), worst_fault) {
            (HealthState::Failed, Some(worst_fault)) => {
                ("True", format!("{:?}", worst_fault.fault))
            }
            (HealthState::Failed | HealthState::Unknown, _) => ("Unknown", "GpusUnread".into()),
            (HealthState::Degraded, _) => ("False", "GpuDegraded".into()),
            (HealthState::Ok, _) => ("False", "GpusHealthy".into()),
        };
        Self {
            status,
            reason,
            message: escape_control_characters(&health.format_summary()),
            is_healthy: health.compute_state() == HealthState::Ok,
        }
    }
}

/// Runs on a dedicated thread, so that a slow or unreachable API server blocks nothing else.
pub(crate) fn maintain_condition(
    collector: &Collector,
    node_name: &str,
    credentials_directory: &Path,
) {
    let timing = &collector.config.timing;
    let mut last_published = None::<(NodeCondition, Instant)>;
    let mut is_failing = false;
    let mut is_event_pending = false;
    collector.wait_until_ready();
    loop {
        let condition =
            NodeCondition::from_health(&collector.store.take_snapshot().evaluate_node_health());
        let is_up_to_date = |(last_condition, publish_time): &(NodeCondition, Instant)| {
            *last_condition == condition
                && publish_time.elapsed() < timing.slow_interval * HEARTBEAT_INTERVALS
        };
        if !last_published.as_ref().is_some_and(is_up_to_date)
            && !collector.get_control().is_standby
        {
            let client = ApiServerClient::new(credentials_directory);
            match client.and_then(|client| {
                publish_condition(&client, node_name, &condition, &mut is_event_pending)
            }) {
                Ok(()) => {
                    last_published = Some((condition, Instant::now()));
                    is_failing = false;
                }
                Err(error) => {
                    if !is_failing {
                        tracing::warn!(
                            "cannot set the node's {CONDITION_TYPE} condition: {error:#}"
                        );
                    }
                    last_published = None;
                    is_failing = true;
                }
            }
            collector
                .store
                .update_service(|service| service.is_node_condition_up = Some(!is_failing));
        }
        std::thread::sleep(if is_failing { timing.slow_interval } else { timing.interval });
    }
}

fn publish_condition(
    client: &ApiServerClient,
    node_name: &str,
    condition: &NodeCondition,
    is_event_pending: &mut bool,
) -> anyhow::Result<()> {
    let patch_status =
        |patch: Value| client.patch_resource(&format!("/api/v1/nodes/{node_name}/status"), &patch);
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    // An empty patch returns the Node, so the service account needs no `get` permission.
    let node = patch_status(json!({}))?;
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    let previous = conditions.find(|condition| condition["type"] == CONDITION_TYPE);

    let NodeCondition { status, reason, message, is_healthy } = condition;
    *is_event_pending |= previous.map_or(!is_healthy, |previous| previous["reason"] != **reason);
    let mut update = json!({"type": CONDITION_TYPE, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now});
    if previous.is_none_or(|previous| previous["status"] != *status) {
        update["lastTransitionTime"] = now.clone().into();
    }
    patch_status(json!({"status": {"conditions": [update]}}))?;

    if !*is_event_pending {
        return Ok(());
    }
    // `kubectl describe node` looks for events whose object has the node's name as its UID.
    let event = json!({
        "metadata": {"generateName": "gpuwarden-"},
        "involvedObject": {"kind": "Node", "name": node_name, "uid": node_name},
        "type": if *is_healthy { "Normal" } else { "Warning" },
        "reason": reason,
        "message": message,
        "source": {"component": "gpuwarden", "host": node_name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    client
        .create_resource("/api/v1/namespaces/default/events", &event)
        .with_context(|| format!("cannot post the event for node {node_name}"))?;
    *is_event_pending = false;
    Ok(())
}
