//! The drains in force on this node: its own, and the cluster's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, bail};
use http_body_util::BodyExt;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::routing::{Call, Trail};
use super::transport::{Head, Payload};
use super::{Backends, HostPort, backoff, jittered, store};
use crate::policy::classify::classify;
use crate::policy::drain::{CONFIG_MAP, Drain, KEY, NAMESPACE};
use crate::policy::reply;
use crate::sync::Lock;

const FILE: &str = "drains.json";
/// Twice the largest ConfigMap.
const EVENT_LIMIT: usize = 2 << 20;
const WATCH_LENGTH: Duration = Duration::from_secs(900);

#[derive(Default)]
pub(super) struct Book {
    entries: Lock<Vec<Entry>>,
    changed: Notify,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    drain: Drain,
    /// It came from the ConfigMap.
    cluster: bool,
    /// By this host's clock, and within the limit.
    ends: Timestamp,
}

impl Backends {
    /// Drains a backend on this node. Returns what happened, for the operator.
    pub fn drain(self: &Arc<Self>, target: &HostPort, lasts: Duration) -> anyhow::Result<String> {
        let (now, limit) = (Timestamp::now(), self.config.load().drain_limit);
        let until = later(now, lasts.min(limit));
        let drain = Drain { address: target.to_string(), source: "operator".into(), node: None, since: now, until };
        let ranking = self.ranking();
        if !ranking.iter().any(|backend| drain.matches(backend.address, &backend.standing().member.names)) {
            let known: Vec<_> = ranking.iter().map(|backend| backend.address.to_string()).collect();
            bail!("{target} is no backend of this proxy; choose one of: {}", known.join(", "));
        }
        self.edit_drains(|entries| {
            entries.retain(|entry| entry.cluster || entry.drain.address != drain.address);
            entries.push(Entry { drain, cluster: false, ends: until });
        });
        let mut said = format!("{target} is drained on this node until {until:.0}");
        if lasts > limit {
            said += &format!(", which is as long as `drain_limit` ({}) allows", humantime::format_duration(limit));
        }
        if self.ranking().first().is_some_and(|active| active.standing().leaving) {
            said += "; no undrained backend works, so a drained one stays in use";
        }
        Ok(said)
    }

    pub fn undrain(self: &Arc<Self>, target: &HostPort) -> anyhow::Result<String> {
        let (name, ranking) = (target.to_string(), self.ranking());
        let meant = |backend: &&Arc<super::Backend>| {
            backend.address.to_string() == name || backend.standing().member.names.contains(&name)
        };
        let meant: Vec<_> = ranking.iter().filter(meant).collect();
        let about = |entry: &Entry| {
            entry.drain.address == name
                || meant.iter().any(|it| entry.drain.matches(it.address, &it.standing().member.names))
        };
        let (mut lifted, mut remains) = (false, false);
        self.edit_drains(|entries| {
            lifted = entries.extract_if(.., |entry| !entry.cluster && about(entry)).count() > 0;
            remains = entries.iter().any(|entry| about(entry) && entry.ends > Timestamp::now());
        });
        match (remains, lifted) {
            (true, _) => {
                bail!("{target} is drained for the whole cluster; uncordon its Node, or undrain it with --kubeconfig")
            }
            (false, true) => Ok(format!("{target} is no longer drained on this node")),
            (false, false) => Ok(format!("{target} was not drained on this node")),
        }
    }

    pub(super) fn recall_drains(self: &Arc<Self>) {
        let latest = later(Timestamp::now(), self.config.load().drain_limit);
        let capped = |entry: Entry| Entry { ends: entry.ends.min(latest), ..entry };
        let stored = store::entries(&self.load(FILE)["drains"]).map(capped).collect();
        self.edit_drains(|entries| *entries = stored);
    }

    /// Ends drains when they are due, and writes each change to disk.
    pub(super) async fn keep_drains(self: Arc<Self>) {
        let (mut written, mut failing) = (self.drains.entries.lock().clone(), false);
        loop {
            let (entries, now) = (self.drains.entries.lock().clone(), Timestamp::now());
            if entries != written && self.save(FILE, json!({ "version": 1, "drains": entries }), &mut failing).await {
                written.clone_from(&entries);
            }
            let next = entries.iter().filter_map(|entry| Duration::try_from(entry.ends.duration_since(now)).ok()).min();
            match next.or(failing.then_some(store::RETRY)) {
                // The wall clock may step meanwhile.
                Some(next) => _ = timeout(next.min(store::RETRY), self.drains.changed.notified()).await,
                None => self.drains.changed.notified().await,
            }
            self.apply_drains();
        }
    }

    pub(super) async fn follow_drains(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            let (config, began) = (self.config.load_full(), Instant::now());
            self.wait_until(config.probe_interval, || self.ranking().iter().any(|backend| backend.standing().works))
                .await;
            let watched = if config.discovery { Box::pin(self.watch_drains()).await } else { Ok(false) };
            if let Err(error) = &watched {
                tracing::debug!("cannot follow the cluster's drains: {error:#}");
            }
            failures = if began.elapsed() > config.probe_interval && watched.is_ok() { 0 } else { failures + 1 };
            sleep(match watched {
                Ok(false) => jittered(config.drain_retry_interval),
                _ => backoff(config.check_patience / 4, failures, config.probe_interval),
            })
            .await;
        }
    }

    /// Returns when the watch ends, or with `false` if the ConfigMap is denied.
    async fn watch_drains(self: &Arc<Self>) -> anyhow::Result<bool> {
        let path = format!("/api/v1/namespaces/{NAMESPACE}/configmaps?fieldSelector=metadata.name%3D{CONFIG_MAP}");
        let answer = self.read(&path).await.context("no answer")?;
        match answer.status().as_u16() {
            200 => {}
            403 | 404 => return Ok(false),
            status => bail!("the list is answered with {status}"),
        }
        // Drains are dated by the cluster's clock, which need not agree with ours.
        let skew = reply::date(answer.headers()).map(|date| Timestamp::now().duration_since(date));
        let skew = skew.filter(|skew| skew.as_secs().abs() > 2).unwrap_or_default();
        let list: Value = serde_json::from_slice(answer.body())?;
        self.publish(&list["items"][0], skew);

        let version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let version: String = form_urlencoded::byte_serialize(version.as_bytes()).collect();
        let seconds = jittered(WATCH_LENGTH).as_secs();
        let path = format!("{path}&watch=true&resourceVersion={version}&timeoutSeconds={seconds}");
        let head = Head::get(&path, &self.keeper.current()).await?;
        let kind = classify(&head.method, &head.path.clone().into(), &head.headers);
        let (deadline, trail) = (Some(Instant::now() + self.config.load().request_deadline), Trail::default());
        let (route, payload) = (&self.route, Payload::EMPTY);
        self.own_requests.fetch_add(1, Relaxed);
        let answer = self
            .forward(Call { route, head: &head, payload, kind: &kind, deadline, stranger: false, trail: &trail })
            .await?;
        if !answer.response.status().is_success() {
            return Ok(answer.response.status() != http::StatusCode::FORBIDDEN);
        }
        let (mut events, mut pending) = (self.follow(answer, false).into_body(), Vec::new());
        while let Some(Ok(frame)) = events.frame().await {
            pending.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(&pending.drain(..=end).collect::<Vec<_>>())?;
                match event["type"].as_str() {
                    Some("ADDED" | "MODIFIED") => self.publish(&event["object"], skew),
                    Some("DELETED") => self.publish(&Value::Null, skew),
                    Some("BOOKMARK") => {}
                    _ => bail!("the watch reported an error"),
                }
            }
            anyhow::ensure!(pending.len() <= EVENT_LIMIT, "an event is too large");
        }
        Ok(true)
    }

    /// Replaces the cluster's drains with those in `config_map`. One that is unchanged keeps the end it had.
    fn publish(self: &Arc<Self>, config_map: &Value, skew: SignedDuration) {
        let text = config_map["data"][KEY].as_str().unwrap_or("{}");
        let Ok(document) = crate::disk::parse_yaml::<Value>(text) else {
            return tracing::warn!(
                "{KEY} in the ConfigMap {NAMESPACE}/{CONFIG_MAP} is not JSON; keeping the last drains"
            );
        };
        let latest = later(Timestamp::now(), self.config.load().drain_limit);
        self.edit_drains(|entries| {
            let old: Vec<_> = entries.extract_if(.., |entry| entry.cluster).collect();
            entries.extend(store::entries(&document["drains"]).map(|drain: Drain| {
                let known = old.iter().find(|entry| entry.drain == drain).map(|entry| entry.ends);
                let ends =
                    known.unwrap_or_else(|| drain.until.saturating_add(skew).map_or(latest, |ends| ends.min(latest)));
                Entry { drain, cluster: true, ends }
            }));
        });
    }

    fn edit_drains(self: &Arc<Self>, edit: impl FnOnce(&mut Vec<Entry>)) {
        edit(&mut self.drains.entries.lock());
        self.apply_drains();
        self.drains.changed.notify_one();
    }

    fn apply_drains(self: &Arc<Self>) {
        let (mut entries, now) = (self.drains.entries.lock(), Timestamp::now());
        // The cluster's are kept when they end, or the next list would start them again.
        entries.retain(|entry| entry.cluster || entry.ends > now);
        let running = entries.iter().filter(|entry| entry.ends > now);
        self.update(|table| {
            table.drains = running.map(|entry| Drain { until: entry.ends, ..entry.drain.clone() }).collect()
        });
    }
}

fn later(now: Timestamp, by: Duration) -> Timestamp {
    now.saturating_add(by).unwrap_or(Timestamp::MAX)
}
