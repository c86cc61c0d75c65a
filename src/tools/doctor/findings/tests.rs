use super::*;
use crate::tools::doctor::facts::{LeaseFacts, NodeFacts, Pause, ServerFacts};

fn fresh(name: &str, host: &str, duration_seconds: f64) -> LeaseFacts {
    let namespace = "kube-system".into();
    let name = name.into();
    let host = Some(host.into());
    LeaseFacts {
        namespace,
        name,
        host,
        duration_seconds,
        renewed: true,
        held_seconds: Some(1e4),
        ..LeaseFacts::default()
    }
}

fn stop(lease: &mut LeaseFacts, age_seconds: f64) {
    *lease = LeaseFacts { renewed: false, age_seconds, stamp_age_seconds: age_seconds, ..lease.clone() };
}

/// Servers 192.0.2.1 and up, an entry, a manager on cp-1, and the node `w`.
fn healthy(servers: u8) -> Facts {
    let server = |number| ServerFacts {
        entry: number > servers,
        version: Some("v1.34.3".into()),
        ready: Some(true),
        storage_ms: Some(3.0),
        ..ServerFacts::new(std::net::SocketAddr::from(([192, 0, 2, number], 6443)).into())
    };
    let lease = Some(fresh("w", "w", 40.0));
    Facts {
        watched_seconds: 11.0,
        servers: (1..=servers + 1).map(server).collect(),
        server_leases: (1..=servers).map(|number| fresh("apiserver", &format!("cp-{number}"), 3600.0)).collect(),
        nodes: vec![NodeFacts {
            name: "w".into(),
            control_plane: false,
            ready: Some("True".into()),
            was_unknown: false,
            message: None,
            lease,
        }],
        leaders: vec![fresh("kube-controller-manager", "cp-1", 15.0)],
        unread: Vec::new(),
        notices: Default::default(),
        workloads: Vec::new(),
    }
}

fn cut_off(facts: &mut Facts, index: usize) {
    let old = &facts.servers[index];
    facts.servers[index] = ServerFacts {
        entry: old.entry,
        unreachable: Some("no answer".into()),
        ..ServerFacts::new(old.address.clone())
    };
}

fn power_off(facts: &mut Facts, index: usize) {
    cut_off(facts, index);
    stop(&mut facts.server_leases[index], 30.0);
}

fn node_lease(facts: &mut Facts) -> &mut LeaseFacts {
    facts.nodes[0].lease.as_mut().unwrap()
}

/// Each expectation is a kind and a part of its message.
#[track_caller]
fn expect(facts: &Facts, expected: &[(&str, &str)]) {
    let found = diagnose(facts, Duration::from_secs(50));
    let agrees = |(finding, (kind, words)): (&DoctorFinding, &(&str, &str))| {
        finding.kind == *kind && finding.message.contains(words)
    };
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(agrees), "{found:#?}");
}

#[test]
fn a_healthy_cluster_has_no_finding_even_with_an_abandoned_operators_lease() {
    let mut facts = healthy(3);
    facts.leaders.push(fresh("some-operator", "pod", 15.0));
    stop(&mut facts.leaders[1], 1e6);
    expect(&facts, &[]);
}

#[test]
fn each_failing_server_gets_the_one_finding_that_explains_it() {
    let mut facts = healthy(5);
    facts.servers[0].stalled = vec!["leases"];
    facts.servers[0].cache_lag_ms = Some(200e3);
    facts.servers[1].storage_ms = None;
    facts.servers[1].storage_error = Some("no answer".into());
    stop(&mut facts.server_leases[1], 30.0);
    facts.servers[2].storage_ms = Some(2500.0);
    facts.servers[4].denied = Some("Unauthorized".into());
    for (index, check) in [(1, "etcd"), (2, "etcd"), (3, "shutdown")] {
        facts.servers[index].ready = Some(false);
        facts.servers[index].failing_checks = vec![check.into()];
    }
    let expected = [
        ("watches_stalled", "192.0.2.1:6443 has stalled watches: its cache of leases is 3 minutes"),
        ("storage_lost", "192.0.2.2:6443 answers, but cannot read from etcd (failing checks: etcd)"),
        ("storage_slow", "192.0.2.3:6443 takes 2500 ms"),
        ("server_unready", "192.0.2.4:6443 says that it is not ready (failing checks: shutdown)"),
        ("server_denies", "192.0.2.5:6443"),
    ];
    expect(&facts, &expected);
}

#[test]
fn lost_servers_are_counted_against_quorum() {
    let mut facts = healthy(5);
    let mut expected = Vec::new();
    for (index, words) in
        ["1 of 5 API servers is gone; if", "2 of 5 API servers are gone, and one more loses", "quorum is lost"]
            .iter()
            .enumerate()
    {
        power_off(&mut facts, index);
        expected.truncate(index);
        expected.extend([("server_unreachable", ""), ("servers_gone", *words)]);
        expect(&facts, &expected);
    }
}

#[test]
fn servers_behind_a_firewall_are_not_called_gone() {
    let mut facts = healthy(2);
    for index in 0..2 {
        cut_off(&mut facts, index);
    }
    expect(&facts, &[("server_hidden", "192.0.2.1"), ("server_hidden", "192.0.2.2")]);
    facts.server_leases.clear();
    expect(&facts, &[("server_hidden", "192.0.2.1"), ("server_hidden", "192.0.2.2")]);
}

#[test]
fn a_dead_entry_is_not_counted_as_a_server() {
    let mut facts = healthy(3);
    cut_off(&mut facts, 3);
    expect(&facts, &[("entry_failing", "192.0.2.4:6443 cannot be reached")]);
}

#[test]
fn a_server_known_only_by_its_lease_is_missed_unless_its_node_was_removed() {
    let mut facts = healthy(3);
    power_off(&mut facts, 0);
    facts.servers.remove(0);
    expect(&facts, &[("servers_gone", "1 of 3"), ("server_vanished", "on cp-1")]);
    facts.nodes[0].control_plane = true;
    expect(&facts, &[]);
}

#[test]
fn differing_versions_are_a_warning() {
    let mut facts = healthy(2);
    facts.servers[1].version = Some("v1.35.0".into());
    expect(&facts, &[("versions_differ", "v1.34.3, v1.35.0")]);
}

#[test]
fn a_stale_ready_node_is_blamed_on_the_controller_only_once_that_has_had_time() {
    let mut facts = healthy(3);
    stop(node_lease(&mut facts), 55.0);
    expect(&facts, &[("lease_late", "55 s")]);
    stop(node_lease(&mut facts), 3600.0);
    expect(&facts, &[("ready_but_stale", "60 minutes stale, so the node controller on cp-1 is not acting")]);
    facts.leaders[0].held_seconds = Some(20.0);
    expect(&facts, &[("lease_late", "")]);
    stop(&mut facts.leaders[0], 300.0);
    expect(&facts, &[("no_leader", "5 minutes ago, by cp-1"), ("ready_but_stale", "no node controller")]);
}

#[test]
fn a_not_ready_node_is_told_apart_by_its_lease() {
    let mut facts = healthy(3);
    facts.nodes[0].ready = Some("Unknown".into());
    expect(&facts, &[("not_ready_but_renewing", "Node w is NotReady though it renews")]);
    node_lease(&mut facts).first_age_seconds = 600.0;
    expect(&facts, &[("node_not_ready", "only just")]);
    stop(node_lease(&mut facts), 600.0);
    expect(&facts, &[("node_down", "10 minutes")]);
    facts.nodes[0].ready = Some("False".into());
    facts.nodes[0].message = Some("no network plugin".into());
    expect(&facts, &[("node_not_ready", "own report: no network plugin")]);
}

#[test]
fn a_node_whose_kubelet_has_just_overwritten_the_wrong_verdict_is_still_found() {
    let mut facts = healthy(3);
    facts.nodes[0].was_unknown = true;
    expect(&facts, &[("not_ready_but_renewing", "seconds ago")]);
    node_lease(&mut facts).first_age_seconds = 600.0;
    expect(&facts, &[]);
}

#[test]
fn a_server_that_renews_a_little_late_has_not_vanished() {
    let mut facts = healthy(3);
    stop(&mut facts.server_leases[0], 12.0);
    expect(&facts, &[]);
}

#[test]
fn a_wrong_clock_makes_no_finding() {
    let mut facts = healthy(3);
    node_lease(&mut facts).stamp_age_seconds = 3600.0;
    facts.leaders[0].stamp_age_seconds = 3600.0;
    expect(&facts, &[]);
    // Nor when its turn to renew did not fall in the time watched.
    node_lease(&mut facts).renewed = false;
    facts.watched_seconds = 5.0;
    expect(&facts, &[]);
}

#[test]
fn what_could_not_be_read_is_never_called_healthy() {
    let mut facts = healthy(1);
    facts.unread.push(("the Nodes", "forbidden".into()));
    facts.servers[0].cache_error = Some("no answer".into());
    expect(&facts, &[("incomplete", "watch cache"), ("incomplete", "the Nodes")]);
}

fn lose_storage(facts: &mut Facts, index: usize) {
    facts.servers[index].storage_ms = None;
    facts.servers[index].storage_error = Some("no answer".into());
}

fn pause(facts: &mut Facts, index: usize, start_seconds: f64, seconds: f64, ended: bool) {
    facts.servers[index].storage_pause = Some(Pause { start_seconds, seconds, ended, server_answered: true });
}

#[test]
fn quorum_is_lost_only_when_no_server_that_answers_can_read() {
    let mut facts = healthy(3);
    for index in 0..2 {
        lose_storage(&mut facts, index);
    }
    expect(&facts, &[("storage_lost", ""), ("storage_lost", "")]);
    power_off(&mut facts, 2);
    let kinds = ["quorum_lost", "storage_lost", "storage_lost", "server_unreachable", "servers_gone"];
    expect(&facts, &kinds.map(|kind| (kind, "")));

    let mut lone = healthy(1);
    lose_storage(&mut lone, 0);
    expect(&lone, &[("storage_lost", "")]);
}

#[test]
fn a_pause_on_all_servers_is_an_election_or_a_lost_quorum_by_its_length() {
    for (seconds, ended, expected) in [
        (1.4, true, ("etcd_election", "for 1 s just now")),
        (7.0, true, ("quorum_lost", "It is back")),
        (9.0, false, ("quorum_lost", "for 9 s so far")),
    ] {
        let mut facts = healthy(3);
        // The leader's host, which answers nothing from then on.
        facts.servers[0].storage_pause =
            Some(Pause { start_seconds: 3.0, seconds: 9.0, ended: false, server_answered: false });
        for index in 1..3 {
            pause(&mut facts, index, 3.0, seconds, ended);
        }
        expect(&facts, &[expected]);
    }
}

#[test]
fn pauses_that_are_not_shared_or_not_etcds_are_no_election() {
    let mut facts = healthy(3);
    for index in 0..3 {
        pause(&mut facts, index, 2.0 * index as f64, 1.5, true);
    }
    expect(&facts, &[]);
    for index in 0..3 {
        pause(&mut facts, index, 2.0, 1.5, true);
    }
    for server in &mut facts.servers {
        server.storage_ms = Some(1400.0);
    }
    assert!(diagnose(&facts, Duration::from_secs(50)).iter().all(|finding| finding.subject != "cluster"));

    // The doctor's own link drops for a moment.
    let mut facts = healthy(3);
    let outage = Pause { start_seconds: 2.0, seconds: 1.5, ended: true, server_answered: false };
    for server in &mut facts.servers {
        server.storage_pause = Some(outage);
    }
    expect(&facts, &[]);
}
