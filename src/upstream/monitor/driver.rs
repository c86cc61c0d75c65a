//! Steps the health core, and carries out its actions. It decides nothing.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{AbortHandle, BoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::handle::Monitor;
use super::prober::BackendProber;
use crate::base::config::Live;
use crate::health::{Check, CheckId, ConnectionId, HealthAction, HealthEvent, Opening};
use crate::k8s::transport::{ConnHandle, Pool};
use crate::upstream::internal_client::InternalClient;

/// After this much work the driver yields to requests. With many backends and little CPU, the next step is due as soon
/// as one ends.
const YIELD_AFTER: Duration = Duration::from_millis(1);

pub struct HealthDriver {
    monitor: Arc<Monitor>,
    internal: Arc<InternalClient>,
    config: Live,
    conns: BTreeMap<ConnectionId, Arc<ConnHandle>>,
    checks: BTreeMap<CheckId, RunningCheck>,
    /// Checks, pings, and waits for connections to end. Only the last kind yields a value: the connection that ended.
    tasks: FuturesUnordered<BoxFuture<'static, Option<ConnectionId>>>,
}

struct RunningCheck {
    check: Check,
    fresh: Option<Arc<Pool>>,
    handle: AbortHandle,
}

impl HealthDriver {
    pub fn new(monitor: Arc<Monitor>, internal: Arc<InternalClient>, config: Live) -> Self {
        Self {
            monitor,
            internal,
            config,
            conns: BTreeMap::new(),
            checks: BTreeMap::new(),
            tasks: FuturesUnordered::new(),
        }
    }

    pub async fn run(mut self, mut opened: UnboundedReceiver<(Arc<ConnHandle>, Opening)>) {
        let mut worked = Duration::ZERO;
        loop {
            let began = Instant::now();
            let wake = self.step();
            worked += began.elapsed();
            if worked >= YIELD_AFTER {
                worked = Duration::ZERO;
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                Some((conn, opening)) = opened.recv() => self.track_connection(conn, opening),
                Some(ended) = self.tasks.next() => {
                    if let Some(conn) = ended.and_then(|id| self.conns.remove(&id)) {
                        self.monitor.with_core(|core| core.handle_event(HealthEvent::Activity(conn.id, conn.activity())));
                        self.monitor.with_core(|core| core.handle_event(HealthEvent::Closed(conn.id)));
                    }
                }
                () = self.monitor.wake.notified() => {}
                () = sleep_until(wake) => {}
            }
        }
    }

    fn step(&mut self) -> Instant {
        // This step serves whoever has asked for one so far.
        self.monitor.wake.notified().now_or_never();
        let (actions, wake) = self.monitor.with_core(|core| {
            for (id, conn) in &self.conns {
                core.handle_event(HealthEvent::Activity(*id, conn.activity()));
            }
            core.step()
        });
        for action in actions {
            self.apply(action);
        }
        wake
    }

    fn track_connection(&mut self, conn: Arc<ConnHandle>, opening: Opening) {
        self.monitor.with_core(|core| core.handle_event(HealthEvent::Opened(conn.id, opening)));
        self.conns.insert(conn.id, conn.clone());
        self.tasks.push(async move { conn.ended().map(|()| Some(conn.id)).await }.boxed());
    }

    fn start(&mut self, task: impl Future + Send + 'static) {
        self.tasks.push(task.map(|_| None).boxed());
    }

    /// Returns `None` if the connection, check or backend that the action names is gone.
    fn apply(&mut self, action: HealthAction) -> Option<()> {
        match action {
            HealthAction::Ping(id) => {
                let conn = self.conns.get(&id)?.clone();
                let monitor = self.monitor.clone();
                self.start(async move {
                    if conn.ping().await {
                        monitor.send(HealthEvent::Pong(id));
                    }
                });
            }
            HealthAction::Avoid(id, avoided) => self.conns.get(&id)?.avoid(avoided),
            HealthAction::Abandon(id) => self.conns.get(&id)?.abandon(),
            HealthAction::Close(id) => self.conns.get(&id)?.close(),
            HealthAction::Check(id, check) => {
                let fresh = check.fresh.then(|| Arc::new(self.internal.pool.fresh()));
                let checking = self.prober(check.address)?.run_check(id, check.clone(), fresh.clone());
                let (task, handle) = abortable(checking);
                self.start(task);
                self.checks.insert(id, RunningCheck { check, fresh, handle });
            }
            HealthAction::Adopt(id) => {
                let RunningCheck { check, fresh, .. } = self.checks.get(&id)?;
                let take = if check.on.is_some() { Pool::add } else { Pool::adopt };
                take(&self.internal.pool, fresh.as_ref()?, check.address, check.lane);
            }
            HealthAction::Forget(id) => self.checks.remove(&id)?.handle.abort(),
            HealthAction::Identify(address) => {
                let identifying = self.prober(address)?.identify(self.config.load().connect_timeout);
                self.start(identifying);
            }
            HealthAction::FetchLarge(address) => {
                let fetching = self.prober(address)?.fetch_large(self.config.load().connect_timeout);
                self.start(fetching);
            }
            HealthAction::Leave(address, leave) => self.monitor.snapshot.find(address)?.announce(leave),
            HealthAction::Rediscover => {
                self.monitor.refresh_list.notify_one();
                self.monitor.refresh_names.notify_one();
            }
        }
        Some(())
    }

    fn prober(&self, address: SocketAddr) -> Option<BackendProber> {
        let backend = self.monitor.snapshot.find(address)?.assessment();
        Some(BackendProber { monitor: self.monitor.clone(), internal: self.internal.clone(), backend })
    }
}
