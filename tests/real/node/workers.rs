//! Runs a scenario on a worker that must stay Ready throughout, as judged by a real node controller.

use std::thread;

use jiff::Timestamp;
use serde_json::Value;

use super::machine::Machine;
use super::readiness::ReadinessLog;
use crate::lab::{Lab, Release, words};

/// It starts with a kubelet that is Ready on the direct connection.
pub type Scenario = fn(&Lab, &Machine);

pub fn stays_ready(scenario: Scenario) {
    all_stay_ready(&[("worker", scenario)]);
}

/// Runs the variants of one story side by side, each on a worker of the given name.
pub fn all_stay_ready(variants: &[(&str, Scenario)]) {
    let lab = Lab::start(1);
    let kubeconfig = lab.kubeconfig("system:kube-controller-manager", "", lab.servers()[0].address());
    let flags = "--controllers=nodelifecycle --leader-elect=false";
    let controller = lab.start_controller_manager(&lab.desk, &kubeconfig, &words(flags));
    thread::scope(|scope| {
        for &(name, scenario) in variants {
            let lab = &lab;
            scope.spawn(move || run(lab, name, scenario));
        }
    });
    assert!(controller.is_running() && controller.log().contains("Sending events to api server"));
}

fn run(lab: &Lab, name: &str, scenario: Scenario) {
    let machine = Machine::joined(lab, name);
    let since = Timestamp::now();
    let readiness = ReadinessLog::observe(lab.api(), &[name]);
    scenario(lab, &machine);
    lab.leases.wait_for_renewals(name, 1);
    let gap = lab.leases.longest_gap(name, since);
    eprintln!("{name}: longest gap {gap:.1?} in {:.0?}", since.duration_until(Timestamp::now()).unsigned_abs());
    assert!(gap < Release::under_test().node_grace(), "{name}: {gap:?}");

    // Any kubelet that starts with no API server in reach may post this, if it then gets its Node before its CSINode.
    let is_excused = |lapse: &Value| {
        lapse["message"] == "CSINode is not yet initialized"
            && machine.offline_start.get().is_some_and(|start| {
                let began: Timestamp = lapse["lastTransitionTime"].as_str().unwrap().parse().unwrap();
                began.as_second() >= start.as_second()
            })
    };
    let lapses = readiness.lapses();
    assert!(lapses.iter().all(is_excused), "{name} was not Ready: {lapses:#?}");
}
