//! A fault that is staged for a drill. It holds this process's traffic with one server back, and makes nothing up.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arc_swap::ArcSwapOption;
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum StagedFault {
    /// Nothing comes back from the server
    PowerOff,
    /// It answers pings, and nothing that needs etcd. Its watches fall silent
    StorageLoss,
}

#[derive(Clone, Default)]
pub struct Stage(Arc<ArcSwapOption<(SocketAddr, StagedFault, CancellationToken)>>);

/// Ends the fault when it is dropped.
pub struct StageGuard(Stage);

/// Makes one poller wait while one fault is staged for one server.
pub struct StageGate {
    stage: Stage,
    server: SocketAddr,
    fault: StagedFault,
    waiting: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

impl StagedFault {
    /// The rest of "the server looked".
    pub fn describe(self) -> &'static str {
        match self {
            Self::PowerOff => "powered off",
            Self::StorageLoss => "as if it had lost its etcd",
        }
    }
}

impl Stage {
    pub fn begin(&self, server: SocketAddr, fault: StagedFault) -> StageGuard {
        self.replace(Some(Arc::new((server, fault, CancellationToken::new()))));
        StageGuard(self.clone())
    }

    pub fn server(&self) -> Option<SocketAddr> {
        self.0.load().as_ref().map(|staged| staged.0)
    }

    /// Returns a gate that is open at once if that fault is not staged.
    pub fn gate(&self, server: SocketAddr, fault: StagedFault) -> StageGate {
        StageGate { stage: self.clone(), server, fault, waiting: None }
    }

    fn replace(&self, staged: Option<Arc<(SocketAddr, StagedFault, CancellationToken)>>) {
        if let Some(old) = self.0.swap(staged) {
            old.2.cancel();
        }
    }
}

impl Drop for StageGuard {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}

impl StageGate {
    pub fn poll_open(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.waiting.is_none() {
            let staged = self.stage.0.load();
            let staged = staged.as_ref().filter(|staged| (staged.0, staged.1) == (self.server, self.fault));
            self.waiting = staged.map(|staged| Box::pin(staged.2.clone().cancelled_owned()));
        }
        if let Some(waiting) = &mut self.waiting {
            ready!(waiting.as_mut().poll(cx));
            self.waiting = None;
        }
        Poll::Ready(())
    }

    pub async fn open(mut self) {
        std::future::poll_fn(|cx| self.poll_open(cx)).await;
    }
}
