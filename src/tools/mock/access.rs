//! Who a request is from, and what that user may do.

use std::collections::HashMap;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, Method};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::pki::Authority;
use super::store::MockTarget;
use crate::policy::drain;

pub const ANONYMOUS: &str = "system:anonymous";

/// How users may read the list of API servers. A user with `admin` in its name may do anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Discovery {
    /// A node's rights: GET the Endpoints.
    #[default]
    Endpoints,
    /// The controller manager's: list and watch both kinds, and GET neither.
    Slices,
    /// The scheduler's: no right to either.
    Denied,
}

#[derive(Default)]
pub struct AccessRules {
    pub tokens: HashMap<String, String>,
    pub discovery: Discovery,
    pub drains_denied: bool,
    pub prefix: String,
}

/// The certificate that a connection presented.
#[derive(Clone)]
pub struct PresentedCertificate {
    pub user: String,
    pub expires: Timestamp,
    trusted: bool,
}

impl PresentedCertificate {
    pub fn new(chain: &[CertificateDer<'_>], ca: &Authority) -> Option<Self> {
        let path = chain.iter().map(AsRef::as_ref).chain([ca.der()]);
        let path: Vec<_> =
            path.map(|der| Some(x509_parser::parse_x509_certificate(der).ok()?.1)).collect::<Option<_>>()?;
        let leaf = path.first()?;
        let mut links = path.iter().zip(path.iter().skip(1));
        Some(Self {
            user: leaf.subject().iter_common_name().next()?.as_str().ok()?.to_owned(),
            expires: Timestamp::from_second(leaf.validity().not_after.timestamp()).ok()?,
            trusted: links.all(|(signed, signer)| signed.verify_signature(Some(signer.public_key())).is_ok()),
        })
    }
}

impl AccessRules {
    pub fn issue(&mut self, user: &str) -> String {
        let parts = [json!({"alg": "none"}), json!({"sub": user}), json!(fastrand::u64(..))];
        let token = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        self.tokens.insert(token.clone(), user.to_owned());
        token
    }

    /// The user, or `None` for a 401. A valid certificate wins over a token.
    pub fn authenticate(&self, certificate: Option<&PresentedCertificate>, headers: &HeaderMap) -> Option<String> {
        let token = headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        match (certificate, token) {
            (Some(presented), _) if presented.trusted && Timestamp::now() <= presented.expires => {
                Some(presented.user.clone())
            }
            (_, Some(token)) => self.tokens.get(token).cloned(),
            (Some(_), None) => None,
            (None, None) => Some(ANONYMOUS.to_owned()),
        }
    }

    pub fn allows(&self, user: &str, method: &Method, target: &MockTarget) -> bool {
        if user == ANONYMOUS {
            return false;
        }
        if user.contains("admin") {
            return true;
        }
        let name = target.name.as_deref();
        match (target.resource.as_str(), user.strip_prefix("system:node:")) {
            ("endpoints", _) if name.is_some() => self.discovery == Discovery::Endpoints,
            ("endpoints" | "endpointslices", _) => name.is_none() && self.discovery == Discovery::Slices,
            ("configmaps", _) if target.namespace.as_deref() == Some(drain::NAMESPACE) => {
                let named = name.or(target.selected.as_deref()) == Some(drain::CONFIG_MAP);
                named && method == Method::GET && !self.drains_denied
            }
            ("leases", Some(node)) => {
                target.namespace.as_deref() == Some("kube-node-lease") && (name == Some(node) || method == Method::POST)
            }
            _ => true,
        }
    }
}
