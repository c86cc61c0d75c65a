//! Carries out a scenario.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::time::sleep;

use super::client::{self, DirectClient, ProxiedClient};
use super::clock::secs;
use super::cluster::SimCluster;
use super::history::{CallerKind, History};
use super::net::NodeKind;
use super::pki::Pki;
use super::scenario::Scenario;
use super::world::World;
use super::{inject, luck};
use crate::k8s::credentials::Reloader;

/// With this variable set, every run prints what happens in it.
pub const TRACE: &str = "SIMULATION_TRACE";
const SAMPLE: Duration = secs(5);

/// What a run's script may use.
pub struct ScriptContext<'a> {
    pub world: &'a Arc<World>,
    pub pki: &'a Pki,
    pub proxy: &'a Arc<ProxiedClient>,
    pub direct: &'a Arc<DirectClient>,
}

pub fn run(scenario: &Scenario) -> History {
    run_with(scenario, async |_| {})
}

/// Runs `script` beside the two kubelets, and to its end even if the scenario is shorter.
pub fn run_with(scenario: &Scenario, script: impl AsyncFnOnce(ScriptContext)) -> History {
    // The node's name decides which server it prefers.
    let node = format!("node-{}", scenario.seed);
    let pki = Pki::new(&node);
    let reloader = pki.credentials(&node);
    on_paused_clock(scenario.seed, play(scenario, &pki, reloader, script))
}

pub fn on_paused_clock<T>(seed: u64, run: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(run)
}

/// Starts the control plane, and schedules its faults.
pub fn start_world(scenario: &Scenario, pki: &Pki) -> Arc<World> {
    let world = World::start(scenario.clone(), std::env::var_os(TRACE).is_some());
    world.clock.trace(format_args!("{scenario:?}"));
    let cluster = SimCluster::start(&world, pki);
    for fault in &scenario.faults {
        tokio::spawn(inject::strike(world.clone(), cluster.clone(), *fault));
    }
    world
}

async fn play(
    scenario: &Scenario,
    pki: &Pki,
    reloader: Arc<Reloader>,
    script: impl AsyncFnOnce(ScriptContext),
) -> History {
    let world = start_world(scenario, pki);
    if scenario.lists_only_balancer {
        tokio::spawn(inject::balance(world.clone()));
    } else {
        for node in [NodeKind::Direct, NodeKind::Proxied] {
            tokio::spawn(inject::float(world.clone(), node));
        }
    }
    let proxy = ProxiedClient::start(&world, reloader).await;
    client::start_kubelet(&world, CallerKind::Proxied, proxy.clone());
    if scenario.stranger {
        client::start_stranger(&world, proxy.stranger());
    }
    if scenario.together {
        sleep(secs(1)).await;
        world.net.fabric().floating = [world.history.lock().in_use; 2];
    }
    let direct = DirectClient::new(&world, pki);
    client::start_kubelet(&world, CallerKind::Direct, direct.clone());

    if let Some(same) = scenario.same_server {
        tokio::spawn(luck::follow(world.clone(), direct.clone(), same));
    }
    script(ScriptContext { world: &world, pki, proxy: &proxy, direct: &direct }).await;
    while world.clock.now() < scenario.length {
        sleep(SAMPLE.min(scenario.length - world.clock.now())).await;
        world.history.lock().connections.push((world.clock.now(), world.net.open_connections(NodeKind::Proxied)));
    }
    let mut history = world.history.lock().clone();
    history.packets = world.net.fabric().packets;
    history.given_up = world.net.fabric().given_up.iter().map(|at| world.clock.now() - at.elapsed()).collect();
    history.left_over = proxy.problems();
    // A sound server can lose a race in the last moment, and is cleared by its next check.
    if !history.left_over.is_empty() {
        sleep(SAMPLE).await;
        history.left_over.retain(|problem| proxy.problems().contains(problem));
    }
    history
}
