//! Any request that is not hedged: to one backend, and to the next if that is safe.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::attempt::{Answer, Call, DEMOTED, UpstreamAttempt, candidates};
use super::failover::{AttemptOutcome, Attempts, Unanswered, failover};
use super::race::race;
use super::recovered::RecoveredBackends;
use crate::base::config::Config;
use crate::health::assessment::{Assessment, Awaited, order_for_watches};
use crate::k8s::transport::{Checkout, Download, Failure};
use crate::policy::classify::Class;
use crate::policy::hedge::{Hedge, Trigger};
use crate::policy::lease_hedge::{AttemptTarget, Purpose};
use crate::policy::load::Urgency;
use crate::policy::reply::{self, Reply};
use crate::upstream::backend::Backend;
use crate::upstream::monitor::Monitor;
use crate::upstream::snapshot::BackendEvent;

/// For this long after a server returns, its 403 may only mean that it has not yet learnt which node may read what.
const AUTHORIZER_WARMUP: Duration = Duration::from_secs(180);

pub(super) struct ForwardedRequest<'a> {
    monitor: &'a Monitor,
    config: Arc<Config>,
    call: Call<'a>,
    tried: Vec<SocketAddr>,
    /// A backend that broke off, and may work on a new connection if no other is left.
    second_chance: Option<Arc<Backend>>,
    has_answer: bool,
    /// When the backend that answered 403 returned. Only one that has been up for longer can know better.
    forbidden_by: Option<Instant>,
    /// An older backend lacks the API. That answer misleads, so a newer one is waited for even if it has failed.
    needs_newer: bool,
    /// Why the first attempt was not the last.
    reason: Option<&'static str>,
}

/// What a server says before any handler has run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerNotice {
    ShuttingDown,
    Initializing,
    UnknownApi,
}

impl<'a> ForwardedRequest<'a> {
    pub fn new(monitor: &'a Monitor, config: Arc<Config>, call: Call<'a>) -> Self {
        Self {
            monitor,
            config,
            call,
            tried: Vec::new(),
            second_chance: None,
            has_answer: false,
            forbidden_by: None,
            needs_newer: false,
            reason: None,
        }
    }

    pub async fn run(mut self, deadline: Option<Instant>) -> Result<Answer, Unanswered> {
        let Call { kind, attempt_log, .. } = self.call;
        let result = failover(&mut self, kind.repeatable, deadline).await;
        if let Some(reason) = self.reason.filter(|_| self.tried.len() > 1) {
            let ok = result.as_ref().is_ok_and(|answer| !answer.response.status().is_server_error());
            (self.monitor.snapshot.observer)(BackendEvent::Retried { class: kind.class, reason, ok });
        }
        match result {
            Err(Unanswered::Failed) if self.tried.is_empty() => {
                candidates(&self.monitor.snapshot, Awaited::Always).and(result)
            }
            result => result.inspect(|answer| attempt_log.win(answer.log_index)),
        }
    }

    /// The backends still to try, best first. The ranking is read again for each attempt, since a failure changes it.
    fn remaining(&mut self) -> Vec<Arc<Backend>> {
        let mut remaining = candidates(&self.monitor.snapshot, Awaited::Always).unwrap_or_default();
        // With an answer in hand, try only backends that work. An older one is left out too: it might answer 404.
        let may_better = |other: &Assessment| {
            let knows_more = self.forbidden_by.is_none_or(|returned| other.returned < Some(returned));
            // Each further server would build a large response for nothing.
            let would_stall = other.has_stalled_responses() && self.reason.is_some();
            let may_answer = other.works || (self.needs_newer && !other.member.departed);
            !would_stall && (!self.has_answer || (may_answer && !other.is_older() && knows_more))
        };
        remaining.retain(|backend| !self.tried.contains(&backend.address) && may_better(&backend.assessment()));
        if remaining.first().is_none_or(|next| next.assessment().is_older()) {
            remaining.splice(..0, self.second_chance.take().filter(|again| !again.assessment().is_barred()));
        }
        if self.call.kind.class == Class::Watch {
            order_for_watches(&mut remaining, |backend| backend.assessment(), Instant::now(), self.config.watch_warmup);
        }
        remaining
    }

    /// Nothing is sent while connecting, so even a write may try several backends at once.
    async fn connect(&mut self, candidates: &[Arc<Backend>]) -> Option<(Arc<Backend>, Checkout)> {
        let Config { check_patience, silence_limit, .. } = *self.config;
        let first = candidates[0].assessment();
        let began = Instant::now();
        let is_watch = self.call.kind.class == Class::Watch;
        let coldness = |backend: &Assessment| backend.coldness(began, self.config.watch_warmup).filter(|_| is_watch);
        let one_stalls = candidates.iter().any(|backend| backend.assessment().has_stalled_responses());
        // A server that is older, or whose transfers stall, is for when no other works, not for when another is far
        // away. For a few seconds, the same goes for one that has just started, and would answer a watch with 410.
        let is_worth_awaiting = |dialled: &Assessment, next: &Assessment| {
            let is_warmer = coldness(dialled) < coldness(next) && began.elapsed() < 3 * check_patience;
            let may_stall = next.has_stalled_responses() || (next.member.hides_others() && one_stalls);
            dialled.works && (is_warmer || may_stall || (next.is_older() && !dialled.is_older()))
        };
        let delay = if first.works { check_patience } else { check_patience / 10 };
        let hedge = Hedge::new(candidates.len(), delay, began + silence_limit);
        let failed = Mutex::new(Vec::new());
        let monitor = self.monitor;
        let call = &self.call;
        let dial = |index: usize| {
            let backend = &candidates[index];
            let started = Instant::now();
            let failed = &failed;
            async move {
                let checkout =
                    call.pool.acquire(&backend.assessment(), call.pool.lane(call.kind)).await.inspect_err(|failure| {
                        UpstreamAttempt::begin(monitor, call, backend.clone(), started).end(Err(failure));
                        failed.lock().push(backend.address);
                    });
                (if checkout.is_ok() { Reply::Success } else { Reply::Broken }, checkout.ok())
            }
        };
        let admit = |trigger, index: usize| {
            let next = candidates[index].assessment();
            let mut dialling = candidates[..index].iter().filter(|backend| !failed.lock().contains(&backend.address));
            if dialling.any(|dialled| is_worth_awaiting(&dialled.assessment(), &next)) {
                return false;
            }
            let is_left = !monitor.snapshot.is_active(first.address) || !candidates[0].assessment().works;
            let purpose = if is_left { Purpose::Evidence } else { Purpose::Hedge { overdue: false } };
            let target = AttemptTarget { address: next.address, fresh: None };
            trigger == Trigger::Needed || monitor.admit(purpose, &[target], call.stranger).is_some()
        };
        let (_, finish) = race(hedge, admit, dial).await;
        for address in failed.lock().drain(..) {
            self.tried.push(address);
            self.reason.get_or_insert("error");
        }
        let (index, checkout) = finish?;
        Some((candidates[index].clone(), checkout?))
    }

    /// A backend that the proxy has left is no longer where a direct client would be, so its errors must not count.
    fn may_repeat(&self, failed_on: &Backend) -> bool {
        !self.monitor.snapshot.is_active(failed_on.address) || self.monitor.spend(Urgency::Routine, 1)
    }

    /// A stream's 404 may come from a workload.
    fn may_be_older(&self, backend: &Assessment) -> bool {
        let one_is = || self.monitor.snapshot.ranking().iter().any(|other| other.assessment().is_older());
        matches!(self.call.kind.class, Class::Read | Class::Watch | Class::Write)
            && (backend.is_older() || (backend.member.hides_others() && one_is()))
    }

    fn outcome_of(&mut self, answer: Answer) -> AttemptOutcome<Answer> {
        let status = answer.response.status();
        let class = self.call.kind.class;
        let notice = answer.response.extensions().get::<ServerNotice>().copied();
        let returned = answer.backend.assessment().returned.filter(|returned| returned.elapsed() < AUTHORIZER_WARMUP);
        let before_any_handler = match (status, notice) {
            (_, Some(ServerNotice::ShuttingDown)) => true,
            (_, Some(ServerNotice::Initializing)) => false,
            (_, Some(ServerNotice::UnknownApi)) => {
                self.needs_newer = true;
                true
            }
            // A stream's 403 may come from a workload, which has then been reached.
            (StatusCode::FORBIDDEN, _)
                if returned.is_some() && (self.call.kind.repeatable || class == Class::Write) =>
            {
                self.forbidden_by = returned;
                true
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => return AttemptOutcome::Answered(answer),
            _ if status.is_server_error() && self.call.kind.repeatable && self.may_repeat(&answer.backend) => false,
            _ => return AttemptOutcome::Answered(answer),
        };
        self.has_answer = true;
        self.reason.get_or_insert("status");
        AttemptOutcome::Refused { answer, before_any_handler }
    }
}

impl Attempts for ForwardedRequest<'_> {
    type Answer = Answer;

    async fn next(&mut self) -> Option<AttemptOutcome<Answer>> {
        let started = Instant::now();
        let (backend, checkout) = loop {
            let remaining = self.remaining();
            let tried = self.tried.len();
            let best = remaining.first().filter(|_| !self.call.payload.is_spent())?;
            if let Some(checkout) = self.call.pool.try_acquire(best.address, self.call.pool.lane(self.call.kind)) {
                break (best.clone(), checkout);
            }
            let recovered = RecoveredBackends::from_now(&self.monitor.snapshot);
            let connected = tokio::select! {
                biased;
                connected = Box::pin(self.connect(&remaining)) => connected,
                // The dials that are left may all be to dead servers, which take half a minute to give up.
                backend = recovered.instead_of(best) => {
                    self.tried.retain(|address| *address != backend.address);
                    continue;
                }
            };
            match connected {
                // It may have come back as another version while we dialled.
                Some((backend, _)) if backend.assessment().is_barred() => self.tried.push(backend.address),
                Some(connected) => break connected,
                None if self.tried.len() == tried => return None,
                None => {}
            }
        };
        let is_first = self.tried.is_empty();
        self.tried.push(backend.address);
        let attempt = UpstreamAttempt::begin(self.monitor, &self.call, backend.clone(), started);
        let may_be_older = self.may_be_older(&backend.assessment());
        let result = {
            let sending =
                pin!(attempt.send(self.call.pool, Some(checkout), &mut self.call.payload, |response| read_notice(
                    response,
                    may_be_older
                )));
            self.monitor.awaiting(backend.address, sending).await
        };
        Some(match result {
            Ok(answer) => self.outcome_of(answer),
            Err(failure) => {
                self.reason.get_or_insert(if failure.detail == DEMOTED { "demoted" } else { "error" });
                self.second_chance = Some(backend).filter(|_| is_first).or(self.second_chance.take());
                AttemptOutcome::Broke(failure)
            }
        })
    }
}

/// Reads the body of a response that may be a [`ServerNotice`], and marks one that is.
async fn read_notice(response: Response<Download>, may_be_older: bool) -> Result<Response<Download>, Failure> {
    let may_be_shutdown = reply::may_be_shutdown_notice(response.status(), response.headers());
    let may_lack_api = may_be_older && response.status() == StatusCode::NOT_FOUND;
    if !may_be_shutdown && !may_lack_api && response.status() != StatusCode::TOO_MANY_REQUESTS {
        return Ok(response);
    }
    let mut response = Download::whole(response).await?;
    if may_be_shutdown && reply::is_shutdown_notice(response.body()) {
        response.extensions_mut().insert(ServerNotice::ShuttingDown);
    } else if may_lack_api && reply::is_unknown_api_notice(response.body()) {
        response.extensions_mut().insert(ServerNotice::UnknownApi);
    } else if reply::is_initializing_notice(response.body()) {
        response.extensions_mut().insert(ServerNotice::Initializing);
    }
    Ok(response.map(Download::from))
}
