//! The open connections to each backend: when they are pinged or closed, and what they show together.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::connection::{ConnectionTrouble, TrackedConnection};
use super::message::{Activity, ConnectionId, HealthAction, Opening};
use super::output::StepOutput;
use super::timing::{IDLE_LIMIT, SPARE_IDLE_LIMIT};
use crate::policy::classify::Lane;
use crate::policy::load::{HANDSHAKE, SharedTrouble};

/// A server is overloaded if so many pings in a row are slow. A pause or a brief outage slows only one.
const SLOW_PINGS: u32 = 3;

/// No distance accounts for a longer round trip.
const FARTHEST: Duration = Duration::from_millis(1200);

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
    /// When the first and the latest of an unbroken run of prompt pings were sent.
    prompt_pings: Option<(Instant, Instant)>,
    /// When a pong last came late.
    delayed: Option<Instant>,
    /// When the server last reset a connection, as a host does that has restarted.
    reset: Option<Instant>,
    /// When a steady stream of bytes last stopped.
    stream_stopped: Option<Instant>,
    /// Its last check found no server there.
    pub is_absent: bool,
    /// A new connection may lead to another server.
    pub may_hide: bool,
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

impl BackendConnections {
    pub fn opened(&mut self, id: ConnectionId, opening: Opening, now: Instant) {
        self.heard = Some(now);
        if let Some(round_trip) = opening.round_trip {
            self.measured(round_trip);
        }
        self.conns.insert(id, TrackedConnection::new(opening, now));
    }

    /// Returns whether the server may have restarted. One that closes a connection in order can reset it too.
    pub fn update(&mut self, id: ConnectionId, activity: Activity, now: Instant) -> bool {
        let Some(conn) = self.conns.get_mut(&id) else { return false };
        let was_reset = activity.was_reset && (conn.streams > 0 || !conn.retired) && conn.can_be_pinged();
        if activity.used || activity.streams > 0 || conn.streams > 0 {
            conn.last_used = now;
        }
        conn.heard = conn.heard.max(activity.heard);
        conn.progressed = conn.progressed.max(activity.progressed);
        conn.streams = activity.streams;
        conn.retired = activity.retired;
        self.heard = self.heard.max(Some(conn.heard));
        self.reset = if was_reset { Some(now) } else { self.reset };
        was_reset
    }

    /// Returns whether the pong was late, with no server prompt meanwhile.
    pub fn pong(&mut self, id: ConnectionId, output: &mut StepOutput) -> bool {
        let now = output.now;
        let late = output.timing.ping_is_late(self.round_trip());
        let resent = output.timing.ping_was_resent(self.round_trip());
        let gap = output.timing.contact_gap(self.round_trip());
        let Some(conn) = self.conns.get_mut(&id) else { return false };
        let Some(sent) = conn.pinged.take() else { return false };
        if now - sent <= late {
            output.last_prompt = now;
        }
        output.loss.pong(sent, now, now - sent > resent);
        // A pause for this connection's handshake, as after a GOAWAY, was no outage.
        let handshake = 4 * conn.opening.round_trip.unwrap_or_default();
        let pause = |latest| if conn.opened > latest { gap + handshake } else { gap };
        let run = self.prompt_pings.filter(|(_, latest)| sent <= *latest + pause(*latest));
        self.prompt_pings =
            (now - sent <= resent).then(|| run.map_or((sent, sent), |(first, latest)| (first, latest.max(sent))));
        conn.answered_ping = Some(sent);
        conn.delayed_until = if now - sent > resent { Some(now) } else { conn.delayed_until };
        self.delayed = self.delayed.max(conn.delayed_until);
        conn.heard = now;
        let opened = conn.opened;
        for other in self.conns.values_mut().filter(|other| other.pinged > Some(opened)) {
            other.outlived_by_older = Some(sent);
        }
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
        // A longer route gives steady times, which no queue does.
        let is_steady =
            |other: &Option<Duration>| other.is_some_and(|other| other.abs_diff(round_trip) < round_trip / 20);
        let is_new_route = round_trip < FARTHEST && self.round_trips.iter().all(is_steady);
        self.best_round_trip =
            self.best_round_trip.filter(|best| *best < round_trip && !is_new_route).or(Some(round_trip));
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

    /// Whether it still answers pings, and the last of them slowly.
    pub fn is_backlogged(&self, output: &StepOutput) -> bool {
        matches!(self.slow_pings, (1.., Some(last)) if output.now - last < output.timing.0.check_timeout)
    }

    pub fn is_lossy(&self, output: &StepOutput) -> bool {
        output.loss.is_lossy(self.delayed, output.now)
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

    /// Whether a probe would not just pile up at a frozen server: it has just been heard, or the probe will wait for a
    /// late ping's answer. If neither, it is pinged.
    pub fn is_fit_to_probe(&mut self, output: &mut StepOutput) -> bool {
        let lately = output.now.checked_sub(output.timing.ping_is_late(Duration::ZERO)).unwrap_or(output.now);
        self.has_late_ping() || self.shows_life_after(lately, output)
    }

    /// Whether the client has a connection in this lane that takes requests.
    pub fn has(&self, lane: Lane) -> bool {
        self.conns.values().any(|conn| conn.opening.own && conn.opening.lane == lane && !conn.retired)
    }

    /// The client's connections that carry its watches or requests, and can take a check.
    pub fn carriers(&self) -> Vec<ConnectionId> {
        self.conns.iter().filter(|(_, conn)| conn.is_carrier()).map(|(id, _)| *id).collect()
    }

    pub fn is_current(&self, id: ConnectionId) -> bool {
        self.conns.get(&id).is_some_and(|conn| !conn.retired)
    }

    /// Whether the server has had for `span` what was `sent` on this connection: it has answered a ping from that much
    /// later. If it has not, one is sent. Where there are no pings, any sign of life has to do.
    pub fn has_had_for(&mut self, id: ConnectionId, sent: Instant, span: Duration, output: &mut StepOutput) -> bool {
        let Some(conn) = self.conns.get_mut(&id) else { return false };
        let since = conn.delayed_until.map_or(sent, |delayed| delayed.max(sent)) + span;
        if !output.reached(since) {
            return false;
        }
        let answered_ping = !conn.can_be_pinged() || conn.answered_ping >= Some(since);
        if !answered_ping {
            conn.ping(id, output);
        }
        answered_ping
    }

    /// Gives up every connection that is older than `time`, since it may lead to a server that has failed. If the one
    /// that does is known, those that have checks of their own are kept.
    pub fn abandon_before(&mut self, time: Instant, failed: Option<ConnectionId>, output: &mut StepOutput) {
        for (id, conn) in self.conns.iter_mut().filter(|(_, conn)| conn.opened < time) {
            if failed.is_none_or(|failed| failed == *id || !conn.is_carrier()) {
                conn.abandon(*id, output);
            }
        }
    }

    /// Pings the client's busy connections, since bytes that arrive do not show that ours do.
    pub fn ping_carriers(&mut self, output: &mut StepOutput) {
        // A server that has sent its last byte on a retired one would answer a ping with a reset, and lose the rest.
        for (id, conn) in self.conns.iter_mut().filter(|(_, conn)| conn.opening.own && conn.is_busy() && !conn.retired)
        {
            if conn.answered_ping.is_none_or(|sent| output.now >= sent + output.timing.ping_interval(true)) {
                conn.ping(*id, output);
            }
        }
    }

    /// Gives up the client's busy connections that are blocked, as by a path that drops full-size packets. They are
    /// closed if that goes on. Returns each, and since when it is blocked.
    pub fn abandon_blocked(&mut self, output: &mut StepOutput) -> Vec<(ConnectionId, Instant)> {
        let timing = output.timing.clone();
        let wait = timing.connection_is_blocked(self.round_trip());
        let Some((steady, latest)) = self.prompt_pings.filter(|_| !output.loss.may_be_lossy(output.now)) else {
            return Vec::new();
        };
        let gap = timing.contact_gap(self.round_trip());
        let silent_wait = timing.connection_is_abandoned(Duration::ZERO, self.round_trip());
        let blocked_for = |(id, conn): (&ConnectionId, &TrackedConnection)| {
            let since = conn.blocked_since().filter(|_| conn.opening.own && conn.is_busy())?;
            // After an outage, its next retransmission may be as far off as that was long.
            let had_outage = steady > since + gap;
            let from = if had_outage { steady + (steady - since) * 3 / 2 } else { since.max(steady) };
            let wait = if !had_outage && conn.heard <= since { silent_wait } else { wait };
            Some((*id, since, latest.checked_duration_since(from).filter(|lasted| *lasted >= wait)?))
        };
        let mut blocked = Vec::new();
        for (id, since, lasted) in self.conns.iter().filter_map(blocked_for).collect::<Vec<_>>() {
            // A firewall that forgets its flows kills the older connections too, and that is no fault of the server's.
            if let Some(conn) = self.conns.get_mut(&id).filter(|conn| conn.outlived_by_older > Some(since)) {
                conn.abandon(id, output);
                blocked.push((id, since));
            }
            if lasted >= timing.transfer_has_stalled().max(2 * wait) {
                self.conns.remove(&id);
                output.push(HealthAction::Close(id));
            }
        }
        blocked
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
        let late = timing.ping_is_late(round_trip);
        let troubled = self.conns.values().any(|conn| {
            conn.blocked_since().is_some_and(|since| output.now >= since + late)
                && (conn.trouble != ConnectionTrouble::Abandoned || conn.is_busy())
        });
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
            let is_wanted = stands_in && conn.opening.lane == Lane::Lease;
            let often = conn.is_busy() || (is_wanted && conn.opening.own);
            // While another is in trouble, only pongs show that the way to the server is clear. Behind one address, this
            // may also be the only one that leads to a healthy server.
            if troubled
                && conn.opening.own
                && !conn.is_busy()
                && output.reached(conn.answered_ping.unwrap_or(conn.opened) + timing.ping_interval(true))
            {
                conn.ping(id, output);
            }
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
            // Its own reset would come only with its next retransmission.
            if conn.trouble == ConnectionTrouble::Avoided && self.reset > conn.silent_since() && heard > self.reset {
                conn.abandon(id, output);
            }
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
