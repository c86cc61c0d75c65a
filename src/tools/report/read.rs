//! Builds a report from the journal files of a state directory.

use std::path::Path;

use anyhow::Context;

use super::analysis::Analysis;
use super::incident::own_conflicts;
use super::interval::RenewalPeriod;
use super::journal_end::HostTime;
use super::merge::RecordMerger;
use super::model::Report;
use super::reader::{JournalEntry, JournalReader};
use super::window::Window;
use crate::base::terminal::count;
use crate::telemetry::journal::{self, Series};
use crate::telemetry::record::Event;

impl Report {
    /// Reads the journal of the state directory `dir`.
    pub fn read(dir: &Path, window: Window) -> anyhow::Result<Self> {
        let context = || format!("cannot read a journal in {}", dir.display());
        let files = journal::files(dir, Series::Client)
            .map_err(|error| anyhow::anyhow!("{error}; name the proxy's --state-dir, as the user who owns it"))
            .with_context(context)?;
        let host_files = journal::files(dir, Series::Host).with_context(context)?;
        anyhow::ensure!(
            files.len() + host_files.len() > 0,
            "{}: there is none; name the --state-dir of `leasegate run`",
            context()
        );

        let first_records = JournalReader::new(&files).take(500).map_while(Result::ok).map(|entry| entry.record);
        let mut analysis = Analysis::new(window, RenewalPeriod::learn(first_records));
        let mut reader = JournalReader::new(&files);
        // A read of the Lease that is lost leaves time unobserved, so damaged lines here are no missing records.
        let host_entries = JournalReader::new(&host_files).map_while(Result::ok);
        let mut merger = RecordMerger::new(host_entries.map(|entry| JournalEntry { skipped: 0, ..entry }));
        reader.visit_all(|entry| merger.visit(entry, |entry| analysis.observe(entry)))?;
        for entry in merger.rest() {
            analysis.observe(&entry);
        }
        let mut report = analysis.finish(&HostTime::read());

        let files = journal::files(dir, Series::Strangers).with_context(context)?;
        let mut strangers = JournalReader::new(&files);
        for entry in &mut strangers {
            let record = entry?.record;
            let is_request = matches!(record.event, Event::Lease(_));
            report.requests.by_strangers += u64::from(is_request && window.contains(record.time));
        }
        report.damaged_lines = reader.damaged + strangers.damaged;
        report.add_notes(reader.newer + strangers.newer);
        Ok(report)
    }

    fn add_notes(&mut self, newer: u64) {
        self.notes.extend(own_conflicts(self.requests.own_conflicts));
        let notes = [
            (self.damaged_lines, "damaged line", "skipped"),
            (newer, "line", "from a later release skipped; read this journal with that release"),
            (self.dropped_records, "record", "dropped by the proxy; check that its disk is not full"),
            (self.drills, "drill", "staged a fault, which is no incident"),
            (self.observed_renewals, "renewal", "that did not pass through the proxy seen by the watchdog"),
            (self.restarts, "restart", "of the proxy"),
            (self.reboots, "reboot", "of the host"),
            (self.clock_steps, "step", "of the wall clock; durations are not affected"),
            (self.requests.dry_runs, "dry run", "left out of the figures"),
            (self.requests.by_strangers, "lease request", "by other callers left out of the figures"),
            (self.omitted_incidents, "earlier incident", "left out"),
        ];
        let notes = notes.into_iter().filter(|(n, ..)| *n > 0);
        self.notes.extend(notes.map(|(n, noun, rest)| format!("{} {rest}.", count(n, noun))));
    }
}
