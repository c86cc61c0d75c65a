//! The connections that serve one caller.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http::Response;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{ConnHandle, Connection, DialTarget, Dialler, Download, Failure, Head, Payload, Slot};
use crate::health::assessment::Assessment;
use crate::health::state::{Blame, Cause};
use crate::health::{ConnectionId, Opening};
use crate::k8s::budget::{Account, Permit};
use crate::k8s::credentials::Reloader;
use crate::policy::classify::{Class, Classified, Lane};

/// How often a waiting request checks whether a silent connection has recovered.
const RECHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A request waits for this many dials that get no answer. By default that is client-go's 30 s.
const DIALS: u32 = 3;
/// A GOAWAY can cross a request several times in a row by chance.
const RESENDS: usize = 4;

/// What all pools share.
pub struct Outbound {
    pub dialler: Dialler,
    pub reloader: Arc<Reloader>,
    /// Tells the monitor of each new connection.
    pub opened: UnboundedSender<(Arc<ConnHandle>, Opening)>,
}

/// One caller's connections to every backend. No connection belongs to two pools, so no caller can use another's.
pub struct Pool {
    outbound: Arc<Outbound>,
    /// Whether this is the client's pool, the only one whose connections may carry its certificate.
    own: bool,
    /// It was made for one check, hedge or tunnel.
    is_fresh: bool,
    account: Arc<Account>,
    pools: Mutex<BTreeMap<(SocketAddr, Lane), SharedAddressPool>>,
}

/// Room for one request on one connection.
pub struct Checkout {
    slot: Slot,
    pub link: Arc<ConnHandle>,
}

type SharedAddressPool = Arc<Mutex<AddressPool>>;
type Dialling = Shared<BoxFuture<'static, Result<(), Failure>>>;

#[derive(Default)]
struct AddressPool {
    connections: Vec<Arc<Connection>>,
    /// One dial serves all who wait, and outlives them, so that a cancelled hedge still leaves a warm connection.
    dialling: Option<Dialling>,
}

impl Pool {
    pub fn for_client(outbound: Arc<Outbound>, account: Arc<Account>) -> Self {
        Self { outbound, own: true, is_fresh: false, account, pools: Mutex::default() }
    }

    /// For another caller, on connections that carry no certificate.
    pub fn for_stranger(&self, account: Arc<Account>) -> Self {
        Self { own: false, is_fresh: false, account, ..self.fresh() }
    }

    /// The same caller, with no connections yet.
    pub fn fresh(&self) -> Self {
        Self {
            outbound: self.outbound.clone(),
            own: self.own,
            is_fresh: true,
            account: self.account.clone(),
            pools: Mutex::default(),
        }
    }

    /// A window is set for a whole connection, so watches share one only while theirs is the same as all else's.
    pub fn lane(&self, kind: &Classified) -> Lane {
        let has_own_window = || {
            let config = self.outbound.dialler.config.load();
            config.watch_window_bytes != config.stream_window_bytes
        };
        if kind.class == Class::Watch && has_own_window() { Lane::Watch } else { kind.lane() }
    }

    /// Sends on `checkout`, and again on another connection to that backend if it provably did not take the request. A
    /// request that `moves` stops waiting on a connection that has been given up. Also returns the connection that
    /// answered.
    pub async fn send(
        &self,
        backend: &Assessment,
        lane: Lane,
        mut checkout: Checkout,
        head: &Head,
        payload: &mut Payload,
        moves: bool,
    ) -> Result<(Response<Download>, Arc<ConnHandle>), Failure> {
        let mut resends = 0;
        loop {
            let Checkout { slot, link } = checkout;
            let result = tokio::select! {
                biased;
                result = slot.send(head, payload) => result,
                () = link.abandoned(), if moves => Err(Failure::maybe_sent(Blame::Exchange, "its connection went dead")),
            };
            match result {
                Err(failure) if !failure.may_have_run() && !payload.is_spent() && resends < RESENDS => resends += 1,
                result => return result.map(|response| (response, link)),
            }
            checkout = self.acquire(backend, lane).await?;
        }
    }

    pub async fn acquire(&self, backend: &Assessment, lane: Lane) -> Result<Checkout, Failure> {
        match self.try_acquire(backend.address, lane) {
            Some(checkout) => Ok(checkout),
            None => Box::pin(self.wait_for_checkout(backend, lane)).await,
        }
    }

    pub fn try_acquire(&self, address: SocketAddr, lane: Lane) -> Option<Checkout> {
        let credentials = self.outbound.reloader.current();
        let pool = self.pool(address, lane);
        let connections = &mut pool.lock().connections;
        // The server checks the certificate on every request, so an old connection would one day answer 401.
        let is_current =
            |open: &Arc<Connection>| Arc::ptr_eq(&open.upstream, &credentials.upstream) && !open.is_closed();
        connections.retain(is_current);
        let open = connections.iter().find(|open| !open.conn.avoided.load(Relaxed) && open.has_room())?;
        Some(Checkout { slot: open.slot(), link: open.conn.clone() })
    }

    /// Room on one connection that carries the client's requests, for a check.
    pub fn acquire_on(&self, address: SocketAddr, id: ConnectionId) -> Result<Checkout, Failure> {
        let find = |lane| self.pool(address, lane).lock().connections.iter().find(|open| open.conn.id == id).cloned();
        let open = find(Lane::Main).or_else(|| find(Lane::Watch));
        let open =
            open.ok_or_else(|| Failure::never_sent(Blame::Ourselves, "the connection takes no more requests"))?;
        Ok(Checkout { slot: open.slot(), link: open.conn.clone() })
    }

    async fn wait_for_checkout(&self, backend: &Assessment, lane: Lane) -> Result<Checkout, Failure> {
        let gives_up = Instant::now() + DIALS * self.outbound.dialler.config.load().connect_timeout;
        let pool = self.pool(backend.address, lane);
        let mut has_joined = pool.lock().dialling.is_some();
        loop {
            match timeout(RECHECK_INTERVAL, self.dial(&pool, backend, lane)).await {
                // A direct connection would wait out a link that is down, for as long as one of ours does.
                Ok(Err(failure)) if failure.blame == Cause::Silent.into() && self.has_connection(backend.address) => {
                    sleep(RECHECK_INTERVAL).await;
                }
                Ok(Err(failure)) if failure.is_unanswered_dial() && Instant::now() < gives_up => {}
                // That dial began before this request did, and the server may have returned since.
                Ok(Err(_)) if std::mem::take(&mut has_joined) && Instant::now() < gives_up => {}
                Ok(Err(failure)) => return Err(failure),
                Ok(Ok(())) | Err(_) => {}
            }
            if let Some(checkout) = self.try_acquire(backend.address, lane) {
                return Ok(checkout);
            }
        }
    }

    fn has_connection(&self, address: SocketAddr) -> bool {
        let pools = self.pools.lock();
        let mut pools = pools.range((address, Lane::Lease)..=(address, Lane::Tunnel));
        pools.any(|(_, pool)| pool.lock().connections.iter().any(|open| !open.is_closed()))
    }

    fn dial(&self, pool: &SharedAddressPool, backend: &Assessment, lane: Lane) -> Dialling {
        let start = || {
            let pool = Arc::downgrade(pool);
            let outbound = self.outbound.clone();
            let own = self.own;
            let pooled = !self.is_fresh;
            let credentials = outbound.reloader.current();
            let address = backend.address;
            let target = DialTarget::new(address, &backend.member, &credentials);
            let permit = Permit::new(&self.account).ok_or_else(|| {
                Failure::never_sent(Blame::Ourselves, "callers other than the client have all the connections they may")
            });
            let task = tokio::spawn(async move {
                let with_certificate = own && credentials.uses_certificate;
                let dialled =
                    async { outbound.dialler.dial(target?, lane, with_certificate, &credentials, Some(permit?)).await }
                        .await;
                let pool = pool.upgrade().unwrap_or_default();
                let mut pool = pool.lock();
                pool.dialling = None;
                let (connection, round_trip) = dialled?;
                // Health tracking treats the watch lane as the main one.
                let lane = if lane == Lane::Watch { Lane::Main } else { lane };
                _ = outbound.opened.send((connection.conn.clone(), Opening { address, lane, own, pooled, round_trip }));
                pool.connections.push(connection);
                Ok(())
            });
            // A handshake that nobody is left to use would only cost the server.
            AbortOnDropHandle::new(task)
                .map(|ended| ended.unwrap_or_else(|error| Err(Failure::never_sent(Blame::Ourselves, error))))
                .boxed()
                .shared()
        };
        pool.lock().dialling.get_or_insert_with(start).clone()
    }

    /// Takes `other`'s connections in place of ours, whose running requests finish.
    pub fn adopt(&self, other: &Self, address: SocketAddr, lane: Lane) {
        let theirs = std::mem::take(&mut other.pool(address, lane).lock().connections);
        for old in std::mem::replace(&mut self.pool(address, lane).lock().connections, theirs) {
            old.conn.retired.store(true, Relaxed);
            // Only the proxy's own watch stays open on this lane, and it must move to the new connection.
            if lane == Lane::Lease {
                old.conn.abandon();
            }
        }
    }

    /// Takes `other`'s connections beside ours, and prefers them.
    pub fn add(&self, other: &Self, address: SocketAddr, lane: Lane) {
        let theirs = std::mem::take(&mut other.pool(address, lane).lock().connections);
        self.pool(address, lane).lock().connections.splice(..0, theirs);
    }

    fn pool(&self, address: SocketAddr, lane: Lane) -> SharedAddressPool {
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&(address, lane)) {
            return pool.clone();
        }
        pools.retain(|_, pool| {
            let state = pool.lock();
            Arc::strong_count(pool) > 1
                || state.dialling.is_some()
                || state.connections.iter().any(|open| !open.is_closed())
        });
        pools.entry((address, lane)).or_default().clone()
    }
}
