//! The way that an installed client takes to the API, as the host's watchdog sees it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::standing::ClientStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// Through the proxy.
    Protected,
    /// Through the host's relay.
    Relayed,
    /// On its own kubeconfig.
    Direct,
    /// It is pointed at a port where nothing serves it.
    Unserved,
}

impl Route {
    pub const ALL: [Self; 4] = [Self::Protected, Self::Relayed, Self::Direct, Self::Unserved];

    pub fn name(self) -> &'static str {
        match self {
            Self::Protected => "protected",
            Self::Relayed => "relayed",
            Self::Direct => "direct",
            Self::Unserved => "unserved",
        }
    }
}

/// What the watchdog has counted since it started. Whichever process has the metrics port serves it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WatchdogCounters {
    /// `None` until the watchdog has worked it out.
    pub route: Option<Route>,
    /// The time spent on each route.
    pub seconds: BTreeMap<Route, f64>,
    /// What `status` says on the host, for a reader in a pod.
    #[serde(default)]
    pub standing: Option<ClientStatus>,
}

/// What the watchdog answers on its control socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchdogView {
    /// The key is the one that a running watchdog of the previous release sends.
    #[serde(rename = "tally")]
    pub tally: WatchdogCounters,
    /// Why the client is not protected, if it is not.
    pub reason: String,
    /// A proxy answers on its probe socket, whether or not it is healthy.
    pub proxy_runs: bool,
    /// A healthy proxy has the port, and nothing is relayed any more.
    pub proxy_serves: bool,
    pub relay_serves: bool,
    /// Open connections on the port for the node's other clients, while the watchdog holds that port.
    pub others: usize,
}
