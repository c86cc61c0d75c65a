//! What the coordinator's lookout publishes beside the drains. A suspicion prompts a proxy's own check. Only one
//! that names a resource is taken on trust, as a drain is: a node may not read enough to check it.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::listing;
use super::server_list::MAX_ADDRESSES;

/// The key of the drains ConfigMap that holds the suspicions as JSON.
pub const KEY: &str = "suspicions.json";
/// The Lease, in the drains ConfigMap's namespace, with which the lookout checks the servers.
pub const LEASE: &str = "leasegate-lookout";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Suspicion {
    pub address: SocketAddr,
    /// With `address`, it names the suspicion: a proxy checks once for each new pair.
    pub since: Timestamp,
    /// For a stall: a resourceVersion that the other servers' caches of Leases have reached, and this one's has not.
    /// [`parse`] lets through only what is safe in a URL.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lease_version: Option<String>,
    /// The resource whose cache stands still on this server alone, such as `pods`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<String>,
}

/// The readable entries, one for each address. One bad entry does not cost the others.
pub fn parse(text: &str) -> anyhow::Result<Vec<Suspicion>> {
    let mut suspicions: Vec<Suspicion> = Vec::new();
    for entry in listing::entries(text, "suspicions")? {
        let Ok(mut suspicion) = Suspicion::deserialize(entry) else { continue };
        suspicion.lease_version.take_if(|version| !is_safe_in_a_url(version));
        suspicion.resource.take_if(|resource| !is_safe_in_a_url(resource));
        if suspicions.len() < MAX_ADDRESSES && suspicions.iter().all(|known| known.address != suspicion.address) {
            suspicions.push(suspicion);
        }
    }
    Ok(suspicions)
}

pub fn to_json(suspicions: &[Suspicion]) -> String {
    format!("{:#}", json!({ "version": listing::VERSION, "suspicions": suspicions }))
}

fn is_safe_in_a_url(version: &str) -> bool {
    (1..=64).contains(&version.len()) && version.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"suspicions":[
        {"address":"192.0.2.1:6443","since":"2026-01-01T00:00:00Z","lease_version":"4711","later":1},
        {"address":"nonsense","since":"2026-01-01T00:00:00Z"},
        {"address":"192.0.2.1:6443","since":"2026-01-01T00:00:01Z"},
        {"address":"[2001:db8::1]:6443","since":"2026-01-01T00:00:00Z","lease_version":"1&watch=true"}]}"#;

    #[test]
    fn bad_entries_repeats_and_unsafe_versions_are_left_out() {
        let suspicions = parse(VERSION_1).unwrap();
        let read: Vec<_> =
            suspicions.iter().map(|one| (one.address.to_string(), one.lease_version.as_deref())).collect();
        assert_eq!(read, [("192.0.2.1:6443".into(), Some("4711")), ("[2001:db8::1]:6443".into(), None)]);
        assert_eq!(parse(&to_json(&suspicions)).unwrap(), suspicions);
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        assert!(parse(r#"{"version":7,"suspicions":[]}"#).unwrap_err().to_string().contains("`version` 7"));
    }

    #[test]
    fn no_damaged_document_panics_or_yields_a_version_that_could_alter_a_url() {
        for bytes in crate::base::fuzz::mutations([VERSION_1.as_bytes()], 2000) {
            let suspicions = parse(&String::from_utf8_lossy(&bytes)).unwrap_or_default();
            let mut versions = suspicions.iter().filter_map(|suspicion| suspicion.lease_version.as_ref());
            assert!(versions.all(|version| !version.is_empty() && !version.contains(['&', '/', '%', '"', '='])));
        }
    }
}
