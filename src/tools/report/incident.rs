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
    EtcdElection,
    QuorumLost,
    AllSlow,
    Overloaded,
    AllUnreachable,
    CredentialsRefused,
    ClientSilent,
    ProxyNotRunning,
    HostRebooted,
    Relayed,
    Direct,
    RenewalsRejected,
    RecordsMissing,
}

#[derive(Serialize)]
pub struct Incident {
    pub verdict: IncidentKind,
    pub summary: String,
    pub start: Timestamp,
    pub end: Timestamp,
    pub duration_seconds: f64,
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
    #[serde(skip)]
    pub drained: bool,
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
            evidence: vec![evidence],
        }
    }

    /// `client` is what to call the program behind the proxy.
    pub fn into_incident(self, client: &str) -> Incident {
        let summary = self.summary(client);
        let cost = self.longest_gap.map(|gap| format!("The Lease went at most {} without a renewal.", seconds(gap)));
        let cost = if self.ongoing && self.verdict != IncidentKind::BackendFailed { None } else { cost };
        Incident {
            verdict: self.verdict,
            summary,
            start: self.from.time,
            end: self.to.time,
            duration_seconds: rounded(self.to.at - self.from.at),
            ongoing: self.ongoing,
            evidence: self.failures.iter().map(IncidentFailure::describe).chain(self.evidence).chain(cost).collect(),
            advice: self.verdict.advice(),
            backends: self.backends,
            failures: self.failures,
            longest_gap_seconds: self.longest_gap.map(rounded),
        }
    }

    fn summary(&self, client: &str) -> String {
        let so_far = if self.ongoing { " so far" } else { "" };
        let lasting = format!("for {}{so_far}", seconds(self.to.at - self.from.at));
        let stalled = format!("No backend could serve the Lease for {}{so_far}", seconds(self.longest_stall));
        match (self.verdict, self.backends.as_slice()) {
            (IncidentKind::BackendFailed, [one]) => match self.failures.first().and_then(|failure| failure.cause) {
                Some(cause) => format!("One backend failed: {one} {}.", describe_cause(cause)),
                None => format!("One backend failed: {one} did not serve a request in time."),
            },
            (IncidentKind::BackendFailed, several) => {
                format!("{} backends failed: {}.", several.len(), several.join(", "))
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

impl IncidentKind {
    pub fn advice(self) -> &'static str {
        match self {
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
        let drained = if self.drained { ", already drained," } else { "" };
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
