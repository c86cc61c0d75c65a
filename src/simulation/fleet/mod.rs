//! Many nodes on one control plane, whose CPU is finite. A scenario is run twice: with a direct fleet behind a load
//! balancer, and with a proxy on every node.

mod kubelet;
mod result;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use self::kubelet::REQUESTS_A_SECOND;
pub use self::result::FleetResult;
use super::client::{DirectClient, ProxiedClient, RestClient, Transport};
use super::clock::secs;
use super::history::CallerKind;
use super::inject;
use super::pki::Pki;
use super::run::{on_paused_clock, start_world};
use super::scenario::{Pace, Scenario};
use crate::k8s::credentials::Reloader;

/// The nodes start at random moments within this time, so their renewals are spread over the period.
const START_SPREAD: Duration = secs(10);
/// By then the fleet is at rest, and faults may begin.
pub const SETTLED: Duration = secs(25);
/// The part of a busy server's CPU time that goes to the direct fleet's requests. On real servers under such a fleet
/// it was a quarter, and a larger part leaves the proxies less room.
const FLEET_SHARE: f64 = 1.0 / 3.0;

#[derive(Clone)]
pub struct FleetScenario {
    pub nodes: usize,
    cpu_per_request: Duration,
    pub scenario: Scenario,
}

impl FleetScenario {
    /// Servers that never tire, and quiet watches.
    pub fn new(seed: u64, nodes: usize, servers: usize, length: Duration) -> Self {
        let calm = Scenario::calm(seed, Pace { event: secs(3600), ..Pace::KUBELET }, length);
        Self {
            nodes,
            cpu_per_request: Duration::ZERO,
            scenario: Scenario { round_trips: vec![calm.round_trips[0]; servers], ..calm },
        }
    }

    /// Sizes the servers so that they are this `busy` under the direct fleet.
    pub fn busy(mut self, busy: f64) -> Self {
        let left_for_the_fleet = 1.0 - busy * (1.0 - FLEET_SHARE);
        let requests_a_second = REQUESTS_A_SECOND * self.nodes as f64 / self.scenario.round_trips.len() as f64;
        self.cpu_per_request = Duration::from_secs_f64(busy * FLEET_SHARE / left_for_the_fleet / requests_a_second);
        self
    }

    pub fn run_direct(&self) -> FleetResult {
        on_paused_clock(self.scenario.seed, self.play(&Pki::new("direct"), vec![None; self.nodes]))
    }

    pub fn run_proxied(&self) -> FleetResult {
        let pki = Pki::new("direct");
        let credentials = |node| Some(pki.credentials(&format!("node-{}-{node}", self.scenario.seed)));
        on_paused_clock(self.scenario.seed, self.play(&pki, (0..self.nodes).map(credentials).collect()))
    }

    /// A node with credentials has a proxy.
    async fn play(&self, pki: &Pki, nodes: Vec<Option<Arc<Reloader>>>) -> FleetResult {
        let world = start_world(&self.scenario, pki);
        tokio::spawn(inject::balance(world.clone()));
        let result = Arc::new(Mutex::new(FleetResult::new(self.nodes, self.scenario.length)));
        for (node, credentials) in nodes.into_iter().enumerate() {
            let world = world.clone();
            let result = result.clone();
            let direct = DirectClient::new(&world, pki);
            tokio::spawn(async move {
                sleep(START_SPREAD.mul_f64(fastrand::f64())).await;
                let (caller, transport): (_, Arc<dyn Transport>) = match credentials {
                    Some(reloader) => (CallerKind::Proxied, ProxiedClient::start(&world, reloader).await),
                    None => (CallerKind::Direct, direct),
                };
                kubelet::run(node, RestClient { world, caller, transport }, &result).await;
            });
        }
        // A real fleet does not start within seconds, so the servers' CPU is finite only once it has.
        world.clock.sleep_until(START_SPREAD + secs(2)).await;
        for cpu in &world.cpus {
            cpu.limit(self.cpu_per_request);
        }
        while world.clock.now() < self.scenario.length {
            sleep(secs(1)).await;
            let most = world.watches.iter().map(|open| Arc::strong_count(open) - 1).max().unwrap_or_default();
            let mut result = result.lock();
            result.busiest_share = result.busiest_share.max(most as f64 / (self.nodes * kubelet::WATCHES) as f64);
        }
        let mut result = result.lock().clone();
        result.history = world.history.lock().clone();
        result
    }
}
