//! The probes that make up a health check, and which outcomes fail it.

use http::StatusCode;

use super::assessment::Assessment;
use super::state::{Blame, Cause};
use crate::policy::probe::{ProbeOutcome, ProbeReading, ServerProbe};

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// `/readyz`, which is not enough alone: see [`ServerProbe::Ready`].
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
        self.server_probe().path()
    }

    pub fn judge(&self, status: StatusCode, body: &[u8]) -> Result<(), CheckFailure> {
        let ProbeReading { outcome, failing_checks, shutting_down } = self.server_probe().interpret(status, body);
        let status = status.as_u16();
        let unready = |detail| Err(CheckFailure::new(Cause::Unready, detail));
        match (self, outcome) {
            (_, ProbeOutcome::Passed | ProbeOutcome::NotOffered) => Ok(()),
            (_, ProbeOutcome::Denied) => {
                Err(CheckFailure::new(Cause::Denied, format!("it answers {status} to the client's credentials")))
            }
            (Self::Stored(_) | Self::Cached(_), ProbeOutcome::Unexpected) => Ok(()),
            _ if shutting_down => Err(CheckFailure::shutting_down()),
            (_, ProbeOutcome::Throttled) => Err(CheckFailure::new(Cause::Throttled, "it answers 429: it is full")),
            (Self::Ready, _) if failing_checks.is_empty() => unready(format!("/readyz answers {status}")),
            (Self::Ready, _) => unready(format!("/readyz fails: {}", failing_checks.join(", "))),
            (Self::Stored(_), _) => unready(format!("it answers a read with {status}")),
            (Self::Cached(_), _) => Err(CheckFailure::stalled()),
        }
    }

    fn server_probe(&self) -> ServerProbe<'_> {
        match self {
            Self::Ready => ServerProbe::Ready,
            Self::Stored(path) => ServerProbe::Storage(path),
            Self::Cached(path) => ServerProbe::Cache(path),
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

    /// Whether a request gets its error at once, and need not wait for a timeout.
    pub(super) fn is_immediate(&self) -> bool {
        match self.cause() {
            Some(Cause::Refused | Cause::ShuttingDown | Cause::Denied | Cause::Untrusted) => true,
            // "No route" is an answer too.
            Some(Cause::Silent) => *self != Self::silent(),
            _ => false,
        }
    }

    /// The server's fault, or `None` if the fault is ours. A server that breaks off a read twice counts as unready.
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
    /// A backend that has stalled passes a full check only when it has also caught up. A
    /// `brief` one leaves out `/readyz`, which adds little on a witness, and fails everywhere while all are slow.
    pub fn questions(&self, kind: &CheckKind, backend: &Assessment, brief: bool) -> Vec<Question> {
        match kind {
            CheckKind::Routine => vec![Question::Ready],
            CheckKind::Stall(read) => vec![Question::Cached(read.clone())],
            CheckKind::Full => {
                let stored = self.lease.as_deref().or(self.list).map(|path| Question::Stored(path.to_owned()));
                let cached = self.cached.clone().filter(|_| backend.stalled).map(Question::Cached);
                let ready = (!brief || stored.is_none()).then_some(Question::Ready);
                [ready, stored, cached].into_iter().flatten().collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_status_passes_or_fails_with_a_cause() {
        use Cause::*;
        let probes = [Question::Ready, Question::Stored("/a".into()), Question::Cached("/a".into())];
        let notice = "apiserver is shutting down";
        for (status, body, expected) in [
            (200, "", [None; 3]),
            (400, "", [Some(Unready), None, None]),
            (403, notice, [Some(Denied); 3]),
            (404, "", [None; 3]),
            (429, "", [Some(Throttled); 3]),
            (429, notice, [Some(ShuttingDown); 3]),
            (500, "[-]shutdown failed", [Some(ShuttingDown), Some(Unready), Some(Stalled)]),
            (503, notice, [Some(ShuttingDown); 3]),
            (504, "", [Some(Unready), Some(Unready), Some(Stalled)]),
        ] {
            let status = StatusCode::from_u16(status).unwrap();
            let causes = probes.each_ref().map(|probe| probe.judge(status, body.as_bytes()).err()?.cause());
            assert_eq!(causes, expected, "{status} {body}");
        }
    }
}
