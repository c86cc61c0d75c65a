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
use crate::health::{Check, CheckId, Event, LinkId, Opening, Order};
use crate::k8s::transport::{Pulse, Route};
use crate::upstream::internal_client::Own;

/// After this much work, requests get the thread. With many backends and little CPU, the next step is due as soon as
/// one ends.
const TURN: Duration = Duration::from_millis(1);

pub struct Driver {
    monitor: Arc<Monitor>,
    own: Arc<Own>,
    config: Live,
    links: BTreeMap<LinkId, Arc<Pulse>>,
    checks: BTreeMap<CheckId, Running>,
    /// Checks, pings, and waits for connections to end. Each tells the monitor what comes of it.
    errands: FuturesUnordered<BoxFuture<'static, Option<LinkId>>>,
}

struct Running {
    check: Check,
    fresh: Option<Arc<Route>>,
    handle: AbortHandle,
}

impl Driver {
    pub fn new(monitor: Arc<Monitor>, own: Arc<Own>, config: Live) -> Self {
        Self { monitor, own, config, links: BTreeMap::new(), checks: BTreeMap::new(), errands: FuturesUnordered::new() }
    }

    pub async fn run(mut self, mut opened: UnboundedReceiver<(Arc<Pulse>, Opening)>) {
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
                        self.monitor.with_core(|core| core.hear(Event::Activity(link.id, link.activity())));
                        self.monitor.with_core(|core| core.hear(Event::Closed(link.id)));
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
            self.links.iter().for_each(|(id, link)| core.hear(Event::Activity(*id, link.activity())));
            core.step()
        });
        orders.into_iter().for_each(|order| _ = self.obey(order));
        wake
    }

    fn admit(&mut self, link: Arc<Pulse>, opening: Opening) {
        self.monitor.with_core(|core| core.hear(Event::Opened(link.id, opening)));
        self.links.insert(link.id, link.clone());
        self.errands.push(async move { link.ended().map(|()| Some(link.id)).await }.boxed());
    }

    fn start(&mut self, errand: impl Future + Send + 'static) {
        self.errands.push(errand.map(|_| None).boxed());
    }

    /// Returns `None` if what the order is about has gone.
    fn obey(&mut self, order: Order) -> Option<()> {
        match order {
            Order::Ping(id) => {
                let (link, monitor) = (self.links.get(&id)?.clone(), self.monitor.clone());
                self.start(async move {
                    if link.ping().await {
                        monitor.tell(Event::Pong(id));
                    }
                });
            }
            Order::Avoid(id, avoided) => self.links.get(&id)?.avoid(avoided),
            Order::Abandon(id) => self.links.get(&id)?.abandon(),
            Order::Close(id) => self.links.get(&id)?.close(),
            Order::Check(id, check) => {
                let fresh = check.fresh.then(|| Arc::new(self.own.route.fresh()));
                let examining = self.examiner(check.address)?.examine(id, check.clone(), fresh.clone());
                let (errand, handle) = abortable(examining);
                self.start(errand);
                self.checks.insert(id, Running { check, fresh, handle });
            }
            Order::Adopt(id) => {
                let Running { check, fresh, .. } = self.checks.get(&id)?;
                self.own.route.adopt(fresh.as_ref()?, check.address, check.lane);
            }
            Order::Forget(id) => self.checks.remove(&id)?.handle.abort(),
            Order::Identify(address) => {
                let identifying = self.examiner(address)?.identify(self.config.load().connect_timeout);
                self.start(identifying);
            }
            Order::Leave(address, leave) => self.monitor.roster.find(address)?.announce(leave),
            Order::Rediscover => {
                self.monitor.list_is_wanted.notify_one();
                self.monitor.names_are_wanted.notify_one();
            }
        }
        Some(())
    }

    fn examiner(&self, address: SocketAddr) -> Option<Examiner> {
        let backend = self.monitor.roster.find(address)?.standing();
        Some(Examiner { monitor: self.monitor.clone(), own: self.own.clone(), backend })
    }
}
