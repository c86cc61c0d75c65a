//! The open connections: when each is pinged, and when its silence has gone on too long.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::message::{Activity, ConnectionId, HealthAction, Opening};
use super::output::StepOutput;
use super::timing::{IDLE_LIMIT, SPARE_IDLE_LIMIT};
use crate::policy::classify::Lane;
use crate::policy::load::{HANDSHAKE, SharedTrouble, Urgency, WATCH_MOVE};

/// A server is overloaded if so many pings in a row are slow. A pause or a brief outage slows only one.
const SLOW_PINGS: u32 = 3;

/// The connections to one backend.
#[derive(Default)]
pub struct BackendConnections {
    conns: BTreeMap<ConnectionId, TrackedConnection>,
    /// When a byte last arrived on any of them, including closed ones.
    heard: Option<Instant>,
    /// The round trips of the latest pings, newest last.
    round_trips: [Option<Duration>; 3],
    best_round_trip: Option<Duration>,
    /// How many pings in a row have been slow, and when the last of them came back.
    slow_pings: (u32, Option<Instant>),
    /// When a steady stream of bytes last stopped.
    stream_stopped: Option<Instant>,
    /// Its last check found no server there.
    pub is_absent: bool,
    /// A new connection may lead to another server.
    pub may_hide: bool,
}

struct TrackedConnection {
    opening: Opening,
    opened: Instant,
    heard: Instant,
    streams: usize,
    last_used: Instant,
    retired: bool,
    /// When the ping that is unanswered was sent.
    pinged: Option<Instant>,
    /// When the last ping that was answered was sent. The server has seen all that went before it.
    answered_ping: Option<Instant>,
    trouble: ConnectionTrouble,
    is_avoided: bool,
    /// When it was last found to have been silent for a whole ping interval.
    last_lull: Instant,
    /// Since when, during this one's silence, the server has been heard steadily on the others.
    outlived: Option<Instant>,
    /// The longest that the server has been unheard on all of them, during this one's silence.
    outage: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionTrouble {
    None,
    Late,
    Avoided,
    Abandoned,
}

/// How much a backend's connections matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// It needs no connection, because it only leads to servers that have one.
    Spare,
    Standby,
    /// It carries watches or requests, and takes no new ones.
    InUse,
    Active,
}

impl TrackedConnection {
    /// The lease lane does not count: a lease request is hedged, and our own watch moves by itself.
    fn is_busy(&self) -> bool {
        self.opening.lane == Lane::Tunnel || (self.opening.lane == Lane::Main && self.streams > 0)
    }

    fn can_be_pinged(&self) -> bool {
        self.opening.round_trip.is_some()
    }

    /// Any byte counts: a pong can be queued behind a large response.
    fn silent_since(&self) -> Option<Instant> {
        self.pinged.map(|sent| sent.max(self.heard))
    }

    fn ping(&mut self, id: ConnectionId, output: &mut StepOutput) {
        if self.can_be_pinged() && self.pinged.is_none() {
            self.pinged = Some(output.now);
            output.push(HealthAction::Ping(id));
            output.reached(output.now + output.timing.ping_is_late(Duration::ZERO));
        }
    }

    fn abandon(&mut self, id: ConnectionId, output: &mut StepOutput) {
        if std::mem::replace(&mut self.trouble, ConnectionTrouble::Abandoned) != ConnectionTrouble::Abandoned {
            output.budget.charge(if self.is_busy() { WATCH_MOVE } else { 0 });
            output.push(HealthAction::Abandon(id));
        }
    }

    /// Returns whether its ping has just become late. It is avoided only if a new connection `may_do_better`.
    fn update_trouble(
        &mut self,
        id: ConnectionId,
        round_trip: Duration,
        may_do_better: bool,
        output: &mut StepOutput,
    ) -> bool {
        let timing = output.timing.clone();
        let trouble = match self.silent_since() {
            _ if self.trouble == ConnectionTrouble::Abandoned => return false,
            Some(since) if output.reached(since + timing.connection_is_avoided(round_trip)) => {
                ConnectionTrouble::Avoided
            }
            Some(since) if output.reached(since + timing.ping_is_late(round_trip)) => ConnectionTrouble::Late,
            _ => ConnectionTrouble::None,
        };
        let before = std::mem::replace(&mut self.trouble, trouble);
        // Requests that avoid it need a new connection.
        // No load delays a ping for a whole check, and a dead connection must not pass for a slow server.
        let is_dead = self.silent_since().is_some_and(|at| output.reached(at + timing.check_timeout(round_trip)));
        let is_affordable = may_do_better
            && if is_dead {
                output.budget.allows(Urgency::Reserve)
            } else {
                !output.budget.is_all_slow() && output.budget.allows(Urgency::Alarm)
            };
        let is_avoided = trouble == ConnectionTrouble::Avoided
            && (self.is_avoided
                || (is_affordable && self.silent_since().is_some_and(|at| output.is_worth_reconnecting(at))));
        if std::mem::replace(&mut self.is_avoided, is_avoided) != is_avoided {
            output.push(HealthAction::Avoid(id, is_avoided));
        }
        before == ConnectionTrouble::None && trouble > ConnectionTrouble::None
    }

    /// Gives up a connection that stays silent while its server, last `heard` then, answers on others.
    fn abandon_if_silent_alone(
        &mut self,
        id: ConnectionId,
        heard: Option<Instant>,
        round_trip: Duration,
        output: &mut StepOutput,
    ) {
        let timing = output.timing.clone();
        let silence = self.silent_since().filter(|_| self.trouble == ConnectionTrouble::Avoided).zip(heard);
        self.outage = silence.map_or(Duration::ZERO, |(_, heard)| self.outage.max(output.now - heard));
        let Some((since, heard)) =
            silence.filter(|(since, heard)| heard > since && !output.reached(*heard + timing.contact_gap(round_trip)))
        else {
            self.outlived = None;
            return;
        };
        let outlived = *self.outlived.get_or_insert(heard);
        let blip = if self.outage > timing.longest_blip(round_trip) { Duration::ZERO } else { outlived - since };
        // Compare with when the server was last heard, not with the clock: a new outage may have begun since.
        if heard >= outlived + timing.connection_is_abandoned(blip, round_trip) && !output.budget.is_all_slow() {
            self.abandon(id, output);
        }
    }
}

impl BackendConnections {
    pub fn opened(&mut self, id: ConnectionId, opening: Opening, now: Instant) {
        self.heard = Some(now);
        if let Some(round_trip) = opening.round_trip {
            self.measured(round_trip);
        }
        let conn = TrackedConnection {
            opening,
            opened: now,
            heard: now,
            streams: 0,
            last_used: now,
            retired: false,
            pinged: None,
            answered_ping: None,
            trouble: ConnectionTrouble::None,
            is_avoided: false,
            last_lull: now,
            outlived: None,
            outage: Duration::ZERO,
        };
        self.conns.insert(id, conn);
    }

    pub fn update(&mut self, id: ConnectionId, activity: Activity, now: Instant) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        if activity.used || activity.streams > 0 || conn.streams > 0 {
            conn.last_used = now;
        }
        conn.heard = conn.heard.max(activity.heard);
        conn.streams = activity.streams;
        conn.retired = activity.retired;
        self.heard = self.heard.max(Some(conn.heard));
    }

    /// Returns whether the pong was late, with no server prompt meanwhile.
    pub fn pong(&mut self, id: ConnectionId, output: &mut StepOutput) -> bool {
        let now = output.now;
        let late = output.timing.ping_is_late(self.round_trip());
        let Some(conn) = self.conns.get_mut(&id) else { return false };
        let Some(sent) = conn.pinged.take() else { return false };
        if now - sent <= late {
            output.last_prompt = now;
        }
        conn.answered_ping = Some(sent);
        conn.heard = now;
        self.heard = Some(now);
        self.measured(now - sent);
        let (count, last) = self.slow_pings;
        if last <= Some(sent) {
            let is_slow = now - sent > output.timing.ping_is_late(self.best_round_trip.unwrap_or_default());
            self.slow_pings = (if is_slow { count + 1 } else { 0 }, Some(now));
        }
        if self.slow_pings.0 >= SLOW_PINGS && output.budget.is_all_slow() {
            output.budget.enter_all_slow(SharedTrouble { is_overload: true, refuses_writes: false });
        }
        output.last_prompt < sent
    }

    /// Forgets a connection. Returns whether the server closed it unexpectedly.
    pub fn closed(&mut self, id: ConnectionId) -> bool {
        self.conns.remove(&id).is_some_and(|conn| conn.can_be_pinged() && !conn.retired)
    }

    fn measured(&mut self, round_trip: Duration) {
        self.round_trips = [self.round_trips[1], self.round_trips[2], Some(round_trip)];
        self.best_round_trip = Some(self.best_round_trip.map_or(round_trip, |best| best.min(round_trip)));
    }

    /// What so many `requests` cost the server. With no connection to take them they wait on this host, and may never
    /// arrive. The pooled connection that they wait for is charged for once it has opened.
    pub fn cost(&self, requests: u32, fresh: bool) -> u32 {
        match fresh {
            true => HANDSHAKE,
            false if self.conns.values().all(|conn| conn.is_avoided || conn.retired) => 0,
            false => requests,
        }
    }

    /// Whether a steady stream, such as that of a busy watch, has stopped since `time`.
    pub fn has_stream_stopped_since(&self, time: Instant) -> bool {
        self.stream_stopped >= Some(time)
    }

    /// The least of the last few round trips, since one ping can be delayed by a brief outage.
    pub fn round_trip(&self) -> Duration {
        self.round_trips.into_iter().flatten().min().unwrap_or_default()
    }

    pub fn heard(&self) -> Option<Instant> {
        self.heard
    }

    /// Whether callers have watches, requests or tunnels on it.
    pub fn is_busy(&self) -> bool {
        self.conns.values().any(TrackedConnection::is_busy)
    }

    /// Whether it has been pinged, and silent on every connection for a while.
    pub fn is_unheard(&self) -> bool {
        let mut avoided = self.conns.values().filter(|conn| conn.trouble >= ConnectionTrouble::Avoided);
        avoided.any(|conn| conn.silent_since() >= self.heard)
    }

    pub fn has_late_ping(&self) -> bool {
        self.conns.values().any(|conn| matches!(conn.trouble, ConnectionTrouble::Late | ConnectionTrouble::Avoided))
    }

    /// Whether the server has been heard after `time`, or has no connection that could show it. If not, it is pinged.
    pub fn shows_life_after(&mut self, time: Instant, output: &mut StepOutput) -> bool {
        let usable =
            |conn: &TrackedConnection| conn.can_be_pinged() && conn.opening.own && !conn.retired && !conn.is_avoided;
        let Some((id, conn)) = self.conns.iter_mut().find(|(_, conn)| self.heard <= Some(time) && usable(conn)) else {
            return true;
        };
        conn.ping(*id, output);
        false
    }

    /// Whether the client has a connection in this lane that takes requests.
    pub fn has(&self, lane: Lane) -> bool {
        self.conns.values().any(|conn| conn.opening.own && conn.opening.lane == lane && !conn.retired)
    }

    pub fn is_current(&self, id: ConnectionId) -> bool {
        self.conns.get(&id).is_some_and(|conn| !conn.retired)
    }

    /// Whether the server has answered a ping that was sent on this connection at `since` or later. If it has not,
    /// one is sent. Where there are no pings, any sign of life has to do.
    pub fn answered_ping_since(&mut self, id: ConnectionId, since: Instant, output: &mut StepOutput) -> bool {
        let Some(conn) = self.conns.get_mut(&id).filter(|_| output.reached(since)) else { return false };
        let answered_ping = !conn.can_be_pinged() || conn.answered_ping >= Some(since);
        if !answered_ping {
            conn.ping(id, output);
        }
        answered_ping
    }

    /// Gives up every connection that is older than `time`, since it may lead to a server that has failed.
    pub fn abandon_before(&mut self, time: Instant, output: &mut StepOutput) {
        let old = self.conns.iter_mut().filter(|(_, conn)| conn.opened < time);
        for (id, conn) in old {
            conn.abandon(*id, output);
        }
    }

    pub fn close_all(&mut self, output: &mut StepOutput) {
        for id in std::mem::take(&mut self.conns).into_keys() {
            output.push(HealthAction::Close(id));
        }
    }

    /// Pings, and closes what is idle or dead. Returns whether a ping has just become late.
    pub fn step(&mut self, role: Role, output: &mut StepOutput) -> bool {
        let timing = output.timing.clone();
        let round_trip = self.round_trip();
        let heard = self.heard;
        // The leases' connection needs no frequent pings while a busy one's say the same.
        let watched = self.conns.values().any(|conn| conn.is_busy() && conn.can_be_pinged());
        let troubled = self.has_late_ping();
        let stands_in = role >= Role::InUse && !watched;
        let idle_limit = if role == Role::Spare { SPARE_IDLE_LIMIT } else { IDLE_LIMIT };
        let mut late = false;
        self.conns.retain(|&id, conn| {
            let unused = conn.streams == 0 && !conn.is_busy();
            let idle = unused && (conn.retired || output.reached(conn.last_used + idle_limit));
            if idle || conn.silent_since().is_some_and(|since| output.reached(since + timing.connection_is_dead())) {
                output.push(HealthAction::Close(id));
                return false;
            }
            // Behind one address, any connection may be the only one that leads to a healthy server.
            let is_wanted = troubled || (stands_in && conn.opening.lane == Lane::Lease);
            let often = conn.is_busy() || (is_wanted && conn.opening.own);
            if output.reached(conn.heard + timing.ping_interval(often)) {
                let lull = std::mem::replace(&mut conn.last_lull, output.now);
                if conn.is_busy() && conn.heard >= lull + timing.steady_stream() {
                    self.stream_stopped = Some(conn.heard);
                }
                conn.ping(id, output);
            }
            // A server that is silent on all of them gets one new connection, from its evaluation.
            let may_do_better = self.may_hide || self.is_absent || heard > conn.silent_since();
            late |= conn.update_trouble(id, round_trip, may_do_better, output);
            conn.abandon_if_silent_alone(id, heard, round_trip, output);
            true
        });
        late
    }
}

/// Every backend's connections.
#[derive(Default)]
pub struct ConnectionTable {
    backends: BTreeMap<SocketAddr, BackendConnections>,
    owners: BTreeMap<ConnectionId, SocketAddr>,
}

impl ConnectionTable {
    pub fn to(&mut self, address: SocketAddr) -> &mut BackendConnections {
        self.backends.entry(address).or_default()
    }

    pub fn opened(&mut self, id: ConnectionId, opening: Opening, now: Instant) {
        self.owners.insert(id, opening.address);
        self.to(opening.address).opened(id, opening, now);
    }

    pub fn owner(&self, id: ConnectionId) -> Option<SocketAddr> {
        self.owners.get(&id).copied()
    }

    /// Forgets a connection. Returns its backend if the server closed it unexpectedly.
    pub fn closed(&mut self, id: ConnectionId) -> Option<SocketAddr> {
        self.owners.remove(&id).filter(|address| self.to(*address).closed(id))
    }

    /// The round trip to the farthest backend.
    pub fn longest_round_trip(&self) -> Duration {
        self.backends.values().map(BackendConnections::round_trip).max().unwrap_or_default()
    }

    /// Closes, as they become idle, the connections to addresses that are no longer backends.
    pub fn wind_down(&mut self, is_backend: impl Fn(SocketAddr) -> bool, output: &mut StepOutput) {
        self.backends.retain(|address, conns| {
            is_backend(*address) || {
                conns.step(Role::Spare, output);
                !conns.conns.is_empty()
            }
        });
    }
}
