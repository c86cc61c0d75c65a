//! One backend's health, from the verdicts of its checks.

use std::time::Duration;

use tokio::time::Instant;

use super::state::Cause;

/// Trouble within this time of the last counts as a relapse.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);
const MAX_DOUBLINGS: u32 = 3;
/// A backend is left for being slow only when it is this many times slower than a witness.
const SLOWER: u32 = 4;

#[derive(Clone, Debug)]
pub struct Health {
    pub phase: Phase,
    /// Its cache fell behind, and has not been seen to catch up.
    pub stalled: bool,
    /// When it last failed or was overtaken.
    pub troubled: Option<Instant>,
    relapses: u32,
    /// Its next pass makes it good at once: it was there from the start, or it only failed when all did.
    excused: bool,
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
    pub fn new(founding: bool) -> Self {
        Self { phase: Phase::Unverified, stalled: false, troubled: None, relapses: 0, excused: founding }
    }

    /// `hold` is how long it must stay good, if it has just returned.
    pub fn passed(&mut self, now: Instant, hold: Duration) {
        self.phase = match self.phase {
            Phase::Good => Phase::Good,
            Phase::Recovering { until } if now < until => Phase::Recovering { until },
            Phase::Recovering { .. } => Phase::Good,
            _ if self.excused => Phase::Good,
            _ => Phase::Recovering { until: now + hold * (1 << self.relapses) },
        };
        (self.excused, self.stalled) = (false, false);
    }

    /// Returns whether its watches and waiting requests should leave.
    pub fn failed(&mut self, now: Instant, cause: Cause, detail: String, witness: Witness) -> bool {
        // After a shared fault one backend has to be the last to recover, so that one gets a second check.
        let shared = matches!(self.phase, Phase::Failed { witnessed: false, .. });
        let witnessed = witness == Witness::Found;
        match witness {
            Witness::Lacking => self.excused |= self.phase == Phase::Good,
            Witness::Found | Witness::Unasked => self.fell(now),
        }
        self.stalled |= cause == Cause::Stalled;
        self.phase = Phase::Failed { cause, detail, witnessed };
        witnessed && !shared
    }

    pub fn overtaken(&mut self, now: Instant) {
        self.fell(now);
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

    fn fell(&mut self, now: Instant) {
        if self.works() {
            let relapsed = self.troubled.is_some_and(|last| now - last < RELAPSE_WINDOW);
            self.relapses = if relapsed { (self.relapses + 1).min(MAX_DOUBLINGS) } else { 0 };
        }
        (self.troubled, self.excused) = (Some(now), false);
    }
}

/// How long a check must stay unanswered to be condemned by a witness that passed in `witness_latency`.
pub fn overdue_after(witness_latency: Duration, patience: Duration) -> Duration {
    patience.max(witness_latency * SLOWER)
}

/// Whether a pass that took `latency` shows that the witness is free of the fault. A slow etcd fails checks at
/// random, so against the faults that it can cause, only a quick pass does.
pub fn is_witness(cause: Cause, latency: Duration, patience: Duration) -> bool {
    latency < patience || !matches!(cause, Cause::Unready | Cause::Hung | Cause::Silent | Cause::Stalled)
}
