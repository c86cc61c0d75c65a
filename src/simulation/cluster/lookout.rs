//! Drives the coordinator's real detector. Its requests reach the servers' model with no network between.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, interval, sleep, timeout};

use super::etcd;
use crate::coordinator::lookout::detector::{
    Detector, LookoutAction, LookoutCheck, LookoutEvent, LookoutOutcome, RESOURCES, TICK,
};
use crate::coordinator::lookout::{REQUEST_TIMEOUT, ROUND_INTERVAL};
use crate::policy::lookout_report;
use crate::simulation::net::address;
use crate::simulation::state::{ServerFault, State, Stored};
use crate::simulation::world::World;

pub async fn run(world: Arc<World>) {
    let mut detector = Detector::default();
    let mut ticks = interval(TICK);
    let mut rounds = interval(ROUND_INTERVAL);
    let mut in_flight = FuturesUnordered::new();
    loop {
        let event = tokio::select! {
            biased;
            Some(event) = in_flight.next() => event,
            _ = rounds.tick() => {
                refresh(&world, &mut detector);
                None
            }
            _ = ticks.tick() => Some(LookoutEvent::Tick).filter(|_| world.with(|state| !state.lookout_down)),
        };
        let Some(event) = event else { continue };
        in_flight.extend(detector.handle_event(event, Instant::now()).into_iter().map(|action| apply(&world, action)));
    }
}

pub async fn suspect_wrongly(world: &World, server: usize, lasts: Duration) {
    let is_stall = world.with(|state| state.rng.bool());
    let version = is_stall.then(|| world.with(|state| state.stored.next_revision().to_string()));
    publish(world, address(server), &version.map_or(LookoutCheck::Storage, LookoutCheck::Cache));
    sleep(lasts).await;
    world.change(|state| state.stored.edit_config_map(|stored| _ = stored.suspicions.remove(&address(server))));
}

/// The lookout's slow round, which fails while the cluster takes no write.
fn refresh(world: &World, detector: &mut Detector) {
    let takes_writes = |state: &State| {
        let storage_works = state.leaderless == 0 && !state.storage_frozen && !state.out_of_space;
        storage_works && (0..state.servers.len()).any(|server| state.is_ready(server))
    };
    if world.with(|state| state.lookout_down || !takes_writes(state)) {
        return;
    }
    detector.list(&world.with(|state| state.listed().map(address).collect::<Vec<_>>()), Instant::now());
    let withdraw = |stored: &mut Stored| stored.suspicions.retain(|suspect, _| !detector.is_cleared(*suspect));
    if world.with(|state| state.stored.suspicions.keys().any(|suspect| detector.is_cleared(*suspect))) {
        world.change(|state| state.stored.edit_config_map(withdraw));
    }
    let passing = detector.passing(Instant::now());
    if !passing.is_empty() {
        let report = lookout_report::to_json(&passing, world.clock.wall());
        world.change(|state| state.stored.edit_config_map(|stored| stored.lookout_report = report));
    }
}

async fn apply(world: &Arc<World>, action: LookoutAction) -> Option<LookoutEvent> {
    match action {
        LookoutAction::Check(target, check) => {
            let outcome = timeout(REQUEST_TIMEOUT, read(world, target, &check)).await;
            Some(LookoutEvent::Checked(target, check, outcome.unwrap_or(LookoutOutcome::Failed)))
        }
        LookoutAction::WriteLease { through } => {
            Some(LookoutEvent::LeaseWritten(write(world, through).await.map(|revision| revision.to_string())))
        }
        LookoutAction::Publish { suspect, check, through } => {
            if write(world, through).await.is_none() {
                return Some(LookoutEvent::PublishFailed(suspect, check));
            }
            publish(world, suspect, &check);
            None
        }
    }
}

async fn read(world: &World, target: SocketAddr, check: &LookoutCheck) -> LookoutOutcome {
    let Some(server) = reach(world, target).await else { return LookoutOutcome::Inconclusive };
    match check {
        LookoutCheck::Storage => {
            etcd::read(world, server).await.map_or(LookoutOutcome::Failed, |()| LookoutOutcome::Passed)
        }
        LookoutCheck::Cache(version) => {
            let version: u64 = version.parse().unwrap();
            world.until(|state| state.cache(server).revision >= version).await;
            LookoutOutcome::Passed
        }
        LookoutCheck::Resource(index) => {
            let is_stalled = |state: &State| {
                state.servers[server].stale_cache.is_some()
                    || (state.has(server, ServerFault::PodsStall) && RESOURCES[*index].0 == "pods")
            };
            if etcd::read(world, server).await.is_none() {
                return LookoutOutcome::Failed;
            }
            world.until(|state| !is_stalled(state)).await;
            LookoutOutcome::Passed
        }
    }
}

async fn write(world: &Arc<World>, through: SocketAddr) -> Option<u64> {
    let writing = async { etcd::write(world, reach(world, through).await?, Stored::next_revision).await };
    timeout(REQUEST_TIMEOUT, writing).await.ok()?
}

/// Waits until the server handles a request. `None` if it refuses or rejects it.
async fn reach(world: &World, target: SocketAddr) -> Option<usize> {
    let server = (0..world.cpus.len()).find(|server| address(*server) == target)?;
    world.until(|state| !state.has(server, ServerFault::PowerOff) && !state.has(server, ServerFault::Freeze)).await;
    if world.with(|state| state.has(server, ServerFault::Terminate) || state.servers[server].rejects) {
        return None;
    }
    world.cpus[server].work(1.0).await;
    let delay = world.with(|state| state.servers[server].delay);
    if !delay.is_zero() {
        sleep(delay).await;
    }
    Some(server)
}

fn publish(world: &World, address: SocketAddr, failed: &LookoutCheck) {
    world.clock.trace(format_args!("the lookout suspects {address}"));
    let suspicion = failed.suspicion(address, world.clock.wall());
    world.change(|state| state.stored.edit_config_map(|stored| _ = stored.suspicions.insert(address, suspicion)));
}
