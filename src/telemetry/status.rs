//! What a running proxy says about itself: the JSON of `leasegate status --json`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::standing::ClientStatus;
use crate::base::staging::StagedFault;
use crate::health::state::{BackendState, Cause};
use crate::policy::load::BudgetState;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// Tells two builds of one version apart.
    pub build: Option<String>,
    /// The user that the proxy serves, such as `system:node:worker-1`.
    pub client: String,
    /// The client's minor version, such as `1.34`, if that is known.
    pub client_version: Option<String>,
    /// The client's own kubeconfig; `None` for a sidecar.
    pub kubeconfig: Option<std::path::PathBuf>,
    /// Its `--cert-dir`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cert_dir: Option<std::path::PathBuf>,
    pub listen: std::net::SocketAddr,
    pub uptime_seconds: f64,
    /// How often this build has been restarted since the host booted: the serving process, or the whole container.
    pub restarts: u64,
    pub active: Option<String>,
    /// Best first.
    pub backends: Vec<BackendStatus>,
    /// `None` from a proxy of the previous release, which runs on during an upgrade.
    pub load_budget: Option<BudgetStatus>,
    /// The client's renewals through this serving process.
    pub renewals: u64,
    pub last_renewal: Option<Renewal>,
    pub discovery_age_seconds: Option<f64>,
    pub certificate_expires: Option<Timestamp>,
    pub dropped_records: u64,
    /// Counts the supervisor's and those of all its serving processes.
    pub dropped_log_lines: u64,
    /// The host's relay, or another program, still has `listen`.
    pub waiting_for_port: bool,
    /// The client seems to have stopped using the proxy.
    pub bypassed: bool,
    /// `None` without `--relay-listen`.
    pub relay: Option<RelayStatus>,
    /// The drill that is running, or else the last one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drill: Option<DrillStatus>,
    /// Set if `install` made this proxy. It is for a reader that cannot see the host, and is not printed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub installed: Option<InstalledStatus>,
    /// Each names something that needs an operator.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrillStatus {
    pub backend: std::net::SocketAddr,
    pub fault: StagedFault,
    pub running: bool,
    /// The real trouble that ended it early.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstalledStatus {
    /// What the watchdog last said. `None` while it is silent.
    pub standing: Option<ClientStatus>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BudgetStatus {
    pub state: BudgetState,
    /// In requests.
    pub left: u64,
    pub size: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RelayStatus {
    pub listen: std::net::SocketAddr,
    /// Whether the proxy holds `listen`.
    pub open: bool,
    /// Open connections, by backend.
    pub connections: std::collections::BTreeMap<String, usize>,
    pub bytes_to_servers: u64,
    pub bytes_to_callers: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackendStatus {
    pub address: String,
    pub active: bool,
    pub state: BackendState,
    pub cause: Option<Cause>,
    /// Why it is, or is not, in use.
    pub reason: String,
    /// Any of `kubeconfig`, `configured`, `discovered` and `remembered`.
    pub sources: Vec<String>,
    pub version: Option<String>,
    /// Why its version ranks it after the others, if it does.
    pub passed_over: Option<String>,
    pub watches: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Renewal {
    pub namespace: String,
    pub name: String,
    pub backend: String,
    pub time: Timestamp,
    pub age_seconds: f64,
}
