//! Throwaway certificate authorities, for the mock servers, the simulation and the real-cluster tests.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

const DAY: Duration = Duration::from_secs(24 * 3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// What follows a leaf in its chain: empty for a root.
    intermediates: String,
    adjust: fn(&mut CertificateParams),
}

/// A certificate chain and its key, as PEM.
#[derive(Clone)]
pub struct Identity {
    pub chain: String,
    pub key: String,
}

impl Identity {
    /// The form of `kubelet-client-current.pem`.
    pub fn combined(&self) -> String {
        format!("{}{}", self.chain, self.key)
    }

    pub fn chain_der(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        Ok(CertificateDer::pem_slice_iter(self.chain.as_bytes()).collect::<Result<_, _>>()?)
    }

    pub fn key_der(&self) -> anyhow::Result<PrivateKeyDer<'static>> {
        Ok(PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)
    }
}

impl Authority {
    /// A root with a P-256 key.
    pub fn new(name: &str) -> anyhow::Result<Self> {
        Self::custom(name, KeyPair::generate()?, |_| {})
    }

    /// A root with this key. `adjust` may change each certificate before it is signed, the root's own included.
    pub fn custom(name: &str, key: KeyPair, adjust: fn(&mut CertificateParams)) -> anyhow::Result<Self> {
        let mut params = authority_params(name);
        adjust(&mut params);
        Ok(Self { issuer: CertifiedIssuer::self_signed(params, key)?, intermediates: String::new(), adjust })
    }

    pub fn intermediate(&self, name: &str) -> anyhow::Result<Self> {
        let mut params = authority_params(name);
        (self.adjust)(&mut params);
        let issuer = CertifiedIssuer::signed_by(params, KeyPair::generate()?, &self.issuer)?;
        Ok(Self { intermediates: issuer.pem() + &self.intermediates, issuer, adjust: self.adjust })
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn der(&self) -> &[u8] {
        self.issuer.der()
    }

    pub fn key(&self) -> &KeyPair {
        self.issuer.key()
    }

    /// A client certificate that is good for a year.
    pub fn client(&self, user: &str) -> anyhow::Result<Identity> {
        self.client_with(user, &KeyPair::generate()?, SystemTime::now() + YEAR)
    }

    /// A user that is named like a node is in the group `system:nodes`.
    pub fn client_with(&self, user: &str, key: &KeyPair, expires: SystemTime) -> anyhow::Result<Identity> {
        self.client_in_group(user, user.starts_with("system:node:").then_some("system:nodes"), key, expires)
    }

    pub fn client_in_group(
        &self,
        user: &str,
        group: Option<&str>,
        key: &KeyPair,
        expires: SystemTime,
    ) -> anyhow::Result<Identity> {
        let mut params = subject_params(user, group, expires);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(params, key)
    }

    /// A serving certificate for `names`, which may be addresses.
    pub fn serving(&self, names: &[&str]) -> anyhow::Result<Identity> {
        self.serving_with(names, &KeyPair::generate()?)
    }

    pub fn serving_with(&self, names: &[&str], key: &KeyPair) -> anyhow::Result<Identity> {
        let mut params = subject_params("kube-apiserver", None, SystemTime::now() + YEAR);
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.sign(params, key)
    }

    fn sign(&self, mut params: CertificateParams, key: &KeyPair) -> anyhow::Result<Identity> {
        (self.adjust)(&mut params);
        let chain = params.signed_by(key, &self.issuer)?.pem() + &self.intermediates;
        Ok(Identity { chain, key: key.serialize_pem() })
    }
}

/// `der` as one PEM block.
pub fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = subject_params(name, None, SystemTime::now() + 10 * YEAR);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    params
}

fn subject_params(name: &str, group: Option<&str>, expires: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if let Some(group) = group {
        params.distinguished_name.push(DnType::OrganizationName, group);
    }
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (SystemTime::now().min(expires) - DAY).into();
    params.not_after = expires.into();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}
