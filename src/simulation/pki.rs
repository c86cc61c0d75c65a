//! The cluster's certificates. Ed25519 keys and signatures have one size, so a replay sends packets of the same sizes.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::server::WebPkiClientVerifier;
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::net::FLOATING;
use crate::k8s::credentials::{Reloader, Source};
use crate::tools::mock::{Authority, Identity, KubeconfigBuilder};

pub struct Pki {
    authority: Authority,
    client: Identity,
}

impl Pki {
    pub fn new(node: &str) -> Self {
        let authority = Authority::custom("kubernetes", key(), make_reproducible).unwrap();
        Self { client: node_identity(&authority, node), authority }
    }

    /// A kubelet's credentials, as the proxy loads them. That takes real time, so call it before the clock is paused.
    pub fn credentials(&self, node: &str) -> Arc<Reloader> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("kubeconfig");
        let kubeconfig =
            KubeconfigBuilder::new(FLOATING, &self.authority).certificate(&node_identity(&self.authority, node));
        std::fs::write(&path, kubeconfig.to_string()).unwrap();
        let loader = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        loader.block_on(Reloader::new(Source::file(path))).unwrap()
    }

    pub fn server(&self, time: Arc<dyn TimeProvider>) -> Arc<ServerConfig> {
        let names = ["kubernetes.default.svc", &FLOATING.ip().to_string()];
        let identity = self.authority.serving_with(&names, &key()).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots(), provider()).allow_unauthenticated();
        let mut config = ServerConfig::builder_with_details(provider(), time)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(identity.chain_der().unwrap(), identity.key_der().unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }

    pub fn client(&self, time: Arc<dyn TimeProvider>) -> Arc<ClientConfig> {
        let mut config = ClientConfig::builder_with_details(provider(), time)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.roots())
            .with_client_auth_cert(self.client.chain_der().unwrap(), self.client.key_der().unwrap())
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.resumption = Resumption::disabled();
        Arc::new(config)
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().to_vec().into()).unwrap();
        Arc::new(roots)
    }
}

fn node_identity(authority: &Authority, node: &str) -> Identity {
    // `make_reproducible` replaces the expiry.
    authority.client_in_group(&format!("system:node:{node}"), None, &key(), UNIX_EPOCH).unwrap()
}

/// A certificate's size decides how a handshake is cut into packets, so a change here changes what each seed plays.
fn make_reproducible(params: &mut CertificateParams) {
    params.serial_number = Some(1.into());
    params.key_usages.clear();
    params.extended_key_usages.clear();
    // Valid from the day before a run, so that a clock which steps back two days finds it not yet valid.
    params.not_before = date_time_ymd(2025, 12, 31);
    params.not_after = date_time_ymd(2125, 12, 31);
}

fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap()
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
