//! A certificate authority for tests, and HTTP clients that trust it.

use std::{net::TcpStream, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tokio_rustls::rustls;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, as PEM.
pub struct TlsCredentials {
    pub certificate_pem: String,
    pub key_pem: String,
}

impl CertificateAuthority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn to_pem(&self) -> String {
        self.0.pem()
    }

    /// Performs a TLS handshake with `address`, trusting this authority. Returns the negotiated
    /// cipher suite and key exchange group.
    pub fn perform_handshake(&self, address: &str) -> String {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let config = rustls::ClientConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = config.with_root_certificates(roots).with_no_client_auth();
        let mut client =
            rustls::ClientConnection::new(config.into(), "127.0.0.1".try_into().unwrap()).unwrap();
        client.complete_io(&mut TcpStream::connect(address).unwrap()).unwrap();
        format!(
            "{:?} {:?}",
            client.negotiated_cipher_suite().unwrap().suite(),
            client.negotiated_key_exchange_group().unwrap().name()
        )
    }

    pub fn issue_loopback_certificate(&self) -> TlsCredentials {
        self.issue_certificate("127.0.0.1")
    }

    pub fn issue_certificate(&self, name: &str) -> TlsCredentials {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0).unwrap();
        TlsCredentials { certificate_pem: certificate.pem(), key_pem: key.serialize_pem() }
    }
}

impl TlsCredentials {
    /// Creates a self-signed CA certificate, as `openssl req -x509` does, that expires on 1
    /// January of `expiry_year`.
    pub fn create_self_signed(expiry_year: i32) -> Self {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(expiry_year, 1, 1);
        Self {
            certificate_pem: params.self_signed(&key).unwrap().pem(),
            key_pem: key.serialize_pem(),
        }
    }
}

pub(super) fn create_crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub fn create_http_agent(
    trusted_authority: Option<&CertificateAuthority>,
    client: Option<&TlsCredentials>,
) -> ureq::Agent {
    let parse_certificate = |pem: &str| Certificate::from_pem(pem.as_bytes()).unwrap();
    let roots: Vec<_> =
        trusted_authority.iter().map(|authority| parse_certificate(&authority.to_pem())).collect();
    let client = client.map(|client| {
        ClientCert::new_with_certs(
            &[parse_certificate(&client.certificate_pem)],
            PrivateKey::from_pem(client.key_pem.as_bytes()).unwrap(),
        )
    });
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .client_cert(client)
        .unversioned_rustls_crypto_provider(create_crypto_provider());
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(super::WAIT_TIMEOUT));
    config.tls_config(tls.build()).build().into()
}
