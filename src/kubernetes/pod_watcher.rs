//! Lists and watches this node's pods on the API server, for their labels and HAMi's allocations.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::ensure;
use regex_lite::Regex;
use serde::Deserialize;

use super::api_server::ApiServerClient;
use crate::{
    accounting::{LabelMap, PodMetadata, PodTable, sanitize_label_name},
    collector::Collector,
    config::Config,
};

/// The API server ends each watch after this time. The next one continues from the last event.
const WATCH_DURATION: Duration = Duration::from_mins(5);
/// The maximum delay after a failure, in slow intervals.
const MAX_RETRY_INTERVALS: u32 = 6;

#[derive(Deserialize)]
struct PodList {
    metadata: ObjectMetadata,
    items: Vec<Pod>,
}

#[derive(Deserialize)]
struct WatchEvent {
    #[serde(rename = "type")]
    kind: String,
    object: Pod,
}

/// A bookmark has only `metadata.resourceVersion`, and an error only `message`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: ObjectMetadata,
    spec: PodSpec,
    message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObjectMetadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    labels: LabelMap,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(default, rename = "hami.io/vgpu-devices-allocated")]
    hami_devices: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    init_containers: Option<Vec<Container>>,
    containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
}

/// The annotation has an entry for each container, which ends with `;`. In an entry, each device
/// is `UUID,type,memory,cores` and ends with `:`. Older releases have no entry for init containers.
fn parse_hami_uuids(annotation: &str, spec: &PodSpec) -> BTreeMap<String, Vec<String>> {
    let containers = spec.containers.as_deref().unwrap_or_default();
    let has_init_entries = annotation.split_terminator(';').count() > containers.len();
    let init_containers = spec.init_containers.iter().flatten().filter(|_| has_init_entries);
    let parse_entry = |entry: &str| {
        // A MIG device is its GPU's UUID with a suffix such as `[1-2]`.
        let devices = entry.split_terminator(':');
        devices.filter_map(|device| device.split([',', '[']).next()).map(String::from).collect()
    };
    let entries = init_containers.chain(containers).zip(annotation.split_terminator(';'));
    entries
        .filter(|(_, entry)| !entry.is_empty())
        .map(|(container, entry)| (container.name.clone(), parse_entry(entry)))
        .collect()
}

pub(crate) struct PodWatcher {
    collector: Arc<Collector>,
    config: Config,
    dcgm_label_patterns: Vec<Regex>,
    /// The request path for this node's pods, with its query string.
    path: String,
}

impl PodWatcher {
    pub(crate) fn new(
        collector: Arc<Collector>,
        config: &Config,
        node_name: &str,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            collector,
            config: config.clone(),
            dcgm_label_patterns: config.dcgm.compile_label_patterns()?,
            path: format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node_name}"),
        })
    }

    /// Runs on a dedicated thread. While the API server is unreachable, the last pods stay valid.
    pub(crate) fn run_loop(self) {
        let slow_interval = self.config.poll.slow_interval;
        let mut failure_count = 0;
        loop {
            let result = self.list_pods().and_then(|mut resource_version| {
                loop {
                    let start_time = Instant::now();
                    self.watch_pods(&mut resource_version)?;
                    failure_count = 0;
                    // A proxy may close each watch at once.
                    std::thread::sleep(slow_interval.saturating_sub(start_time.elapsed()));
                }
            });
            let Err::<std::convert::Infallible, _>(error) = result;
            // A watch that ends with an error is routine, so only a second failure is reported.
            failure_count += 1;
            if failure_count == 2 {
                tracing::warn!("cannot watch this node's pods: {error:#}");
            }
            if failure_count >= 2 {
                self.publish_status(false);
            }
            // Jitter spreads the requests of a fleet after an outage.
            let delay = slow_interval * failure_count.min(MAX_RETRY_INTERVALS);
            std::thread::sleep(delay.mul_f64(0.1 + fastrand::f64() * 0.9));
        }
    }

    fn publish_status(&self, is_up: bool) {
        self.collector.store.update_service(|service| service.is_pod_watch_up = Some(is_up));
    }

    fn create_client(&self) -> anyhow::Result<ApiServerClient> {
        ApiServerClient::new(&self.config.health.credentials_dir)
    }

    /// Replaces the table, and returns the list's resource version.
    fn list_pods(&self) -> anyhow::Result<String> {
        // With `resourceVersion=0` the API server responds from its cache, and does not query etcd.
        let path = format!("{}&resourceVersion=0", self.path);
        let list: PodList =
            serde_json::from_reader(self.create_client()?.open_stream(&path, Duration::ZERO)?)?;
        let entries = list.items.iter().filter_map(|pod| {
            let key = PodTable::format_key(&pod.metadata.namespace, &pod.metadata.name);
            Some((key, self.extract_metadata(pod)?))
        });
        let pods = Arc::new(PodTable(entries.collect()));
        self.collector.update_claims(|claims| {
            claims.pods = pods;
            claims.is_pod_list_pending = false;
        });
        self.publish_status(true);
        Ok(list.metadata.resource_version)
    }

    /// Applies the events after `resource_version`, and advances it, until the server ends the watch.
    fn watch_pods(&self, resource_version: &mut String) -> anyhow::Result<()> {
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={resource_version}",
            self.path,
            WATCH_DURATION.as_secs()
        );
        let stream = self.create_client()?.open_stream(&path, WATCH_DURATION)?;
        for event in serde_json::Deserializer::from_reader(stream).into_iter() {
            let WatchEvent { kind, object: pod } = event?;
            ensure!(kind != "ERROR", "the watch failed: {:?}", pod.message);
            let key = PodTable::format_key(&pod.metadata.namespace, &pod.metadata.name);
            let metadata = self.extract_metadata(&pod).filter(|_| kind != "DELETED");
            if self.collector.get_control().claims.pods.0.get(&key) != metadata.as_ref() {
                self.collector.update_claims(|claims| {
                    let pods = &mut Arc::make_mut(&mut claims.pods).0;
                    pods.remove(&key);
                    pods.extend(metadata.map(|metadata| (key, metadata)));
                });
            }
            *resource_version = pod.metadata.resource_version;
        }
        Ok(())
    }

    /// Returns `None` if the pod has nothing that the configuration selects.
    fn extract_metadata(&self, pod: &Pod) -> Option<PodMetadata> {
        let ObjectMetadata { labels, uid, annotations, .. } = &pod.metadata;
        let mut metadata = PodMetadata {
            hami_uuids: parse_hami_uuids(&annotations.hami_devices, &pod.spec),
            ..PodMetadata::default()
        };
        for (key, value) in labels {
            if self.config.workloads.pod_labels.contains(key) {
                metadata.labels.insert(key.clone(), value.clone());
            }
            if self.dcgm_label_patterns.iter().any(|pattern| pattern.is_match(key)) {
                metadata.dcgm_labels.insert(sanitize_label_name(key), value.clone());
            }
        }
        if self.config.dcgm.pod_uid && !uid.is_empty() {
            metadata.dcgm_labels.insert("pod_uid".into(), uid.clone());
        }
        (metadata != PodMetadata::default()).then_some(metadata)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hami_annotation_maps_entries_to_containers() {
        let spec = serde_json::from_value(serde_json::json!({
            "initContainers": [{"name": "init"}],
            "containers": [{"name": "sidecar"}, {"name": "main"}],
        }))
        .unwrap();
        let devices = "GPU-a,NVIDIA,3000,30:GPU-b[1-2],NVIDIA,3000,0,2:;";
        for empty_entries in [";", ";;"] {
            assert_eq!(
                parse_hami_uuids(&format!("{empty_entries}{devices}"), &spec),
                [("main".to_owned(), vec!["GPU-a".to_owned(), "GPU-b".to_owned()])].into()
            );
        }
    }

    #[test]
    fn hami_annotation_yields_only_known_containers() {
        let spec = serde_json::from_str(r#"{"containers": [{"name": "main"}]}"#).unwrap();
        let mut rng = fastrand::Rng::with_seed(28);
        for _ in 0..2000 {
            let annotation: String = (0..rng.u8(..20))
                .filter_map(|_| rng.choice([';', ':', ',', '[', 'a', 'é']))
                .collect();
            assert!(parse_hami_uuids(&annotation, &spec).keys().all(|name| name == "main"));
        }
    }
}
