//! Groups backend failures and troubled requests that are close in time, and gives each group a verdict.

use super::clock::Moment;
use super::format::seconds;
use super::incident::{DraftIncident, IncidentFailure, IncidentKind, own_conflicts};
use super::slow;
use super::stalls::{self, StorageStalls};
use super::starvation::Starvation;
use crate::base::terminal::count;
use crate::telemetry::record::{BudgetState, Cause, LeaseRequest, Outcome};

/// An episode ends after this long with no trouble. A client retries sooner, so one outage is one episode.
const QUIET_PERIOD: f64 = 30.0;
/// A won hedge alone is no incident. It is kept for as long as the check that it prompts may take.
const HEDGE_ONLY_PERIOD: f64 = 10.0;
/// A healthy API server answers a lease request in milliseconds.
pub const SLOW: f64 = 1.0;
/// An election slows the request that meets it, and perhaps the next. More than that is slow storage.
const SLOWED_BY_ELECTION: u64 = 2;
/// A server that is back this soon after a storage stall was out of reach, not dead.
const BRIEF_OUTAGE: f64 = 5.0;
const UNREACHABLE: [Cause; 4] = [Cause::Refused, Cause::Silent, Cause::ShuttingDown, Cause::Untrusted];
const MAX_NAMED_BACKENDS: usize = 32;

/// What one lease request says about the backends.
#[derive(Clone, Copy, PartialEq)]
pub enum RequestGrade {
    Fine,
    /// A later attempt won, and quickly.
    Hedged,
    Slow,
    Denied,
    Failed,
}

impl RequestGrade {
    pub fn of(request: &LeaseRequest) -> Self {
        match request.status {
            Some(401 | 403) => Self::Denied,
            Some(429 | 500..) => Self::Failed,
            None if request.latency_ms >= SLOW * 1e3 => Self::Failed,
            _ if request.latency_ms >= SLOW * 1e3 => Self::Slow,
            _ if stalls::was_dropped(request) => Self::Slow,
            _ if winner(request).is_some_and(|index| index > 0) => Self::Hedged,
            _ => Self::Fine,
        }
    }

    pub fn is_trouble(self) -> bool {
        !matches!(self, Self::Fine | Self::Hedged)
    }
}

pub fn winner(request: &LeaseRequest) -> Option<usize> {
    request.attempts.iter().position(|attempt| attempt.outcome == Outcome::Won)
}

/// A run of trouble with backends, which may become an incident.
#[derive(Default)]
pub struct Episode {
    pub from: Moment,
    pub to: Moment,
    pub failures: Vec<IncidentFailure>,
    pub longest_gap: Option<f64>,
    /// At some point no backend was left that passed its checks.
    pub all_down: bool,
    /// The latest request met trouble.
    pub last_request_troubled: bool,
    /// It holds more than won hedges, and so will be reported.
    serious: bool,
    /// Backends that failed a request or lost to a hedge, earliest first.
    suspects: Vec<String>,
    hedged: u64,
    /// Requests whose winning attempt was itself slow.
    slow: u64,
    denied: u64,
    failed: u64,
    /// Requests that failed with no other backend left to try.
    failed_everywhere: u64,
    /// Requests that failed because no connection could be had.
    failed_to_connect: u64,
    /// Requests that failed with 429.
    throttled: u64,
    /// The proxy found that the servers themselves were short of room, and not only their etcd.
    saw_overload: bool,
    /// The proxy held back checks and hedges for some of the time.
    held_back: bool,
    own_conflicts: u64,
    stalls: StorageStalls,
    slowest: f64,
    /// The time that troubled requests took, all together.
    delay: f64,
    /// The backend and Audit-ID of the slowest request's first attempt.
    slowest_audit: Option<(String, String)>,
    last_error: Option<String>,
}

impl Episode {
    pub fn new(at: Moment) -> Self {
        Self { from: at, to: at, ..Self::default() }
    }

    pub fn is_over(&self, at: f64) -> bool {
        if self.serious { at - self.to.at > QUIET_PERIOD } else { at - self.from.at > HEDGE_ONLY_PERIOD }
    }

    pub fn backend_failed(&mut self, failure: IncidentFailure, at: Moment) {
        self.serious = true;
        self.to = self.to.later(at);
        if self.failures.len() < MAX_NAMED_BACKENDS {
            self.failures.push(failure);
        }
    }

    pub fn budget(&mut self, state: BudgetState) {
        self.held_back |= state != BudgetState::Available;
        self.saw_overload |= state == BudgetState::Overloaded;
    }

    /// `exhausted` says that the request had no other backend to go to.
    pub fn request(&mut self, request: &LeaseRequest, grade: RequestGrade, ended: Moment, exhausted: bool) {
        if grade.is_trouble() || self.last_request_troubled {
            self.serious = true;
            self.to = self.to.later(ended);
        }
        self.last_request_troubled = grade.is_trouble();
        self.own_conflicts += u64::from(request.own_conflict);
        self.stalls.request(request, ended.plus(-request.latency_ms / 1e3), ended);
        let won = winner(request);
        match grade {
            RequestGrade::Fine => return,
            RequestGrade::Slow
                if won.is_none_or(|index| index == 0 || request.attempts[index].latency_ms >= SLOW * 1e3) =>
            {
                self.slow += 1;
            }
            RequestGrade::Slow | RequestGrade::Hedged => {
                self.hedged += 1;
                for attempt in request.attempts.iter().take(won.unwrap_or(0)) {
                    self.suspect(&attempt.backend);
                }
            }
            RequestGrade::Denied => self.denied += 1,
            RequestGrade::Failed => {
                self.failed += 1;
                self.throttled += u64::from(request.status == Some(429));
                self.failed_everywhere += u64::from(exhausted);
                self.failed_to_connect += u64::from(request.attempts.iter().all(|a| a.outcome == Outcome::Failed));
                for attempt in &request.attempts {
                    self.suspect(&attempt.backend);
                }
            }
        }
        self.delay += request.latency_ms / 1e3;
        if request.latency_ms / 1e3 > self.slowest {
            self.slowest = request.latency_ms / 1e3;
            self.slowest_audit =
                request.attempts.first().and_then(|first| Some((first.backend.clone(), slow::audit_id(first)?)));
        }
        if matches!(grade, RequestGrade::Denied | RequestGrade::Failed) {
            self.last_error = Some(match (request.status, &request.error) {
                (Some(status), Some(error)) => format!("got {status}: {}", error.trim_end_matches('.')),
                (Some(status), None) => format!("got {status}"),
                (None, _) => "was given up by its caller".into(),
            });
        }
    }

    fn suspect(&mut self, backend: &str) {
        if self.suspects.len() < MAX_NAMED_BACKENDS && !self.suspects.iter().any(|known| known == backend) {
            self.suspects.push(backend.to_owned());
        }
    }

    pub fn conclude(mut self, starvation: &Starvation) -> Option<DraftIncident> {
        if !self.serious {
            return None;
        }
        let mut verdict = self.verdict();
        // The kubeconfig's server fails with whichever server it hides.
        if matches!(verdict, IncidentKind::BackendFailed | IncidentKind::EtcdElection)
            && self.failures.iter().any(|failure| !failure.entry)
        {
            self.failures.retain(|failure| !failure.entry);
        }
        let had_left = |failure: &IncidentFailure| failure.drained_by.is_some() && !failure.was_active;
        let is_planned =
            !self.failures.is_empty() && self.failures.iter().all(had_left) && self.slow + self.failed == 0;
        if verdict == IncidentKind::BackendFailed && is_planned && self.suspects.is_empty() {
            verdict = IncidentKind::BackendDrained;
        }
        let mut backends: Vec<String> = Vec::new();
        // Servers that only waited for the new leader are not the one that was replaced.
        let names_dead_server = verdict == IncidentKind::EtcdElection && self.one_died();
        for failure in self.failures.iter().filter(|failure| !names_dead_server || is_unreachable(failure)) {
            if !backends.contains(&failure.backend) {
                backends.push(failure.backend.clone());
            }
        }
        if backends.is_empty()
            && !matches!(
                verdict,
                IncidentKind::AllSlow
                    | IncidentKind::Overloaded
                    | IncidentKind::EtcdElection
                    | IncidentKind::QuorumLost
            )
        {
            backends.clone_from(&self.suspects);
        }
        let evidence = self.evidence(verdict);
        let longest_stall = self.stalls.longest;
        let Self { from, to, failures, longest_gap, delay, throttled, .. } = self;
        let mut draft = DraftIncident {
            verdict,
            from,
            to,
            ongoing: false,
            backends,
            failures,
            longest_gap,
            longest_stall,
            unobserved: 0.0,
            evidence,
        };
        if throttled == 0 {
            starvation.explain(&mut draft, delay.min(to.at - from.at));
        }
        Some(draft)
    }

    fn verdict(&self) -> IncidentKind {
        let failed_with = |causes: &[Cause]| {
            self.failures.iter().filter(|failure| failure.cause.is_some_and(|cause| causes.contains(&cause))).count()
        };
        let unreachable = failed_with(&UNREACHABLE);
        let unresponsive = failed_with(&[Cause::Hung, Cause::Unready]);
        let everywhere = self.all_down || self.failed_everywhere > 0;
        let one_to_blame = self.hedged > 0 || self.failures.len() > unresponsive;
        let cut_off = everywhere && (unreachable > unresponsive || self.failed_to_connect * 2 > self.failed);
        let reachable = !cut_off || self.stalls.was_reachable() || failed_with(&[Cause::Unready]) > 0;

        if self.denied > self.failed || (self.all_down && failed_with(&[Cause::Denied]) > unreachable + unresponsive) {
            IncidentKind::CredentialsRefused
        } else if self.saw_overload || (everywhere && self.throttled * 2 > self.failed) {
            IncidentKind::Overloaded
        } else if self.stalls.shows_election(self.one_died()) && self.slow <= SLOWED_BY_ELECTION {
            IncidentKind::EtcdElection
        } else if self.stalls.shows_no_quorum() && reachable && self.slow <= SLOWED_BY_ELECTION + self.failed {
            IncidentKind::QuorumLost
        } else if cut_off {
            IncidentKind::AllUnreachable
        } else if everywhere || self.slow > u64::from(one_to_blame) {
            IncidentKind::AllSlow
        } else {
            IncidentKind::BackendFailed
        }
    }

    /// Whether exactly one server became unreachable around the longest stall, and stayed so.
    fn one_died(&self) -> bool {
        let gone: Vec<_> = self.failures.iter().filter(|failure| !failure.entry && is_unreachable(failure)).collect();
        let [failure] = gone[..] else { return false };
        let near = self.stalls.longest + BRIEF_OUTAGE;
        (failure.at - self.stalls.longest_began).abs() <= near
            && failure.duration_seconds.is_none_or(|lasted| lasted > near)
    }

    fn evidence(&self, verdict: IncidentKind) -> Vec<String> {
        let requests = |n| count(n, "lease request");
        let mut evidence = Vec::new();
        let StorageStalls { dropped_writes, server_errors, .. } = self.stalls;
        if dropped_writes > 0 {
            evidence.push(format!("etcd dropped {}, which the proxy sent again.", count(dropped_writes, "write")));
        }
        if server_errors > 0 {
            evidence.push(format!("The servers gave up on {} with 500 or 504.", count(server_errors, "attempt")));
        }
        if self.hedged > 0 && !matches!(verdict, IncidentKind::EtcdElection | IncidentKind::QuorumLost) {
            evidence.push(format!("Another backend answered {} that the first did not.", requests(self.hedged)));
        }
        if self.slow > 0 {
            evidence.push(format!("For {}, even the fastest backend took over {SLOW} s.", requests(self.slow)));
        }
        if self.throttled > 0 {
            evidence.push(format!("The servers answered {} with 429.", requests(self.throttled)));
        } else if self.saw_overload {
            evidence.push("Even pings, which need no etcd, were slow. A saturated link looks the same.".into());
        }
        if self.held_back {
            evidence.push("The proxy held back its own checks and hedges, so as not to add to the trouble.".into());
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

fn is_unreachable(failure: &IncidentFailure) -> bool {
    failure.cause.is_some_and(|cause| UNREACHABLE.contains(&cause))
}
