//! The time of one run, and its trace.

use std::fmt::Arguments;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// The true time at which every run begins: the start of 2026.
pub const EPOCH: Timestamp = Timestamp::constant(1_767_225_600, 0);

#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    traced: bool,
}

impl Clock {
    pub fn start(traced: bool) -> Self {
        Self { start: Instant::now(), traced }
    }

    /// Every time in a scenario or a record counts from the start of its run.
    pub fn now(self) -> Duration {
        self.start.elapsed()
    }

    pub fn wall(self) -> Timestamp {
        EPOCH + self.now()
    }

    pub async fn sleep_until(self, time: Duration) {
        tokio::time::sleep_until(self.start + time).await;
    }

    pub fn trace(self, line: Arguments) {
        if self.traced {
            println!("{:9.3} {line}", self.now().as_secs_f64());
        }
    }
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
