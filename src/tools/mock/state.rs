//! What the request handlers share with the cluster and the server that a test controls.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::access::AccessRules;
use super::pki::Authority;
use super::received::ReceivedRequest;
use super::script::Script;
use super::store::MockStore;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MockFault {
    /// The process is gone: connections are reset, and new ones refused.
    Terminated,
    /// Powered off, frozen or cut off: nothing comes back. Once healed, old connections carry on.
    Silent,
    /// It answers pings and nothing else.
    Hung,
    /// It has lost etcd: reads and writes hang, watches get no events, and `/readyz` fails after 2 s.
    StorageLoss,
    /// Each answer from etcd takes this long. Above 2 s, `/readyz` fails.
    Slow(Duration),
    /// Its watches and cached reads stand still, while it writes and passes `/readyz`.
    StalledCache,
    /// Just restarted: ready, and refusing everything else with 403.
    Forbidding,
    /// It works, and reports shutdown on `/readyz`.
    ShuttingDown,
}

pub struct MockClusterState {
    pub server_ca: Authority,
    pub client_ca: Authority,
    pub store: watch::Sender<MockStore>,
    pub access: Mutex<AccessRules>,
    pub scripts: Mutex<Vec<Script>>,
    pub log: Mutex<VecDeque<ReceivedRequest>>,
    pub next_connection_id: AtomicU64,
    /// The bytes of `/mock/bytes/N` that have been sent.
    pub streamed: AtomicU64,
    pub stop: CancellationToken,
}

pub struct MockServerState {
    pub cluster: Arc<MockClusterState>,
    pub address: SocketAddr,
    pub fault_state: watch::Sender<FaultState>,
    /// The open watches, other than the proxy's own.
    pub watches: AtomicUsize,
    pub version: Mutex<String>,
}

impl MockServerState {
    pub fn fault(&self) -> Option<MockFault> {
        self.fault_state.borrow().fault
    }
}

#[derive(Default)]
pub struct FaultState {
    pub fault: Option<MockFault>,
    /// What the watch cache holds while it is stalled.
    pub stale: Option<MockStore>,
}

/// Controls one accepted connection. Cancelling a token does what it is named for.
#[derive(Clone, Default)]
pub struct MockConnection {
    pub id: u64,
    pub reset: CancellationToken,
    pub go_away: CancellationToken,
    pub black_hole: CancellationToken,
}
