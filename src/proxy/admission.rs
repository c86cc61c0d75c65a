//! Limits on callers. Every host-network pod can reach the listener, and none may keep the client out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::k8s::budget::{Account, Budget, Trust};

pub struct Admission {
    budget: Arc<Budget>,
    /// The open connections at each level of trust, oldest first.
    connections: Mutex<[BTreeMap<u64, CancellationToken>; 3]>,
    next: AtomicU64,
}

/// One connection's right to stay open. `closed` is cancelled when it is evicted.
pub struct ConnectionPermit {
    id: u64,
    pub account: Arc<Account>,
    pub closed: CancellationToken,
}

impl Admission {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, connections: Mutex::default(), next: AtomicU64::new(0) }
    }

    /// Admits a connection as an unknown caller's. Also returns whether another was evicted to stay within `limit`.
    pub fn admit(&self, limit: usize) -> (ConnectionPermit, bool) {
        let account = self.budget.open(Trust::Unknown);
        let permit =
            ConnectionPermit { id: self.next.fetch_add(1, Relaxed), closed: account.closed().clone(), account };
        let evicted = self.insert(&permit, Trust::Unknown, limit);
        (permit, evicted)
    }

    pub fn promote(&self, permit: &ConnectionPermit, trust: Trust, limit: usize) {
        if permit.trust() < trust {
            self.release(permit);
            permit.account.promote(trust);
            self.insert(permit, trust, if trust == Trust::Client { usize::MAX } else { limit });
        }
    }

    /// Returns whether a connection was evicted. The oldest goes, not the newest, because the client's next connection
    /// starts as an unknown one too.
    fn insert(&self, permit: &ConnectionPermit, trust: Trust, limit: usize) -> bool {
        let permits = &mut self.connections.lock()[trust as usize];
        let evicted = if permits.len() >= limit { permits.pop_first() } else { None };
        permits.insert(permit.id, permit.closed.clone());
        if let Some((_, closed)) = &evicted {
            closed.cancel();
        }
        evicted.is_some()
    }

    pub fn release(&self, permit: &ConnectionPermit) {
        self.connections.lock()[permit.trust() as usize].remove(&permit.id);
    }

    /// Frees a descriptor by closing the oldest of the least trusted strangers' connections.
    pub fn shed(&self) {
        let [unknown, authenticated, _] = &mut *self.connections.lock();
        if let Some((_, closed)) = unknown.pop_first().or_else(|| authenticated.pop_first()) {
            closed.cancel();
        }
    }

    pub fn close_all(&self) {
        for closed in self.connections.lock().iter().flat_map(BTreeMap::values) {
            closed.cancel();
        }
    }
}

impl ConnectionPermit {
    pub fn trust(&self) -> Trust {
        self.account.trust()
    }
}

/// How many connections one kind of caller other than the client may have.
pub fn descriptor_share() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX) / 16
}
