//! The drains in force on this node: its own, and the cluster's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use crate::base::config::Live;
use crate::base::network::Network;
use crate::health::HealthEvent;
use crate::k8s::resolve::HostPort;
use crate::policy::drain::Drain;
use crate::upstream::backend::Backend;
use crate::upstream::monitor::Monitor;
use crate::upstream::store::{self, StateStore};

/// How long a command waits for the disk. It must answer within the control socket's time limit.
const WRITE_WAIT: Duration = Duration::from_secs(3);

pub struct DrainTable {
    monitor: Arc<Monitor>,
    config: Live,
    network: Arc<dyn Network>,
    store: Option<Arc<StateStore>>,
    entries: Mutex<Vec<DrainEntry>>,
    changed: Notify,
}

#[derive(Clone, PartialEq)]
struct DrainEntry {
    stored: StoredDrain,
    /// When it ends, by the monotonic clock, since the wall clock may step.
    expires: Instant,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredDrain {
    #[serde(flatten)]
    drain: Drain,
    /// It came from the ConfigMap.
    cluster: bool,
    /// When it ends, by this host's wall clock and within `drain_limit`.
    ends: Timestamp,
}

impl DrainTable {
    pub(in crate::upstream) fn open(
        monitor: Arc<Monitor>,
        config: Live,
        network: Arc<dyn Network>,
        store: Option<Arc<StateStore>>,
    ) -> Self {
        let document = store.as_ref().map(|store| store.load(store::DRAINS)).unwrap_or_default();
        let this = Self { monitor, config, network, store, entries: Mutex::default(), changed: Notify::new() };
        let now = this.network.wall_clock();
        let recall = |StoredDrain { drain, cluster, ends }| this.entry(drain, cluster, between(now, ends));
        *this.entries.lock() = store::entries(&document["drains"]).map(recall).collect();
        this.edit(|_| {});
        this
    }

    /// Drains a backend on this node. Returns what happened, for the operator.
    pub fn drain(&self, target: &HostPort, lasts: Duration) -> anyhow::Result<String> {
        let since = self.network.wall_clock();
        let limit = self.config.load().drain_limit;
        let until = later(since, lasts.min(limit));
        let drain = Drain { address: target.to_string(), source: "operator".into(), node: None, since, until };
        let ranking = self.monitor.snapshot.ranking();
        if !ranking.iter().any(|backend| is_about(&drain, backend)) {
            let known: Vec<_> = ranking.iter().map(|backend| backend.address.to_string()).collect();
            bail!("{target} is no backend of this proxy; choose one of: {}", known.join(", "));
        }
        self.edit(|entries| {
            entries.retain(|DrainEntry { stored, .. }| stored.cluster || stored.drain.address != drain.address);
            entries.push(self.entry(drain, false, lasts));
        });
        let mut message = format!("{target} is drained on this node until {until:.0}");
        if lasts > limit {
            message += &format!(", which is as long as `drain_limit` ({}) allows", humantime::format_duration(limit));
        }
        if self.monitor.snapshot.ranking().first().is_some_and(|active| active.assessment().is_leaving()) {
            message += "; no undrained backend both works and is as new as the client, so a drained one stays in use";
        }
        Ok(message)
    }

    pub fn undrain(&self, target: &HostPort) -> anyhow::Result<String> {
        let name = target.to_string();
        let ranking = self.monitor.snapshot.ranking();
        let is_meant = |backend: &&Arc<Backend>| {
            backend.address.to_string() == name || backend.assessment().member.names.contains(&name)
        };
        let meant: Vec<_> = ranking.iter().filter(is_meant).collect();
        let concerns = |DrainEntry { stored, .. }: &DrainEntry| {
            stored.drain.address == name || meant.iter().any(|backend| is_about(&stored.drain, backend))
        };
        let mut lifted = false;
        let mut remains = false;
        self.edit(|entries| {
            lifted = entries.extract_if(.., |entry| !entry.stored.cluster && concerns(entry)).count() > 0;
            remains = entries.iter().any(|entry| concerns(entry) && entry.expires > Instant::now());
        });
        match (remains, lifted) {
            (true, _) => {
                bail!("{target} is drained for the whole cluster; uncordon its Node, or undrain it with --kubeconfig")
            }
            (false, true) => Ok(format!("{target} is no longer drained on this node")),
            (false, false) => Ok(format!("{target} was not drained on this node")),
        }
    }

    /// Holds an operator's `answer` back until the change would survive a restart, or else adds that it would not.
    pub async fn once_stored(&self, answer: String) -> String {
        match &self.store {
            Some(store) if timeout(WRITE_WAIT, store.until_written()).await.is_err() => {
                format!(
                    "{answer}; a restart may forget this, because it is not on the disk yet: check the state directory"
                )
            }
            _ => answer,
        }
    }

    /// Replaces the cluster's drains, which are dated by its clock. One that is unchanged keeps the end that it had.
    pub(super) fn replace_cluster_drains(&self, drains: Vec<Drain>, cluster_now: Timestamp) {
        self.edit(|entries| {
            let old: Vec<_> = entries.extract_if(.., |entry| entry.stored.cluster).collect();
            entries.extend(drains.into_iter().map(|drain| {
                let lasts = between(cluster_now, drain.until);
                let known = old.iter().find(|entry| entry.stored.drain == drain).cloned();
                known.unwrap_or_else(|| self.entry(drain, true, lasts))
            }));
        });
    }

    /// Ends each drain when it is due.
    pub(in crate::upstream) async fn expire(self: Arc<Self>) {
        loop {
            let now = Instant::now();
            let next = self.entries.lock().iter().map(|entry| entry.expires).filter(|expires| *expires > now).min();
            match next {
                Some(next) => {
                    if timeout_at(next, self.changed.notified()).await.is_err() {
                        self.edit(|_| {});
                    }
                }
                None => self.changed.notified().await,
            }
        }
    }

    fn entry(&self, drain: Drain, cluster: bool, lasts: Duration) -> DrainEntry {
        let lasts = lasts.min(self.config.load().drain_limit);
        let ends = later(self.network.wall_clock(), lasts);
        DrainEntry { stored: StoredDrain { drain, cluster, ends }, expires: Instant::now() + lasts }
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<DrainEntry>)) {
        let mut entries = self.entries.lock();
        let before = entries.clone();
        edit(&mut entries);
        let now = Instant::now();
        // The cluster's drains stay in the table after they end, or the next list would start them again.
        entries.retain(|entry| entry.stored.cluster || entry.expires > now);
        let running = entries.iter().filter(|entry| entry.expires > now).map(|entry| &entry.stored);
        self.monitor.send(HealthEvent::Drains(
            running.map(|stored| Drain { until: stored.ends, ..stored.drain.clone() }).collect(),
        ));
        if let Some(store) = self.store.as_ref().filter(|_| *entries != before) {
            let stored: Vec<_> = entries.iter().map(|entry| &entry.stored).collect();
            store.save(store::DRAINS, json!({ "version": store::VERSION, "drains": stored }));
        }
        self.changed.notify_one();
    }
}

fn is_about(drain: &Drain, backend: &Backend) -> bool {
    drain.matches(backend.address, &backend.assessment().member.names)
}

fn later(now: Timestamp, by: Duration) -> Timestamp {
    now.saturating_add(by).unwrap_or(Timestamp::MAX)
}

/// Zero if `end` has passed.
fn between(now: Timestamp, end: Timestamp) -> Duration {
    end.duration_since(now).try_into().unwrap_or_default()
}
