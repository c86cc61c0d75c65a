//! Runs scenarios side by side, each on a worker of its own that a real node controller judges.

use std::thread;

use jiff::Timestamp;
use serde_json::Value;

use super::machine::Machine;
use super::readiness::ReadinessLog;
use crate::lab::{Lab, Release, words};

/// Returns when it restarted the kubelet with no API server in reach, if it did.
pub type Scenario = fn(&Lab, &Machine) -> Option<Timestamp>;

pub fn all_stay_ready(scenarios: &[(&'static str, Scenario)]) {
    let lab = Lab::start(2);
    let kubeconfig = lab.kubeconfig("system:kube-controller-manager", "", lab.servers()[0].address());
    let flags = "--controllers=nodelifecycle --leader-elect=false";
    let controller = lab.start_controller_manager(&lab.desk, &kubeconfig, &words(flags));
    thread::scope(|scope| {
        for &(name, scenario) in scenarios {
            let lab = &lab;
            scope.spawn(move || stays_ready(lab, name, scenario));
        }
    });
    assert!(controller.is_running() && controller.log().contains("Sending events to api server"));
}

fn stays_ready(lab: &Lab, name: &'static str, scenario: Scenario) {
    let machine = Machine::joined(lab, name);
    let since = Timestamp::now();
    let lapses = ReadinessLog::observe(lab.api(), &[name]);
    let blind_start = scenario(lab, &machine);
    lab.leases.wait_for_renewals(name, 1);
    let gap = lab.leases.longest_gap(name, since);
    eprintln!("{name}: longest gap {gap:.1?} in {:.0?}", since.duration_until(Timestamp::now()).unsigned_abs());
    assert!(gap < Release::under_test().node_grace(), "{name}: {gap:?}");
    // Any kubelet that starts so may post this about itself, if it reaches the API for its Node before its CSINode.
    let is_kubelets_own = |lapse: &Value| {
        let began: Timestamp = lapse["lastTransitionTime"].as_str().unwrap().parse().unwrap();
        lapse["message"] == "CSINode is not yet initialized"
            && blind_start.is_some_and(|start| began.as_second() >= start.as_second())
    };
    let lapses = lapses.unexplained();
    assert!(lapses.iter().all(is_kubelets_own), "{name}: {lapses:?}");
}
