//! The core's record of one backend, and what a verdict on it leads to.

use std::net::SocketAddr;

use tokio::time::Instant;

use super::connections::Links;
use super::evaluation::Evaluation;
use super::message::{Action, Leave};
use super::output::Agenda;
use super::schedule::{Schedule, Urge};
use super::version::Version;

pub struct Server {
    pub schedule: Schedule,
    pub trial: Option<Evaluation>,
    pub version: Version,
    /// When the last check that passed began.
    pub passed: Option<Instant>,
    /// When its watches were last told to leave because it had failed.
    pub condemned: Option<Instant>,
    /// Since when it has neither passed nor renewed.
    pub failing_since: Option<Instant>,
    /// Its check is still unanswered, and a later one to another backend has passed.
    pub outrun: bool,
    /// Since when a witness has been answering while this one was silent.
    deserted: Option<Instant>,
    /// A sign of life has had it checked since its last pass. Under a slow etcd there is one after every failure.
    stirred: bool,
    suspected: Option<Instant>,
    yielding: Yielding,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Yielding {
    No,
    /// Until the active backend has passed a check that began after this.
    Since(Instant),
    Done,
}

impl Server {
    pub fn new(now: Instant) -> Self {
        Self {
            schedule: Schedule::new(now),
            trial: None,
            version: Version::default(),
            passed: None,
            condemned: None,
            failing_since: None,
            outrun: false,
            deserted: None,
            stirred: false,
            suspected: None,
            yielding: Yielding::No,
        }
    }

    pub fn pass(&mut self, began: Instant) {
        if self.schedule.failures > 0 {
            self.version.hope();
        }
        self.passed = self.passed.max(Some(began));
        self.schedule.failures = 0;
        (self.failing_since, self.deserted) = (None, None);
        (self.outrun, self.stirred) = (false, false);
    }

    pub fn fail(&mut self, now: Instant) {
        self.schedule.failures += 1;
        self.failing_since.get_or_insert(now);
        self.outrun = false;
    }

    pub fn has_long_failed(&self, agenda: &Agenda) -> bool {
        self.failing_since.is_some_and(|since| agenda.now >= since + agenda.timing.suspicion_lasts())
    }

    /// It has failed, and now shows a sign of life.
    pub fn stir(&mut self) {
        if !std::mem::replace(&mut self.stirred, true) {
            self.schedule.urge(Urge::Alarm);
        }
    }

    /// Returns whether the suspicion is acted on. A coordinator that has gone wrong must not set our pace.
    pub fn suspect(&mut self, agenda: &Agenda) -> bool {
        let heeded = self.suspected.is_none_or(|last| agenda.now >= last + agenda.timing.hearsay_gap());
        if heeded {
            self.suspected = Some(agenda.now);
            self.schedule.urge(Urge::Alarm);
        }
        heeded
    }

    /// It is silent, and a witness has just passed. Once that has lasted, what still waits on it is cut.
    pub fn desert(&mut self, address: SocketAddr, links: &mut Links, agenda: &mut Agenda) {
        self.deserted.take_if(|since| links.heard() > Some(*since));
        let since = *self.deserted.get_or_insert(agenda.now);
        let (silence, witnessed) = agenda.timing.cut_after();
        let due = (since + witnessed).max(links.heard().unwrap_or(since) + silence);
        if agenda.now >= due {
            links.close_all(agenda);
            agenda.order(Action::Leave(address, Leave::Severed));
        } else {
            // A check takes this long, and must end with a witness's pass.
            let check = agenda.timing.least_wait(links.round_trip());
            self.schedule.appointment = Some(due.checked_sub(check).unwrap_or(agenda.now));
        }
    }

    /// Follows whether its watches should move though it works. Returns whether the active backend, whose last pass
    /// began at `active_passed`, must be checked first.
    pub fn give_way(
        &mut self,
        address: SocketAddr,
        yields: bool,
        active_passed: Option<Instant>,
        agenda: &mut Agenda,
    ) -> bool {
        let before = self.yielding;
        self.yielding = match before {
            _ if !yields => Yielding::No,
            Yielding::No => Yielding::Since(agenda.now),
            Yielding::Since(since) if active_passed >= Some(since) => {
                agenda.order(Action::Leave(address, Leave::Gradually));
                Yielding::Done
            }
            same => same,
        };
        matches!(self.yielding, Yielding::Since(_))
    }
}
