//! The one dispatch of a request: hedge it, forward it, or forward it and follow the watch that it opens.
//!
//! The proxy, leasegate's own API client and the simulation all call this service.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Response, header};
use http_body_util::Either;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::attempt::{Answer, Call, DispatchMode};
use super::failover::Unanswered;
use super::forward::ForwardedRequest;
use super::hedged::HedgedRequest;
use super::read::ReadBody;
use super::watch::WatchBody;
use crate::base::config::{Config, Live};
use crate::health::HealthEvent;
use crate::health::assessment::Assessment;
use crate::health::state::BackendState;
use crate::k8s::transport::Download;
use crate::policy::classify::{Class, Classified};
use crate::policy::delay::HedgeDelay;
use crate::policy::lease_hedge::LeaseTiming;
use crate::policy::reply::Reply;
use crate::policy::skew::{Minor, Needs, PassedOver};
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;

/// How long a request waits for a backend that it may use: for a name to resolve, or a server to tell its version.
const USABLE_BACKEND_WAIT: Duration = Duration::from_secs(3);

pub type ResponseBody = Either<Download, Either<ReadBody, WatchBody>>;
type Dispatched = Result<Response<ResponseBody>, Unanswered>;

/// `&Router` is a [`tower::Service`] that is always ready.
pub struct Router {
    monitor: Arc<Monitor>,
    internal: Arc<InternalClient>,
    config: Live,
    /// Overrides what the client's requests say.
    client_version: Option<Minor>,
    /// Ends every watch.
    stopping: CancellationToken,
    delay: Mutex<HedgeDelay>,
    /// Storage has not answered the client's last lease request.
    in_outage: AtomicBool,
}

impl<'a> tower::Service<Call<'a>> for &'a Router {
    type Response = Response<ResponseBody>;
    type Error = Unanswered;
    type Future = BoxFuture<'a, Dispatched>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Unanswered>> {
        Poll::Ready(Ok(()))
    }

    /// Each branch is boxed by itself, so that a request allocates only the state that its own path needs.
    fn call(&mut self, call: Call<'a>) -> Self::Future {
        let config = self.config.load();
        let class = call.kind.class;
        let deadline = match call.mode {
            DispatchMode::ByClass => {
                class.handling().has_deadline.then(|| class_deadline(call.kind, &config, call.arrived))
            }
            DispatchMode::Unhedged => Some(call.arrived + config.request_deadline),
        };
        match (class, call.mode, deadline) {
            (Class::Lease, DispatchMode::ByClass, Some(deadline)) => Box::pin(self.hedge(call, deadline)),
            (Class::Upgrade, ..) => Box::pin(self.upgrade(call, deadline)),
            _ => Box::pin(self.forward(call, deadline)),
        }
    }
}

/// When a request that `arrived` then must have its response headers, if its class has a deadline.
pub fn class_deadline(kind: &Classified, config: &Config, arrived: Instant) -> Instant {
    let limit = match (kind.class, kind.timeout) {
        // On a watch, `timeout` is how long it may stay open.
        (Class::Watch, Some(asked)) => asked.min(config.request_deadline),
        (_, Some(asked)) => asked,
        (Class::Lease, None) => config.lease_deadline,
        (_, None) => config.request_deadline,
    };
    arrived + limit
}

impl Router {
    pub(in crate::upstream) fn new(
        monitor: Arc<Monitor>,
        internal: Arc<InternalClient>,
        config: Live,
        client_version: Option<Minor>,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            monitor,
            internal,
            config,
            client_version,
            stopping,
            delay: Mutex::default(),
            in_outage: AtomicBool::new(false),
        }
    }

    /// A Lease GET or PUT, whose body is whole. It is sent to further backends until one answers.
    async fn hedge(&self, call: Call<'_>, deadline: Instant) -> Dispatched {
        self.prepare(&call).await;
        let config = self.config.load_full();
        let learnt = *self.delay.lock();
        let budget = deadline - Instant::now();
        let timing = LeaseTiming {
            delay: learnt.get(config.hedge_delay_min, budget),
            spacing: learnt.spacing(config.hedge_delay_min, budget),
            patience: config.check_patience,
            deadline,
        };
        // It stays set unless storage answers, so that a request whose caller leaves counts too.
        let was_in_outage = !call.stranger && self.in_outage.swap(true, Relaxed);
        let (response, latency) = HedgedRequest::new(&self.monitor, &self.internal, &call)?.run(timing).await?;
        if !call.stranger && matches!(Reply::of(response.status()), Reply::Success | Reply::Conflict) {
            self.in_outage.store(false, Relaxed);
            // The first answer after an outage has waited for its end, which says nothing of storage's pace.
            if !was_in_outage {
                self.delay.lock().observe(latency, Instant::now());
            }
        }
        Ok(response.map(|body| Either::Left(body.into())))
    }

    /// Sends it to one backend, and to the next if that is safe. A watch that opens is followed until it ends.
    async fn forward(&self, call: Call<'_>, deadline: Option<Instant>) -> Dispatched {
        let class = call.kind.class;
        let stranger = call.stranger;
        self.prepare(&call).await;
        let answer = ForwardedRequest::new(&self.monitor, self.config.load_full(), call).run(deadline).await?;
        if class == Class::Read && !stranger {
            let follow = |body| ReadBody::new(body, answer.backend.address, self.monitor.clone());
            return Ok(answer.response.map(|body| Either::Right(Either::Left(follow(body)))));
        }
        if !(class == Class::Watch && answer.response.status().is_success()) {
            return Ok(answer.response.map(Either::Left));
        }
        let mut response = WatchBody::new(answer, &self.config.load(), self.stopping.clone());
        // It may be ended early, and that must not look like a body that broke off.
        response.headers_mut().remove(header::CONTENT_LENGTH);
        Ok(response.map(|body| Either::Right(Either::Right(body))))
    }

    /// Forwards it on a connection of its own. The response's extensions hold the backend's `Arc<LeaveSignals>`, which
    /// say when the upgraded connection must be closed.
    async fn upgrade(&self, call: Call<'_>, deadline: Option<Instant>) -> Dispatched {
        let pool = call.pool.fresh();
        let call = Call { pool: &pool, ..call };
        self.prepare(&call).await;
        let Answer { mut response, leave_signals, .. } =
            ForwardedRequest::new(&self.monitor, self.config.load_full(), call).run(deadline).await?;
        response.extensions_mut().insert(leave_signals);
        Ok(response.map(Either::Left))
    }

    /// Learns what the request says about the client before it is routed, so that its first one is safe too.
    async fn prepare(&self, call: &Call<'_>) {
        let agent = call.head.headers.get(header::USER_AGENT).filter(|_| !call.stranger);
        if let Some(stated) = agent.and_then(|agent| Needs::of_agent(agent.to_str().ok()?)) {
            let known = self.monitor.needs();
            let version = self.client_version.or(stated.version).or(known.version);
            let needs = Needs { version, strict: known.strict || stated.strict };
            if needs != known {
                self.monitor.send(HealthEvent::ClientNeeds(needs));
            }
        }
        let snapshot = &self.monitor.snapshot;
        let can_go = || {
            let ranking = snapshot.ranking();
            let is_usable =
                |assessment: &Assessment| !assessment.is_barred() && assessment.state != BackendState::Failed;
            let may_soon_be = |assessment: &Assessment| {
                assessment.passed_over == Some(PassedOver::Unknown) && assessment.state != BackendState::Failed
            };
            ranking.iter().any(|backend| is_usable(&backend.assessment()))
                || !(ranking.is_empty() || ranking.iter().any(|backend| may_soon_be(&backend.assessment())))
        };
        if !can_go() {
            Box::pin(snapshot.wait_until(USABLE_BACKEND_WAIT, can_go)).await;
        }
    }
}
