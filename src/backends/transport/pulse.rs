//! Listens to a connection, pings it, and decides when its silence has gone on too long.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Lane;
use crate::backends::Backend;
use crate::sync::Lock;

/// Shorter than the API server's 90 s, so that no write races its closing of an idle connection.
const IDLE_LIMIT: Duration = Duration::from_secs(70);
const CLIENT_GO_PING_AFTER: Duration = Duration::from_secs(30);
const CLIENT_GO_PING_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Pulse {
    lane: Lane,
    backend: Option<Arc<Backend>>,
    pub dialled: Instant,
    /// Any byte counts: a pong can be queued behind a large response.
    heard: Lock<Instant>,
    pub streams: AtomicUsize,
    pub used: AtomicBool,
    /// A ping is late. That closes nothing, but new requests prefer another connection.
    pub silent: AtomicBool,
    pub retired: AtomicBool,
    /// Ping now.
    pub nudge: Notify,
}

impl Pulse {
    pub fn new(lane: Lane, backend: Option<Arc<Backend>>) -> Self {
        let (streams, used, silent, retired, nudge) = Default::default();
        let now = Instant::now();
        Self { lane, backend, dialled: now, heard: Lock::new(now), streams, used, silent, retired, nudge }
    }

    pub fn hear(&self) {
        *self.heard.lock() = Instant::now();
    }

    pub fn heard(&self) -> Instant {
        *self.heard.lock()
    }

    /// Runs the connection until it ends or is given up. Dropping `driver` fails every stream on it.
    pub async fn drive(self: Arc<Self>, driver: impl Future, ping: Option<PingPong>) {
        let (http2, this) = (ping.is_some(), self.clone());
        // A task of its own, so that its timers are not polled for every packet.
        let minder = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            match &this.backend {
                Some(backend) => this.tend(ping, backend).await,
                None => this.tend_like_client_go(ping).await,
            }
        }));
        let ended = tokio::select! { biased; _ = driver => true, _ = minder => false };
        if !self.retired.swap(true, Relaxed) && ended && http2 {
            self.backend.iter().for_each(|backend| backend.connection_ended());
        }
    }

    async fn tend(&self, mut ping: Option<PingPong>, backend: &Backend) {
        let (mut busy_at, mut looked) = (Instant::now(), Instant::now());
        loop {
            let config = backend.config.load_full();
            // The lease lane of a backend with watches needs no pings of its own: theirs say the same.
            let in_use =
                self.streams.load(Relaxed) > 0 || (self.lane == Lane::Lease && backend.relies_on_lease_pings());
            let interval = if in_use { config.ping_interval } else { config.standby_ping_interval };
            let nudged = timeout_at(looked + interval, self.nudge.notified()).await.is_ok();
            let now = Instant::now();
            if self.used.swap(false, Relaxed) || self.streams.load(Relaxed) > 0 {
                busy_at = now;
            } else if now - busy_at > IDLE_LIMIT || backend.forgotten.is_cancelled() {
                // Now, so that no request takes it before it closes.
                return self.retired.store(true, Relaxed);
            }
            match &mut ping {
                Some(_) if !nudged && now < self.heard() + interval => looked = self.heard(),
                Some(ping) => {
                    if !self.answers(ping, backend).await {
                        return;
                    }
                    looked = Instant::now();
                }
                None => looked = now,
            }
        }
    }

    async fn answers(&self, ping: &mut PingPong, backend: &Backend) -> bool {
        let (config, sent) = (backend.config.load_full(), Instant::now());
        let (mut pong, mut doomed) = (pin!(ping.ping(Ping::opaque())), None);
        while timeout(config.check_patience / 4, &mut pong).await.is_err() {
            let (now, since) = (Instant::now(), self.heard().max(sent));
            let silent = now - since >= config.check_patience;
            if !self.silent.swap(silent, Relaxed) && silent {
                backend.doubt();
            }
            if !silent {
                doomed = None;
                continue;
            }
            // Another connection to this server works. After a blink of the link, this one's next retransmission
            // may be as far off as the blink was long.
            if doomed.is_none() && backend.passed_since(since + config.check_patience) {
                doomed = Some(now + (now - since).max(3 * config.check_patience));
            }
            let replaced = doomed.is_some_and(|doomed| now >= doomed);
            if replaced || backend.condemned_since(self.heard()) || now - since >= config.silence_limit {
                return false;
            }
        }
        self.silent.store(false, Relaxed);
        true
    }

    async fn tend_like_client_go(&self, ping: Option<PingPong>) {
        let Some(mut ping) = ping else { return std::future::pending().await };
        loop {
            let heard = self.heard();
            sleep_until(heard + CLIENT_GO_PING_AFTER).await;
            if heard == self.heard()
                && !matches!(timeout(CLIENT_GO_PING_TIMEOUT, ping.ping(Ping::opaque())).await, Ok(Ok(_)))
            {
                return;
            }
        }
    }
}
