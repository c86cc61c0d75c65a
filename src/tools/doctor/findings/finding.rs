//! One thing that is wrong, and how its durations are written.

use std::time::Duration;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    Warning,
    Critical,
}

#[derive(Clone, Debug, Serialize)]
pub struct DoctorFinding {
    pub severity: Severity,
    /// A fixed word for scripts; docs/runbook.md lists them.
    pub kind: &'static str,
    /// A server's address, a Node's or a Lease's name, or `cluster`.
    pub subject: String,
    pub message: String,
}

impl DoctorFinding {
    pub(super) fn warning(kind: &'static str, subject: impl ToString, message: String) -> Self {
        Self { severity: Severity::Warning, kind, subject: subject.to_string(), message }
    }

    pub(super) fn critical(kind: &'static str, subject: impl ToString, message: String) -> Self {
        Self { severity: Severity::Critical, ..Self::warning(kind, subject, message) }
    }
}

/// A duration for a person to read. It has whole seconds from one up, since Kubernetes' own times have no more.
pub fn seconds(seconds: f64) -> String {
    match Duration::try_from_secs_f64(seconds).unwrap_or_default() {
        time if time.as_secs() < 1 => crate::base::terminal::span(time),
        time if time.as_secs() < 120 => format!("{} s", time.as_secs()),
        time if time.as_secs() < 7200 => format!("{} minutes", time.as_secs() / 60),
        time if time.as_secs() < 172_800 => format!("{} hours", time.as_secs() / 3600),
        time => format!("{} days", time.as_secs() / 86_400),
    }
}
