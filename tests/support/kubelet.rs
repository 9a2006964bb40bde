//! A gRPC server on a Unix socket that implements the kubelet's pod-resources service.
//!
//! Responses are encoded field by field from the field numbers in the published `api.proto`, and
//! share no code with the client under test.

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::{
    body::Bytes,
    http::{HeaderMap, Response},
};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    },
};

const GRPC_OK: &str = "0";
const GRPC_UNIMPLEMENTED: &str = "12";

/// Encodes a length-delimited protobuf field.
fn encode_field(field_number: u32, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::bytes::encode(field_number, &contents.as_ref().to_vec(), &mut bytes);
    bytes
}

/// Encodes `ContainerResources.devices`, with a NUMA topology.
pub fn encode_devices(resource: &str, ids: &[&str]) -> Vec<u8> {
    let ids: Vec<u8> = ids.iter().flat_map(|id| encode_field(2, id)).collect();
    encode_field(
        2,
        [encode_field(1, resource), ids, encode_field(3, encode_field(1, [0x08, 1]))].concat(),
    )
}

/// Encodes `ContainerResources.dynamic_resources`.
pub fn encode_claim(driver: &str, device: &str, cdi_name: &str) -> Vec<u8> {
    let resource = [
        encode_field(1, encode_field(1, cdi_name)),
        encode_field(2, driver),
        encode_field(3, "pool"),
        encode_field(4, device),
    ]
    .concat();
    encode_field(
        5,
        [encode_field(2, "claim"), encode_field(3, "namespace"), encode_field(4, resource)]
            .concat(),
    )
}

/// Encodes `ListPodResourcesResponse.pod_resources`, with one container `main` that also has CPUs.
pub fn encode_pod(namespace: &str, name: &str, resources: Vec<u8>) -> Vec<u8> {
    let container = [encode_field(1, "main"), resources, encode_field(3, [4, 5])].concat();
    encode_field(
        1,
        [encode_field(1, name), encode_field(2, namespace), encode_field(3, container)].concat(),
    )
}

/// The server stops when this is dropped. The socket file remains, as after a kubelet is killed.
pub struct FakeKubelet {
    response_body: Arc<Mutex<Bytes>>,
    _runtime: tokio::runtime::Runtime,
}

impl FakeKubelet {
    pub fn start_server(socket_path: PathBuf, pods: &[Vec<u8>]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let _ = std::fs::remove_file(&socket_path);
        let listener =
            runtime.block_on(async { tokio::net::UnixListener::bind(&socket_path) }).unwrap();
        // Backdate the socket: gpuwarden treats the pod list as incomplete for 10 s after a
        // kubelet starts.
        let start_time = SystemTime::now() - Duration::from_mins(1);
        let timestamp = TimeSpec::from(start_time.duration_since(SystemTime::UNIX_EPOCH).unwrap());
        utimensat(AT_FDCWD, &socket_path, &timestamp, &timestamp, UtimensatFlags::FollowSymlink)
            .unwrap();
        let kubelet = Self { response_body: Arc::default(), _runtime: runtime };
        kubelet.set_pods(pods);
        let response_body = kubelet.response_body.clone();
        let handle_request = move |request: hyper::Request<hyper::body::Incoming>| {
            let status = if request.uri().path() == "/v1.PodResourcesLister/List" {
                GRPC_OK
            } else {
                GRPC_UNIMPLEMENTED
            };
            let trailers =
                HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.parse().unwrap())]);
            let body = Full::new(response_body.lock().unwrap().clone())
                .with_trailers(async { Some(Ok(trailers)) });
            async {
                Ok::<_, Infallible>(
                    Response::builder()
                        .header("content-type", "application/grpc")
                        .body(body)
                        .unwrap(),
                )
            }
        };
        kubelet._runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(
                    TokioIo::new(stream),
                    hyper::service::service_fn(handle_request.clone()),
                ));
            }
        });
        kubelet
    }

    pub fn set_pods(&self, pods: &[Vec<u8>]) {
        let message = pods.concat();
        *self.response_body.lock().unwrap() =
            [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat().into();
    }
}
