//! What is known of one backend at one moment, and how that compares with another.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::health::member::Member;
use crate::health::state::{BackendState, Cause};
use crate::policy::hedge::Outlook;
use crate::policy::skew::PassedOver;

/// New connections to an address that hides several servers. With one of three down, all miss once in 81 times.
const FRESH_CONNECTIONS: u8 = 4;

/// This node's own order of the backends. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Preference {
    pub is_remote: bool,
    pub order: u64,
}

/// Which requests wait for a backend. When all are down, none should wait where a direct connection would fail at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    Never,
    /// It is there, and its storage may only be slow. A lease request finds that out, and holds nothing else up.
    ForLeases,
    Always,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    pub address: SocketAddr,
    pub state: BackendState,
    pub cause: Option<Cause>,
    pub reason: String,
    pub member: Member,
    pub preference: Preference,
    /// Its last check passed, and nothing has overtaken it since.
    pub works: bool,
    pub stalled: bool,
    /// It has been in trouble more than once lately.
    pub has_relapsed: bool,
    /// It is drained, or has said that it is shutting down.
    pub going_away: bool,
    /// The version of its binary, as it last reported.
    pub version: Option<String>,
    pub passed_over: Option<PassedOver>,
    pub outlook: Outlook,
    pub awaited: Awaited,
    /// When it was seen to start, if that was after we did.
    pub started: Option<Instant>,
    /// When it last came back from an absence in which it may have restarted.
    pub returned: Option<Instant>,
    /// The longer that absence was, the likelier the restart.
    pub was_absent_for: Duration,
}

/// The first thing that backends are compared by. Their states come second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Serves,
    ServesAnOlderApi,
    DoesNotServe,
    Barred,
}

impl Assessment {
    pub fn is_leaving(&self) -> bool {
        self.going_away || self.member.departed
    }

    pub fn is_barred(&self) -> bool {
        self.passed_over.is_some_and(PassedOver::is_barred)
    }

    pub fn is_older(&self) -> bool {
        matches!(self.passed_over, Some(PassedOver::Older { .. }))
    }

    /// Whether the coordinator finds one of its caches stalled.
    pub fn has_stalled_cache(&self) -> bool {
        (self.state, self.cause) == (BackendState::Degraded, Some(Cause::Stalled))
    }

    /// How likely it is to have started less than `warmup` ago. Lower is better, and `None` is not at all.
    pub fn coldness(&self, now: Instant, warmup: Duration) -> Option<(bool, Duration)> {
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| now < time + warmup);
        is_recent(self.returned).then(|| (is_recent(self.started), self.was_absent_for))
    }

    pub fn has_stalled_responses(&self) -> bool {
        self.cause == Some(Cause::Unfinished)
    }

    /// Whether it has nothing against it but, perhaps, a recent return.
    pub fn is_fit(&self) -> bool {
        self.state <= BackendState::Recovering && self.passed_over.is_none()
    }

    /// Whether an API server is there, however badly it serves.
    pub fn is_present(&self) -> bool {
        self.state < BackendState::Unverified
            || matches!(self.cause, Some(Cause::Hung | Cause::Unready | Cause::Stalled | Cause::Throttled))
    }

    /// Whether requests may be sent to it. An address that has never been reached may be blocked for good.
    pub fn is_reachable(&self) -> bool {
        self.member.verified.is_some() || self.member.is_named()
    }

    /// Whether this backend's watches should move to `other`, though it has not failed.
    pub fn should_migrate_to(&self, other: &Self) -> bool {
        (self.is_leaving() || (self.is_older() && !self.member.hides_others()) || self.has_stalled_cache())
            && other.works
            && other.place() < self.place()
    }

    /// Lower is better.
    pub(super) fn place(&self) -> impl Ord + use<> {
        let fitness = match self.state {
            _ if self.is_barred() => Fitness::Barred,
            BackendState::Unverified | BackendState::Failed => Fitness::DoesNotServe,
            _ if self.is_older() => Fitness::ServesAnOlderApi,
            _ => Fitness::Serves,
        };
        // A drain must not lift the entry above its own place, nor a shutdown lift a server above the entry.
        let sinks = self.state == BackendState::Draining && (!self.works || self.member.hides_others());
        (fitness, if sinks { BackendState::Fallback } else { self.state }, sinks)
    }
}

/// How many hedges may go to the first of `ranking` on new connections.
pub fn fresh_connections(mut ranking: impl Iterator<Item = Arc<Assessment>>) -> u8 {
    if ranking.next().is_some_and(|first| first.member.hides_others()) {
        return FRESH_CONNECTIONS;
    }
    // With no other server to turn to, any address may be a load balancer's, whatever the cluster's list says.
    u8::from(!ranking.any(|other| other.is_present() && !other.member.hides_others()))
}

/// Puts `ranking` in the order for a new watch, which will stay where it opens.
///
/// A server that may have started less than `warmup` ago may answer a quiet watch with 410, so one such server comes last. When
/// servers restart in turn, that would gather every watch of the fleet on the last of them. Each node then keeps to its
/// own order instead.
pub fn order_for_watches<T>(ranking: &mut [T], assess: impl Fn(&T) -> Arc<Assessment>, now: Instant, warmup: Duration) {
    let is_cold = |backend: &Assessment| matches!(backend.coldness(now, warmup), Some((true, _)));
    let all = || ranking.iter().map(&assess);
    let fit = all().take_while(|backend| backend.is_fit()).count();
    let cold = all().take(fit).filter(|backend| is_cold(backend)).count();
    let servers = || all().filter(|backend| !backend.member.hides_others());
    let is_rolling =
        cold > 1 || servers().any(|backend| matches!(backend.cause, Some(Cause::Refused | Cause::ShuttingDown)));
    // With one warm server left of several, that one would get them all.
    let is_too_few = fit <= 2 && servers().count() > 2 && servers().any(|backend| backend.is_leaving());
    let spreads = is_rolling || is_too_few;
    ranking[..fit].sort_by_cached_key(|backend| {
        let backend = assess(backend);
        let is_held = backend.state == BackendState::Recovering && (backend.has_relapsed || !is_cold(&backend));
        if spreads && cold > 0 {
            (is_held, Some(backend.preference), None)
        } else {
            // One that has gone silent may be restarting too.
            (backend.outlook > Outlook::Hopeful, None, backend.coldness(now, warmup))
        }
    });
}
