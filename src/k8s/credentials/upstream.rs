//! TLS towards the API servers.

use std::sync::Arc;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use super::crypto;
use super::kubeconfig::Kubeconfig;
use super::time::TrustedTime;

/// Every API server's certificate has this name, whereas it may lack the address at which the server is dialled.
pub const SERVICE_NAME: &str = "kubernetes.default.svc";

/// Replaced when the CA or the client's certificate changes, which retires the connections made with it.
pub struct Upstream {
    pub name: ServerName<'static>,
    /// `name` is a `tls-server-name`, so the Service's name is not accepted in its place.
    name_is_fixed: bool,
    authority: Vec<u8>,
    verifier: Arc<WebPkiServerVerifier>,
    pub(super) key: Option<Arc<CertifiedKey>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// The address is the kubeconfig's server and nothing else, so it must have the kubeconfig's name.
    pub entry: bool,
    pub with_certificate: bool,
    pub http1_only: bool,
    /// The time by this host's clock.
    pub now: Timestamp,
}

impl Upstream {
    pub(super) fn new(
        kubeconfig: &Kubeconfig,
        authority: &[u8],
        key: Option<Arc<CertifiedKey>>,
    ) -> anyhow::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority).flatten());
        ensure!(
            !roots.is_empty(),
            "its `certificate-authority` holds no PEM certificate; point it at the cluster's CA"
        );
        let fixed = kubeconfig.cluster.tls_server_name.as_deref();
        let name = fixed.unwrap_or(&kubeconfig.server.host).trim();
        Ok(Self {
            name: ServerName::try_from(name.to_owned()).with_context(|| format!("`{name}` is no valid server name"))?,
            name_is_fixed: fixed.is_some(),
            authority: authority.to_vec(),
            verifier: WebPkiServerVerifier::builder_with_provider(roots.into(), crypto::provider()).build()?,
            key,
        })
    }

    pub fn connector(&self, handshake: Handshake, time: Arc<TrustedTime>) -> Result<TlsConnector, Error> {
        let or_service = !handshake.entry && !self.name_is_fixed;
        let verifier = ServerNameVerifier { inner: self.verifier.clone(), or_service, now: handshake.now, time };
        let builder = ClientConfig::builder_with_provider(crypto::provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match self.key.clone().filter(|_| handshake.with_certificate) {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        };
        // A resumed session would carry the certificate of the one before it.
        config.resumption = Resumption::disabled();
        let protocols: &[&[u8]] = if handshake.http1_only { &[b"http/1.1"] } else { &[b"h2", b"http/1.1"] };
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        Ok(Arc::new(config).into())
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        (&self.name, self.name_is_fixed, &self.authority) == (&other.name, other.name_is_fixed, &other.authority)
            && self.key.as_ref().map(|key| &key.cert) == other.key.as_ref().map(|key| &key.cert)
    }
}

/// The usual verification in full, against the name that was asked for or else the Service's.
#[derive(Debug)]
struct ServerNameVerifier {
    inner: Arc<WebPkiServerVerifier>,
    or_service: bool,
    now: Timestamp,
    time: Arc<TrustedTime>,
}

impl ServerCertVerifier for ServerNameVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.time.verify(self.now, |now| {
            let now = UnixTime::since_unix_epoch(now.as_duration().try_into().unwrap_or_default());
            let verify = |name: &ServerName<'_>| self.inner.verify_server_cert(leaf, chain, name, ocsp, now);
            verify(name).or_else(|error| match ServerName::try_from(SERVICE_NAME) {
                Ok(service) if self.or_service => verify(&service),
                _ => Err(error),
            })
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}
