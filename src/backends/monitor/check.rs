//! The questions that are put to a backend.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use tokio::time::{Instant, timeout, timeout_at};

use crate::backends::routing::race;
use crate::backends::transport::{Head, Lane, Payload, Route};
use crate::backends::{Backend, Backends, Download, Failure, Leave};
use crate::policy::health::overdue_after;
use crate::policy::hedge::Hedge;
use crate::policy::reply::{self, Reply};
use crate::policy::state::Cause;

/// Reads that the client is known to be allowed. `/readyz` alone can repeat a stale 200, and passes on a server that
/// still refuses everything else.
#[derive(Default)]
pub(in crate::backends) struct Proof {
    /// The client's own Lease.
    pub lease: Option<String>,
    /// The list of API servers, until there is a Lease.
    pub list: Option<String>,
    /// The Lease at the version last written, which only a cache that has caught up can serve.
    pub cached: Option<String>,
}

impl Backends {
    /// A check in full. It has no time limit of its own.
    pub(super) async fn check(&self, backend: &Arc<Backend>) -> Result<(), Failure> {
        let (began, lane, patience) = (Instant::now(), lane(backend), self.config.load().check_patience);
        let (connected, hides) = (self.route.nudge(backend, lane), backend.standing().member.hides_others());
        let mut pooled = pin!(self.examine(&self.route, backend, lane));
        let early = timeout(patience / 4, &mut pooled).await.ok();
        let quiet = early.is_none() && !self.route.heard_since(backend, lane, began);
        if matches!(early, Some(Ok(()))) || !connected || !(quiet || hides) {
            return if let Some(result) = early { result } else { pooled.await };
        }

        // The fault may lie with the connection: a forgotten flow, or a floating address that has moved on.
        let (fresh, dialled) = (self.route.fresh(), Instant::now());
        let mut second = pin!(self.examine(&fresh, backend, lane));
        let mut pooled = pin!(async { if let Some(result) = early { result } else { pooled.await } });
        tokio::select! {
            result = &mut pooled => {
                if result.is_ok() || second.await.is_err() {
                    return result;
                }
            }
            result = &mut second => {
                result?;
                // Slightly slower is no reason to end watches, and the verdict on this backend must not be missed.
                let overdue = began + overdue_after(dialled.elapsed(), patience * 3 / 4);
                if hides && matches!(timeout_at(overdue, pooled).await, Ok(Ok(()))) {
                    return Ok(());
                }
            }
        }
        self.route.adopt(&fresh, backend, lane);
        if hides {
            backend.history.lock().stale_before = Some(dialled);
            backend.announce(Leave::Now(Cause::Hung));
        }
        Ok(())
    }

    async fn examine(&self, route: &Route, backend: &Arc<Backend>, lane: Lane) -> Result<(), Failure> {
        self.ready(route, backend, lane).await?;
        let (stored, cached) = {
            let proof = self.proof.lock();
            (proof.lease.clone().or_else(|| proof.list.clone()), proof.cached.clone())
        };
        let cached = cached.filter(|_| backend.standing().stalled);
        for (path, cause) in [(stored, Cause::Unready), (cached, Cause::Stalled)] {
            let Some(path) = path else { continue };
            match self.get(route, backend, lane, &path).await?.status().as_u16() {
                status @ (401 | 403) => return Err(denied(status)),
                500.. if cause == Cause::Stalled => return Err(stalled()),
                status @ 500.. => return Err(Failure::maybe_sent(cause, format!("it answers a read with {status}"))),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) async fn ready(&self, route: &Route, backend: &Arc<Backend>, lane: Lane) -> Result<(), Failure> {
        let response = self.get(route, backend, lane, "/readyz").await?;
        let failing = reply::failing_checks(response.body());
        match response.status().as_u16() {
            // A gateway in front of the servers may not offer it.
            200..300 | 404 => Ok(()),
            status @ (401 | 403) => Err(denied(status)),
            _ if failing.iter().any(|name| name == "shutdown") || reply::is_shutdown_notice(response.body()) => {
                Err(Failure::maybe_sent(Cause::ShuttingDown, "it is shutting down"))
            }
            status if failing.is_empty() => {
                Err(Failure::maybe_sent(Cause::Unready, format!("/readyz answers {status}")))
            }
            _ => Err(Failure::maybe_sent(Cause::Unready, format!("/readyz fails: {}", failing.join(", ")))),
        }
    }

    /// A GET of the proxy's own, to one backend.
    pub(in crate::backends) async fn get(
        &self,
        route: &Route,
        backend: &Arc<Backend>,
        lane: Lane,
        path: &str,
    ) -> Result<Response<Bytes>, Failure> {
        let head = Head::get(path, &self.keeper.current()).await?;
        self.own_requests.fetch_add(1, Relaxed);
        let once = || async {
            let mut payload = Payload::EMPTY;
            Download::whole(route.send(backend, lane, None, &head, &mut payload).await?).await
        };
        match once().await {
            // One broken connection says little about the server.
            Err(failure) if failure.may_have_run() => once().await,
            result => result,
        }
    }

    /// Asks the backends other than `subject`, best first, until one passes `test`. Returns how long that one took.
    pub(super) async fn witness<F: Future<Output = bool>>(
        self: &Arc<Self>,
        subject: &Backend,
        test: impl Fn(Arc<Backend>) -> F,
    ) -> Option<(Arc<Backend>, Duration)> {
        let config = self.config.load_full();
        let others: Vec<_> = self.ranking().iter().filter(|other| other.address != subject.address).cloned().collect();
        let hedge = Hedge::new(others.len(), config.check_patience / 10, Instant::now() + config.check_timeout);
        let attempt = |index: usize| {
            let (began, test, other) = (Instant::now(), test(others[index].clone()), &others[index]);
            async move {
                if test.await {
                    return (Reply::Success, Some(began.elapsed()));
                }
                other.doubt();
                (Reply::Refusal, None)
            }
        };
        let (hedge, finish) = race(hedge, attempt, std::future::pending()).await;
        let (index, latency) = finish?;
        let latency = latency?;
        // Those that it outran would otherwise be next in line. When all are slow, which ends first is luck.
        let outran = |loser: &&Backend| latency < config.check_patience && loser.standing().works;
        let losers: Vec<_> = hedge.overtaken(index).map(|loser| &*others[loser]).filter(outran).collect();
        self.overtaken(&losers, &others[index]);
        Some((others[index].clone(), latency))
    }
}

/// Behind a floating address each connection may have its own server, and the one with the watches matters most.
pub(super) fn lane(backend: &Backend) -> Lane {
    if backend.watches.load(Relaxed) > 0 && backend.standing().member.hides_others() {
        Lane::Watch
    } else {
        Lane::Lease
    }
}

pub(super) fn stalled() -> Failure {
    Failure::maybe_sent(Cause::Stalled, "its watch cache has not seen the last renewal")
}

fn denied(status: u16) -> Failure {
    Failure::maybe_sent(Cause::Denied, format!("it answers {status} to the client's credentials"))
}
