//! Reads the cluster's own list of its API servers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::base::backoff::{backoff, jittered, rest};
use crate::base::config::Live;
use crate::health::assessment::Assessment;
use crate::health::{CONFIRMING_READS, DEPARTURE, HealthEvent};
use crate::k8s::client::ApiClient;
use crate::policy::hedge::{Hedge, Trigger};
use crate::policy::load::Urgency;
use crate::policy::reply::Reply;
use crate::policy::server_list;
use crate::upstream::internal_client::InternalClient;
use crate::upstream::monitor::Monitor;
use crate::upstream::routing::race;

/// Where the list can be read, best first. Nodes may only get the Endpoints, and the controller manager may only list
/// EndpointSlices.
const SOURCES: [&str; 3] = [
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes",
    NAMED_SLICE,
    "/api/v1/namespaces/default/endpoints/kubernetes",
];
/// Every service account may read this one, which is the API servers' own. No other user is asked to.
const NAMED_SLICE: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?fieldSelector=metadata.name%3Dkubernetes";
/// How long a source that was denied is left alone while another works.
const DENIED_PAUSE: Duration = Duration::from_secs(600);
/// A read waits for the load budget for at most this many of its usual intervals.
const LONGEST_WAIT: u32 = 3;

/// Reads from the watch cache, so that a fleet's polling never reaches etcd, and a server that has lost etcd still
/// answers.
fn from_cache(source: &str) -> String {
    format!("{source}{}resourceVersion=0", if source.contains('?') { '&' } else { '?' })
}

/// The list as one server gives it, if this user may read it.
pub async fn ask(server: &ApiClient) -> Option<Vec<SocketAddr>> {
    for source in SOURCES.into_iter().filter(|source| *source != NAMED_SLICE) {
        if let Some(answer) =
            server.get(&from_cache(source)).await.ok().filter(|answer| answer.status() == StatusCode::OK)
        {
            return server_list::parse(answer.body());
        }
    }
    None
}

pub struct ServerListPoller {
    monitor: Arc<Monitor>,
    internal: Arc<InternalClient>,
    config: Live,
    read_at: Mutex<Option<Instant>>,
}

enum ListError {
    Denied,
    Unanswered,
}

impl ServerListPoller {
    pub(in crate::upstream) fn new(monitor: Arc<Monitor>, internal: Arc<InternalClient>, config: Live) -> Self {
        Self { monitor, internal, config, read_at: Mutex::default() }
    }

    /// How long ago the list was last read.
    pub fn age(&self) -> Option<Duration> {
        self.read_at.lock().map(|read| read.elapsed())
    }

    pub(in crate::upstream) async fn follow(self: Arc<Self>) {
        let mut first_source = 0;
        let mut sources_reset = Instant::now();
        let mut failures = 0;
        let mut confirming_reads = 0;
        let mut known = Vec::new();
        loop {
            let config = self.config.load_full();
            self.monitor.snapshot.wait_for_one_that_works(config.check_patience).await;
            if sources_reset.elapsed() > DENIED_PAUSE {
                first_source = 0;
                sources_reset = Instant::now();
            }
            // While all are slow no routine work is done, but servers may still be replaced.
            if config.discovery {
                _ = timeout(LONGEST_WAIT * config.discovery_interval, self.monitor.wait_to_spend(1)).await;
            }
            let read = if config.discovery { Box::pin(self.read(first_source)).await } else { Err(ListError::Denied) };
            failures = if read.is_ok() { 0 } else { failures + 1 };
            let pause = match read {
                Ok((source, listed)) => {
                    let shrank = listed.len() < known.len() && listed.iter().all(|address| known.contains(address));
                    confirming_reads = if shrank { CONFIRMING_READS } else { confirming_reads.saturating_sub(1) };
                    first_source = source;
                    known = listed.clone();
                    *self.read_at.lock() = Some(Instant::now());
                    self.monitor.send(HealthEvent::Listed(listed, SOURCES[source]));
                    let soon =
                        if confirming_reads > 0 { jittered(DEPARTURE / (CONFIRMING_READS + 1)) } else { Duration::MAX };
                    jittered(config.discovery_interval).min(soon)
                }
                Err(ListError::Unanswered) => backoff(config.check_patience, failures, config.discovery_interval),
                // A server that has just started denies everything for a while.
                Err(ListError::Denied) => {
                    first_source = 0;
                    self.monitor.send(HealthEvent::ListDenied);
                    backoff(config.check_patience * 2, failures, config.discovery_interval)
                }
            };
            rest(pause, config.check_patience, &self.monitor.refresh_list).await;
        }
    }

    /// Reads the list, and returns it with the index of the source that gave it.
    async fn read(&self, first_source: usize) -> Result<(usize, Vec<SocketAddr>), ListError> {
        let mut empty = Err(ListError::Denied);
        let is_account = self.internal.reloader.current().client.starts_with("system:serviceaccount:");
        let sources = SOURCES.iter().enumerate().skip(first_source);
        for (index, source) in sources.filter(|(_, source)| is_account || **source != NAMED_SLICE) {
            let answer = self.get(&from_cache(source)).await.ok_or(ListError::Unanswered)?;
            match (answer.status().as_u16(), server_list::parse(answer.body())) {
                (200, Some(listed)) if listed.is_empty() => empty = Ok((index, listed)),
                (200, Some(listed)) => return Ok((index, listed)),
                (200 | 403 | 404, _) => {}
                _ => return Err(ListError::Unanswered),
            }
        }
        empty
    }

    /// Reads `path` from the best backend that works, and like a caller's read from the next if that fails meanwhile.
    async fn get(&self, path: &str) -> Option<Response<Bytes>> {
        let snapshot = &self.monitor.snapshot;
        let mut tried = Vec::new();
        loop {
            let ranking: Vec<_> = snapshot.ranking().iter().map(|backend| backend.assessment()).collect();
            let Some(best) = ranking.iter().find(|backend| backend.works && !tried.contains(&backend.address)) else {
                return if tried.is_empty() { self.get_from_any(&ranking, path).await } else { None };
            };
            tried.push(best.address);
            let has_failed = || snapshot.find(best.address).is_none_or(|backend| !backend.assessment().works);
            tokio::select! {
                biased;
                answer = self.monitor.awaiting(best.address, self.internal.get(best, path)) => match answer {
                    Ok((answer, _)) => return Some(answer),
                    Err(_) => self.monitor.send(HealthEvent::CheckRequested(best.address)),
                },
                () = snapshot.wait_until(self.config.load().connect_timeout, has_failed) => {}
            }
            if !self.monitor.spend(Urgency::Alarm, 1) {
                return None;
            }
        }
    }

    /// For when no backend is known to work.
    async fn get_from_any(&self, plan: &[Arc<Assessment>], path: &str) -> Option<Response<Bytes>> {
        let config = self.config.load_full();
        let attempt = |index: usize| {
            let answer = self.internal.get(&plan[index], path);
            async move {
                let answer = answer.await.ok().map(|(answer, _)| answer);
                (answer.as_ref().map_or(Reply::Broken, Reply::of_whole), answer)
            }
        };
        let hedge = Hedge::new(plan.len(), config.check_patience / 4, Instant::now() + config.connect_timeout);
        race(hedge, |trigger, _| trigger == Trigger::Needed || self.monitor.spend(Urgency::Routine, 1), attempt)
            .await
            .1?
            .1
    }
}
