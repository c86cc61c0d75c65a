//! Brings a fault about, and heals it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::clock::secs;
use super::cluster::{Cluster, lookout};
use super::fault::{Fault, Strike, Target};
use super::net::{Side, address};
use super::state::{Ailment, State};
use super::world::World;
use crate::policy::drain::Drain;

/// How long the floating address stays on a host that has failed.
const FLOATING_DELAY: Duration = secs(5);
/// How long a server that cannot write stays in the Endpoints.
const UNLISTING_DELAY: Duration = secs(20);
/// The longest that a stopping server waits for its watches.
const LINGER: Duration = secs(60);

pub async fn strike(world: Arc<World>, cluster: Arc<Cluster>, strike: Strike) {
    let Strike { at, lasts, fault } = strike;
    world.clock.sleep_until(at).await;
    let in_use = world.ledger.lock().in_use;
    let find = |target| match target {
        Target::InUse => in_use,
        Target::Next(steps) => (in_use + steps) % world.plan.round_trips.len(),
    };
    if matches!(fault, Fault::Server(target, _) if world.with(|state| state.servers[find(target)].ailment.is_some())) {
        return;
    }
    world.clock.trace(format_args!("FAULT {fault:?} for {lasts:?}, with {} in use", address(in_use)));
    world.ledger.lock().struck.push(strike);
    match fault {
        Fault::Server(target, ailment) => ail(&world, &cluster, find(target), ailment, lasts).await,
        Fault::Drain(target) => drain(&world, find(target), lasts).await,
        Fault::WrongSuspicion(target) => lookout::suspect_wrongly(&world, find(target), lasts).await,
        Fault::GoAway => cluster.go_away(),
        Fault::NoLeader => {
            world.change(|state| state.leaderless += 1);
            sleep(lasts).await;
            world.change(|state| state.leaderless -= 1);
        }
        Fault::SlowStorage(slowness) => {
            during(lasts, |on| world.change(|state| state.slowness = slowness * u32::from(on))).await;
        }
        Fault::FlappingList(period) => flap(&world, period, lasts).await,
        Fault::Detour(far) => {
            let set = |on| {
                for (index, host) in world.net.fabric().hosts.iter_mut().enumerate() {
                    host.round_trip = if on && index != in_use { far } else { world.plan.round_trips[index] };
                }
            };
            during(lasts, set).await;
        }
        Fault::Blink => during(lasts, |on| world.net.fabric().weather.down = on).await,
        Fault::Loss(share) => during(lasts, |on| world.net.fabric().weather.loss = if on { share } else { 0.0 }).await,
        Fault::Narrow(narrow) => during(lasts, |on| world.net.fabric().weather.narrow = on.then_some(narrow)).await,
        Fault::ForgottenFlows => {
            for connection in world.net.fabric().connections.values_mut() {
                connection.forgotten = true;
            }
        }
        Fault::ResetFlows => {
            for connection in world.net.fabric().connections.values_mut() {
                connection.reset(Side::Node);
                connection.reset(Side::Server);
            }
        }
        Fault::ClockStep(step) => during(lasts, |on| *world.skew.lock() = step * i32::from(on)).await,
    }
    world.clock.trace(format_args!("HEALED {fault:?}"));
}

/// Moves the floating address to a ready server once its own has not been ready for a while.
pub async fn float(world: Arc<World>) {
    let is_ready = |state: &State| state.is_ready(world.net.fabric().floating);
    let ready = |state: &State| (0..state.servers.len()).find(|server| state.is_ready(*server));
    loop {
        world.until(|state| !is_ready(state)).await;
        if timeout(FLOATING_DELAY, world.until(is_ready)).await.is_err() {
            world.until(|state| ready(state).is_some()).await;
            let holder = world.with(|state| ready(state)).unwrap();
            world.net.fabric().floating = holder;
            world.clock.trace(format_args!("the floating address moves to {}", address(holder)));
        }
    }
}

async fn during(lasts: Duration, set: impl Fn(bool)) {
    set(true);
    sleep(lasts).await;
    set(false);
}

async fn ail(world: &World, cluster: &Cluster, server: usize, ailment: Ailment, lasts: Duration) {
    let healed = world.clock.now() + lasts;
    world.change(|state| {
        let is_cut_off = matches!(ailment, Ailment::StorageLoss | Ailment::WatchStall);
        state.servers[server].ailment = Some(ailment);
        state.servers[server].stale_cache = is_cut_off.then(|| state.stored.clone());
        state.servers[server].unlisted = ailment == Ailment::Terminate;
    });
    let process = cluster.process(server);
    match ailment {
        Ailment::PowerOff => {
            world.net.power_off(server);
            process.kill();
        }
        Ailment::Freeze => process.freeze(),
        Ailment::Terminate => {
            process.stopping.cancel();
            sleep(LINGER.min(lasts / 2)).await;
            process.kill();
        }
        Ailment::StorageLoss | Ailment::WatchStall => {}
    }
    if ailment != Ailment::WatchStall && world.clock.now() + UNLISTING_DELAY < healed {
        sleep(UNLISTING_DELAY).await;
        world.change(|state| state.servers[server].unlisted = true);
    }
    world.clock.sleep_until(healed).await;
    world.net.fabric().hosts[server].powered = true;
    world.change(|state| state.servers[server] = Default::default());
    match ailment {
        Ailment::PowerOff | Ailment::Terminate => cluster.restart(server),
        _ => process.thaw(),
    }
}

async fn drain(world: &World, server: usize, lasts: Duration) {
    let since = world.clock.wall();
    let address = address(server).ip().to_string();
    let drain = Drain { address, source: "coordinator".into(), node: None, since, until: since + secs(3600) };
    world.change(|state| state.stored.edit_notices(|stored| _ = stored.drains.insert(server, drain)));
    sleep(lasts).await;
    world.change(|state| state.stored.edit_notices(|stored| _ = stored.drains.remove(&server)));
}

async fn flap(world: &World, period: Duration, lasts: Duration) {
    let flapping = async {
        for server in (0..world.plan.round_trips.len()).cycle() {
            world.change(|state| state.sole_listed = Some(server));
            sleep(period).await;
        }
    };
    _ = timeout(lasts, flapping).await;
    world.change(|state| state.sole_listed = None);
}
