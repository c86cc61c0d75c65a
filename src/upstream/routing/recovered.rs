//! Notices the backends that begin to work while a request waits, which its plan did not count on.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::upstream::backend::Backend;
use crate::upstream::snapshot::Snapshot;

pub(super) struct RecoveredBackends<'a> {
    snapshot: &'a Snapshot,
    /// The backends that worked at the last call of `newly_working`.
    working: Vec<SocketAddr>,
}

impl<'a> RecoveredBackends<'a> {
    pub fn from_now(snapshot: &'a Snapshot) -> Self {
        let mut recovered = Self { snapshot, working: Vec::new() };
        recovered.newly_working();
        recovered
    }

    /// The best usable backend that has begun to work since the last call.
    pub fn newly_working(&mut self) -> Option<Arc<Backend>> {
        let ranking = self.snapshot.ranking();
        let mut working =
            ranking.iter().filter(|backend| backend.assessment().works && !backend.assessment().is_barred());
        let before = std::mem::replace(&mut self.working, working.clone().map(|backend| backend.address).collect());
        working.find(|backend| !before.contains(&backend.address)).cloned()
    }

    /// Waits for a backend to recover. While the one being `dialled` works, only its own recovery counts.
    pub async fn instead_of(mut self, dialled: &Backend) -> Arc<Backend> {
        loop {
            let changed = self.snapshot.changed();
            if let Some(backend) =
                self.newly_working().filter(|backend| backend.address == dialled.address || !dialled.assessment().works)
            {
                return backend;
            }
            changed.await;
        }
    }
}
