//! The report for a terminal.

use std::fmt::{self, Display, Formatter};

use super::format::{date, seconds};
use super::incident::Incident;
use super::latency::Percentiles;
use super::model::Report;
use super::slow;
use crate::base::terminal::{count, plain, table};
use crate::telemetry::record::{Attempt, BackendState, Outcome};

/// More incidents would scroll the summary off the screen.
const INCIDENTS_SHOWN: usize = 20;
pub const AUDIT_ADVICE: &str =
    "To find an attempt, search for its audit ID in the file that its backend's --audit-log-path names.";

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}\n\n{}\n", plain(&self.scope()), self.summary)?;
        for (name, value) in self.figures() {
            writeln!(f, "{name:<14}{value}")?;
        }
        let (header, rows) = self.backend_table();
        writeln!(f, "\n{}", table(&header, rows))?;
        if !self.longest_gaps.is_empty() {
            let (header, rows) = self.gap_table();
            writeln!(f, "\n{}", table(&header, rows))?;
        }
        if !self.slow_requests.is_empty() {
            let (header, rows) = self.slow_table();
            writeln!(f, "\n{}\n{AUDIT_ADVICE}", table(&header, rows))?;
        }

        let hidden = self.incidents.len().saturating_sub(INCIDENTS_SHOWN);
        if hidden > 0 {
            writeln!(f, "\nThe last {INCIDENTS_SHOWN} incidents follow; --json and --html have the earlier ones too.")?;
        }
        for (incident, number) in self.incidents.iter().zip(1..).skip(hidden) {
            write!(f, "\nIncident {number}, {incident}")?;
        }
        if !self.notes.is_empty() {
            writeln!(f, "\n{}", self.notes.join("\n"))?;
        }
        Ok(())
    }
}

impl Display for Incident {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}\n  {}", date(self.start), plain(&self.summary))?;
        for line in &self.evidence {
            writeln!(f, "  - {}", plain(line))?;
        }
        writeln!(f, "  {}", self.advice)
    }
}

/// The words and cells that the terminal and the page share.
impl Report {
    pub(super) fn scope(&self) -> String {
        let client = self.client.as_deref().unwrap_or("Journal");
        match self.from.zip(self.to) {
            Some((from, to)) => format!("{client}, {} to {}", date(from), date(to)),
            None => client.into(),
        }
    }

    pub(super) fn figures(&self) -> [(&'static str, String); 4] {
        let hedged = match &self.hedges {
            hedges if hedges.total == 0 => "0".into(),
            h => format!("{} ({} won by a hedge, {} by the first)", h.total, h.won_by_hedge, h.won_by_first),
        };
        let requests = count(self.requests.total, "lease request");
        [
            ("Renewals", self.renewals.to_string()),
            ("Failed", format!("{} of {requests}", self.requests.failed)),
            ("Hedged", hedged),
            ("Incidents", (self.incidents.len() as u64 + self.omitted_incidents).to_string()),
        ]
    }

    pub(super) fn backend_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let row = |name: &str, state: &str, counts: [u64; 3], latency| {
            let cells = [name.to_owned(), state.to_owned()].into_iter().chain(counts.map(|n| n.to_string()));
            cells.chain(Percentiles::cells(latency)).collect()
        };
        let mut rows = Vec::new();
        let mut sums = [0; 3];
        for backend in &self.backends {
            let counts = [backend.attempts, backend.won, backend.hedges_won];
            for (sum, n) in sums.iter_mut().zip(counts) {
                *sum += n;
            }
            rows.push(row(&backend.address, backend.state.map_or("-", BackendState::name), counts, backend.latency));
        }
        rows.push(row("all requests", "", sums, self.latency));
        let header = ["Backend", "Last state", "Attempts", "Won", "Hedges won"];
        (header.into_iter().chain(Percentiles::HEADINGS).collect(), rows)
    }

    pub(super) fn gap_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let rows = self.longest_gaps.iter().map(|gap| {
            vec![format!("{}{}", seconds(gap.seconds), if gap.ongoing { " so far" } else { "" }), date(gap.start)]
        });
        (vec!["Longest gaps", "After the renewal at"], rows.collect())
    }

    /// A row for each attempt.
    pub(super) fn slow_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let mut rows = Vec::new();
        for request in &self.slow_requests {
            let mut lead = [seconds(request.latency_ms / 1e3), date(request.start)];
            for attempt in &request.attempts {
                let id = slow::audit_id(attempt).unwrap_or("-".into());
                let cells = [attempt.backend.clone(), describe_outcome(attempt), id];
                rows.push(std::mem::take(&mut lead).into_iter().chain(cells).collect());
            }
        }
        (vec!["Slowest requests", "Sent at", "Backend", "Attempt", "Audit ID"], rows)
    }
}

fn describe_outcome(attempt: &Attempt) -> String {
    match (attempt.status, attempt.outcome) {
        (Some(status), Outcome::Won) => format!("won, {status}"),
        _ if attempt.lost => "presumed lost".into(),
        (Some(status), _) => status.to_string(),
        (None, Outcome::Cancelled) => "cancelled".into(),
        (None, Outcome::TimedOut) => "timed out".into(),
        (None, _) => "failed".into(),
    }
}
