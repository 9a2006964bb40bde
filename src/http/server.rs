//! Accepts connections, with limits so that idle or slow clients cannot deny service to others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use axum::Router;
use hyper::{server::conn::http1, service::Service};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    socket::{setsockopt, sockopt},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

use super::{
    HttpState, routes,
    routes::{Peer, VerifiedChain},
};
use crate::config::{ListenAddress, WebConfig};

const MAX_HEADER_BYTES: usize = 16 << 10;
const SEND_BUFFER_BYTES: usize = 96 << 10;
/// The minimum interval between handshake warnings, since a misconfigured client fails every
/// scrape.
const HANDSHAKE_LOG_INTERVAL: Duration = Duration::from_mins(5);
/// Longer than any usual scrape interval, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_mins(5);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) fn bind_listener(address: &ListenAddress) -> anyhow::Result<std::net::TcpListener> {
    let listener = address
        .resolve_socket_addresses()
        .and_then(|candidates| std::net::TcpListener::bind(&candidates[..]));
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    // Connections inherit these sizes. By default, a stalled client's buffer can grow to megabytes.
    setsockopt(&listener, sockopt::SndBuf, &SEND_BUFFER_BYTES)?;
    setsockopt(&listener, sockopt::RcvBuf, &MAX_HEADER_BYTES)?;
    Ok(listener)
}

/// Invariant 4: clients get at most a quarter of the descriptors, so a restore always has some.
fn compute_connection_limit(configured_limit: usize) -> usize {
    let Ok((soft_limit, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) else {
        return configured_limit;
    };
    let descriptor_limit = if setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit).is_ok() {
        hard_limit
    } else {
        soft_limit
    };
    let allowed_limit = usize::try_from(descriptor_limit / 4).unwrap_or(usize::MAX).max(1);
    if allowed_limit < configured_limit {
        tracing::warn!(
            "reducing web.max_connections from {configured_limit} to {allowed_limit}: RLIMIT_NOFILE is {descriptor_limit}"
        );
    }
    allowed_limit.min(configured_limit)
}

/// When a connection was opened, or last received a complete request.
#[derive(Clone, Copy)]
struct ConnectionActivity {
    timestamp: Instant,
    has_received_request: bool,
}

pub(crate) async fn serve_http(
    listener: TcpListener,
    state: Arc<HttpState>,
    web_config: WebConfig,
) {
    let router = routes::build_router(state.clone());
    let max_connections = compute_connection_limit(web_config.max_connections);
    let mut connections = Vec::<(JoinHandle<()>, Arc<Mutex<ConnectionActivity>>)>::new();
    loop {
        let accept_result = listener.accept().await;
        connections.retain(|(task, _)| !task.is_finished());
        // A new connection is never rejected: the longest-idle connection is closed instead.
        if accept_result.is_err() || connections.len() >= max_connections {
            let longest_idle_index =
                (0..connections.len()).min_by_key(|index| connections[*index].1.lock().timestamp);
            if let Some((task, _)) = longest_idle_index.map(|index| connections.swap_remove(index))
            {
                task.abort();
                let _ = task.await;
            }
        }
        match accept_result {
            Ok((stream, address)) => {
                // Time out a stalled client, since it keeps a complete response in memory.
                let _ = setsockopt(
                    &stream,
                    sockopt::TcpUserTimeout,
                    &(web_config.read_timeout.as_millis() as u32),
                );
                let activity = Arc::new(Mutex::new(ConnectionActivity {
                    timestamp: Instant::now(),
                    has_received_request: false,
                }));
                let peer = Peer { address: address.ip(), certificate: None };
                let connection =
                    serve_connection(stream, peer, state.clone(), router.clone(), activity.clone());
                let idle_timeout = wait_for_idle_timeout(activity.clone(), web_config.read_timeout);
                let task = tokio::spawn(async move {
                    tokio::select! {
                        result = connection => if let Err(error) = result {
                            tracing::debug!(%address, "a connection failed: {error}");
                        },
                        () = idle_timeout => {}
                    }
                });
                connections.push((task, activity));
            }
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await;
            }
        }
    }
}

/// Returns when the first request, including the handshake, exceeds `read_timeout`, or no later
/// request arrives within `IDLE_TIMEOUT`.
async fn wait_for_idle_timeout(activity: Arc<Mutex<ConnectionActivity>>, read_timeout: Duration) {
    loop {
        let ConnectionActivity { timestamp, has_received_request } = *activity.lock();
        let deadline = timestamp + if has_received_request { IDLE_TIMEOUT } else { read_timeout };
        if Instant::now() >= deadline {
            return;
        }
        tokio::time::sleep_until(deadline.into()).await;
    }
}

async fn serve_connection(
    stream: TcpStream,
    peer: Peer,
    state: Arc<HttpState>,
    router: Router,
    activity: Arc<Mutex<ConnectionActivity>>,
) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let security_config = state.security.get_config();
    let Some(tls_acceptor) = &security_config.tls_acceptor else {
        return serve_requests(stream, peer, router, activity).await;
    };
    let stream = tls_acceptor
        .accept(stream)
        .await
        .inspect_err(|error| log_handshake_failure(&peer, error))?;
    let certificate = stream
        .get_ref()
        .1
        .peer_certificates()
        .map(|chain| Arc::new(VerifiedChain { chain: chain.to_vec(), security_config }));
    serve_requests(stream, Peer { certificate, ..peer }, router, activity).await
}

fn log_handshake_failure(peer: &Peer, error: &std::io::Error) {
    static LAST_LOG_TIME: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last_log_time = LAST_LOG_TIME.lock();
    // Ignore TCP probes, which disconnect without sending data.
    if error.kind() == std::io::ErrorKind::InvalidData
        && last_log_time.is_none_or(|time| time.elapsed() > HANDSHAKE_LOG_INTERVAL)
    {
        *last_log_time = Some(Instant::now());
        tracing::warn!(client = %peer.address, "a TLS handshake failed: {error}");
    }
}

async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
    activity: Arc<Mutex<ConnectionActivity>>,
) -> anyhow::Result<()> {
    let routes = TowerToHyperService::new(router);
    let service = hyper::service::service_fn(|mut request| {
        *activity.lock() =
            ConnectionActivity { timestamp: Instant::now(), has_received_request: true };
        request.extensions_mut().insert(peer.clone());
        routes.call(request)
    });
    Ok(http1::Builder::new()
        .max_buf_size(MAX_HEADER_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service)
        .await?)
}
