//! A drain, and the document that lists them in the cluster's ConfigMap and on a node's disk.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The label of the Nodes that run API servers.
pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
pub const NAMESPACE: &str = "kube-system";
pub const CONFIG_MAP: &str = "leasegate-drains";
/// The ConfigMap's key that holds [`Drains`] as JSON.
pub const KEY: &str = "drains.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drains {
    pub version: u32,
    #[serde(default)]
    pub drains: Vec<Drain>,
}

impl Default for Drains {
    fn default() -> Self {
        Self { version: 1, drains: Vec::new() }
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
            Some(node) => format!("its Node {} is cordoned", short(node)),
            None => format!("drained by the {} until {:.0}", short(&self.source), self.until),
        }
    }
}
