//! What the injected sidecar costs a pod, beside the same pod with no label.

use std::thread::sleep;
use std::time::Instant;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::lab::{Layout, PodNode, children_of, secs, wait_for};
use crate::markdown::{numbers, table};
use crate::results::{self, load, median};
use crate::{meter, trial};

const LEADER: &str = "exec kube-scheduler --secure-port=0 --leader-elect-resource-namespace=injected";
const NAMESPACES: [&str; 2] = ["injected", "plain"];

/// The pairs are with the sidecar, and without it.
#[derive(Debug, Serialize, Deserialize)]
pub struct SidecarCosts {
    /// Resident, in MiB.
    pub memory: f64,
    /// From the pod's creation to its container's first line, in seconds.
    pub start: [f64; 2],
    /// Of a dry run, in milliseconds.
    pub creation: [f64; 2],
}

pub fn measure() {
    let cluster = PodNode::start(Layout::of(2));
    cluster.namespace(NAMESPACES[0], json!({"leasegate/inject": "true"}));
    cluster.namespace(NAMESPACES[1], json!({}));
    // With requests, the webhook also reads the namespace's quotas.
    let manifest = |name: &str, script: &str| {
        let mut container = PodNode::container("main", script);
        container["resources"] = json!({"requests": {"cpu": "10m", "memory": "32Mi"}});
        cluster.manifest(name, &[container])
    };
    let in_turns = |rounds: usize, time: &dyn Fn(&str, usize) -> f64| {
        let samples: Vec<_> = (0..rounds).map(|round| NAMESPACES.map(|namespace| time(namespace, round))).collect();
        [0, 1].map(|side| median(samples.iter().map(|pair| pair[side])))
    };
    let creation = in_turns(trial::or(200, 5), &|namespace, _| {
        let began = Instant::now();
        let path = format!("/api/v1/namespaces/{namespace}/pods?dryRun=All");
        let pod = cluster.lab.api().send("POST", &path, &manifest("dry", "true"));
        let took = began.elapsed().as_secs_f64() * 1e3;
        assert_eq!(pod.json()["spec"]["initContainers"].is_array(), namespace == NAMESPACES[0]);
        took
    });
    let start = in_turns(trial::or(15, 1), &|namespace, round| {
        // A kubelet looks at its containers once a second, and each pod must meet that at a moment of its own.
        sleep(secs(2) + secs(1).mul_f64(fastrand::f64()));
        let began = Timestamp::now();
        let pod =
            cluster.create(namespace, &manifest(&format!("pod-{round}"), "trap exit TERM; echo up; sleep 99 & wait"));
        pod.wait_for_phase("Running");
        let first_line: Timestamp = wait_for("its log", secs(30), || pod.log("main").split(' ').next()?.parse().ok());
        pod.delete();
        began.duration_until(first_line).as_secs_f64()
    });

    let leader = cluster.create(NAMESPACES[0], &manifest("leader", LEADER));
    cluster.lab.leases.wait_for_renewals("kube-scheduler", trial::or(15, 2));
    let supervisor = leader.sidecar_pid();
    let memory = meter::pss(&[children_of(supervisor), vec![supervisor]].concat());
    let costs = SidecarCosts { memory, start, creation };
    eprintln!("{costs:.2?}");
    results::save("sidecar", &costs);
}

pub fn figure(of: fn(SidecarCosts) -> f64) -> Option<f64> {
    load("sidecar").map(of)
}

pub fn as_table() -> String {
    let rows = [
        numbers("Memory at rest, MiB", 1, [figure(|costs| costs.memory), Some(0.0)]),
        numbers("The pod's start, s", 2, [figure(|costs| costs.start[0]), figure(|costs| costs.start[1])]),
        numbers(
            "The call that creates it, ms",
            1,
            [figure(|costs| costs.creation[0]), figure(|costs| costs.creation[1])],
        ),
    ];
    table("|With the sidecar|With no label", rows)
}
