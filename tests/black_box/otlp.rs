//! OTLP pushes to a fake receiver. `.ci/checks/otlp.sh` pushes to a real Prometheus.

use std::{
    collections::BTreeSet,
    io::Read,
    sync::mpsc::{self, Receiver},
    time::Duration,
};

use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    metrics::v1::{Metric, metric::Data},
};
use prost::Message;

use crate::support::{
    TestNode,
    http_server::{HttpRequest, OK_RESPONSE_HEAD, start_http_server},
    nvml,
    tls::{CertificateAuthority, TlsCredentials},
};

fn start_receiver(credentials: Option<&TlsCredentials>) -> (u16, Receiver<HttpRequest>) {
    let (sender, receiver) = mpsc::channel();
    let port = start_http_server(credentials, move |request, stream| {
        let _ = write!(stream, "{OK_RESPONSE_HEAD}");
        let _ = sender.send(request);
    });
    (port, receiver)
}

fn receive_request(receiver: &Receiver<HttpRequest>) -> HttpRequest {
    receiver.recv_timeout(Duration::from_secs(30)).unwrap()
}

fn decode_metrics(body: &[u8]) -> Vec<Metric> {
    let request = ExportMetricsServiceRequest::decode(body).unwrap();
    request.resource_metrics[0].scope_metrics[0].metrics.clone()
}

fn create_pushing_node(port: u16) -> TestNode {
    let mut node = TestNode::with_gpus(1);
    node.set_option("OTLP__ENDPOINT", &format!("http://127.0.0.1:{port}"))
        .set_option("OTLP__INTERVAL", "1s");
    node
}

#[test]
fn push_has_same_names_as_filtered_scrape() {
    let (port, receiver) = start_receiver(None);
    let node = create_pushing_node(port);
    node.write_config("[metrics]\ninclude = [\"gpu_p*\", \"gpu_energy_*\"]");
    let service = node.start_service(&[]);
    let scrape = service.scrape_metrics();
    let request = receive_request(&receiver);
    assert_eq!(request.target, "/v1/metrics");
    let metrics = decode_metrics(&request.body);
    assert_eq!(
        BTreeSet::from_iter(metrics.iter().map(|metric| &metric.name)),
        BTreeSet::from_iter(scrape.series.iter().map(|series| &series.name))
    );
    for metric in metrics {
        let is_counter = matches!(metric.data, Some(Data::Sum(sum)) if sum.is_monotonic);
        assert_eq!(is_counter, metric.name.ends_with("_total"), "{}", metric.name);
    }
}

#[test]
fn standard_variables_configure_push() {
    let authority = CertificateAuthority::new("collector");
    let (port, receiver) = start_receiver(Some(&authority.issue_loopback_certificate()));
    let mut node = TestNode::with_gpus(1);
    node.write_file("ca.pem", authority.to_pem());
    node.set_env("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", &format!("https://127.0.0.1:{port}/in"))
        .set_env("OTEL_EXPORTER_OTLP_CERTIFICATE", "ca.pem")
        .set_env("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20YQ==, x-a=b")
        .set_env("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
        .set_env("OTEL_RESOURCE_ATTRIBUTES", "cluster=east-cluster");
    let service = node.start_service(&[]);
    let request = receive_request(&receiver);
    assert_eq!([&request.target, &request.headers["authorization"]], ["/in", "Basic YQ=="]);
    let mut body = Vec::new();
    flate2::read::GzDecoder::new(&*request.body).read_to_end(&mut body).unwrap();
    assert!(String::from_utf8_lossy(&body).contains("east-cluster"));
    service.wait_for_metric("gpuwarden_otlp_up", 1.0);
}

#[test]
fn ended_series_is_marked_once() {
    let (port, receiver) = start_receiver(None);
    let node = create_pushing_node(port);
    let _service = node.start_service(&[]);
    let get_power_flags = || {
        let metrics = decode_metrics(&receive_request(&receiver).body);
        match metrics.into_iter().find(|metric| metric.name == "gpu_power_watts")?.data {
            Some(Data::Gauge(gauge)) => Some(gauge.data_points[0].flags),
            data => panic!("expected a gauge, found {data:?}"),
        }
    };
    assert_eq!(get_power_flags(), Some(0));
    node.inject_fault(0, "*", nvml::GPU_IS_LOST);
    let flags = std::iter::repeat_with(get_power_flags).skip_while(|flags| *flags == Some(0));
    assert_eq!(flags.take(2).collect::<Vec<_>>(), [Some(1), None]);
}

#[test]
fn hung_receiver_blocks_no_scrape_or_exit() {
    let (sender, receiver) = mpsc::channel();
    let port = start_http_server(None, move |request, _| {
        sender.send(request).unwrap();
        std::thread::sleep(Duration::from_mins(2));
    });
    let mut node = create_pushing_node(port);
    let service = node.set_env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000").start_service(&[]);
    receive_request(&receiver);
    service.wait_for_polls(50).assert_values("gpu_up -> 1");
    service.assert_clean_shutdown();
    assert_eq!(receiver.try_iter().count(), 0);
}

#[test]
fn failed_push_logs_no_credentials() {
    let port = start_http_server(None, |_, stream| {
        drop(write!(stream, "HTTP/1.1 401 No\r\ncontent-length: 0\r\n\r\n"))
    });
    let mut node = TestNode::with_gpus(1);
    node.set_option("OTLP__ENDPOINT", &format!("http://user:hunter2@127.0.0.1:{port}"));
    let service = node.start_service(&[]);
    service.wait_for_metric("gpuwarden_otlp_up", 0.0);
    let log = service.assert_clean_shutdown();
    assert!(log.contains("returned 401") && !log.contains("hunter2"), "{log}");
}

#[test]
fn invalid_endpoint_is_refused() {
    let mut node = TestNode::with_gpus(1);
    node.set_option("OTLP__ENDPOINT", "collector:4318");
    node.run_command(&["check-config"]).assert_failure("otlp.endpoint must be a URL");
}

#[test]
fn invalid_inherited_variable_only_disables_otlp() {
    let mut node = TestNode::with_gpus(1);
    let service = node.set_env("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:1").start_service(&[]);
    service.wait_for_log("OTLP is off: OTEL_EXPORTER_OTLP_ENDPOINT must be a URL");
}
