//! Two kubelets that do the same work, one on a direct connection and one through the proxy.

mod direct;
mod jobs;
mod proxied;
mod reflector;
mod rest;

use std::sync::Arc;

pub use self::direct::Direct;
pub use self::proxied::Proxied;
use self::rest::{Client, Transport};
use super::history::{Caller, Work};
use super::world::World;

pub fn start_kubelet(world: &Arc<World>, caller: Caller, transport: Arc<dyn Transport>) {
    let client = Client { world: world.clone(), caller, transport };
    tokio::spawn(jobs::renew(client.clone()));
    tokio::spawn(reflector::reflect(client.clone()));
    for (work, load) in [(Work::Write, world.plan.pace.writes), (Work::List, world.plan.pace.lists)] {
        if let Some(load) = load {
            tokio::spawn(jobs::repeat(client.clone(), work, load));
        }
    }
}

pub fn start_stranger(world: &Arc<World>, transport: Arc<dyn Transport>) {
    tokio::spawn(jobs::pry(Client { world: world.clone(), caller: Caller::Stranger, transport }));
}
