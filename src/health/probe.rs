//! The questions that are put to a backend, and what their answers mean.

use http::StatusCode;

use super::rank::Assessment;
use super::state::{Blame, Cause};
use crate::policy::reply;

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// `/readyz`. Alone, it can repeat a stale 200, and passes on a server that still refuses everything else.
    Ready,
    /// A read that reaches etcd, and that the client is known to be allowed.
    Stored(String),
    /// The client's Lease at a recent version, which only a watch cache that has caught up can serve.
    Cached(String),
}

/// What a backend is checked for.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum CheckKind {
    /// Nothing is suspected. Anything but a quick pass leads to a full check.
    Routine,
    Full,
    /// The canary: its cache must serve this read.
    Stall(String),
}

/// Why a check failed.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckFailure {
    pub blame: Blame,
    pub detail: String,
}

impl Question {
    pub fn path(&self) -> &str {
        match self {
            Self::Ready => "/readyz",
            Self::Stored(path) | Self::Cached(path) => path,
        }
    }

    pub fn judge(&self, status: StatusCode, body: &[u8]) -> Result<(), CheckFailure> {
        match (self, status.as_u16()) {
            (_, status @ (401 | 403)) => {
                Err(CheckFailure::new(Cause::Denied, format!("it answers {status} to the client's credentials")))
            }
            // A gateway in front of the servers may not offer it.
            (Self::Ready, 200..300 | 404) | (Self::Stored(_) | Self::Cached(_), ..500) => Ok(()),
            _ if reply::is_shutdown_notice(body) => Err(CheckFailure::shutting_down()),
            (Self::Ready, status) => Err(match reply::failing_checks(body) {
                failing if failing.iter().any(|name| name == "shutdown") => CheckFailure::shutting_down(),
                failing if failing.is_empty() => CheckFailure::new(Cause::Unready, format!("/readyz answers {status}")),
                failing => CheckFailure::new(Cause::Unready, format!("/readyz fails: {}", failing.join(", "))),
            }),
            (Self::Stored(_), status) => {
                Err(CheckFailure::new(Cause::Unready, format!("it answers a read with {status}")))
            }
            (Self::Cached(_), _) => Err(CheckFailure::stalled()),
        }
    }
}

impl CheckFailure {
    fn new(cause: Cause, detail: impl Into<String>) -> Self {
        Self { blame: cause.into(), detail: detail.into() }
    }

    fn shutting_down() -> Self {
        Self::new(Cause::ShuttingDown, "it is shutting down")
    }

    pub(super) fn stalled() -> Self {
        Self::new(Cause::Stalled, "its watch cache has not seen the last renewal")
    }

    pub(super) fn silent() -> Self {
        Self::new(Cause::Silent, "nothing comes back from it, not even a ping")
    }

    pub(super) fn hung() -> Self {
        Self::new(Cause::Hung, "it answers pings but not requests")
    }

    /// What it says about the server. One that takes connections, and breaks off a read twice, is not ready for it.
    pub(super) fn cause(&self) -> Option<Cause> {
        match self.blame {
            Blame::Server(cause) => Some(cause),
            Blame::Exchange => Some(Cause::Unready),
            Blame::Ourselves => None,
        }
    }
}

/// The reads that the client is known to be allowed.
#[derive(Default)]
pub(super) struct ProbePaths {
    /// The client's own Lease.
    pub lease: Option<String>,
    /// The list of API servers, until there is a Lease.
    pub list: Option<&'static str>,
    /// The Lease at the newest version that we know.
    pub cached: Option<String>,
}

impl ProbePaths {
    /// A backend that has stalled passes a full check only when it has also caught up.
    pub fn questions(&self, charge: &CheckKind, backend: &Assessment) -> Vec<Question> {
        match charge {
            CheckKind::Routine => vec![Question::Ready],
            CheckKind::Stall(read) => vec![Question::Cached(read.clone())],
            CheckKind::Full => {
                let stored = self.lease.as_deref().or(self.list).map(|path| Question::Stored(path.to_owned()));
                let cached = self.cached.clone().filter(|_| backend.stalled).map(Question::Cached);
                [Some(Question::Ready), stored, cached].into_iter().flatten().collect()
            }
        }
    }
}
