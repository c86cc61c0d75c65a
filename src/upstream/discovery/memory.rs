//! The backends that are remembered, so that the proxy can start with no API server at its kubeconfig's address.

use std::net::SocketAddr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::health::member::{Member, Members};
use crate::policy::server_list::MAX_ADDRESSES;
use crate::upstream::backend::Backend;
use crate::upstream::monitor::Monitor;
use crate::upstream::store::{self, StateStore};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredBackend {
    address: SocketAddr,
    #[serde(default)]
    names: Vec<String>,
    #[serde(default)]
    discovered: bool,
    #[serde(default)]
    departed: bool,
    verified: Timestamp,
}

pub fn recall(store: &StateStore) -> Members {
    members(&store.load(store::BACKENDS))
}

/// The servers in the text of a `backends.json` that the cluster still listed, for those who only read that file.
pub fn remembered_in(text: &[u8]) -> Vec<SocketAddr> {
    let document = serde_json::from_slice::<Value>(text).ok().filter(|document| document["version"] == store::VERSION);
    let members = members(&document.unwrap_or_default()).into_iter();
    members.filter(|(_, member)| !member.departed).map(|(address, _)| address).take(MAX_ADDRESSES).collect()
}

pub async fn remember(monitor: Arc<Monitor>, store: Arc<StateStore>) {
    let remembered = |backend: &Arc<Backend>| {
        let Member { names, discovered, departed, verified, .. } = backend.assessment().member.clone();
        Some(StoredBackend { address: backend.address, names, discovered, departed, verified: verified? })
    };
    let mut written = Vec::new();
    loop {
        let changed = monitor.snapshot.changed();
        let mut backends: Vec<_> = monitor.snapshot.ranking().iter().filter_map(remembered).collect();
        backends.sort_unstable_by_key(|backend| backend.address);
        if backends != written && !backends.is_empty() {
            store.save(store::BACKENDS, json!({ "version": store::VERSION, "backends": backends }));
            written = backends;
        }
        changed.await;
    }
}

fn members(document: &Value) -> Members {
    let member = |StoredBackend { address, names, discovered, departed, verified }| {
        (
            address,
            Member { names, discovered, departed, remembered: true, verified: Some(verified), ..Member::default() },
        )
    };
    store::entries(&document["backends"]).map(member).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::health::member;

    const VERSION_1: &str = r#"{"version":1,"backends":[
        {"address":"192.0.2.1:6443","names":["api:6443"],"discovered":true,"departed":false,"verified":"2026-01-01T00:00:00Z"},
        {"address":"nonsense"},
        {"address":"[2001:db8::1]:6443","verified":"2026-01-01T00:00:00Z","departed":true,"later":1}]}"#;

    #[test]
    fn version_1_opens_whole_but_for_a_damaged_entry() {
        let members: Vec<_> = members(&serde_json::from_str(VERSION_1).unwrap()).into_values().collect();
        assert_eq!(
            members.iter().map(|m| (m.discovered, m.departed)).collect::<Vec<_>>(),
            [(true, false), (false, true)]
        );
        assert_eq!(members[0].names, ["api:6443"]);
    }

    #[test]
    fn no_damaged_file_panics_or_adds_a_member() {
        for bytes in crate::base::fuzz::mutations([VERSION_1.as_bytes()], 2000) {
            let mut members =
                members(&crate::base::disk::parse_yaml(&String::from_utf8_lossy(&bytes)).unwrap_or_default());
            member::forget(&mut members, Timestamp::MAX, Duration::from_secs(1), 16);
            assert!(members.len() <= 2);
        }
    }
}
