//! The connections that serve one caller.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http::Response;
use tokio::time::{Instant, sleep, timeout};

use super::{Connection, Download, Failure, Head, Lane, Payload, Slot, Target, dial};
use crate::backends::Backend;
use crate::policy::state::Cause;
use crate::sync::Lock;

/// How often a waiting request looks whether a silent connection has spoken again.
const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// A GOAWAY can cross a request twice in a row by chance.
const RESENDS: usize = 2;

/// One caller's way to every backend. No connection belongs to two routes, so no caller can ride on another's.
pub struct Route {
    with_certificate: bool,
    pools: Lock<HashMap<(SocketAddr, Lane), SharedPool>>,
}

type SharedPool = Arc<Lock<Pool>>;

#[derive(Default)]
struct Pool {
    connections: Vec<Arc<Connection>>,
    /// One dial serves all who wait, and outlives them, so that a cancelled hedge still leaves a warm connection.
    dialling: Option<Shared<BoxFuture<'static, Result<(), Failure>>>>,
}

impl Route {
    pub fn new(with_certificate: bool) -> Self {
        Self { with_certificate, pools: Lock::default() }
    }

    /// The same caller, with no connections yet.
    pub fn fresh(&self) -> Self {
        Self::new(self.with_certificate)
    }

    /// Sends to one backend, and again on another connection if it provably did not take the request.
    pub async fn send(
        &self,
        backend: &Arc<Backend>,
        lane: Lane,
        mut slot: Option<Slot>,
        head: &Head,
        payload: &mut Payload,
    ) -> Result<Response<Download>, Failure> {
        let mut resends = 0;
        loop {
            let slot = match slot.take() {
                Some(slot) => slot,
                None => self.acquire(backend, lane).await?,
            };
            match slot.send(head, payload).await {
                Err(failure) if !failure.may_have_run() && !payload.is_spent() && resends < RESENDS => resends += 1,
                result => return result,
            }
        }
    }

    pub async fn acquire(&self, backend: &Arc<Backend>, lane: Lane) -> Result<Slot, Failure> {
        match self.try_acquire(backend, lane) {
            Some(slot) => Ok(slot),
            None => Box::pin(self.wait_for_slot(backend, lane)).await,
        }
    }

    pub fn try_acquire(&self, backend: &Backend, lane: Lane) -> Option<Slot> {
        let (upstream, stale_before) = (backend.keeper.current().upstream.clone(), backend.stale_before());
        let pool = self.pool(backend, lane);
        let connections = &mut pool.lock().connections;
        // The server checks the certificate on every request, so an old connection would one day answer 401.
        connections.retain(|open| {
            Arc::ptr_eq(&open.upstream, &upstream) && Some(open.pulse.dialled) >= stale_before && !open.is_closed()
        });
        connections.iter().find(|open| !open.pulse.silent.load(Relaxed) && open.has_room()).map(Connection::slot)
    }

    async fn wait_for_slot(&self, backend: &Arc<Backend>, lane: Lane) -> Result<Slot, Failure> {
        let waiting = async {
            loop {
                let pool = self.pool(backend, lane);
                let has_silent = pool.lock().connections.iter().any(|open| open.pulse.silent.load(Relaxed));
                match timeout(LOOK_AGAIN, self.dial(&pool, backend, lane)).await {
                    // A direct connection would outlast a link that is down for a moment.
                    Ok(Err(failure)) if has_silent && failure.cause == Cause::Silent => sleep(LOOK_AGAIN).await,
                    Ok(Err(failure)) => return Err(failure),
                    Ok(Ok(())) | Err(_) => {}
                }
                if let Some(slot) = self.try_acquire(backend, lane) {
                    return Ok(slot);
                }
            }
        };
        let patience = backend.connect_patience();
        let late = || Failure::never_sent(Cause::Silent, format!("no connection in {patience:?}"));
        timeout(patience, waiting).await.map_err(|_| late())?
    }

    fn dial(
        &self,
        pool: &SharedPool,
        backend: &Arc<Backend>,
        lane: Lane,
    ) -> Shared<BoxFuture<'static, Result<(), Failure>>> {
        let start = || {
            let (pool, backend, with_certificate) = (Arc::downgrade(pool), backend.clone(), self.with_certificate);
            let task = tokio::spawn(async move {
                let (credentials, config) = (backend.keeper.current(), backend.config.load_full());
                let dialled = async {
                    let target = Target::new(backend.address, &backend.standing().member, &credentials)?;
                    dial(target, lane, with_certificate, &credentials, &config, Some(backend.clone())).await
                };
                let dialled = dialled.await.inspect(|_| backend.handshake_verified());
                let pool = pool.upgrade().unwrap_or_default();
                let mut pool = pool.lock();
                pool.dialling = None;
                dialled.map(|connection| pool.connections.push(connection))
            });
            task.map(|ended| ended.unwrap_or_else(|error| Err(Failure::never_sent(Cause::Refused, error))))
                .boxed()
                .shared()
        };
        pool.lock().dialling.get_or_insert_with(start).clone()
    }

    /// Takes `other`'s connections in place of ours, whose running requests finish.
    pub fn adopt(&self, other: &Self, backend: &Backend, lane: Lane) {
        let theirs = std::mem::take(&mut other.pool(backend, lane).lock().connections);
        self.pool(backend, lane).lock().connections = theirs;
    }

    /// Pings now. Returns whether there was a connection that is not yet known to be silent.
    pub fn nudge(&self, backend: &Backend, lane: Lane) -> bool {
        let pool = self.pool(backend, lane);
        let pool = pool.lock();
        let speaking = pool.connections.iter().filter(|open| !open.pulse.silent.load(Relaxed));
        speaking.inspect(|open| open.pulse.nudge.notify_one()).count() > 0
    }

    pub fn heard_since(&self, backend: &Backend, lane: Lane, since: Instant) -> bool {
        self.pool(backend, lane).lock().connections.iter().any(|open| open.pulse.heard() > since)
    }

    fn pool(&self, backend: &Backend, lane: Lane) -> SharedPool {
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&(backend.address, lane)) {
            return pool.clone();
        }
        pools.retain(|_, pool| {
            let state = pool.lock();
            Arc::strong_count(pool) > 1
                || state.dialling.is_some()
                || state.connections.iter().any(|open| !open.is_closed())
        });
        pools.entry((backend.address, lane)).or_default().clone()
    }
}
