//! What is remembered on disk, so that the proxy can start with no API server at its kubeconfig's address.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Backends, HostPort};
use crate::policy::member::{self, Member, Members, Named};

const FILE: &str = "backends.json";
const MAX_REMEMBERED: usize = 512;
/// Between tries to write to a disk that is full or read-only.
pub(super) const RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Remembered {
    address: SocketAddr,
    #[serde(default)]
    names: Vec<String>,
    #[serde(default)]
    discovered: bool,
    #[serde(default)]
    departed: bool,
    verified: Timestamp,
}

impl Backends {
    /// The first members: those on disk, and the addresses that need no lookup.
    pub(super) fn recall(self: &Arc<Self>, configured: &[HostPort]) {
        let named = self.names(configured).map(|(name, entry)| {
            let addresses = name.host.parse().ok().map(|ip| vec![SocketAddr::new(ip, name.port)]);
            Named { name: name.to_string(), entry, addresses }
        });
        let (named, remembered): (Vec<_>, _) = (named.collect(), members(&self.load(FILE)));
        self.edit_members(|members| {
            *members = remembered;
            member::apply_names(members, &named);
        });
    }

    pub(super) async fn remember(self: Arc<Self>) {
        let (mut reranked, mut written, mut failing) = (self.reranked.subscribe(), Vec::new(), false);
        loop {
            let remembered = |backend: &Arc<super::Backend>| {
                let Member { names, discovered, departed, verified, .. } = backend.standing().member.clone();
                Some(Remembered { address: backend.address, names, discovered, departed, verified: verified? })
            };
            let mut backends: Vec<_> = self.ranking().iter().filter_map(remembered).collect();
            backends.sort_unstable_by_key(|backend| backend.address);
            if backends != written && !backends.is_empty() {
                if !self.save(FILE, serde_json::json!({ "version": 1, "backends": backends }), &mut failing).await {
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
                written = backends;
            }
            _ = reranked.changed().await;
        }
    }

    /// A file that cannot be read counts as empty. A damaged one is set aside, so that nothing is lost.
    pub(super) fn load(&self, name: &str) -> Value {
        let Some(path) = self.path(name).filter(|path| path.exists()) else { return Value::Null };
        let read = crate::disk::read_yaml::<Value>(&path).ok().filter(Value::is_object);
        read.unwrap_or_else(|| {
            tracing::warn!("{} is unreadable or damaged; starting without it", path.display());
            _ = std::fs::rename(&path, path.with_extension("damaged"));
            Value::Null
        })
    }

    /// Returns whether it was written. Of a run of failures, only the first is logged.
    pub(super) async fn save(&self, name: &str, document: Value, failing: &mut bool) -> bool {
        let Some(path) = self.path(name) else { return true };
        let target = path.clone();
        let write = move || crate::disk::replace(&target, format!("{document:#}\n").as_bytes(), 0o600);
        let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into()));
        if let (Err(error), false) = (&written, *failing) {
            let path = path.display();
            tracing::warn!(
                "cannot write {path}: {error}; a restart will not know it until the disk is writable and has room"
            );
        }
        *failing = written.is_err();
        written.is_ok()
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.dir.as_ref().map(|dir| dir.join(name))
    }
}

/// The readable entries of a stored list. One bad entry does not cost the others.
pub(super) fn entries<T: DeserializeOwned>(list: &Value) -> impl Iterator<Item = T> {
    list.as_array().into_iter().flatten().filter_map(|entry| T::deserialize(entry).ok()).take(MAX_REMEMBERED)
}

fn members(document: &Value) -> Members {
    let member = |Remembered { address, names, discovered, departed, verified }| {
        (
            address,
            Member { names, discovered, departed, remembered: true, verified: Some(verified), ..Member::default() },
        )
    };
    entries(&document["backends"]).map(member).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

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
        for bytes in crate::fuzz::mutations([VERSION_1.as_bytes()], 2000) {
            let mut members = members(&crate::disk::parse_yaml(&String::from_utf8_lossy(&bytes)).unwrap_or_default());
            member::forget(&mut members, Timestamp::MAX, Duration::from_secs(1), 16);
            assert!(members.len() <= 2);
        }
    }
}
