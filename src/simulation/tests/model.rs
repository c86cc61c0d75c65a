//! The direct client fares as a real one does. If it fared worse, the comparison would prove little.

use crate::simulation::clock::{ms, secs};
use crate::simulation::fault::{Fault, Target};
use crate::simulation::history::Work;
use crate::simulation::net::Narrow;
use crate::simulation::plan::{Load, Pace, Plan};
use crate::simulation::run::run;
use crate::simulation::state::Ailment;

/// The race measures 6.9 s: the first retransmission after the address has moved is answered with a reset.
#[test]
fn a_direct_renewal_outlasts_a_power_off_by_the_floating_address_and_tcps_backoff() {
    let plan =
        Plan::calm(0, Pace::RACE, secs(11)).with(secs(3), secs(60), Fault::Server(Target::InUse, Ailment::PowerOff));
    let delay = run(&plan).direct.worst_renewal(secs(3));
    assert!((secs(6)..secs(7)).contains(&delay), "{delay:?}");
}

#[test]
fn a_direct_watch_notices_a_forgotten_flow_after_45_s_and_lists_again() {
    let plan = Plan::calm(0, Pace::KUBELET, secs(55)).with(secs(5), secs(0), Fault::ForgottenFlows);
    let direct = run(&plan).direct;
    assert!((secs(45)..secs(47)).contains(&direct.longest_silence(secs(5), plan.length)));
    assert_eq!(direct.relists.len(), 1);
}

#[test]
fn a_direct_write_takes_as_long_as_a_narrow_link_needs() {
    let pace = Pace { writes: Some(Load { every: secs(10), bytes: 200_000 }), ..Pace::KUBELET };
    let narrow = Fault::Narrow(Narrow { bits_per_second: 256_000, queue: secs(1) });
    let direct = run(&Plan::calm(0, pace, secs(19)).with(secs(5), secs(60), narrow)).direct;
    let took = direct.jobs[&(secs(10), Work::Write)].at - secs(10);
    assert!((ms(6250)..ms(7500)).contains(&took), "{took:?}");
}
