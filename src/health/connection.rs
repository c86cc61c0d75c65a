//! One open connection, and when its silence has gone on too long.

use std::time::Duration;

use tokio::time::Instant;

use super::message::{ConnectionId, HealthAction, Opening};
use super::output::StepOutput;
use crate::policy::classify::Lane;
use crate::policy::load::{Urgency, WATCH_MOVE};

pub struct TrackedConnection {
    pub opening: Opening,
    pub opened: Instant,
    pub heard: Instant,
    pub progressed: Instant,
    pub streams: usize,
    pub last_used: Instant,
    pub retired: bool,
    /// When the ping that is unanswered was sent.
    pub pinged: Option<Instant>,
    /// When the last ping that was answered was sent. The server has seen all that went before it.
    pub answered_ping: Option<Instant>,
    /// When a pong last came late. What was sent before it may have arrived only then.
    pub delayed_until: Option<Instant>,
    pub trouble: ConnectionTrouble,
    pub is_avoided: bool,
    /// When it was last found to have been silent for a whole ping interval.
    pub last_lull: Instant,
    /// Since when, during this one's silence, the server has been heard steadily on the others.
    outlived: Option<Instant>,
    /// When a ping was last sent, and then answered, on a connection that was open before this one's was.
    pub outlived_by_older: Option<Instant>,
    /// The longest that the server has been unheard on all of them, during this one's silence.
    outage: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectionTrouble {
    None,
    Late,
    Avoided,
    Abandoned,
}

impl TrackedConnection {
    pub fn new(opening: Opening, now: Instant) -> Self {
        Self {
            opening,
            opened: now,
            heard: now,
            progressed: now,
            streams: 0,
            last_used: now,
            retired: false,
            pinged: None,
            answered_ping: None,
            delayed_until: None,
            trouble: ConnectionTrouble::None,
            is_avoided: false,
            last_lull: now,
            outlived: None,
            outlived_by_older: None,
            outage: Duration::ZERO,
        }
    }

    /// The lease lane does not count: a lease request is hedged, and our own watch moves by itself.
    pub fn is_busy(&self) -> bool {
        self.opening.lane == Lane::Tunnel || (self.opening.lane == Lane::Main && self.streams > 0)
    }

    pub fn is_carrier(&self) -> bool {
        self.opening.own && self.opening.lane == Lane::Main && self.streams > 0 && !self.retired
    }

    pub fn can_be_pinged(&self) -> bool {
        self.opening.round_trip.is_some()
    }

    /// Any byte counts: a pong can be queued behind a large response.
    pub fn silent_since(&self) -> Option<Instant> {
        self.pinged.map(|sent| sent.max(self.heard))
    }

    /// A trickle of events does not count: it goes on while nothing of ours gets through.
    pub fn blocked_since(&self) -> Option<Instant> {
        self.pinged.map(|sent| sent.max(self.progressed))
    }

    pub fn ping(&mut self, id: ConnectionId, output: &mut StepOutput) {
        if self.can_be_pinged() && self.pinged.is_none() {
            self.pinged = Some(output.now);
            output.push(HealthAction::Ping(id));
            output.reached(output.now + output.timing.ping_is_late(Duration::ZERO));
        }
    }

    pub fn abandon(&mut self, id: ConnectionId, output: &mut StepOutput) {
        if std::mem::replace(&mut self.trouble, ConnectionTrouble::Abandoned) != ConnectionTrouble::Abandoned {
            output.budget.charge(if self.is_busy() { WATCH_MOVE } else { 0 });
            output.push(HealthAction::Abandon(id));
        }
    }

    /// Returns whether its ping has just become late. It is avoided only if a new connection `may_do_better`.
    pub fn update_trouble(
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
    pub fn abandon_if_silent_alone(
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
        let is_long = self.outage > timing.longest_blip(round_trip);
        let blip = if is_long { Duration::ZERO } else { outlived - since };
        // Compare with when the server was last heard, not with the clock: a new outage may have begun since.
        let is_alone = !output.budget.is_all_slow() && !output.loss.may_be_lossy(output.now);
        // If only new connections work after a long outage, the old ones are lost, or far from their next try.
        let is_lost = is_long && self.outlived_by_older < Some(since);
        let wait = match is_lost {
            true if self.outage > 2 * timing.longest_blip(round_trip) => Duration::ZERO,
            true => timing.second_chance(round_trip),
            false => timing.connection_is_abandoned(blip, round_trip),
        };
        if is_alone && heard >= outlived + wait {
            self.abandon(id, output);
        }
    }
}
