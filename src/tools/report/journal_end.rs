//! How long ago the journal ends. It is a note and does not affect the verdict, since the journal may be a copy.

use std::time::Duration;

use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

use super::clock::Moment;
use super::format::{date, seconds};
use crate::telemetry::record::{Event, Record};

/// A longer time between records means that the proxy was away: a running one writes at least every 20 s.
pub const MAX_RECORD_GAP: f64 = 30.0;

/// The journal's last record.
#[derive(Default)]
pub struct JournalEnd {
    /// When the record ended. `at` is the uptime of its boot.
    ended: Option<Moment>,
    boot: String,
    is_stop: bool,
}

pub struct HostTime {
    pub time: Timestamp,
    /// The whole boot ID, of which the journal keeps only the start.
    pub boot: String,
    pub uptime_ms: u64,
}

impl JournalEnd {
    pub fn observe(&mut self, record: &Record, took: f64) {
        self.ended = Some(Moment { at: record.uptime_ms as f64 / 1e3, time: record.time }.plus(took));
        self.boot.clone_from(&record.boot);
        self.is_stop = record.event == Event::Stop;
    }

    pub fn time(&self) -> Option<Timestamp> {
        self.ended.map(|ended| ended.time)
    }

    /// Seconds since the last record. In the same boot it goes by the uptime, which cannot step.
    pub fn age(&self, now: &HostTime) -> Option<f64> {
        let ended = self.ended?;
        let same_boot = !self.boot.is_empty() && now.boot.starts_with(&self.boot);
        let by_wall = now.time.duration_since(ended.time).as_secs_f64();
        Some(if same_boot { now.uptime_ms as f64 / 1e3 - ended.at } else { by_wall }.max(0.0))
    }

    /// `None` while it looks like the journal of a running proxy.
    pub fn note(&self, now: &HostTime) -> Option<String> {
        let age = self.age(now).filter(|age| self.is_stop || *age > MAX_RECORD_GAP)?;
        let why = if self.is_stop {
            "The proxy was told to stop then."
        } else {
            "Unless it is a copy, the proxy is not running or cannot write."
        };
        let end = date(self.time()?);
        Some(format!("The journal ends at {end}, {} ago, and says nothing of later. {why}", seconds(age)))
    }
}

impl HostTime {
    pub fn read() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        Self { time: Timestamp::now(), boot, uptime_ms: uptime.as_millis() as u64 }
    }
}
