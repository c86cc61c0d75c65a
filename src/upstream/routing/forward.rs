//! Any request that is not hedged: to one backend, and to the next if that is safe.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::attempt::{Answer, Call, DEMOTED, UpstreamAttempt, candidates};
use super::failover::{Attempts, Ending, Unanswered, failover};
use super::race::race;
use super::recovered::Comebacks;
use crate::base::config::Config;
use crate::health::HealthEvent;
use crate::health::rank::Assessment;
use crate::k8s::transport::{Checkout, Download, Failure};
use crate::policy::classify::Class;
use crate::policy::hedge::Hedge;
use crate::policy::reply::{self, Reply};
use crate::upstream::backend::Backend;
use crate::upstream::monitor::Monitor;
use crate::upstream::snapshot::BackendEvent;

/// For this long after a server returns, its 403 may only mean that it has not yet learnt which node may read what.
const LEARNING_RIGHTS: Duration = Duration::from_secs(180);

pub(super) struct Forwarding<'a> {
    monitor: &'a Monitor,
    config: Arc<Config>,
    call: Call<'a>,
    tried: Vec<SocketAddr>,
    /// A backend that broke off, and may work on a new connection if no other is left.
    second_chance: Option<Arc<Backend>>,
    has_answer: bool,
    /// When the backend that answered 403 returned. Only one that has been up for longer can know better.
    forbidden_by: Option<Instant>,
    /// Why the first attempt was not the last.
    reason: Option<&'static str>,
}

/// What a server says before any handler has run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Notice {
    ShuttingDown,
    Initializing,
}

impl<'a> Forwarding<'a> {
    pub fn new(monitor: &'a Monitor, config: Arc<Config>, call: Call<'a>) -> Self {
        let (tried, second_chance, has_answer, forbidden_by, reason) = Default::default();
        Self { monitor, config, call, tried, second_chance, has_answer, forbidden_by, reason }
    }

    pub async fn run(mut self, deadline: Option<Instant>) -> Result<Answer, Unanswered> {
        let Call { kind, attempt_log, .. } = self.call;
        let result = failover(&mut self, kind.repeatable, deadline).await;
        if let Some(reason) = self.reason.filter(|_| self.tried.len() > 1) {
            let ok = result.as_ref().is_ok_and(|answer| !answer.response.status().is_server_error());
            (self.monitor.snapshot.observer)(BackendEvent::Retried { class: kind.class, reason, ok });
        }
        match result {
            Err(Unanswered::Failed) if self.tried.is_empty() => candidates(&self.monitor.snapshot).and(result),
            result => result.inspect(|answer| attempt_log.win(answer.trace)),
        }
    }

    /// Read anew for each attempt, since a failure changes the ranking.
    fn remaining(&mut self) -> Vec<Arc<Backend>> {
        let mut remaining = candidates(&self.monitor.snapshot).unwrap_or_default();
        // With an answer in hand, a long shot is not worth a wait, nor an older server's 404 the risk.
        let may_better = |it: &Assessment| {
            let knows_more = self.forbidden_by.is_none_or(|returned| it.returned < Some(returned));
            !self.has_answer || (it.works && !it.is_older() && knows_more)
        };
        remaining.retain(|backend| !self.tried.contains(&backend.address) && may_better(&backend.standing()));
        if remaining.first().is_none_or(|next| next.standing().is_older()) {
            remaining.splice(..0, self.second_chance.take().filter(|again| !again.standing().is_barred()));
        }
        if self.call.kind.class == Class::Watch {
            prefer_warm(&mut remaining, self.config.watch_warmup);
        }
        remaining
    }

    /// Nothing is sent while connecting, so even a write may try several backends at once.
    async fn connect(&mut self, candidates: &[Arc<Backend>]) -> Option<(Arc<Backend>, Checkout)> {
        let Config { check_patience, silence_limit, .. } = *self.config;
        let first = candidates[0].standing();
        // An older server is for when no other works, not for when another is far away.
        let rivals = candidates.iter().take_while(|it| !first.works || it.standing().is_older() == first.is_older());
        let delay = if first.works { check_patience } else { check_patience / 10 };
        let hedge = Hedge::new(rivals.count(), delay, Instant::now() + silence_limit);
        let failed = Mutex::new(Vec::new());
        let monitor = self.monitor;
        let call = &self.call;
        let dial = |index: usize| {
            let backend = &candidates[index];
            let started = Instant::now();
            let failed = &failed;
            async move {
                let line =
                    call.route.acquire(&backend.standing(), call.route.lane(call.kind)).await.inspect_err(|failure| {
                        UpstreamAttempt::begin(monitor, call, backend.clone(), started).end(Err(failure));
                        failed.lock().push(backend.address);
                    });
                (if line.is_ok() { Reply::Success } else { Reply::Broken }, line.ok())
            }
        };
        let (_, finish) = race(hedge, dial).await;
        for address in failed.lock().drain(..) {
            self.tried.push(address);
            self.reason.get_or_insert("error");
        }
        let (index, line) = finish?;
        Some((candidates[index].clone(), line?))
    }

    fn judge(&mut self, answer: Answer) -> Ending<Answer> {
        let status = answer.response.status();
        let class = self.call.kind.class;
        let notice = answer.response.extensions().get::<Notice>().copied();
        let returned = answer.backend.standing().returned.filter(|returned| returned.elapsed() < LEARNING_RIGHTS);
        let before_any_handler = match (status, notice) {
            (_, Some(Notice::ShuttingDown)) => true,
            (_, Some(Notice::Initializing)) => false,
            // A stream's 403 may come from a workload, which has then been reached.
            (StatusCode::FORBIDDEN, _)
                if returned.is_some() && (self.call.kind.repeatable || class == Class::Write) =>
            {
                self.forbidden_by = returned;
                true
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => return Ending::Answered(answer),
            _ if Reply::of(status, answer.response.headers()) == Reply::Refusal => false,
            _ => return Ending::Answered(answer),
        };
        self.has_answer = true;
        self.reason.get_or_insert("status");
        Ending::Refused { answer, before_any_handler }
    }
}

impl Attempts for Forwarding<'_> {
    type Answer = Answer;

    async fn next(&mut self) -> Option<Ending<Answer>> {
        let started = Instant::now();
        let (backend, line) = loop {
            let remaining = self.remaining();
            let tried = self.tried.len();
            let best = remaining.first().filter(|_| !self.call.payload.is_spent())?;
            if let Some(line) = self.call.route.try_acquire(best.address, self.call.route.lane(self.call.kind)) {
                break (best.clone(), line);
            }
            let comebacks = Comebacks::from_now(&self.monitor.snapshot);
            let connected = tokio::select! {
                biased;
                connected = Box::pin(self.connect(&remaining)) => connected,
                // The dials that are left may all be to dead servers, which take half a minute to give up.
                back = comebacks.instead_of(best) => {
                    self.tried.retain(|address| *address != back.address);
                    continue;
                }
            };
            match connected {
                // It may have come back as another version while we dialled.
                Some((backend, _)) if backend.standing().is_barred() => self.tried.push(backend.address),
                Some(connected) => break connected,
                None if self.tried.len() == tried => return None,
                None => {}
            }
        };
        let is_first = self.tried.is_empty();
        self.tried.push(backend.address);
        let attempt = UpstreamAttempt::begin(self.monitor, &self.call, backend.clone(), started);
        let result = {
            let mut sending = pin!(attempt.send(self.call.route, Some(line), &mut self.call.payload, read_notice));
            match timeout(2 * self.config.check_patience, &mut sending).await {
                Ok(result) => result,
                // It may be the first sign of a server that has lost its etcd, long before the next renewal.
                Err(_) => {
                    self.monitor.tell(HealthEvent::Complaint(backend.address));
                    sending.await
                }
            }
        };
        Some(match result {
            Ok(answer) => self.judge(answer),
            Err(failure) => {
                self.reason.get_or_insert(if failure.detail == DEMOTED { "demoted" } else { "error" });
                self.second_chance = Some(backend).filter(|_| is_first).or(self.second_chance.take());
                Ending::Broke(failure)
            }
        })
    }
}

/// Reads the body of a response that may be a [`Notice`], and marks one that is.
async fn read_notice(response: Response<Download>) -> Result<Response<Download>, Failure> {
    let may_be_shutdown = reply::may_be_shutdown_notice(response.status(), response.headers());
    if !may_be_shutdown && response.status() != StatusCode::TOO_MANY_REQUESTS {
        return Ok(response);
    }
    let mut response = Download::whole(response).await?;
    if may_be_shutdown && reply::is_shutdown_notice(response.body()) {
        response.extensions_mut().insert(Notice::ShuttingDown);
    } else if reply::is_initializing_notice(response.body()) {
        response.extensions_mut().insert(Notice::Initializing);
    }
    Ok(response.map(Download::from))
}

/// Among the backends that are fit for a watch, puts those that have just started last, and the youngest very last.
fn prefer_warm(candidates: &mut [Arc<Backend>], warmup: Duration) {
    let fit = candidates.iter().take_while(|backend| backend.standing().is_fit()).count();
    candidates[..fit].sort_by_cached_key(|it| it.standing().started.filter(|started| started.elapsed() < warmup));
}
