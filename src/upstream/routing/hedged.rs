//! A Lease GET or PUT, sent to further backends until one answers.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::Response;
use tokio::time::{Instant, sleep_until};

use super::attempt::{Call, UpstreamAttempt, candidates};
use super::failover::Unanswered;
use super::lost_write::{AttemptTarget, LostWriteDetector, ReadResult};
use super::recovered::RecoveredBackends;
use crate::base::config::Config;
use crate::health::HealthEvent;
use crate::health::rank::Assessment;
use crate::k8s::transport::{Download, Payload};
use crate::policy::classify::Lane;
use crate::policy::hedge::Outlook;
use crate::policy::hedge::{Hedge, Step};
use crate::policy::reply::Reply;
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;

/// Further connections to an address that hides several servers. With one of three down, all miss once in 81 times.
const FRESH_CONNECTIONS: usize = 4;

/// The attempts of one hedged request.
pub(super) struct HedgedRequest<'a> {
    monitor: &'a Monitor,
    call: &'a Call<'a>,
    body: Bytes,
    hedge: Hedge,
    /// Where each attempt has gone, and then where the next will.
    plan: Vec<AttemptTarget>,
    started: usize,
    lost_writes: LostWriteDetector<'a>,
    /// When the first backend is checked, if it has not answered: after a slow spell the hedge is far off.
    check_first_at: Option<Instant>,
    /// Storage has dropped an attempt, so all attempts with a lower index than this are in doubt.
    trusted_from: usize,
    /// Backends that have begun to work. It is set once the plan has run out.
    recovered: Option<RecoveredBackends<'a>>,
}

pub(super) struct HedgeWinner {
    pub response: Response<Bytes>,
    pub backend: SocketAddr,
    /// The latency of the winning attempt.
    pub latency: Duration,
}

impl<'a> HedgedRequest<'a> {
    pub fn new(
        monitor: &'a Monitor,
        internal: &'a InternalClient,
        config: &Config,
        call: &'a Call<'a>,
        (delay, spacing): (Duration, Duration),
        deadline: Instant,
    ) -> Result<Self, Unanswered> {
        let Payload::Whole(body) = &call.payload else { return Err(Unanswered::Failed) };
        let candidates = candidates(&monitor.snapshot)?;
        let first = candidates[0].clone();
        let is_a_server = |other: &Assessment| other.is_present() && !other.member.hides_others();
        // With no other server to turn to, any address may be a load balancer's, whatever the cluster's list says.
        let is_alone = !candidates[1..].iter().any(|other| is_a_server(&other.assessment()));
        let fresh = match first.assessment().member.hides_others() {
            _ if call.stranger => 0,
            true => FRESH_CONNECTIONS,
            false => usize::from(is_alone),
        };
        let mut plan: Vec<_> = candidates.into_iter().map(|backend| AttemptTarget { backend, fresh: None }).collect();
        plan.splice(
            1..1,
            (0..fresh).map(|_| AttemptTarget { backend: first.clone(), fresh: Some(call.pool.fresh().into()) }),
        );
        let now = Instant::now();
        Ok(Self {
            monitor,
            call,
            body: body.clone(),
            hedge: Hedge::new(plan.len(), delay, deadline).spaced(spacing),
            plan,
            started: 0,
            lost_writes: LostWriteDetector::new(
                internal,
                call,
                now + delay,
                (fresh > 0 && is_alone).then_some(first),
                config,
            ),
            check_first_at: Some(now + config.check_patience),
            trusted_from: 0,
            recovered: None,
        })
    }

    pub async fn run(mut self) -> Result<HedgeWinner, Unanswered> {
        let mut running = FuturesUnordered::new();
        let mut ended = Vec::new();
        let winner = loop {
            let reranked = self.monitor.snapshot.changed();
            let now = Instant::now();
            self.review(now);
            self.add_recovered();
            let until = match self.hedge.step(now) {
                Step::Start(index) => {
                    running.push(self.start(index, now).map(move |answer| (index, answer)));
                    continue;
                }
                Step::Deliver(index) => break index,
                Step::TimedOut => return Err(Unanswered::TimedOut),
                Step::Wait(until) => until,
            };
            let next_read = self.lost_writes.step(now);
            let until = [next_read, self.check_first_at].into_iter().flatten().fold(until, Instant::min);
            tokio::select! {
                biased;
                Some((index, answer)) = running.next() => {
                    self.hedge.ended(index, answer.as_ref().map_or(Reply::Broken, Reply::of_whole), Instant::now());
                    self.lost_writes.ended(index, self.hedge.is_decided());
                    ended.push((index, answer));
                }
                read = self.lost_writes.next() => {
                    if let Some(read) = read {
                        self.handle_read(read);
                    }
                }
                () = reranked => {}
                () = sleep_until(until) => {}
            }
        };
        let response = ended.into_iter().find_map(|(index, answer)| answer.filter(|_| index == winner));
        let response = response.ok_or(Unanswered::Failed)?;
        self.conclude(winner);
        Ok(HedgeWinner { response, backend: self.plan[winner].backend.address, latency: self.hedge.latency(winner) })
    }

    fn start(&mut self, index: usize, now: Instant) -> impl Future<Output = Option<Response<Bytes>>> + use<'a> {
        let copy = self.plan[index].clone();
        let call = self.call;
        let mut payload = Payload::Whole(self.body.clone());
        self.started = index + 1;
        self.lost_writes.started(index, &copy, now);
        let attempt = UpstreamAttempt::begin(self.monitor, call, copy.backend.clone(), now);
        async move {
            let pool = copy.fresh.as_deref().unwrap_or(call.pool);
            attempt.send(pool, None, &mut payload, Download::whole).await.ok().map(|answer| answer.response)
        }
    }

    /// Tells the hedge what the health core now knows about the backends that have copies.
    fn review(&mut self, now: Instant) {
        for (index, copy) in self.plan[..self.started].iter().enumerate() {
            let by_storage = if index < self.trusted_from { Outlook::Doubtful } else { Outlook::Hopeful };
            // What is known of an address says nothing of the server behind a new connection to it.
            let by_health = if copy.fresh.is_some() { Outlook::Hopeful } else { copy.backend.assessment().outlook };
            self.hedge.expect(index, by_health.max(by_storage));
        }
        let first = &self.plan[0].backend;
        // While it is still the active one, no other is known to be better.
        let is_left = || self.monitor.snapshot.ranking().first().is_some_and(|active| active.address != first.address);
        if self.started == 1 && first.assessment().outlook == Outlook::Hopeless && is_left() {
            self.hedge.hurry();
        }
        if self.check_first_at.take_if(|time| now >= *time).is_some() {
            self.monitor.send(HealthEvent::CheckRequested(first.address));
        }
    }

    /// Adds a backend that has just recovered to the plan, since the attempts in flight may all be waiting for dead
    /// servers.
    fn add_recovered(&mut self) -> Option<()> {
        let holders: Vec<_> = self.hedge.last_hopes()?.map(|index| self.plan[index].backend.address).collect();
        let recovered = self.recovered.get_or_insert_with(|| RecoveredBackends::from_now(&self.monitor.snapshot));
        let backend = recovered.newly_working().filter(|backend| !holders.contains(&backend.address))?;
        self.plan.push(AttemptTarget { backend, fresh: None });
        self.hedge.widen();
        Some(())
    }

    /// A read has returned from storage while our attempts have not, so the request is sent again to the read's target.
    fn handle_read(&mut self, ReadResult { target, lost }: ReadResult) {
        if let Some(lost) = lost {
            self.call.attempt_log.lose(lost);
        }
        self.trusted_from = self.started;
        if let Some(copy) = target.filter(|_| !self.hedge.is_decided()) {
            self.plan.insert(self.started, copy);
            self.hedge.again();
        }
    }

    fn conclude(&self, index: usize) {
        let Call { pool, attempt_log, stranger, .. } = self.call;
        attempt_log.win(index);
        let AttemptTarget { backend, fresh } = &self.plan[index];
        let winner = backend.address;
        // A server whose read came back is well: it was storage that lost its copy.
        let losers = self.hedge.overtaken(index).filter(|loser| !attempt_log.is_lost(*loser));
        let losers: Vec<_> = losers.map(|loser| self.plan[loser].backend.address).collect();
        if losers.is_empty() {
            return;
        }
        if let Some(fresh) = fresh {
            pool.adopt(fresh, winner, Lane::Lease);
        }
        if *stranger {
            for loser in losers {
                self.monitor.send(HealthEvent::CheckRequested(loser));
            }
        } else {
            self.monitor.send(HealthEvent::Overtaken { losers, winner });
        }
    }
}
