//! Stacked etcd loses its leader, or its quorum.

use std::slice;
use std::thread;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::components::{Components, LEADERS, assert_leadership_held, grant_rights, wait_for_leaders};
use super::renewer::Renewer;
use crate::lab::{Fault, Lab, Layout, Release, Server, binary, secs, sleep_until, wait_for};

/// A write that etcd dropped waits 7 s for its timeout, most of which is left when the election ends.
const LONGEST_LAG: SignedDuration = SignedDuration::from_secs(4);
/// Longer than a write that was under way takes to finish, and shorter than any election.
const NO_LEADER_YET: Duration = Duration::from_millis(700);
const WITHOUT_QUORUM: Duration = secs(15);

#[test]
fn renewals_and_leadership_survive_the_power_off_of_etcds_leader() {
    let lab = Layout::of(3).stacked().start();
    grant_rights(&lab);
    // One proxy uses the victim. The others prefer the server on their own host, which survives.
    let on_victim = Renewer::start(&lab, &lab.host("worker"));
    let ranking = on_victim.proxy.ranking(&lab);
    let survivor = &ranking[1];
    let components = Components::start(&lab, survivor, &Release::under_test());
    for proxy in &components.proxies {
        proxy.wait_for_healthy(3);
    }
    let since = wait_for_leaders(&lab);
    let on_survivor = Renewer::start(&lab, survivor);

    lab.prepare(Fault::LeaderPowerOff, &ranking);
    lab.strike(Fault::LeaderPowerOff, &ranking);
    let struck = Timestamp::now();
    let readable = lab.wait_for_storage();
    for renewer in [&on_victim, &on_survivor] {
        let lag = renewer.first_renewal_after(struck + NO_LEADER_YET).duration_since(readable);
        assert!(lag <= LONGEST_LAG, "{} renewed {lag:?} after etcd had a leader again", renewer.node.name);
    }

    // Longer than a leader has to renew.
    lab.leases.wait_for_renewals(LEADERS[0], 6);
    assert_leadership_held(&lab, slice::from_ref(&components), since);
}

#[test]
fn the_doctor_and_the_report_name_an_election() {
    let lab = Layout::of(3).stacked().start();
    let renewer = Renewer::start(&lab, &lab.host("worker"));
    let ranking = renewer.proxy.ranking(&lab);
    lab.prepare(Fault::LeaderPowerOff, &ranking);

    // The doctor sees only an election that happens while it runs.
    let findings = thread::scope(|scope| {
        let doctor = scope.spawn(|| examine(&lab, &ranking[1]));
        thread::sleep(secs(3));
        // A busy machine may have brought about an election of its own meanwhile.
        lab.prepare(Fault::LeaderPowerOff, &ranking);
        lab.strike(Fault::LeaderPowerOff, &ranking);
        doctor.join().unwrap()
    });
    assert!(findings.contains(&"etcd_election".into()) && !findings.contains(&"quorum_lost".into()), "{findings:?}");
    let incident = wait_for_incident(&renewer, "etcd_election");
    let victim = ranking[0].address().to_string();
    assert!(incident["backends"].as_array().unwrap().contains(&victim.into()), "{incident:#}");
}

#[test]
fn a_lost_quorum_brings_no_flood_and_is_named() {
    let lab = Layout::of(3).stacked().start();
    let renewer = Renewer::start(&lab, &lab.host("worker"));
    lab.strike(Fault::QuorumLoss, &[]);
    let start = Timestamp::now();
    let end = start + WITHOUT_QUORUM;
    let findings = examine(&lab, &lab.servers()[0]);
    sleep_until(end);
    lab.restore_quorum();

    let mut attempts = lab.requests(start);
    attempts.retain(|request| request.user == renewer.node.user() && !request.is_own() && request.time < end);
    let requests = renewer.requests_between(start, end);
    eprintln!("without quorum, {requests} requests made {} attempts", attempts.len());
    assert!(!attempts.is_empty() && attempts.len() <= requests + WITHOUT_QUORUM.as_secs() as usize, "{attempts:#?}");
    assert!(renewer.first_renewal_after(start + NO_LEADER_YET) > end, "a renewal succeeded without quorum");

    assert!(findings.contains(&"quorum_lost".into()), "{findings:?}");
    wait_for_incident(&renewer, "quorum_lost");
}

/// The kinds of the doctor's findings.
fn examine(lab: &Lab, entry: &Server) -> Vec<Value> {
    let kubeconfig = lab.kubeconfig("doctor", "system:masters", entry.address());
    let output = lab.desk.output(&[binary(), "doctor", "--json", "--kubeconfig", &kubeconfig]);
    let examination: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let findings = examination["findings"].as_array().unwrap();
    for finding in findings {
        eprintln!("doctor: {}: {}", finding["kind"], finding["message"]);
    }
    findings.iter().map(|finding| finding["kind"].clone()).collect()
}

#[track_caller]
fn wait_for_incident(renewer: &Renewer, verdict: &str) -> Value {
    let find = || {
        let report = renewer.node.run(&[binary(), "report", "--json", "--state-dir", &renewer.proxy.state_dir]);
        let report: Value = serde_json::from_str(&report).unwrap();
        report["incidents"].as_array().unwrap().iter().find(|incident| incident["verdict"] == verdict).cloned()
    };
    let incident = wait_for(&format!("the report to say {verdict}"), secs(20), find);
    eprintln!("report: {}", incident["summary"]);
    incident
}
