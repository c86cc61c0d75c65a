//! Gathers signs of trouble with backends that lie close together, and decides what they amount to.

use super::clock::Moment;
use super::format::seconds;
use super::incident::{Failure, Finding, IncidentKind, own_conflicts};
use super::slow;
use super::storage::{self, Storage};
use crate::base::terminal::count;
use crate::telemetry::record::{Cause, LeaseRequest, Outcome};

/// Longer than a client waits between failed tries, so that one outage is one episode.
const CALM: f64 = 30.0;
/// A won hedge alone is no incident. It is kept for as long as the check that it prompts may take.
const SUSPICION: f64 = 10.0;
/// A healthy API server answers a lease request in milliseconds.
pub const SLOW: f64 = 1.0;
/// An election slows the request that meets it, and perhaps the next. More than that is slow storage.
const SLOWED_BY_ELECTION: u64 = 2;
/// A server that is back this soon after a standstill was out of reach, not dead.
const BLINK: f64 = 5.0;
const UNREACHABLE: [Cause; 4] = [Cause::Refused, Cause::Silent, Cause::ShuttingDown, Cause::Untrusted];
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
            _ if storage::was_dropped(request) => Self::Slow,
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
    own_conflicts: u64,
    storage: Storage,
    slowest: f64,
    /// The backend and Audit-ID of the slowest request's first attempt.
    slowest_audit: Option<(String, String)>,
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
        self.own_conflicts += u64::from(request.own_conflict);
        self.storage.request(request, ended.plus(-request.latency_ms / 1e3), ended);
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
        if request.latency_ms / 1e3 > self.slowest {
            self.slowest = request.latency_ms / 1e3;
            self.slowest_audit =
                request.attempts.first().and_then(|it| Some((it.backend.clone(), slow::audit_id(it)?)));
        }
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
        if matches!(verdict, IncidentKind::BackendFailed | IncidentKind::EtcdElection)
            && self.failures.iter().any(|failure| !failure.entry)
        {
            self.failures.retain(|failure| !failure.entry);
        }
        let mut backends: Vec<String> = Vec::new();
        // Servers that only waited for the new leader are not the one that was replaced.
        let names_the_dead = verdict == IncidentKind::EtcdElection && self.one_died();
        for failure in self.failures.iter().filter(|failure| !names_the_dead || is_unreachable(failure)) {
            if !backends.contains(&failure.backend) {
                backends.push(failure.backend.clone());
            }
        }
        if backends.is_empty()
            && !matches!(verdict, IncidentKind::AllSlow | IncidentKind::EtcdElection | IncidentKind::QuorumLost)
        {
            backends.clone_from(&self.suspects);
        }
        let evidence = self.evidence(verdict);
        let standstill = self.storage.longest;
        let Self { from, to, failures, longest_gap, .. } = self;
        Some(Finding { verdict, from, to, ongoing: false, backends, failures, longest_gap, standstill, evidence })
    }

    fn verdict(&self) -> IncidentKind {
        let failed_with = |causes: &[Cause]| {
            self.failures.iter().filter(|failure| failure.cause.is_some_and(|cause| causes.contains(&cause))).count()
        };
        let unreachable = failed_with(&UNREACHABLE);
        let sluggish = failed_with(&[Cause::Hung, Cause::Unready]);
        let everywhere = self.all_down || self.failed_everywhere > 0;
        let one_to_blame = self.rescued > 0 || self.failures.len() > sluggish;
        let cut_off = everywhere && (unreachable > sluggish || self.failed_to_connect * 2 > self.failed);
        let reachable = !cut_off || self.storage.was_reachable() || failed_with(&[Cause::Unready]) > 0;

        if self.denied > self.failed || (self.all_down && failed_with(&[Cause::Denied]) > unreachable + sluggish) {
            IncidentKind::CredentialsRefused
        } else if self.storage.shows_election(self.one_died()) && self.slow <= SLOWED_BY_ELECTION {
            IncidentKind::EtcdElection
        } else if self.storage.shows_no_quorum() && reachable && self.slow <= SLOWED_BY_ELECTION + self.failed {
            IncidentKind::QuorumLost
        } else if cut_off {
            IncidentKind::AllUnreachable
        } else if everywhere || self.slow > u64::from(one_to_blame) {
            IncidentKind::AllSlow
        } else {
            IncidentKind::BackendFailed
        }
    }

    fn one_died(&self) -> bool {
        let gone: Vec<_> = self.failures.iter().filter(|failure| !failure.entry && is_unreachable(failure)).collect();
        let [failure] = gone[..] else { return false };
        let near = self.storage.longest + BLINK;
        (failure.at - self.storage.longest_began).abs() <= near && failure.duration_seconds.is_none_or(|it| it > near)
    }

    fn evidence(&self, verdict: IncidentKind) -> Vec<String> {
        let requests = |n| count(n, "lease request");
        let mut evidence = Vec::new();
        let Storage { dropped_writes, server_errors, .. } = self.storage;
        if dropped_writes > 0 {
            evidence.push(format!("etcd dropped {}, which the proxy sent again.", count(dropped_writes, "write")));
        }
        if server_errors > 0 {
            evidence.push(format!("The servers gave up on {} with 500 or 504.", count(server_errors, "attempt")));
        }
        if self.rescued > 0 && !matches!(verdict, IncidentKind::EtcdElection | IncidentKind::QuorumLost) {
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
        if let Some((backend, id)) = self.slowest_audit.as_ref().filter(|_| self.slowest >= SLOW) {
            evidence.push(format!("In the audit log of {backend}, the slowest has the auditID {id}."));
        }
        evidence.extend(own_conflicts(self.own_conflicts));
        evidence
    }
}

fn is_unreachable(failure: &Failure) -> bool {
    failure.cause.is_some_and(|cause| UNREACHABLE.contains(&cause))
}
