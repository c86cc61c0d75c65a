//! The lookout's decisions: what to check and when, and which server to suspect. No I/O.
//!
//! Only a *witness* makes a suspect: another server that passed the same check promptly, again and again, for the
//! whole time that the suspect did not. So nothing is said while all servers fail together, nor as they come back.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

/// Between checks of each server's storage.
pub const TICK: Duration = Duration::from_millis(250);
/// Every second tick writes the lookout's Lease, which gives the watch caches something to keep up with.
const TICKS_PER_BEAT: u64 = 2;
/// A server that takes longer over a check is no witness: it may share the suspect's trouble.
const PROMPT: Duration = Duration::from_millis(500);
/// Two ticks, less their jitter.
const STORAGE_PATIENCE: Duration = Duration::from_millis(450);
/// Two beats, less their jitter.
const CACHE_PATIENCE: Duration = Duration::from_millis(850);
/// How long a server must be sound before its suspicion is withdrawn.
pub const CLEAR_AFTER: Duration = Duration::from_secs(5);
/// A server that loses its etcd drops out of the list while clients are still on it.
const REMEMBER: Duration = Duration::from_secs(60);
/// Each suspicion makes every node check the server. So after a burst, a server is suspected only this often.
const SUSPICION_SPACING: Duration = Duration::from_secs(20);
const SUSPICION_BURST: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    /// A read that goes to etcd.
    Storage,
    /// A read that waits until the server's cache of Leases has this resourceVersion.
    Cache(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Passed,
    /// A 5xx, or no answer in time.
    Failed,
    /// A denial or a broken connection. It says nothing of storage, and proxies meet it without being told.
    Moot,
}

#[derive(Debug)]
pub enum Event {
    Tick,
    Checked(SocketAddr, Check, Outcome),
    /// The Lease's new resourceVersion, if it was written.
    Beaten(Option<String>),
    /// A suspicion, prompted by this check, could not be published.
    Unpublished(SocketAddr, Check),
}

#[derive(Debug, PartialEq)]
pub enum Order {
    Check(SocketAddr, Check),
    Beat {
        through: SocketAddr,
    },
    /// `suspect` fails `check`, which the witness `through` has just passed.
    Publish {
        suspect: SocketAddr,
        check: Check,
        through: SocketAddr,
    },
}

#[derive(Default)]
pub struct Judge {
    servers: BTreeMap<SocketAddr, Server>,
    ticks: u64,
    beating: bool,
}

struct Server {
    listed: Instant,
    storage: Track,
    cache: Track,
    /// When its suspicions so far will have been paid for, at one for each [`SUSPICION_SPACING`].
    paid_until: Instant,
}

/// One server's record at one kind of check. Its times are when checks began.
#[derive(Default)]
struct Track {
    in_flight: Option<Instant>,
    /// The oldest check that has not passed, since the last that did.
    failing_since: Option<Instant>,
    streak: Option<Streak>,
    /// This spell of failure has had its suspicion.
    told: bool,
}

/// An unbroken run of prompt passes.
#[derive(Clone)]
struct Streak {
    /// When the first was answered: until then, the server may have shared another's trouble.
    first: Instant,
    /// When the latest began.
    last: Instant,
    last_check: Check,
}

impl Judge {
    /// Takes in the cluster's list of its servers.
    pub fn list(&mut self, listed: &[SocketAddr], now: Instant) {
        for address in listed {
            let new = Server { listed: now, storage: Track::default(), cache: Track::default(), paid_until: now };
            self.servers.entry(*address).or_insert(new).listed = now;
        }
        self.servers.retain(|_, server| now - server.listed < REMEMBER);
    }

    /// Stops all checks until the next list.
    pub fn stand_down(&mut self) {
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
        let sound =
            |track: &Track| !track.told && track.streak.as_ref().is_some_and(|run| run.last - run.first >= CLEAR_AFTER);
        let watched = self.servers.get(&address).filter(|_| self.watches(address));
        watched.is_none_or(|server| sound(&server.storage) && sound(&server.cache))
    }

    pub fn observe(&mut self, event: Event, now: Instant) -> Vec<Order> {
        match event {
            Event::Tick => {
                self.ticks += 1;
                let mut orders = self.begin(&Check::Storage, now);
                orders.extend(self.beat());
                orders
            }
            Event::Beaten(version) => {
                self.beating = false;
                version.map(|version| self.begin(&Check::Cache(version), now)).unwrap_or_default()
            }
            Event::Checked(address, check, outcome) => {
                let Some(server) = self.servers.get_mut(&address) else { return Vec::new() };
                server.track(&check).end(&check, outcome, now);
                self.accuse(&check, now)
            }
            Event::Unpublished(address, check) => {
                if let Some(server) = self.servers.get_mut(&address) {
                    server.track(&check).told = false;
                }
                Vec::new()
            }
        }
    }

    fn begin(&mut self, check: &Check, now: Instant) -> Vec<Order> {
        if self.servers.len() < 2 {
            return Vec::new();
        }
        let mut orders = Vec::new();
        for (address, server) in &mut self.servers {
            let track = server.track(check);
            if track.in_flight.is_none() {
                track.in_flight = Some(now);
                track.failing_since.get_or_insert(now);
                orders.push(Order::Check(*address, check.clone()));
            }
        }
        orders
    }

    fn beat(&mut self) -> Option<Order> {
        if self.beating || !self.ticks.is_multiple_of(TICKS_PER_BEAT) || self.servers.len() < 2 {
            return None;
        }
        let (through, _) = self.witness(&Check::Storage)?;
        self.beating = true;
        Some(Order::Beat { through })
    }

    /// Of the servers that have most lately passed this kind of check, the one that has done so for longest.
    fn witness(&mut self, kind: &Check) -> Option<(SocketAddr, Streak)> {
        let streaks =
            self.servers.iter_mut().filter_map(|(at, server)| Some((*at, server.track(kind).streak.clone()?)));
        streaks.max_by_key(|(_, streak)| (streak.last, Reverse(streak.first)))
    }

    fn accuse(&mut self, kind: &Check, now: Instant) -> Vec<Order> {
        let Some((through, streak)) = self.witness(kind) else { return Vec::new() };
        let mut orders = Vec::new();
        for (address, server) in &mut self.servers {
            if server.is_outdone(&streak) && server.afford_suspicion(now) {
                server.track(kind).told = true;
                orders.push(Order::Publish { suspect: *address, check: streak.last_check.clone(), through });
            }
        }
        orders
    }
}

impl Server {
    fn track(&mut self, check: &Check) -> &mut Track {
        match check {
            Check::Storage => &mut self.storage,
            Check::Cache(_) => &mut self.cache,
        }
    }

    fn is_outdone(&self, witness: &Streak) -> bool {
        let fails_for = |track: &Track, not_before: Instant, patience| {
            // A check that is no older than the witness's may be about to pass too.
            let has_had_its_turn = track.in_flight.is_none_or(|began| began < witness.last);
            let since = track.failing_since.filter(|_| !track.told && has_had_its_turn);
            since.is_some_and(|since| witness.last.saturating_duration_since(since.max(not_before)) >= patience)
        };
        match witness.last_check {
            Check::Storage => fails_for(&self.storage, witness.first, STORAGE_PATIENCE),
            // A server with no storage has a still cache too, which is no further news.
            Check::Cache(_) => self.storage.streak.as_ref().is_some_and(|storage| {
                !self.storage.told && fails_for(&self.cache, witness.first.max(storage.first), CACHE_PATIENCE)
            }),
        }
    }

    fn afford_suspicion(&mut self, now: Instant) -> bool {
        let paid_until = self.paid_until.max(now) + SUSPICION_SPACING;
        let affordable = paid_until - now <= SUSPICION_SPACING * SUSPICION_BURST;
        if affordable {
            self.paid_until = paid_until;
        }
        affordable
    }
}

impl Track {
    fn end(&mut self, check: &Check, outcome: Outcome, now: Instant) {
        let Some(began) = self.in_flight.take() else { return };
        let passed = outcome == Outcome::Passed;
        if outcome != Outcome::Failed {
            self.failing_since = None;
        }
        self.told &= !passed;
        let first = self.streak.as_ref().map_or(now, |streak| streak.first);
        self.streak =
            (passed && now - began <= PROMPT).then(|| Streak { first, last: began, last_check: check.clone() });
    }
}

#[cfg(test)]
mod tests;
