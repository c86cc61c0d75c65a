//! A real kubelet while the server under it fails.

use std::thread::sleep;

use jiff::Timestamp;

use crate::lab::{Fault, Lab, Node, Proxy, Server, secs, wait_until};
use crate::node::renewals::LONGEST_GAP;

#[test]
fn a_kubelet_renews_on_time_while_its_server_is_terminated() {
    renews_on_time_through(Fault::Terminate, 2);
}

#[test]
fn a_kubelet_renews_on_time_while_two_servers_of_five_are_powered_off() {
    renews_on_time_through(Fault::TwoOfFive, 5);
}

#[test]
fn a_kubelet_renews_on_time_while_its_server_is_frozen() {
    renews_on_time_through(Fault::Freeze, 2);
}

fn renews_on_time_through(fault: Fault, servers: usize) {
    let lab = Lab::start(servers);
    let (node, proxy) = lab.proxied_node("worker");

    let since = lab.leases.wait_until_due("worker");
    let victims = lab.strike(fault, &proxy.ranking(&lab));
    lab.leases.wait_for_renewals("worker", 2);
    wait_until_left(&lab, &proxy, &victims);
    assert_unharmed(&lab, &node, &proxy, since, fault);
}

#[test]
fn storage_loss_stalls_a_direct_kubelet_for_over_100_seconds_and_a_proxied_one_not_at_all() {
    let lab = Lab::start(3);
    let (node, proxy) = lab.proxied_node("proxied");
    let victim = [proxy.active(&lab)];
    lab.float_to(&victim[0]);
    lab.direct_node("direct");

    let since = lab.leases.wait_until_due("proxied");
    lab.strike(Fault::StorageLoss, &victim);
    wait_until_left(&lab, &proxy, &victim);
    wait_until("the direct kubelet to stall", secs(115), || lab.leases.longest_gap("direct", since) > secs(101));
    assert_unharmed(&lab, &node, &proxy, since, Fault::StorageLoss);
}

#[test]
fn under_slow_storage_every_renewal_succeeds_and_no_watch_moves() {
    let lab = Lab::with_relays(3);
    let (node, proxy) = lab.proxied_node("worker");

    let since = lab.leases.wait_until_due("worker");
    lab.strike(Fault::SlowStorage, &[]);
    lab.leases.wait_for_renewals("worker", 3);

    proxy.assert_no_failed_renewal(since);
    let renewals = proxy.journal("lease", since);
    assert!(renewals[1]["latency_ms"].as_f64().unwrap() >= 2500.0, "storage was not slow: {renewals:#?}");
    let mut watches = lab.requests(since);
    watches.retain(|request| request.user == node.user() && request.verb == "watch" && !request.is_own());
    assert!(watches.is_empty(), "watches were opened again: {watches:#?}");
}

#[test]
fn a_blackout_of_the_node_causes_no_relist() {
    let lab = Lab::start(2);
    let (node, _proxy) = lab.proxied_node("worker");

    let since = lab.leases.wait_until_due("worker");
    node.black_out();
    sleep(secs(5));
    node.restore_link();
    lab.leases.wait_for_renewals("worker", 1);
    assert_no_relist(&lab, &node, since, "a blackout");
}

#[test]
fn a_total_outage_gets_clear_errors_and_causes_no_relist() {
    let lab = Lab::start(3);
    let (node, proxy) = lab.proxied_node("worker");
    let api = proxy.api(Some(&node.identity));
    let lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/worker";
    lab.leases.wait_until_seen("worker", secs(30));

    // To callers this is a dead process. It keeps its watch cache, so a direct kubelet would not relist either.
    let since = Timestamp::now();
    for server in lab.servers() {
        server.nft("add rule inet faults input tcp dport 6443 reject with tcp reset");
    }
    while Timestamp::now() < since + secs(11) {
        let refusal = api.get(lease);
        // 504 would mean that it waited for a deadline.
        assert!([502, 503].contains(&refusal.status), "{refusal:?}");
        assert_eq!(refusal.json()["kind"], "Status");
        assert!(refusal.json()["message"].as_str().unwrap().contains("10.77."), "it names no server: {refusal:?}");
        sleep(secs(1));
    }
    let last_choice = proxy.ranking(&lab).pop().unwrap();
    // It then has two addresses, and either may be found first.
    lab.float_to(&last_choice);
    last_choice.restore_link();
    assert_eq!(api.get(lease).status, 200, "the first request after the outage failed");
    // Reflectors back off for longer the longer they have been refused.
    wait_until("the watches to resume", secs(90), || proxy.watches_on(&lab, &last_choice) >= 5);
    assert_no_relist(&lab, &node, since, "an outage");
}

#[track_caller]
pub fn assert_unharmed(lab: &Lab, node: &Node, proxy: &Proxy, since: Timestamp, fault: Fault) {
    let gap = lab.leases.longest_gap(&node.name, since);
    eprintln!("{fault}: the longest lease gap was {gap:.2?}");
    assert!(gap <= LONGEST_GAP, "{fault} left a gap of {gap:?}");
    proxy.assert_no_failed_renewal(since);
    assert_no_relist(lab, node, since, &fault.to_string());
}

#[track_caller]
pub fn assert_no_relist(lab: &Lab, node: &Node, since: Timestamp, cause: &str) {
    let lists = lab.lists(&node.user(), since);
    assert!(lists.is_empty(), "{cause} made the kubelet list again: {lists:#?}");
}

/// Waits until new requests and all of the kubelet's five watches are with other servers.
#[track_caller]
pub fn wait_until_left(lab: &Lab, proxy: &Proxy, victims: &[Server]) {
    wait_until("the watches to move", secs(60), || {
        let watches = |server: &Server| proxy.watches_on(lab, server);
        victims.iter().all(|victim| watches(victim) == 0 && proxy.active(lab).ip != victim.ip)
            && lab.sound_servers().iter().map(watches).sum::<u64>() >= 5
    });
}
