//! TLS as Go does it: any client certificate completes the handshake, and each request is authenticated afterwards.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};

use super::pki::Identity;

/// TLS 1.3 with HTTP/2 and HTTP/1.1 if `modern`, and else only TLS 1.2 and HTTP/1.1.
pub fn server_config(identity: &Identity, modern: bool) -> anyhow::Result<Arc<ServerConfig>> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = Arc::new(AnyClientCertificate(provider.signature_verification_algorithms));
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version(!modern)])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(resolver(identity)?);
    config.alpn_protocols = if modern { vec!["h2".into(), "http/1.1".into()] } else { vec!["http/1.1".into()] };
    Ok(Arc::new(config))
}

pub fn version(old: bool) -> &'static rustls::SupportedProtocolVersion {
    if old { &rustls::version::TLS12 } else { &rustls::version::TLS13 }
}

/// Presents `identity` unparsed, so that X.509 v1 works.
pub fn resolver(identity: &Identity) -> anyhow::Result<Arc<SingleCertAndKey>> {
    let key = aws_lc_rs::sign::any_supported_type(&identity.key_der()?)?;
    Ok(Arc::new(CertifiedKey::new(identity.chain_der()?, key).into()))
}

#[derive(Debug)]
struct AnyClientCertificate(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyClientCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let (_, parsed) =
            x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &parsed.public_key().raw.into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
