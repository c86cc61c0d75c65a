//! Puts each lease request on record: in the journal, the metrics and `status`.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::errors::ProxyError;
use crate::policy::classify::{Classified, LeaseName};
use crate::telemetry::journal::Journal;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::record::{Attempt, Event, LeaseRequest, Outcome};
use crate::telemetry::status::Renewal;
use crate::upstream::routing::{AttemptLog, AttemptRecord, Unanswered};

pub struct Leases {
    pub stats: Mutex<LeaseStats>,
    journal: Journal,
    metrics: Arc<Metrics>,
    unrecorded: TaskTracker,
}

/// What `status` says of the client's lease requests. Strangers' do not count.
#[derive(Clone, Default)]
pub struct LeaseStats {
    pub renewals: u64,
    pub last_renewal: Option<(Instant, Renewal)>,
    pub last_request: Option<Instant>,
    /// The last request got no answer, a 401 or a 5xx.
    pub last_failed: bool,
}

impl Leases {
    pub fn new(journal: Journal, metrics: Arc<Metrics>) -> Self {
        Self { stats: Mutex::default(), journal, metrics, unrecorded: TaskTracker::new() }
    }

    /// Returns when every lease request has been written to the journal.
    pub async fn idle(&self) {
        self.unrecorded.close();
        self.unrecorded.wait().await;
    }
}

/// A lease request's line in the journal, written when this is dropped.
pub struct LeaseJournalEntry<'a> {
    leases: &'a Leases,
    attempt_log: &'a AttemptLog,
    began: Instant,
    timed_out: bool,
    record: Option<LeaseRequest>,
    _unrecorded: TaskTrackerToken,
}

impl<'a> LeaseJournalEntry<'a> {
    pub fn open(
        leases: &'a Leases,
        kind: &Classified,
        method: &Method,
        stranger: bool,
        attempt_log: &'a AttemptLog,
    ) -> Option<Self> {
        let LeaseName { namespace, name } = kind.lease.clone()?;
        let method = method.as_str().chars().take(16).collect();
        let dry_run = kind.dry_run;

        let record = Some(LeaseRequest {
            namespace,
            name,
            method,
            status: None,
            latency_ms: 0.0,
            dry_run,
            stranger,
            error: None,
            own_conflict: false,
            attempts: Vec::new(),
        });
        Some(Self {
            leases,
            attempt_log,
            began: Instant::now(),
            timed_out: false,
            record,
            _unrecorded: leases.unrecorded.token(),
        })
    }

    pub fn close(&mut self, result: Result<StatusCode, &ProxyError>) {
        self.timed_out = matches!(result, Err(ProxyError::Unanswered(Unanswered::TimedOut, _)));
        if let Some(record) = &mut self.record {
            record.status = Some(result.unwrap_or_else(|error| error.status().0).as_u16());
            // The attempts have fields of their own.
            record.error = result.err().map(|error| match error {
                ProxyError::Unanswered(why, _) => why.to_string(),
                other => other.to_string(),
            });
        }
    }

    fn attempt(&self, attempt: &AttemptRecord, now: Instant) -> Attempt {
        let (ended, outcome, status, error) = match &attempt.ended {
            Some((at, Ok(status))) => {
                (*at, if attempt.won { Outcome::Won } else { Outcome::Answered }, Some(status.as_u16()), None)
            }
            Some((at, Err(failure))) => (*at, Outcome::Failed, None, Some(failure.to_string())),
            None => (now, if self.timed_out { Outcome::TimedOut } else { Outcome::Cancelled }, None, None),
        };
        let start_ms = millis(attempt.started - self.began);
        let latency_ms = millis(ended - attempt.started);
        Attempt {
            backend: attempt.backend.to_string(),
            start_ms,
            latency_ms,
            outcome,
            status,
            error,
            audit_id: attempt.audit_id.clone(),
            lost: attempt.lost,
        }
    }

    fn count(&self, record: &LeaseRequest, attempts: &[AttemptRecord], now: Instant) {
        let metrics = &self.leases.metrics;
        metrics.observe(record);
        for attempt in attempts.iter().skip(1).filter(|_| matches!(record.method.as_str(), "GET" | "PUT")) {
            let labels = [if attempt.on_slowness { "slow" } else { "error" }, if attempt.won { "won" } else { "lost" }];
            metrics.hedges.with_label_values(&labels).inc();
        }
        let mut stats = self.leases.stats.lock();
        stats.last_request = Some(now);
        stats.last_failed = matches!(record.status, None | Some(401 | 500..));
        if let Some(won) = record.attempts.iter().find(|attempt| attempt.outcome == Outcome::Won && record.is_renewal())
        {
            let namespace = record.namespace.clone();
            let name = record.name.clone();
            let backend = won.backend.clone();
            stats.renewals += 1;
            stats.last_renewal =
                Some((now, Renewal { namespace, name, backend, time: jiff::Timestamp::now(), age_seconds: 0.0 }));
        }
    }
}

impl Drop for LeaseJournalEntry<'_> {
    fn drop(&mut self) {
        let Some(mut record) = self.record.take() else { return };
        let now = Instant::now();
        let attempts = self.attempt_log.take();
        record.latency_ms = millis(now - self.began);
        record.attempts = attempts.iter().map(|attempt| self.attempt(attempt, now)).collect();
        let is_conflict = record.method == "PUT" && !record.dry_run && record.status == Some(409);
        record.own_conflict = is_conflict && attempts.iter().any(AttemptRecord::may_have_committed);
        if !record.stranger {
            self.count(&record, &attempts, now);
        }
        self.leases.journal.write(Event::Lease(record), now - self.began);
    }
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
