//! The ranking, as a snapshot that requests read with no lock.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::backend::Backend;
use crate::health::assessment::Assessment;
use crate::policy::classify::Class;
use crate::policy::load::BudgetState;

pub type Observer = Box<dyn Fn(BackendEvent) + Send + Sync>;

pub enum BackendEvent<'a> {
    Changed {
        before: Option<&'a Assessment>,
        now: &'a Assessment,
    },
    /// It is now passed over for its version, or no longer is.
    SkewChanged(&'a Assessment),
    Activated(SocketAddr),
    BudgetChanged(BudgetState),
    Retried {
        class: Class,
        reason: &'static str,
        ok: bool,
    },
}

pub struct Snapshot {
    ranking: ArcSwap<Vec<Arc<Backend>>>,
    changed: Notify,
    pub(super) observer: Observer,
}

impl Snapshot {
    pub(super) fn new(observer: Observer) -> Self {
        Self { ranking: ArcSwap::default(), changed: Notify::new(), observer }
    }

    /// Best first.
    pub fn ranking(&self) -> Arc<Vec<Arc<Backend>>> {
        self.ranking.load_full()
    }

    pub(super) fn is_active(&self, address: SocketAddr) -> bool {
        self.ranking.load().first().is_some_and(|active| active.address == address)
    }

    pub(super) fn find(&self, address: SocketAddr) -> Option<Arc<Backend>> {
        self.ranking.load().iter().find(|backend| backend.address == address).cloned()
    }

    /// Resolves at the first change of the ranking after this call.
    pub(super) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    pub(super) async fn wait_until(&self, limit: Duration, holds: impl Fn() -> bool) {
        let waiting = async {
            loop {
                let changed = self.changed();
                if holds() {
                    return;
                }
                changed.await;
            }
        };
        _ = tokio::time::timeout(limit, waiting).await;
    }

    pub(super) async fn wait_for_one_that_works(&self, limit: Duration) {
        self.wait_until(limit, || self.ranking().iter().any(|backend| backend.assessment().works)).await;
    }

    /// Publishes a new ranking, and returns the backends that are no longer in it.
    pub(super) fn publish(&self, assessments: &[Assessment]) -> Vec<Arc<Backend>> {
        let old = self.ranking();
        let place = |now: &Assessment| {
            let known = old.iter().find(|backend| backend.address == now.address);
            let before = known.map(|backend| backend.reassess(now.clone()));
            if before.as_ref().is_none_or(|before| (before.state, before.cause) != (now.state, now.cause)) {
                (self.observer)(BackendEvent::Changed { before: before.as_deref(), now });
            }
            if before.is_some_and(|before| before.is_older() != now.is_older()) {
                (self.observer)(BackendEvent::SkewChanged(now));
            }
            known.cloned().unwrap_or_else(|| Arc::new(Backend::new(now.clone())))
        };
        let new: Arc<Vec<_>> = Arc::new(assessments.iter().map(place).collect());
        if let Some(active) =
            new.first().filter(|active| old.first().is_none_or(|backend| backend.address != active.address))
        {
            (self.observer)(BackendEvent::Activated(active.address));
        }
        self.ranking.store(new.clone());
        self.changed.notify_waiters();
        old.iter().filter(|backend| !new.iter().any(|kept| kept.address == backend.address)).cloned().collect()
    }
}
