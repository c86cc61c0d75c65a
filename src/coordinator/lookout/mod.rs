//! Checks every API server often, so that thousands of nodes need not, and tells them which one to look at.
//!
//! The [`detector`] decides. This file applies its actions, each on a connection to one server: reads and writes of
//! the [`probe_lease`], and suspicions to [`publish`].

pub mod detector;
mod probe_lease;
mod publish;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::stream::{FuturesUnordered, StreamExt};
use kube::Client;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use self::detector::{Detector, LookoutAction, LookoutCheck, LookoutEvent, LookoutOutcome, RESOURCES, TICK};
use crate::base::terminal::plain;
use crate::k8s::client::{ApiClient, ApiError, within};
use crate::k8s::credentials::{Credentials, Reloader};
use crate::k8s::objects;
use crate::policy::server_list;

/// The time between calls of [`Lookout::refresh`].
pub const ROUND_INTERVAL: Duration = Duration::from_secs(5);
const ENDPOINTS_PATH: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
/// Under the 3 s that a server waits for its cache, after which it logs an error.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Lookout {
    /// Fails over to whichever server works.
    cluster: Client,
    reloader: Arc<Reloader>,
    detector: RefCell<Detector>,
    /// One connection to each server, with the credentials that it was opened with. These never fail over.
    clients: RefCell<HashMap<SocketAddr, (Arc<Credentials>, ApiClient)>>,
}

impl Lookout {
    pub fn new(cluster: Client, reloader: Arc<Reloader>) -> Self {
        Self { cluster, reloader, detector: RefCell::default(), clients: RefCell::default() }
    }

    /// The slow, periodic work: confirms its rights, learns which servers there are, withdraws suspicions, and
    /// reports the servers that pass.
    pub async fn refresh(&self) -> anyhow::Result<()> {
        self.reloader.reload().await;
        if let Err(error) = probe_lease::write(&self.cluster).await {
            if objects::is_forbidden(&error) {
                self.detector.borrow_mut().forget_servers();
            }
            return Err(error);
        }
        let list = ApiClient::from(self.cluster.clone()).get_body(ENDPOINTS_PATH).await;
        let list = list.context("cannot read the list of API servers")?;
        let servers = server_list::parse(&list).context("the list of API servers is not JSON")?;
        self.update_servers(&servers);
        publish::withdraw(&self.cluster, |address| self.detector.borrow().is_cleared(address)).await?;
        publish::report(&self.cluster, || self.detector.borrow().passing(Instant::now())).await
    }

    pub fn health(&self) -> BTreeMap<SocketAddr, bool> {
        self.detector.borrow().health(Instant::now())
    }

    fn update_servers(&self, servers: &[SocketAddr]) {
        let mut detector = self.detector.borrow_mut();
        let before = detector.server_count();
        detector.list(servers, Instant::now());
        match detector.server_count() {
            count if count == before => {}
            0 | 1 => tracing::info!("the lookout rests, since the cluster lists no second API server"),
            count => tracing::info!("keeping a lookout over {count} API servers"),
        }
    }

    /// Checks the servers that [`Self::refresh`] has found. Never returns.
    pub async fn watch(&self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut in_flight = FuturesUnordered::new();
        loop {
            let event = tokio::select! {
                // After a pause of our own, answers that have waited count before any new check does.
                biased;
                Some(event) = in_flight.next() => event,
                _ = ticks.tick() => {
                    self.close_stale_clients();
                    Some(LookoutEvent::Tick)
                }
            };
            let Some(event) = event else { continue };
            let actions = self.detector.borrow_mut().handle_event(event, Instant::now());
            in_flight.extend(actions.into_iter().map(|action| self.apply(action)));
        }
    }

    async fn apply(&self, action: LookoutAction) -> Option<LookoutEvent> {
        match action {
            LookoutAction::Check(address, check) => {
                let outcome = self.check(address, &check).await;
                Some(LookoutEvent::Checked(address, check, outcome))
            }
            LookoutAction::WriteLease { through } => {
                let written = within(REQUEST_TIMEOUT, probe_lease::write(self.client_for(through).kube())).await;
                Some(LookoutEvent::LeaseWritten(written.ok()))
            }
            LookoutAction::Publish { suspect, check, through } => {
                let Err(error) = self.publish(suspect, &check, through).await else { return None };
                tracing::warn!("cannot tell the nodes to check {suspect}: {}", plain(&format!("{error:#}")));
                Some(LookoutEvent::PublishFailed(suspect, check))
            }
        }
    }

    async fn check(&self, address: SocketAddr, check: &LookoutCheck) -> LookoutOutcome {
        let outcome = match within(REQUEST_TIMEOUT, probe_lease::read(&self.client_for(address), check)).await {
            Ok(outcome) => return outcome,
            // A stalled cache is no reason to redial: the storage checks show whether the connection works.
            Err(ApiError::TimedOut(_)) if *check != LookoutCheck::Storage => return LookoutOutcome::Failed,
            Err(ApiError::TimedOut(_)) => LookoutOutcome::Failed,
            Err(_) => LookoutOutcome::Inconclusive,
        };
        self.clients.borrow_mut().remove(&address);
        outcome
    }

    async fn publish(&self, suspect: SocketAddr, check: &LookoutCheck, through: SocketAddr) -> anyhow::Result<()> {
        let trouble = match check {
            LookoutCheck::Storage => "does not answer from etcd".into(),
            LookoutCheck::Cache(_) => "has a watch cache that stands still".into(),
            LookoutCheck::Resource(index) => format!("has a cache of {} that stands still", RESOURCES[*index].0),
        };
        let raised = timeout(REQUEST_TIMEOUT, publish::raise(self.client_for(through).kube(), suspect, check)).await;
        raised.map_err(|_| anyhow!("{through} did not answer within {REQUEST_TIMEOUT:?}"))??;
        tracing::warn!("{suspect} {trouble}, while {through} works; told the nodes to check it");
        Ok(())
    }

    fn client_for(&self, address: SocketAddr) -> ApiClient {
        let open = || {
            let credentials = self.reloader.current();
            (credentials.clone(), ApiClient::connect_lazily(credentials, address))
        };
        self.clients.borrow_mut().entry(address).or_insert_with(open).1.clone()
    }

    fn close_stale_clients(&self) {
        let detector = self.detector.borrow();
        let current = self.reloader.current();
        self.clients
            .borrow_mut()
            .retain(|address, (used, _)| detector.watches(*address) && Arc::ptr_eq(used, &current));
    }
}
