//! What the coordinator's lookout would publish, and when.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::policy::suspicion::Suspicion;
use crate::simulation::clock::ms;
use crate::simulation::net::address;
use crate::simulation::state::{ServerFault, State};
use crate::simulation::world::World;

/// From a fault to its suspicion, at the worst phase of the real lookout's checks.
const FAILURE_DETECTION: Duration = ms(800);
const STALL_DETECTION: Duration = ms(1500);

pub async fn monitor(world: Arc<World>, server: usize) {
    let is_well = |state: &State| state.servers[server].server_fault.is_none();
    // It says nothing of a server that refuses connections, nor when all fail together.
    let stands_out = |state: &State| {
        !is_well(state)
            && !state.has(server, ServerFault::Terminate)
            && state.leaderless == 0
            && state.servers.iter().any(|other| other.server_fault.is_none())
    };
    loop {
        world.until(stands_out).await;
        let is_stall = world.with(|state| state.has(server, ServerFault::WatchStall));
        let detection = if is_stall { STALL_DETECTION } else { FAILURE_DETECTION };
        if timeout(detection, world.until(|state| !stands_out(state))).await.is_err() {
            publish(&world, server, is_stall);
            world.until(is_well).await;
            withdraw(&world, server);
        }
    }
}

pub async fn suspect_wrongly(world: &World, server: usize, lasts: Duration) {
    publish(world, server, world.with(|state| state.rng.bool()));
    sleep(lasts).await;
    withdraw(world, server);
}

fn publish(world: &World, server: usize, is_stall: bool) {
    world.clock.trace(format_args!("the lookout suspects {}", address(server)));
    world.change(|state| {
        state.stored.edit_config_map(|stored| {
            // The lookout writes a Lease of its own, so that there is a version to fall behind.
            let lease_version = is_stall.then(|| stored.next_revision().to_string());
            let suspicion = Suspicion { address: address(server), since: world.clock.wall(), lease_version };
            stored.suspicions.insert(server, suspicion);
        });
    });
}

fn withdraw(world: &World, server: usize) {
    world.change(|state| state.stored.edit_config_map(|stored| _ = stored.suspicions.remove(&server)));
}
