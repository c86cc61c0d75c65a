//! Steps the core, and carries out its orders. It decides nothing.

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
use super::prober::Examiner;
use crate::base::config::Live;
use crate::health::{Action, Check, CheckId, ConnectionId, HealthEvent, Opening};
use crate::k8s::transport::{ConnHandle, Pool};
use crate::upstream::internal_client::InternalClient;

/// After this much work, requests get the thread. With many backends and little CPU, the next step is due as soon as
/// one ends.
const TURN: Duration = Duration::from_millis(1);

pub struct Driver {
    monitor: Arc<Monitor>,
    own: Arc<InternalClient>,
    config: Live,
    links: BTreeMap<ConnectionId, Arc<ConnHandle>>,
    checks: BTreeMap<CheckId, Running>,
    /// Checks, pings, and waits for connections to end. Each tells the monitor what comes of it.
    errands: FuturesUnordered<BoxFuture<'static, Option<ConnectionId>>>,
}

struct Running {
    check: Check,
    fresh: Option<Arc<Pool>>,
    handle: AbortHandle,
}

impl Driver {
    pub fn new(monitor: Arc<Monitor>, own: Arc<InternalClient>, config: Live) -> Self {
        Self { monitor, own, config, links: BTreeMap::new(), checks: BTreeMap::new(), errands: FuturesUnordered::new() }
    }

    pub async fn run(mut self, mut opened: UnboundedReceiver<(Arc<ConnHandle>, Opening)>) {
        let mut worked = Duration::ZERO;
        loop {
            let began = Instant::now();
            let wake = self.step();
            worked += began.elapsed();
            if worked >= TURN {
                worked = Duration::ZERO;
                tokio::task::yield_now().await;
            }
            tokio::select! {
                biased;
                Some((link, opening)) = opened.recv() => self.admit(link, opening),
                Some(ended) = self.errands.next() => {
                    if let Some(link) = ended.and_then(|id| self.links.remove(&id)) {
                        self.monitor.with_core(|core| core.hear(HealthEvent::Activity(link.id, link.activity())));
                        self.monitor.with_core(|core| core.hear(HealthEvent::Closed(link.id)));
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
        let (orders, wake) = self.monitor.with_core(|core| {
            self.links.iter().for_each(|(id, link)| core.hear(HealthEvent::Activity(*id, link.activity())));
            core.step()
        });
        orders.into_iter().for_each(|order| _ = self.obey(order));
        wake
    }

    fn admit(&mut self, link: Arc<ConnHandle>, opening: Opening) {
        self.monitor.with_core(|core| core.hear(HealthEvent::Opened(link.id, opening)));
        self.links.insert(link.id, link.clone());
        self.errands.push(async move { link.ended().map(|()| Some(link.id)).await }.boxed());
    }

    fn start(&mut self, errand: impl Future + Send + 'static) {
        self.errands.push(errand.map(|_| None).boxed());
    }

    /// Returns `None` if what the order is about has gone.
    fn obey(&mut self, order: Action) -> Option<()> {
        match order {
            Action::Ping(id) => {
                let link = self.links.get(&id)?.clone();
                let monitor = self.monitor.clone();
                self.start(async move {
                    if link.ping().await {
                        monitor.tell(HealthEvent::Pong(id));
                    }
                });
            }
            Action::Avoid(id, avoided) => self.links.get(&id)?.avoid(avoided),
            Action::Abandon(id) => self.links.get(&id)?.abandon(),
            Action::Close(id) => self.links.get(&id)?.close(),
            Action::Check(id, check) => {
                let fresh = check.fresh.then(|| Arc::new(self.own.route.fresh()));
                let examining = self.examiner(check.address)?.examine(id, check.clone(), fresh.clone());
                let (errand, handle) = abortable(examining);
                self.start(errand);
                self.checks.insert(id, Running { check, fresh, handle });
            }
            Action::Adopt(id) => {
                let Running { check, fresh, .. } = self.checks.get(&id)?;
                self.own.route.adopt(fresh.as_ref()?, check.address, check.lane);
            }
            Action::Forget(id) => self.checks.remove(&id)?.handle.abort(),
            Action::Identify(address) => {
                let identifying = self.examiner(address)?.identify(self.config.load().connect_timeout);
                self.start(identifying);
            }
            Action::Leave(address, leave) => self.monitor.snapshot.find(address)?.announce(leave),
            Action::Rediscover => {
                self.monitor.list_is_wanted.notify_one();
                self.monitor.names_are_wanted.notify_one();
            }
        }
        Some(())
    }

    fn examiner(&self, address: SocketAddr) -> Option<Examiner> {
        let backend = self.monitor.snapshot.find(address)?.standing();
        Some(Examiner { monitor: self.monitor.clone(), own: self.own.clone(), backend })
    }
}
