//! A Lease GET or PUT, sent to further backends until one answers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use tokio::time::{Instant, timeout};

use super::{Trail, Unanswered, note, race};
use crate::backends::transport::{Head, Lane, Payload, Route};
use crate::backends::{Backends, Download, Failure};
use crate::policy::hedge::Hedge;
use crate::policy::reply::Reply;

/// Further connections to an address that hides several servers. With one of three down, all miss once in 81 times.
const FRESH_CONNECTIONS: usize = 4;

pub struct LeaseCall<'a> {
    pub route: &'a Route,
    pub head: &'a Head,
    pub body: Bytes,
    pub delay: Duration,
    pub spacing: Duration,
    pub deadline: Instant,
    /// A stranger's request never changes the ranking.
    pub stranger: bool,
    pub trail: &'a Trail,
}

impl Backends {
    /// Returns the answer, and how long the attempt that gave it took.
    pub async fn hedge(self: &Arc<Self>, call: LeaseCall<'_>) -> Result<(Response<Bytes>, Duration), Unanswered> {
        let LeaseCall { route, head, body, delay, spacing, deadline, stranger, trail } = call;
        let mut plan: Vec<_> = self.candidates().await.into_iter().map(|backend| (backend, None)).collect();
        let first = plan.first().ok_or(Unanswered::NoBackend)?.0.clone();
        if !stranger && first.standing().member.hides_others() {
            plan.splice(1..1, (0..FRESH_CONNECTIONS).map(|_| (first.clone(), Some(route.fresh()))));
        }

        let attempt = |index: usize| {
            let ((backend, fresh), mut payload) = (&plan[index], Payload::Whole(body.clone()));
            let trace = trail.begin(backend.address, Instant::now());
            async move {
                let sent = fresh.as_ref().unwrap_or(route).send(backend, Lane::Lease, None, head, &mut payload).await;
                let result: Result<_, Failure> = async { Download::whole(sent?).await }.await;
                trail.end(trace, result.as_ref().map(Response::status));
                note(backend, result.as_ref().map(Response::status), stranger);
                (result.as_ref().map_or(Reply::Broken, |answer| Reply::of(answer.status(), answer.headers())), result)
            }
        };
        // After a slow spell the delay is long, and a check may know sooner that this backend alone has failed.
        let patience = self.config.load().check_patience;
        let demoted = async {
            let mut notices = first.subscribe();
            if timeout(patience, notices.failure(|_| true)).await.is_err() {
                first.prompt();
                notices.failure(|_| true).await;
            }
        };
        let hedge = Hedge::new(plan.len(), delay, deadline).spaced(spacing);
        let (hedge, finish) = race(hedge, attempt, demoted).await;
        let (index, result) = finish.ok_or(Unanswered::TimedOut)?;
        let answer = result.map_err(|_| Unanswered::Failed)?;
        trail.win(index);

        let (winner, fresh) = &plan[index];
        let losers: Vec<_> = hedge.overtaken(index).map(|loser| &*plan[loser].0).collect();
        if stranger {
            losers.iter().for_each(|loser| loser.prompt());
        } else {
            self.overtaken(&losers, winner);
        }
        if let Some(fresh) = fresh.as_ref().filter(|_| !losers.is_empty()) {
            route.adopt(fresh, winner, Lane::Lease);
        }
        Ok((answer, hedge.latency(index)))
    }
}
