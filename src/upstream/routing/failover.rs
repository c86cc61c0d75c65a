//! One attempt after another, for as long as a further one is safe.

use tokio::time::{Instant, timeout_at};

use crate::k8s::transport::Failure;

/// Why the proxy has to answer by itself.
#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error(
        "no API server is known: the kubeconfig's server does not resolve or is this proxy itself, and none is remembered; name one with --backend"
    )]
    NoBackend,
    #[error("no API server is known to be as new as the client; `leasegate status` says why each is passed over")]
    AllOlder,
    #[error("no API server answered in time")]
    TimedOut,
    #[error("no API server answered")]
    Failed,
    #[error("the API server failed after it was sent the request, which may or may not have been applied")]
    MayHaveRun,
}

pub(super) trait Attempts {
    type Answer;

    /// Makes the next attempt, unless there is none left to make.
    async fn next(&mut self) -> Option<AttemptOutcome<Self::Answer>>;
}

pub(super) enum AttemptOutcome<T> {
    Answered(T),
    /// An answer that another backend might better.
    Refused {
        answer: T,
        before_any_handler: bool,
    },
    Broke(Failure),
}

/// A request that is not `repeatable` goes on only past attempts that provably reached no handler.
pub(super) async fn failover<A: Attempts>(
    attempts: &mut A,
    repeatable: bool,
    deadline: Option<Instant>,
) -> Result<A::Answer, Unanswered> {
    let mut earliest = None;
    loop {
        let outcome = match deadline {
            Some(deadline) => timeout_at(deadline, attempts.next()).await.map_err(|_| Unanswered::TimedOut)?,
            None => attempts.next().await,
        };
        match outcome {
            None => return earliest.ok_or(Unanswered::Failed),
            Some(AttemptOutcome::Answered(answer)) => return Ok(answer),
            Some(AttemptOutcome::Refused { answer, before_any_handler: false }) if !repeatable => return Ok(answer),
            Some(AttemptOutcome::Refused { answer, .. }) => _ = earliest.get_or_insert(answer),
            // An earlier refusal must not stand in for this: its `Retry-After` would have the client write again.
            Some(AttemptOutcome::Broke(failure)) if failure.may_have_run() && !repeatable => {
                return Err(Unanswered::MayHaveRun);
            }
            Some(AttemptOutcome::Broke(_)) => {}
        }
    }
}
