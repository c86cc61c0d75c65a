//! Reads that tell a lease request that is lost from one that is slow.
//!
//! etcd drops what was proposed to a dead leader, and the API server says so only 7 s later. A read waits out the
//! election instead. So when a later read on the same server returns first, the write is worth sending again; when
//! storage is merely slow, or has no quorum, none does, and nothing more is sent.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::{Method, Response, StatusCode};
use tokio::time::{Instant, timeout};

use super::attempt::Call;
use crate::base::config::Config;
use crate::k8s::transport::{Payload, Pool};
use crate::policy::classify::Lane;
use crate::policy::resource_version;
use crate::upstream::backend::Backend;
use crate::upstream::internal_client::InternalClient;

/// How much later than its write a read is sent. With less, the jitter of a healthy etcd would let the read overtake.
const READ_DELAY: Duration = Duration::from_millis(200);
/// Between reads on new connections to a lone address: a balancer that has moved on is found within a second.
const FRESH_INTERVAL: Duration = Duration::from_millis(800);
/// Between one copy that is sent again and the next, so that the survivors of an election do not each get one. It
/// doubles each time, which holds a request to six more copies in its 10 s.
const RESEND_GAP: Duration = Duration::from_millis(250);

/// Where one copy of a request goes.
#[derive(Clone)]
pub(super) struct AttemptTarget {
    pub backend: Arc<Backend>,
    /// Connections of its own, in place of the caller's.
    pub fresh: Option<Arc<Pool>>,
}

/// A read has returned from storage.
pub(super) struct ReadResult {
    /// Where to send the request again, unless it just has been.
    pub target: Option<AttemptTarget>,
    /// The earlier attempt to the same target, if it has been neither applied nor answered.
    pub lost: Option<usize>,
}

pub(super) struct LostWriteDetector<'a> {
    internal: &'a InternalClient,
    call: &'a Call<'a>,
    /// No read is sent before this, since until then the request is no slower than recent ones.
    not_before: Instant,
    /// The attempts in flight that may be lost.
    tracked: Vec<TrackedAttempt>,
    /// The only known address, which is also tried on new connections, and when the next try is due.
    lone: Option<(Arc<Backend>, Instant)>,
    fresh_limit: Duration,
    next_resend: Instant,
    resend_gap: Duration,
    /// The next attempt to start is a copy that is sent again.
    is_resending: bool,
    is_decided: bool,
    running: FuturesUnordered<BoxFuture<'a, FinishedRead>>,
}

struct TrackedAttempt {
    attempt: usize,
    target: AttemptTarget,
    /// When to send its read. `None` while the read is in flight, and once no further one is needed.
    due: Option<Instant>,
    failures: u32,
}

struct FinishedRead {
    attempt: Option<usize>,
    target: AttemptTarget,
    answer: Option<Response<Bytes>>,
    took: Duration,
}

impl<'a> LostWriteDetector<'a> {
    pub fn new(
        internal: &'a InternalClient,
        call: &'a Call<'a>,
        not_before: Instant,
        lone: Option<Arc<Backend>>,
        config: &Config,
    ) -> Self {
        Self {
            internal,
            call,
            not_before,
            tracked: Vec::new(),
            lone: lone.map(|backend| (backend, not_before + READ_DELAY)),
            fresh_limit: config.check_timeout,
            next_resend: not_before,
            resend_gap: RESEND_GAP,
            is_resending: false,
            is_decided: false,
            running: FuturesUnordered::new(),
        }
    }

    /// One copy is followed up on each backend: the first, and then each that is sent again, which storage may drop
    /// too.
    pub fn started(&mut self, attempt: usize, target: &AttemptTarget, now: Instant) {
        let is_elsewhere = |tracked: &TrackedAttempt| tracked.target.backend.address != target.backend.address;
        if std::mem::take(&mut self.is_resending) {
            self.tracked.retain(is_elsewhere);
        }
        if self.call.head.method == Method::PUT && !self.call.stranger && self.tracked.iter().all(is_elsewhere) {
            // A little after the other reads, so that the next copy goes to another target if there is one.
            let due = (now.max(self.not_before) + READ_DELAY).max(self.next_resend + READ_DELAY / 4);
            self.tracked.push(TrackedAttempt { attempt, target: target.clone(), due: Some(due), failures: 0 });
        }
    }

    /// Once the request `is_decided`, no further read is sent.
    pub fn ended(&mut self, attempt: usize, is_decided: bool) {
        self.tracked.retain(|tracked| tracked.attempt != attempt);
        self.is_decided = is_decided;
        if is_decided {
            self.lone = None;
            for tracked in &mut self.tracked {
                tracked.due = None;
            }
        }
    }

    /// Sends the reads that are due, and says when the next is.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        for index in 0..self.tracked.len() {
            let tracked = &mut self.tracked[index];
            if tracked.due.take_if(|due| now >= *due).is_some() {
                let attempt = tracked.attempt;
                let target = tracked.target.clone();
                self.start_read(Some(attempt), target, Duration::MAX);
            }
        }
        if let Some((backend, due)) = self.lone.as_mut().filter(|(_, due)| now >= *due) {
            *due = now + FRESH_INTERVAL;
            let target = AttemptTarget { backend: backend.clone(), fresh: Some(self.call.pool.fresh().into()) };
            self.start_read(None, target, self.fresh_limit);
        }
        self.tracked.iter().filter_map(|tracked| tracked.due).chain(self.lone.as_ref().map(|(_, due)| *due)).min()
    }

    /// Waits for a read to end. Returns `None` if it showed nothing. It is safe to cancel.
    pub async fn next(&mut self) -> Option<ReadResult> {
        let Some(FinishedRead { attempt, target, answer, took }) = self.running.next().await else {
            return std::future::pending().await;
        };
        let now = Instant::now();
        let status = answer.as_ref().map(Response::status);
        let tracked = self.tracked.iter_mut().find(|tracked| Some(tracked.attempt) == attempt);
        if !matches!(status, Some(StatusCode::OK | StatusCode::NOT_FOUND)) {
            // A read can fail for the very change of leader that we are waiting for.
            if let Some(tracked) = tracked.filter(|_| status.is_none_or(|status| status.is_server_error())) {
                tracked.due = Some(now + READ_DELAY / 4 * 4u32.pow(tracked.failures.min(3)));
                tracked.failures += 1;
            }
            return None;
        }
        let Payload::Whole(sent) = &self.call.payload else { return None };
        let is_unchanged = resource_version::of(answer?.body()) == resource_version::of(sent);
        let is_time = now >= self.next_resend;
        match (attempt, tracked) {
            (None, _) if is_time => self.lone = None,
            (None, _) | (Some(_), None) => return None,
            // Storage is well and has the write, so only its answer is slow.
            _ if !is_unchanged && took < READ_DELAY => return None,
            (_, Some(tracked)) => tracked.due = (!is_time && !self.is_decided).then_some(self.next_resend),
        }
        if is_time {
            self.next_resend = now + self.resend_gap;
            self.resend_gap *= 2;
            self.is_resending = true;
        }
        Some(ReadResult { target: is_time.then_some(target), lost: attempt.filter(|_| is_unchanged) })
    }

    fn start_read(&mut self, attempt: Option<usize>, target: AttemptTarget, limit: Duration) {
        let internal = self.internal;
        let pool = self.call.pool;
        let head = self.call.head.reading();
        let began = Instant::now();
        let reading = async move {
            let assessment = target.backend.assessment();
            let pool = target.fresh.as_deref().unwrap_or(pool);
            let read = async { internal.fetch(pool, &assessment, Lane::Lease, &head?, |_| {}).await };
            let answer = timeout(limit, read).await.ok().and_then(Result::ok).map(|(answer, _)| answer);
            FinishedRead { attempt, target, answer, took: began.elapsed() }
        };
        self.running.push(reading.boxed());
    }
}
