//! One API server address: what requests, connections and checks tell each other about it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::Live;
use crate::credentials::Keeper;
use crate::policy::rank::Standing;
use crate::policy::state::Cause;
use crate::sync::Lock;

pub struct Backend {
    pub address: SocketAddr,
    /// Callers' open watches.
    pub watches: AtomicUsize,
    pub version: Lock<Option<String>>,
    pub(super) keeper: Arc<Keeper>,
    pub(super) config: Live,
    pub(super) standing: ArcSwap<Standing>,
    pub(super) active: AtomicBool,
    pub(super) forgotten: CancellationToken,
    /// Asks for a check, on grounds that a caller could make up. It is rate-limited.
    pub(super) prompt: Notify,
    /// Asks for a check at once.
    pub(super) alarm: Notify,
    pub(super) history: Lock<History>,
    notices: watch::Sender<Leave>,
}

#[derive(Default)]
pub(super) struct History {
    /// A handshake has verified since the last verdict.
    pub verified: bool,
    /// When the last check that passed began.
    pub passed: Option<Instant>,
    pub condemned: Option<Instant>,
    pub failing_since: Option<Instant>,
    /// Its process has been gone since the last pass, however it has failed after that.
    pub was_down: bool,
    /// When it was seen to start, if that was after we did.
    pub started: Option<Instant>,
    /// Connections dialled before this lead to a server that has failed behind this address.
    pub stale_before: Option<Instant>,
}

/// Tells what is running on a backend that another one is known to be better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    /// It still works: running requests finish, and watches leave one by one.
    Gradually,
    Now(Cause),
}

impl Backend {
    pub(super) fn new(standing: Standing, keeper: Arc<Keeper>, config: Live) -> Self {
        let (watches, version, active, forgotten, prompt, alarm, history) = Default::default();
        let (address, standing) = (standing.address, ArcSwap::from_pointee(standing));
        let notices = watch::Sender::new(Leave::Gradually);
        Self { address, watches, version, keeper, config, standing, active, forgotten, prompt, alarm, history, notices }
    }

    pub fn standing(&self) -> Arc<Standing> {
        self.standing.load_full()
    }

    /// Only later notices are seen, so that a request which came here as a last resort is not sent away at once.
    pub fn subscribe(&self) -> Notices {
        Notices(self.notices.subscribe())
    }

    pub(super) fn announce(&self, leave: Leave) {
        self.notices.send_replace(leave);
    }

    /// Whether it takes new requests, or has watches or waiting requests.
    pub(super) fn is_in_use(&self) -> bool {
        self.active.load(Relaxed) || self.notices.receiver_count() > 0
    }

    pub(super) fn relies_on_lease_pings(&self) -> bool {
        self.active.load(Relaxed) && self.watches.load(Relaxed) == 0
    }

    /// A failed request is no evidence, since any caller can make one. It only asks for a check.
    pub fn prompt(&self) {
        self.prompt.notify_one();
    }

    pub(super) fn doubt(&self) {
        if self.standing.load().works {
            self.alarm.notify_one();
        }
    }

    pub(super) fn connection_ended(&self) {
        if self.standing.load().works {
            self.prompt();
        }
    }

    pub(super) fn handshake_verified(&self) {
        self.history.lock().verified = true;
    }

    pub(super) fn passed_since(&self, since: Instant) -> bool {
        self.history.lock().passed >= Some(since)
    }

    pub(super) fn condemned_since(&self, since: Instant) -> bool {
        self.history.lock().condemned > Some(since)
    }

    pub(super) fn stale_before(&self) -> Option<Instant> {
        self.history.lock().stale_before
    }

    /// When it started, if its watch cache may still be too young to resume a watch.
    pub(super) fn warming_since(&self) -> Option<Instant> {
        self.history.lock().started.filter(|started| started.elapsed() < self.config.load().watch_warmup)
    }

    /// How long a request waits for a connection. Once a fault has outlasted a blink, requests fail promptly.
    pub(super) fn connect_patience(&self) -> Duration {
        let config = self.config.load();
        let lasting =
            self.history.lock().failing_since.is_some_and(|since| since.elapsed() > config.check_patience * 2);
        if lasting && self.standing.load().cause == Some(Cause::Silent) {
            config.check_patience
        } else {
            config.connect_timeout
        }
    }
}

pub struct Notices(watch::Receiver<Leave>);

impl Notices {
    pub async fn next(&mut self) -> Leave {
        if self.0.changed().await.is_err() {
            return Leave::Gradually;
        }
        *self.0.borrow_and_update()
    }

    /// Waits until the backend has failed in one of the ways that `matters` accepts.
    pub async fn failure(&mut self, matters: impl Fn(Cause) -> bool) -> Cause {
        loop {
            if self.0.changed().await.is_err() {
                return std::future::pending().await;
            }
            match *self.0.borrow_and_update() {
                Leave::Now(cause) if matters(cause) => return cause,
                _ => {}
            }
        }
    }
}
