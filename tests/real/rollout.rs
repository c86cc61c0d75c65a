//! The whole control plane is replaced under a kubelet whose proxy was told of one server only.

use jiff::Timestamp;
use serde_json::json;

use crate::failover::{LONGEST_GAP, assert_no_relist, wait_until_left};
use crate::lab::{FLOATING, Fault, KUBELET_CONF, Lab, secs, wait_until};

#[test]
fn a_rollout_is_invisible_to_a_kubelet_and_the_proxy_restarts_from_its_remembered_list() {
    let lab = Lab::start(3);
    let node = lab.node("worker");
    // With no floating address to fall back on, only discovery can lead to the new servers.
    let original = lab.servers()[0].address().to_string();
    node.write(KUBELET_CONF, node.read(KUBELET_CONF).replace(&FLOATING.to_string(), &original));
    let mut proxy = node.start_proxy(&[]);
    proxy.wait_for_healthy(3);
    node.start_kubelet(&proxy.kubeconfig(), &[]);
    lab.wait_until_settled(&node);

    let mut old = lab.servers();
    lab.register_control_plane();
    let since = lab.leases.wait_until_due("worker");
    while !old.is_empty() {
        lab.add_server();
        if old.len() == 3 {
            // No new server can resume a watch from before its own start. In a real rollout, minutes pass here, and
            // the bookmark that comes once a minute brings each watch up to date.
            lab.leases.wait_for_renewals("worker", 7);
        }
        lab.leases.wait_until_due("worker");
        // The worst order: whichever old server the proxy likes best goes next.
        let leaving = [proxy.ranking(&lab).into_iter().find(|s| old.iter().any(|o| o.ip == s.ip)).unwrap()];
        let cordon = json!({"spec": {"unschedulable": true}});
        assert_eq!(lab.api().send("PATCH", &format!("/api/v1/nodes/{}", leaving[0].name), &cordon).status, 200);
        lab.strike(Fault::StorageLoss, &leaving);
        lab.leases.wait_for_renewals("worker", 1);
        lab.retire(&leaving[0]);
        wait_until_left(&lab, &proxy, &leaving);
        old.retain(|server| server.ip != leaving[0].ip);
    }
    lab.leases.wait_for_renewals("worker", 1);
    let gap = lab.leases.longest_gap("worker", since);
    eprintln!("rollout: the longest lease gap was {gap:.2?}");
    assert!(gap <= LONGEST_GAP, "the rollout left a gap of {gap:?}");
    proxy.assert_no_failed_renewal(since);
    assert_no_relist(&lab, &node, since, "the rollout");

    assert!(proxy.process().stop().success());
    let restart = Timestamp::now();
    proxy.start_again();
    wait_until("a renewal through the restarted proxy", secs(25), || {
        proxy.journal("lease", restart).iter().any(|request| request["method"] == "PUT" && request["status"] == 200)
    });
    assert!(node.connect(original.parse().unwrap()).is_err(), "the original address still answers");
}
