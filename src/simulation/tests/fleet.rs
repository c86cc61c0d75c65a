//! The seventh promise: what a direct fleet recovers from, a proxied fleet recovers from, as soon. With
//! `--nocapture`, each test prints what it measured.

use std::time::Duration;

use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::FaultTarget::Index;
use crate::simulation::fault::{ScheduledFault, SimFault};
use crate::simulation::fleet::{FleetScenario, SETTLED};
use crate::simulation::state::ServerFault;

const FREEZE: Duration = secs(15);
const FROZEN_SERVER: SimFault = SimFault::Server(Index(0), ServerFault::Freeze);
/// Enough for a figure that is a mean over the nodes.
const FEW_NODES: usize = 30;

#[test]
fn a_busy_control_plane_recovers_from_a_frozen_server() {
    assert!(recovers(1, 200, 0.7, FROZEN_SERVER, Variant::Lookout));
}

#[test]
fn a_busy_control_plane_recovers_from_a_frozen_etcd() {
    assert!(recovers(2, 200, 0.5, SimFault::FrozenStorage, Variant::Plain));
}

#[test]
fn a_busy_control_plane_behind_a_balancer_recovers() {
    assert!(recovers(3, 200, 0.5, SimFault::FrozenStorage, Variant::Balancer));
}

#[test]
#[ignore = "takes a minute, even when optimised"]
fn every_overload() {
    let mut failed = 0;
    for variant in [Variant::Plain, Variant::Lookout, Variant::Balancer] {
        for fault in [FROZEN_SERVER, SimFault::FrozenStorage] {
            for (seed, busy) in (10..).zip([0.33, 0.5, 0.7]) {
                failed += usize::from(!recovers(seed, 200, busy, fault, variant));
            }
        }
    }
    assert_eq!(failed, 0);
}

#[test]
#[ignore = "takes minutes, even when optimised"]
fn five_thousand_nodes() {
    assert!(recovers(4, 5000, 0.5, FROZEN_SERVER, Variant::Lookout));
}

#[test]
fn when_every_server_is_sick_the_proxies_add_little() {
    let end = SETTLED + secs(40);
    let measured = SETTLED + secs(10)..end;
    let extras = [SimFault::SlowStorage(secs(3)), SimFault::NoLeader, SimFault::OutOfSpace].map(|fault| {
        let fleet = with(FleetScenario::new(5, FEW_NODES, 3, end), SETTLED, end, fault);
        let direct = fleet.run_direct().load(&measured);
        let proxied = fleet.run_proxied().load(&measured);
        println!("{fault:?}: {proxied:.2} requests and handshakes for each node and second, and {direct:.2} directly");
        proxied - direct
    });
    assert!(extras.iter().all(|extra| *extra <= 0.4), "{extras:?}");
}

#[test]
fn a_server_that_rejects_is_left_for_a_slow_one_and_never_the_other_way() {
    let end = SETTLED + secs(70);
    let fleet = with(FleetScenario::new(6, FEW_NODES, 2, end), SETTLED, end, SimFault::SlowServer(Index(0), secs(2)));
    let result = with(fleet, SETTLED, end, SimFault::Reject(Index(1))).run_proxied();
    let gap = result.longest_gaps().max().unwrap();
    println!("the longest gap was {gap:.1?}, and {} watches were ended", result.ended_watches);
    assert!(gap <= secs(30) && result.ended_watches == 0);
    let late_reads = result.reads.iter().filter(|read| read.began > SETTLED + secs(30) && read.ended.is_some());
    assert_eq!(late_reads.filter(|read| !read.ok).count(), 0);
}

#[test]
fn when_every_server_rejects_a_call_costs_about_one_request() {
    let end = SETTLED + secs(60);
    let reject = |fleet, server| with(fleet, SETTLED, end, SimFault::Reject(Index(server)));
    let result = (0..3).fold(FleetScenario::new(7, FEW_NODES, 3, end), reject).run_proxied();
    let cost = result.load(&(SETTLED..end)) / result.calls(&(SETTLED..end));
    println!("{cost:.2} requests for each call");
    assert!(cost <= 1.1);
}

#[test]
fn servers_that_are_slow_by_turns_lose_no_watch() {
    let slow = |turn: usize| (secs(4), SimFault::SlowServer(Index(turn % 3), ms(900 + 100 * (turn as u64 % 7))));
    let paused = |turn: usize| (ms(1200), SimFault::Server(Index(turn % 3), ServerFault::Freeze));
    for (name, fault) in [("slow", &slow as &dyn Fn(usize) -> _), ("paused", &paused)] {
        let add = |fleet, turn| with(fleet, SETTLED + secs(4) * turn as u32, fault(turn).0, fault(turn).1);
        let result = (0..12).fold(FleetScenario::new(8, FEW_NODES, 3, SETTLED + secs(50)), add).run_proxied();
        println!("{name} by turns: {} watches were ended", result.ended_watches);
        assert_eq!(result.ended_watches, 0);
    }
}

#[test]
fn a_rolling_restart_leaves_the_watches_as_spread_as_a_direct_fleets() {
    for servers in [5, 3] {
        let restart = |fleet, server| {
            with(
                fleet,
                SETTLED + secs(30) * server as u32,
                secs(10),
                SimFault::Server(Index(server), ServerFault::Terminate),
            )
        };
        let length = SETTLED + secs(30) * servers as u32 - secs(15);
        let fleet = (0..servers).fold(FleetScenario::new(9, 100, servers, length), restart);
        // What a balancer that picks at random leaves on the last server to restart.
        let direct = (servers as f64 / (servers - 1) as f64).powi(servers as i32 - 1) / servers as f64;
        let share = fleet.run_proxied().busiest_share;
        println!(
            "{servers} servers: one held {:.0} % of the watches, and {:.0} % directly",
            share * 100.0,
            direct * 100.0
        );
        assert!(share <= direct);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Plain,
    Lookout,
    /// The cluster's list names only the load balancer.
    Balancer,
}

fn recovers(seed: u64, nodes: usize, busy: f64, fault: SimFault, variant: Variant) -> bool {
    let healed = SETTLED + FREEZE;
    let mut fleet = with(FleetScenario::new(seed, nodes, 3, healed + secs(45)).busy(busy), SETTLED, FREEZE, fault);
    fleet.scenario.lookout = variant == Variant::Lookout;
    fleet.scenario.lists_only_balancer = variant == Variant::Balancer;
    let [direct, proxied] =
        [fleet.run_direct(), fleet.run_proxied()].map(|result| (result.recovery(healed), result.late_nodes()));
    println!(
        "{nodes} nodes, {busy} busy, {fault:?}, {variant:?}: recovery and late nodes {proxied:?}, directly {direct:?}"
    );
    proxied.0 <= direct.0 + secs(15) && proxied.1 <= direct.1
}

fn with(mut fleet: FleetScenario, at: Duration, lasts: Duration, fault: SimFault) -> FleetScenario {
    fleet.scenario.faults.push(ScheduledFault { at, lasts, fault });
    fleet
}
