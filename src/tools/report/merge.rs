//! Merges the watchdog's records into the proxy's, in order of time.

use std::iter::Peekable;

use super::reader::JournalEntry;
use crate::telemetry::record::Record;

pub struct RecordMerger<I: Iterator<Item = JournalEntry>> {
    watchdog: Peekable<I>,
    /// The boot of the last record that was visited.
    boot: String,
}

impl<I: Iterator<Item = JournalEntry>> RecordMerger<I> {
    pub fn new(watchdog: I) -> Self {
        Self { watchdog: watchdog.peekable(), boot: String::new() }
    }

    /// Visits the watchdog's records that come before `entry`, and then `entry`.
    pub fn visit(&mut self, entry: &JournalEntry, mut visit: impl FnMut(&JournalEntry)) {
        while let Some(earlier) = self.watchdog.next_if(|next| comes_first(&next.record, &entry.record, &self.boot)) {
            self.boot.clone_from(&earlier.record.boot);
            visit(&earlier);
        }
        self.boot.clone_from(&entry.record.boot);
        visit(entry);
    }

    pub fn rest(self) -> impl Iterator<Item = JournalEntry> {
        self.watchdog
    }
}

/// Whether the watchdog's record precedes the proxy's. The wall clock decides only if neither is of the current `boot`.
fn comes_first(watchdog: &Record, proxy: &Record, boot: &str) -> bool {
    if watchdog.boot == proxy.boot {
        return watchdog.uptime_ms <= proxy.uptime_ms;
    }
    watchdog.boot == boot || (proxy.boot != boot && watchdog.time <= proxy.time)
}
