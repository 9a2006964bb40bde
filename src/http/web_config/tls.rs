//! The TLS server config. Versions, cipher suites and curves that rustls does not support are
//! omitted, which never reduces security.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        NamedGroup, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion,
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::danger::ClientCertVerifier,
        sign::{CertifiedKey, SingleCertAndKey},
        version::{TLS12, TLS13},
        {self},
    },
};

use super::document::TlsServerConfig;

pub(crate) fn create_crypto_provider() -> CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

pub(crate) fn parse_certificates(
    pem: &str,
    name: &str,
) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    ensure!(!pem.is_empty(), "{name}_file is missing");
    let certificates =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    certificates
        .filter(|certificates| !certificates.is_empty())
        .with_context(|| format!("{name}_file contains no PEM certificate"))
}

pub(crate) fn build_acceptor(
    tls: &TlsServerConfig,
    verifier: Arc<dyn ClientCertVerifier>,
) -> anyhow::Result<TlsAcceptor> {
    let mut provider = create_crypto_provider();
    let versions = select_protocol_versions(tls)?;
    let key = load_certified_key(tls, &provider)?;
    select_cipher_suites(&tls.cipher_suites, &mut provider)?;
    select_curves(&tls.curve_preferences, &mut provider)?;
    ensure!(
        provider.cipher_suites.iter().any(|suite| versions.contains(&suite.version())),
        "cipher_suites has no supported suite; expected ECDHE with GCM or CHACHA20, got {:?}",
        tls.cipher_suites
    );
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&versions)?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
    config.ignore_client_order = tls.prefer_server_cipher_suites.unwrap_or(true);
    Ok(Arc::new(config).into())
}

fn select_protocol_versions(
    tls: &TlsServerConfig,
) -> anyhow::Result<Vec<&'static SupportedProtocolVersion>> {
    let parse_minor_version = |key: &str, name: &str, default| match name {
        "" => Ok(default),
        _ => ["TLS10", "TLS11", "TLS12", "TLS13"]
            .iter()
            .position(|version_name| *version_name == name)
            .with_context(|| format!("invalid {key} {name:?}; expected TLS10 to TLS13")),
    };
    let allowed_range = parse_minor_version("min_version", &tls.min_version, 2)?
        ..=parse_minor_version("max_version", &tls.max_version, 3)?;
    let versions =
        [(2, &TLS12), (3, &TLS13)].into_iter().filter(|(minor, _)| allowed_range.contains(minor));
    let versions: Vec<_> = versions.map(|(_, version)| version).collect();
    ensure!(
        !versions.is_empty(),
        "min_version and max_version allow neither TLS12 nor TLS13, got {:?} and {:?}",
        tls.min_version,
        tls.max_version
    );
    Ok(versions)
}

fn load_certified_key(
    tls: &TlsServerConfig,
    provider: &CryptoProvider,
) -> anyhow::Result<CertifiedKey> {
    let chain = parse_certificates(&tls.cert, "cert")?;
    ensure!(!tls.key.is_empty(), "key_file is missing");
    let key = PrivateKeyDer::from_pem_slice(tls.key.as_bytes())
        .ok()
        .context("key_file contains no PEM private key")?;
    let key = provider.key_provider.load_private_key(key).ok();
    let key = CertifiedKey::new(
        chain,
        key.context("unsupported key in key_file; expected RSA of at least 2048 bits, P-256, P-384 or Ed25519")?,
    );
    match key.keys_match() {
        // An X.509 v1 certificate cannot be compared with its key here, but Go's clients accept it.
        Err(error) if get_webpki_error(&error) == Some(&webpki::Error::UnsupportedCertVersion) => {}
        result => result.context("cert_file and key_file are not a valid key pair")?,
    }
    Ok(key)
}

/// Extracts the webpki error from a certificate error for which rustls has no variant.
pub(crate) fn get_webpki_error(error: &rustls::Error) -> Option<&webpki::Error> {
    let rustls::Error::InvalidCertificate(rustls::CertificateError::Other(other)) = error else {
        return None;
    };
    other.0.downcast_ref()
}

/// Whether Go lists the suite as secure, which the exporter-toolkit requires.
fn is_known_suite(name: &str) -> bool {
    const TLS13_CIPHERS: [&str; 3] =
        ["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"];
    const CBC_CIPHERS: [&str; 2] = ["AES_128_CBC_SHA", "AES_256_CBC_SHA"];
    match name.split_once("_WITH_") {
        Some(("TLS_ECDHE_RSA" | "TLS_ECDHE_ECDSA", cipher)) => {
            TLS13_CIPHERS.contains(&cipher) || CBC_CIPHERS.contains(&cipher)
        }
        _ => name.strip_prefix("TLS_").is_some_and(|cipher| TLS13_CIPHERS.contains(&cipher)),
    }
}

/// Filters and orders the cipher suites by `names`. As in Go, TLS 1.3 suites are always enabled.
fn select_cipher_suites(names: &[String], provider: &mut CryptoProvider) -> anyhow::Result<()> {
    if let Some(name) = names.iter().find(|name| !is_known_suite(name)) {
        bail!(
            "invalid suite {name:?} in cipher_suites; expected a name such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
        );
    }
    let find_index = |suite: &SupportedCipherSuite| {
        names.iter().position(|name| suite.suite().as_str() == Some(name))
    };
    if !names.is_empty() {
        provider
            .cipher_suites
            .retain(|suite| suite.version() == &TLS13 || find_index(suite).is_some());
        provider.cipher_suites.sort_by_key(find_index);
    }
    Ok(())
}

fn select_curves(names: &[String], provider: &mut CryptoProvider) -> anyhow::Result<()> {
    let mut groups = Vec::new();
    for name in names {
        let group = match name.as_str() {
            "CurveP256" => NamedGroup::secp256r1,
            "CurveP384" => NamedGroup::secp384r1,
            "CurveP521" => NamedGroup::secp521r1,
            "X25519" => NamedGroup::X25519,
            "X25519MLKEM768" => NamedGroup::X25519MLKEM768,
            _ => bail!(
                "invalid curve {name:?} in curve_preferences; expected CurveP256, CurveP384, CurveP521, X25519 or X25519MLKEM768"
            ),
        };
        groups.extend(provider.kx_groups.iter().find(|supported| supported.name() == group));
    }
    if !names.is_empty() {
        ensure!(
            !groups.is_empty(),
            "curve_preferences has no supported curve; expected CurveP256, CurveP384, X25519 or X25519MLKEM768, got {names:?}"
        );
        provider.kx_groups = groups;
    }
    Ok(())
}
