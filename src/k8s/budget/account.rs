//! What one caller may take from its share.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::share::Share;
use super::usage::{CallerUsage, Charge, Trust, Use};
use crate::base::config::Live;

/// TLS state and buffers, for a connection to an API server.
pub(super) const CONNECTION_BYTES: u64 = 96 << 10;
/// The connections of a light caller: one for leases, one for all else, and one for a hedge.
const LIGHT_USE_CONNECTIONS: u64 = 3;
/// The limit on the proxy's own answers that strangers have not read.
const REFUSALS_BYTES: u64 = 1 << 20;

pub struct Budget([Arc<Share>; 3]);

pub struct Account {
    budget: Arc<Budget>,
    trust: Mutex<Trust>,
    pub(super) caller: Arc<CallerUsage>,
}

/// The memory that one level of trust uses.
pub struct Usage {
    pub name: &'static str,
    pub bytes: u64,
    /// Responses that were cut to stay within the limit.
    pub let_go: u64,
}

impl Budget {
    pub fn new(config: &Live) -> Arc<Self> {
        let levels = [Trust::Unknown, Trust::Authenticated, Trust::Client];
        Arc::new(Self(levels.map(|trust| Arc::new(Share::new(trust, config.clone())))))
    }

    pub fn open(self: &Arc<Self>, trust: Trust) -> Arc<Account> {
        Arc::new(Account { budget: self.clone(), trust: Mutex::new(trust), caller: Arc::default() })
    }

    pub fn usage(&self) -> [Usage; 3] {
        self.0.each_ref().map(|share| Usage {
            name: share.trust.name(),
            bytes: share.held.total() + share.backlog(),
            let_go: share.let_go(),
        })
    }
}

impl Account {
    pub fn trust(&self) -> Trust {
        *self.trust.lock()
    }

    /// Later charges go to that level's share.
    pub fn promote(&self, trust: Trust) {
        *self.trust.lock() = trust;
    }

    /// Cancelled when the caller's connection must close.
    pub fn closed(&self) -> &CancellationToken {
        &self.caller.closed
    }

    /// Counts memory that is in use already, whether or not there is room.
    pub fn charge(&self, purpose: Use, bytes: u64) -> Charge {
        Charge::new(self.caller.clone(), self.share().held.clone(), purpose, bytes)
    }

    /// Sets memory aside, if there is room. Unread responses do not stand in the way, since they can be let go.
    pub fn reserve(&self, purpose: Use, bytes: u64) -> Option<Charge> {
        let share = self.share();
        let fits = || {
            let limit = share.limit();
            // The last quarter is for callers that hold little, so that a flood leaves a newcomer room to log in.
            let is_light = purpose != Use::Replay && self.caller.held.of(Use::Requests) + bytes <= limit / 512;
            let wanted = share.held.total() + bytes;
            // What a flood leaves unwritten grows after its requests were let in, and could fill that quarter.
            if is_light { wanted <= limit + share.held.of(Use::Unsent) } else { wanted <= limit / 4 * 3 }
        };
        let allowed = match purpose {
            Use::Replay => fits(),
            _ if share.trust == Trust::Client => true,
            Use::Refusals => share.held.of(purpose) + bytes <= REFUSALS_BYTES,
            Use::Connections => self.may_connect(),
            Use::Requests | Use::Unsent => share.held.of(Use::Requests) == 0 || fits(),
        };
        if !allowed {
            return None;
        }
        let charge = self.charge(purpose, bytes);
        share.make_room(bytes);
        Some(charge)
    }

    /// Strangers together leave more than half of the descriptors to the client, and the heavy callers among them
    /// leave half of the rest to the light ones.
    fn may_connect(&self) -> bool {
        let share = self.share();
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
        let most = descriptors / if share.trust == Trust::Unknown { 8 } else { 4 };
        let open = share.held.of(Use::Connections) / CONNECTION_BYTES;
        if self.caller.held.of(Use::Connections) / CONNECTION_BYTES < LIGHT_USE_CONNECTIONS {
            open < most
        } else {
            open < (most / 2).min(share.limit() / 2 / CONNECTION_BYTES)
        }
    }

    /// Whether callers like this one are about to be refused, or already are.
    pub fn is_crowded(&self) -> bool {
        let share = self.share();
        share.held.total() > share.limit() / 3 * 2
    }

    /// The window for each stream of this caller's connections, which is `widest` while few readers are behind.
    pub fn window(&self, widest: u32) -> u32 {
        self.share().window().min(widest)
    }

    pub(super) fn share(&self) -> &Arc<Share> {
        &self.budget.0[self.trust() as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: u64 = 16 << 10;

    fn fill(account: &Account, purpose: Use) -> Vec<Charge> {
        std::iter::from_fn(|| account.reserve(purpose, REQUEST)).take(100_000).collect()
    }

    #[test]
    fn a_flood_stays_within_its_share_and_leaves_room_for_a_newcomer_and_for_the_other_levels() {
        let config = Live::default();
        let budget = Budget::new(&config);
        let flood: Vec<_> = (0..64).map(|_| fill(&budget.open(Trust::Unknown), Use::Requests)).collect();
        assert!(budget.usage()[0].bytes <= config.load().stranger_bytes);
        let newcomer = budget.open(Trust::Unknown);
        assert!(newcomer.reserve(Use::Requests, REQUEST).is_some());
        newcomer.promote(Trust::Authenticated);
        assert!(fill(&newcomer, Use::Requests).len() > 1000);
        assert_eq!(fill(&budget.open(Trust::Client), Use::Requests).len(), 100_000);
        drop(flood);
        assert_eq!(budget.usage().map(|share| share.bytes), [0; 3]);
    }

    #[test]
    fn even_the_client_keeps_bodies_only_within_the_budget() {
        let config = Live::default();
        let kept = fill(&Budget::new(&config).open(Trust::Client), Use::Replay);
        assert_eq!(kept.len() as u64 * REQUEST, config.load().buffer_bytes / 4 * 3);
    }
}
