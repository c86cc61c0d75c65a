//! Takes a request to the backends: hedged, or to one after another.

mod failover;
mod follow;
mod forward;
mod hedged;
mod race;
#[cfg(test)]
mod tests;
mod trail;

use std::sync::Arc;
use std::time::Duration;

pub use self::follow::Followed;
pub use self::forward::{Answer, Call};
pub use self::hedged::LeaseCall;
pub use self::race::race;
pub use self::trail::{Trace, Trail};
use super::{Backend, Backends, Failure};

/// How long a request waits for a first address, when the kubeconfig's server is a name that has not resolved yet.
const FIRST_ADDRESS: Duration = Duration::from_secs(3);

/// Why the proxy has to answer by itself.
#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("no API server is known: the kubeconfig's server does not resolve, and none is remembered")]
    NoBackend,
    #[error("no API server answered in time")]
    TimedOut,
    #[error("no API server answered")]
    Failed,
    #[error("the API server failed after it was sent the request, which may or may not have been applied")]
    MayHaveRun,
}

impl Backends {
    /// Where a request may go, best first. Only an address that has never been reached is left out: a firewall may
    /// block it for good.
    async fn candidates(&self) -> Vec<Arc<Backend>> {
        if self.ranking.load().is_empty() {
            Box::pin(self.wait_until(FIRST_ADDRESS, || !self.ranking().is_empty())).await;
        }
        let reachable = |backend: &&Arc<Backend>| {
            let member = &backend.standing.load().member;
            member.verified.is_some() || member.is_named()
        };
        let ranking = self.ranking();
        let candidates: Vec<_> = ranking.iter().filter(reachable).cloned().collect();
        if candidates.is_empty() { ranking.to_vec() } else { candidates }
    }
}

/// A refusal or a failure asks for a check, unless it is only a stranger being turned away.
fn note(backend: &Backend, result: Result<http::StatusCode, &Failure>, stranger: bool) {
    if result.is_ok_and(|status| status.is_server_error() || (!stranger && matches!(status.as_u16(), 401 | 403)))
        || result.is_err()
    {
        backend.prompt();
    }
}
