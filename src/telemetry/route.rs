//! The way that an installed client takes to the API, as the host's guard sees it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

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

/// What a guard has counted since it started. Whoever holds the metrics port shows it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WatchdogCounters {
    /// `None` until it has seen enough to tell.
    pub route: Option<Route>,
    pub seconds: BTreeMap<Route, f64>,
}

/// What a guard answers on its control socket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WatchdogView {
    pub tally: WatchdogCounters,
    /// Why the client is not protected, if it is not.
    pub reason: String,
    /// A proxy answers at its side door, whether or not it is sound.
    pub proxy_runs: bool,
    /// A sound proxy has the port, and nothing is relayed any more.
    pub proxy_serves: bool,
    pub relay_serves: bool,
    /// Open connections on the port for the node's other clients, while the guard has that.
    pub others: usize,
}
