//! What the replicas share in their Secret: the serving certificates, and the secret part of the webhook's path.
//!
//! Each certificate has a CA of its own, whose key is thrown away. A successor joins the CA bundle at two thirds of a
//! certificate's life and takes over at five sixths, and the old CA stays until it expires. So replicas need not
//! switch together.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WebhookIdentity {
    version: u32,
    pub token: String,
    /// Oldest first.
    certificates: Vec<WebhookCertificate>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct WebhookCertificate {
    names: BTreeSet<String>,
    made: Timestamp,
    expires: Timestamp,
    ca: String,
    certificate: String,
    key: String,
}

impl WebhookIdentity {
    /// The stored identity, or a new one if there is none that can be used: it holds nothing that cannot be remade.
    pub fn load(stored: &[u8]) -> anyhow::Result<Self> {
        let document: serde_json::Value = serde_json::from_slice(stored).unwrap_or_default();
        let version = document["version"].as_u64().unwrap_or_default();
        ensure!(version <= VERSION.into(), "it has format {version}; run a newer leasegate, or empty it");
        if let Ok(mut identity) = Self::deserialize(document) {
            identity.certificates.retain(|certificate| certificate.server_config().is_ok());
            return Ok(identity);
        }
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random).ok().context("the system has no randomness")?;
        Ok(Self { version: VERSION, token: format!("{:032x}", u128::from_be_bytes(random)), certificates: Vec::new() })
    }

    /// Drops what has expired, and adds a certificate unless a young one has `name`.
    pub fn renew(&mut self, name: &str, lifetime: Duration, now: Timestamp) -> anyhow::Result<()> {
        self.certificates.retain(|certificate| certificate.expires > now);
        if !self.valid_for(name).any(|certificate| certificate.life_used(now) < 2.0 / 3.0) {
            // Keeping the earlier names lets replicas with different URLs settle on one certificate.
            let mut names = self.certificates.last().map(|last| last.names.clone()).unwrap_or_default();
            names.insert(name.into());
            self.certificates.push(WebhookCertificate::issue(names, lifetime, now)?);
        }
        Ok(())
    }

    pub fn bundle(&self) -> String {
        self.certificates.iter().map(|certificate| certificate.ca.as_str()).collect()
    }

    pub fn server_config(&self, name: &str, now: Timestamp) -> anyhow::Result<Arc<ServerConfig>> {
        self.in_service(name, now).with_context(|| format!("no certificate names {name}"))?.server_config()
    }

    fn in_service(&self, name: &str, now: Timestamp) -> Option<&WebhookCertificate> {
        self.valid_for(name).find(|certificate| certificate.life_used(now) < 5.0 / 6.0)
    }

    fn valid_for(&self, name: &str) -> impl Iterator<Item = &WebhookCertificate> {
        self.certificates.iter().filter(move |certificate| certificate.names.contains(name))
    }
}

impl WebhookCertificate {
    fn issue(names: BTreeSet<String>, lifetime: Duration, now: Timestamp) -> anyhow::Result<Self> {
        let expires = now.checked_add(lifetime)?;
        let dated = |mut params: CertificateParams, common_name: String| {
            // The start stays at rcgen's default, long ago, for API servers whose clocks are behind.
            params.not_after = std::time::SystemTime::from(expires).into();
            params.distinguished_name.push(DnType::CommonName, common_name);
            params
        };
        let mut ca = dated(CertificateParams::default(), format!("leasegate-coordinator-ca@{}", now.as_millisecond()));
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;

        let mut leaf = dated(CertificateParams::new(Vec::from_iter(names.clone()))?, "leasegate-coordinator".into());
        leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        let key = KeyPair::generate()?;
        let certificate = leaf.signed_by(&key, &ca)?.pem();
        Ok(Self { names, made: now, expires, ca: ca.pem(), certificate, key: key.serialize_pem() })
    }

    /// The fraction of its life that has passed.
    fn life_used(&self, now: Timestamp) -> f64 {
        now.duration_since(self.made).div_duration_f64(self.expires.duration_since(self.made))
    }

    fn server_config(&self) -> anyhow::Result<Arc<ServerConfig>> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        Ok(Arc::new(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(120);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + second).unwrap()
    }

    fn renewed(identity: &WebhookIdentity, name: &str, second: i64) -> WebhookIdentity {
        let mut identity = WebhookIdentity::load(&serde_json::to_vec(identity).unwrap()).unwrap();
        identity.renew(name, LIFETIME, at(second)).unwrap();
        identity
    }

    #[test]
    fn a_replica_one_round_ahead_or_behind_is_always_trusted() {
        let mut before = renewed(&WebhookIdentity::load(b"").unwrap(), "a", 0);
        let mut served = BTreeSet::new();
        for second in (10..600).step_by(10) {
            let after = renewed(&before, "a", second);
            let old = before.in_service("a", at(second - 10)).unwrap();
            let new = after.in_service("a", at(second)).unwrap();
            assert!(before.bundle().contains(&new.ca) && after.bundle().contains(&old.ca), "at {second}");
            assert!(old.expires > at(second) && after.certificates.len() <= 2 && after.token == before.token);
            served.insert(new.made);
            before = after;
        }
        assert_eq!(served.len(), 8);
    }

    #[test]
    fn replicas_with_different_names_settle() {
        let both = renewed(&renewed(&WebhookIdentity::load(b"").unwrap(), "a", 0), "192.0.2.1", 1);
        assert!(renewed(&both, "a", 2) == both && renewed(&both, "192.0.2.1", 2) == both);
    }

    #[test]
    fn an_expired_or_damaged_identity_is_remade_and_a_newer_one_is_left() {
        let mut identity = renewed(&WebhookIdentity::load(b"{ not json").unwrap(), "a", 0);
        assert!(renewed(&identity, "a", 9999).server_config("a", at(9999)).is_ok());
        identity.certificates[0].key = "lost".into();
        assert!(renewed(&identity, "a", 1).server_config("a", at(1)).is_ok());
        assert!(WebhookIdentity::load(br#"{"version":2}"#).is_err());
        assert_ne!(WebhookIdentity::load(b"").unwrap().token, identity.token);
    }
}
