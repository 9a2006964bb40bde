//! Pod labels and HAMi's allocations, from a fake API server. The list and watch formats are those
//! of the Kubernetes API conventions.

use std::sync::{Arc, Mutex, mpsc};

use gpuwarden_backends::sim::SimGpu;
use serde_json::{Value, json};

use crate::support::{
    TestNode,
    http_server::{OK_RESPONSE_HEAD, start_http_server},
    kubelet::{FakeKubelet, encode_devices, encode_pod},
    tls::CertificateAuthority,
    wait_until_equal,
};

pub struct FakeApiServer {
    /// The reply to a list request. With `None`, every request is forbidden.
    pods: Arc<Mutex<Option<Vec<Value>>>>,
    event_sender: mpsc::Sender<Value>,
    request_targets: Arc<Mutex<Vec<String>>>,
}

impl FakeApiServer {
    pub fn start_server(node: &mut TestNode, pods: Option<Vec<Value>>) -> Self {
        let authority = CertificateAuthority::new("cluster");
        let (event_sender, event_receiver) = mpsc::channel::<Value>();
        let server =
            Self { pods: Arc::new(pods.into()), event_sender, request_targets: Arc::default() };
        let pods = server.pods.clone();
        let request_targets = server.request_targets.clone();
        let event_receiver = Mutex::new(event_receiver);
        let credentials = authority.issue_loopback_certificate();
        let port = start_http_server(Some(&credentials), move |request, stream| {
            request_targets.lock().unwrap().push(request.target.clone());
            let pods = pods.lock().unwrap().clone();
            let Some(pods) = pods.filter(|_| request.headers["authorization"] == "Bearer secret")
            else {
                return drop(write!(stream, "HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n"));
            };
            let _ = write!(stream, "{OK_RESPONSE_HEAD}");
            if !request.target.contains("watch=true") {
                let list = json!({"metadata": {"resourceVersion": "7"}, "items": pods});
                return drop(write!(stream, "{list}"));
            }
            for event in event_receiver.lock().unwrap().iter() {
                if writeln!(stream, "{event}").is_err() || event["type"] == "ERROR" {
                    break;
                }
            }
        });
        node.write_file("credentials/ca.crt", authority.to_pem());
        node.write_file("credentials/token", "secret\n");
        node.set_option("HEALTH__CREDENTIALS_DIR", node.get_path("credentials").to_str().unwrap())
            .set_env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .set_env("KUBERNETES_SERVICE_PORT", &port.to_string())
            .set_env("NODE_NAME", "node-7");
        server
    }

    fn send_event(&self, kind: &str, object: Value) {
        self.event_sender.send(json!({"type": kind, "object": object})).unwrap();
    }
}

pub fn build_pod(name: &str, labels: Value) -> Value {
    json!({
        "metadata": {"namespace": "ml", "name": name, "uid": "uid-1", "resourceVersion": "8", "labels": labels},
        "spec": {"containers": [{"name": "main"}]},
    })
}

pub fn start_kubelet(node: &TestNode, device_id: &str) -> FakeKubelet {
    let pod = encode_pod("ml", "train", encode_devices("nvidia.com/gpu", &[device_id]));
    FakeKubelet::start_server(node.get_path("kubelet.sock"), &[pod])
}

fn create_node_with_labelled_pod() -> (TestNode, FakeApiServer, FakeKubelet) {
    let mut node = TestNode::with_gpus(1);
    node.set_option("WORKLOADS__POD_LABELS", "team,app.kubernetes.io/name");
    let labels = json!({"team": "vision", "app.kubernetes.io/name": "trainer", "secret": "x"});
    let pods = vec![build_pod("train", labels.clone()), build_pod("no-gpu", labels)];
    let api_server = FakeApiServer::start_server(&mut node, Some(pods));
    let kubelet = start_kubelet(&node, "0");
    (node, api_server, kubelet)
}

#[test]
fn only_allowed_labels_of_gpu_pods_are_exported() {
    let (node, api_server, _kubelet) = create_node_with_labelled_pod();
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_workload_labels_info", 1.0).assert_values(
        "gpu_workload_labels_info namespace=ml pod=train label_team=vision label_app_kubernetes_io_name=trainer label_secret= -> 1",
    );
    assert_eq!(service.fetch_gpus_json()["gpus"][0]["allocations"][0]["labels"]["team"], "vision");
    let targets = api_server.request_targets.lock().unwrap();
    assert!(targets.iter().all(|target| target.contains("fieldSelector=spec.nodeName%3Dnode-7")));
}

#[test]
fn labels_follow_watch_and_outlast_pod() {
    let (node, api_server, kubelet) = create_node_with_labelled_pod();
    let service = node.start_service(&[]);
    let pod = build_pod("train", json!({"team": "speech"}));
    api_server.send_event(
        "BOOKMARK",
        json!({"metadata": {"resourceVersion": "8"}, "spec": {"containers": null}}),
    );
    api_server.send_event("MODIFIED", pod.clone());
    service.wait_for_metric("gpu_workload_labels_info label_team=speech", 1.0);
    api_server.send_event("DELETED", pod);
    kubelet.set_pods(&[]);
    service.wait_for_log("labels=\"team=speech\"");
    service.scrape_metrics().assert_values("gpu_workload_labels_info label_team=speech -> 1");
}

#[test]
fn expired_watch_lists_pods_again() {
    let (node, api_server, _kubelet) = create_node_with_labelled_pod();
    let service = node.start_service(&[]);
    service.wait_for_metric("gpu_workload_labels_info label_team=vision", 1.0);
    *api_server.pods.lock().unwrap() = Some(vec![build_pod("train", json!({"team": "speech"}))]);
    api_server.send_event("ERROR", json!({"message": "too old resource version", "code": 410}));
    service.wait_for_metric("gpu_workload_labels_info label_team=speech", 1.0);
    assert!(!service.read_log().contains("cannot watch"));
}

#[test]
fn forbidden_watch_costs_only_labels() {
    let (node, api_server, _kubelet) = create_node_with_labelled_pod();
    *api_server.pods.lock().unwrap() = None;
    let service = node.start_service(&[]);
    service.wait_for_metric("gpuwarden_pod_watch_up", 0.0);
    service
        .wait_for_metric("gpu_allocation_info pod=train", 1.0)
        .assert_values("gpu_workload_labels_info -> absent");
    service.wait_for_log("403 Forbidden");
}

#[test]
fn hami_annotation_counts_only_for_hami_device() {
    for (device_id, expected_gpu) in
        [(format!("{}-3", SimGpu::new(0).uuid), "1"), ("0".into(), "0")]
    {
        let mut node = TestNode::with_gpus(2);
        node.set_option("WORKLOADS__HAMI", "true");
        let mut pod = build_pod("train", json!({}));
        let devices = format!("{},NVIDIA,3000,30:;", SimGpu::new(1).uuid);
        pod["metadata"]["annotations"] = json!({"hami.io/vgpu-devices-allocated": devices});
        let _api_server = FakeApiServer::start_server(&mut node, Some(vec![pod]));
        let _kubelet = start_kubelet(&node, &device_id);
        let service = node.start_service(&[]);
        service.wait_for_metric("gpuwarden_pod_watch_up", 1.0);
        wait_until_equal(
            || service.scrape_metrics().get_label_values("gpu_allocation_info", "gpu"),
            [expected_gpu],
        );
    }
}

#[test]
fn colliding_label_keys_are_refused() {
    let node = TestNode::with_gpus(1);
    node.write_config("[workloads]\npod_labels = [\"a.b\", \"a/b\"]");
    node.run_command(&["check-config"]).assert_failure("give the same label name");
}
