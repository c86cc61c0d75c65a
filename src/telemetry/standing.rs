//! Whether a client is protected, and if not, the reason and the fix that `status`, `check` and `install` print.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::terminal::plain;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protection {
    Protected,
    Relayed,
    /// Installed, but bypassed.
    Direct,
    Absent,
    Unknown,
}

impl Protection {
    pub fn label(self) -> &'static str {
        match self {
            Self::Protected => "protected",
            Self::Relayed => "relayed",
            Self::Direct => "direct",
            Self::Absent => "not installed",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientStatus {
    pub state: Protection,
    pub summary: String,
    pub reason: Option<String>,
    pub fix: Option<String>,
}

impl ClientStatus {
    pub fn unknown(summary: &str) -> Self {
        Self::new(Protection::Unknown, summary.into())
    }

    pub fn new(state: Protection, summary: String) -> Self {
        Self { state, summary, reason: None, fix: None }
    }

    pub fn because(self, reason: Option<String>, fix: &str) -> Self {
        Self { reason: reason.filter(|reason| !reason.is_empty()), fix: Some(fix.into()), ..self }
    }

    /// The summary, the reason and the fix, for a table's cell or an error.
    pub fn in_one_line(&self) -> String {
        let parts = [Some(&self.summary), self.reason.as_ref(), self.fix.as_ref()];
        parts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for ClientStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.state.label(), plain(&self.summary))?;
        for (label, text) in [("Reason", &self.reason), ("Fix", &self.fix)] {
            if let Some(text) = text {
                write!(f, "\n{label}: {}", plain(text))?;
            }
        }
        Ok(())
    }
}
