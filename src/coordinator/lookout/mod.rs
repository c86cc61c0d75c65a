//! Checks every API server often, so that thousands of nodes need not, and tells them which one to look at.
//!
//! The [`judge`] decides. This file carries out its orders, each on the [`line`] to one server: reads and writes of
//! the [`beacon`], and suspicions for the [`board`].

mod detector;
mod probe_lease;
mod publish;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::stream::{FuturesUnordered, StreamExt};
use kube::Client;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use self::detector::{Check, Event, Judge, Order, Outcome, TICK};
use crate::base::terminal::plain;
use crate::k8s::client::{ApiClient, ApiError, within};
use crate::k8s::credentials::{Credentials, Reloader};
use crate::k8s::objects;
use crate::policy::server_list;

/// Between calls of [`Lookout::review`].
pub const ROUND: Duration = Duration::from_secs(5);
const SERVERS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
/// Under the 3 s that a server waits for its cache, after which it logs an error.
const REQUEST_LIMIT: Duration = Duration::from_secs(2);

pub struct Lookout {
    /// Goes to whichever server works.
    cluster: Client,
    reloader: Arc<Reloader>,
    judge: RefCell<Judge>,
    /// Each with the credentials that it was opened with.
    lines: RefCell<HashMap<SocketAddr, (Arc<Credentials>, ApiClient)>>,
}

impl Lookout {
    pub fn new(cluster: Client, reloader: Arc<Reloader>) -> Self {
        Self { cluster, reloader, judge: RefCell::default(), lines: RefCell::default() }
    }

    /// The unhurried part: makes sure of its rights, learns which servers there are, and withdraws suspicions.
    pub async fn review(&self) -> anyhow::Result<()> {
        self.reloader.reload().await;
        if let Err(error) = probe_lease::write(&self.cluster).await {
            if objects::is_forbidden(&error) {
                self.judge.borrow_mut().stand_down();
            }
            return Err(error);
        }
        let list = ApiClient::from(self.cluster.clone()).get_body(SERVERS).await;
        let list = list.context("cannot read the list of API servers")?;
        let servers = server_list::parse(&list).context("the list of API servers is not JSON")?;
        self.enlist(&servers);
        publish::withdraw(&self.cluster, |address| self.judge.borrow().is_cleared(address)).await
    }

    fn enlist(&self, servers: &[SocketAddr]) {
        let mut judge = self.judge.borrow_mut();
        let before = judge.server_count();
        judge.list(servers, Instant::now());
        match judge.server_count() {
            count if count == before => {}
            0 | 1 => tracing::info!("the lookout rests, since the cluster lists no second API server"),
            count => tracing::info!("keeping a lookout over {count} API servers"),
        }
    }

    /// Checks the servers that [`Self::review`] has found. Never returns.
    pub async fn watch(&self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut under_way = FuturesUnordered::new();
        loop {
            let event = tokio::select! {
                // After a pause of our own, answers that have waited count before any new check does.
                biased;
                Some(event) = under_way.next() => event,
                _ = ticks.tick() => {
                    self.close_stale_lines();
                    Some(Event::Tick)
                }
            };
            let Some(event) = event else { continue };
            let orders = self.judge.borrow_mut().observe(event, Instant::now());
            under_way.extend(orders.into_iter().map(|order| self.carry_out(order)));
        }
    }

    async fn carry_out(&self, order: Order) -> Option<Event> {
        match order {
            Order::Check(address, check) => {
                let outcome = self.check(address, &check).await;
                Some(Event::Checked(address, check, outcome))
            }
            Order::Beat { through } => {
                let written = within(REQUEST_LIMIT, probe_lease::write(self.line(through).kube())).await;
                Some(Event::Beaten(written.ok()))
            }
            Order::Publish { suspect, check, through } => {
                let Err(error) = self.publish(suspect, &check, through).await else { return None };
                tracing::warn!("cannot tell the nodes to check {suspect}: {}", plain(&format!("{error:#}")));
                Some(Event::Unpublished(suspect, check))
            }
        }
    }

    async fn check(&self, address: SocketAddr, check: &Check) -> Outcome {
        let outcome = match within(REQUEST_LIMIT, probe_lease::read(&self.line(address), check)).await {
            Ok(outcome) => return outcome,
            // A stalled cache is no reason to redial: the storage checks show whether the connection works.
            Err(ApiError::TimedOut(_)) if *check != Check::Storage => return Outcome::Failed,
            Err(ApiError::TimedOut(_)) => Outcome::Failed,
            Err(_) => Outcome::Moot,
        };
        self.lines.borrow_mut().remove(&address);
        outcome
    }

    async fn publish(&self, suspect: SocketAddr, check: &Check, through: SocketAddr) -> anyhow::Result<()> {
        let (lease_version, trouble) = match check {
            Check::Storage => (None, "does not answer from etcd"),
            Check::Cache(version) => (Some(version.as_str()), "has a watch cache that stands still"),
        };
        let raised = timeout(REQUEST_LIMIT, publish::raise(self.line(through).kube(), suspect, lease_version)).await;
        raised.map_err(|_| anyhow!("{through} did not answer within {REQUEST_LIMIT:?}"))??;
        tracing::warn!("{suspect} {trouble}, while {through} works; told the nodes to check it");
        Ok(())
    }

    fn line(&self, address: SocketAddr) -> ApiClient {
        let open = || {
            let credentials = self.reloader.current();
            (credentials.clone(), ApiClient::connect_lazily(credentials, address))
        };
        self.lines.borrow_mut().entry(address).or_insert_with(open).1.clone()
    }

    fn close_stale_lines(&self) {
        let judge = self.judge.borrow();
        let current = self.reloader.current();
        self.lines.borrow_mut().retain(|address, (used, _)| judge.watches(*address) && Arc::ptr_eq(used, &current));
    }
}
