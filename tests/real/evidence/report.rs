use std::thread;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Fault, Lab, Node, Proxy, Signal, binary, secs, wait_for, wait_until};

#[test]
fn report_gives_each_fault_its_verdict_and_names_the_server() {
    let lab = Lab::with_relays(5);
    let [mut worker, mut no_kubelet, mut no_proxy] =
        ["worker", "no-kubelet", "no-proxy"].map(|name| Worker::start(&lab, name));
    thread::scope(|scope| {
        scope.spawn(|| a_stopped_kubelet_sent_nothing(&mut no_kubelet));
        scope.spawn(|| a_stopped_proxy_was_not_running(&mut no_proxy));
        a_quiet_run_has_no_incident(&mut worker);
    });

    use Fault::*;
    // A terminated server goes last, so that nobody waits for it to boot.
    for fault in [WatchStall, SlowStorage, Freeze, PowerOff, TwoOfFive, StorageLoss, Terminate] {
        lab.heal();
        worker.begin_a_new_journal();
        let since = lab.leases.wait_until_due("worker");
        let victims = lab.strike(fault, &worker.proxy.ranking(&lab));
        let verdict = if fault == SlowStorage { "all_slow" } else { "backend_failed" };
        // A check that was under way when the fault struck can see it as a hang.
        let causes = match fault {
            WatchStall => ["stalled", "hung"],
            Terminate => ["shutting_down", "refused"],
            StorageLoss => ["unready", "hung"],
            _ => ["silent", "hung"],
        };
        let incident = worker.incident(verdict, |incident| {
            let failures = incident["failures"].as_array().unwrap();
            let fitting = failures.iter().filter(|failure| causes.iter().any(|cause| failure["cause"] == *cause));
            let named = |address| fitting.clone().any(|failure| failure["backend"] == json!(address));
            victims.iter().all(|victim| named(victim.address())) && !worker.proxy.journal("lease", since).is_empty()
        });
        eprintln!("{fault}: {}", incident["summary"]);
        for victim in &victims {
            assert!(incident["summary"].as_str().unwrap().contains(&victim.address().to_string()), "{incident:#}");
        }
    }
}

fn a_quiet_run_has_no_incident(worker: &mut Worker) {
    // Other labs can starve this one. That is no quiet run, and the raw journal tells when it happened.
    let report = wait_for("a quiet run", secs(120), || {
        worker.begin_a_new_journal();
        worker.lab.leases.wait_for_renewals(&worker.node.name, 3);
        let report = worker.report();
        let records = |kind| worker.proxy.journal(kind, Timestamp::MIN);
        let starved = records("backend").iter().any(|record| record["state"] == "failed")
            || records("lease").iter().any(|record| record["latency_ms"].as_f64() >= Some(1000.0));
        (!starved).then_some(report)
    });
    assert_eq!((&report["incidents"], &report["verdict"]), (&json!([]), &json!("renewals_fine")), "{report:#}");
    assert!(report["summary"].as_str().unwrap().contains("controller manager"));
}

fn a_stopped_kubelet_sent_nothing(worker: &mut Worker) {
    worker.wait_for_a_recorded_renewal();
    worker.node.kubelet().signal(Signal::STOP);
    thread::sleep(secs(18));
    worker.node.kubelet().signal(Signal::CONT);
    let incident = worker.incident("client_silent", |incident| incident["ongoing"] == false);
    assert!(incident["summary"].as_str().unwrap().starts_with("The kubelet sent nothing"), "{incident:#}");
    assert!(worker.verdicts().iter().all(|verdict| verdict != "proxy_not_running"));
    worker.stop();
}

fn a_stopped_proxy_was_not_running(worker: &mut Worker) {
    worker.wait_for_a_recorded_renewal();
    worker.proxy.process().stop();
    wait_until("the journal to age", secs(60), || worker.report()["ends_seconds_ago"].as_f64() > Some(16.0));
    worker.proxy.start_again();
    worker.incident("proxy_not_running", |incident| incident["longest_gap_seconds"].as_f64() > Some(15.0));
    assert!(worker.verdicts().iter().all(|verdict| verdict != "client_silent"));
    worker.stop();
}

/// A real kubelet behind its proxy.
struct Worker<'a> {
    lab: &'a Lab,
    node: Node,
    proxy: Proxy,
}

impl<'a> Worker<'a> {
    fn start(lab: &'a Lab, name: &str) -> Self {
        let node = lab.node(name);
        let proxy = node.start_proxy(&[]);
        node.start_kubelet(&proxy.kubeconfig(), &[]);
        lab.wait_until_ready(name);
        Self { lab, node, proxy }
    }

    /// Faults within half a minute of each other would be one incident.
    fn begin_a_new_journal(&mut self) {
        self.proxy.process().stop();
        std::fs::remove_dir_all(self.node.path(&self.proxy.state_dir).join("journal")).unwrap();
        self.proxy.start_again();
        self.proxy.wait_for_healthy(5);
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
    fn incident(&self, verdict: &str, complete: impl Fn(&Value) -> bool) -> Value {
        let began = std::time::Instant::now();
        wait_for("an incident", secs(60), || {
            let incidents = self.report()["incidents"].take();
            let found =
                incidents.as_array().unwrap().iter().find(|found| found["verdict"] == verdict && complete(found));
            assert!(found.is_some() || began.elapsed() < secs(45), "{}: no {verdict} in {incidents:#}", self.node.name);
            found.cloned()
        })
    }

    fn stop(&self) {
        self.node.kubelet().kill();
        self.proxy.process().stop();
    }
}
