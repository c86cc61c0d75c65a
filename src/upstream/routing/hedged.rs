//! A Lease GET or PUT. [`LeaseHedge`] decides what is sent, and this sends it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::{Method, Response, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::attempt::{Call, UpstreamAttempt, candidates};
use super::failover::Unanswered;
use super::recovered::RecoveredBackends;
use crate::health::assessment::{Awaited, fresh_connections};
use crate::health::{HealthEvent, LeaseAnswer};
use crate::k8s::transport::{Download, Payload, Pool};
use crate::policy::classify::Lane;
use crate::policy::hedge::Outlook;
use crate::policy::lease_hedge::{AttemptTarget, FollowUp, HealthView, LeaseHedge, LeaseStep, LeaseTiming, Purpose};
use crate::policy::reply::Reply;
use crate::policy::resource_version;
use crate::upstream::backend::Backend;
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;

pub(super) struct HedgedRequest<'a> {
    monitor: &'a Monitor,
    internal: &'a InternalClient,
    call: &'a Call<'a>,
    body: Bytes,
    backends: Vec<Arc<Backend>>,
    fresh: BTreeMap<u8, Arc<Pool>>,
    recovered: Option<RecoveredBackends<'a>>,
}

impl<'a> HedgedRequest<'a> {
    pub fn new(monitor: &'a Monitor, internal: &'a InternalClient, call: &'a Call<'a>) -> Result<Self, Unanswered> {
        let Payload::Whole(body) = &call.payload else { return Err(Unanswered::Failed) };
        let backends = candidates(&monitor.snapshot, Awaited::ForLeases)?;
        Ok(Self { monitor, internal, call, body: body.clone(), backends, fresh: BTreeMap::new(), recovered: None })
    }

    /// Returns the answer to pass on, and how long its own attempt took.
    pub async fn run(mut self, timing: LeaseTiming) -> Result<(Response<Bytes>, std::time::Duration), Unanswered> {
        let Call { head, stranger, attempt_log, .. } = self.call;
        let addresses: Vec<_> = self.backends.iter().map(|backend| backend.address).collect();
        let fresh = if *stranger { 0 } else { fresh_connections(self.backends.iter().map(|it| it.assessment())) };
        let follows_up = head.method == Method::PUT && !stranger;
        let mut hedge = LeaseHedge::new(&addresses, fresh, follows_up, timing, Instant::now());
        let mut attempts = FuturesUnordered::new();
        let mut reads = FuturesUnordered::new();
        let mut answers = Vec::new();
        let winner = loop {
            let reranked = self.monitor.snapshot.changed();
            match hedge.step(Instant::now(), &mut self) {
                LeaseStep::Send(index) => attempts.push(self.send(hedge.target(index))?.map(move |it| (index, it))),
                LeaseStep::Read(index) => {
                    reads.push(self.read(hedge.target(index))?.map(move |it| (index, it)).boxed())
                }
                LeaseStep::Overdue if *stranger => self.monitor.send(HealthEvent::CheckRequested(addresses[0])),
                LeaseStep::Overdue => self.monitor.send(HealthEvent::LeaseOverdue(addresses[0])),
                LeaseStep::Deliver(index) => break index,
                LeaseStep::TimedOut => return Err(Unanswered::TimedOut),
                LeaseStep::Wait(until) => tokio::select! {
                    biased;
                    Some((index, answer)) = attempts.next() => {
                        hedge.ended(index, answer.as_ref().map_or(Reply::Broken, Reply::of_whole), Instant::now());
                        answers.push((index, answer));
                    }
                    Some((index, outcome)) = reads.next() => {
                        if hedge.read_ended(index, outcome, Instant::now()) {
                            attempt_log.lose(index);
                        }
                    }
                    () = reranked => {}
                    () = sleep_until(until) => {}
                },
            }
        };
        let response = answers.into_iter().find_map(|(index, answer)| answer.filter(|_| index == winner));
        let response = response.ok_or(Unanswered::Failed)?;
        attempt_log.win(winner);
        self.report(&hedge, winner, &response);
        Ok((response, hedge.latency(winner)))
    }

    fn send(
        &mut self,
        target: AttemptTarget,
    ) -> Result<impl Future<Output = Option<Response<Bytes>>> + use<'a>, Unanswered> {
        let call = self.call;
        let fresh = self.fresh_pool(target);
        let mut payload = Payload::Whole(self.body.clone());
        let attempt = UpstreamAttempt::begin(self.monitor, call, self.backend(target.address)?.clone(), Instant::now());
        Ok(async move {
            let pool = fresh.as_deref().unwrap_or(call.pool);
            attempt.send(pool, None, &mut payload, Download::whole).await.ok().map(|answer| answer.response)
        })
    }

    fn read(&mut self, target: AttemptTarget) -> Result<impl Future<Output = FollowUp> + use<'a>, Unanswered> {
        let Self { internal, call, .. } = *self;
        let fresh = self.fresh_pool(target);
        let backend = self.backend(target.address)?.assessment();
        let replaced = resource_version::of(&self.body);
        let began = Instant::now();
        Ok(async move {
            let pool = fresh.as_deref().unwrap_or(call.pool);
            let reading = async { internal.fetch(pool, &backend, Lane::Lease, &call.head.reading()?).await };
            let Ok((answer, _)) = reading.await else { return FollowUp::Failed };
            match answer.status() {
                StatusCode::OK | StatusCode::NOT_FOUND => {
                    let is_unchanged = resource_version::of(answer.body()) == replaced;
                    FollowUp::Returned { is_unchanged, took: began.elapsed() }
                }
                status if status.is_server_error() => FollowUp::Failed,
                _ => FollowUp::Refused,
            }
        })
    }

    fn backend(&self, address: SocketAddr) -> Result<&Arc<Backend>, Unanswered> {
        self.backends.iter().find(|backend| backend.address == address).ok_or(Unanswered::Failed)
    }

    fn fresh_pool(&mut self, target: AttemptTarget) -> Option<Arc<Pool>> {
        Some(self.fresh.entry(target.fresh?).or_insert_with(|| self.call.pool.fresh().into()).clone())
    }

    /// Tells the health core what the request showed.
    fn report(&mut self, hedge: &LeaseHedge, winner: usize, response: &Response<Bytes>) {
        let Call { pool, head, kind, stranger, .. } = self.call;
        let target = hedge.target(winner);
        let losers = hedge.losers(winner);
        if *stranger {
            for loser in losers {
                self.monitor.send(HealthEvent::CheckRequested(loser));
            }
            return;
        }
        if !losers.is_empty() {
            if let Some(fresh) = self.fresh_pool(target) {
                pool.adopt(&fresh, target.address, Lane::Lease);
            }
            self.monitor.send(HealthEvent::Overtaken { losers, winner: target.address });
        }
        let is_write = head.method == Method::PUT;
        let is_renewal = is_write && response.status().is_success() && !kind.dry_run;
        self.monitor.lease_answered(LeaseAnswer {
            backend: target.address,
            status: response.status(),
            latency: hedge.latency(winner),
            is_write,
            was_refused_by_all: hedge.was_refused_by_all(),
            renewal: is_renewal.then(|| (head.path.clone(), response.body().clone())),
        });
    }
}

impl HealthView for HedgedRequest<'_> {
    fn outlook(&self, address: SocketAddr) -> Outlook {
        self.backend(address).map_or(Outlook::Hopeless, |backend| backend.assessment().outlook)
    }

    fn is_active(&self, address: SocketAddr) -> bool {
        self.monitor.snapshot.is_active(address)
    }

    fn newly_working(&mut self) -> Option<SocketAddr> {
        let recovered = self.recovered.get_or_insert_with(|| RecoveredBackends::from_now(&self.monitor.snapshot));
        let backend = recovered.newly_working()?;
        self.backends.push(backend.clone());
        Some(backend.address)
    }

    fn admit(&mut self, purpose: Purpose, targets: &[AttemptTarget]) -> Option<usize> {
        self.monitor.admit(purpose, targets, self.call.stranger)
    }
}
