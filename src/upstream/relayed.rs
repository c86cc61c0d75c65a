//! A connection that is relayed unopened: to which backend it goes, and when it must leave.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, sleep_until};

use super::backend::LeaveSignals;
use super::monitor::Monitor;
use crate::base::config::{Config, Live};
use crate::base::network::{Io, Network};
use crate::base::splice::{self, Splice};
use crate::health::assessment::Awaited;
use crate::health::state::Cause;
use crate::health::{HealthEvent, Leave, Opening};
use crate::k8s::transport::{ConnHandle, Metered};
use crate::policy::classify::Lane;

/// How long a connection to a failed backend may wait for an idle moment in which to close. It is short: the wait
/// spares only a watch that has just opened, and no watch gets events meanwhile.
const FAILED_IDLE_WAIT: Duration = Duration::from_millis(300);
/// How long a connection to a drained backend may wait for an idle moment. The backend still works, so waiting is free.
const DRAINED_IDLE_WAIT: Duration = Duration::from_secs(5);

pub struct Relayer {
    pub(super) monitor: Arc<Monitor>,
    pub(super) network: Arc<dyn Network>,
    pub(super) config: Live,
    pub(super) opened: UnboundedSender<(Arc<ConnHandle>, Opening)>,
}

/// Says when a relayed connection must end.
pub struct RelaySession {
    pub backend: SocketAddr,
    monitor: Arc<Monitor>,
    leave_signals: Arc<LeaveSignals>,
    conn: Arc<ConnHandle>,
    began: Instant,
    config: Arc<Config>,
}

#[derive(Clone, Copy)]
pub enum RelayCloseReason {
    Failed,
    Drained,
}

impl Relayer {
    /// Connects to the best backend that accepts a connection.
    pub async fn connect(&self) -> Option<(impl Io + use<>, RelaySession)> {
        let config = self.config.load_full();
        let ranking = self.monitor.snapshot.ranking();
        let plan: Vec<_> = ranking
            .iter()
            .filter(|backend| !backend.assessment().is_barred() && backend.assessment().awaited == Awaited::Always)
            .map(|backend| (backend.address, backend.subscribe()))
            .collect();
        let addresses: Vec<_> = plan.iter().map(|(address, _)| *address).collect();
        let dialled = splice::dial(&*self.network, &addresses, config.check_patience).await;
        let passed_over =
            addresses.iter().take_while(|address| dialled.as_ref().is_none_or(|(winner, _)| winner != *address));
        for address in passed_over {
            self.monitor.send(HealthEvent::CheckRequested(*address));
        }
        let (address, io) = dialled?;
        let leave_signals = plan.into_iter().find(|(known, _)| *known == address)?.1;
        // The core then watches this backend as closely as one that carries watches.
        let conn = ConnHandle::new();
        _ = self
            .opened
            .send((conn.clone(), Opening { address, lane: Lane::Tunnel, own: false, pooled: false, round_trip: None }));
        Some((
            Metered::new(io, conn.clone()),
            RelaySession {
                backend: address,
                monitor: self.monitor.clone(),
                leave_signals,
                conn,
                began: Instant::now(),
                config,
            },
        ))
    }
}

impl RelaySession {
    /// Returns at the moment at which to close it. client-go then resumes its watches on a new connection.
    pub async fn ends(&self, splice: &Splice<'_>) -> RelayCloseReason {
        let failed = async {
            self.fails().await;
            tokio::select! {
                biased;
                () = self.wait_until_idle(splice, FAILED_IDLE_WAIT) => {}
                () = self.leave_signals.wait(Leave::Severed) => {}
                () = self.until_hopeless(splice) => {}
            }
        };
        let drained = async {
            self.leave_signals.wait(Leave::Gradually).await;
            sleep(self.config.drain_spread.mul_f64(fastrand::f64())).await;
            self.wait_until_idle(splice, DRAINED_IDLE_WAIT).await;
        };
        tokio::select! { biased; () = failed => {}, () = drained => {} }
        // A failure starts both waits, and either may see the idle moment first.
        if self.fails().now_or_never().is_some() { RelayCloseReason::Failed } else { RelayCloseReason::Drained }
    }

    async fn fails(&self) {
        tokio::select! { biased; () = self.leave_signals.wait(Leave::Now) => {}, () = self.conn.abandoned() => {} }
    }

    /// Returns when a proxy that is stopping should close the connection. Its other requests get time to finish too.
    pub async fn idle_for_shutdown(&self, splice: &Splice<'_>) {
        tokio::join!(sleep_until(self.began + self.config.watch_min_age), splice.lull(self.config.watch_min_age));
        splice.heard().await;
    }

    /// A caller that waits is waited for. `limit` only bounds the wait for a pause between prompt requests.
    async fn wait_until_idle(&self, splice: &Splice<'_>, limit: Duration) {
        // client-go lists again after a watch that ends very young, as every watch on a young connection would.
        sleep_until(self.began + self.config.watch_min_age).await;
        splice.answered().await;
        splice.lull(limit).await;
        splice.answered().await;
    }

    /// Returns once a caller that waits may be cut: on the evidence that the proxy needs to cut a write of its own.
    async fn until_hopeless(&self, splice: &Splice<'_>) {
        let timing = self.monitor.timing();
        // Behind one address, only this connection is known to have led to a failed server, and only at that time.
        let suspect_until = self.conn.abandoned().now_or_never().map(|()| Instant::now() + timing.suspicion_lasts());
        let mut failing_since = None;
        loop {
            let now = Instant::now();
            let has_failed = Some(now) < suspect_until || self.monitor.has_failed_alone(self.backend);
            failing_since = has_failed.then(|| failing_since.unwrap_or(now));
            let (silence, witnessed) = self.monitor.cut_after(self.backend);
            // A server whose cache stands still takes writes as ever, however slow they are.
            let takes_writes = self
                .monitor
                .snapshot
                .find(self.backend)
                .is_some_and(|backend| backend.assessment().cause == Some(Cause::Stalled));
            match failing_since.map(|since| now - since) {
                Some(lasted) if lasted >= timing.relay_is_cut() => return,
                Some(lasted) if lasted >= witnessed && splice.silence() >= silence && !takes_writes => return,
                _ => sleep(self.config.check_patience / 10).await,
            }
        }
    }
}
