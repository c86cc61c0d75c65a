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

/// How much later than its write a read is sent. Less, and the scatter of a sound etcd would let it overtake.
const LATER: Duration = Duration::from_millis(200);
/// Between reads on new connections to a lone address: a balancer that has moved on is found within a second.
const FRESH_INTERVAL: Duration = Duration::from_millis(800);
/// Between one copy that is sent again and the next, so that the survivors of an election do not each get one. It
/// doubles each time, which holds a request to six more copies in its 10 s.
const RESEND_GAP: Duration = Duration::from_millis(250);

/// Where one copy of a request goes.
#[derive(Clone)]
pub(super) struct Way {
    pub backend: Arc<Backend>,
    /// Connections of its own, in place of the caller's.
    pub fresh: Option<Arc<Pool>>,
}

/// A read has returned from storage.
pub(super) struct Echo {
    /// Where to send the request again, unless it just has been.
    pub way: Option<Way>,
    /// The attempt that went the same way earlier, and has neither been applied nor answered.
    pub lost: Option<usize>,
}

pub(super) struct Soundings<'a> {
    own: &'a InternalClient,
    call: &'a Call<'a>,
    /// Until then the request is no slower than the last ones were.
    not_before: Instant,
    /// The attempts in flight that may be lost.
    subjects: Vec<Subject>,
    /// The address to try on new connections, and when next.
    lone: Option<(Arc<Backend>, Instant)>,
    fresh_limit: Duration,
    next_resend: Instant,
    resend_gap: Duration,
    /// The next attempt to start is a copy that is sent again.
    is_resending: bool,
    is_decided: bool,
    running: FuturesUnordered<BoxFuture<'a, Sounded>>,
}

struct Subject {
    attempt: usize,
    way: Way,
    /// `None` while its read is out, and once that has told what it can.
    due: Option<Instant>,
    failures: u32,
}

struct Sounded {
    attempt: Option<usize>,
    way: Way,
    answer: Option<Response<Bytes>>,
    took: Duration,
}

impl<'a> Soundings<'a> {
    pub fn new(
        own: &'a InternalClient,
        call: &'a Call<'a>,
        not_before: Instant,
        lone: Option<Arc<Backend>>,
        config: &Config,
    ) -> Self {
        Self {
            own,
            call,
            not_before,
            subjects: Vec::new(),
            lone: lone.map(|backend| (backend, not_before + LATER)),
            fresh_limit: config.check_timeout,
            next_resend: not_before,
            resend_gap: RESEND_GAP,
            is_resending: false,
            is_decided: false,
            running: FuturesUnordered::new(),
        }
    }

    /// One copy is followed up on each backend: the first, and then each that is sent again, which storage may drop too.
    pub fn started(&mut self, attempt: usize, way: &Way, now: Instant) {
        let is_elsewhere = |subject: &Subject| subject.way.backend.address != way.backend.address;
        if std::mem::take(&mut self.is_resending) {
            self.subjects.retain(is_elsewhere);
        }
        if self.call.head.method == Method::PUT && !self.call.stranger && self.subjects.iter().all(is_elsewhere) {
            // A little after the others, so that the next copy takes another way if there is one.
            let due = (now.max(self.not_before) + LATER).max(self.next_resend + LATER / 4);
            self.subjects.push(Subject { attempt, way: way.clone(), due: Some(due), failures: 0 });
        }
    }

    /// Once the request `is_decided`, no further read is sent.
    pub fn ended(&mut self, attempt: usize, is_decided: bool) {
        self.subjects.retain(|subject| subject.attempt != attempt);
        self.is_decided = is_decided;
        if is_decided {
            self.lone = None;
            self.subjects.iter_mut().for_each(|subject| subject.due = None);
        }
    }

    /// Sends the reads that are due, and says when the next is.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        for index in 0..self.subjects.len() {
            let subject = &mut self.subjects[index];
            if subject.due.take_if(|due| now >= *due).is_some() {
                let attempt = subject.attempt;
                let way = subject.way.clone();
                self.sound(Some(attempt), way, Duration::MAX);
            }
        }
        if let Some((backend, due)) = self.lone.as_mut().filter(|(_, due)| now >= *due) {
            *due = now + FRESH_INTERVAL;
            let way = Way { backend: backend.clone(), fresh: Some(self.call.route.fresh().into()) };
            self.sound(None, way, self.fresh_limit);
        }
        self.subjects.iter().filter_map(|subject| subject.due).chain(self.lone.as_ref().map(|(_, due)| *due)).min()
    }

    /// Waits for a read to end, which need not tell anything. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Echo> {
        let Some(Sounded { attempt, way, answer, took }) = self.running.next().await else {
            return std::future::pending().await;
        };
        let now = Instant::now();
        let status = answer.as_ref().map(Response::status);
        let subject = self.subjects.iter_mut().find(|subject| Some(subject.attempt) == attempt);
        if !matches!(status, Some(StatusCode::OK | StatusCode::NOT_FOUND)) {
            // A read can fail for the very change of leader that we are waiting for.
            if let Some(subject) = subject.filter(|_| status.is_none_or(|status| status.is_server_error())) {
                subject.due = Some(now + LATER / 4 * 4u32.pow(subject.failures.min(3)));
                subject.failures += 1;
            }
            return None;
        }
        let Payload::Whole(sent) = &self.call.payload else { return None };
        let is_unchanged = resource_version::of(answer?.body()) == resource_version::of(sent);
        let is_time = now >= self.next_resend;
        match (attempt, subject) {
            (None, _) if is_time => self.lone = None,
            (None, _) | (Some(_), None) => return None,
            // Storage is well and has the write, so only its answer is slow.
            _ if !is_unchanged && took < LATER => return None,
            (_, Some(subject)) => subject.due = (!is_time && !self.is_decided).then_some(self.next_resend),
        }
        if is_time {
            self.next_resend = now + self.resend_gap;
            self.resend_gap *= 2;
            self.is_resending = true;
        }
        Some(Echo { way: is_time.then_some(way), lost: attempt.filter(|_| is_unchanged) })
    }

    fn sound(&mut self, attempt: Option<usize>, way: Way, limit: Duration) {
        let own = self.own;
        let route = self.call.route;
        let head = self.call.head.reading();
        let began = Instant::now();
        let sounding = async move {
            let standing = way.backend.standing();
            let route = way.fresh.as_deref().unwrap_or(route);
            let read = async { own.fetch(route, &standing, Lane::Lease, &head?, |_| {}).await };
            let answer = timeout(limit, read).await.ok().and_then(Result::ok).map(|(answer, _)| answer);
            Sounded { attempt, way, answer, took: began.elapsed() }
        };
        self.running.push(sounding.boxed());
    }
}
