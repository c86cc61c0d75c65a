//! The verdict that `report` gives for each real fault.

use std::thread::sleep;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Fault, Lab, Node, Proxy, Signal, binary, secs, wait_for, wait_until};

const NODE: &str = "worker";

// A check that is under way when a fault strikes can see it as a hang, so most faults allow that cause too.

#[test]
fn a_watch_stall_is_a_stalled_backend() {
    assert_verdict(&Lab::with_relays(3), Fault::WatchStall, "backend_failed", &["stalled", "hung"]);
}

#[test]
fn a_freeze_is_a_silent_backend() {
    assert_verdict(&Lab::start(2), Fault::Freeze, "backend_failed", &["silent", "hung"]);
}

#[test]
fn a_power_off_is_a_silent_backend() {
    assert_verdict(&Lab::start(2), Fault::PowerOff, "backend_failed", &["silent", "hung"]);
}

#[test]
fn two_power_offs_are_one_incident_that_names_both_servers() {
    assert_verdict(&Lab::start(5), Fault::TwoOfFive, "backend_failed", &["silent", "hung"]);
}

#[test]
fn a_storage_loss_is_an_unready_backend() {
    assert_verdict(&Lab::start(2), Fault::StorageLoss, "backend_failed", &["unready", "hung"]);
}

#[test]
fn a_terminated_server_is_a_backend_that_shuts_down() {
    assert_verdict(&Lab::start(2), Fault::Terminate, "backend_failed", &["shutting_down", "refused"]);
}

#[test]
fn slow_storage_makes_all_backends_slow() {
    assert_verdict(&Lab::with_relays(2), Fault::SlowStorage, "all_slow", &[]);
}

/// Strikes the server in use. The incident must name each victim, with one of `causes`.
fn assert_verdict(lab: &Lab, fault: Fault, verdict: &str, causes: &[&str]) {
    let mut worker = Worker::start(lab);
    worker.begin_a_new_journal();
    let since = lab.leases.wait_until_due(NODE);
    let victims = lab.strike(fault, &worker.proxy.ranking(lab));
    let incident = worker.wait_for_incident(verdict, |incident| {
        let failures = incident["failures"].as_array().unwrap();
        let fitting = failures.iter().filter(|failure| causes.iter().any(|cause| failure["cause"] == *cause));
        let is_named = |address| fitting.clone().any(|failure| failure["backend"] == json!(address));
        victims.iter().all(|victim| is_named(victim.address())) && !worker.proxy.journal("lease", since).is_empty()
    });
    eprintln!("{fault}: {}", incident["summary"]);
    for victim in &victims {
        assert!(incident["summary"].as_str().unwrap().contains(&victim.address().to_string()), "{incident:#}");
    }
}

#[test]
fn a_quiet_run_has_no_incident() {
    let lab = Lab::start(2);
    let mut worker = Worker::start(&lab);
    // A busy machine can starve the lab, and then there is a real incident to report. Such a run is repeated.
    let report = wait_for("a quiet run", secs(180), || {
        worker.begin_a_new_journal();
        lab.leases.wait_for_renewals(NODE, 3);
        let report = worker.report();
        let records = |kind| worker.proxy.journal(kind, Timestamp::MIN);
        let starved = records("backend").iter().any(|record| record["state"] == "failed")
            || records("lease").iter().any(|record| record["latency_ms"].as_f64() >= Some(1000.0));
        (!starved).then_some(report)
    });
    assert!(report["incidents"] == json!([]) && report["verdict"] == "renewals_fine", "{report:#}");
    assert!(report["summary"].as_str().unwrap().contains("controller manager"));
}

#[test]
fn a_stopped_kubelet_sent_nothing() {
    let lab = Lab::start(1);
    let worker = Worker::start(&lab);
    worker.wait_for_a_recorded_renewal();
    worker.node.kubelet().signal(Signal::STOP);
    sleep(secs(20));
    worker.node.kubelet().signal(Signal::CONT);
    let incident = worker.wait_for_incident("client_silent", |incident| incident["ongoing"] == false);
    assert!(incident["summary"].as_str().unwrap().starts_with("The kubelet sent nothing"), "{incident:#}");
    assert!(worker.verdicts().iter().all(|verdict| verdict != "proxy_not_running"));
}

#[test]
fn a_stopped_proxy_was_not_running() {
    let lab = Lab::start(1);
    let mut worker = Worker::start(&lab);
    worker.wait_for_a_recorded_renewal();
    worker.proxy.process().stop();
    sleep(secs(20));
    assert!(worker.report()["ends_seconds_ago"].as_f64() > Some(15.0));
    worker.proxy.start_again();
    worker.wait_for_incident("proxy_not_running", |incident| incident["longest_gap_seconds"].as_f64() > Some(15.0));
    assert!(worker.verdicts().iter().all(|verdict| verdict != "client_silent"));
}

/// A real kubelet behind its proxy.
struct Worker<'a> {
    lab: &'a Lab,
    node: Node,
    proxy: Proxy,
}

impl<'a> Worker<'a> {
    fn start(lab: &'a Lab) -> Self {
        let (node, proxy) = lab.proxied_node(NODE);
        Self { lab, node, proxy }
    }

    /// A slow request during the kubelet's start would otherwise join the next incident.
    fn begin_a_new_journal(&mut self) {
        self.proxy.process().stop();
        std::fs::remove_dir_all(self.node.path(&self.proxy.state_dir).join("journal")).unwrap();
        self.proxy.start_again();
        self.proxy.wait_for_healthy(self.lab.servers().len());
    }

    fn wait_for_a_recorded_renewal(&self) {
        wait_until("a renewal in the journal", secs(40), || self.report()["renewals"] != 0);
    }

    fn report(&self) -> Value {
        serde_json::from_str(&self.node.run(&[binary(), "report", "--json", "--state-dir", &self.proxy.state_dir]))
            .unwrap()
    }

    fn verdicts(&self) -> Vec<Value> {
        self.report()["incidents"].as_array().unwrap().iter().map(|incident| incident["verdict"].clone()).collect()
    }

    #[track_caller]
    fn wait_for_incident(&self, verdict: &str, is_complete: impl Fn(&Value) -> bool) -> Value {
        let began = Instant::now();
        loop {
            let incidents = self.report()["incidents"].take();
            let mut all = incidents.as_array().unwrap().iter();
            if let Some(found) = all.find(|incident| incident["verdict"] == verdict && is_complete(incident)) {
                return found.clone();
            }
            assert!(began.elapsed() < secs(60), "no {verdict} in {incidents:#}");
            sleep(secs(1));
        }
    }
}
