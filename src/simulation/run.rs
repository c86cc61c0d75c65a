//! Carries out a plan.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::time::sleep;

use super::client::{self, Direct, Proxied};
use super::clock::secs;
use super::cluster::Cluster;
use super::history::{Caller, Ledger};
use super::inject;
use super::net::Node;
use super::pki::Pki;
use super::plan::Plan;
use super::world::World;
use crate::k8s::credentials::{Reloader, Source};

/// With this variable set, every run prints what happens in it.
pub const TRACE: &str = "SIMULATION_TRACE";
const SAMPLE: Duration = secs(5);

pub fn run(plan: &Plan) -> Ledger {
    // The node's name decides which server it prefers.
    let pki = Pki::new(&format!("node-{}", plan.seed));
    let dir = tempfile::tempdir().unwrap();
    let kubeconfig = dir.path().join("kubeconfig");
    std::fs::write(&kubeconfig, pki.kubeconfig()).unwrap();
    // Reading a disk takes real time, so it is done before the simulated clock starts.
    let loader = Builder::new_current_thread().enable_time().build().unwrap();
    let reloader = loader.block_on(Reloader::new(Source::file(kubeconfig))).unwrap();

    fastrand::seed(plan.seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(play(plan, &pki, reloader))
}

async fn play(plan: &Plan, pki: &Pki, reloader: Arc<Reloader>) -> Ledger {
    let world = World::start(plan.clone(), std::env::var_os(TRACE).is_some());
    world.clock.trace(format_args!("{plan:?}"));
    let cluster = Cluster::start(&world, pki);
    tokio::spawn(inject::float(world.clone()));
    for strike in &plan.strikes {
        tokio::spawn(inject::strike(world.clone(), cluster.clone(), *strike));
    }

    let proxy = Proxied::start(&world, reloader).await;
    client::start_kubelet(&world, Caller::Proxied, proxy.clone());
    if plan.stranger {
        client::start_stranger(&world, proxy.stranger());
    }
    if plan.together {
        sleep(secs(1)).await;
        world.net.fabric().floating = world.ledger.lock().in_use;
    }
    client::start_kubelet(&world, Caller::Direct, Direct::new(&world, pki));

    while world.clock.now() < plan.length {
        sleep(SAMPLE.min(plan.length - world.clock.now())).await;
        world.ledger.lock().connections.push((world.clock.now(), world.net.open_connections(Node::Proxied)));
    }
    let mut ledger = world.ledger.lock().clone();
    ledger.left_over = proxy.troubles();
    let fabric = world.net.fabric();
    ledger.packets = fabric.packets;
    ledger.given_up = fabric.given_up.iter().map(|at| world.clock.now() - at.elapsed()).collect();
    ledger
}
