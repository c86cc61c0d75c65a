//! One API server address, as requests see it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use crate::health::Leave;
use crate::health::rank::Assessment;

pub struct Backend {
    pub address: SocketAddr,
    /// Callers' open watches.
    pub watches: AtomicUsize,
    standing: ArcSwap<Assessment>,
    notices: ArcSwap<Notices>,
}

/// Each [`Leave`] that is announced from the moment that this was taken. A request that came to a backend as a last
/// resort is thus not sent away at once.
pub struct Notices {
    gradually: CancellationToken,
    now: CancellationToken,
    severed: CancellationToken,
}

impl Backend {
    pub(super) fn new(standing: Assessment) -> Self {
        Self {
            address: standing.address,
            watches: AtomicUsize::new(0),
            standing: ArcSwap::from_pointee(standing),
            notices: ArcSwap::from_pointee(Notices::new(CancellationToken::new(), None)),
        }
    }

    pub fn standing(&self) -> Arc<Assessment> {
        self.standing.load_full()
    }

    /// Returns the one before.
    pub(super) fn restand(&self, standing: Assessment) -> Arc<Assessment> {
        self.standing.swap(Arc::new(standing))
    }

    pub fn subscribe(&self) -> Arc<Notices> {
        self.notices.load_full()
    }

    pub(super) fn announce(&self, leave: Leave) {
        let old = self.subscribe();
        old.of(leave).cancel();
        let severed = if leave == Leave::Severed { CancellationToken::new() } else { old.severed.clone() };
        let now = (leave == Leave::Gradually).then(|| old.now.clone());
        self.notices.store(Arc::new(Notices::new(severed, now)));
    }
}

impl Notices {
    fn new(severed: CancellationToken, now: Option<CancellationToken>) -> Self {
        let now = now.unwrap_or_else(|| severed.child_token());
        Self { gradually: now.child_token(), now, severed }
    }

    /// Waits for that notice, or a graver one.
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
