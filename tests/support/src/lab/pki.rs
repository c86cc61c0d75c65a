//! Certificates like kubeadm's: RSA for the CA and the servers, P-256 for clients.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use leasegate::mock::{self, Authority, KubeconfigBuilder};
use rcgen::{CertificateParams, KeyPair};

use super::wait::secs;
use super::{FLOATING, SERVICE};

const YEAR: Duration = secs(365 * 24 * 3600);

/// RSA keys are slow to make, and no test tells servers apart by theirs.
static SERVER_KEY: LazyLock<KeyPair> = LazyLock::new(rsa_key);

pub struct Pki {
    authority: Authority,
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

impl From<mock::Identity> for Identity {
    fn from(identity: mock::Identity) -> Self {
        Self { cert: identity.chain, key: identity.key }
    }
}

impl Pki {
    /// Writes `ca.crt`, `ca.key` and `sa.key` in `dir`.
    pub(super) fn new(dir: &Path) -> Pki {
        let authority = Authority::custom("kubernetes", rsa_key(), start_just_now).unwrap();
        fs::write(dir.join("ca.crt"), authority.pem()).unwrap();
        fs::write(dir.join("ca.key"), authority.key().serialize_pem()).unwrap();
        fs::write(dir.join("sa.key"), SERVER_KEY.serialize_pem()).unwrap();
        Pki { authority }
    }

    pub fn ca(&self) -> String {
        self.authority.pem()
    }

    pub fn node(&self, name: &str) -> Identity {
        self.client(&format!("system:node:{name}"), "system:nodes")
    }

    /// An empty `group` means none.
    pub fn client(&self, user: &str, group: &str) -> Identity {
        self.client_valid_for(user, group, YEAR)
    }

    pub fn client_valid_for(&self, user: &str, group: &str, life: Duration) -> Identity {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let group = Some(group).filter(|group| !group.is_empty());
        self.authority.client_in_group(user, group, &key, SystemTime::now() + life).unwrap().into()
    }

    /// As under kubeadm, it names neither loopback nor a peer.
    pub(super) fn api_server(&self, name: &str, ip: Ipv4Addr) -> Identity {
        let names = format!("{name} {ip} {} {} kubernetes kubernetes.default.svc", FLOATING.ip(), SERVICE.ip());
        self.server(&super::words(&names))
    }

    pub fn server(&self, names: &[&str]) -> Identity {
        self.authority.serving_with(names, &SERVER_KEY).unwrap().into()
    }

    /// The text of a kubeconfig with everything embedded.
    pub fn kubeconfig(&self, user: &Identity, server: SocketAddr) -> String {
        let identity = mock::Identity { chain: user.cert.clone(), key: user.key.clone() };
        unquoted(&KubeconfigBuilder::new(server, &self.authority).certificate(&identity))
    }

    /// The text of a kubeconfig whose user has these fields.
    pub fn kubeconfig_with(&self, user: &[(&str, &str)], server: SocketAddr) -> String {
        unquoted(&KubeconfigBuilder::new(server, &self.authority).user(user.iter().copied().collect()))
    }
}

/// A kubelet rotates at 70 to 90% of a certificate's life, so a short one must not begin long ago.
fn start_just_now(params: &mut CertificateParams) {
    params.not_before = (SystemTime::now() - secs(5)).into();
}

/// kubeadm quotes no value, and some tests edit a kubeconfig as text.
fn unquoted(kubeconfig: &KubeconfigBuilder) -> String {
    kubeconfig.to_string().replace('"', "")
}

fn rsa_key() -> KeyPair {
    KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048).unwrap()
}
