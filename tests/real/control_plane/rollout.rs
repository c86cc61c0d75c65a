//! Control-plane hosts are replaced under a real kubelet, as Cluster API does it.

use std::slice;

use jiff::Timestamp;
use serde_json::json;

use super::components::{
    Components, LEADERS, Owners, assert_leadership_held, assert_no_long_gap, grant_rights, wait_for_leaders,
};
use crate::coordinator::fixture::Coordinated;
use crate::failover::{assert_no_relist, assert_unharmed, wait_until_left};
use crate::lab::{FLOATING, Fault, KUBELET_CONF, Lab, Layout, Proxy, Release, Server, secs, wait_until};

const OWNERS: Owners =
    Owners { api_version: "rbac.authorization.k8s.io/v1", kind: "ClusterRole", resource: "clusterroles" };

#[test]
fn the_coordinator_moves_clients_off_a_host_before_it_is_replaced() {
    let cluster = Coordinated::new();
    let Coordinated { lab, proxy, worker, .. } = &cluster;
    let _replicas = cluster.start_in_cluster();
    lab.wait_for_caches();
    worker.start_kubelet(&proxy.kubeconfig(), &[]);
    lab.wait_until_settled(worker);

    let since = lab.leases.wait_until_due("worker");
    let leaving = [proxy.active(lab)];
    cluster.set_cordon(&leaving[0].name, true);
    wait_until_left(lab, proxy, &leaving);
    assert_eq!(proxy.backend(&leaving[0])["state"], "draining");

    let stopped = Timestamp::now();
    lab.retire(&leaving[0]);
    let new = lab.add_server();
    wait_until("the proxy to find the new server", secs(120), || !proxy.backend(&new).is_null());
    lab.leases.wait_for_renewals("worker", 1);
    assert_unharmed(lab, worker, proxy, since, Fault::PowerOff);
    for record in proxy.journal("lease", stopped) {
        let mut attempts = record["attempts"].as_array().unwrap().iter();
        assert!(attempts.all(|attempt| attempt["backend"] != leaving[0].address().to_string()), "{record}");
    }
}

#[test]
fn a_rollout_is_invisible_to_its_clients_and_the_proxy_restarts_from_its_remembered_list() {
    let lab = Layout::of(3).stacked().start();
    let release = Release::under_test();
    grant_rights(&lab);
    lab.register_control_plane();
    let node = lab.node("worker");
    // With no floating address to fall back on, only discovery can lead to the new servers.
    let original = lab.servers()[0].address().to_string();
    node.write(KUBELET_CONF, node.read(KUBELET_CONF).replace(&FLOATING.to_string(), &original));
    let mut proxy = node.start_proxy(&[]);
    proxy.wait_for_healthy(3);
    node.start_kubelet(&proxy.kubeconfig(), &[]);
    lab.wait_until_settled(&node);

    // The leaders are on the host that is likely to go first.
    let mut old = proxy.ranking(&lab);
    let mut hosts = vec![Components::start(&lab, &old[0], &release)];
    let mut led_since = wait_for_leaders(&lab);
    hosts.extend(old[1..].iter().map(|server| Components::start(&lab, server, &release)));
    OWNERS.create(&old[0], "owned");

    let since = lab.leases.wait_until_due("worker");
    while !old.is_empty() {
        let new = lab.add_server();
        hosts.push(Components::start(&lab, &new, &release));
        // No new server can resume a watch from before its own start. In a real rollout, minutes pass here, and the
        // bookmark that comes once a minute brings each watch up to date.
        lab.leases.wait_for_renewals("worker", 7);
        // The worst order: whichever old server the proxy likes best goes next.
        let leaving = proxy.ranking(&lab).into_iter().find(|s| old.iter().any(|o| o.ip == s.ip)).unwrap();
        remove_member(&lab, &leaving, &new);
        assert_leadership_held(&lab, &hosts, led_since);

        lab.retire(&leaving);
        hosts.remove(hosts.iter().position(|host| host.server.ip == leaving.ip).unwrap()).power_off();
        wait_until_left(&lab, &proxy, slice::from_ref(&leaving));
        old.retain(|server| server.ip != leaving.ip);
        led_since = wait_for_leaders(&lab);
    }
    OWNERS.wait_for_collector(&lab.servers()[0]);
    OWNERS.assert_kept(&lab.servers()[0], "owned");
    lab.leases.wait_for_renewals("worker", 1);
    assert_leadership_held(&lab, &hosts, led_since);
    assert_no_long_gap(&lab, "worker", since);
    proxy.assert_no_failed_renewal(since);
    assert_no_relist(&lab, &node, since, "the rollout");

    restarts_from_its_remembered_list(&mut proxy);
    assert!(node.connect(original.parse().unwrap()).is_err(), "the original address still answers");
}

/// Cluster API's steps up to the power-off. Nothing tells the API server to stop.
fn remove_member(lab: &Lab, leaving: &Server, newest: &Server) {
    lab.move_etcd_leader(leaving);
    let cordon = json!({"spec": {"unschedulable": true}});
    assert_eq!(lab.api().send("PATCH", &format!("/api/v1/nodes/{}", leaving.name), &cordon).status, 200);
    lab.leases.wait_until_due("worker");
    lab.move_etcd_leader(newest);
    lab.strike(Fault::MemberRemoval, slice::from_ref(leaving));
    // Longer than a leader has to renew, and than the kubelet's period.
    lab.leases.wait_for_renewals(LEADERS[0], 6);
}

fn restarts_from_its_remembered_list(proxy: &mut Proxy) {
    assert!(proxy.process().stop().success());
    let restart = Timestamp::now();
    proxy.start_again();
    wait_until("a renewal through the restarted proxy", secs(25), || {
        proxy.journal("lease", restart).iter().any(|request| request["method"] == "PUT" && request["status"] == 200)
    });
}
