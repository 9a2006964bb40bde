//! Client certificate verification, according to `client_auth_type` and `client_allowed_sans`.

use std::{net::IpAddr, sync::Arc};

use anyhow::{bail, ensure};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use super::{
    document::TlsServerConfig,
    tls::{create_crypto_provider, get_webpki_error, parse_certificates},
};

#[derive(Debug)]
pub(crate) struct ClientVerifier {
    is_requested: bool,
    pub(crate) is_required: bool,
    issuers: TrustedIssuers,
    allowed_names: Vec<String>,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
enum TrustedIssuers {
    Any,
    /// No `client_ca` is set, so no issuer is trusted. Go would use the system CAs, which issue
    /// certificates to any domain owner.
    None,
    Configured(Vec<CertificateDer<'static>>, Arc<dyn ClientCertVerifier>),
}

impl ClientVerifier {
    pub(crate) fn new(tls: &TlsServerConfig) -> anyhow::Result<Self> {
        let (is_requested, is_required, is_verified) = match tls.client_auth_type.as_str() {
            "" | "NoClientCert" => (false, false, false),
            "RequestClientCert" => (true, false, false),
            "RequireAnyClientCert" => (true, true, false),
            "VerifyClientCertIfGiven" => (true, false, true),
            "RequireAndVerifyClientCert" => (true, true, true),
            other => bail!(
                "invalid client_auth_type {other:?}; expected NoClientCert, RequestClientCert, RequireAnyClientCert, VerifyClientCertIfGiven or RequireAndVerifyClientCert"
            ),
        };
        ensure!(
            is_requested || tls.client_ca.is_empty(),
            "client_ca_file requires a client_auth_type that requests certificates, got {:?}",
            tls.client_auth_type
        );
        ensure!(
            is_verified || tls.client_allowed_sans.is_empty(),
            "client_allowed_sans requires a client_auth_type that verifies certificates, got {:?}",
            tls.client_auth_type
        );
        let is_required = is_required || !tls.client_allowed_sans.is_empty();
        let issuers = if !is_verified {
            TrustedIssuers::Any
        } else if tls.client_ca.is_empty() {
            TrustedIssuers::None
        } else {
            let ca_certificates = parse_certificates(&tls.client_ca, "client_ca")?;
            let mut roots = RootCertStore::empty();
            ca_certificates.iter().try_for_each(|root| roots.add(root.clone()))?;
            TrustedIssuers::Configured(
                ca_certificates,
                WebPkiClientVerifier::builder_with_provider(
                    roots.into(),
                    create_crypto_provider().into(),
                )
                .build()?,
            )
        };
        let algorithms = create_crypto_provider().signature_verification_algorithms;
        Ok(Self {
            is_requested,
            is_required,
            issuers,
            allowed_names: tls.client_allowed_sans.clone(),
            algorithms,
        })
    }

    pub(crate) fn is_verification_required(&self) -> bool {
        self.is_required && !matches!(self.issuers, TrustedIssuers::Any)
    }

    pub(crate) fn is_rejecting_all_clients(&self) -> bool {
        self.is_required && matches!(self.issuers, TrustedIssuers::None)
    }

    /// Whether `leaf` has a SAN in `allowed_names`. Names are compared literally, with no wildcard
    /// expansion.
    fn has_allowed_name(&self, leaf: &CertificateDer) -> bool {
        let Ok(certificate) = webpki::EndEntityCert::try_from(leaf) else { return false };
        self.allowed_names.iter().any(|allowed_name| match allowed_name.parse::<IpAddr>() {
            Ok(address) => certificate.verify_is_valid_for_subject_name(&address.into()).is_ok(),
            Err(_) => certificate
                .valid_dns_names()
                .chain(certificate.valid_uri_names())
                .any(|name| name == allowed_name),
        })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn offer_client_auth(&self) -> bool {
        self.is_requested && (self.is_required || !matches!(self.issuers, TrustedIssuers::None))
    }

    /// Probes have no certificate, so a missing one is rejected by the routes, not in the
    /// handshake.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        if let TrustedIssuers::Configured(_, verifier) = &self.issuers {
            verifier.root_hint_subjects()
        } else {
            &[]
        }
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match &self.issuers {
            TrustedIssuers::Any => {}
            TrustedIssuers::None => return Err(CertificateError::UnknownIssuer.into()),
            TrustedIssuers::Configured(ca_certificates, verifier) => {
                match verifier.verify_client_cert(leaf, intermediates, now) {
                    // Accept a self-signed certificate that is itself a configured CA. Its validity
                    // period is checked before this error is returned.
                    Err(error)
                        if get_webpki_error(&error) == Some(&webpki::Error::CaUsedAsEndEntity)
                            && ca_certificates.contains(leaf) => {}
                    result => _ = result?,
                }
            }
        }
        if !self.allowed_names.is_empty() && !self.has_allowed_name(leaf) {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
