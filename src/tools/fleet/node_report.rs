//! What is kept of one node's report. Thousands are held at once, and any may be damaged or made up.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

use super::truncate;
use crate::telemetry::record::Cause;
use crate::tools::report::{Drainer, IncidentKind, Window};

/// How many of one node's incidents are kept, latest first.
const MAX_INCIDENTS: usize = 300;
const MAX_SERVERS: usize = 32;
const MAX_ADDRESS_CHARS: usize = 64;
/// How far ahead of ours a node's clock may be.
const CLOCK_SLACK: f64 = 3600.0;
/// A running proxy, or else its watchdog, writes more often than this.
const STOPPED_AFTER: f64 = 60.0;
/// Records older than this would squeeze everything else off the page.
const MAX_AGE: f64 = 400.0 * 86_400.0;

/// Times are seconds since 1970.
pub struct NodeReport {
    pub node: String,
    /// What its journal covers.
    pub span: Option<(f64, f64)>,
    pub renewals: u32,
    pub failed: u32,
    pub longest_gap: f32,
    /// Seconds in which nobody saw whether its Lease was renewed.
    pub unobserved: f32,
    pub servers: Vec<Box<str>>,
    pub incidents: Vec<NodeIncident>,
    /// Incidents that did not fit, or that this release does not understand.
    pub omitted: u32,
}

/// One node's incident, or the part of it that concerns one server.
#[derive(Clone, Copy)]
pub struct NodeIncident {
    pub verdict: IncidentKind,
    pub start: f64,
    pub seconds: f32,
    pub ongoing: bool,
    pub gap: f32,
    /// An index into [`NodeReport::servers`].
    pub server: Option<u8>,
    pub cause: Option<Cause>,
    /// For how long from `start` that server was not seen to work.
    pub down: f32,
    /// It was seen to work again.
    pub recovered: bool,
    pub drained_by: Option<Drainer>,
    /// Some of it was not observed.
    pub is_partial: bool,
}

/// The fields of `leasegate report --json` that the fleet's report uses.
#[derive(Deserialize)]
struct RawReport {
    version: u32,
    client: Option<String>,
    from: Option<Timestamp>,
    to: Option<Timestamp>,
    renewals: u64,
    requests: RawRequests,
    backends: Vec<RawBackend>,
    longest_gaps: Vec<RawGap>,
    incidents: Vec<RawIncident>,
    omitted_incidents: u64,
    /// A report that lacks it has seen nothing of the time in the next two.
    unobserved_seconds: Option<f64>,
    #[serde(default)]
    relayed_seconds: f64,
    #[serde(default)]
    direct_seconds: f64,
    ends_seconds_ago: Option<f64>,
}

#[derive(Deserialize)]
struct RawRequests {
    failed: u64,
}

#[derive(Deserialize)]
struct RawBackend {
    address: String,
}

#[derive(Deserialize)]
struct RawGap {
    start: Timestamp,
    seconds: f64,
}

#[derive(Deserialize)]
struct RawIncident {
    verdict: String,
    start: Timestamp,
    end: Timestamp,
    ongoing: bool,
    backends: Vec<String>,
    failures: Vec<RawFailure>,
    longest_gap_seconds: Option<f64>,
    unobserved_seconds: Option<f64>,
}

#[derive(Deserialize)]
struct RawFailure {
    backend: String,
    cause: Option<String>,
    start: Timestamp,
    duration_seconds: Option<f64>,
    drained_by: Option<String>,
}

pub fn unix_seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

pub fn timestamp(unix_seconds: f64) -> Timestamp {
    Timestamp::from_millisecond((unix_seconds * 1e3).round() as i64).unwrap_or_default()
}

/// `None` for a variant from a later release.
fn parse_variant<T: DeserializeOwned>(text: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(text)).ok()
}

fn clamp_seconds(seconds: f64) -> f32 {
    seconds.clamp(0.0, MAX_AGE) as f32
}

impl NodeIncident {
    pub fn end(&self) -> f64 {
        self.start + f64::from(self.seconds)
    }
}

impl NodeReport {
    /// `name` derives the node's name from the report's client. Times are clipped to the window, since a node's
    /// answer is not trusted. `now` is `None` for a copy, which may be of any age.
    pub fn parse(
        json: &[u8],
        window: Window,
        now: Option<Timestamp>,
        name: impl FnOnce(Option<String>) -> String,
    ) -> Result<Self> {
        let report: RawReport = serde_json::from_slice(json).context("its answer is no report")?;
        ensure!(report.version == 1, "its report is of format {}: use a later leasegate", report.version);
        // A journal that has stopped says nothing of the time since. A copy's always has.
        let after_window =
            now.zip(window.until).map_or(0.0, |(now, until)| now.duration_since(until).as_secs_f64().max(0.0));
        let stopped = now.and(report.ends_seconds_ago).map(|ago| ago - after_window).filter(|ago| *ago > STOPPED_AFTER);
        let longest = now.zip(window.since).map_or(MAX_AGE, |(now, since)| now.duration_since(since).as_secs_f64());
        let unobserved = report.unobserved_seconds.unwrap_or(report.relayed_seconds + report.direct_seconds);
        let unobserved = clamp_seconds(unobserved + stopped.unwrap_or(0.0).min(longest));
        let now = unix_seconds(now.or(report.to).unwrap_or_default());
        let until = window.until.map_or(now + CLOCK_SLACK, unix_seconds).min(now + CLOCK_SLACK);
        let since = window.since.map_or(f64::MIN, unix_seconds).max(until - MAX_AGE);
        let clip =
            |from: f64, to: f64| Some((from.max(since), to.max(from).min(until))).filter(|(from, to)| from <= to);
        let gaps = report.longest_gaps.iter().filter(|gap| unix_seconds(gap.start) <= until);
        let small = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let mut parsed = Self {
            node: name(report.client),
            span: report.from.zip(report.to).and_then(|(from, to)| clip(unix_seconds(from), unix_seconds(to))),
            renewals: small(report.renewals),
            failed: small(report.requests.failed),
            longest_gap: gaps.map(|gap| clamp_seconds(gap.seconds)).fold(0.0, f32::max),
            unobserved,
            servers: Vec::new(),
            incidents: Vec::new(),
            omitted: small(report.omitted_incidents),
        };
        for incident in report.incidents.iter().rev() {
            let Some(span) = clip(unix_seconds(incident.start), unix_seconds(incident.end)) else { continue };
            match parse_variant(&incident.verdict).filter(|_| parsed.incidents.len() < MAX_INCIDENTS) {
                Some(verdict) => parsed.add(incident, verdict, span),
                None => parsed.omitted = parsed.omitted.saturating_add(1),
            }
        }
        parsed.incidents.shrink_to_fit();
        for backend in &report.backends {
            parsed.server(&backend.address);
        }
        Ok(parsed)
    }

    fn add(&mut self, incident: &RawIncident, verdict: IncidentKind, (start, end): (f64, f64)) {
        let seconds = clamp_seconds(end - start);
        let gap = clamp_seconds(incident.longest_gap_seconds.unwrap_or_default());
        let whole = NodeIncident {
            verdict,
            start,
            seconds,
            ongoing: incident.ongoing,
            gap,
            server: None,
            cause: None,
            down: seconds,
            recovered: true,
            drained_by: None,
            is_partial: incident.unobserved_seconds.is_none_or(|unobserved| unobserved > 0.0),
        };
        // Where every backend was slow or out of reach, none of them is at fault.
        let blames =
            matches!(verdict, IncidentKind::BackendFailed | IncidentKind::BackendDrained | IncidentKind::EtcdElection);
        let before = self.incidents.len();
        let last = self.span.map_or(end, |(_, to)| to);
        for address in incident.backends.iter().filter(|_| blames).take(MAX_SERVERS) {
            let failure = incident.failures.iter().rev().find(|failure| failure.backend == *address);
            let back = failure.map_or(end, |failure| {
                failure.duration_seconds.map_or(last, |lasted| unix_seconds(failure.start) + lasted)
            });
            let cause = failure.and_then(|failure| parse_variant(failure.cause.as_deref()?));
            let server = self.server(address);
            self.incidents.push(NodeIncident {
                server,
                cause,
                down: clamp_seconds(back.min(last).max(end) - start),
                recovered: failure.is_none_or(|failure| failure.duration_seconds.is_some()),
                drained_by: failure.and_then(|failure| parse_variant(failure.drained_by.as_deref()?)),
                ..whole
            });
        }
        if self.incidents.len() == before {
            self.incidents.push(whole);
        }
    }

    /// The index of `address` in `servers`, where it is added if there is room.
    fn server(&mut self, address: &str) -> Option<u8> {
        let address = truncate(address, MAX_ADDRESS_CHARS).into_boxed_str();
        if !self.servers.contains(&address) && self.servers.len() < MAX_SERVERS {
            self.servers.push(address.clone());
        }
        self.servers.iter().position(|known| *known == address)?.try_into().ok()
    }

    pub fn server_of(&self, incident: &NodeIncident) -> Option<&str> {
        self.servers.get(usize::from(incident.server?)).map(AsRef::as_ref)
    }
}
