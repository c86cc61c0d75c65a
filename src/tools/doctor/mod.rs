//! Examines a control plane from outside: [`collect`] gathers [`facts`], and [`findings`] diagnoses them.

mod api;
mod collect;
mod facts;
mod findings;
mod leases;
mod pauses;
mod probe;
pub mod render;
mod servers;
mod workloads;

use std::time::Duration;

use serde::Serialize;

pub use findings::Severity;

use crate::k8s::resolve::HostPort;
use crate::tools::cluster::ClusterAccess;

/// The JSON of `leasegate doctor --json`.
#[derive(Serialize)]
pub struct Examination {
    version: u32,
    /// The severity of the worst finding.
    pub severity: Severity,
    findings: Vec<findings::DoctorFinding>,
    #[serde(flatten)]
    facts: facts::Facts,
}

/// `entries` are the addresses of the kubeconfig's server, and `given` are further API servers.
pub async fn examine(access: &ClusterAccess, entries: &[HostPort], given: &[HostPort], grace: Duration) -> Examination {
    let facts = collect::collect_facts(access, entries, given).await;
    let findings = findings::diagnose(&facts, grace);
    let severity = findings.iter().map(|finding| finding.severity).max().unwrap_or(Severity::Ok);
    Examination { version: 1, severity, findings, facts }
}
