//! Detects stalls of etcd as a whole, which no choice of backend could have helped.

use super::clock::Moment;
use crate::telemetry::record::{Attempt, LeaseRequest, Outcome};

/// An attempt that is unanswered for this long has stalled.
const STALLED_MS: f64 = 500.0;
/// etcd's members wait a second or two for their leader. This is enough for a split vote as well.
const LONGEST_ELECTION: f64 = 5.0;
/// A write that an election dropped, and that nobody sends again, is waited for until the client's 10 s are over.
const LONGEST_DROPPED_WRITE: f64 = 12.0;

/// The *stalls* of one episode: runs of requests that no backend answered promptly.
#[derive(Default)]
pub struct StorageStalls {
    /// When the current stall began.
    since: Option<Moment>,
    /// The longest stall, in seconds, up to the answer that ended it.
    pub longest: f64,
    /// When the longest stall began, on the monotonic timeline.
    pub longest_began: f64,
    /// The longest stall, counted only until the attempt that was answered was sent. Storage that is merely slow
    /// answers the first attempt, which makes this zero.
    longest_unresponsive: f64,
    /// Writes that etcd dropped, and accepted at once when they were sent again.
    pub dropped_writes: u64,
    /// Attempts that a server itself gave up on.
    pub server_errors: u64,
}

impl StorageStalls {
    pub fn request(&mut self, request: &LeaseRequest, began: Moment, ended: Moment) {
        let served = request.attempts.iter().find(|attempt| attempt.outcome == Outcome::Won && is_served(attempt));
        if is_stalled_everywhere(request, served) {
            let since = self.since.get_or_insert(began).at;
            let served_from = served.map_or(ended.at, |attempt| began.at + attempt.start_ms / 1e3);
            if ended.at - since > self.longest {
                self.longest_began = since;
                self.longest = ended.at - since;
            }
            self.longest_unresponsive = self.longest_unresponsive.max(served_from - since);
            self.dropped_writes += u64::from(was_dropped(request));
            self.server_errors +=
                request.attempts.iter().filter(|attempt| matches!(attempt.status, Some(500 | 504))).count() as u64;
        }
        if served.is_some() {
            self.since = None;
        }
    }

    /// `one_died` says that a single server, which may have been the leader's, went away for good meanwhile.
    pub fn shows_election(&self, one_died: bool) -> bool {
        let brief = self.longest > 0.0 && self.longest <= LONGEST_DROPPED_WRITE;
        brief && (one_died || (self.dropped_writes > 0 && !self.shows_no_quorum()))
    }

    pub fn shows_no_quorum(&self) -> bool {
        self.longest_unresponsive > LONGEST_ELECTION
    }

    /// A server answered during a stall, so the network path to it worked.
    pub fn was_reachable(&self) -> bool {
        self.dropped_writes + self.server_errors > 0
    }
}

/// An attempt was given up for lost, and a later one proved it by succeeding at once. Where writes are merely slower
/// than reads, the first commits after all.
pub fn was_dropped(request: &LeaseRequest) -> bool {
    let replaced_it = |later: &Attempt| later.outcome == Outcome::Won && !later.lost && later.latency_ms < STALLED_MS;
    request.attempts.iter().any(|attempt| attempt.lost)
        && request.is_renewal()
        && request.attempts.iter().any(replaced_it)
}

fn is_served(attempt: &Attempt) -> bool {
    attempt.status.is_some_and(|status| status < 500)
}

/// Whether etcd dropped the request, or it went to several backends and stalled even on the one that served it.
fn is_stalled_everywhere(request: &LeaseRequest, served: Option<&Attempt>) -> bool {
    let attempts = &request.attempts;
    let on_several = attempts.windows(2).any(|pair| pair[0].backend != pair[1].backend);
    let mut deciding = attempts.iter().filter(|attempt| served.is_none_or(|served| served.backend == attempt.backend));
    was_dropped(request) || (on_several && deciding.any(|attempt| attempt.latency_ms >= STALLED_MS))
}
