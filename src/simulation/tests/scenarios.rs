//! Worlds in which a proxy easily does worse than a direct connection.

use jiff::SignedDuration;

use super::run_checked;
use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::{FaultTarget, SimFault};
use crate::simulation::history::Work;
use crate::simulation::net::Bandwidth;
use crate::simulation::scenario::{Load, Pace, Scenario, WARM};
use crate::simulation::state::ServerFault;

const QUIET: Pace = Pace { event: secs(1), ..Pace::KUBELET };
const SMALL_WRITES: Option<Load> = Some(Load { every: secs(1), bytes: 2000 });

#[test]
fn a_dead_server_is_left_for_survivors_that_are_far_away() {
    let injected = WARM + secs(5);
    for seed in 0..3 {
        let scenario = Scenario::calm(seed, Pace { writes: SMALL_WRITES, ..Pace::KUBELET }, injected + secs(20))
            .with(WARM, secs(60), SimFault::Detour(ms(600)))
            .with(injected, secs(60), SimFault::Server(FaultTarget::InUse, ServerFault::PowerOff));
        let history = run_checked(&scenario);
        let silence = history.proxied.longest_silence(WARM, scenario.length);
        assert!(silence <= history.direct.longest_silence(WARM, scenario.length), "the watch was deaf for {silence:?}");
        assert!(history.proxied.tally(Work::Write).1 <= history.direct.tally(Work::Write).1);
    }
}

#[test]
fn a_lossy_link_breaks_no_list_and_no_write() {
    let lists = Some(Load { every: secs(40), bytes: 500_000 });
    let pace = Pace { lists, writes: Some(Load { every: secs(5), bytes: 2000 }), write_takes: secs(1), ..QUIET };
    for (seed, loss) in [(0, 0.15), (1, 0.2)] {
        let history = run_checked(&Scenario::calm(seed, pace, secs(300)).with(WARM, secs(240), SimFault::Loss(loss)));
        for work in [Work::List, Work::Write] {
            let ((done, failed), (_, failed_directly)) = (history.proxied.tally(work), history.direct.tally(work));
            assert!(
                done > 0 && failed <= failed_directly,
                "{failed} of {work:?} failed, and {failed_directly} directly"
            );
        }
    }
}

#[test]
fn a_narrow_uplink_breaks_no_large_write() {
    let pace = Pace { writes: Some(Load { every: secs(10), bytes: 200_000 }), ..QUIET };
    for (seed, queue) in [(0, ms(400)), (1, secs(4))] {
        let narrow = SimFault::Narrow(Bandwidth { bits_per_second: 256_000, queue });
        let history = run_checked(&Scenario::calm(seed, pace, secs(149)).with(WARM, secs(150), narrow));
        assert_eq!((history.proxied.tally(Work::Write), history.direct.tally(Work::Write)), ((14, 0), (14, 0)));
    }
}

#[test]
fn blinks_of_the_link_end_no_watch_and_fail_no_request() {
    let pace = Pace { renewal: ms(500), writes: SMALL_WRITES, ..QUIET };
    // TCP tries again just after 3 s, and then not for 3 s more. So a little longer is much worse.
    let blink =
        |scenario: Scenario, turn| scenario.with(WARM + ms(11_130) * turn, secs(3) + ms(30) * turn, SimFault::Blink);
    for (seed, round_trip) in [(0, ms(2)), (1, ms(40))] {
        let calm = Scenario { round_trips: vec![round_trip; 3], ..Scenario::calm(seed, pace, secs(150)) };
        let history = run_checked(&(0..12).fold(calm, blink));
        assert_eq!(history.proxied.ended_watches.first(), None);
        assert_eq!((history.proxied.failed_tries(), history.proxied.tally(Work::Write).1), (0, 0));
        assert!(history.verdicts.iter().all(|(_, why)| !why.contains("Stalled")), "{:?}", history.verdicts);
    }
}

#[test]
fn the_first_server_to_return_from_a_general_hang_is_used_at_once() {
    for (seed, first) in [(0, 0), (1, 1), (2, 2), (3, 1), (4, 2), (5, 1)] {
        let hang = secs(20) + ms(1700) * seed as u32;
        let freeze = |scenario: Scenario, steps| {
            let lasts = if steps == first { hang } else { secs(90) };
            scenario.with(WARM, lasts, SimFault::Server(FaultTarget::Next(steps), ServerFault::Freeze))
        };
        let history = run_checked(&(0..3).fold(Scenario::calm(seed, Pace::KUBELET, WARM + hang + secs(15)), freeze));
        let wait = history.proxied.first_event(WARM + hang) - (WARM + hang);
        assert!(wait <= ms(2500), "the first event came {wait:?} after server {first} returned");
    }
}

#[test]
fn what_waits_for_a_dead_server_turns_to_one_that_has_come_back() {
    let renewal = secs(30);
    let write = ms(30_700);
    let restart = secs(25);
    let back = secs(31);
    let pace = Pace { writes: Some(Load { every: write, bytes: 2000 }), ..QUIET };
    // The second moment is after the direct client's watch has left the stopping server.
    for death in [WARM, restart + ms(3500)] {
        let scenario = Scenario { round_trips: vec![ms(2); 2], ..Scenario::calm(0, pace, secs(90)) }
            .with(death, secs(60), SimFault::Server(FaultTarget::InUse, ServerFault::PowerOff))
            .with(restart, back - restart, SimFault::Server(FaultTarget::InUse, ServerFault::Terminate));
        let proxied = run_checked(&scenario).proxied;
        let renewed = proxied.renewals.iter().find(|done| done.due == renewal).unwrap().done;
        let written = proxied.jobs[&(write, Work::Write)].at;
        assert!(renewed.max(written) <= back + secs(3), "renewed at {renewed:?}, and written at {written:?}");
    }
}

#[test]
fn a_flapping_list_ends_no_watch() {
    for (seed, period) in [(0, ms(3300)), (1, secs(10))] {
        let history =
            run_checked(&Scenario::calm(seed, QUIET, secs(400)).with(WARM, secs(400), SimFault::FlappingList(period)));
        assert_eq!(history.proxied.ended_watches.first(), None);
    }
}

#[test]
fn a_clock_that_steps_back_fails_no_write() {
    let step = SimFault::ClockStep(SignedDuration::from_hours(-48));
    // Longer than any connection is left idle.
    let pace = Pace { writes: Some(Load { every: secs(100), bytes: 2000 }), ..QUIET };
    let scenario = Scenario::calm(0, pace, secs(310)).with(WARM, secs(310), step);
    assert_eq!(run_checked(&scenario).direct.tally(Work::Write), (3, 0));
    // The proxy has more connections to lose than a direct client, so it must be able to replace them.
    for scenario in [scenario.clone(), scenario.with(secs(50), secs(0), SimFault::GoAway)] {
        let history = run_checked(&scenario);
        assert_eq!((history.proxied.tally(Work::Write), history.proxied.failed_tries()), ((3, 0), 0));
        assert_eq!(history.verdicts.first(), None);
    }
}

#[test]
fn a_watch_does_not_wait_for_a_retransmission_after_a_long_outage() {
    for (seed, seconds) in [(0, 8), (1, 14), (2, 27)] {
        let healed = WARM + secs(seconds);
        let history =
            run_checked(&Scenario::calm(seed, QUIET, healed + secs(40)).with(WARM, secs(seconds), SimFault::Blink));
        let wait = history.proxied.first_event(healed) - healed;
        assert!(wait <= secs(4), "the first event came {wait:?} after an outage of {seconds} s");
    }
}

#[test]
fn a_write_waits_for_a_connection_as_long_as_a_direct_one_does() {
    let pace = Pace { writes: Some(Load { every: secs(7), bytes: 2000 }), ..QUIET };
    let history = run_checked(&Scenario::calm(0, pace, secs(130)).with(WARM, secs(75), SimFault::Blink));
    assert!(history.proxied.tally(Work::Write).1 <= history.direct.tally(Work::Write).1);
}

#[test]
fn a_write_that_hangs_gives_away_a_lost_etcd_before_the_next_renewal() {
    let injected = secs(20) + ms(100);
    let scenario = Scenario::calm(0, Pace { writes: SMALL_WRITES, ..Pace::KUBELET }, injected + secs(30));
    let history = run_checked(&scenario.clone().with(
        injected,
        secs(20),
        SimFault::Server(FaultTarget::InUse, ServerFault::StorageLoss),
    ));
    let silence = history.proxied.longest_silence(WARM, scenario.length);
    assert!(silence <= secs(5), "the watch was deaf for {silence:?}");
}
