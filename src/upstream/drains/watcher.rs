//! Follows the ConfigMap that holds the cluster's drains and its coordinator's suspicions.
//!
//! It watches through a server other than the one with the client's watches, since a failing server would not deliver
//! the news of its own failure.
//!
//! kube's `watcher` cannot do this job. It resumes a watch where this lists again, and hides the list's `Date` header,
//! which gives the cluster's clock. Nor does it bound an event's size, or leave a connection that has been abandoned.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::StatusCode;
use http_body_util::BodyExt;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::table::DrainTable;
use crate::base::backoff::{backoff, jittered};
use crate::base::config::Live;
use crate::base::network::Network;
use crate::health::HealthEvent;
use crate::health::assessment::Assessment;
use crate::k8s::transport::Download;
use crate::policy::classify::Lane;
use crate::policy::drain::{self, CONFIG_MAP, Drains, NAMESPACE};
use crate::policy::suspicion::{self, Suspicion};
use crate::policy::{lookout_report, reply};
use crate::upstream::backend::Backend;
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;
use crate::upstream::snapshot::Snapshot;

/// Twice the largest ConfigMap.
const EVENT_LIMIT: usize = 2 << 20;
const LIST_AND_WATCH: u32 = 2;
const WATCH_LENGTH: Duration = Duration::from_secs(900);
/// Watches come and go with no change in the ranking, so the choice of a server is also looked at this often.
const RECONSIDER_INTERVAL: Duration = Duration::from_secs(5);
/// The `Date` header has whole seconds, so a clock that is this close to the cluster's is taken to agree with it.
const CLOCK_TOLERANCE_SECS: u64 = 2;

pub struct DrainWatcher {
    pub monitor: Arc<Monitor>,
    pub internal: Arc<InternalClient>,
    pub table: Arc<DrainTable>,
    pub config: Live,
    pub network: Arc<dyn Network>,
}

enum WatchEnd {
    Over,
    Denied,
}

/// The cluster's time, counted on from one reading so that no step of our own clock can change it.
#[derive(Clone, Copy)]
struct ClusterClock(Instant, Timestamp);

impl DrainWatcher {
    pub async fn follow(self) {
        let mut failures = 0;
        let mut suspicions = Vec::new();
        let mut is_paid = false;
        loop {
            let config = self.config.load_full();
            if config.discovery && !std::mem::take(&mut is_paid) {
                self.monitor.wait_to_spend(LIST_AND_WATCH).await;
            }
            let began = Instant::now();
            self.monitor.snapshot.wait_for_one_that_works(config.check_timeout).await;
            let end = match choose(&self.monitor.snapshot, None) {
                _ if !config.discovery => Ok(WatchEnd::Denied),
                None => Ok(WatchEnd::Over),
                Some(backend) => tokio::select! {
                    biased;
                    end = Box::pin(self.list_and_watch(&backend, &mut suspicions)) => end,
                    () = self.until_another_is_better(&backend) => {
                        is_paid = true;
                        Ok(WatchEnd::Over)
                    }
                },
            };
            if let Err(error) = &end {
                tracing::debug!("cannot follow the cluster's drains: {error:#}");
            }
            failures = if began.elapsed() > config.check_timeout && end.is_ok() { 0 } else { failures + 1 };
            sleep(match end {
                Ok(WatchEnd::Denied) => jittered(config.drain_retry_interval),
                _ => backoff(config.check_patience / 4, failures, config.probe_interval.min(config.check_timeout)),
            })
            .await;
        }
    }

    /// Also pays for the move, so that a watch is never given up for one that must wait.
    async fn until_another_is_better(&self, current: &Backend) {
        let snapshot = &self.monitor.snapshot;
        let has_changed = || choose(snapshot, Some(current.address)).is_none_or(|best| best.address != current.address);
        while !has_changed() {
            snapshot.wait_until(RECONSIDER_INTERVAL, has_changed).await;
        }
        self.monitor.wait_to_spend(LIST_AND_WATCH).await;
    }

    async fn list_and_watch(&self, backend: &Backend, suspicions: &mut Vec<Suspicion>) -> anyhow::Result<WatchEnd> {
        let assessment = backend.assessment();
        let limit = self.config.load().request_deadline;
        let path = format!("/api/v1/namespaces/{NAMESPACE}/configmaps?fieldSelector=metadata.name%3D{CONFIG_MAP}");
        let listing = self.monitor.awaiting(backend.address, self.internal.get(&assessment, &path));
        let (answer, _) = timeout(limit, listing).await.context("no answer")??;
        match answer.status() {
            StatusCode::OK => {}
            // One that has just started denies everything for a while.
            StatusCode::FORBIDDEN if !assessment.works => bail!("the list is denied"),
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND => return Ok(WatchEnd::Denied),
            status => bail!("the list is answered with {status}"),
        }
        let ours = self.network.wall_clock();
        let theirs = reply::date(answer.headers());
        let theirs =
            theirs.filter(|theirs| theirs.duration_since(ours).as_secs().unsigned_abs() > CLOCK_TOLERANCE_SECS);
        let clock = ClusterClock(Instant::now(), theirs.unwrap_or(ours));
        let list: Value = serde_json::from_slice(answer.body())?;
        self.read(&list["items"][0], clock, suspicions);

        let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let version: String = form_urlencoded::byte_serialize(version.as_bytes()).collect();
        let length = jittered(WATCH_LENGTH);
        let path = format!("{path}&watch=true&resourceVersion={version}&timeoutSeconds={}", length.as_secs());
        let head = self.internal.head(&path).await?;
        let opening = self.internal.open(&self.internal.pool, &assessment, Lane::Lease, &head);
        let (response, conn) =
            timeout(limit, self.monitor.awaiting(backend.address, opening)).await.context("no answer")??;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::FORBIDDEN => return Ok(WatchEnd::Denied),
            status => bail!("the watch is answered with {status}"),
        }
        tokio::select! {
            biased;
            read = self.read_events(response.into_body(), clock, suspicions, report_of(&list["items"][0])) => read?,
            () = conn.abandoned() => {}
            () = sleep(length + limit) => {}
        }
        Ok(WatchEnd::Over)
    }

    async fn read_events(
        &self,
        mut events: Download,
        clock: ClusterClock,
        suspicions: &mut Vec<Suspicion>,
        mut last_report: String,
    ) -> anyhow::Result<()> {
        let mut pending = Vec::new();
        while let Some(Ok(frame)) = events.frame().await {
            pending.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(pending.drain(..=end).as_slice())?;
                match event["type"].as_str() {
                    Some("ADDED" | "MODIFIED") => {
                        self.read_report(&event["object"], &mut last_report);
                        self.read(&event["object"], clock, suspicions);
                        // Only with an event, which a dead lookout's findings do not cause.
                        let stalled = suspicions.iter().filter_map(|one| Some((one.address, one.resource.clone()?)));
                        self.monitor.send(HealthEvent::CachesStalled(stalled.collect()));
                    }
                    Some("DELETED") => self.read(&Value::Null, clock, suspicions),
                    Some("BOOKMARK") => {}
                    _ => bail!("the watch reported an error"),
                }
            }
            ensure!(pending.len() <= EVENT_LIMIT, "an event is too large");
        }
        Ok(())
    }

    /// Only a change shows that the lookout is alive: a dead one's last report stays in the ConfigMap.
    fn read_report(&self, config_map: &Value, last: &mut String) {
        let report = report_of(config_map);
        if report != *last {
            self.monitor.send(HealthEvent::LookoutReported(lookout_report::parse(&report).unwrap_or_default()));
            *last = report;
        }
    }

    /// Applies one version of the ConfigMap. `known` are the suspicions that have already been acted on.
    fn read(&self, config_map: &Value, ClusterClock(read_at, read): ClusterClock, known: &mut Vec<Suspicion>) {
        let text = |key| config_map["data"][key].as_str().unwrap_or_default();
        let warn = |key, error: anyhow::Error| {
            let error = crate::base::terminal::plain(&format!("{error:#}"));
            tracing::warn!("ignoring {key} in the ConfigMap {NAMESPACE}/{CONFIG_MAP}: {error}");
        };
        let now = read.saturating_add(read_at.elapsed()).unwrap_or(read);
        match Drains::parse(text(drain::KEY)) {
            Ok(document) => self.table.replace_cluster_drains(document.drains, now),
            Err(error) => warn(drain::KEY, error),
        }
        match suspicion::parse(text(suspicion::KEY)) {
            Ok(all) => {
                for new in all.iter().filter(|suspicion| !known.contains(suspicion)) {
                    self.monitor.send(HealthEvent::Suspected(new.address, new.lease_version.clone()));
                }
                *known = all;
            }
            Err(error) => warn(suspicion::KEY, error),
        }
    }
}

fn report_of(config_map: &Value) -> String {
    config_map["data"][lookout_report::KEY].as_str().unwrap_or_default().to_owned()
}

/// The server to watch through. The `current` one is kept unless another is better.
fn choose(snapshot: &Snapshot, current: Option<SocketAddr>) -> Option<Arc<Backend>> {
    let ranking = snapshot.ranking();
    let is_healthy =
        |assessment: &Assessment| assessment.works && !assessment.is_leaving() && !assessment.member.hides_others();
    let any_watches = ranking.iter().any(|backend| backend.watches.load(Relaxed) > 0);
    let drawbacks = |(place, backend): &(usize, &Arc<Backend>)| {
        let assessment = backend.assessment();
        // With no watch open yet, the active one is where they will go.
        let carries = if any_watches { backend.watches.load(Relaxed) > 0 } else { *place == 0 };
        (!assessment.works, !is_healthy(&assessment), carries, current != Some(backend.address))
    };
    ranking.iter().enumerate().min_by_key(drawbacks).map(|(_, backend)| backend.clone())
}
