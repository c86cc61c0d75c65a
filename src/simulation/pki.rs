//! The cluster's certificates. Ed25519 keys and signatures have one size, so a replay sends packets of the same sizes.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::time_provider::TimeProvider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde_json::json;

use super::net::FLOATING;
use crate::tools::mock::{Identity, Kubeconfig};

pub struct Pki {
    authority: CertifiedIssuer<'static, KeyPair>,
    client: (rcgen::Certificate, KeyPair),
}

impl Pki {
    pub fn new(node: &str) -> Self {
        let mut params = subject("kubernetes", &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(params, key()).unwrap();
        let key = key();
        let certificate = subject(&format!("system:node:{node}"), &[]).signed_by(&key, &authority).unwrap();
        Self { authority, client: (certificate, key) }
    }

    pub fn kubeconfig(&self) -> String {
        let authority = BASE64_STANDARD.encode(self.authority.pem());
        let cluster = json!({"server": format!("https://{FLOATING}"), "certificate-authority-data": authority});
        let identity = Identity { chain: self.client.0.pem(), key: self.client.1.serialize_pem() };
        Kubeconfig { cluster, user: json!({}) }.certificate(&identity).to_string()
    }

    pub fn server(&self, time: Arc<dyn TimeProvider>) -> Arc<ServerConfig> {
        let key = key();
        let params = subject("kube-apiserver", &["kubernetes.default.svc", &FLOATING.ip().to_string()]);
        let certificate = params.signed_by(&key, &self.authority).unwrap();
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots(), provider()).allow_unauthenticated();
        let mut config = ServerConfig::builder_with_details(provider(), time)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier.build().unwrap())
            .with_single_cert(vec![certificate.der().clone()], private(&key))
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
            .with_client_auth_cert(vec![self.client.0.der().clone()], private(&self.client.1))
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.resumption = Resumption::disabled();
        Arc::new(config)
    }

    fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.der().clone()).unwrap();
        Arc::new(roots)
    }
}

/// Valid from the day before a run, so that a clock which steps back two days finds it not yet valid.
fn subject(name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(1.into());
    params.not_before = date_time_ymd(2025, 12, 31);
    params.not_after = date_time_ymd(2125, 12, 31);
    params
}

fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap()
}

fn private(key: &KeyPair) -> PrivateKeyDer<'static> {
    PrivateKeyDer::Pkcs8(key.serialize_der().into())
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
