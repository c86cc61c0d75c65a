//! Tells a link that loses packets from one that does not, by the pongs that come back late.
//!
//! On a clean link, seconds of silence mean that something has died. Under loss they are only TCP's doubling waits,
//! which a direct connection would sit out.

use std::time::Duration;

use tokio::time::Instant;

/// How long a late pong counts.
const MEMORY: Duration = Duration::from_secs(30);
/// So many prompt pongs in a row clear the record. With a fifth of the packets lost, one run in 200 is this long.
const CLEAN_RUN: u32 = 12;

#[derive(Default)]
pub struct LossRecord {
    /// When the latest separate delays ended, newest first.
    delays: [Option<Instant>; 3],
    last_late: Option<Instant>,
    prompt_run: u32,
}

impl LossRecord {
    pub fn pong(&mut self, sent: Instant, now: Instant, is_late: bool) {
        self.prompt_run = if is_late { 0 } else { self.prompt_run.saturating_add(1) };
        if self.prompt_run >= CLEAN_RUN {
            self.delays = [None; 3];
        }
        // One outage or pause delays every ping that is on its way.
        if is_late && self.delays[0] < Some(sent) {
            self.delays = [Some(now), self.delays[0], self.delays[1]];
        }
        self.last_late = if is_late { Some(now) } else { self.last_late };
    }

    pub fn last_late(&self) -> Option<Instant> {
        self.last_late
    }

    /// Enough to keep a silent connection whose server is heard on others.
    pub fn may_be_lossy(&self, now: Instant) -> bool {
        self.delays[1].is_some_and(|ended| now - ended < MEMORY)
    }

    /// Enough to wait longer for a silent server, which costs more if the server is dead after all. So its own pong
    /// must have been late too, at `own_delay`: the others' may only have taken a longer route.
    pub fn is_lossy(&self, own_delay: Option<Instant>, now: Instant) -> bool {
        self.delays[2].min(own_delay).is_some_and(|ended| now - ended < MEMORY)
    }
}
