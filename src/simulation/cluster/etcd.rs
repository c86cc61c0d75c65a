//! How reads and writes of etcd fare, from one server.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::simulation::clock::{ms, secs};
use crate::simulation::state::{ServerFault, State, Stored};
use crate::simulation::world::World;

const COMMIT: Duration = ms(3);
/// etcd's own limit on a request.
const LIMIT: Duration = secs(7);

/// A linearizable read, which returns once there is a leader. `None` is etcd's "request timed out".
pub async fn read(world: &World, server: usize) -> Option<()> {
    reach(world, server).await;
    timeout(LIMIT, world.until(|state| state.leaderless == 0)).await.ok()?;
    let slowness = world.with(|state| state.slowness);
    if !slowness.is_zero() {
        sleep(slowness).await;
    }
    Some(())
}

/// What is proposed with no leader is dropped. Anything else commits, even if its caller leaves or its server dies.
pub async fn write<T: Send + 'static>(
    world: &Arc<World>,
    server: usize,
    apply: impl FnOnce(&mut Stored) -> T + Send + 'static,
) -> Option<T> {
    reach(world, server).await;
    if world.with(|state| state.out_of_space) {
        return None;
    }
    if world.with(|state| state.leaderless > 0) {
        sleep(LIMIT).await;
        return None;
    }
    let world = world.clone();
    let commit = async move {
        sleep(COMMIT + world.with(|state| state.slowness)).await;
        world.with(|state| apply(&mut state.stored))
    };
    tokio::spawn(commit).await.ok()
}

/// A server that has lost its etcd holds the request until it has it again.
async fn reach(world: &World, server: usize) {
    world.until(|state: &State| !state.storage_frozen && !state.has(server, ServerFault::StorageLoss)).await;
}
