//! What is wrong with each API server, and with their number.

use std::collections::BTreeSet;

use super::finding::{DoctorFinding, Severity, seconds};
use crate::tools::doctor::facts::{Facts, ServerFacts};

/// etcd normally answers in a few milliseconds, and leaders give up on a call after 5 s.
pub const SLOW_STORAGE_MS: f64 = 500.0;
/// An API server renews its own Lease every 10 s.
const SERVER_STOPPED_AFTER: f64 = 20.0;

pub fn diagnose(facts: &Facts) -> Vec<DoctorFinding> {
    let (entries, servers): (Vec<_>, Vec<_>) = facts.servers.iter().partition(|server| server.entry);
    let unreachable = servers.iter().filter(|server| server.unreachable.is_some()).count();
    let running = facts.server_leases.iter().filter(|lease| lease.renewed).count();
    let stopped = facts.server_leases.iter().filter(|lease| !lease.renewed && lease.age_seconds > SERVER_STOPPED_AFTER);
    let stopped: Vec<_> = stopped.collect();
    let entry_works = entries.iter().any(|entry| entry.storage_ms.is_some());
    // Servers that all renew their Leases, or all hide behind a working entry, are only beyond our firewall.
    let hidden = match running {
        0 => unreachable == servers.len() && entry_works,
        running => running >= servers.len(),
    };

    let mut findings = Vec::new();
    for server in &servers {
        // Credentials that a gateway takes may mean nothing to the servers behind it.
        let all_deny = entry_works && servers.iter().all(|server| server.denied.is_some());
        findings.extend(match server.unreachable.as_ref().filter(|_| hidden).or(server.denied.as_ref().filter(|_| all_deny)) {
            Some(why) => {
                let message = format!(
                    "API server {} seems to run, but cannot be examined from here ({why}). Run the doctor on a node.",
                    server.label()
                );
                Some(DoctorFinding::warning("server_hidden", &server.address, message))
            }
            None => main_finding(server, "API server"),
        });
    }
    // A name's other address may be of a family that this host lacks.
    let has_reachable_entry = entries.iter().any(|entry| entry.unreachable.is_none());
    for entry in entries.iter().filter(|entry| entry.unreachable.is_none() || !has_reachable_entry) {
        let finding = main_finding(entry, "The server behind the kubeconfig's address");
        findings.extend(finding.map(|finding| DoctorFinding { kind: "entry_failing", ..finding }));
    }

    // Control-plane Nodes say which servers should exist. Without them, a Lease is the only trace of a dead one.
    let has_nodes = facts.nodes.iter().any(|node| node.control_plane);
    let without_storage = servers.iter().filter(|server| server.storage_ms.is_none()).count();
    let vanished = if has_nodes { 0 } else { stopped.len().saturating_sub(without_storage) };
    if vanished > 0 {
        findings.extend(stopped.iter().map(|lease| {
            let host = lease.host.as_ref().unwrap_or(&lease.name);
            let message = format!(
                "The API server on {host} has not renewed its own Lease for {}. If it was removed on purpose, \
                 that Lease goes within an hour.",
                seconds(lease.age_seconds)
            );
            DoctorFinding::warning("server_vanished", host, message)
        }));
    }
    findings.extend(quorum(vanished + if hidden { 0 } else { unreachable }, vanished + servers.len()));
    findings.extend(versions(&servers));
    findings
}

/// The one finding that explains the rest of a server's symptoms.
fn main_finding(server: &ServerFacts, noun: &str) -> Option<DoctorFinding> {
    let checks = match server.failing_checks.join(", ") {
        checks if checks.is_empty() => checks,
        checks => format!(" (failing checks: {checks})"),
    };
    let slow = server.storage_ms.filter(|ms| *ms >= SLOW_STORAGE_MS);
    let (severity, kind, what) = if let Some(why) = &server.unreachable {
        (Severity::Critical, "server_unreachable", format!("cannot be reached: {why}"))
    } else if let Some(why) = &server.denied {
        (
            Severity::Critical,
            "server_denies",
            format!("refuses these credentials, which should be an administrator's: {why}"),
        )
    } else if server.throttled {
        (Severity::Warning, "server_overloaded", "is full, and answers reads with 429".into())
    } else if let Some(why) = &server.storage_error {
        let what = format!(
            "answers, but cannot read from etcd{checks}: {why}. Clients that are connected to it stay and hang"
        );
        (Severity::Critical, "storage_lost", what)
    } else if !server.stalled.is_empty() {
        let resources = server.stalled.join(" and ");
        let lag = seconds(server.cache_lag_ms.unwrap_or_default() / 1e3);
        let what = format!(
            "has stalled watches: its cache of {resources} is {lag} or more behind, and so are its clients. Restart it"
        );
        (Severity::Critical, "watches_stalled", what)
    } else if let Some(ms) = slow {
        let severity = if server.ready == Some(true) { Severity::Warning } else { Severity::Critical };
        (severity, "storage_slow", format!("takes {ms:.0} ms to read from etcd{checks}"))
    } else if server.ready == Some(false) {
        (Severity::Critical, "server_unready", format!("says that it is not ready{checks}"))
    } else if server.ready.is_none() {
        (Severity::Warning, "server_unready", "gives no verdict on /readyz".into())
    } else {
        (
            Severity::Warning,
            "incomplete",
            format!("did not let its watch cache be checked: {}", server.cache_error.as_ref()?),
        )
    };
    Some(DoctorFinding {
        severity,
        kind,
        subject: server.address.to_string(),
        message: format!("{noun} {} {what}.", server.label()),
    })
}

fn quorum(gone: usize, total: usize) -> Option<DoctorFinding> {
    if gone == 0 {
        return None;
    }
    let count = format!("{gone} of {total} API servers {} gone", if gone == 1 { "is" } else { "are" });
    let (severity, message) = match (total - gone).checked_sub(total / 2 + 1) {
        _ if gone == total => (
            Severity::Critical,
            "No API server can be reached. If the cluster has others, name them with --backend.".into(),
        ),
        None => (Severity::Critical, format!("{count}, so quorum is lost if etcd is stacked.")),
        Some(0) => (Severity::Critical, format!("{count}, and one more loses quorum if etcd is stacked.")),
        Some(spare) => (Severity::Warning, format!("{count}; if etcd is stacked, quorum survives {spare} more.")),
    };
    Some(DoctorFinding { severity, kind: "servers_gone", subject: "cluster".into(), message })
}

fn versions(servers: &[&ServerFacts]) -> Option<DoctorFinding> {
    let versions: BTreeSet<_> = servers.iter().filter_map(|server| server.version.as_deref()).collect();
    (versions.len() > 1).then(|| {
        let versions = Vec::from_iter(versions).join(", ");
        let message =
            format!("The API servers run different versions ({versions}), as they should only during an upgrade.");
        DoctorFinding::warning("versions_differ", "cluster", message)
    })
}
