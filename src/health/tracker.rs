//! One backend's health, from the verdicts of its checks.

use std::time::Duration;

use tokio::time::Instant;

use super::state::Cause;
use crate::policy::hedge::Outlook;

/// Trouble within this time of the last counts as a relapse.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);
const MAX_DOUBLINGS: u32 = 3;

#[derive(Clone, Debug)]
pub struct Health {
    pub phase: Phase,
    /// Its cache fell behind, and has not been seen to catch up.
    pub stalled: bool,
    /// When it last failed or was overtaken.
    pub troubled: Option<Instant>,
    /// When it was seen to start, if that was after we did.
    pub started: Option<Instant>,
    /// When it last came back from an absence in which it may have restarted.
    pub returned: Option<Instant>,
    /// Its process has been gone since the last pass, however it has failed after that.
    was_down: bool,
    /// Its process or its host has been gone since the last pass.
    was_away: bool,
    relapses: u32,
    /// Its next pass makes it good at once: it was there from the start, or it only failed when all did.
    skips_hold: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Unverified,
    Good,
    Recovering { until: Instant },
    Overtaken,
    Failed { cause: Cause, detail: String, witnessed: bool },
}

/// What the other backends did while this one failed its check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Witness {
    /// One passed, so moving would help.
    Found,
    /// None did. The fault may be etcd's, or this host's own.
    Lacking,
    /// Nothing depends on this backend, so none was asked.
    Unasked,
}

impl Health {
    pub fn new(bootstrapping: bool) -> Self {
        Self {
            phase: Phase::Unverified,
            stalled: false,
            troubled: None,
            started: None,
            returned: None,
            was_down: !bootstrapping,
            was_away: !bootstrapping,
            relapses: 0,
            skips_hold: bootstrapping,
        }
    }

    /// `hold` is how long it must stay good, if it has just returned.
    pub fn passed(&mut self, now: Instant, hold: Duration) {
        self.phase = match self.phase {
            Phase::Good => Phase::Good,
            Phase::Recovering { until } if now < until => Phase::Recovering { until },
            Phase::Recovering { .. } => Phase::Good,
            _ if self.skips_hold => Phase::Good,
            _ => Phase::Recovering { until: now + hold * (1 << self.relapses) },
        };
        self.skips_hold = false;
        self.stalled = false;
        if std::mem::take(&mut self.was_down) {
            self.started = Some(now);
        }
        if std::mem::take(&mut self.was_away) {
            self.returned = Some(now);
        }
    }

    /// Returns whether its watches and waiting requests should leave.
    pub fn failed(&mut self, now: Instant, cause: Cause, detail: String, witness: Witness) -> bool {
        // After a shared fault one backend has to be the last to say that it is ready, so that one gets a second check.
        let shared = cause == Cause::Unready && matches!(self.phase, Phase::Failed { witnessed: false, .. });
        self.was_down |= matches!(cause, Cause::Refused | Cause::ShuttingDown);
        self.was_away |= self.was_down || cause == Cause::Silent;
        let witnessed = witness == Witness::Found;
        match witness {
            Witness::Lacking => self.skips_hold |= self.phase == Phase::Good,
            Witness::Found | Witness::Unasked => self.record_trouble(now),
        }
        self.stalled |= cause == Cause::Stalled;
        self.phase = Phase::Failed { cause, detail, witnessed };
        witnessed && !shared
    }

    pub fn overtaken(&mut self, now: Instant) {
        self.record_trouble(now);
        if self.works() {
            self.phase = Phase::Overtaken;
        }
    }

    /// It is back in the cluster's list, and is damped like any other return.
    pub fn relisted(&mut self, now: Instant, hold: Duration) {
        if self.phase == Phase::Good {
            self.phase = Phase::Recovering { until: now + hold };
        }
    }

    pub fn works(&self) -> bool {
        matches!(self.phase, Phase::Good | Phase::Recovering { .. })
    }

    /// The prospects of an attempt that is waiting on this backend.
    pub fn outlook(&self, another_works: bool) -> Outlook {
        match self.phase {
            Phase::Failed { cause: Cause::Silent | Cause::Hung, .. } => Outlook::Hopeless,
            Phase::Failed { cause: Cause::Unready, .. } if another_works && !self.skips_hold => Outlook::Hopeless,
            // A slow etcd makes every server unready, and they all still answer.
            Phase::Failed { cause: Cause::Unready, .. } => Outlook::Doubtful,
            _ => Outlook::Hopeful,
        }
    }

    fn record_trouble(&mut self, now: Instant) {
        if self.works() {
            let relapsed = self.troubled.is_some_and(|last| now - last < RELAPSE_WINDOW);
            self.relapses = if relapsed { (self.relapses + 1).min(MAX_DOUBLINGS) } else { 0 };
        }
        self.troubled = Some(now);
        self.skips_hold = false;
    }
}
