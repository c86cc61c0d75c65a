//! TLS towards the callers: a certificate is optional, and only the client's own key is accepted.

use std::io;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Reloader;
use super::certificate::public_key;
use super::crypto;
use super::serving::ServingCertificate;

#[derive(Clone)]
pub struct Acceptor {
    tls: TlsAcceptor,
    reloader: Arc<Reloader>,
}

impl Acceptor {
    pub fn new(reloader: Arc<Reloader>, serving: &ServingCertificate) -> Result<Self, Error> {
        Ok(Self { tls: listener_tls(serving)?.into(), reloader })
    }

    /// Yields a stream whose caller has shown no certificate, or has proved that it holds the client's key.
    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let stream = self.tls.accept(stream).await?;
        // Checked after the handshake, since an unknown key prompts a reload from disk, which rustls cannot wait for.
        if let Some(chain) = stream.get_ref().1.peer_certificates() {
            let key = chain.first().and_then(|leaf| public_key(leaf)).ok_or(io::ErrorKind::InvalidData)?;
            if !self.reloader.recognises(&key).await {
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, "its certificate is not the client's"));
            }
        }
        Ok(stream)
    }
}

fn listener_tls(serving: &ServingCertificate) -> Result<Arc<ServerConfig>, Error> {
    let provider = crypto::provider();
    let verifier = KeyPossessionVerifier { algorithms: provider.signature_verification_algorithms };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(Arc::new(verifier))
        .with_cert_resolver(Arc::new(rustls::sign::SingleCertAndKey::from(serving.key.clone())));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // Resumption would skip the proof that the caller holds the key.
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Checks only that the caller holds its certificate's key. No CA is consulted: it may not have signed the client's
/// certificate, and it did sign every other node's.
#[derive(Debug)]
struct KeyPossessionVerifier {
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        public_key(leaf).map(|_| ClientCertVerified::assertion()).ok_or(CertificateError::BadEncoding.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    /// Verifies by the bare key, because webpki refuses to parse an X.509 v1 certificate.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(leaf).ok_or(CertificateError::BadEncoding)?;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
