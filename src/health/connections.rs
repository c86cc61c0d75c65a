//! The open connections: when each is pinged, and when its silence has gone on too long.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::Instant;

use super::message::{Action, Activity, ConnectionId, Opening};
use super::output::Agenda;
use super::timing::{IDLE_LIMIT, SPARE_IDLE_LIMIT};
use crate::policy::classify::Lane;

/// The connections to one backend.
#[derive(Default)]
pub struct Links {
    links: BTreeMap<ConnectionId, Link>,
    /// On any of them, closed ones too.
    heard: Option<Instant>,
    /// The latest pings', newest last.
    round_trips: [Option<Duration>; 3],
}

struct Link {
    opening: Opening,
    opened: Instant,
    heard: Instant,
    streams: usize,
    last_used: Instant,
    retired: bool,
    /// When the ping that is unanswered was sent.
    pinged: Option<Instant>,
    /// When the last ping that was answered was sent. The server has seen all that went before it.
    echoed: Option<Instant>,
    trouble: Trouble,
    /// Since when, during this one's silence, the server has been heard steadily on the others.
    outlived: Option<Instant>,
    /// The longest that the server has been unheard on all of them, during this one's silence.
    outage: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    None,
    Late,
    Avoided,
    Abandoned,
}

/// How much a backend's connections matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    InUse,
    Standby,
    /// It needs none.
    Spare,
}

impl Link {
    /// The leases' lane does not count: a lease request looks after itself, and so does our own watch.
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

    fn ping(&mut self, id: ConnectionId, agenda: &mut Agenda) {
        if self.can_be_pinged() && self.pinged.is_none() {
            self.pinged = Some(agenda.now);
            agenda.order(Action::Ping(id));
            agenda.again();
        }
    }

    fn abandon(&mut self, id: ConnectionId, agenda: &mut Agenda) {
        if std::mem::replace(&mut self.trouble, Trouble::Abandoned) != Trouble::Abandoned {
            agenda.order(Action::Abandon(id));
        }
    }

    /// Returns whether its ping has just become late.
    fn judge_silence(&mut self, id: ConnectionId, round_trip: Duration, agenda: &mut Agenda) -> bool {
        let timing = agenda.timing.clone();
        let trouble = match self.silent_since() {
            _ if self.trouble == Trouble::Abandoned => return false,
            Some(since) if agenda.reached(since + timing.link_is_avoided(round_trip)) => Trouble::Avoided,
            Some(since) if agenda.reached(since + timing.ping_is_late(round_trip)) => Trouble::Late,
            _ => Trouble::None,
        };
        let before = std::mem::replace(&mut self.trouble, trouble);
        if (before == Trouble::Avoided) != (trouble == Trouble::Avoided) {
            agenda.order(Action::Avoid(id, trouble == Trouble::Avoided));
        }
        before == Trouble::None && trouble > Trouble::None
    }

    /// Gives up a connection that stays silent while its server, last `heard` then, answers on others.
    fn judge_alone(&mut self, id: ConnectionId, heard: Option<Instant>, round_trip: Duration, agenda: &mut Agenda) {
        let timing = agenda.timing.clone();
        let silence = self.silent_since().filter(|_| self.trouble == Trouble::Avoided).zip(heard);
        self.outage = silence.map_or(Duration::ZERO, |(_, heard)| self.outage.max(agenda.now - heard));
        let Some((since, heard)) = silence
            .filter(|(since, heard)| heard > since && !agenda.reached(*heard + timing.hearing_is_broken(round_trip)))
        else {
            self.outlived = None;
            return;
        };
        let outlived = *self.outlived.get_or_insert(heard);
        let blink = if self.outage > timing.longest_blink(round_trip) { Duration::ZERO } else { outlived - since };
        // By when it was heard, not by the clock: a new blink may have begun since.
        if heard >= outlived + timing.link_is_abandoned(blink, round_trip) {
            self.abandon(id, agenda);
        }
    }
}

impl Links {
    pub fn opened(&mut self, id: ConnectionId, opening: Opening, now: Instant) {
        self.heard = Some(now);
        opening.round_trip.into_iter().for_each(|round_trip| self.measured(round_trip));
        let link = Link {
            opening,
            opened: now,
            heard: now,
            streams: 0,
            last_used: now,
            retired: false,
            pinged: None,
            echoed: None,
            trouble: Trouble::None,
            outlived: None,
            outage: Duration::ZERO,
        };
        self.links.insert(id, link);
    }

    pub fn update(&mut self, id: ConnectionId, activity: Activity, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        if activity.used || activity.streams > 0 || link.streams > 0 {
            link.last_used = now;
        }
        link.heard = link.heard.max(activity.heard);
        link.streams = activity.streams;
        link.retired = activity.retired;
        self.heard = self.heard.max(Some(link.heard));
    }

    pub fn pong(&mut self, id: ConnectionId, now: Instant) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let Some(sent) = link.pinged.take() else { return };
        link.echoed = Some(sent);
        link.heard = now;
        self.heard = Some(now);
        self.measured(now - sent);
    }

    /// Returns whether that was the server's doing, and a surprise.
    pub fn closed(&mut self, id: ConnectionId) -> bool {
        self.links.remove(&id).is_some_and(|link| link.can_be_pinged() && !link.retired)
    }

    fn measured(&mut self, round_trip: Duration) {
        self.round_trips = [self.round_trips[1], self.round_trips[2], Some(round_trip)];
    }

    /// The least of the last few, since one ping can sit out a blink.
    pub fn round_trip(&self) -> Duration {
        self.round_trips.into_iter().flatten().min().unwrap_or_default()
    }

    pub fn heard(&self) -> Option<Instant> {
        self.heard
    }

    /// Whether callers have watches, requests or tunnels on it.
    pub fn is_busy(&self) -> bool {
        self.links.values().any(Link::is_busy)
    }

    /// Whether it has been pinged, and silent on every connection for a while.
    pub fn is_unheard(&self) -> bool {
        let mut avoided = self.links.values().filter(|link| link.trouble >= Trouble::Avoided);
        avoided.any(|link| link.silent_since() >= self.heard)
    }

    /// Whether the client has a connection in this lane that takes requests.
    pub fn has(&self, lane: Lane) -> bool {
        self.links.values().any(|link| link.opening.own && link.opening.lane == lane && !link.retired)
    }

    pub fn is_current(&self, id: ConnectionId) -> bool {
        self.links.get(&id).is_some_and(|link| !link.retired)
    }

    /// Whether the server has answered a ping that was sent on this connection at `since` or later. If it has not,
    /// one is sent. Where there are no pings, any sign of life has to do.
    pub fn echoes(&mut self, id: ConnectionId, since: Instant, agenda: &mut Agenda) -> bool {
        let Some(link) = self.links.get_mut(&id).filter(|_| agenda.reached(since)) else { return false };
        let echoed = !link.can_be_pinged() || link.echoed >= Some(since);
        if !echoed {
            link.ping(id, agenda);
        }
        echoed
    }

    /// Gives up every connection that is older than `time`, since it may lead to a server that has failed.
    pub fn abandon_before(&mut self, time: Instant, agenda: &mut Agenda) {
        let old = self.links.iter_mut().filter(|(_, link)| link.opened < time);
        old.for_each(|(id, link)| link.abandon(*id, agenda));
    }

    pub fn close_all(&mut self, agenda: &mut Agenda) {
        std::mem::take(&mut self.links).into_keys().for_each(|id| agenda.order(Action::Close(id)));
    }

    /// Pings, and closes what is idle or dead. Returns whether a ping has just become late.
    pub fn step(&mut self, role: Role, agenda: &mut Agenda) -> bool {
        let timing = agenda.timing.clone();
        let round_trip = self.round_trip();
        let heard = self.heard;
        // The leases' connection needs no frequent pings while a busy one's say the same.
        let watched = self.links.values().any(|link| link.is_busy() && link.can_be_pinged());
        let troubled = self.links.values().any(|link| matches!(link.trouble, Trouble::Late | Trouble::Avoided));
        let stands_in = role == Role::InUse && !watched;
        let idle_limit = if role == Role::Spare { SPARE_IDLE_LIMIT } else { IDLE_LIMIT };
        let mut late = false;
        self.links.retain(|&id, link| {
            let unused = link.streams == 0 && !link.is_busy();
            let idle = unused && (link.retired || agenda.reached(link.last_used + idle_limit));
            if idle || link.silent_since().is_some_and(|since| agenda.reached(since + timing.link_is_dead())) {
                agenda.order(Action::Close(id));
                return false;
            }
            // Behind one address, any connection may be the only one that leads to a sound server.
            let is_wanted = troubled || (stands_in && link.opening.lane == Lane::Lease);
            let often = link.is_busy() || (is_wanted && link.opening.own);
            if agenda.reached(link.heard + timing.ping_interval(often)) {
                link.ping(id, agenda);
            }
            late |= link.judge_silence(id, round_trip, agenda);
            link.judge_alone(id, heard, round_trip, agenda);
            true
        });
        late
    }
}

/// Every backend's connections.
#[derive(Default)]
pub struct Network {
    backends: BTreeMap<SocketAddr, Links>,
    owners: BTreeMap<ConnectionId, SocketAddr>,
}

impl Network {
    pub fn to(&mut self, address: SocketAddr) -> &mut Links {
        self.backends.entry(address).or_default()
    }

    pub fn opened(&mut self, id: ConnectionId, opening: Opening, now: Instant) {
        self.owners.insert(id, opening.address);
        self.to(opening.address).opened(id, opening, now);
    }

    pub fn owner(&self, id: ConnectionId) -> Option<SocketAddr> {
        self.owners.get(&id).copied()
    }

    /// Returns its backend, if that was the server's doing.
    pub fn closed(&mut self, id: ConnectionId) -> Option<SocketAddr> {
        self.owners.remove(&id).filter(|address| self.to(*address).closed(id))
    }

    /// To the farthest backend.
    pub fn longest_round_trip(&self) -> Duration {
        self.backends.values().map(Links::round_trip).max().unwrap_or_default()
    }

    /// Lets the connections run out that lead to addresses which are backends no more.
    pub fn wind_down(&mut self, is_backend: impl Fn(SocketAddr) -> bool, agenda: &mut Agenda) {
        self.backends.retain(|address, links| {
            is_backend(*address) || {
                links.step(Role::Spare, agenda);
                !links.links.is_empty()
            }
        });
    }
}
