//! Notices the backends that begin to work while a request waits, which its plan did not count on.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::upstream::backend::Backend;
use crate::upstream::snapshot::Snapshot;

pub(super) struct Comebacks<'a> {
    snapshot: &'a Snapshot,
    /// At the last look.
    working: Vec<SocketAddr>,
}

impl<'a> Comebacks<'a> {
    pub fn from_now(snapshot: &'a Snapshot) -> Self {
        let mut comebacks = Self { snapshot, working: Vec::new() };
        comebacks.look();
        comebacks
    }

    /// The best of those that have come back since the last look, and may be used.
    pub fn look(&mut self) -> Option<Arc<Backend>> {
        let ranking = self.snapshot.ranking();
        let mut working = ranking.iter().filter(|it| it.standing().works && !it.standing().is_barred());
        let before = std::mem::replace(&mut self.working, working.clone().map(|it| it.address).collect());
        working.find(|backend| !before.contains(&backend.address)).cloned()
    }

    /// Waits for one, except while another backend that is being `dialled` works.
    pub async fn instead_of(mut self, dialled: &Backend) -> Arc<Backend> {
        loop {
            let changed = self.snapshot.changed();
            if let Some(backend) =
                self.look().filter(|back| back.address == dialled.address || !dialled.standing().works)
            {
                return backend;
            }
            changed.await;
        }
    }
}
