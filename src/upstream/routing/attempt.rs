//! One copy of a caller's request, sent to one backend. Hedged or not, every attempt is made here.

use std::borrow::Cow;
use std::sync::Arc;

use http::{Response, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::attempt_log::AttemptLog;
use super::failover::Unanswered;
use crate::health::assessment::Awaited;
use crate::health::state::{Blame, Cause};
use crate::health::{HealthEvent, Leave};
use crate::k8s::transport::{Checkout, ConnHandle, Download, Failure, Head, Payload, Pool};
use crate::policy::classify::Classified;
use crate::upstream::backend::{Backend, LeaveSignals};
use crate::upstream::monitor::Monitor;
use crate::upstream::snapshot::Snapshot;

/// A request, as the router takes it.
pub struct Call<'a> {
    pub pool: &'a Pool,
    pub head: &'a Head,
    pub payload: Payload,
    pub kind: &'a Classified,
    /// Its deadline counts from here.
    pub arrived: Instant,
    pub mode: DispatchMode,
    /// A stranger's request never changes the ranking.
    pub stranger: bool,
    pub attempt_log: &'a AttemptLog,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DispatchMode {
    /// For a proxied request: a Lease GET or PUT is hedged, and each class has its own deadline.
    ByClass,
    /// Nothing is hedged, and every class has `request_deadline`, whatever `timeout` the request names.
    Unhedged,
}

pub struct Answer<B = Download> {
    pub response: Response<B>,
    pub backend: Arc<Backend>,
    /// Signals each order to leave the backend since the request was sent.
    pub leave_signals: Arc<LeaveSignals>,
    /// The connection that carries it.
    pub conn: Arc<ConnHandle>,
    pub(super) log_index: usize,
}

/// Where a request may go, best first.
pub(super) fn candidates(snapshot: &Snapshot, least: Awaited) -> Result<Vec<Arc<Backend>>, Unanswered> {
    let ranking = snapshot.ranking();
    let mut allowed: Vec<_> = ranking.iter().filter(|backend| !backend.assessment().is_barred()).cloned().collect();
    if allowed.iter().any(|backend| backend.assessment().is_reachable()) {
        allowed.retain(|backend| backend.assessment().is_reachable());
    }
    allowed.retain(|backend| backend.assessment().awaited >= least);
    match (allowed.is_empty(), ranking.is_empty()) {
        (false, _) => Ok(allowed),
        (true, false) => Err(Unanswered::AllOlder),
        (true, true) => Err(Unanswered::NoBackend),
    }
}

pub(super) struct UpstreamAttempt<'a> {
    monitor: &'a Monitor,
    backend: Arc<Backend>,
    head: Cow<'a, Head>,
    kind: &'a Classified,
    stranger: bool,
    attempt_log: &'a AttemptLog,
    log_index: usize,
}

impl<'a> UpstreamAttempt<'a> {
    /// Records the attempt in the call's log.
    pub fn begin(monitor: &'a Monitor, call: &Call<'a>, backend: Arc<Backend>, started: Instant) -> Self {
        let (head, audit_id) = match call.kind.lease.as_ref().map(|_| call.head.audited()) {
            Some((head, id)) => (Cow::Owned(head), Some(id)),
            None => (Cow::Borrowed(call.head), None),
        };
        let log_index = call.attempt_log.begin(backend.address, started, audit_id);
        Self {
            monitor,
            backend,
            head,
            kind: call.kind,
            stranger: call.stranger,
            attempt_log: call.attempt_log,
            log_index,
        }
    }

    /// Sends it, on `checkout` if the caller has one, and passes the response through `read`.
    pub async fn send<B, F: Future<Output = Result<Response<B>, Failure>>>(
        self,
        pool: &Pool,
        checkout: Option<Checkout>,
        payload: &mut Payload,
        read: impl FnOnce(Response<Download>) -> F,
    ) -> Result<Answer<B>, Failure> {
        let assessment = self.backend.assessment();
        let leave_signals = self.backend.subscribe();
        let lane = pool.lane(self.kind);
        let moves = self.kind.class.handling().moves;
        let exchange = async {
            let checkout = match checkout {
                Some(checkout) => checkout,
                None => pool.acquire(&assessment, lane).await?,
            };
            let (response, conn) = pool.send(&assessment, lane, checkout, &self.head, payload, moves).await?;
            Ok((read(response).await?, conn))
        };
        let is_late = Instant::now() + self.monitor.timing().request_is_late();
        let demoted = async {
            leave_signals.wait(Leave::Now).await;
            // A server whose cache stands still answers most reads as ever.
            if self.backend.assessment().cause == Some(Cause::Stalled) {
                sleep_until(is_late).await;
            }
        };
        let result = tokio::select! {
            biased;
            result = exchange => result,
            () = demoted, if moves => Err(Failure::maybe_sent(Blame::Exchange, DEMOTED)),
        };
        self.end(result.as_ref().map(|(response, _)| response.status()));
        let Self { backend, log_index, .. } = self;
        result.map(|(response, conn)| Answer { response, backend, leave_signals, conn, log_index })
    }

    /// Records the result. Anything unexpected asks for a health check, unless it is only a stranger being refused.
    pub fn end(&self, result: Result<StatusCode, &Failure>) {
        self.attempt_log.end(self.log_index, result);
        let is_unexpected = match result {
            Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => !self.stranger,
            Ok(status) => status.is_server_error() || !self.backend.assessment().works,
            Err(failure) => failure.blame != Blame::Ourselves,
        };
        if is_unexpected {
            self.monitor.send(HealthEvent::CheckRequested(self.backend.address));
        }
    }
}

/// Why an attempt was given up for another backend's sake.
pub(super) const DEMOTED: &str = "it failed its checks meanwhile";
