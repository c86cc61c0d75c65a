//! The journal's stored format: one [`Record`] a line.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use super::route::Route;
pub use crate::base::staging::StagedFault;
pub use crate::health::state::{BackendState, Cause};
pub use crate::policy::load::BudgetState;

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    /// The wall clock when the event began. It can step; `boot` and `uptime_ms` cannot.
    pub time: Timestamp,
    /// Names the host's boot. `uptime_ms` is comparable between records that share it.
    pub boot: String,
    pub uptime_ms: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    /// Written when the request ends, stamped with when it began.
    Lease(LeaseRequest),
    /// A backend changed state. `cause` is set when something is wrong with it.
    Backend {
        backend: String,
        state: BackendState,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<Cause>,
        reason: String,
    },
    /// New requests now go to `backend`.
    Active {
        backend: String,
    },
    /// The load budget changed state. It is `available` at each start.
    Budget {
        state: BudgetState,
    },
    /// A serving process started. After a crash there is no `Stop` before it.
    Start {
        version: String,
        client: String,
    },
    Stop,
    /// Written when nothing else has been for a while, to tell a silent client from a stopped proxy.
    Alive,
    /// This many records could not be written.
    Dropped {
        count: u64,
    },
    /// The client takes this route. Only the watchdog writes these: at each change, and every 15 s while the client is
    /// not protected.
    Route {
        route: Route,
        reason: String,
    },
    /// The watchdog read the Lease, whose last renewal was this old. It does so while the client is not protected.
    LeaseSeen {
        age_ms: u64,
    },
    /// From here the proxy was kept waiting for a CPU for `waited_ms` out of `of_ms`.
    Starved {
        waited_ms: u64,
        of_ms: u64,
    },
    /// A drill stages `fault` for `backend`, for at most `seconds`.
    Drill {
        backend: String,
        fault: StagedFault,
        seconds: f64,
    },
    /// `trouble` is set if something real ended it early.
    DrillEnd {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        trouble: Option<String>,
    },
    /// A kind from a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseRequest {
    pub namespace: String,
    /// Empty for a create, which has the name in its body.
    pub name: String,
    pub method: String,
    /// What the caller was told; `None` if it left first.
    pub status: Option<u16>,
    pub latency_ms: f64,
    #[serde(default, skip_serializing_if = "is_false")]
    pub dry_run: bool,
    /// The caller was not the client that the proxy serves.
    #[serde(default, skip_serializing_if = "is_false")]
    pub stranger: bool,
    /// Why the proxy answered by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Its 409 followed a copy that the proxy sent and that may have committed.
    #[serde(default, skip_serializing_if = "is_false")]
    pub own_conflict: bool,
    pub attempts: Vec<Attempt>,
}

impl LeaseRequest {
    pub fn is_renewal(&self) -> bool {
        self.method == "PUT" && !self.dry_run && self.status.is_some_and(|status| (200..300).contains(&status))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub backend: String,
    /// Counted from the start of the request.
    pub start_ms: f64,
    pub latency_ms: f64,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The `Audit-ID` that it carried, which is its `auditID` in the API server's audit log.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit_id: Option<String>,
    /// A later read on the same server returned first, so storage had dropped it, and it was sent again.
    #[serde(default, skip_serializing_if = "is_false")]
    pub lost: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Its answer, of whatever status, went to the caller.
    Won,
    /// It was answered, and the caller got another answer.
    Answered,
    /// It ended with no answer.
    Failed,
    /// It was in flight when another won, or when the caller left.
    Cancelled,
    /// It was in flight at the deadline.
    TimedOut,
}

fn is_false(value: &bool) -> bool {
    !value
}
