//! The direct client fares as a real one does. If it fared worse, the comparison would prove little.

use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::{FaultTarget, SimFault};
use crate::simulation::history::Work;
use crate::simulation::net::Bandwidth;
use crate::simulation::run::run;
use crate::simulation::scenario::{Load, Pace, Scenario};
use crate::simulation::state::ServerFault;

/// The race measures 6.9 s: the first retransmission after the address has moved is answered with a reset.
#[test]
fn a_direct_renewal_outlasts_a_power_off_by_the_floating_address_and_tcps_backoff() {
    let scenario = Scenario::calm(0, Pace::RACE, secs(11)).with(
        secs(3),
        secs(60),
        SimFault::Server(FaultTarget::InUse, ServerFault::PowerOff),
    );
    let delay = run(&scenario).direct.worst_renewal(secs(3));
    assert!((secs(6)..secs(7)).contains(&delay), "{delay:?}");
}

#[test]
fn a_direct_watch_notices_a_forgotten_flow_after_45_s_and_lists_again() {
    let scenario = Scenario::calm(0, Pace::KUBELET, secs(55)).with(secs(5), secs(0), SimFault::ForgottenFlows);
    let direct = run(&scenario).direct;
    assert!((secs(45)..secs(47)).contains(&direct.longest_silence(secs(5), scenario.length)));
    assert_eq!(direct.relists.len(), 1);
}

#[test]
fn a_direct_write_takes_as_long_as_a_narrow_link_needs() {
    let pace = Pace { writes: Some(Load { every: secs(10), bytes: 200_000 }), ..Pace::KUBELET };
    let narrow = SimFault::Narrow(Bandwidth { bits_per_second: 256_000, queue: secs(1) });
    let direct = run(&Scenario::calm(0, pace, secs(19)).with(secs(5), secs(60), narrow)).direct;
    let took = direct.jobs[&(secs(10), Work::Write)].at - secs(10);
    assert!((ms(6250)..ms(7500)).contains(&took), "{took:?}");
}
