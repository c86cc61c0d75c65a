//! Gathers signs of trouble with backends that lie close together, and decides what they amount to.

use super::clock::Moment;
use super::incident::{Failure, Finding, Verdict};
use super::{count, seconds};
use crate::evidence::record::{Cause, LeaseRequest, Outcome};

/// Longer than a client waits between failed tries, so that one outage is one episode.
const CALM: f64 = 30.0;
/// A won hedge alone is no incident. It is kept for as long as the check that it prompts may take.
const SUSPICION: f64 = 10.0;
/// A healthy API server answers a lease request in milliseconds.
const SLOW: f64 = 1.0;
const MOST_NAMED: usize = 32;

/// What one lease request says about the backends.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Fine,
    /// A later attempt won, and quickly.
    Rescued,
    Slow,
    Denied,
    Failed,
}

impl Sign {
    pub fn of(request: &LeaseRequest) -> Self {
        match request.status {
            Some(401 | 403) => Self::Denied,
            Some(429 | 500..) => Self::Failed,
            None if request.latency_ms >= SLOW * 1e3 => Self::Failed,
            _ if request.latency_ms >= SLOW * 1e3 => Self::Slow,
            _ if winner(request).is_some_and(|index| index > 0) => Self::Rescued,
            _ => Self::Fine,
        }
    }

    pub fn is_trouble(self) -> bool {
        !matches!(self, Self::Fine | Self::Rescued)
    }
}

pub fn winner(request: &LeaseRequest) -> Option<usize> {
    request.attempts.iter().position(|attempt| attempt.outcome == Outcome::Won)
}

#[derive(Default)]
pub struct Episode {
    pub from: Moment,
    pub to: Moment,
    pub failures: Vec<Failure>,
    pub longest_gap: Option<f64>,
    /// At some point no backend was left that passed its checks.
    pub all_down: bool,
    /// The latest request met trouble.
    pub suffering: bool,
    serious: bool,
    /// Backends that let a request down, in the order that they did.
    suspects: Vec<String>,
    rescued: u64,
    /// The attempt that won was itself slow.
    slow: u64,
    denied: u64,
    failed: u64,
    /// Failed with no other backend left to try.
    failed_everywhere: u64,
    /// Failed because no connection could be had.
    failed_to_connect: u64,
    slowest: f64,
    last_error: Option<String>,
}

impl Episode {
    pub fn new(at: Moment) -> Self {
        Self { from: at, to: at, ..Self::default() }
    }

    pub fn is_over(&self, at: f64) -> bool {
        if self.serious { at - self.to.at > CALM } else { at - self.from.at > SUSPICION }
    }

    pub fn backend_failed(&mut self, failure: Failure, at: Moment) {
        self.serious = true;
        self.to = self.to.later(at);
        if self.failures.len() < MOST_NAMED {
            self.failures.push(failure);
        }
    }

    /// `exhausted` says that the request had no other backend to go to.
    pub fn request(&mut self, request: &LeaseRequest, sign: Sign, ended: Moment, exhausted: bool) {
        if sign.is_trouble() || self.suffering {
            self.serious = true;
            self.to = self.to.later(ended);
        }
        self.suffering = sign.is_trouble();
        let won = winner(request);
        match sign {
            Sign::Fine => return,
            Sign::Slow if won.is_none_or(|index| index == 0 || request.attempts[index].latency_ms >= SLOW * 1e3) => {
                self.slow += 1;
            }
            Sign::Slow | Sign::Rescued => {
                self.rescued += 1;
                request.attempts.iter().take(won.unwrap_or(0)).for_each(|attempt| self.suspect(&attempt.backend));
            }
            Sign::Denied => self.denied += 1,
            Sign::Failed => {
                self.failed += 1;
                self.failed_everywhere += u64::from(exhausted);
                self.failed_to_connect += u64::from(request.attempts.iter().all(|a| a.outcome == Outcome::Failed));
                request.attempts.iter().for_each(|attempt| self.suspect(&attempt.backend));
            }
        }
        self.slowest = self.slowest.max(request.latency_ms / 1e3);
        if matches!(sign, Sign::Denied | Sign::Failed) {
            self.last_error = Some(match (request.status, &request.error) {
                (Some(status), Some(error)) => format!("got {status}: {}", error.trim_end_matches('.')),
                (Some(status), None) => format!("got {status}"),
                (None, _) => "was given up by its caller".into(),
            });
        }
    }

    fn suspect(&mut self, backend: &str) {
        if self.suspects.len() < MOST_NAMED && !self.suspects.iter().any(|known| known == backend) {
            self.suspects.push(backend.to_owned());
        }
    }

    pub fn conclude(mut self) -> Option<Finding> {
        if !self.serious {
            return None;
        }
        let verdict = self.verdict();
        // The kubeconfig's server fails with whichever server it hides.
        if verdict == Verdict::BackendFailed && self.failures.iter().any(|failure| !failure.entry) {
            self.failures.retain(|failure| !failure.entry);
        }
        let mut backends: Vec<String> = Vec::new();
        for failure in &self.failures {
            if !backends.contains(&failure.backend) {
                backends.push(failure.backend.clone());
            }
        }
        if backends.is_empty() && verdict != Verdict::AllSlow {
            backends.clone_from(&self.suspects);
        }
        let evidence = self.evidence();
        let Self { from, to, failures, longest_gap, .. } = self;
        Some(Finding { verdict, from, to, ongoing: false, backends, failures, longest_gap, evidence })
    }

    fn verdict(&self) -> Verdict {
        let failed_with = |causes: &[Cause]| {
            self.failures.iter().filter(|failure| failure.cause.is_some_and(|cause| causes.contains(&cause))).count()
        };
        let unreachable = failed_with(&[Cause::Refused, Cause::Silent, Cause::ShuttingDown, Cause::Untrusted]);
        let sluggish = failed_with(&[Cause::Hung, Cause::Unready]);
        let everywhere = self.all_down || self.failed_everywhere > 0;
        let one_to_blame = self.rescued > 0 || self.failures.len() > sluggish;

        if self.denied > self.failed || (self.all_down && failed_with(&[Cause::Denied]) > unreachable + sluggish) {
            Verdict::CredentialsRefused
        } else if everywhere && (unreachable > sluggish || self.failed_to_connect * 2 > self.failed) {
            Verdict::AllUnreachable
        } else if everywhere || self.slow > u64::from(one_to_blame) {
            Verdict::AllSlow
        } else {
            Verdict::BackendFailed
        }
    }

    fn evidence(&self) -> Vec<String> {
        let requests = |n| count(n, "lease request");
        let mut evidence = Vec::new();
        if self.rescued > 0 {
            evidence.push(format!("Another backend answered {} that the first did not.", requests(self.rescued)));
        }
        if self.slow > 0 {
            evidence.push(format!("For {}, even the fastest backend took over {SLOW} s.", requests(self.slow)));
        }
        let slowest = (self.slowest > 0.0).then(|| format!(" The slowest took {}.", seconds(self.slowest)));
        let failures = match &self.last_error {
            Some(error) => format!("{} failed; the last {error}.", requests(self.failed + self.denied)),
            None => "No lease request failed.".into(),
        };
        evidence.push(failures + &slowest.unwrap_or_default());
        evidence
    }
}
