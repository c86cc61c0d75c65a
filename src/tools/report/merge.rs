//! Sorts the guard's few records in among the proxy's many.

use std::iter::Peekable;

use super::reader::Entry;
use crate::telemetry::record::Record;

pub struct Merge<I: Iterator<Item = Entry>> {
    guards: Peekable<I>,
    /// Of the last record, of either kind.
    boot: String,
}

impl<I: Iterator<Item = Entry>> Merge<I> {
    pub fn new(guards: I) -> Self {
        Self { guards: guards.peekable(), boot: String::new() }
    }

    /// Visits the guard's records that come before `entry`, and then `entry`.
    pub fn visit(&mut self, entry: &Entry, mut visit: impl FnMut(&Entry)) {
        while let Some(earlier) = self.guards.next_if(|it| comes_first(&it.record, &entry.record, &self.boot)) {
            self.boot.clone_from(&earlier.record.boot);
            visit(&earlier);
        }
        self.boot.clone_from(&entry.record.boot);
        visit(entry);
    }

    pub fn rest(self) -> impl Iterator<Item = Entry> {
        self.guards
    }
}

/// The wall clock decides only between two boots that are both new.
fn comes_first(guards: &Record, proxys: &Record, boot: &str) -> bool {
    if guards.boot == proxys.boot {
        return guards.uptime_ms <= proxys.uptime_ms;
    }
    guards.boot == boot || (proxys.boot != boot && guards.time <= proxys.time)
}
