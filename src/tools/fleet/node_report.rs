//! What is kept of one node's report. Thousands are held at once, and any may be damaged or made up.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IntoDeserializer};

use super::cut;
use crate::telemetry::record::Cause;
use crate::tools::report::{IncidentKind, Window};

/// Of one node. The latest are kept.
const MOST_SPELLS: usize = 300;
const MOST_SERVERS: usize = 32;
const LONGEST_ADDRESS: usize = 64;
/// How far ahead of ours a node's clock may be.
const CLOCK_SLACK: f64 = 3600.0;
/// Records from before this would squeeze everything else off the page.
const OLDEST: f64 = 400.0 * 86_400.0;

/// Times are seconds since 1970.
pub struct NodeReport {
    pub node: String,
    /// What its journal covers.
    pub span: Option<(f64, f64)>,
    pub renewals: u32,
    pub failed: u32,
    pub longest_gap: f32,
    pub servers: Vec<Box<str>>,
    pub spells: Vec<Spell>,
    /// Incidents that did not fit, or that this release does not understand.
    pub omitted: u32,
}

/// One node's incident, or the part of it that concerns one server.
#[derive(Clone, Copy)]
pub struct Spell {
    pub verdict: IncidentKind,
    pub start: f64,
    pub seconds: f32,
    pub ongoing: bool,
    pub gap: f32,
    /// An index into the testimony's servers.
    pub server: Option<u8>,
    pub cause: Option<Cause>,
    /// For how long from `start` that server was not seen to work.
    pub down: f32,
}

#[derive(Deserialize)]
struct Report {
    version: u32,
    client: Option<String>,
    from: Option<Timestamp>,
    to: Option<Timestamp>,
    renewals: u64,
    requests: Requests,
    backends: Vec<Backend>,
    longest_gaps: Vec<Gap>,
    incidents: Vec<Incident>,
    omitted_incidents: u64,
}

#[derive(Deserialize)]
struct Requests {
    failed: u64,
}

#[derive(Deserialize)]
struct Backend {
    address: String,
}

#[derive(Deserialize)]
struct Gap {
    start: Timestamp,
    seconds: f64,
}

#[derive(Deserialize)]
struct Incident {
    verdict: String,
    start: Timestamp,
    end: Timestamp,
    ongoing: bool,
    backends: Vec<String>,
    failures: Vec<Failure>,
    longest_gap_seconds: Option<f64>,
}

#[derive(Deserialize)]
struct Failure {
    backend: String,
    cause: Option<String>,
    start: Timestamp,
    duration_seconds: Option<f64>,
}

pub fn instant(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

pub fn timestamp(instant: f64) -> Timestamp {
    Timestamp::from_millisecond((instant * 1e3).round() as i64).unwrap_or_default()
}

/// `None` for a word from a later release.
fn word<T: DeserializeOwned>(text: &str) -> Option<T> {
    T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(text)).ok()
}

fn length(seconds: f64) -> f32 {
    seconds.clamp(0.0, OLDEST) as f32
}

impl Spell {
    pub fn end(&self) -> f64 {
        self.start + f64::from(self.seconds)
    }
}

impl NodeReport {
    /// `name` makes the node's name of the user that the report names. Times are clipped to the window, since a node's
    /// answer is not trusted. `now` is `None` for a copy, which may be of any age.
    pub fn parse(
        json: &[u8],
        window: Window,
        now: Option<Timestamp>,
        name: impl FnOnce(Option<String>) -> String,
    ) -> Result<Self> {
        let report: Report = serde_json::from_slice(json).context("its answer is no report")?;
        ensure!(report.version == 1, "its report is of format {}: use a later leasegate", report.version);
        let now = instant(now.or(report.to).unwrap_or_default());
        let until = window.until.map_or(now + CLOCK_SLACK, instant).min(now + CLOCK_SLACK);
        let since = window.since.map_or(f64::MIN, instant).max(until - OLDEST);
        let clip =
            |from: f64, to: f64| Some((from.max(since), to.max(from).min(until))).filter(|(from, to)| from <= to);
        let gaps = report.longest_gaps.iter().filter(|gap| instant(gap.start) <= until);
        let small = |count: u64| count.try_into().unwrap_or(u32::MAX);
        let mut testimony = Self {
            node: name(report.client),
            span: report.from.zip(report.to).and_then(|(from, to)| clip(instant(from), instant(to))),
            renewals: small(report.renewals),
            failed: small(report.requests.failed),
            longest_gap: gaps.map(|gap| length(gap.seconds)).fold(0.0, f32::max),
            servers: Vec::new(),
            spells: Vec::new(),
            omitted: small(report.omitted_incidents),
        };
        for incident in report.incidents.iter().rev() {
            let Some(span) = clip(instant(incident.start), instant(incident.end)) else { continue };
            match word(&incident.verdict).filter(|_| testimony.spells.len() < MOST_SPELLS) {
                Some(verdict) => testimony.add(incident, verdict, span),
                None => testimony.omitted = testimony.omitted.saturating_add(1),
            }
        }
        testimony.spells.shrink_to_fit();
        report.backends.iter().for_each(|backend| _ = testimony.server(&backend.address));
        Ok(testimony)
    }

    fn add(&mut self, incident: &Incident, verdict: IncidentKind, (start, end): (f64, f64)) {
        let seconds = length(end - start);
        let gap = length(incident.longest_gap_seconds.unwrap_or_default());
        let whole =
            Spell { verdict, start, seconds, ongoing: incident.ongoing, gap, server: None, cause: None, down: seconds };
        // Where every backend was slow or out of reach, none of them is at fault.
        let blames = matches!(verdict, IncidentKind::BackendFailed | IncidentKind::EtcdElection);
        let before = self.spells.len();
        let last = self.span.map_or(end, |(_, to)| to);
        for address in incident.backends.iter().filter(|_| blames).take(MOST_SERVERS) {
            let failure = incident.failures.iter().rev().find(|failure| failure.backend == *address);
            let back = failure.map_or(end, |it| it.duration_seconds.map_or(last, |lasted| instant(it.start) + lasted));
            let cause = failure.and_then(|failure| word(failure.cause.as_deref()?));
            let server = self.server(address);
            self.spells.push(Spell { server, cause, down: length(back.min(last).max(end) - start), ..whole });
        }
        if self.spells.len() == before {
            self.spells.push(whole);
        }
    }

    fn server(&mut self, address: &str) -> Option<u8> {
        let address = cut(address, LONGEST_ADDRESS).into_boxed_str();
        if !self.servers.contains(&address) && self.servers.len() < MOST_SERVERS {
            self.servers.push(address.clone());
        }
        self.servers.iter().position(|known| *known == address)?.try_into().ok()
    }

    pub fn server_of(&self, spell: &Spell) -> Option<&str> {
        self.servers.get(usize::from(spell.server?)).map(AsRef::as_ref)
    }
}
