//! Throwaway certificate authorities.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

const DAY: Duration = Duration::from_secs(24 * 3600);

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// What follows a leaf in its chain: empty for a root.
    intermediates: String,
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
}

impl Authority {
    pub fn new(name: &str) -> anyhow::Result<Self> {
        let issuer = CertifiedIssuer::self_signed(authority(name), KeyPair::generate()?)?;
        Ok(Self { issuer, intermediates: String::new() })
    }

    pub fn intermediate(&self, name: &str) -> anyhow::Result<Self> {
        let issuer = CertifiedIssuer::signed_by(authority(name), KeyPair::generate()?, &self.issuer)?;
        Ok(Self { intermediates: issuer.pem() + &self.intermediates, issuer })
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
        self.client_with(user, &KeyPair::generate()?, SystemTime::now() + 365 * DAY)
    }

    pub fn client_with(&self, user: &str, key: &KeyPair, expires: SystemTime) -> anyhow::Result<Identity> {
        let mut params = subject(user, expires);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(&params, key)
    }

    /// A serving certificate for `names`, which may be addresses.
    pub fn serving(&self, names: &[&str]) -> anyhow::Result<Identity> {
        let mut params = subject("kube-apiserver", SystemTime::now() + 365 * DAY);
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        self.sign(&params, &KeyPair::generate()?)
    }

    fn sign(&self, params: &CertificateParams, key: &KeyPair) -> anyhow::Result<Identity> {
        let chain = params.signed_by(key, &self.issuer)?.pem() + &self.intermediates;
        Ok(Identity { chain, key: key.serialize_pem() })
    }
}

/// `der` as one PEM block.
pub fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

fn authority(name: &str) -> CertificateParams {
    let mut params = subject(name, SystemTime::now() + 3650 * DAY);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    params
}

fn subject(name: &str, expires: SystemTime) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if name.starts_with("system:node:") {
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    }
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (SystemTime::now().min(expires) - DAY).into();
    params.not_after = expires.into();
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}
