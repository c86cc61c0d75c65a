//! The latest times at which the proxy got no CPU, to set beside the trouble that it saw.

use std::collections::VecDeque;

use super::format::seconds;
use super::incident::{DraftIncident, IncidentKind};

/// Over an hour of it.
const MAX_SPELLS: usize = 4096;
/// The proxy takes stock once a second.
const SLACK: f64 = 1.0;

#[derive(Default)]
pub struct Starvation {
    /// When each began and ended, and how much of it was spent waiting.
    spells: VecDeque<(f64, f64, f64)>,
}

impl Starvation {
    pub fn record(&mut self, from: f64, lasted: f64, waited: f64) {
        self.spells.truncate(MAX_SPELLS - 1);
        self.spells.push_front((from, from + lasted, waited));
    }

    /// Blames the host instead, if waiting for a CPU explains half of the `delay` that `draft` is about.
    pub fn explain(&self, draft: &mut DraftIncident, delay: f64) {
        use IncidentKind::*;
        let spells = self.spells.iter().take_while(|(_, to, _)| *to >= draft.from.at - SLACK);
        let waited: f64 = spells.filter(|(from, ..)| *from <= draft.to.at + SLACK).map(|(.., waited)| waited).sum();
        // A server that refused a connection, or said that it was full, did so whatever this host did.
        let could_be_ours = match draft.verdict {
            AllSlow | AllUnreachable | EtcdElection | QuorumLost | Overloaded | ClientSilent => true,
            BackendFailed => draft.failures.is_empty(),
            _ => false,
        };
        let was_told = draft.failures.iter().any(|failure| failure.cause.is_some_and(|cause| !cause.is_silence()));
        if could_be_ours && !was_told && waited >= delay.max(SLACK) / 2.0 {
            draft.verdict = HostStarved;
            draft.backends.clear();
            draft.evidence.insert(0, format!("The proxy waited {} for a CPU.", seconds(waited)));
        }
    }
}
