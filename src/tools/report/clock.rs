//! Puts records on one monotonic timeline, which a step of the wall clock does not affect.

use jiff::{SignedDuration, Timestamp};

use crate::telemetry::record::Record;

/// Records are written in order, so an uptime that falls by more than this belongs to another boot of the host,
/// such as a restored snapshot.
const MAX_UPTIME_REWIND: f64 = 60.0;
/// Less than this between the two clocks is slewing, or a thread that was preempted between reading them.
const MIN_CLOCK_STEP: f64 = 2.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    /// Seconds on the timeline. Every duration comes from these.
    pub at: f64,
    /// What the host's clock said, for people who match it against other logs.
    pub time: Timestamp,
}

impl Moment {
    pub fn plus(self, seconds: f64) -> Self {
        let time = self.time.checked_add(SignedDuration::from_micros((seconds * 1e6) as i64));
        Self { at: self.at + seconds, time: time.unwrap_or(self.time) }
    }

    pub fn later(self, other: Self) -> Self {
        if other.at > self.at { other } else { self }
    }
}

#[derive(Default)]
pub struct JournalClock {
    boot: String,
    /// Where on the timeline this boot's uptime was zero.
    origin: f64,
    last: Option<Moment>,
    pub steps: u64,
}

impl JournalClock {
    /// When `record`, which lasted `took` seconds, began, and whether it is the first after a reboot.
    pub fn place(&mut self, record: &Record, took: f64) -> (Moment, bool) {
        let uptime = record.uptime_ms as f64 / 1e3;
        let mut rebooted = false;
        if let Some(last) = self.last {
            let by_wall = record.time.duration_since(last.time).as_secs_f64();
            let by_uptime = self.origin + uptime - last.at;
            rebooted = record.boot != self.boot || by_uptime + took < -MAX_UPTIME_REWIND;
            if rebooted {
                // Only the wall clock spans a reboot, and it may have started in 1970.
                self.origin = last.at + (by_wall - uptime).max(0.0);
            } else if (by_wall - by_uptime).abs() > MIN_CLOCK_STEP {
                self.steps += 1;
            }
        }
        self.boot.clone_from(&record.boot);
        let began = Moment { at: self.origin + uptime, time: record.time };
        self.last = Some(began.plus(took));
        (began, rebooted)
    }

    /// Where on the timeline `record` began, if it is of the same boot as the last that was placed.
    pub fn place_at(&self, record: &Record) -> Option<f64> {
        (record.boot == self.boot).then(|| self.origin + record.uptime_ms as f64 / 1e3)
    }
}
