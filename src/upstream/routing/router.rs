//! The way in for every request.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, header};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::attempt::{Answer, Call};
use super::failover::Unanswered;
use super::forward::Forwarding;
use super::hedged::HedgedRequest;
use super::watch::WatchBody;
use crate::base::config::Live;
use crate::health::HealthEvent;
use crate::health::rank::Assessment;
use crate::health::state::BackendState;
use crate::policy::delay::HedgeDelay;
use crate::policy::reply::Reply;
use crate::policy::skew::{Minor, Needs, PassedOver};
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;

/// How long a request waits for a backend that it may use: for a name to resolve, or a server to tell its version.
const FIRST_BACKEND: Duration = Duration::from_secs(3);

pub struct Router {
    monitor: Arc<Monitor>,
    own: Arc<InternalClient>,
    config: Live,
    /// Overrides what the client's requests say.
    client_version: Option<Minor>,
    /// Ends every watch.
    stopping: CancellationToken,
    delay: Mutex<HedgeDelay>,
    /// Storage has not answered the client's last lease request.
    in_outage: AtomicBool,
}

impl Router {
    pub(in crate::upstream) fn new(
        monitor: Arc<Monitor>,
        own: Arc<InternalClient>,
        config: Live,
        client_version: Option<Minor>,
        stopping: CancellationToken,
    ) -> Self {
        Self {
            monitor,
            own,
            config,
            client_version,
            stopping,
            delay: Mutex::default(),
            in_outage: AtomicBool::new(false),
        }
    }

    /// A Lease GET or PUT, whose body is whole. It is sent to further backends until one answers.
    pub async fn hedge(&self, call: Call<'_>) -> Result<Response<Bytes>, Unanswered> {
        self.prepare(&call).await;
        let config = self.config.load_full();
        let deadline = call.deadline.unwrap_or_else(|| Instant::now() + config.lease_deadline);
        let learnt = *self.delay.lock();
        let budget = deadline - Instant::now();
        let delays = (learnt.get(config.hedge_delay_min, budget), learnt.spacing(config.hedge_delay_min, budget));
        // It stays set unless storage answers, so that a request whose caller leaves counts too.
        let was_in_outage = !call.stranger && self.in_outage.swap(true, Relaxed);
        let won = HedgedRequest::new(&self.monitor, &self.own, &config, &call, delays, deadline)?.run().await?;
        let reply = Reply::of(won.response.status(), won.response.headers());
        if !call.stranger && matches!(reply, Reply::Success | Reply::Conflict) {
            self.in_outage.store(false, Relaxed);
            // The first answer after an outage has waited for its end, which says nothing of storage's pace.
            if !was_in_outage {
                self.delay.lock().observe(won.latency, Instant::now());
            }
        }
        if !call.stranger && reply == Reply::Success && call.head.method == Method::PUT && !call.kind.dry_run {
            self.monitor.renewed(won.backend, call.head.path.clone(), won.response.body().clone());
        }
        Ok(won.response)
    }

    /// Any other request: to one backend, and to the next if that is safe.
    pub async fn forward(&self, call: Call<'_>) -> Result<Answer, Unanswered> {
        self.prepare(&call).await;
        Forwarding::new(&self.monitor, self.config.load_full(), call).run().await
    }

    /// Takes over a watch that has opened.
    pub fn follow(&self, answer: Answer) -> Response<WatchBody> {
        WatchBody::new(answer, &self.config.load(), self.stopping.clone())
    }

    /// Learns what the request says about the client before it is routed, so that its first one is safe too.
    async fn prepare(&self, call: &Call<'_>) {
        let agent = call.head.headers.get(header::USER_AGENT).filter(|_| !call.stranger);
        if let Some(said) = agent.and_then(|agent| Needs::of_agent(agent.to_str().ok()?)) {
            let known = self.monitor.needs();
            let version = self.client_version.or(said.version).or(known.version);
            let needs = Needs { version, strict: known.strict || said.strict };
            if needs != known {
                self.monitor.tell(HealthEvent::Introduced(needs));
            }
        }
        let snapshot = &self.monitor.snapshot;
        let can_go = || {
            let ranking = snapshot.ranking();
            let is_usable = |it: &Assessment| !it.is_barred() && it.state != BackendState::Failed;
            let may_soon_be =
                |it: &Assessment| it.passed_over == Some(PassedOver::Unknown) && it.state != BackendState::Failed;
            ranking.iter().any(|backend| is_usable(&backend.standing()))
                || !(ranking.is_empty() || ranking.iter().any(|backend| may_soon_be(&backend.standing())))
        };
        if !can_go() {
            Box::pin(snapshot.wait_until(FIRST_BACKEND, can_go)).await;
        }
    }
}
