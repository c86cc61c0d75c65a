//! Limits on callers. Every host-network pod can reach the listener, and none may keep the client out.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;

use crate::sync::Lock;

/// What a connection has shown so far. Each level has limits of its own, so a flood on one cannot touch another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Unknown,
    /// An API server accepted its token.
    Authenticated,
    Client,
}

#[derive(Default)]
pub struct Admission {
    connections: Lock<[BTreeMap<u64, CancellationToken>; 3]>,
    bytes: [AtomicU64; 3],
    next: AtomicU64,
}

/// One connection's place.
pub struct Seat {
    id: u64,
    trust: Lock<Trust>,
    pub closed: CancellationToken,
}

/// Memory set aside for one request, until this is dropped.
pub struct Allowance<'a>(&'a AtomicU64, u64);

impl Admission {
    /// Also returns whether another connection had to go.
    pub fn seat(&self, limit: usize) -> (Seat, bool) {
        let seat = Seat {
            id: self.next.fetch_add(1, Relaxed),
            trust: Lock::new(Trust::Unknown),
            closed: CancellationToken::new(),
        };
        let evicted = self.place(&seat, Trust::Unknown, limit);
        (seat, evicted)
    }

    pub fn promote(&self, seat: &Seat, trust: Trust, limit: usize) {
        if seat.trust() < trust {
            self.release(seat);
            *seat.trust.lock() = trust;
            self.place(seat, trust, if trust == Trust::Client { usize::MAX } else { limit });
        }
    }

    /// The oldest goes, not the newest: the client's next connection starts as an unknown one too.
    fn place(&self, seat: &Seat, trust: Trust, limit: usize) -> bool {
        let seats = &mut self.connections.lock()[trust as usize];
        let evicted = (seats.len() >= limit).then(|| seats.pop_first()).flatten();
        seats.insert(seat.id, seat.closed.clone());
        evicted.inspect(|(_, closed)| closed.cancel()).is_some()
    }

    pub fn release(&self, seat: &Seat) {
        self.connections.lock()[seat.trust() as usize].remove(&seat.id);
    }

    /// Frees a descriptor at a stranger's expense.
    pub fn shed(&self) {
        let [unknown, authenticated, _] = &mut *self.connections.lock();
        if let Some((_, closed)) = unknown.pop_first().or_else(|| authenticated.pop_first()) {
            closed.cancel();
        }
    }

    pub fn close_all(&self) {
        self.connections.lock().iter().flat_map(BTreeMap::values).for_each(CancellationToken::cancel);
    }

    pub fn allow(&self, trust: Trust, bytes: u64, limit: u64) -> Option<Allowance<'_>> {
        let used = &self.bytes[trust as usize];
        let (before, allowance) = (used.fetch_add(bytes, Relaxed), Allowance(used, bytes));
        (trust == Trust::Client || before == 0 || before + bytes <= limit).then_some(allowance)
    }
}

impl Seat {
    pub fn trust(&self) -> Trust {
        *self.trust.lock()
    }
}

impl Drop for Allowance<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
