//! A backend's states and the causes of its failures, shared by the ranking, the journal, `status` and the metrics.

use serde::{Deserialize, Serialize};

/// From best to worst. The ranking follows this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendState {
    Healthy,
    /// Works, and must stay good for a while before it is preferred.
    Recovering,
    Draining,
    /// The kubeconfig's server, which works but may hide one of the others.
    Fallback,
    /// Lost a race to another backend, and is being checked.
    Overtaken,
    /// No longer in the cluster's list of API servers.
    Departed,
    /// Passes its checks, but its larger responses stall, or its cache of one resource does.
    Degraded,
    Unverified,
    Failed,
}

impl Cause {
    /// Whether it is only that an answer did not come in time.
    pub fn is_silence(self) -> bool {
        matches!(self, Self::Silent | Self::Hung | Self::Stalled | Self::Unfinished)
    }
}

impl BackendState {
    pub const ALL: [Self; 9] = [
        Self::Healthy,
        Self::Recovering,
        Self::Draining,
        Self::Fallback,
        Self::Overtaken,
        Self::Departed,
        Self::Degraded,
        Self::Unverified,
        Self::Failed,
    ];

    /// The same word as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Recovering => "recovering",
            Self::Draining => "draining",
            Self::Fallback => "fallback",
            Self::Overtaken => "overtaken",
            Self::Unverified => "unverified",
            Self::Departed => "departed",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        }
    }
}

/// How a backend failed a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// It refuses connections: the process is gone.
    Refused,
    /// Nothing comes back, not even a ping: the host is off, frozen or cut off.
    Silent,
    /// It answers pings and not requests, as one does that has lost its etcd.
    Hung,
    /// It says that it is not ready, or answers a read with an error, or breaks it off.
    Unready,
    ShuttingDown,
    /// It answers 401 or 403 to the client's credentials.
    Denied,
    /// Its certificate does not verify.
    Untrusted,
    /// Its watch cache is behind another backend's.
    Stalled,
    /// It answers 429: it is alive, and full.
    Throttled,
    /// It answers small requests, and a larger request or response stopped on its way.
    Unfinished,
}

/// Whose fault it is that a request got no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Server(Cause),
    /// One stream or connection broke, which says little about the server.
    Exchange,
    /// This host's or this proxy's, as with a full descriptor table.
    Ourselves,
}

impl From<Cause> for Blame {
    fn from(cause: Cause) -> Self {
        Self::Server(cause)
    }
}
