//! The examination as tables, with the findings last, where a long list of nodes cannot push them off the screen.

use super::Examination;
use super::facts::{LeaseFacts, NodeFacts, ServerFacts, WorkloadFacts};
use super::findings::{DoctorFinding, Severity, seconds};
use crate::base::terminal::{plain, table};

/// An outage makes the same finding for every node.
const MOST_OF_A_KIND: usize = 5;

pub fn text(examination: &Examination) -> String {
    let facts = &examination.facts;
    let header = ["API SERVER", "NODE", "VERSION", "READY", "STORAGE", "WATCH CACHE"];
    let mut parts = vec![table(&header, facts.servers.iter().map(server))];
    if !facts.nodes.is_empty() {
        parts.push(table(&["NODE", "CONDITION", "LEASE", "AGE"], facts.nodes.iter().map(node)));
    }
    if !facts.leaders.is_empty() {
        parts.push(table(
            &["LEADER OF", "HOLDER", "LEASE", "AGE", "HELD FOR", "CHANGES"],
            facts.leaders.iter().map(leader),
        ));
    }
    if !facts.workloads.is_empty() {
        parts.push(workloads(&facts.workloads));
    }
    parts.extend(facts.notices.table());
    parts.push(findings(&examination.findings));
    parts.join("\n\n")
}

fn server(server: &ServerFacts) -> [String; 6] {
    let ready = match server.ready {
        _ if server.unreachable.is_some() => "unreachable".into(),
        Some(true) => "yes".into(),
        Some(false) if server.failing_checks.is_empty() => "no".into(),
        Some(false) => format!("no: {}", server.failing_checks.join(", ")),
        None => "-".into(),
    };
    let failure = server.denied.as_ref().map(|_| "denied").or(server.storage_error.as_ref().map(|_| "lost"));
    let failure = failure.or(server.throttled.then_some("429"));
    let lag = server.cache_lag_ms.map(|ms| seconds(ms / 1e3));
    [
        server.address.to_string(),
        if server.entry { "(kubeconfig)".into() } else { or_dash(server.node.clone()) },
        or_dash(server.version.clone()),
        ready,
        or_dash(server.storage_ms.map(|ms| format!("{ms:.0} ms")).or(failure.map(Into::into))),
        or_dash(lag.map(|lag| {
            if server.stalled.is_empty() { format!("current in {lag}") } else { format!("STALLED, {lag} behind") }
        })),
    ]
}

fn node(node: &NodeFacts) -> [String; 4] {
    let condition = match node.ready.as_deref() {
        Some("True") => "Ready".into(),
        Some(status) => format!("NotReady ({status})"),
        None => "-".into(),
    };
    let lease = node.lease.as_ref();
    [node.name.clone(), condition, or_dash(lease.map(activity)), or_dash(lease.map(|lease| age(lease.age_seconds)))]
}

fn leader(lease: &LeaseFacts) -> [String; 6] {
    [
        format!("{}/{}", lease.namespace, lease.name),
        or_dash(lease.host.clone().or(lease.holder.clone())),
        activity(lease),
        age(lease.age_seconds),
        or_dash(lease.held_seconds.map(age)),
        lease.transitions.to_string(),
    ]
}

fn workloads(workloads: &[WorkloadFacts]) -> String {
    let name = |workload: &WorkloadFacts| format!("{}/{}", workload.namespace, workload.name);
    let rows = workloads.iter().map(|workload| {
        let protected = if workload.protected { "yes" } else { "no" }.into();
        [name(workload), workload.lease.clone(), protected, workload.leader_changes.to_string()]
    });
    let mut lines = vec![table(&["WORKLOAD", "LEADER OF", "PROTECTED", "CHANGES"], rows)];
    let advice =
        |workload: &WorkloadFacts| Some(plain(&format!("  {}: {}", name(workload), workload.advice.as_ref()?)));
    lines.extend(workloads.iter().filter_map(advice));
    lines.dedup();
    if workloads.iter().any(|workload| !workload.protected) {
        lines.push(
            "  The label needs leasegate's chart, and Kubernetes 1.30 or later. Otherwise use `leasegate inject`."
                .into(),
        );
    }
    lines.join("\n")
}

fn findings(findings: &[DoctorFinding]) -> String {
    if findings.is_empty() {
        return "Nothing is wrong.".into();
    }
    let mut seen = std::collections::BTreeMap::<_, usize>::new();
    let mut lines = Vec::new();
    for finding in findings {
        if *seen.entry(finding.kind).and_modify(|count| *count += 1).or_insert(1) <= MOST_OF_A_KIND {
            let label = if finding.severity == Severity::Critical { "CRITICAL" } else { "WARNING " };
            lines.push(format!("{label}  {} [{}]", plain(&finding.message), finding.kind));
        }
    }
    let more = seen.into_iter().filter(|(_, count)| *count > MOST_OF_A_KIND);
    lines.extend(more.map(|(kind, count)| format!("{} more of [{kind}]; --json lists all.", count - MOST_OF_A_KIND)));
    lines.join("\n")
}

fn activity(lease: &LeaseFacts) -> String {
    if lease.renewed { "renewing" } else { "silent" }.into()
}

fn age(age: f64) -> String {
    if age < 1.0 { "0 s".into() } else { seconds(age) }
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_are_plain_text_and_do_not_flood() {
        let finding = DoctorFinding {
            severity: Severity::Warning,
            kind: "node_down",
            subject: "w".into(),
            message: "a\x1b[2J\nb".into(),
        };
        let text = findings(&vec![finding; 5000]);
        assert!(text.lines().count() == 6 && text.contains("4995 more") && !text.contains('\x1b'), "{text}");
    }
}
