//! How much later than the direct client the proxied one may be, and what excuses a request that broke.
//!
//! The two do not have the same luck. A fault may strike only the proxy's server, and their packets are lost at
//! different moments. Each allowance is the most that such luck can cost; `docs/simulation.md` lists them.

use std::time::Duration;

use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::{ScheduledFault, SimFault};
use crate::simulation::history::{History, Work};
use crate::simulation::net::Side;
use crate::simulation::scenario::Scenario;
use crate::simulation::state::ServerFault;

const BASE: Duration = ms(250);
/// A new connection takes three round trips, and the request a fourth.
const ROUND_TRIPS: u32 = 4;
/// For a large body, and for what waits behind it, on a connection whose window an earlier loss has shrunk.
const BULK_ROUND_TRIPS: u32 = 12;
/// After a longer blink the proxy does not wait for a connection's next retransmission.
const LONG_BLINK: Duration = ms(4500);
/// The silence after which the proxy may cut what waits on a server.
const CUT_AFTER: Duration = secs(5);
const LARGE: usize = 100_000;
/// Checking one server against another, and moving there.
const MOVE_ROUND_TRIPS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Renewal,
    Event,
    List,
    Write,
}

pub struct Margins<'a> {
    pub scenario: &'a Scenario,
    pub history: &'a History,
}

impl Margins<'_> {
    /// For something that began at `from`, and that the proxied client finished at `to`.
    pub fn lateness(&self, subject: Subject, from: Duration, to: Duration) -> Duration {
        let round_trip = self.farthest(from, to);
        let allowances = self.during(from, to).map(|strike| self.allowance(strike, subject, round_trip));
        let bulk = if subject != Subject::Renewal && self.carries_bulk(from, to) { BULK_ROUND_TRIPS } else { 0 };
        BASE + round_trip * (ROUND_TRIPS + bulk) + allowances.sum::<Duration>()
    }

    /// A request may break with a server or a connection that failed under it, or too shortly before it to be known.
    pub fn excuses_break(&self, from: Duration, to: Duration) -> bool {
        let destroys = |strike: &ScheduledFault| match strike.fault {
            // A server that is silent for less than this may answer yet, as it then does on a direct connection.
            SimFault::Server(_, ServerFault::Freeze) => {
                to.min(strike.at + strike.lasts + self.farthest(from, to)) >= strike.at + CUT_AFTER
            }
            SimFault::Server(_, server_fault) => !server_fault.is_stall(),
            fault => matches!(fault, SimFault::NoLeader | SimFault::ForgottenFlows | SimFault::ResetFlows),
        };
        let unknown_since = from.saturating_sub(self.lateness(Subject::List, from, to));
        // No small request shows such a path, however long it has been so.
        let is_hidden = |strike: &ScheduledFault| matches!(strike.fault, SimFault::DropsLargePackets(_));
        self.during(from, to).any(is_hidden)
            || (self.during(from, to).any(destroys) && self.during(from, to).any(|strike| strike.at >= unknown_since))
    }

    /// Whether anything gave a reason to end a watch. A short blink, slow or leaderless storage, a flapping list, a wrong
    /// suspicion and a step of the clock give none.
    pub fn excuses_move(&self, at: Duration) -> bool {
        let moves = |strike: &ScheduledFault| {
            matches!(
                strike.fault,
                SimFault::Server(..)
                    | SimFault::Drain(_)
                    | SimFault::Loss(_)
                    | SimFault::DropsLargePackets(_)
                    | SimFault::ForgottenFlows
                    | SimFault::ResetFlows
            ) || (matches!(strike.fault, SimFault::Blink) && strike.lasts > LONG_BLINK)
        };
        self.during(at.saturating_sub(self.lateness(Subject::Event, at, at)), at).any(moves)
    }

    fn allowance(&self, strike: &ScheduledFault, subject: Subject, round_trip: Duration) -> Duration {
        let moving = round_trip * MOVE_ROUND_TRIPS;
        match (strike.fault, subject) {
            (SimFault::Server(_, ServerFault::PodsStall), Subject::Event) => secs(10) + moving,
            (SimFault::Server(_, ServerFault::PodsStall), _) => Duration::ZERO,
            (SimFault::DropsLargePackets(_), Subject::Renewal) => Duration::ZERO,
            (SimFault::DropsLargePackets(_), _) => secs(15) + moving,
            (SimFault::Server(..), Subject::Renewal) => secs(2) + moving,
            (SimFault::Server(_, ServerFault::WatchStall), Subject::List | Subject::Write) => Duration::ZERO,
            // It may be neither repeated nor cut, so it waits as it would on a direct connection to that server.
            (SimFault::Server(_, ServerFault::StorageLoss), Subject::Write) => strike.lasts.max(secs(13)) + moving,
            (SimFault::Server(_, ServerFault::StorageLoss | ServerFault::WatchStall), _) => secs(13) + moving,
            (SimFault::Server(..), Subject::Event) => ms(2500) + moving,
            (SimFault::Server(..) | SimFault::ForgottenFlows, _) => secs(6) + moving,
            (SimFault::ResetFlows, _) => secs(2) + moving,
            (SimFault::NoLeader, _) => strike.lasts + ms(300),
            // A conflict with our own copy costs a read and another write.
            (SimFault::SlowStorage(slowness), _) => 3 * slowness,
            (SimFault::Blink | SimFault::Loss(_) | SimFault::Narrow(_), _) => self.tail(strike),
            (SimFault::SlowServer(_, delay), _) => delay,
            (SimFault::Reject(_) | SimFault::FrozenStorage | SimFault::OutOfSpace, _) => strike.lasts,
            (SimFault::LookoutDown | SimFault::Drain(_) | SimFault::WrongSuspicion(_) | SimFault::GoAway, _) => {
                Duration::ZERO
            }
            (SimFault::FlappingList(_) | SimFault::Detour(_) | SimFault::ClockStep(_), _) => Duration::ZERO,
        }
    }

    /// How long a fault can still be felt after it has healed.
    fn tail(&self, strike: &ScheduledFault) -> Duration {
        let round_trip = self.farthest(strike.at, strike.at + strike.lasts);
        match strike.fault {
            // TCP doubles its waits, so its next try can be as far off as the blink was long.
            SimFault::Blink => strike.lasts + secs(1) + 3 * round_trip,
            SimFault::Loss(_) => 2 * strike.lasts + secs(1) + 3 * round_trip,
            // Whatever else the client is sending may be ahead in the queue.
            SimFault::Narrow(narrow) => {
                let bulk = [(self.scenario.pace.writes, Side::Server), (self.scenario.pace.lists, Side::Node)];
                let times = bulk.iter().filter_map(|(load, to)| Some(narrow.time_for(load.as_ref()?.bytes, *to)));
                2 * narrow.queue + times.sum::<Duration>()
            }
            SimFault::SlowStorage(slowness) => slowness,
            SimFault::ForgottenFlows => secs(45),
            SimFault::DropsLargePackets(_) => secs(15) + round_trip * MOVE_ROUND_TRIPS,
            _ => secs(3) + round_trip * MOVE_ROUND_TRIPS,
        }
    }

    fn carries_bulk(&self, from: Duration, to: Duration) -> bool {
        let loads = [(Work::Write, self.scenario.pace.writes), (Work::List, self.scenario.pace.lists)];
        loads.into_iter().filter_map(|(work, load)| Some((work, load.filter(|load| load.bytes >= LARGE)?))).any(
            |(work, load)| {
                let mut starts = (1..).map(|turn| load.every * turn).take_while(|began| *began <= to);
                starts.any(|began| self.history.proxied.jobs.get(&(began, work)).is_none_or(|finish| finish.at >= from))
            },
        )
    }

    fn during(&self, from: Duration, to: Duration) -> impl Iterator<Item = &ScheduledFault> {
        self.history
            .injected
            .iter()
            .filter(move |strike| strike.at <= to && from <= strike.at + strike.lasts + self.tail(strike))
    }

    fn farthest(&self, from: Duration, to: Duration) -> Duration {
        let detours = self.history.injected.iter().filter_map(|strike| match strike.fault {
            SimFault::Detour(far) if strike.at <= to && from <= strike.at + strike.lasts + far => Some(far),
            _ => None,
        });
        detours.chain(self.scenario.round_trips.iter().copied()).max().unwrap_or_default()
    }
}
