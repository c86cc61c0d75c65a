//! The lookout's decisions: what to check and when, and which server to suspect. No I/O.
//!
//! Only a *witness* makes a suspect: another server that passed the same check promptly, again and again, for the
//! whole time that the suspect did not. So none is suspected while all servers fail together, nor as they come back.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::policy::suspicion::Suspicion;

/// The resources that every node watches, and the collection in which each is listed. Each has a cache of its own.
pub const RESOURCES: [(&str, &str); 4] = [
    ("pods", "/api/v1/namespaces/kube-system/pods"),
    ("nodes", "/api/v1/nodes"),
    ("services", "/api/v1/namespaces/kube-system/services"),
    ("endpointslices", "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices"),
];

/// The time between checks of each server's storage.
pub const TICK: Duration = Duration::from_millis(250);
/// Every second tick writes the lookout's Lease, which gives the watch caches something to keep up with.
const TICKS_PER_LEASE_WRITE: u64 = 2;
/// The resources take turns, so each is checked every 2 s.
const TICKS_PER_RESOURCE_CHECK: u64 = 2;
/// A server that takes longer over a check is no witness: it may share the suspect's trouble.
const WITNESS_MAX_LATENCY: Duration = Duration::from_millis(500);
/// How long storage checks must fail beside a witness: two ticks, less their jitter.
const SUSPECT_STORAGE_AFTER: Duration = Duration::from_millis(450);
/// How long cache checks must fail beside a witness: two writes of the Lease, less their jitter.
const SUSPECT_CACHE_AFTER: Duration = Duration::from_millis(850);
/// The same for one resource's cache: two of its checks, less their jitter. No node checks this finding.
const SUSPECT_RESOURCE_AFTER: Duration = Duration::from_millis(3900);
/// The pause after such a check has shown nothing, as it will for as long as the right to make it is missing.
const RESOURCE_PAUSE: Duration = Duration::from_secs(30);
/// Two writes of the Lease, and a little more.
const PASS_COUNTS_FOR: Duration = Duration::from_millis(1200);
/// How long a server must be healthy before its suspicion is withdrawn.
pub const CLEAR_AFTER: Duration = Duration::from_secs(5);
/// An unlisted server is still checked for this long: one that loses its etcd leaves the list while clients are on it.
const FORGET_UNLISTED_AFTER: Duration = Duration::from_secs(60);
/// Each suspicion makes every node check the server. So after a burst, a server is suspected only this often.
const SUSPICION_SPACING: Duration = Duration::from_secs(20);
const SUSPICION_BURST: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum LookoutCheck {
    /// A read that goes to etcd.
    Storage,
    /// A read that waits until the server's cache of Leases has this resourceVersion.
    Cache(String),
    /// A list that waits until the server's cache of one of [`RESOURCES`] has caught up with etcd.
    Resource(usize),
}

impl LookoutCheck {
    /// What the nodes are told of a server that fails it.
    pub fn suspicion(&self, address: SocketAddr, since: Timestamp) -> Suspicion {
        let mut suspicion = Suspicion { address, since, lease_version: None, resource: None };
        match self {
            Self::Storage => {}
            Self::Cache(version) => suspicion.lease_version = Some(version.clone()),
            Self::Resource(index) => suspicion.resource = Some(RESOURCES[*index].0.into()),
        }
        suspicion
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LookoutOutcome {
    Passed,
    /// A 5xx, or no answer in time.
    Failed,
    /// A denial, throttling or a broken connection. It says nothing of storage, and proxies notice it themselves.
    Inconclusive,
}

#[derive(Debug)]
pub enum LookoutEvent {
    Tick,
    Checked(SocketAddr, LookoutCheck, LookoutOutcome),
    /// The Lease's new resourceVersion, if it was written.
    LeaseWritten(Option<String>),
    /// A suspicion, prompted by this check, could not be published.
    PublishFailed(SocketAddr, LookoutCheck),
}

#[derive(Debug, PartialEq)]
pub enum LookoutAction {
    Check(SocketAddr, LookoutCheck),
    WriteLease {
        through: SocketAddr,
    },
    /// `suspect` fails `check`, which the witness `through` has just passed.
    Publish {
        suspect: SocketAddr,
        check: LookoutCheck,
        through: SocketAddr,
    },
}

#[derive(Default)]
pub struct Detector {
    servers: BTreeMap<SocketAddr, WatchedServer>,
    ticks: u64,
    writing_lease: bool,
}

struct WatchedServer {
    /// When the cluster last listed it.
    listed: Instant,
    storage: CheckHistory,
    cache: CheckHistory,
    resources: [CheckHistory; RESOURCES.len()],
    /// When its token bucket will be full again. Each suspicion puts that off by [`SUSPICION_SPACING`].
    tokens_refilled_at: Instant,
}

/// One server's record at one kind of check. Its times are when checks began.
#[derive(Default)]
struct CheckHistory {
    in_flight: Option<Instant>,
    /// The oldest check that has not passed, since the last that did.
    failing_since: Option<Instant>,
    streak: Option<PassStreak>,
    /// A suspicion has been raised since the last check that passed.
    suspected: bool,
    last_failure: Option<Instant>,
    rests_until: Option<Instant>,
}

/// An unbroken run of prompt passes.
#[derive(Clone)]
struct PassStreak {
    /// When the first was answered: until then, the server may have shared another's trouble.
    first: Instant,
    /// When the latest began.
    last: Instant,
    last_check: LookoutCheck,
}

impl Detector {
    /// Takes in the cluster's list of its servers.
    pub fn list(&mut self, listed: &[SocketAddr], now: Instant) {
        for address in listed {
            let new = WatchedServer {
                listed: now,
                storage: CheckHistory::default(),
                cache: CheckHistory::default(),
                resources: Default::default(),
                tokens_refilled_at: now,
            };
            self.servers.entry(*address).or_insert(new).listed = now;
        }
        self.servers.retain(|_, server| now - server.listed < FORGET_UNLISTED_AFTER);
    }

    /// Stops all checks until the next list.
    pub fn forget_servers(&mut self) {
        self.servers.clear();
    }

    pub fn server_count(&self) -> usize {
        self.servers.len()
    }

    /// A lone server has no witness, so it is not worth checking.
    pub fn watches(&self, address: SocketAddr) -> bool {
        self.servers.len() > 1 && self.servers.contains_key(&address)
    }

    /// Whether a suspicion of this server, from any replica, should be withdrawn.
    pub fn is_cleared(&self, address: SocketAddr) -> bool {
        let is_healthy = |history: &CheckHistory| {
            !history.suspected && history.streak.as_ref().is_some_and(|run| run.last - run.first >= CLEAR_AFTER)
        };
        let watched = self.servers.get(&address).filter(|_| self.watches(address));
        watched.is_none_or(|server| {
            // A resource may not be checked at all, so it is enough that none has failed lately.
            let calm_from = server.resources.iter().filter_map(|it| it.last_failure).max().map(|at| at + CLEAR_AFTER);
            is_healthy(&server.storage)
                && is_healthy(&server.cache)
                && server.storage.streak.as_ref().map(|run| run.last) > calm_from
        })
    }

    /// The servers that pass both kinds of check, promptly and as of now.
    pub fn passing(&self, now: Instant) -> Vec<SocketAddr> {
        let is_current =
            |history: &CheckHistory| history.streak.as_ref().is_some_and(|run| now - run.last < PASS_COUNTS_FOR);
        let passing =
            self.servers.iter().filter(|(_, server)| is_current(&server.storage) && is_current(&server.cache));
        passing.map(|(address, _)| *address).collect()
    }

    /// Each server, and whether it passes. A lone one is not checked: it passes while the list can be read from it.
    pub fn health(&self, now: Instant) -> BTreeMap<SocketAddr, bool> {
        let passing = self.passing(now);
        let passes = |address, server: &WatchedServer| match self.servers.len() {
            1 => now - server.listed < FORGET_UNLISTED_AFTER / 2,
            _ => passing.contains(address) && server.resources.iter().all(|resource| !resource.suspected),
        };
        self.servers.iter().map(|(address, server)| (*address, passes(address, server))).collect()
    }

    pub fn handle_event(&mut self, event: LookoutEvent, now: Instant) -> Vec<LookoutAction> {
        match event {
            LookoutEvent::Tick => {
                self.ticks += 1;
                let mut actions = self.start_checks(&LookoutCheck::Storage, now);
                actions.extend(self.write_lease());
                if self.ticks.is_multiple_of(TICKS_PER_RESOURCE_CHECK) {
                    let turn = (self.ticks / TICKS_PER_RESOURCE_CHECK) as usize;
                    actions.extend(self.start_checks(&LookoutCheck::Resource(turn % RESOURCES.len()), now));
                }
                actions
            }
            LookoutEvent::LeaseWritten(version) => {
                self.writing_lease = false;
                version.map(|version| self.start_checks(&LookoutCheck::Cache(version), now)).unwrap_or_default()
            }
            LookoutEvent::Checked(address, check, outcome) => {
                let Some(server) = self.servers.get_mut(&address) else { return Vec::new() };
                server.history(&check).end(&check, outcome, now);
                self.find_suspects(&check, now)
            }
            LookoutEvent::PublishFailed(address, check) => {
                if let Some(server) = self.servers.get_mut(&address) {
                    server.history(&check).suspected = false;
                }
                Vec::new()
            }
        }
    }

    fn start_checks(&mut self, check: &LookoutCheck, now: Instant) -> Vec<LookoutAction> {
        if self.servers.len() < 2 {
            return Vec::new();
        }
        let mut actions = Vec::new();
        for (address, server) in &mut self.servers {
            // Such a list asks etcd for its revision first, so it would only add to the trouble of a slow one.
            let is_pointless = matches!(check, LookoutCheck::Resource(_)) && server.storage.streak.is_none();
            let history = server.history(check);
            if history.in_flight.is_none() && history.rests_until < Some(now) && !is_pointless {
                history.in_flight = Some(now);
                history.failing_since.get_or_insert(now);
                actions.push(LookoutAction::Check(*address, check.clone()));
            }
        }
        actions
    }

    fn write_lease(&mut self) -> Option<LookoutAction> {
        if self.writing_lease || !self.ticks.is_multiple_of(TICKS_PER_LEASE_WRITE) || self.servers.len() < 2 {
            return None;
        }
        let (through, _) = self.witness(&LookoutCheck::Storage)?;
        self.writing_lease = true;
        Some(LookoutAction::WriteLease { through })
    }

    /// Of the servers that have most lately passed this kind of check, the one that has done so for longest.
    fn witness(&mut self, kind: &LookoutCheck) -> Option<(SocketAddr, PassStreak)> {
        let streaks =
            self.servers.iter_mut().filter_map(|(at, server)| Some((*at, server.history(kind).streak.clone()?)));
        streaks.max_by_key(|(_, streak)| (streak.last, Reverse(streak.first)))
    }

    fn find_suspects(&mut self, kind: &LookoutCheck, now: Instant) -> Vec<LookoutAction> {
        let Some((through, streak)) = self.witness(kind) else { return Vec::new() };
        let mut actions = Vec::new();
        for (address, server) in &mut self.servers {
            if server.fails_beside(&streak) && server.take_suspicion_token(now) {
                // This suspicion replaces any of a resource, which must then be raised again.
                for resource in &mut server.resources {
                    resource.suspected = false;
                }
                server.history(kind).suspected = true;
                actions.push(LookoutAction::Publish { suspect: *address, check: streak.last_check.clone(), through });
            }
        }
        actions
    }
}

impl WatchedServer {
    fn history(&mut self, check: &LookoutCheck) -> &mut CheckHistory {
        match check {
            LookoutCheck::Storage => &mut self.storage,
            LookoutCheck::Cache(_) => &mut self.cache,
            LookoutCheck::Resource(index) => &mut self.resources[*index],
        }
    }

    /// Whether this server has failed for long enough while the witness passed.
    fn fails_beside(&self, witness: &PassStreak) -> bool {
        let fails_for = |history: &CheckHistory, not_before: Instant, threshold| {
            // A check that is no older than the witness's may be about to pass too.
            let has_just_failed =
                matches!(witness.last_check, LookoutCheck::Resource(_)) && history.last_failure > history.failing_since;
            let is_overdue = has_just_failed || history.in_flight.is_none_or(|began| began < witness.last);
            let since = history.failing_since.filter(|_| !history.suspected && is_overdue);
            since.is_some_and(|since| witness.last.saturating_duration_since(since.max(not_before)) >= threshold)
        };
        match witness.last_check {
            LookoutCheck::Storage => fails_for(&self.storage, witness.first, SUSPECT_STORAGE_AFTER),
            // A server with no storage has a stalled cache too, which needs no second suspicion.
            LookoutCheck::Cache(_) => self.storage.streak.as_ref().is_some_and(|storage| {
                !self.storage.suspected && fails_for(&self.cache, witness.first.max(storage.first), SUSPECT_CACHE_AFTER)
            }),
            LookoutCheck::Resource(index) => {
                self.storage.streak.as_ref().zip(self.cache.streak.as_ref()).is_some_and(|(storage, cache)| {
                    let not_before = witness.first.max(storage.first).max(cache.first);
                    self.resources.iter().all(|resource| !resource.suspected)
                        && fails_for(&self.resources[index], not_before, SUSPECT_RESOURCE_AFTER)
                })
            }
        }
    }

    fn take_suspicion_token(&mut self, now: Instant) -> bool {
        let tokens_refilled_at = self.tokens_refilled_at.max(now) + SUSPICION_SPACING;
        let has_token = tokens_refilled_at - now <= SUSPICION_SPACING * SUSPICION_BURST;
        if has_token {
            self.tokens_refilled_at = tokens_refilled_at;
        }
        has_token
    }
}

impl CheckHistory {
    fn end(&mut self, check: &LookoutCheck, outcome: LookoutOutcome, now: Instant) {
        let Some(began) = self.in_flight.take() else { return };
        let passed = outcome == LookoutOutcome::Passed;
        match outcome {
            LookoutOutcome::Failed => self.last_failure = Some(now),
            _ => self.failing_since = None,
        }
        if outcome == LookoutOutcome::Inconclusive && matches!(check, LookoutCheck::Resource(_)) {
            self.rests_until = Some(now + RESOURCE_PAUSE);
        }
        self.suspected &= !passed;
        let first = self.streak.as_ref().map_or(now, |streak| streak.first);
        self.streak = (passed && now - began <= WITNESS_MAX_LATENCY).then(|| PassStreak {
            first,
            last: began,
            last_check: check.clone(),
        });
    }
}

#[cfg(test)]
mod tests;
