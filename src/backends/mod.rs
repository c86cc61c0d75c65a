//! The API servers: which there are, how each is doing, and how a request reaches one.

mod backend;
pub mod client;
pub mod direct;
pub mod discovery;
pub mod drains;
mod monitor;
pub mod resolve;
pub mod routing;
mod store;
pub mod transport;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::backend::{Backend, Leave, Notices};
pub use self::resolve::HostPort;
use self::transport::Route;
pub use self::transport::{Download, Failure};
use crate::config::Live;
use crate::credentials::Keeper;
use crate::policy::classify::Class;
use crate::policy::rank::{Standing, Table};
use crate::policy::state::State;
use crate::sync::Lock;

pub struct Backends {
    pub keeper: Arc<Keeper>,
    pub config: Live,
    /// The client's connections, which the checks share and keep warm.
    pub route: Route,
    pub own_requests: AtomicU64,
    /// Ends every task of ours, and every watch.
    pub stopping: CancellationToken,
    table: Lock<Table>,
    /// Best first. Requests read this and take no lock.
    ranking: ArcSwap<Vec<Arc<Backend>>>,
    reranked: watch::Sender<()>,
    proof: Lock<monitor::Proof>,
    renewal: monitor::Latest,
    discovered: Lock<Option<Instant>>,
    rediscover: Notify,
    drains: drains::Book,
    /// Where backends and drains are remembered. With none, they are not, and drains are not followed.
    dir: Option<PathBuf>,
    observer: Observer,
}

pub type Observer = Box<dyn Fn(Happening) + Send + Sync>;

pub enum Happening<'a> {
    Changed { before: Option<&'a Standing>, now: &'a Standing },
    Activated(SocketAddr),
    Retried { class: Class, reason: &'static str, ok: bool },
}

impl Backends {
    pub fn start(
        keeper: Arc<Keeper>,
        config: Live,
        configured: Vec<HostPort>,
        dir: Option<PathBuf>,
        observer: Observer,
    ) -> Arc<Self> {
        let credentials = keeper.current();
        // Pods that share a service account differ in their host name.
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let seed = if credentials.node.is_some() { credentials.client.clone() } else { host + &credentials.client };
        let this = Arc::new(Self {
            keeper,
            config,
            route: Route::new(credentials.uses_certificate),
            own_requests: AtomicU64::new(0),
            stopping: CancellationToken::new(),
            table: Lock::new(Table::new(seed, is_local)),
            ranking: ArcSwap::default(),
            reranked: watch::Sender::new(()),
            proof: Lock::default(),
            renewal: monitor::Latest::default(),
            discovered: Lock::default(),
            rediscover: Notify::new(),
            drains: drains::Book::default(),
            dir,
            observer,
        });
        this.recall_drains();
        this.recall(&configured);
        this.spawn(this.clone().follow_names(configured));
        this.spawn(this.clone().follow_list());
        this.spawn(this.clone().canary());
        if this.dir.is_some() {
            this.spawn(this.clone().remember());
            this.spawn(this.clone().follow_drains());
            this.spawn(this.clone().keep_drains());
        }
        this
    }

    pub fn ranking(&self) -> Arc<Vec<Arc<Backend>>> {
        self.ranking.load_full()
    }

    /// Waits, for at most `limit`, until the first list has been read and its servers checked.
    pub async fn settled(&self, limit: Duration) {
        let checked = |backend: &Arc<Backend>| backend.standing().state != State::Unverified;
        self.wait_until(limit, || !self.table.lock().founding && self.ranking().iter().all(checked)).await;
    }

    /// The credentials changed, so what failed may work now, and every connection needs replacing.
    pub fn recheck(&self) {
        self.ranking().iter().for_each(|backend| backend.alarm.notify_one());
    }

    /// `winner` answered a request that each of `losers` had been sent first.
    fn overtaken(self: &Arc<Self>, losers: &[&Backend], winner: &Backend) {
        if losers.is_empty() {
            return;
        }
        losers.iter().for_each(|loser| loser.doubt());
        if !winner.standing().works {
            winner.prompt();
        }
        // In one update, or a loser that is next in line would be made active for no request.
        self.update(|table| losers.iter().for_each(|it| table.overtaken(it.address, winner.address, Instant::now())));
    }

    async fn wait_until(&self, limit: Duration, holds: impl Fn() -> bool) {
        _ = tokio::time::timeout(limit, self.reranked.subscribe().wait_for(|()| holds())).await;
    }

    /// Changes the table, and brings the ranking and everything that hangs on it into line.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table.lock();
        let result = change(&mut table);
        let (old, mut moved) = (self.ranking(), false);
        let mut place = |standing: Standing| {
            let known = old.iter().find(|backend| backend.address == standing.address);
            let before = known.map(|backend| backend.standing.swap(Arc::new(standing.clone())));
            if before.as_ref().is_none_or(|before| (before.state, before.cause) != (standing.state, standing.cause)) {
                moved = true;
                (self.observer)(Happening::Changed { before: before.as_deref(), now: &standing });
                // A server that goes is often one that has been replaced.
                if matches!(standing.state, State::Failed | State::Draining) {
                    self.rediscover.notify_one();
                }
            }
            known.cloned().unwrap_or_else(|| self.admit(standing))
        };
        let new: Vec<_> = table.rank().into_iter().map(&mut place).collect();
        for backend in old.iter() {
            backend.active.store(false, Relaxed);
            if !new.iter().any(|kept| Arc::ptr_eq(kept, backend)) {
                backend.announce(Leave::Gradually);
                backend.forgotten.cancel();
            }
        }
        if let Some(active) = new.first() {
            active.active.store(true, Relaxed);
            if old.first().is_none_or(|before| before.address != active.address) {
                (self.observer)(Happening::Activated(active.address));
            }
            let yielding = new.iter().filter(|backend| moved && backend.standing().yields_to(&active.standing()));
            yielding.filter(|backend| backend.is_in_use()).for_each(|backend| backend.alarm.notify_one());
        }
        self.ranking.store(Arc::new(new));
        drop(table);
        self.reranked.send_replace(());
        result
    }

    fn admit(self: &Arc<Self>, standing: Standing) -> Arc<Backend> {
        let backend = Arc::new(Backend::new(standing, self.keeper.clone(), self.config.clone()));
        self.spawn(backend.forgotten.clone().run_until_cancelled_owned(self.clone().probe(backend.clone())));
        backend
    }

    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }
}

/// Connecting a UDP socket sends nothing; it only asks the kernel which source address it would use.
fn is_local(ip: IpAddr) -> bool {
    let any: IpAddr = if ip.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let source = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((ip, 9)).and(socket.local_addr()));
    ip.is_loopback() || source.is_ok_and(|source| source.ip() == ip)
}

/// Between 0.8 and 1.2 times `interval`, so that a fleet does not act in step.
fn jittered(interval: Duration) -> Duration {
    interval.mul_f64(0.8 + 0.4 * fastrand::f64())
}

/// `first`, doubled for each failure after the first, up to `limit`.
fn backoff(first: Duration, failures: u32, limit: Duration) -> Duration {
    jittered(first.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(limit))
}
