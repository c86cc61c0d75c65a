//! Two kubelets that do the same work, one on a direct connection and one through the proxy.

mod backoff;
mod direct;
mod jobs;
mod lease;
mod proxied;
mod reflector;
mod rest;

use std::sync::Arc;

pub use self::direct::DirectClient;
pub use self::lease::LeaseController;
pub use self::proxied::ProxiedClient;
pub use self::rest::{RestClient, Transport};
use super::history::{CallerKind, Work};
use super::world::World;

pub fn start_kubelet(world: &Arc<World>, caller: CallerKind, transport: Arc<dyn Transport>) {
    let client = RestClient { world: world.clone(), caller, transport };
    tokio::spawn(jobs::renew(client.clone()));
    tokio::spawn(reflector::reflect(client.clone()));
    for (work, load) in [(Work::Write, world.scenario.pace.writes), (Work::List, world.scenario.pace.lists)] {
        if let Some(load) = load {
            tokio::spawn(jobs::repeat(client.clone(), work, load));
        }
    }
}

pub fn start_stranger(world: &Arc<World>, transport: Arc<dyn Transport>) {
    tokio::spawn(jobs::try_kubelet_requests(RestClient {
        world: world.clone(),
        caller: CallerKind::Stranger,
        transport,
    }));
}
