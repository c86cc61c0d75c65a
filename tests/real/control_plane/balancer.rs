//! Every server advertises the load balancer's address, so the cluster seems to have one.

use std::time::Duration;

use jiff::Timestamp;

use crate::failover::assert_no_relist;
use crate::lab::{FLOATING, Fault, Layout, secs, sleep_until, wait_for, wait_until};

#[test]
fn a_kubelet_follows_the_balancer_away_from_a_hidden_server_that_lost_etcd() {
    let lab = Layout::of(2).flags(&[&format!("--advertise-address={}", FLOATING.ip())]).start();
    let servers = lab.servers();
    let node = lab.node("worker");
    let proxy = node.start_proxy(&[]);
    lab.wait_for_caches();
    node.start_kubelet(&proxy.kubeconfig(), &[]);
    lab.wait_until_settled(&node);

    // The fault comes before the next renewal, and the balancer notices while that renewal is waiting.
    lab.leases.wait_for_renewals("worker", 1);
    let status = proxy.status();
    assert_eq!(status["backends"].as_array().unwrap().len(), 1, "{status:#}");
    let last = *lab.leases.renewals("worker").last().unwrap();
    sleep_until(last + secs(9));
    lab.strike(Fault::StorageLoss, &servers);
    let struck = Timestamp::now();
    sleep_until(last + secs(13));
    lab.steer_to(&servers[1]);

    let renewed = wait_for("a renewal", secs(30), || {
        let requests = proxy.journal("lease", last + secs(5));
        let renewal = requests.iter().find(|request| request["method"] == "PUT" && request["status"] == 200)?;
        let began: Timestamp = renewal["time"].as_str()?.parse().ok()?;
        Some(began + Duration::from_secs_f64(renewal["latency_ms"].as_f64()? / 1000.0))
    });
    assert!(renewed > last + secs(13), "the fault missed the renewal");
    proxy.assert_no_failed_renewal(last + secs(5));

    wait_until("the kubelet's five watches to move", secs(20), || {
        let mut watches = lab.requests(struck);
        watches.retain(|request| request.server == servers[1].name && request.verb == "watch" && !request.is_own());
        watches.len() >= 5
    });
    lab.leases.wait_for_renewals("worker", 1);
    assert_no_relist(&lab, &node, struck, "the balancer's move");
}
