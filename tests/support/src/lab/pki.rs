//! Certificates like kubeadm's: RSA for the CA and the servers, P-256 for clients.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::*;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

use super::wait::secs;
use super::{FLOATING, SERVICE};

const YEAR: Duration = secs(365 * 24 * 3600);

/// RSA keys are slow to make, and no test tells servers apart by theirs.
static SERVER_KEY: LazyLock<KeyPair> = LazyLock::new(rsa_key);

pub struct Pki {
    issuer: CertifiedIssuer<'static, KeyPair>,
}

/// A certificate and its key, in PEM.
#[derive(Clone)]
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Identity {
    pub fn pem(&self) -> String {
        format!("{}{}", self.cert, self.key)
    }
}

impl Pki {
    /// Writes `ca.crt`, `ca.key` and `sa.key` in `dir`.
    pub(super) fn new(dir: &Path) -> Pki {
        let mut params = params("kubernetes", "", Vec::new(), 10 * YEAR);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        let issuer = CertifiedIssuer::self_signed(params, rsa_key()).unwrap();
        fs::write(dir.join("ca.crt"), issuer.pem()).unwrap();
        fs::write(dir.join("ca.key"), issuer.key().serialize_pem()).unwrap();
        fs::write(dir.join("sa.key"), SERVER_KEY.serialize_pem()).unwrap();
        Pki { issuer }
    }

    pub fn ca(&self) -> String {
        self.issuer.pem()
    }

    pub fn node(&self, name: &str) -> Identity {
        self.client(&format!("system:node:{name}"), "system:nodes")
    }

    pub fn client(&self, user: &str, group: &str) -> Identity {
        self.client_valid_for(user, group, YEAR)
    }

    pub fn client_valid_for(&self, user: &str, group: &str, life: Duration) -> Identity {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        self.issue(params(user, group, Vec::new(), life), ExtendedKeyUsagePurpose::ClientAuth, &key)
    }

    /// As under kubeadm, it names neither loopback nor a peer.
    pub(super) fn api_server(&self, name: &str, ip: Ipv4Addr) -> Identity {
        let names = format!("{name} {ip} {} {} kubernetes kubernetes.default.svc", FLOATING.ip(), SERVICE.ip());
        self.server(&super::words(&names))
    }

    pub fn server(&self, names: &[&str]) -> Identity {
        let names = names.iter().map(|name| name.to_string()).collect();
        self.issue(params("kube-apiserver", "", names, YEAR), ExtendedKeyUsagePurpose::ServerAuth, &SERVER_KEY)
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose, key: &KeyPair) -> Identity {
        params.extended_key_usages.push(usage);
        Identity { cert: params.signed_by(key, &self.issuer).unwrap().pem(), key: key.serialize_pem() }
    }

    /// The text of a kubeconfig with everything embedded.
    pub fn kubeconfig(&self, user: &Identity, server: SocketAddr) -> String {
        let cert = BASE64_STANDARD.encode(&user.cert);
        let key = BASE64_STANDARD.encode(&user.key);
        self.kubeconfig_with(&[("client-certificate-data", &cert), ("client-key-data", &key)], server)
    }

    /// The text of a kubeconfig whose user has these fields.
    pub fn kubeconfig_with(&self, user: &[(&str, &str)], server: SocketAddr) -> String {
        let ca = BASE64_STANDARD.encode(self.ca());
        let user: String = user.iter().map(|(field, value)| format!("    {field}: {value}\n")).collect();
        format!(
            "apiVersion: v1
kind: Config
clusters:
- name: default-cluster
  cluster:
    certificate-authority-data: {ca}
    server: https://{server}
contexts:
- name: default-context
  context:
    cluster: default-cluster
    namespace: default
    user: default-auth
current-context: default-context
users:
- name: default-auth
  user:
{user}"
        )
    }
}

fn params(name: &str, group: &str, names: Vec<String>, life: Duration) -> CertificateParams {
    let mut params = CertificateParams::new(names).unwrap();
    params.distinguished_name = DistinguishedName::new();
    if !group.is_empty() {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    params.distinguished_name.push(DnType::CommonName, name);
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().unwrap();
    params.not_before = now - secs(5);
    params.not_after = now + life;
    params.key_usages.push(KeyUsagePurpose::DigitalSignature);
    params
}

fn rsa_key() -> KeyPair {
    KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048).unwrap()
}
