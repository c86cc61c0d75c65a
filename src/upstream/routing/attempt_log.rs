//! The attempts of one request, kept outside its future so that they outlive a cancellation.

use std::net::SocketAddr;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::k8s::transport::Failure;

#[derive(Default)]
pub struct AttemptLog(Mutex<Vec<AttemptRecord>>);

#[derive(Clone)]
pub struct AttemptRecord {
    pub backend: SocketAddr,
    pub started: Instant,
    pub ended: Option<(Instant, Result<StatusCode, Failure>)>,
    /// It began while an earlier one was merely slow.
    pub on_slowness: bool,
    pub won: bool,
    /// A later read on the same server returned first, so storage had dropped it.
    pub lost: bool,
    /// For a lease request, the ID of this attempt in the server's audit log.
    pub audit_id: Option<String>,
}

impl AttemptRecord {
    /// Whether storage may have applied it though no answer said so.
    pub fn may_have_committed(&self) -> bool {
        match &self.ended {
            None => true,
            Some((_, Ok(status))) => status.is_server_error(),
            Some((_, Err(failure))) => failure.may_have_run(),
        }
    }
}

impl AttemptLog {
    pub(super) fn begin(&self, backend: SocketAddr, started: Instant, audit_id: Option<String>) -> usize {
        let mut records = self.0.lock();
        let on_slowness = records.last().is_some_and(|last| last.ended.is_none());
        records.push(AttemptRecord { backend, started, ended: None, on_slowness, won: false, lost: false, audit_id });
        records.len() - 1
    }

    pub(super) fn end(&self, index: usize, result: Result<StatusCode, &Failure>) {
        self.0.lock()[index].ended = Some((Instant::now(), result.map_err(Failure::clone)));
    }

    pub(super) fn win(&self, index: usize) {
        self.0.lock()[index].won = true;
    }

    pub(super) fn lose(&self, index: usize) {
        self.0.lock()[index].lost = true;
    }

    pub fn take(&self) -> Vec<AttemptRecord> {
        std::mem::take(&mut self.0.lock())
    }

    /// What became of each attempt, for a person.
    pub fn describe(&self) -> String {
        let describe = |record: &AttemptRecord| match &record.ended {
            None => format!("{}: no answer", record.backend),
            Some((_, Ok(status))) => format!("{}: {status}", record.backend),
            Some((_, Err(failure))) => format!("{}: {failure}", record.backend),
        };
        self.0.lock().iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}
