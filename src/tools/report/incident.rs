//! Incidents, with their summaries and advice.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::clock::Moment;
use super::format::{rounded, seconds};
use crate::base::terminal::count;
use crate::telemetry::record::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IncidentKind {
    BackendFailed,
    BackendDrained,
    EtcdElection,
    QuorumLost,
    AllSlow,
    Overloaded,
    AllUnreachable,
    CredentialsRefused,
    ClientSilent,
    ProxyNotRunning,
    HostRebooted,
    HostStarved,
    /// Only in a fleet's report: what a few nodes blamed on all servers, the others did not see.
    LocalTrouble,
    Relayed,
    Direct,
    RenewalsRejected,
    RecordsMissing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Drainer {
    Coordinator,
    Operator,
}

/// A kubelet's gap that is longer than this was late.
const LATE_GAP: f64 = 15.0;
/// No boot or upgrade keeps a client from its proxy for longer.
const USUAL_ABSENCE: f64 = 600.0;

#[derive(Serialize)]
pub struct Incident {
    pub verdict: IncidentKind,
    pub summary: String,
    pub start: Timestamp,
    pub end: Timestamp,
    /// How long this client met trouble, which may be far less than a server's failure lasted.
    pub duration_seconds: f64,
    /// How long the servers at fault failed. `None` unless the journal shows all of them working again.
    pub failed_seconds: Option<f64>,
    pub unobserved_seconds: f64,
    /// It had not ended when the journal did.
    pub ongoing: bool,
    pub backends: Vec<String>,
    pub failures: Vec<IncidentFailure>,
    /// The longest time between renewals that it touched.
    pub longest_gap_seconds: Option<f64>,
    pub evidence: Vec<String>,
    pub advice: &'static str,
}

/// One period in which one backend failed its checks.
#[derive(Clone, Serialize)]
pub struct IncidentFailure {
    pub backend: String,
    pub cause: Option<Cause>,
    pub reason: String,
    pub start: Timestamp,
    /// `None` if the journal does not show it working again.
    pub duration_seconds: Option<f64>,
    /// `start` on the monotonic timeline.
    #[serde(skip)]
    pub at: f64,
    /// The backend is the kubeconfig's server.
    #[serde(skip)]
    pub entry: bool,
    /// Who had drained it before it failed.
    pub drained_by: Option<Drainer>,
    /// For how long.
    #[serde(skip)]
    pub drained_for: f64,
    /// It still took this client's new requests.
    #[serde(skip)]
    pub was_active: bool,
}

/// An incident that later records may still add to.
pub struct DraftIncident {
    pub verdict: IncidentKind,
    pub from: Moment,
    pub to: Moment,
    pub ongoing: bool,
    pub backends: Vec<String>,
    pub failures: Vec<IncidentFailure>,
    pub longest_gap: Option<f64>,
    /// The longest time, in seconds, for which requests stalled on every backend.
    pub longest_stall: f64,
    pub unobserved: f64,
    pub evidence: Vec<String>,
}

impl DraftIncident {
    pub fn new(verdict: IncidentKind, from: Moment, to: Moment, evidence: String) -> Self {
        Self {
            verdict,
            from,
            to,
            ongoing: false,
            backends: Vec::new(),
            failures: Vec::new(),
            longest_gap: None,
            longest_stall: 0.0,
            unobserved: 0.0,
            evidence: vec![evidence],
        }
    }

    /// `client` is what to call the program behind the proxy, and `end` is where the report ends.
    pub fn into_incident(self, client: &str, end: Moment) -> Incident {
        let summary = self.summary(client, end);
        let cost = self.cost();
        let is_harmless = self.unobserved == 0.0
            && self.longest_gap.is_none_or(|gap| gap <= LATE_GAP)
            && self.to.at - self.from.at <= USUAL_ABSENCE;
        Incident {
            verdict: self.verdict,
            summary,
            start: self.from.time,
            end: self.to.time,
            duration_seconds: rounded(self.to.at - self.from.at),
            failed_seconds: self.failed_seconds(),
            unobserved_seconds: rounded(self.unobserved),
            ongoing: self.ongoing,
            evidence: self.failures.iter().map(IncidentFailure::describe).chain(self.evidence).chain(cost).collect(),
            advice: self.verdict.advice(is_harmless),
            backends: self.backends,
            failures: self.failures,
            longest_gap_seconds: self.longest_gap.map(rounded),
        }
    }

    fn cost(&self) -> Option<String> {
        use IncidentKind::{BackendDrained, BackendFailed, Direct, Relayed};
        let gap = self.longest_gap.map(seconds);
        if self.unobserved > 0.0 {
            let known = gap.map(|gap| format!(" It went at least {gap} without a renewal.")).unwrap_or_default();
            return Some(format!("For {} nobody saw whether the Lease was renewed.{known}", seconds(self.unobserved)));
        }
        let is_known = !self.ongoing || matches!(self.verdict, BackendFailed | BackendDrained | Relayed | Direct);
        gap.filter(|_| is_known).map(|gap| format!("The Lease went at most {gap} without a renewal."))
    }

    fn failed_seconds(&self) -> Option<f64> {
        let ends = self.failures.iter().map(|failure| Some(failure.at + failure.duration_seconds?));
        let end = ends.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::max)?;
        Some(rounded(end - self.failures.first()?.at))
    }

    fn summary(&self, client: &str, end: Moment) -> String {
        let so_far = if self.ongoing { " so far" } else { "" };
        let lasting = format!("for {}{so_far}", seconds(self.to.at - self.from.at));
        let stalled = format!("No backend could serve the Lease for {}{so_far}", seconds(self.longest_stall));
        let failed_for = match (self.failed_seconds(), self.failures.first()) {
            (Some(time), _) => format!(" That lasted {}.", seconds(time)),
            (None, Some(first)) => {
                format!(" That was not over {} later, where the report ends.", seconds(end.at - first.at))
            }
            (None, None) => String::new(),
        };
        match (self.verdict, self.backends.as_slice()) {
            (IncidentKind::BackendDrained, drained) => {
                let by = self.failures.first().and_then(|failure| failure.drained_by).unwrap_or(Drainer::Operator);
                let drained = drained.join(", ");
                format!("{drained} was drained by {} before it stopped. The {client} had left in time.", by.describe())
            }
            (IncidentKind::HostStarved | IncidentKind::LocalTrouble, _) => {
                format!("This host was short of CPU, and delayed the {client} {lasting}.")
            }
            (IncidentKind::BackendFailed, [one]) => match self.failures.first().and_then(|failure| failure.cause) {
                Some(cause) => format!("One backend failed: {one} {}.{failed_for}", describe_cause(cause)),
                None => format!("One backend failed: {one} did not serve a request in time."),
            },
            (IncidentKind::BackendFailed, several) => {
                format!("{} backends failed: {}.{failed_for}", several.len(), several.join(", "))
            }
            (IncidentKind::EtcdElection, [one]) => {
                format!("{stalled}, as when etcd elects a leader in place of {one}'s host.")
            }
            (IncidentKind::EtcdElection, _) => format!("{stalled}, as when etcd elects a new leader."),
            (IncidentKind::QuorumLost, _) => format!("{stalled}, as when etcd has lost its quorum."),
            (IncidentKind::AllSlow, _) => format!("All backends were slow {lasting}."),
            (IncidentKind::Overloaded, _) => format!("The API servers were overloaded {lasting}."),
            (IncidentKind::AllUnreachable, _) => format!("All backends were unreachable {lasting}."),
            (IncidentKind::CredentialsRefused, _) => format!("The {client}'s credentials were refused {lasting}."),
            (IncidentKind::ClientSilent, _) => format!("The {client} sent nothing to renew its Lease {lasting}."),
            (IncidentKind::ProxyNotRunning, _) => format!("The proxy was not running {lasting}."),
            (IncidentKind::HostRebooted, _) => format!("The host rebooted, and was away {lasting}."),
            (IncidentKind::Relayed, _) => format!("The {client} went through the host's relay {lasting}."),
            (IncidentKind::Direct, _) => format!("The {client} connected directly {lasting}."),
            (IncidentKind::RenewalsRejected, _) => format!("The {client}'s renewals were rejected {lasting}."),
            (IncidentKind::RecordsMissing, _) => format!("Records are missing {lasting}."),
        }
    }
}

impl Drainer {
    /// `reason` is that of a backend's change to `draining`. A server that is only shutting down has neither.
    pub fn of(reason: &str) -> Option<Self> {
        match reason {
            _ if reason.contains("is cordoned") => Some(Self::Coordinator),
            _ => reason.contains("drained by").then_some(Self::Operator),
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Coordinator => "the coordinator, for a cordon,",
            Self::Operator => "an operator",
        }
    }
}

impl IncidentKind {
    /// It `is_harmless` if it was brief, and the renewals in it are known to have been on time.
    pub fn advice(self, is_harmless: bool) -> &'static str {
        match self {
            Self::BackendDrained => "Nothing needs to be done.",
            Self::HostStarved => "Look at what used this host's CPU, not at the API servers.",
            Self::LocalTrouble => "Look at those nodes' CPU and network first, not at etcd.",
            Self::Relayed if !is_harmless => {
                "The relay protects nothing. Read the proxy's log and the watchdog's for why the proxy was away."
            }
            Self::Direct if !is_harmless => "Nothing protected it. Run `leasegate status` on the host.",
            Self::BackendFailed => "Unless it was being replaced, read that server's log and its etcd member's.",
            Self::EtcdElection => {
                "One election is normal when a host goes. If they recur, look at etcd's disks and network."
            }
            Self::QuorumLost => {
                "Look at etcd's members, their disks and the network between them, not at one API server."
            }
            Self::AllSlow => "Look at what the servers share: etcd and its disks.",
            Self::Overloaded => {
                "Look at the API servers' CPU, at their flow control, and for a client that floods them."
            }
            Self::AllUnreachable => "Look at this host's network first, then at the control plane.",
            Self::CredentialsRefused => "Check the certificate's expiry, the clocks, and the user's rights.",
            Self::ClientSilent => "Read its log: it was stopped or stuck, or it did not use the proxy.",
            Self::ProxyNotRunning => "Read the proxy's log, and the watchdog's.",
            Self::HostRebooted => "If that was not planned, read the end of the host's log with `journalctl -b -1`.",
            Self::Relayed => "That is normal in a boot, a shutdown or an upgrade. Otherwise read the proxy's log.",
            Self::Direct => "That is normal before an install or a join ends. Otherwise run `leasegate status`.",
            Self::RenewalsRejected => "Look for a second writer of this Lease, or for an admission rule.",
            Self::RecordsMissing => "The Lease may well have been renewed. Check the state directory's disk.",
        }
    }
}

impl IncidentFailure {
    fn describe(&self) -> String {
        let Self { backend, reason, .. } = self;
        let drained = self.drained_by.map(|_| format!(", drained {} before,", seconds(self.drained_for)));
        let drained = drained.unwrap_or_default();
        let end = match self.duration_seconds {
            Some(duration) => format!("passed a check again after {}", seconds(duration)),
            None => "was not seen to work again".into(),
        };
        format!("{backend}{drained} failed at {} ({reason}) and {end}.", self.start.strftime("%H:%M:%S"))
    }
}

/// A sentence about the 409s that the proxy itself may have caused.
pub fn own_conflicts(n: u64) -> Option<String> {
    let requests = count(n, "lease request");
    (n > 0).then(|| {
        format!("{requests} got 409 after a copy from the proxy that may have committed, which is no sign of a second writer.")
    })
}

/// What a server did, as the rest of a sentence.
pub fn describe_cause(cause: Cause) -> &'static str {
    match cause {
        Cause::Refused => "refused connections",
        Cause::Silent => "went silent, as if powered off, frozen or cut off",
        Cause::Hung => "answered pings but not requests, as if it had lost its etcd",
        Cause::Unready => "was not ready",
        Cause::ShuttingDown => "shut down",
        Cause::Denied => "refused the credentials",
        Cause::Untrusted => "showed a certificate that does not verify",
        Cause::Unfinished => "answered small requests, and left larger ones unfinished",
        Cause::Throttled => "was full, and answered 429",
        Cause::Stalled => "let its watches fall behind",
    }
}
