//! Turns facts into findings. No I/O and no clock.

mod etcd;
mod finding;
mod holders;
mod servers;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use self::finding::{DoctorFinding, Severity, seconds};
use super::facts::Facts;

/// Worst first. `grace` is how long the node controller lets a Lease go without renewal.
pub fn diagnose(facts: &Facts, grace: Duration) -> Vec<DoctorFinding> {
    let mut findings = Vec::from_iter(etcd::diagnose(facts));
    findings.extend(servers::diagnose(facts));
    findings.extend(holders::diagnose(facts, grace.as_secs_f64()));
    findings.extend(facts.unread.iter().map(|(what, why)| {
        DoctorFinding::warning(
            "incomplete",
            "cluster",
            format!("This examination is incomplete, as {what} could not be read: {why}."),
        )
    }));
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    findings
}
