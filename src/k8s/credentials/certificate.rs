//! The client's certificates: the current one, and the earlier ones whose keys still count.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};

use super::crypto;
use super::kubeconfig::Kubeconfig;

pub const NODE_PREFIX: &str = "system:node:";
const ROTATED: &str = "kubelet-client-current.pem";
const KUBELET_CERT_DIR: &str = "/var/lib/kubelet/pki";
/// The kubelet never deletes an old certificate, and uses none that is many rotations old.
const EARLIER_FILES: usize = 16;

#[derive(Default)]
pub struct ClientIdentity {
    pub current: Option<CertificatePair>,
    pub pins: Vec<Pin>,
    pub warnings: Vec<String>,
    pub problem: Option<String>,
}

pub struct CertificatePair {
    pub key: Arc<CertifiedKey>,
    pub pin: Pin,
    pub pem: PairPem,
}

/// What a [`CertificatePair`] was read from.
#[derive(Serialize, Deserialize)]
pub struct PairPem {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

/// A public key that identifies the client.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub public_key: Vec<u8>,
    pub user: String,
    /// The user and its groups. A key is never lent a certificate that has another subject.
    pub subject: Vec<String>,
    pub expires: Timestamp,
    pub current: bool,
}

/// The public key in a caller's certificate.
pub fn public_key(certificate: &[u8]) -> Option<Vec<u8>> {
    Pin::of(certificate).map(|pin| pin.public_key)
}

impl ClientIdentity {
    pub fn find(kubeconfig: &mut Kubeconfig, cert_dir: Option<&Path>) -> Self {
        if !kubeconfig.user.has_certificate() {
            return Self::default();
        }
        let named =
            kubeconfig.user.client_certificate.clone().filter(|_| kubeconfig.user.client_certificate_data.is_none());
        let rotated_in =
            named.filter(|path| path.ends_with(ROTATED)).and_then(|path| path.parent().map(Path::to_owned));
        let own = CertificatePair::of(kubeconfig);
        let is_node = own.as_ref().is_ok_and(|pair| pair.pin.user.starts_with(NODE_PREFIX));
        let dir = cert_dir.map(Path::to_owned).or(rotated_in.clone()).or(is_node.then(|| KUBELET_CERT_DIR.into()));

        let mut identity = Self::default();
        let own = own.inspect_err(|error| identity.problem = Some(format!("{error:#}"))).ok();
        if let Some(pair) = &own {
            identity.pins.push(pair.pin.clone());
        }
        identity.current = own;
        if let Some(dir) = dir {
            let follows = rotated_in.is_some();
            identity.follow_rotation(kubeconfig, &dir, follows);
        }
        if let Some(current) = &identity.current {
            identity.problem = None;
            identity.pins.retain(|pin| pin.subject == current.pin.subject);
            identity.pins.push(Pin { current: true, ..current.pin.clone() });
        }
        identity
    }

    #[expect(clippy::disallowed_methods, reason = "only `Credentials::read` comes here")]
    fn follow_rotation(&mut self, kubeconfig: &mut Kubeconfig, dir: &Path, kubeconfig_follows: bool) {
        let listing = kubeconfig.follow(dir).read_dir().into_iter().flatten().flatten();
        let is_client = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("kubelet-client-") && name.ends_with(".pem")
        };
        let mut earlier: Vec<_> = listing.map(|entry| dir.join(entry.file_name())).filter(is_client).collect();
        earlier.sort_unstable();
        for path in earlier.iter().rev().take(EARLIER_FILES) {
            if let Ok(pem) = crate::base::disk::read(&kubeconfig.locate(path))
                && let Ok(pair) = CertificatePair::parse(&pem, &pem)
            {
                self.pins.push(pair.pin);
            }
        }

        let Some(rotated) =
            kubeconfig.file(&dir.join(ROTATED)).ok().and_then(|pem| CertificatePair::parse(&pem, &pem).ok())
        else {
            return;
        };
        match &self.current {
            Some(own) if own.pin.subject != rotated.pin.subject || kubeconfig_follows => {}
            Some(own) => {
                self.warnings.push(format!(
                    "the kubelet rotates its certificate but its kubeconfig holds a fixed one, so it cannot ask for \
                     another after {:.0}; set `client-certificate` and `client-key` to {}",
                    own.pin.expires,
                    dir.join(ROTATED).display()
                ));
                if rotated.pin.expires > Timestamp::now() || rotated.pin.expires > own.pin.expires {
                    self.current = Some(rotated);
                }
            }
            None => self.current = Some(rotated),
        }
    }
}

impl CertificatePair {
    fn of(kubeconfig: &mut Kubeconfig) -> anyhow::Result<Self> {
        let user = &kubeconfig.user;
        let key_data = user.client_key_data.clone();
        let key_path = user.client_key.clone();
        let has_key = key_data.is_some() || key_path.is_some();
        let data = user.client_certificate_data.clone();
        let path = user.client_certificate.clone();
        // Both are tried before either fails, so that both files are watched.
        let chain = kubeconfig.material("client-certificate", data, path);
        let key = has_key.then(|| kubeconfig.material("client-key", key_data, key_path)).transpose();
        let chain = chain?;
        let key = key?;
        Self::parse(&chain, key.as_ref().unwrap_or(&chain))
    }

    pub fn parse(chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        let pem = PairPem { chain: chain.to_vec(), key: key.to_vec() };
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).flatten().collect();
        let pin = chain.first().and_then(|leaf| Pin::of(leaf));
        let pin = pin.context("its `client-certificate` holds no PEM certificate; point it at one")?;
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| anyhow!("its `client-key` holds no unencrypted PEM key; point it at one"))?;
        let key = crypto::provider().key_provider.load_private_key(key).map_err(|_| {
            anyhow!("its `client-key` is not supported; use RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519")
        })?;
        ensure!(
            key.public_key().is_none_or(|public| *public == *pin.public_key),
            "its `client-key` does not belong to its `client-certificate`; point both at the same pair"
        );
        // `CertifiedKey::from_der` would refuse an X.509 v1 certificate, which is what MicroK8s issues.
        Ok(Self { key: Arc::new(CertifiedKey::new(chain, key)), pin, pem })
    }
}

impl Pin {
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let name = certificate.subject();
        let text =
            |part: &x509_parser::x509::AttributeTypeAndValue| String::from_utf8_lossy(part.as_slice()).into_owned();
        let user = name.iter_common_name().last().map(text).unwrap_or_default();
        let mut subject: Vec<_> = name.iter_organization().map(text).collect();
        subject.sort_unstable();
        subject.push(user.clone());
        Some(Self {
            public_key: certificate.public_key().raw.to_vec(),
            user,
            subject,
            expires: Timestamp::from_second(certificate.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX),
            current: false,
        })
    }
}
