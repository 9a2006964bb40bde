//! The HTTP routes and their access control.

use std::{
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use headers::{Authorization, HeaderMapExt, authorization::Basic};
use tokio_rustls::rustls::pki_types::CertificateDer;

use super::{
    WebSecurity, cache::BodyCache, encode_node_json, timeline, web_config::SecurityConfig,
};
use crate::{
    collector::{Collector, RefreshClient},
    config::Config,
    metrics::MetricsEncoder,
    snapshot::DeviceTable,
    time::read_timestamp,
};

const STATUS_PAGE: &str = concat!(
    include_str!("page/head.html"),
    "<style>",
    include_str!("page/style.css"),
    "</style><script>",
    include_str!("page/values.js"),
    include_str!("page/dom.js"),
    include_str!("page/history.js"),
    include_str!("page/notices.js"),
    include_str!("page/card.js"),
    include_str!("page/summary.js"),
    include_str!("page/filter.js"),
    include_str!("page/main.js"),
    "</script>"
);
/// The page is self-contained, and may fetch only from its own origin.
const STATUS_PAGE_CSP: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; img-src data:";

pub(crate) struct HttpState {
    collector: Arc<Collector>,
    pub(crate) security: WebSecurity,
    metrics_encoder: Arc<MetricsEncoder>,
    metrics_cache: BodyCache,
    gpus_cache: BodyCache,
    events_cache: BodyCache,
    history_cache: BodyCache,
    /// Latches readiness, since a pod that becomes unready during a rollout is deleted without
    /// waiting for its successor.
    has_been_ready: AtomicBool,
    has_dcgm_health_route: bool,
}

/// The client's address and certificate chain, from its connection.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) address: IpAddr,
    pub(crate) certificate: Option<Arc<VerifiedChain>>,
}

pub(crate) struct VerifiedChain {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The config against which `chain` was verified at the handshake.
    pub(crate) security_config: Arc<SecurityConfig>,
}

impl HttpState {
    pub(crate) fn new(
        config: &Config,
        collector: Arc<Collector>,
        security: WebSecurity,
        metrics_encoder: Arc<MetricsEncoder>,
    ) -> Self {
        Self {
            collector,
            security,
            metrics_encoder,
            metrics_cache: BodyCache::default(),
            gpus_cache: BodyCache::default(),
            events_cache: BodyCache::default(),
            history_cache: BodyCache::default(),
            has_been_ready: AtomicBool::new(false),
            has_dcgm_health_route: config.has_dcgm_fields(),
        }
    }

    fn build_cached_response(
        &self,
        cache: &BodyCache,
        request_headers: &HeaderMap,
        content_type: &'static str,
        encode: impl FnOnce() -> Vec<u8>,
    ) -> Response {
        // The control loop also does this, but it can block on a file read.
        self.collector.expire_hung_calls();
        let use_gzip = is_gzip_accepted(request_headers);
        let headers = [(header::CONTENT_TYPE, content_type), (header::VARY, "accept-encoding")]
            .map(|(name, value)| (name, HeaderValue::from_static(value)));
        let encoding =
            use_gzip.then(|| [(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))]);
        match cache.get_or_encode_body(self.collector.store.get_version(), use_gzip, encode) {
            Some(body) => (headers, encoding, body).into_response(),
            None => (
                StatusCode::SERVICE_UNAVAILABLE,
                "too many stalled clients; send Accept-Encoding: gzip, or retry\n",
            )
                .into_response(),
        }
    }
}

pub(crate) fn build_router(state: Arc<HttpState>) -> Router {
    let handle_status_page =
        || async { ([(header::CONTENT_SECURITY_POLICY, STATUS_PAGE_CSP)], Html(STATUS_PAGE)) };
    let mut router = Router::new()
        .route("/", get(handle_status_page))
        .route("/metrics", get(handle_metrics))
        .route("/api/v1/gpus", get(handle_gpus))
        .route("/api/v1/events", get(handle_events))
        .route("/api/v1/history", get(handle_history))
        .route_layer(middleware::from_fn_with_state(state.clone(), authorize_request))
        // Probes send no password or certificate, so these routes expose no data about the node.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(handle_readiness));
    if state.has_dcgm_health_route {
        router = router.route("/health", get("OK"));
    }
    router.with_state(state)
}

async fn handle_metrics(State(state): State<Arc<HttpState>>, request: Request) -> Response {
    const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
    let arrival_time = read_timestamp().since_boot;
    state.collector.refresh_readings(RefreshClient::Scraper).await;
    let encode = || {
        state
            .metrics_encoder
            .encode_snapshot(&state.collector.take_current_snapshot(RefreshClient::Scraper))
    };
    let response =
        state.build_cached_response(&state.metrics_cache, request.headers(), CONTENT_TYPE, encode);
    if let Some(peer) = request.extensions().get::<Peer>() {
        state.collector.scrape_log.lock().record_scrape(peer.address, arrival_time);
    }
    response
}

async fn handle_gpus(State(state): State<Arc<HttpState>>, request: Request) -> Response {
    state.collector.refresh_readings(RefreshClient::StatusPage).await;
    let encode = || {
        encode_node_json(&state.collector.take_current_snapshot(RefreshClient::StatusPage), |_| {
            true
        })
    };
    state.build_cached_response(&state.gpus_cache, request.headers(), "application/json", encode)
}

async fn handle_events(State(state): State<Arc<HttpState>>, request: Request) -> Response {
    let store = &state.collector.store;
    let encode = || timeline::encode_events_json(&store.take_snapshot(), &store.timeline.lock());
    state.build_cached_response(&state.events_cache, request.headers(), "application/json", encode)
}

async fn handle_history(State(state): State<Arc<HttpState>>, request: Request) -> Response {
    let store = &state.collector.store;
    let encode = || timeline::encode_history_json(&store.take_snapshot(), &store.timeline.lock());
    state.build_cached_response(&state.history_cache, request.headers(), "application/json", encode)
}

async fn handle_readiness(State(state): State<Arc<HttpState>>) -> Response {
    let get_reason = |devices: &DeviceTable| {
        let write_failure = devices
            .has_failed_write()
            .then_some("a write has failed, so the policy is not enforced");
        devices.get_not_ready_reason().or(write_failure)
    };
    match state.collector.store.with_devices(get_reason) {
        Some(reason) if !state.has_been_ready.load(Ordering::Relaxed) => {
            (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")).into_response()
        }
        _ => {
            state.has_been_ready.store(true, Ordering::Relaxed);
            "ok\n".into_response()
        }
    }
}

async fn authorize_request(
    State(state): State<Arc<HttpState>>,
    request: Request,
    next: Next,
) -> Response {
    let security_config = state.security.get_config();
    let peer =
        request.extensions().get::<Peer>().expect("serve_requests adds a Peer to every request");
    let is_trusted = peer.certificate.as_deref().is_some_and(|certificate| {
        Arc::ptr_eq(&certificate.security_config, &security_config)
            || security_config.is_chain_trusted(&certificate.chain)
    });
    let address = peer.address;
    if security_config.is_certificate_required && !is_trusted {
        return (StatusCode::FORBIDDEN, "a client certificate is required\n").into_response();
    }
    if security_config.rate_limit.as_ref().is_some_and(|limit| !limit.try_acquire()) {
        return (StatusCode::TOO_MANY_REQUESTS, "too many requests\n").into_response();
    }
    if !security_config.password_verifier.is_disabled() {
        let is_authenticated = match request.headers().typed_get::<Authorization<Basic>>() {
            Some(credentials) => {
                security_config
                    .password_verifier
                    .verify_credentials(address, credentials.username(), credentials.password())
                    .await
            }
            None => false,
        };
        if !is_authenticated {
            let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"gpuwarden\"")];
            return (
                StatusCode::UNAUTHORIZED,
                challenge,
                "a user name and password are required\n",
            )
                .into_response();
        }
    }
    let mut response = next.run(request).await;
    response.headers_mut().extend(security_config.headers.clone());
    response
}

fn is_gzip_accepted(request_headers: &HeaderMap) -> bool {
    let header_values = request_headers
        .get_all(header::ACCEPT_ENCODING)
        .iter()
        .filter_map(|value| value.to_str().ok());
    header_values.flat_map(|header_value| header_value.split(',')).any(|item| {
        let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
        coding.trim().eq_ignore_ascii_case("gzip")
            && weight.trim().trim_start_matches("q=").parse() != Ok(0.0)
    })
}
