//! Any request that is not hedged: to one backend, and to the next if that is safe.

use std::net::SocketAddr;
use std::sync::Arc;

use http::Response;
use tokio::time::Instant;

use super::failover::{Attempts, Ending, failover};
use super::{Trail, Unanswered, note, race};
use crate::backends::transport::{Head, Lane, Payload, Route, Slot};
use crate::backends::{Backend, Backends, Download, Failure, Happening, Notices};
use crate::policy::classify::{Class, Classified};
use crate::policy::hedge::Hedge;
use crate::policy::reply::{self, Reply};
use crate::policy::state::{Cause, State};

pub struct Call<'a> {
    pub route: &'a Route,
    pub head: &'a Head,
    pub payload: Payload,
    pub kind: &'a Classified,
    /// For the response headers.
    pub deadline: Option<Instant>,
    pub stranger: bool,
    pub trail: &'a Trail,
}

pub struct Answer {
    pub response: Response<Download>,
    pub backend: Arc<Backend>,
    /// All that has been said about the backend since the request was sent.
    pub notices: Notices,
    trace: usize,
}

impl Answer {
    /// The response, reset if its backend hangs meanwhile. It would otherwise wait for as long as pings are answered.
    pub fn unless_hung(self) -> Response<Download> {
        let Self { response, mut notices, .. } = self;
        let hung = async move { Failure::maybe_sent(notices.failure(|cause| cause == Cause::Hung).await, "it hangs") };
        response.map(|body| body.until(hung))
    }
}

struct Forwarding<'a> {
    backends: &'a Backends,
    call: Call<'a>,
    lane: Lane,
    tried: Vec<SocketAddr>,
    /// A backend that broke off, and may work on a new connection if no other is left.
    second_chance: Option<Arc<Backend>>,
    has_answer: bool,
    /// Why the first attempt was not the last.
    reason: Option<&'static str>,
    attempts: usize,
}

impl Backends {
    pub async fn forward(&self, call: Call<'_>) -> Result<Answer, Unanswered> {
        let (kind, deadline, trail) = (call.kind, call.deadline, call.trail);
        let lane = match kind.class {
            _ if kind.lease.is_some() => Lane::Lease,
            Class::Watch => Lane::Watch,
            Class::Upgrade => Lane::Tunnel,
            _ => Lane::Other,
        };
        let (tried, second_chance, has_answer, reason, attempts) = Default::default();
        let mut forwarding =
            Forwarding { backends: self, call, lane, tried, second_chance, has_answer, reason, attempts };
        let result = failover(&mut forwarding, kind.repeatable, deadline).await;
        if let Some(reason) = forwarding.reason.filter(|_| forwarding.attempts > 1) {
            let ok = result.as_ref().is_ok_and(|answer| !answer.response.status().is_server_error());
            (self.observer)(Happening::Retried { class: kind.class, reason, ok });
        }
        match result {
            Err(Unanswered::Failed) if forwarding.attempts == 0 => Err(Unanswered::NoBackend),
            result => result.inspect(|answer| trail.win(answer.trace)),
        }
    }
}

impl Attempts for Forwarding<'_> {
    type Answer = Answer;

    async fn next(&mut self) -> Option<Ending<Answer>> {
        // Read anew each time, since a failure changes it. With an answer in hand, a long shot is not worth a wait.
        let mut candidates = self.backends.candidates().await;
        candidates
            .retain(|backend| !self.tried.contains(&backend.address) && (!self.has_answer || backend.standing().works));
        if candidates.is_empty() {
            candidates.extend(self.second_chance.take());
        }
        if self.lane == Lane::Watch {
            prefer_warm(&mut candidates);
        }
        let best = candidates.first().filter(|_| !self.call.payload.is_spent())?;
        let started = Instant::now();
        let (backend, slot) = match self.call.route.try_acquire(best, self.lane) {
            Some(slot) => (best.clone(), slot),
            None => Box::pin(self.connect(&candidates)).await?,
        };
        let is_first = self.tried.is_empty();
        self.tried.push(backend.address);
        self.attempts += 1;
        let (trace, mut notices) = (self.call.trail.begin(backend.address, started), backend.subscribe());

        let Call { route, head, payload, kind, .. } = &mut self.call;
        let exchange = async {
            let response = route.send(&backend, self.lane, Some(slot), head, payload).await?;
            if !reply::may_be_shutdown_notice(response.status(), response.headers()) {
                return Ok((response, false));
            }
            let response = Download::whole(response).await?;
            let is_notice = reply::is_shutdown_notice(response.body());
            Ok((response.map(Download::from), is_notice))
        };
        // A read can move at no cost. Anything else is given up only when no answer can be expected.
        let moves = kind.repeatable && kind.class != Class::Stream;
        let ends = |cause| moves || cause == Cause::Silent || (cause == Cause::Hung && kind.class == Class::Write);
        let (result, reason) = tokio::select! {
            biased;
            result = exchange => (result, "error"),
            cause = notices.failure(ends) => (Err(Failure::maybe_sent(cause, "it failed its checks meanwhile")), "demoted"),
        };
        let status = result.as_ref().map(|(response, _)| response.status());
        self.call.trail.end(trace, status);
        note(&backend, status, self.call.stranger);
        if !is_first && status.is_ok() && !backend.standing().works {
            backend.prompt();
        }

        Some(match result {
            Err(failure) => {
                self.reason.get_or_insert(reason);
                self.second_chance = Some(backend).filter(|_| is_first).or(self.second_chance.take());
                Ending::Broke(failure)
            }
            Ok((response, before_any_handler)) => {
                let (status, reply) = (response.status(), Reply::of(response.status(), response.headers()));
                let answer = Answer { response, backend, notices, trace };
                if reply != Reply::Refusal || matches!(status.as_u16(), 401 | 403) {
                    return Some(Ending::Answered(answer));
                }
                self.has_answer = true;
                self.reason.get_or_insert("status");
                Ending::Refused { answer, before_any_handler }
            }
        })
    }
}

impl Forwarding<'_> {
    /// Nothing is sent while connecting, so even a write may try several backends at once.
    async fn connect(&mut self, candidates: &[Arc<Backend>]) -> Option<(Arc<Backend>, Slot)> {
        let (config, Call { route, trail, .. }, lane) = (self.backends.config.load_full(), &self.call, self.lane);
        let delay = if candidates[0].standing().works { config.check_patience } else { config.check_patience / 10 };
        let hedge = Hedge::new(candidates.len(), delay, Instant::now() + 2 * config.connect_timeout);
        let failed = crate::sync::Lock::new(Vec::new());
        let attempt = |index: usize| {
            let (backend, started, failed) = (&candidates[index], Instant::now(), &failed);
            async move {
                let slot = route.acquire(backend, lane).await.inspect_err(|failure| {
                    trail.end(trail.begin(backend.address, started), Err(failure));
                    failed.lock().push(backend.address);
                    backend.prompt();
                });
                (if slot.is_ok() { Reply::Success } else { Reply::Broken }, slot.ok())
            }
        };
        let (_, finish) = race(hedge, attempt, std::future::pending()).await;
        for address in failed.lock().drain(..) {
            self.tried.push(address);
            self.attempts += 1;
            self.reason.get_or_insert("error");
        }
        let (index, slot) = finish?;
        Some((candidates[index].clone(), slot?))
    }
}

/// Among the backends that are fit for a watch, puts those that have just started last, and the youngest very last.
fn prefer_warm(candidates: &mut [Arc<Backend>]) {
    let fit = candidates.iter().take_while(|backend| backend.standing().state <= State::Recovering).count();
    candidates[..fit].sort_by_cached_key(|backend| backend.warming_since());
}
