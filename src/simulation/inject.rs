//! Brings a fault about, and heals it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::clock::secs;
use super::cluster::{SimCluster, lookout};
use super::fault::{FaultTarget, ScheduledFault, SimFault};
use super::net::{NodeKind, Side, address};
use super::state::{ServerFault, SimServer, State};
use super::world::World;
use crate::policy::drain::Drain;

/// How long the floating address stays on a host that has failed.
const FLOATING_DELAY: Duration = secs(5);
/// How long a server that cannot write stays in the Endpoints.
const UNLISTING_DELAY: Duration = secs(20);
/// The longest that a stopping server waits for its watches.
const LINGER: Duration = secs(60);

pub async fn strike(world: Arc<World>, cluster: Arc<SimCluster>, strike: ScheduledFault) {
    let ScheduledFault { at, lasts, fault } = strike;
    world.clock.sleep_until(at).await;
    let in_use = world.history.lock().in_use;
    let find = |target| match target {
        FaultTarget::InUse => in_use,
        FaultTarget::Next(steps) => (in_use + steps) % world.scenario.round_trips.len(),
        FaultTarget::Index(server) => server,
    };
    if matches!(fault, SimFault::Server(target, _) if world.with(|state| state.servers[find(target)].server_fault.is_some()))
    {
        return;
    }
    world.clock.trace(format_args!("FAULT {fault:?} for {lasts:?}, with {} in use", address(in_use)));
    world.history.lock().injected.push(strike);
    if matches!(fault, SimFault::Server(target, ServerFault::PowerOff) if find(target) == in_use) {
        world.history.lock().lost_watches.push(at);
    }
    match fault {
        SimFault::Server(target, server_fault) => {
            fail_server(&world, &cluster, find(target), server_fault, lasts).await
        }
        SimFault::Drain(target) => drain(&world, find(target), lasts).await,
        SimFault::WrongSuspicion(target) => lookout::suspect_wrongly(&world, find(target), lasts).await,
        SimFault::LookoutDown => during(lasts, |on| world.change(|state| state.lookout_down = on)).await,
        SimFault::SlowServer(target, delay) => {
            during(lasts, |on| world.with(|state| state.servers[find(target)].delay = delay * u32::from(on))).await;
        }
        SimFault::Reject(target) => {
            during(lasts, |on| world.with(|state| state.servers[find(target)].rejects = on)).await
        }
        SimFault::DropsLargePackets(target) => {
            during(lasts, |on| world.net.fabric().hosts[find(target)].drops_large = on).await
        }
        SimFault::FrozenStorage => during(lasts, |on| world.change(|state| state.storage_frozen = on)).await,
        SimFault::OutOfSpace => during(lasts, |on| world.with(|state| state.out_of_space = on)).await,
        SimFault::GoAway => cluster.go_away(),
        SimFault::NoLeader => {
            world.change(|state| state.leaderless += 1);
            sleep(lasts).await;
            world.change(|state| state.leaderless -= 1);
        }
        SimFault::SlowStorage(slowness) => {
            during(lasts, |on| world.change(|state| state.slowness = slowness * u32::from(on))).await;
        }
        SimFault::FlappingList(period) => flap(&world, period, lasts).await,
        SimFault::Detour(far) => {
            let set = |on| {
                for (index, host) in world.net.fabric().hosts.iter_mut().enumerate() {
                    host.round_trip = if on && index != in_use { far } else { world.scenario.round_trips[index] };
                }
            };
            during(lasts, set).await;
        }
        SimFault::Blink => during(lasts, |on| world.net.fabric().conditions.down = on).await,
        SimFault::Loss(share) => {
            during(lasts, |on| world.net.fabric().conditions.loss = if on { share } else { 0.0 }).await
        }
        SimFault::Narrow(narrow) => {
            during(lasts, |on| world.net.fabric().conditions.narrow = on.then_some(narrow)).await
        }
        SimFault::ForgottenFlows => {
            for connection in world.net.fabric().connections.values_mut() {
                connection.forgotten = true;
            }
        }
        SimFault::ResetFlows => {
            for connection in world.net.fabric().connections.values_mut() {
                connection.reset(Side::Node);
                connection.reset(Side::Server);
            }
        }
        SimFault::ClockStep(step) => during(lasts, |on| *world.skew.lock() = step * i32::from(on)).await,
    }
    world.clock.trace(format_args!("HEALED {fault:?}"));
}

/// Moves the floating address to a ready server once its own has not been ready for a while.
pub async fn float(world: Arc<World>, node: NodeKind) {
    let is_ready = |state: &State| state.is_ready(world.net.fabric().floating[node as usize]);
    let ready = |state: &State| (0..state.servers.len()).find(|server| state.is_ready(*server));
    loop {
        world.until(|state| !is_ready(state)).await;
        if timeout(FLOATING_DELAY, world.until(is_ready)).await.is_err() {
            world.until(|state| ready(state).is_some()).await;
            let holder = world.with(|state| ready(state)).unwrap();
            world.net.fabric().floating[node as usize] = holder;
            world.clock.trace(format_args!("the floating address moves to {} for {node:?}", address(holder)));
        }
    }
}

/// Makes the kubeconfig's address a load balancer's, which looks at the servers now and then.
pub async fn balance(world: Arc<World>) {
    loop {
        let ready: Vec<_> = world.with(|state| (0..state.servers.len()).filter(|it| state.is_ready(*it)).collect());
        if !ready.is_empty() {
            world.net.fabric().balanced = ready;
        }
        sleep(FLOATING_DELAY).await;
    }
}

async fn during(lasts: Duration, set: impl Fn(bool)) {
    set(true);
    sleep(lasts).await;
    set(false);
}

async fn fail_server(world: &World, cluster: &SimCluster, server: usize, server_fault: ServerFault, lasts: Duration) {
    let healed = world.clock.now() + lasts;
    world.change(|state| {
        let is_cut_off = matches!(server_fault, ServerFault::StorageLoss | ServerFault::WatchStall);
        state.servers[server].server_fault = Some(server_fault);
        state.servers[server].stale_cache = is_cut_off.then(|| state.stored.clone());
        state.servers[server].stale_pods = (server_fault == ServerFault::PodsStall).then_some(state.stored.events);
        state.servers[server].unlisted = server_fault == ServerFault::Terminate;
    });
    let process = cluster.process(server);
    match server_fault {
        ServerFault::PowerOff => {
            world.net.power_off(server);
            process.kill();
        }
        ServerFault::Freeze => process.freeze(),
        ServerFault::Terminate => {
            process.stopping.cancel();
            sleep(LINGER.min(lasts / 2)).await;
            process.kill();
        }
        ServerFault::StorageLoss | ServerFault::WatchStall | ServerFault::PodsStall => {}
    }
    if !server_fault.is_stall() && world.clock.now() + UNLISTING_DELAY < healed {
        sleep(UNLISTING_DELAY).await;
        world.change(|state| state.servers[server].unlisted = true);
    }
    world.clock.sleep_until(healed).await;
    world.net.fabric().hosts[server].powered = true;
    let restarts = matches!(server_fault, ServerFault::PowerOff | ServerFault::Terminate);
    world.change(|state| {
        let SimServer { oldest_event, is_older, .. } = state.servers[server];
        let (oldest_event, is_older) = if restarts { (state.stored.events, false) } else { (oldest_event, is_older) };
        state.servers[server] = SimServer { oldest_event, is_older, ..SimServer::default() };
    });
    if restarts { cluster.restart(server) } else { process.thaw() }
}

async fn drain(world: &World, server: usize, lasts: Duration) {
    let since = world.clock.wall();
    let address = address(server).ip().to_string();
    let drain = Drain { address, source: "coordinator".into(), node: None, since, until: since + secs(3600) };
    world.change(|state| state.stored.edit_config_map(|stored| _ = stored.drains.insert(server, drain)));
    sleep(lasts).await;
    world.change(|state| state.stored.edit_config_map(|stored| _ = stored.drains.remove(&server)));
}

async fn flap(world: &World, period: Duration, lasts: Duration) {
    let flapping = async {
        for server in (0..world.scenario.round_trips.len()).cycle() {
            world.change(|state| state.sole_listed = Some(server));
            sleep(period).await;
        }
    };
    _ = timeout(lasts, flapping).await;
    world.change(|state| state.sole_listed = None);
}
