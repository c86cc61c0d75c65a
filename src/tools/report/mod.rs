//! Tells from the journal what happened to a Lease.
//!
//! One pass, in bounded memory: [`reader`] yields records, [`clock`] puts them on a line that cannot step, and
//! [`analysis`] hands each to the parts that count it. Trouble with backends gathers in an [`episode`]; time in
//! which nobody renewed is explained by a [`stretch`]. Both end as an [`incident`].

mod analysis;
mod backends;
mod clock;
mod detour;
pub mod draw;
mod episode;
mod html;
mod incident;
pub mod latency;
mod merge;
mod newest;
mod reader;
mod slow;
mod storage;
mod stretch;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde::Serialize;

use self::analysis::Analysis;
use self::draw::chart::Chart;
pub use self::incident::{Incident, IncidentKind, how};
use self::latency::Percentiles;
use self::merge::Merge;
use self::reader::{Entry, Reader};
use self::slow::SlowRequest;
use crate::base::terminal::count;
use crate::telemetry::journal::{self, Series};
use crate::telemetry::record::BackendState;

/// The JSON of `leasegate report --json`.
#[derive(Default, Serialize)]
pub struct Report {
    pub version: u32,
    pub client: Option<String>,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    /// Of the whole journal, whatever part of it was asked for.
    pub journal_end: Option<Timestamp>,
    pub ends_seconds_ago: Option<f64>,
    pub verdict: Overall,
    pub summary: String,
    pub requests: Requests,
    pub renewals: u64,
    pub latency: Option<Percentiles>,
    pub hedges: Hedges,
    pub backends: Vec<BackendSummary>,
    /// Longest first.
    pub longest_gaps: Vec<Gap>,
    /// The slowest of those that took a second or more, slowest first.
    pub slow_requests: Vec<SlowRequest>,
    /// Oldest first.
    pub incidents: Vec<Incident>,
    /// Earlier incidents that did not fit.
    pub omitted_incidents: u64,
    pub restarts: u64,
    pub reboots: u64,
    /// Time on the host's relay, and on the client's own kubeconfig. Renewals in it are not on record.
    pub relayed_seconds: f64,
    pub direct_seconds: f64,
    pub clock_steps: u64,
    pub damaged_lines: u64,
    pub dropped_records: u64,
    pub notes: Vec<String>,
    #[serde(skip)]
    chart: Chart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Overall {
    RenewalsFine,
    RenewalsLate,
    #[default]
    NoRenewals,
}

/// `total` and `failed` are the client's own, and leave out dry runs.
#[derive(Default, Serialize)]
pub struct Requests {
    pub total: u64,
    pub failed: u64,
    /// Got 409 after a copy from the proxy that may have committed.
    pub own_conflicts: u64,
    pub dry_runs: u64,
    pub by_strangers: u64,
}

/// Counts of requests that took more than one attempt.
#[derive(Default, Serialize)]
pub struct Hedges {
    pub total: u64,
    pub won_by_hedge: u64,
    pub won_by_first: u64,
}

#[derive(Serialize)]
pub struct BackendSummary {
    pub address: String,
    /// The last on record.
    pub state: Option<BackendState>,
    pub attempts: u64,
    pub won: u64,
    pub hedges_won: u64,
    /// Of the attempts that it answered.
    pub latency: Option<Percentiles>,
}

#[derive(Clone, Serialize)]
pub struct Gap {
    pub start: Timestamp,
    pub seconds: f64,
    /// No renewal has ended it.
    pub ongoing: bool,
}

/// Leaves out what ended before `since`, and what began after `until`.
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

impl Window {
    fn contains(self, time: Timestamp) -> bool {
        self.since.is_none_or(|since| time >= since) && self.until.is_none_or(|until| time <= until)
    }
}

impl Report {
    /// Reads the journal of the state directory `dir`.
    pub fn read(dir: &Path, window: Window) -> anyhow::Result<Self> {
        let advice = || format!("cannot read a journal in {}", dir.display());
        let files = journal::files(dir, Series::Client)
            .map_err(|error| anyhow::anyhow!("{error}; name the proxy's --state-dir, as the user who owns it"))
            .with_context(advice)?;
        let host_files = journal::files(dir, Series::Host).with_context(advice)?;
        anyhow::ensure!(
            files.len() + host_files.len() > 0,
            "{}: there is none; name the --state-dir of `leasegate run`",
            advice()
        );

        let opening = Reader::new(&files).take(500).map_while(Result::ok).map(|entry| entry.record);
        let mut analysis = Analysis::new(window, stretch::Pace::learn(opening));
        let mut reader = Reader::new(&files);
        // A line that the guard has lost hides no renewal.
        let mut merge = Merge::new(Reader::new(&host_files).map_while(Result::ok).map(|it| Entry { skipped: 0, ..it }));
        reader.visit_all(|entry| merge.visit(entry, |entry| analysis.observe(entry)))?;
        merge.rest().for_each(|entry| analysis.observe(&entry));
        let mut report = analysis.finish(&newest::Now::read());

        let files = journal::files(dir, Series::Strangers).with_context(advice)?;
        let mut strangers = Reader::new(&files);
        for entry in &mut strangers {
            let record = entry?.record;
            let is_request = matches!(record.event, crate::telemetry::record::Event::Lease(_));
            report.requests.by_strangers += u64::from(is_request && window.contains(record.time));
        }
        report.damaged_lines = reader.damaged + strangers.damaged;
        report.add_notes(reader.newer + strangers.newer);
        Ok(report)
    }

    fn add_notes(&mut self, newer: u64) {
        self.notes.extend(incident::own_conflicts(self.requests.own_conflicts));
        let notes = [
            (self.damaged_lines, "damaged line", "skipped"),
            (newer, "line", "from a later release skipped; read this journal with that release"),
            (self.dropped_records, "record", "dropped by the proxy; check that its disk is not full"),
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

/// [`crate::base::terminal::span`] for a figure that may have come from a file.
pub fn seconds(seconds: f64) -> String {
    crate::base::terminal::span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn date(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// To three decimals, which keeps JSON free of binary noise.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
