//! Watches the real Leases of two cohorts of nodes.
//!
//! A watch can stall with no sign of it. So when it is quiet a consistent list checks it, and if the list has changes
//! that the watch missed, the watch is replaced.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{StreamExt, TryStreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use tokio::time::{Instant, sleep, timeout};

use super::measurement::Measurement;
use super::side::ComparedSide;
use super::view::{LeaseObservation, View};

/// After this long with no event, the Leases are listed.
const QUIET_TIMEOUT: Duration = Duration::from_secs(2);
/// How often to look for nodes that have joined, and to list the Leases even while events arrive.
const REFRESH_INTERVAL: Duration = Duration::from_secs(30);
/// A list gets this long at first, so that a failing server is left soon, and more after each miss, for large fleets.
const MIN_LIST_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

type LeaseEvents = LocalBoxStream<'static, kube::Result<WatchEvent<Lease>>>;

pub struct Fleet {
    nodes: Api<Node>,
    leases: Api<Lease>,
    selectors: [String; 2],
    cohorts: HashMap<String, ComparedSide>,
    view: RefCell<View>,
}

impl Fleet {
    /// `selectors` are the direct cohort's and the proxied one's.
    pub async fn find(client: kube::Client, selectors: [String; 2]) -> anyhow::Result<Self> {
        let nodes = Api::all(client.clone());
        let leases = Api::namespaced(client, "kube-node-lease");
        let mut fleet = Self { nodes, leases, selectors, cohorts: HashMap::new(), view: RefCell::default() };
        let checks = async {
            let listed = fleet.leases.list(&ListParams::default().limit(1)).await;
            listed.context("cannot list the nodes' Leases; --fleet needs an administrator's kubeconfig")?;
            fleet.list_cohorts().await
        };
        fleet.cohorts = timeout(REFRESH_INTERVAL, checks).await.context("no API server answered in 30 s")??;
        for (side, selector) in ComparedSide::BOTH.iter().zip(&fleet.selectors) {
            let found = fleet.cohorts.values().any(|other| other == side);
            anyhow::ensure!(found, "no node matches `{selector}`; see `kubectl get nodes --show-labels`");
        }
        Ok(fleet)
    }

    pub async fn observe(&self, measurement: &RefCell<Measurement>) -> Infallible {
        self.view.borrow_mut().set_cohorts(&mut measurement.borrow_mut(), self.cohorts.clone());
        tokio::select! {
            never = self.follow_leases(measurement) => never,
            never = self.follow_cohorts(measurement) => never,
        }
    }

    /// The last moment that is known to have been observed.
    pub fn confirmed(&self) -> f64 {
        self.view.borrow().confirmed
    }

    pub fn close(self, measurement: &mut Measurement) {
        let now = measurement.now();
        self.view.into_inner().close(measurement, now);
    }

    async fn list_cohorts(&self) -> anyhow::Result<HashMap<String, ComparedSide>> {
        let mut cohorts = HashMap::new();
        for (side, selector) in ComparedSide::BOTH.into_iter().zip(&self.selectors) {
            let nodes = self.nodes.list_metadata(&ListParams::default().labels(selector)).await;
            let nodes = nodes.with_context(|| format!("cannot list the nodes that match `{selector}`"))?;
            for name in nodes.into_iter().filter_map(|node| node.metadata.name) {
                anyhow::ensure!(!cohorts.contains_key(&name), "{name} matches both selectors; make them exclusive");
                cohorts.insert(name, side);
            }
        }
        Ok(cohorts)
    }

    async fn follow_cohorts(&self, measurement: &RefCell<Measurement>) -> Infallible {
        loop {
            sleep(REFRESH_INTERVAL).await;
            if let Ok(Ok(cohorts)) = timeout(REFRESH_INTERVAL, self.list_cohorts()).await {
                self.view.borrow_mut().set_cohorts(&mut measurement.borrow_mut(), cohorts);
            }
        }
    }

    async fn follow_leases(&self, measurement: &RefCell<Measurement>) -> Infallible {
        let mut watch = None;
        let mut list_timeout = MIN_LIST_TIMEOUT;
        loop {
            let began = Instant::now();
            let Ok(Ok(list)) = timeout(list_timeout, self.leases.list(&ListParams::default())).await else {
                list_timeout = (list_timeout + began.elapsed() / 2).min(REFRESH_INTERVAL);
                sleep(RETRY_PAUSE).await;
                continue;
            };
            list_timeout = MIN_LIST_TIMEOUT.max(began.elapsed() * 3);
            let changes = self.update(measurement, |view, measurement| {
                let names: HashSet<_> = list.iter().filter_map(|lease| lease.metadata.name.as_deref()).collect();
                view.retain(measurement, |name| names.contains(name));
                list.iter().filter(|lease| view.record(measurement, observation(lease))).count()
            });
            if changes > 0 {
                watch = None;
            }
            let events = watch.get_or_insert_with(|| self.watch(list.metadata.resource_version.unwrap_or_default()));
            if !self.read_events(measurement, events).await {
                watch = None;
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn watch(&self, version: String) -> LeaseEvents {
        let leases = self.leases.clone();
        stream::once(async move { leases.watch(&WatchParams::default(), &version).await }).try_flatten().boxed_local()
    }

    /// Returns when it is time for a list, with whether the watch is still open.
    async fn read_events(&self, measurement: &RefCell<Measurement>, events: &mut LeaseEvents) -> bool {
        let began = Instant::now();
        while began.elapsed() < REFRESH_INTERVAL {
            match timeout(QUIET_TIMEOUT, events.next()).await {
                Ok(Some(Ok(WatchEvent::Added(lease) | WatchEvent::Modified(lease)))) => {
                    self.update(measurement, |view, measurement| view.record(measurement, observation(&lease)));
                }
                Ok(Some(Ok(WatchEvent::Deleted(lease)))) => {
                    let gone = observation(&lease).node;
                    self.update(measurement, |view, measurement| view.retain(measurement, |name| name != gone));
                }
                // A stalled cache sends bookmarks too, and they must not put off the list.
                Ok(Some(Ok(WatchEvent::Bookmark(_)))) | Err(_) => break,
                Ok(_) => return false,
            }
        }
        true
    }

    fn update<T>(&self, measurement: &RefCell<Measurement>, apply: impl FnOnce(&mut View, &mut Measurement) -> T) -> T {
        let mut view = self.view.borrow_mut();
        let mut measurement = measurement.borrow_mut();
        let now = measurement.now();
        view.confirm(&mut measurement, now);
        apply(&mut view, &mut measurement)
    }
}

fn observation(lease: &Lease) -> LeaseObservation<'_> {
    let spec = lease.spec.as_ref();
    // A kubelet renews four times in a Lease's duration.
    let duration = spec.and_then(|spec| spec.lease_duration_seconds).filter(|seconds| *seconds > 0).unwrap_or(40);
    LeaseObservation {
        node: lease.metadata.name.as_deref().unwrap_or_default(),
        renewed: spec.and_then(|spec| spec.renew_time.as_ref()).map(|time| time.0),
        period: f64::from(duration) / 4.0,
    }
}
