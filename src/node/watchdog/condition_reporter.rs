//! Keeps the Node's condition up to date. Every watcher of Nodes receives each write, so there are few.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};

use super::machine::ObservedProxy;
use super::state::WatchdogState;
use crate::base::backoff::backoff;
use crate::base::disk::offload;
use crate::base::terminal::plain;
use crate::base::version;
use crate::node::client::Client;
use crate::node::condition::{HEARTBEAT, NodeCondition, NodeObject};
use crate::node::detect::kubelet::node_name;
use crate::telemetry::control;
use crate::telemetry::route::Route;
use crate::telemetry::standing::Protection;
use crate::telemetry::status::Status;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Between status requests to the same proxy process.
const STATUS_INTERVAL: Duration = Duration::from_secs(15);
/// A state that ends sooner is not worth an Event.
const STATE_DEBOUNCE: Duration = Duration::from_secs(2);
/// A change of server or message waits this long, and up to twice as long again: when a server fails, its nodes all
/// move at once.
const DETAIL_DEBOUNCE: Duration = Duration::from_secs(30);
/// Why a node is not protected is what an operator acts on, so its first few changes are written as a new state is.
const PROMPT_REWRITES: u32 = 3;
const LONGEST_RETRY: Duration = Duration::from_secs(120);
/// systemd waits for the last report when it stops the watchdog, so this is short.
const STOP_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn report_condition(shared: Arc<WatchdogState>) {
    let mut schedule = ConditionSchedule::default();
    let mut asked = None;
    let mut status = None;
    loop {
        sleep(POLL_INTERVAL).await;
        let view = shared.view.lock().clone();
        let Some(route) = view.tally.route else { continue };
        let pid =
            if let ObservedProxy::Running(running) = &shared.probes.lock().proxy { Some(running.pid) } else { None };
        if route != Route::Protected {
            asked = None;
            status = None;
        } else if asked.is_none_or(|(of, at): (_, Instant)| of != pid || at.elapsed() >= STATUS_INTERVAL) {
            asked = Some((pid, Instant::now()));
            status = control::status(&shared.setup.load_full().state_dir).await.ok().or(status);
        }
        let condition = condition(route, &view.reason, status.as_ref());
        if schedule.is_due(&condition, Instant::now()) {
            let posted = post(&shared, &condition).await;
            if let Some(error) = posted.as_ref().err().filter(|_| schedule.failures == 0) {
                tracing::warn!("cannot say on the Node how it stands: {}", plain(&format!("{error:#}")));
            }
            schedule.record_attempt(posted.is_ok().then_some(condition), Instant::now());
        }
    }
}

/// Reports that the watchdog has stopped, unless `install` or `uninstall` stopped it and will update the condition.
pub async fn report_stop(shared: &WatchdogState) {
    if shared.setup.load().client == Client::Kubelet && !shared.host.is_being_changed() {
        let condition =
            condition(Route::Unserved, "the watchdog has stopped, so nothing tells how the node stands", None);
        _ = timeout(STOP_REPORT_TIMEOUT, post(shared, &condition)).await;
    }
}

fn condition(route: Route, reason: &str, status: Option<&Status>) -> NodeCondition {
    let (state, message) = match route {
        Route::Protected => (Protection::Protected, "the kubelet goes through the proxy"),
        Route::Relayed => (Protection::Relayed, reason),
        Route::Direct => (Protection::Direct, reason),
        Route::Unserved => (Protection::Unknown, reason),
    };
    let (release, build) =
        status.map_or((version::RELEASE, Some(version::BUILD)), |status| (&status.version, status.build.as_deref()));
    let api_server = status.and_then(|status| status.active.clone());
    NodeCondition { state, message: message.into(), version: version::joined(release, build), api_server }
}

async fn post(shared: &WatchdogState, condition: &NodeCondition) -> Result<()> {
    let credentials = shared.credentials().context("the kubelet's credentials cannot be read")?;
    let host = shared.host.clone();
    let own = credentials.clone();
    let name = offload(move || node_name(&host, &own)).await;
    let mut servers = shared.servers.lock().for_relay(&shared.setup.load(), true);
    servers.sort_by_key(|server| Some(server.to_string()) != condition.api_server);
    NodeObject { name, credentials, servers }.post(Some(condition)).await
}

/// Decides when to write.
#[derive(Default)]
struct ConditionSchedule {
    /// The condition that was last written, and the time of its next heartbeat.
    posted: Option<(NodeCondition, Instant)>,
    /// A condition that differs from the one written, and when it will have lasted long enough to be written.
    waiting: Option<(NodeCondition, Instant)>,
    /// How often the message has changed since the state did, or since a heartbeat found it steady.
    rewrites: u32,
    failures: u32,
    retry: Option<Instant>,
}

impl ConditionSchedule {
    fn is_due(&mut self, condition: &NodeCondition, now: Instant) -> bool {
        let is_like = |other: &NodeCondition| (other.state, &other.version) == (condition.state, &condition.version);
        let posted = self.posted.as_ref();
        let is_new_state = !posted.is_some_and(|(posted, _)| is_like(posted));
        if posted.is_some_and(|(posted, _)| posted == condition) {
            self.waiting = None;
        } else if !self.waiting.as_ref().is_some_and(|(waiting, _)| is_like(waiting)) {
            let is_prompt =
                is_new_state || (condition.state != Protection::Protected && self.rewrites < PROMPT_REWRITES);
            let wait = if is_prompt { STATE_DEBOUNCE } else { DETAIL_DEBOUNCE.mul_f64(1.0 + 2.0 * fastrand::f64()) };
            self.waiting = Some((condition.clone(), now + wait));
        }
        let is_reached = |entry: Option<&(NodeCondition, Instant)>| entry.is_some_and(|(_, due)| now >= *due);
        (is_reached(posted) || is_reached(self.waiting.as_ref())) && self.retry.is_none_or(|retry| now >= retry)
    }

    fn record_attempt(&mut self, posted: Option<NodeCondition>, now: Instant) {
        if let Some(condition) = posted {
            let heartbeat = now + HEARTBEAT.mul_f64(1.0 - fastrand::f64() / 10.0);
            let is_rewrite =
                self.posted.as_ref().is_some_and(|(old, _)| old.state == condition.state && *old != condition);
            let rewrites = if is_rewrite { self.rewrites + 1 } else { 0 };
            *self = Self { posted: Some((condition, heartbeat)), rewrites, ..Self::default() };
        } else {
            self.failures += 1;
            self.retry = Some(now + backoff(STATE_DEBOUNCE, self.failures, LONGEST_RETRY));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds, within one hour, at which a write is attempted.
    fn writes(works: bool, at: impl Fn(u64) -> NodeCondition) -> Vec<u64> {
        fastrand::seed(1);
        let mut schedule = ConditionSchedule::default();
        let start = Instant::now();
        let tries = |&second: &u64| {
            let condition = at(second);
            let now = start + Duration::from_secs(second);
            let is_due = schedule.is_due(&condition, now);
            if is_due {
                schedule.record_attempt(works.then_some(condition), now);
            }
            is_due
        };
        (0..3600).filter(tries).collect()
    }

    fn on(route: Route) -> NodeCondition {
        condition(route, "why", None)
    }

    #[test]
    fn a_steady_node_writes_only_its_heartbeats_and_a_brief_change_adds_none() {
        let steady = writes(true, |_| on(Route::Protected));
        assert!(
            steady[0] == 2 && steady.windows(2).all(|pair| (270..=300).contains(&(pair[1] - pair[0]))),
            "{steady:?}"
        );
        let brief_change = writes(true, |second| on(if second == 100 { Route::Relayed } else { Route::Protected }));
        assert!(brief_change[1] >= 270, "{brief_change:?}");
    }

    #[test]
    fn a_new_state_is_written_at_once_and_a_new_server_within_a_minute_and_a_half() {
        assert_eq!(writes(true, |second| on(if second < 50 { Route::Protected } else { Route::Relayed }))[1], 52);
        let moved = writes(true, |second| NodeCondition {
            api_server: Some((second < 50).to_string()),
            ..on(Route::Protected)
        });
        assert!((80..=140).contains(&moved[1]), "{moved:?}");
    }

    #[test]
    fn a_relayed_nodes_reason_is_written_promptly_but_a_crash_loop_is_not() {
        let relayed = |reason: &str| condition(Route::Relayed, reason, None);
        assert_eq!(writes(true, |second| relayed(if second < 20 { "not running" } else { "waits" }))[1], 22);
        let looping = writes(true, |second| relayed(&(second / 4).to_string()));
        assert!(looping.len() < 80, "{looping:?}");
    }

    #[test]
    fn a_refusal_is_tried_again_ever_more_slowly() {
        let tries = writes(false, |_| on(Route::Protected));
        assert!(tries[1] < 10 && (25..45).contains(&tries.len()), "{tries:?}");
    }
}
