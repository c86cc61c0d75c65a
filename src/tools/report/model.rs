//! The finished report, which is rendered as JSON, text or HTML.

use jiff::Timestamp;
use serde::Serialize;

use super::draw::chart::Chart;
use super::incident::Incident;
use super::latency::Percentiles;
use super::slow::SlowRequest;
use crate::telemetry::record::BackendState;

/// The JSON of `leasegate report --json`.
#[derive(Default, Serialize)]
pub struct Report {
    pub version: u32,
    pub client: Option<String>,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    /// The end of the whole journal, whatever part of it was asked for.
    pub journal_end: Option<Timestamp>,
    pub ends_seconds_ago: Option<f64>,
    pub verdict: OverallVerdict,
    pub summary: String,
    pub requests: RequestCounts,
    pub renewals: u64,
    pub latency: Option<Percentiles>,
    pub hedges: HedgeCounts,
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
    /// Time on the host's relay, and on the client's own kubeconfig.
    pub relayed_seconds: f64,
    pub direct_seconds: f64,
    /// Renewals in that time, which the watchdog saw on the Lease. They are not in `renewals`.
    pub observed_renewals: u64,
    /// Time in which nobody saw whether the Lease was renewed.
    pub unobserved_seconds: f64,
    pub drills: u64,
    pub clock_steps: u64,
    pub damaged_lines: u64,
    pub dropped_records: u64,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(super) chart: Chart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OverallVerdict {
    RenewalsFine,
    RenewalsLate,
    /// None on record was late, but some of the time is not on record.
    RenewalsUnknown,
    #[default]
    NoRenewals,
}

/// `total` and `failed` are the client's own, and leave out dry runs.
#[derive(Default, Serialize)]
pub struct RequestCounts {
    pub total: u64,
    pub failed: u64,
    /// Requests that got 409 after a copy from the proxy that may have committed.
    pub own_conflicts: u64,
    pub dry_runs: u64,
    pub by_strangers: u64,
}

/// Counts of requests that took more than one attempt.
#[derive(Default, Serialize)]
pub struct HedgeCounts {
    pub total: u64,
    pub won_by_hedge: u64,
    pub won_by_first: u64,
}

#[derive(Serialize)]
pub struct BackendSummary {
    pub address: String,
    /// Its last recorded state.
    pub state: Option<BackendState>,
    pub attempts: u64,
    pub won: u64,
    pub hedges_won: u64,
    /// Counts only the attempts that it answered.
    pub latency: Option<Percentiles>,
}

/// The time between two renewals.
#[derive(Clone, Serialize)]
pub struct Gap {
    pub start: Timestamp,
    pub seconds: f64,
    /// No renewal has ended it.
    pub ongoing: bool,
}
