//! The web configuration file of Prometheus's exporter-toolkit: TLS, users and response headers.

mod clients;
mod document;
mod tls;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use clients::ClientVerifier;
use document::{RateLimitConfig, WebConfigFile, read_web_config};
use parking_lot::Mutex;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        pki_types::{CertificateDer, UnixTime},
        server::danger::ClientCertVerifier,
    },
};

use super::passwords::PasswordVerifier;
use crate::{config::can_be_reread, rate_limit::RateLimit};

/// The validated settings from one version of the web config file.
#[derive(Default)]
pub(crate) struct SecurityConfig {
    pub(crate) tls_acceptor: Option<TlsAcceptor>,
    pub(crate) is_certificate_required: bool,
    pub(crate) password_verifier: Arc<PasswordVerifier>,
    pub(crate) headers: HeaderMap,
    pub(crate) rate_limit: Option<RateLimit>,
    client_verifier: Option<Arc<ClientVerifier>>,
    source: WebConfigFile,
}

pub(crate) struct WebSecurity {
    path: Option<PathBuf>,
    current_config: Mutex<Arc<SecurityConfig>>,
}

impl WebSecurity {
    pub(crate) fn load_config(path: Option<&Path>) -> anyhow::Result<Self> {
        let config = path.map(|path| {
            read_web_config(path)
                .and_then(SecurityConfig::new)
                .map_err(document::redact_secrets)
                .with_context(|| format!("invalid web config {}", path.display()))
        });
        Ok(Self {
            path: path.map(Into::into),
            current_config: Mutex::new(Arc::new(config.transpose()?.unwrap_or_default())),
        })
    }

    pub(crate) fn get_config(&self) -> Arc<SecurityConfig> {
        self.current_config.lock().clone()
    }

    /// Reloads the web config and its certificates, and returns whether they changed. On an error,
    /// the last valid config stays in effect.
    pub(crate) fn reload_config(&self) -> anyhow::Result<bool> {
        let Some(path) = self.path.as_deref().filter(|path| can_be_reread(path)) else {
            return Ok(false);
        };
        let document = read_web_config(path).map_err(document::redact_secrets)?;
        let current = self.get_config();
        if document == current.source {
            return Ok(false);
        }
        let mut config = SecurityConfig::new(document).map_err(document::redact_secrets)?;
        // Keep the credential caches if the users are unchanged, as after a certificate renewal.
        if config.source.basic_auth_users == current.source.basic_auth_users {
            config.password_verifier = current.password_verifier.clone();
        }
        let requires_verification = |config: &SecurityConfig| {
            config
                .client_verifier
                .as_ref()
                .is_some_and(|verifier| verifier.is_verification_required())
        };
        // A partially written file must not weaken authentication.
        let old_tls = &current.source.tls_server_config;
        let new_tls = &config.source.tls_server_config;
        let is_weaker = (current.is_certificate_required && !config.is_certificate_required)
            || (requires_verification(&current) && !requires_verification(&config))
            || (new_tls.client_allowed_sans.is_empty() && !old_tls.client_allowed_sans.is_empty())
            || (config.password_verifier.is_disabled() && !current.password_verifier.is_disabled());
        ensure!(!is_weaker, "disabling authentication needs a restart");
        ensure!(
            config.tls_acceptor.is_some() == current.tls_acceptor.is_some(),
            "enabling or disabling TLS needs a restart"
        );
        *self.current_config.lock() = Arc::new(config);
        Ok(true)
    }
}

impl SecurityConfig {
    /// Verifies `chain` again, for a connection whose handshake used an earlier config.
    pub(crate) fn is_chain_trusted(&self, chain: &[CertificateDer]) -> bool {
        self.client_verifier.as_ref().zip(chain.split_first()).is_some_and(
            |(verifier, (leaf, intermediates))| {
                verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).is_ok()
            },
        )
    }

    pub(crate) fn get_warning(&self) -> Option<&'static str> {
        let rejects_all_clients = self
            .client_verifier
            .as_ref()
            .is_some_and(|verifier| verifier.is_rejecting_all_clients());
        let tls = &self.source.tls_server_config;
        if !tls.is_enabled() && *tls != Default::default() {
            return Some("tls_server_config has no certificate, so TLS is off");
        }
        rejects_all_clients.then_some("the web config requires a verified client certificate and has no client_ca_file, so all clients are rejected")
    }

    fn new(source: WebConfigFile) -> anyhow::Result<Self> {
        let tls_config = &source.tls_server_config;
        let client_verifier = tls_config
            .is_enabled()
            .then(|| ClientVerifier::new(tls_config).map(Arc::new))
            .transpose()?;
        Ok(Self {
            tls_acceptor: client_verifier
                .clone()
                .map(|client_verifier| tls::build_acceptor(tls_config, client_verifier))
                .transpose()?,
            is_certificate_required: client_verifier
                .as_ref()
                .is_some_and(|client_verifier| client_verifier.is_required),
            client_verifier,
            password_verifier: Arc::new(PasswordVerifier::new(source.basic_auth_users.clone())?),
            headers: source
                .http_server_config
                .headers
                .iter()
                .map(parse_header)
                .collect::<anyhow::Result<_>>()?,
            rate_limit: build_rate_limit(&source.rate_limit)?,
            source,
        })
    }
}

fn parse_header((name, value): (&String, &String)) -> anyhow::Result<(HeaderName, HeaderValue)> {
    const ALLOWED_HEADERS: [(&str, &[&str]); 5] = [
        ("content-security-policy", &[]),
        ("strict-transport-security", &[]),
        ("x-content-type-options", &["nosniff"]),
        ("x-frame-options", &["deny", "sameorigin"]),
        ("x-xss-protection", &[]),
    ];
    let name: HeaderName = name.parse()?;
    let (_, allowed_values) = ALLOWED_HEADERS
        .into_iter()
        .find(|(allowed_name, _)| name == *allowed_name)
        .with_context(|| {
            format!(
                "unsupported header {name} in http_server_config.headers; expected one of: {}",
                ALLOWED_HEADERS.map(|(name, _)| name).join(", ")
            )
        })?;
    // Browsers ignore any other value, so the page would be less secure than configured.
    ensure!(
        allowed_values.is_empty() || allowed_values.contains(&value.to_lowercase().as_str()),
        "invalid value {value:?} for header {name}; expected {}",
        allowed_values.join(" or ")
    );
    Ok((name, value.parse()?))
}

fn build_rate_limit(
    RateLimitConfig { interval, burst }: &RateLimitConfig,
) -> anyhow::Result<Option<RateLimit>> {
    let interval = humantime::parse_duration(if interval.is_empty() { "0" } else { interval })
        .with_context(|| format!("invalid rate_limit.interval {interval:?}"))?;
    if interval.is_zero() {
        return Ok(None);
    }
    ensure!(
        interval <= Duration::from_hours(24),
        "rate_limit.interval must be at most 24h, got {}",
        humantime::format_duration(interval)
    );
    ensure!(*burst > 0, "rate_limit.burst must be at least 1; 0 would reject every request");
    Ok(Some(RateLimit::new(interval, *burst)))
}
