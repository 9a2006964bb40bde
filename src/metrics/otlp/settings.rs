//! The OTLP settings, from `[otlp]` and the standard `OTEL_*` variables.

use std::{env, fs, time::Duration};

use anyhow::{Context, bail, ensure};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use ureq::{
    Agent,
    tls::{Certificate, ClientCert, PrivateKey},
};

use crate::{
    config::{OtlpConfig, get_node_name},
    tls_client::{build_tls_config, parse_certificates},
};

const METRICS_PATH: &str = "/v1/metrics";
const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
/// Each push reads the GPUs, and that has the same bound for scrapes.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct OtlpSettings {
    pub(super) url: Uri,
    pub(super) headers: HeaderMap,
    pub(super) use_gzip: bool,
    pub(super) interval: Duration,
    pub(super) resource_attributes: Vec<(String, String)>,
    pub(super) agent: Agent,
}

fn get_variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Returns the name and value of an exporter option. The variable for metrics overrides the general one.
fn get_option(option: &str) -> Option<(String, String)> {
    let names = ["METRICS_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{option}"));
    names.into_iter().find_map(|name| get_variable(&name).map(|value| (name, value)))
}

/// Parses `key=value,key=value`. An error has no value, since a header may be a secret.
fn parse_pairs((name, text): (String, String)) -> anyhow::Result<Vec<(String, String)>> {
    let parse_pair = |pair: &str| {
        let (key, value) = pair.split_once('=')?;
        Some((key.trim().into(), percent_decode_str(value.trim()).decode_utf8().ok()?.into()))
    };
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty()).map(parse_pair);
    pairs.collect::<Option<_>>().with_context(|| format!("{name} must be a list of key=value"))
}

fn parse_milliseconds((name, text): (String, String)) -> anyhow::Result<Duration> {
    let milliseconds = text.parse::<u32>().ok().filter(|milliseconds| *milliseconds > 0);
    let milliseconds = milliseconds.with_context(|| {
        format!("{name} must be a positive number of milliseconds, got {text:?}")
    })?;
    Ok(Duration::from_millis(milliseconds.into()))
}

fn read_option_file(option: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let read_file = |(name, path): (String, String)| {
        fs::read(&path).with_context(|| format!("cannot read {path} from {name}"))
    };
    get_option(option).map(read_file).transpose()
}

impl OtlpSettings {
    /// Returns `None` if OTLP is off. `config` overrides the variables, which a platform may set for
    /// every pod.
    pub(crate) fn from_config(config: &OtlpConfig) -> anyhow::Result<Option<Self>> {
        let settings = Self::read_settings(config);
        // Variables that are meant for another program must not stop the service.
        if let Err(error) = &settings
            && config.endpoint.is_empty()
        {
            tracing::warn!("OTLP is off: {error:#}");
            return Ok(None);
        }
        settings
    }

    fn read_settings(config: &OtlpConfig) -> anyhow::Result<Option<Self>> {
        let has_value = |name, expected: &str| {
            get_variable(name).is_some_and(|value| value.eq_ignore_ascii_case(expected))
        };
        let configured_endpoint = (!config.endpoint.is_empty())
            .then(|| ("otlp.endpoint".to_owned(), config.endpoint.trim().to_owned()));
        let Some((source, endpoint)) = configured_endpoint.or(get_option("ENDPOINT")) else {
            return Ok(None);
        };
        if has_value("OTEL_SDK_DISABLED", "true") || has_value("OTEL_METRICS_EXPORTER", "none") {
            return Ok(None);
        }
        if let Some((name, protocol)) = get_option("PROTOCOL")
            && protocol != "http/protobuf"
            && config.endpoint.is_empty()
        {
            bail!("{name} is {protocol:?}, and only http/protobuf is supported");
        }
        let is_complete = source.contains("METRICS_") || endpoint.ends_with(METRICS_PATH);
        let url = match is_complete {
            true => endpoint,
            false => format!("{}{METRICS_PATH}", endpoint.trim_end_matches('/')),
        };
        let url = url
            .parse::<Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url =
            url.with_context(|| format!("{source} must be a URL such as http://127.0.0.1:4318"))?;

        let mut headers = HeaderMap::new();
        for (name, value) in get_option("HEADERS").map_or(Ok(Vec::new()), parse_pairs)? {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) =
                header.context("OTEL_EXPORTER_OTLP_HEADERS has an invalid header")?;
            headers.append(name, value);
        }
        let use_gzip = match get_option("COMPRESSION") {
            Some((_, value)) if value.eq_ignore_ascii_case("none") => false,
            Some((name, value)) if !value.eq_ignore_ascii_case("gzip") => {
                bail!("{name} must be gzip or none, got {value:?}")
            }
            option => option.is_some(),
        };
        let get_named_variable = |name: &str| Some((name.to_owned(), get_variable(name)?));
        let interval = match config.interval {
            Some(interval) => interval,
            None => get_named_variable("OTEL_METRIC_EXPORT_INTERVAL")
                .map_or(Ok(DEFAULT_INTERVAL), parse_milliseconds)?,
        };
        ensure!(
            interval >= MIN_INTERVAL,
            "the OTLP interval must be at least 1s, got {interval:?}"
        );

        let mut attributes = std::collections::BTreeMap::from([
            ("service.name".to_owned(), "gpuwarden".to_owned()),
            ("service.instance.id".into(), get_node_name()),
            ("service.version".into(), env!("CARGO_PKG_VERSION").into()),
            ("host.name".into(), get_node_name()),
        ]);
        attributes.extend(
            get_named_variable("OTEL_RESOURCE_ATTRIBUTES").map_or(Ok(Vec::new()), parse_pairs)?,
        );
        attributes
            .extend(get_variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
        let agent = build_agent(url.scheme_str() == Some("https"))?;
        let resource_attributes = attributes.into_iter().collect();
        Ok(Some(Self { url, headers, use_gzip, interval, resource_attributes, agent }))
    }

    /// Returns the URL without its credentials and query, for messages.
    pub(crate) fn format_endpoint(&self) -> String {
        let authority = self.url.authority().map_or("", |authority| authority.as_str());
        let address = authority.rsplit('@').next().unwrap_or_default();
        format!("{}://{address}{}", self.url.scheme_str().unwrap_or_default(), self.url.path())
    }
}

fn build_agent(is_https: bool) -> anyhow::Result<Agent> {
    let roots = match read_option_file("CERTIFICATE")? {
        Some(pem) => parse_certificates(&pem)?,
        None if is_https => {
            let certificates = rustls_native_certs::load_native_certs().certs;
            certificates.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
        }
        None => Vec::new(),
    };
    ensure!(
        !is_https || !roots.is_empty(),
        "found no CA certificate for the OTLP endpoint; set OTEL_EXPORTER_OTLP_CERTIFICATE"
    );
    let client = match (read_option_file("CLIENT_CERTIFICATE")?, read_option_file("CLIENT_KEY")?) {
        (Some(chain), Some(key)) => Some(ClientCert::new_with_certs(
            &parse_certificates(&chain)?,
            PrivateKey::from_pem(&key)?,
        )),
        (None, None) => None,
        _ => bail!("set OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and _CLIENT_KEY together"),
    };
    let timeout = get_option("TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT), parse_milliseconds)?;
    let config = Agent::config_builder()
        .tls_config(build_tls_config(roots, client))
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("gpuwarden/", env!("CARGO_PKG_VERSION")))
        .timeout_global(Some(timeout));
    Ok(config.build().into())
}
