//! Holds the core, gives it the time, and publishes its ranking.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::base::backoff::jittered;
use crate::base::config::Live;
use crate::base::network::Network;
use crate::health::{Core, HealthEvent, LeaseAnswer, Leave, Timing};
use crate::policy::lease_hedge::{AttemptTarget, Purpose};
use crate::policy::load::{BudgetState, Urgency};
use crate::policy::skew::Needs;
use crate::upstream::backend::Backend;
use crate::upstream::snapshot::{BackendEvent, Snapshot};

pub struct Monitor {
    pub snapshot: Snapshot,
    core: Mutex<Core>,
    config: Live,
    network: Arc<dyn Network>,
    /// Wakes the driver for a step.
    pub(super) wake: Notify,
    /// Wakes discovery to read the cluster's list now.
    pub refresh_list: Notify,
    /// Wakes discovery to look up the configured names now.
    pub(in crate::upstream) refresh_names: Notify,
}

impl Monitor {
    pub(in crate::upstream) fn new(core: Core, snapshot: Snapshot, config: Live, network: Arc<dyn Network>) -> Self {
        Self {
            snapshot,
            core: Mutex::new(core),
            config,
            network,
            wake: Notify::new(),
            refresh_list: Notify::new(),
            refresh_names: Notify::new(),
        }
    }

    /// Passes an event to the core. Any change of the ranking is published before this returns.
    pub fn send(&self, event: HealthEvent) {
        self.with_core(|core| core.handle_event(event));
        self.wake.notify_one();
    }

    pub(in crate::upstream) fn timing(&self) -> Timing {
        Timing(self.config.load_full())
    }

    /// See [`Timing::cut_after`].
    pub(in crate::upstream) fn cut_after(&self, backend: SocketAddr) -> (Duration, Duration) {
        self.core.lock().cut_after(backend)
    }

    /// Whether the backend fails its checks while another, which has taken its place, passes them.
    pub(in crate::upstream) fn has_failed_alone(&self, address: SocketAddr) -> bool {
        let works = |backend: &Arc<Backend>| backend.assessment().works;
        self.snapshot.ranking().first().is_some_and(works) && !self.snapshot.find(address).as_ref().is_some_and(works)
    }

    /// Waits for a backend's `response`. A late one may be the first sign of a fault, long before the next renewal.
    pub(in crate::upstream) async fn awaiting<T>(&self, address: SocketAddr, response: impl Future<Output = T>) -> T {
        let mut response = pin!(response);
        match timeout(self.timing().request_is_late(), &mut response).await {
            Ok(result) => result,
            Err(_) => {
                self.send(HealthEvent::RequestWaits(address));
                response.await
            }
        }
    }

    pub(in crate::upstream) fn lease_answered(&self, answer: LeaseAnswer) {
        if self.core.lock().lease_answered(answer, Instant::now()) {
            self.wake.notify_one();
        }
    }

    /// Chooses the one of `targets` that may get a further attempt, and pays for that from the load budget.
    pub(in crate::upstream) fn admit(
        &self,
        purpose: Purpose,
        targets: &[AttemptTarget],
        stranger: bool,
    ) -> Option<usize> {
        self.with_core(|core| core.admit(purpose, targets, stranger))
    }

    /// Pays for so many requests, if the load budget allows it.
    pub(in crate::upstream) fn spend(&self, urgency: Urgency, requests: u32) -> bool {
        self.with_core(|core| core.budget().spend(urgency, requests))
    }

    /// Waits until the load budget allows routine work, and pays for so many requests.
    pub(in crate::upstream) async fn wait_to_spend(&self, requests: u32) {
        while !self
            .with_core(|core| !core.budget().is_cooling_down() && core.budget().spend(Urgency::Routine, requests))
        {
            tokio::time::sleep(jittered(self.config.load().load_budget_refill * 4)).await;
        }
    }

    /// The load budget's state, and how many requests are left in it.
    pub fn load_budget(&self) -> (BudgetState, f64) {
        self.with_core(|core| (core.budget().state(), core.budget().balance()))
    }

    /// What the client is taken to need of a server.
    pub fn needs(&self) -> Needs {
        self.core.lock().needs()
    }

    pub(in crate::upstream) fn is_settled(&self) -> bool {
        self.core.lock().is_settled()
    }

    pub(super) fn with_core<T>(&self, work: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = self.core.lock();
        let result = work(core.at(Instant::now(), self.network.wall_clock(), self.config.load_full()));
        if let Some(ranking) = core.take_ranking() {
            for forgotten in self.snapshot.publish(ranking).iter() {
                forgotten.announce(Leave::Gradually);
            }
        }
        if let Some(state) = core.take_budget_change() {
            (self.snapshot.observer)(BackendEvent::BudgetChanged(state));
        }
        result
    }
}
