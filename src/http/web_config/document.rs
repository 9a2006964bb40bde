//! The schema of the web config file. A null value, which a template may produce, is treated as
//! absent.

use std::{collections::BTreeMap, path::Path};

use anyhow::{anyhow, ensure};
use config::{File, FileFormat};
use regex_lite::Regex;
use serde::Deserialize;

use crate::config::{deserialize_config, read_text};

#[serde_with::apply(_ => #[serde(deserialize_with = "serde_with::As::<serde_with::DefaultOnNull>::deserialize")])]
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct WebConfigFile {
    pub(crate) tls_server_config: TlsServerConfig,
    pub(crate) http_server_config: HttpServerConfig,
    pub(crate) basic_auth_users: BTreeMap<String, String>,
    pub(crate) rate_limit: RateLimitConfig,
}

#[serde_with::apply(_ => #[serde(deserialize_with = "serde_with::As::<serde_with::DefaultOnNull>::deserialize")])]
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TlsServerConfig {
    /// `read_web_config` fills `cert`, `key` and `client_ca` from their `_file` paths, if those are
    /// set.
    pub(crate) cert: String,
    pub(crate) key: String,
    pub(crate) client_ca: String,
    cert_file: String,
    key_file: String,
    client_ca_file: String,
    pub(crate) client_auth_type: String,
    pub(crate) client_allowed_sans: Vec<String>,
    pub(crate) min_version: String,
    pub(crate) max_version: String,
    pub(crate) cipher_suites: Vec<String>,
    pub(crate) curve_preferences: Vec<String>,
    pub(crate) prefer_server_cipher_suites: Option<bool>,
}

impl TlsServerConfig {
    /// As in the exporter-toolkit, versions, suites and curves alone do not enable TLS.
    pub(crate) fn is_enabled(&self) -> bool {
        let values = [&self.cert, &self.key, &self.client_ca, &self.client_auth_type];
        values.iter().any(|value| !value.is_empty()) || !self.client_allowed_sans.is_empty()
    }
}

#[serde_with::apply(_ => #[serde(deserialize_with = "serde_with::As::<serde_with::DefaultOnNull>::deserialize")])]
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HttpServerConfig {
    /// Accepted and ignored: HTTP/2 clients fall back to HTTP/1.1.
    http2: Option<bool>,
    pub(crate) headers: BTreeMap<String, String>,
}

#[serde_with::apply(_ => #[serde(deserialize_with = "serde_with::As::<serde_with::DefaultOnNull>::deserialize")])]
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RateLimitConfig {
    pub(crate) interval: String,
    pub(crate) burst: u32,
}

/// Removes password hashes and private keys from the message of `error`. A syntax error can turn one
/// into a part of a key or of an unexpected value, which the message then quotes.
pub(crate) fn redact_secrets(error: anyhow::Error) -> anyhow::Error {
    let pattern = Regex::new(r#"\$2[abxy]?\$[./$0-9A-Za-z]*|(?s)-----BEGIN.*-----|string ".*""#)
        .expect("the pattern is valid");
    anyhow!(pattern.replace_all(&format!("{error:#}"), "<redacted>").into_owned())
}

/// Reads the web config at `path`, and the certificate and key files that it references.
pub(crate) fn read_web_config(path: &Path) -> anyhow::Result<WebConfigFile> {
    let text = read_text(path)?;
    let is_blank = text
        .lines()
        .map(str::trim)
        .all(|line| ["", "---"].contains(&line) || line.starts_with('#'));
    let source = File::from_str(if is_blank { "" } else { &text }, FileFormat::Yaml);
    let mut document: WebConfigFile =
        deserialize_config(config::Config::builder().add_source(source))?;
    let tls = &mut document.tls_server_config;
    let sources = [
        ("cert", &mut tls.cert, &tls.cert_file),
        ("key", &mut tls.key, &tls.key_file),
        ("client_ca", &mut tls.client_ca, &tls.client_ca_file),
    ];
    for (name, pem, file_path) in
        sources.into_iter().filter(|(_, _, file_path)| !file_path.is_empty())
    {
        ensure!(pem.is_empty(), "set {name} or {name}_file, not both");
        *pem = read_text(&path.parent().unwrap_or(path).join(file_path))?;
        ensure!(!pem.is_empty(), "{name}_file is empty");
    }
    Ok(document)
}
