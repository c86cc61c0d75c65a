//! The slowest lease requests, with what it takes to find each in an API server's audit log.

use jiff::Timestamp;
use serde::Serialize;

use crate::telemetry::record::{Attempt, LeaseRequest};

const MAX_SLOW_REQUESTS: usize = 5;
const MAX_ATTEMPTS: usize = 8;

#[derive(Serialize)]
pub struct SlowRequest {
    pub start: Timestamp,
    pub method: String,
    pub status: Option<u16>,
    pub latency_ms: f64,
    pub own_conflict: bool,
    /// As in the journal. Of very many, the first few and the last.
    pub attempts: Vec<Attempt>,
}

/// Keeps `slowest` sorted, slowest first, and short.
pub fn record(slowest: &mut Vec<SlowRequest>, request: &LeaseRequest, start: Timestamp) {
    let place = slowest.partition_point(|other| other.latency_ms >= request.latency_ms);
    if place == MAX_SLOW_REQUESTS {
        return;
    }
    let mut attempts = request.attempts.clone();
    if attempts.len() > MAX_ATTEMPTS {
        attempts.drain(MAX_ATTEMPTS - 1..attempts.len() - 1);
    }
    let LeaseRequest { status, latency_ms, own_conflict, .. } = *request;
    let method = request.method.clone();
    slowest.insert(place, SlowRequest { start, method, status, latency_ms, own_conflict, attempts });
    slowest.truncate(MAX_SLOW_REQUESTS);
}

/// A client chooses its own Audit-ID, of any length.
pub fn audit_id(attempt: &Attempt) -> Option<String> {
    attempt.audit_id.as_ref().map(|id| id.chars().take(128).collect())
}
