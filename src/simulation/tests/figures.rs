//! The figures that the manual claims. With `--nocapture`, each test prints what it measured.

use std::time::Duration;

use super::run_checked;
use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::{FaultTarget, SimFault};
use crate::simulation::scenario::{Pace, Scenario, WARM};
use crate::simulation::state::ServerFault::{self, *};

const RENEWAL_DELAY: Duration = ms(250);

#[test]
fn at_the_races_pace_each_fault_is_left_in_time() {
    for lookout in [false, true] {
        for server_fault in [PowerOff, Freeze, Terminate, StorageLoss, WatchStall] {
            let silence = if server_fault == WatchStall { secs(4) } else { ms(2500) };
            hold(Pace::RACE, lookout, server_fault, &[ms(3020)], silence);
        }
    }
}

#[test]
fn at_a_kubelets_pace_each_fault_is_left_in_time() {
    hold_at_each_phase(
        false,
        [(PowerOff, 2500), (Freeze, 2500), (Terminate, 2500), (StorageLoss, 13_000), (WatchStall, 13_000)],
    );
}

#[test]
fn with_a_lookout_a_kubelet_need_not_wait_for_its_next_renewal() {
    hold_at_each_phase(
        true,
        [(PowerOff, 2500), (Freeze, 2500), (Terminate, 2500), (StorageLoss, 2500), (WatchStall, 4000)],
    );
}

#[test]
fn a_renewal_follows_a_new_leader_at_once() {
    // The leader's host is the one in use, or another.
    for (seed, election, victim) in [(0, 1100, 0), (1, 1350, 1), (2, 1600, 0), (3, 1470, 2)] {
        for (pace, injected) in [(Pace::RACE, secs(3)), (Pace::KUBELET, ms(19_900))] {
            let elected = injected + ms(election);
            let scenario = Scenario::calm(seed, pace, elected + secs(2))
                .with(injected, secs(60), SimFault::Server(FaultTarget::Next(victim), PowerOff))
                .with(injected, ms(election), SimFault::NoLeader);
            let wait = run_checked(&scenario).proxied.first_renewal(elected) - elected;
            println!("a renewal every {:?}: {wait:?} after an election of {election} ms", pace.renewal);
            assert!(wait <= ms(300), "{wait:?} in {scenario:?}");
        }
    }
}

#[test]
fn a_lost_quorum_costs_at_most_one_more_attempt_a_second() {
    let lost = ms(19_900);
    let regained = ms(34_900);
    let history =
        run_checked(&Scenario::calm(0, Pace::KUBELET, secs(40)).with(lost, regained - lost, SimFault::NoLeader));
    let (_, copies) = history.writes_and_copies(lost, regained);
    let wait = history.proxied.first_renewal(regained) - regained;
    println!("{copies} attempts in 15 s with no quorum, and a renewal {wait:?} after it");
    assert!(copies <= 2 + 15 && wait <= ms(300));
    assert_eq!(history.proxied.ended_watches.first(), None);
}

#[test]
fn a_write_is_rarely_sent_twice_even_when_storage_is_slow() {
    let slow = SimFault::SlowStorage(ms(2500));
    for (pace, lasts) in [(Pace::RACE, secs(60)), (Pace { event: secs(1), ..Pace::KUBELET }, secs(240))] {
        let history = run_checked(&Scenario::calm(0, pace, WARM + lasts).with(WARM, lasts, slow));
        for (from, to, most) in [(secs(1), WARM, 1.02), (WARM, WARM + lasts, 1.2)] {
            let (writes, copies) = history.writes_and_copies(from, to);
            println!("a renewal every {:?}: {copies} attempts for {writes} writes", pace.renewal);
            assert!(writes > 0 && copies as f64 <= writes as f64 * most);
        }
        assert_eq!((history.proxied.failed_tries(), history.proxied.ended_watches.len()), (0, 0));
    }
}

#[test]
fn a_node_at_rest_costs_the_control_plane_little() {
    let settled = secs(120);
    let end = secs(720);
    let pace = Pace { event: secs(5), ..Pace::KUBELET };
    for (lookout, most_requests) in [(true, 0.08), (false, 0.17)] {
        let history = run_checked(&Scenario { lookout, ..Scenario::calm(0, pace, end) });
        let requests = history.own_requests_a_second(settled, end);
        let counts = history.connection_counts(settled);
        // Every ten minutes, a fifth asks the floating address for its version. That lasts for a sample or two.
        let [.., usual, _, most] = counts[..] else { panic!("too few samples") };
        println!(
            "lookout {lookout}: {requests:.3} own requests a second, on {usual} connections, and {most} for a moment"
        );
        assert!(requests <= most_requests && usual <= 4 && most <= 5);
    }
}

#[test]
fn a_stall_is_found_as_soon_as_with_no_lookout_if_the_lookout_dies() {
    // It dies just after a report, which is the worst moment.
    let death = ms(40_100);
    for (seed, struck) in (0..).zip([ms(40_150), ms(45_500), ms(49_990)]) {
        let end = struck + secs(14);
        let scenario = Scenario { lookout: true, ..Scenario::calm(seed, Pace::KUBELET, end) }
            .with(death, secs(60), SimFault::LookoutDown)
            .with(struck, secs(60), SimFault::Server(FaultTarget::InUse, WatchStall));
        let silence = run_checked(&scenario).proxied.longest_silence(struck, end);
        println!("a dead lookout, and a stall at {struck:?}: {silence:?}");
        assert!(silence <= secs(13));
    }
}

/// Just after a renewal, between two, and just before one.
fn hold_at_each_phase(lookout: bool, silences: [(ServerFault, u64); 5]) {
    for (server_fault, silence) in silences {
        hold(Pace::KUBELET, lookout, server_fault, &[ms(10_050), ms(15_500), ms(19_990)], ms(silence));
    }
}

fn hold(pace: Pace, lookout: bool, server_fault: ServerFault, faults: &[Duration], most_silence: Duration) {
    for (seed, &at) in (0..).zip(faults) {
        let end = at + most_silence.max(pace.renewal) + secs(1);
        let scenario = Scenario { lookout, ..Scenario::calm(seed, pace, end) }.with(
            at,
            secs(60),
            SimFault::Server(FaultTarget::InUse, server_fault),
        );
        let proxied = run_checked(&scenario).proxied;
        let delay = proxied.worst_renewal(at);
        let silence = proxied.longest_silence(at, end);
        println!(
            "a renewal every {:?}, lookout {lookout}, {server_fault:?} at {at:?}: {delay:?} / {silence:?}",
            pace.renewal
        );
        assert!(
            delay <= RENEWAL_DELAY && proxied.first_renewal(end - pace.renewal - RENEWAL_DELAY) <= end,
            "{scenario:?}"
        );
        assert!(silence <= most_silence, "{scenario:?}");
    }
}
