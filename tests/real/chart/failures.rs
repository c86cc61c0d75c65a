//! A rollout in which one node fails, and one that has stopped.

use serde_json::json;

use super::fleet::Fleet;
use super::operator::Image;
use crate::lab::{Lab, secs, wait_for, wait_until};

#[test]
fn one_node_that_fails_does_not_hold_up_one_that_joins_later() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good]);
    fleet.install();
    let stuck = crate::node::machine::Machine::new(&lab, &lab.host("stuck"));
    let _port_holder = stuck.in_network(|| std::net::TcpListener::bind("127.0.0.1:7443")).unwrap();
    stuck.run(&["mount", "--make-rshared", "/"]);
    stuck.boot(&lab);
    wait_until("its failure", secs(200), || {
        std::thread::sleep(secs(2));
        fleet.operator.status()["problems"].to_string().contains("failed on stuck")
    });

    Fleet::start_worker(&lab, "later");
    fleet.operator.wait_for_nodes("protected", |node| (node["state"] == "protected") != (node["name"] == "stuck"));
    assert_eq!(fleet.operator.status()["stopped_rollouts"], json!([]));
}

#[test]
fn a_node_that_joins_a_stopped_rollout_gets_the_last_release_that_worked() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good, Image::Bad]);
    let operator = &fleet.operator;
    fleet.install();
    // Twice, since what the second upgrade replaces has never worked.
    operator.helm("upgrade leasegate CHART --reuse-values --set image.tag=missing");
    operator.helm("upgrade leasegate CHART --reuse-values --set image.tag=bad,rollout.installTimeout=25");
    wait_for("the rollout to stop", secs(300), || operator.stopped_rollout());

    let later = Fleet::start_worker(&lab, "later");
    operator.wait_for_image(Image::Good);
    assert!(later.kubelet_is_proxied());
    operator.wait_for_rollout("leasegate-fallback", 0);
    // Its installer still waits, and gives the report meanwhile.
    assert_eq!(operator.json("report --fleet")["unanswered"], json!([]));
}
