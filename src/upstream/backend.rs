//! One API server address, as requests see it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use crate::health::Leave;
use crate::health::assessment::Assessment;

pub struct Backend {
    pub address: SocketAddr,
    /// Callers' open watches.
    pub watches: AtomicUsize,
    assessment: ArcSwap<Assessment>,
    leave_signals: ArcSwap<LeaveSignals>,
}

/// Signals each [`Leave`] that is announced after [`Backend::subscribe`]. Earlier ones do not count, so a request that
/// came to a failed backend as a last resort is not sent away at once.
pub struct LeaveSignals {
    gradually: CancellationToken,
    now: CancellationToken,
    severed: CancellationToken,
}

impl Backend {
    pub(super) fn new(assessment: Assessment) -> Self {
        Self {
            address: assessment.address,
            watches: AtomicUsize::new(0),
            assessment: ArcSwap::from_pointee(assessment),
            leave_signals: ArcSwap::from_pointee(LeaveSignals::new(CancellationToken::new(), None)),
        }
    }

    pub fn assessment(&self) -> Arc<Assessment> {
        self.assessment.load_full()
    }

    /// Returns the previous assessment.
    pub(super) fn reassess(&self, assessment: Assessment) -> Arc<Assessment> {
        self.assessment.swap(Arc::new(assessment))
    }

    pub fn subscribe(&self) -> Arc<LeaveSignals> {
        self.leave_signals.load_full()
    }

    pub(super) fn announce(&self, leave: Leave) {
        let old = self.subscribe();
        old.of(leave).cancel();
        let severed = if leave == Leave::Severed { CancellationToken::new() } else { old.severed.clone() };
        let now = (leave == Leave::Gradually).then(|| old.now.clone());
        self.leave_signals.store(Arc::new(LeaveSignals::new(severed, now)));
    }
}

impl LeaveSignals {
    fn new(severed: CancellationToken, now: Option<CancellationToken>) -> Self {
        let now = now.unwrap_or_else(|| severed.child_token());
        Self { gradually: now.child_token(), now, severed }
    }

    /// Waits for that signal, or a more urgent one.
    pub async fn wait(&self, leave: Leave) {
        self.of(leave).cancelled().await;
    }

    fn of(&self, leave: Leave) -> &CancellationToken {
        match leave {
            Leave::Gradually => &self.gradually,
            Leave::Now => &self.now,
            Leave::Severed => &self.severed,
        }
    }
}
