//! Keeps the Node's notice up to date. Every watcher of Nodes hears each write, so there are few.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};

use super::machine::Proxy;
use super::state::Board;
use crate::base::backoff::backoff;
use crate::base::disk::offload;
use crate::base::terminal::plain;
use crate::base::version;
use crate::node::client::Client;
use crate::node::condition::{HEARTBEAT, NodeCondition, NodeObject};
use crate::node::detect::kubelet::node_name;
use crate::node::status::Protection;
use crate::telemetry::control;
use crate::telemetry::route::Route;
use crate::telemetry::status::Status;

const LOOK: Duration = Duration::from_secs(1);
/// Between questions to a proxy that stays the same.
const ASK: Duration = Duration::from_secs(15);
/// A state that ends sooner is not worth an Event.
const NEWS_SETTLES: Duration = Duration::from_secs(2);
/// Another server or message waits this long, and up to twice as long again: when a server fails, its nodes all move.
const DETAIL_SETTLES: Duration = Duration::from_secs(30);
const LONGEST_RETRY: Duration = Duration::from_secs(120);
/// systemd waits for this when it stops the guard.
const FAREWELL: Duration = Duration::from_secs(2);

pub async fn keep_posting(board: Arc<Board>) {
    let mut pace = Pace::default();
    let mut asked = None;
    let mut status = None;
    loop {
        sleep(LOOK).await;
        let view = board.view.lock().clone();
        let Some(route) = view.tally.route else { continue };
        let pid = if let Proxy::Running(running) = &board.sighting.lock().proxy { Some(running.pid) } else { None };
        if route != Route::Protected {
            (asked, status) = (None, None);
        } else if asked.is_none_or(|(of, at): (_, Instant)| of != pid || at.elapsed() >= ASK) {
            asked = Some((pid, Instant::now()));
            status = control::status(&board.setup.load_full().state_dir).await.ok().or(status);
        }
        let notice = notice(route, &view.reason, status.as_ref());
        if pace.is_due(&notice, Instant::now()) {
            let posted = post(&board, &notice).await;
            if let Some(error) = posted.as_ref().err().filter(|_| pace.failures == 0) {
                tracing::warn!("cannot say on the Node how it stands: {}", plain(&format!("{error:#}")));
            }
            pace.tried(posted.is_ok().then_some(notice), Instant::now());
        }
    }
}

/// A guard that `install` or `uninstall` stops leaves the next word to them.
pub async fn say_farewell(board: &Board) {
    if board.setup.load().client == Client::Kubelet && !board.host.is_being_changed() {
        let notice = notice(Route::Unserved, "the watchdog has stopped, so nothing tells how the node stands", None);
        _ = timeout(FAREWELL, post(board, &notice)).await;
    }
}

fn notice(route: Route, reason: &str, status: Option<&Status>) -> NodeCondition {
    let (state, message) = match route {
        Route::Protected => (Protection::Protected, "the kubelet goes through the proxy"),
        Route::Relayed => (Protection::Relayed, reason),
        Route::Direct => (Protection::Direct, reason),
        Route::Unserved => (Protection::Unknown, reason),
    };
    let (release, build) =
        status.map_or((version::RELEASE, Some(version::BUILD)), |it| (&it.version, it.build.as_deref()));
    let api_server = status.and_then(|status| status.active.clone());
    NodeCondition { state, message: message.into(), version: version::joined(release, build), api_server }
}

async fn post(board: &Board, notice: &NodeCondition) -> Result<()> {
    let credentials = board.credentials().context("the kubelet's credentials cannot be read")?;
    let host = board.host.clone();
    let own = credentials.clone();
    let name = offload(move || node_name(&host, &own)).await;
    let mut servers = board.servers.lock().for_relay(&board.setup.load());
    servers.sort_by_key(|server| Some(server.to_string()) != notice.api_server);
    NodeObject { name, credentials, servers }.post(Some(notice)).await
}

/// Decides when to write.
#[derive(Default)]
struct Pace {
    /// With the time of its next heartbeat.
    posted: Option<(NodeCondition, Instant)>,
    /// What differs from that, and when it will have lasted long enough.
    waiting: Option<(NodeCondition, Instant)>,
    failures: u32,
    retry: Option<Instant>,
}

impl Pace {
    fn is_due(&mut self, notice: &NodeCondition, now: Instant) -> bool {
        let is_like = |other: &NodeCondition| (other.state, &other.version) == (notice.state, &notice.version);
        let posted = self.posted.as_ref();
        let is_news = !posted.is_some_and(|(posted, _)| is_like(posted));
        if posted.is_some_and(|(posted, _)| posted == notice) {
            self.waiting = None;
        } else if !self.waiting.as_ref().is_some_and(|(waiting, _)| is_like(waiting)) {
            let wait = if is_news { NEWS_SETTLES } else { DETAIL_SETTLES.mul_f64(1.0 + 2.0 * fastrand::f64()) };
            self.waiting = Some((notice.clone(), now + wait));
        }
        let has_come = |entry: Option<&(NodeCondition, Instant)>| entry.is_some_and(|(_, due)| now >= *due);
        (has_come(posted) || has_come(self.waiting.as_ref())) && self.retry.is_none_or(|retry| now >= retry)
    }

    fn tried(&mut self, posted: Option<NodeCondition>, now: Instant) {
        if let Some(notice) = posted {
            let heartbeat = now + HEARTBEAT.mul_f64(1.0 - fastrand::f64() / 10.0);
            *self = Self { posted: Some((notice, heartbeat)), ..Self::default() };
        } else {
            self.failures += 1;
            self.retry = Some(now + backoff(NEWS_SETTLES, self.failures, LONGEST_RETRY));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds of one hour at which it tries to write.
    fn writes(works: bool, at: impl Fn(u64) -> NodeCondition) -> Vec<u64> {
        fastrand::seed(1);
        let mut pace = Pace::default();
        let start = Instant::now();
        let tries = |&second: &u64| {
            let notice = at(second);
            let now = start + Duration::from_secs(second);
            pace.is_due(&notice, now).then(|| pace.tried(works.then_some(notice), now)).is_some()
        };
        (0..3600).filter(tries).collect()
    }

    fn on(route: Route) -> NodeCondition {
        notice(route, "why", None)
    }

    #[test]
    fn a_calm_node_writes_only_its_heartbeats_and_a_blink_adds_none() {
        let calm = writes(true, |_| on(Route::Protected));
        assert!(calm[0] == 2 && calm.windows(2).all(|pair| (270..=300).contains(&(pair[1] - pair[0]))), "{calm:?}");
        let blinking = writes(true, |second| on(if second == 100 { Route::Relayed } else { Route::Protected }));
        assert!(blinking[1] >= 270, "{blinking:?}");
    }

    #[test]
    fn a_new_state_is_said_at_once_and_a_new_server_within_a_minute_and_a_half() {
        assert_eq!(writes(true, |second| on(if second < 50 { Route::Protected } else { Route::Relayed }))[1], 52);
        let moved = writes(true, |second| NodeCondition {
            api_server: Some((second < 50).to_string()),
            ..on(Route::Protected)
        });
        assert!((80..=140).contains(&moved[1]), "{moved:?}");
    }

    #[test]
    fn a_refusal_is_tried_again_ever_more_slowly() {
        let tries = writes(false, |_| on(Route::Protected));
        assert!(tries[1] < 10 && (25..45).contains(&tries.len()), "{tries:?}");
    }
}
