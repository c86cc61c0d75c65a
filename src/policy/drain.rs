//! A drain, and the document that lists them in the cluster's ConfigMap and on a node's disk.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::listing;

/// A Node with either label is a control-plane host. MicroK8s sets only the second.
pub const CONTROL_PLANE_LABELS: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node.kubernetes.io/microk8s-controlplane"];
pub const NAMESPACE: &str = "kube-system";
pub const CONFIG_MAP: &str = "leasegate-drains";
/// The ConfigMap's key that holds [`Drains`] as JSON.
pub const KEY: &str = "drains.json";
/// Bounds what a wrong document can make every node keep.
const MAX_DRAINS: usize = 512;

pub fn is_control_plane(labels: &std::collections::BTreeMap<String, String>) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| labels.contains_key(*label))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drains {
    pub drains: Vec<Drain>,
    /// Entries that are no [`Drain`], or are past the limit. Nobody acts on them, and an edit keeps them.
    unread: Vec<Value>,
}

impl Drains {
    /// One bad entry does not cost the others. An unknown `version` is a [`listing::UnknownVersion`].
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut document = Self::default();
        for entry in listing::entries(text, "drains")? {
            match Drain::deserialize(&entry) {
                Ok(drain) if document.drains.len() < MAX_DRAINS => document.drains.push(drain),
                _ => document.unread.push(entry),
            }
        }
        Ok(document)
    }

    pub fn to_json(&self) -> String {
        let entries: Vec<_> = self.drains.iter().map(|drain| json!(drain)).chain(self.unread.clone()).collect();
        format!("{:#}", json!({ "version": listing::VERSION, "drains": entries }))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    /// `HOST:PORT`, or a bare IP address for every port, since a Node does not say where its API server listens.
    pub address: String,
    /// Who asked for it: `operator` or `coordinator`.
    pub source: String,
    /// The cordoned Node, for the coordinator's own entries.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Drain {
    /// Whether this is about the backend at `address`, which was reached through the `HOST:PORT` in `names`.
    pub fn matches(&self, address: SocketAddr, names: &[String]) -> bool {
        self.address.parse() == Ok(address)
            || self.address.parse::<IpAddr>() == Ok(address.ip())
            || names.iter().any(|name| name.eq_ignore_ascii_case(&self.address))
    }

    pub fn reason(&self) -> String {
        let short = |text: &str| text.chars().take(253).collect::<String>();
        match &self.node {
            Some(node) => format!("drained by the coordinator, as its Node {} is cordoned", short(node)),
            None => format!("drained by the {} until {:.0}", short(&self.source), self.until),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"note":0,"drains":[
        {"address":"192.0.2.1","source":"coordinator","node":"cp-1","since":"2026-01-01T00:00:00Z","until":"2026-01-01T00:30:00Z"},
        {"address":"192.0.2.2:6443","until":"tomorrow"},
        {"address":"api:6443","source":"operator","since":"2026-01-01T00:00:00Z","until":"2026-01-01T00:30:00Z","later":1}]}"#;
    const YAML: &str = "drains:\r\n- address: api:6443\r\n  source: operator\r\n  since: 2026-01-01T00:00:00Z\r\n  until: 2026-01-01T00:30:00Z\r\n";

    #[test]
    fn a_bad_entry_costs_no_other_and_survives_an_edit() {
        let document = Drains::parse(VERSION_1).unwrap();
        assert_eq!(document.drains.iter().map(|drain| &drain.address).collect::<Vec<_>>(), ["192.0.2.1", "api:6443"]);
        assert!(document.to_json().contains("tomorrow"));
    }

    #[test]
    fn what_a_person_may_write_is_read() {
        assert_eq!(Drains::parse(&format!("\u{feff}{YAML}")).unwrap().drains.len(), 1);
        for empty in ["", "\n", "{}", r#"{"version":1,"drains":null}"#] {
            assert_eq!(Drains::parse(empty).unwrap(), Drains::default());
        }
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        for version in ["2", "0", "\"two\"", "1.5"] {
            let error = Drains::parse(&VERSION_1.replacen('1', version, 1)).unwrap_err();
            assert!(error.is::<listing::UnknownVersion>());
            assert!(error.to_string().contains(&format!("`version` {version},")), "{error}");
        }
    }

    #[test]
    fn no_damaged_document_panics_or_changes_when_it_is_written_back() {
        for bytes in crate::base::fuzz::mutations([VERSION_1.as_bytes(), YAML.as_bytes()], 2000) {
            let Ok(document) = Drains::parse(&String::from_utf8_lossy(&bytes)) else { continue };
            assert!(document.drains.iter().all(|drain| drain.reason().len() < 1100));
            assert_eq!(Drains::parse(&document.to_json()).unwrap().drains, document.drains);
        }
    }
}
