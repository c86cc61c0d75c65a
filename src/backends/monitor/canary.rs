//! Catches the server whose watches have stalled while it passes every other check.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::StatusCode;
use http::uri::PathAndQuery;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};

use super::check::{lane, stalled};
use crate::backends::{Backend, Backends};
use crate::policy::health::Witness;
use crate::policy::resource_version;
use crate::sync::Lock;

/// The client's last renewal that the canary has not looked at: its path and the server's answer.
#[derive(Default)]
pub(in crate::backends) struct Latest {
    renewal: Lock<Option<(PathAndQuery, Bytes)>>,
    arrived: Notify,
}

impl Backends {
    pub fn renewed(&self, path: PathAndQuery, answer: Bytes) {
        *self.renewal.renewal.lock() = Some((path, answer));
        self.renewal.arrived.notify_one();
    }

    pub(in crate::backends) async fn canary(self: Arc<Self>) {
        loop {
            self.renewal.arrived.notified().await;
            let Some((path, answer)) = self.renewal.renewal.lock().take() else { continue };
            let Some(version) = resource_version::of(&answer) else { continue };
            let (config, began, lease) = (self.config.load_full(), Instant::now(), path.path());
            let cached = format!("{lease}?resourceVersion={version}");
            let known = {
                let mut proof = self.proof.lock();
                proof.cached = Some(cached.clone());
                proof.lease.is_some()
            };
            let ranking = self.ranking();
            let carries = |backend: &&Arc<Backend>| backend.watches.load(Relaxed) > 0 && backend.standing().works;
            let mut subjects: Vec<_> = ranking.iter().filter(|_| config.canary).filter(carries).collect();
            // The checks read this Lease too, and need to know whether they may.
            if subjects.is_empty() {
                subjects.extend(ranking.first().filter(|active| !known || !active.standing().works));
            }
            futures_util::future::join_all(subjects.into_iter().map(|subject| self.sing(subject, lease, &cached)))
                .await;
            sleep_until(began + config.canary_interval).await;
        }
    }

    async fn sing(self: &Arc<Self>, subject: &Arc<Backend>, lease: &str, cached: &str) {
        let (config, began) = (self.config.load_full(), Instant::now());
        let read = |backend: Arc<Backend>| async move {
            let status = self.get(&self.route, &backend, lane(&backend), cached).await.ok()?.status();
            match status {
                StatusCode::OK => self.proof.lock().lease = Some(lease.to_owned()),
                StatusCode::FORBIDDEN if backend.active.load(Relaxed) => self.proof.lock().lease = None,
                _ => {}
            }
            Some(status)
        };
        // A server waits 3 s for its cache, and then answers 504.
        let mut responds = pin!(async {
            if read(subject.clone()).await == Some(StatusCode::GATEWAY_TIMEOUT) {
                std::future::pending::<()>().await;
            }
        });
        if timeout(config.check_patience, &mut responds).await.is_ok() || !config.canary || !subject.standing().works {
            return;
        }
        self.route.nudge(subject, lane(subject));
        let caught_up = self.witness(subject, |other| async move { read(other).await == Some(StatusCode::OK) });
        let witness = tokio::select! { () = &mut responds => return, witness = caught_up => witness };
        // When a stall on all servers ends, one of them has to be the first to catch up.
        if witness.is_none() || timeout(config.check_patience / 2, responds).await.is_ok() {
            return;
        }
        if subject.standing().works && self.route.heard_since(subject, lane(subject), began) {
            self.record_failure(subject, stalled(), Witness::Found);
        }
        subject.alarm.notify_one();
    }
}
