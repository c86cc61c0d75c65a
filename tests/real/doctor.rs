//! `leasegate doctor` against a real control plane, sound and broken.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::lab::*;

const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const SERVER_KINDS: [&str; 7] = [
    "server_unreachable",
    "server_hidden",
    "server_unready",
    "server_denies",
    "storage_lost",
    "storage_slow",
    "watches_stalled",
];

#[test]
fn the_doctor_names_each_fault_and_finds_nothing_on_a_sound_cluster() {
    let lab = Lab::with_relays(5);
    let start = Timestamp::now();
    let servers = lab.servers();
    lab.register_control_plane();
    // A leader whose node controller does nothing, as a stuck one would.
    let manager = lab.kubeconfig("system:kube-controller-manager", "", servers[0].address());
    lab.start_controller_manager(&servers[0], &manager, &["--controllers=ttl"]);
    let kubeconfig = lab.kubeconfig("system:node:worker", "system:nodes", servers[0].address());
    let kubelet = lab.node("worker").start_kubelet(&kubeconfig, &[]);
    let _skewed = [node_with_clock(&lab, "behind", -3600), node_with_clock(&lab, "ahead", 3600)];
    lab.wait_until_ready("worker");
    lab.leases.wait_for_renewals("kube-controller-manager", 1);

    let sound = Diagnosis::of(&lab);
    assert_eq!((sound.exit, &sound.json["findings"]), (0, &json!([])));
    assert_eq!(sound.json["servers"].as_array().unwrap().len(), 6, "five and the floating address");
    assert_eq!(sound.json["leaders"][0]["host"], "cp-1");

    kubelet.kill();
    let killed = Instant::now();
    lab.strike(Fault::WatchStall, &servers[1..]);
    lab.strike(Fault::StorageLoss, &servers[3..]);
    lab.strike(Fault::Freeze, &servers[4..]);
    let (mixed, table) = std::thread::scope(|scope| {
        let table = scope.spawn(|| lab.desk.output(&[binary(), "doctor", "--kubeconfig", &lab.admin_kubeconfig()]));
        (Diagnosis::of(&lab), String::from_utf8(table.join().unwrap().stdout).unwrap())
    });
    println!("{table}");
    mixed.assert_blames(&[
        ("watches_stalled", &servers[1]),
        ("storage_lost", &servers[3]),
        ("server_unreachable", &servers[4]),
    ]);
    assert!(table.contains("STALLED") && table.contains("(cp-2) has stalled watches"));

    // The kubeconfig's address goes down with them, and moves 5 s into the diagnosis.
    servers.iter().for_each(|server| lab.lift(server));
    lab.float_to(&servers[4]);
    lab.strike(Fault::TwoOfFive, &servers[3..]);
    let gone = [("server_unreachable", &servers[3]), ("server_unreachable", &servers[4])];
    Diagnosis::of(&lab).assert_blames(&gone);

    let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    assert_eq!(lab.api().send("PATCH", "/api/v1/nodes/behind/status", &unknown).status, 200);
    wait_until("the dead to leave the list, and the worker's Lease to go stale", secs(120), || {
        let listed = lab.api().get("/api/v1/namespaces/default/endpoints/kubernetes").json();
        killed.elapsed() > secs(60) && listed["subsets"][0]["addresses"].as_array().is_some_and(|all| all.len() == 3)
    });
    // A real kubelet soon overwrites the node controller's verdict, as this does.
    assert_eq!(lab.api().send("PATCH", "/api/v1/nodes/ahead/status", &unknown).status, 200);
    let api = lab.api();
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let _repair = Background::after(secs(6), move || drop(api.send("PATCH", "/api/v1/nodes/ahead/status", &ready)));
    let later = Diagnosis::of(&lab);
    later.assert_blames(&gone);
    later.assert_finding(
        "servers_gone",
        "cluster",
        "2 of 5 API servers are gone, and one more loses quorum if etcd is stacked",
    );
    later.assert_finding("ready_but_stale", "worker", "the node controller on cp-1 is not acting");
    later.assert_finding("not_ready_but_renewing", "behind", "NotReady though it renews");
    later.assert_finding("not_ready_but_renewing", "ahead", "though it renews");
    assert_eq!(later.findings().count(), 6, "{:#}", later.json);

    lab.float_to(&servers[0]);
    lab.strike(Fault::Terminate, &servers[2..]);
    wait_until("cp-3 to stop listening", secs(30), || lab.desk.connect(servers[2].address()).is_err());
    lab.strike(Fault::SlowStorage, &servers);
    let slow = [("storage_slow", &servers[0]), ("storage_slow", &servers[1]), ("server_unreachable", &servers[2])];
    Diagnosis::of(&lab).assert_blames(&[&slow[..], &gone].concat());

    let asked: Vec<_> = lab.requests(start).into_iter().filter(|request| request.user == "doctor").collect();
    assert!(!asked.is_empty() && asked.iter().all(|request| ["get", "list"].contains(&&*request.verb)), "{asked:#?}");
}

struct Diagnosis {
    exit: i32,
    json: Value,
}

impl Diagnosis {
    fn of(lab: &Lab) -> Diagnosis {
        let kubeconfig = lab.kubeconfig("doctor", "system:masters", FLOATING);
        let start = Instant::now();
        let output = lab.desk.output(&[binary(), "doctor", "--json", "--kubeconfig", &kubeconfig]);
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        println!("the doctor took {:.1?}", start.elapsed());
        assert!(start.elapsed() < secs(25), "a server that hangs must not hold it up");
        let diagnosis = Diagnosis { exit: output.status.code().unwrap(), json };
        diagnosis.findings().for_each(|finding| println!("  {}: {}", finding["kind"], finding["message"]));
        diagnosis
    }

    #[track_caller]
    fn assert_finding(&self, kind: &str, subject: &str, words: &str) {
        let found = self.findings().find(|finding| finding["kind"] == kind && finding["subject"] == subject);
        assert!(found.is_some_and(|finding| finding["message"].as_str().unwrap().contains(words)), "{:#}", self.json);
    }

    /// These servers, in order of address, and no other.
    #[track_caller]
    fn assert_blames(&self, expected: &[(&str, &Server)]) {
        let found =
            self.findings().map(|it| (it["subject"].as_str().unwrap().to_owned(), it["kind"].as_str().unwrap()));
        let mut found: Vec<_> = found.filter(|(_, kind)| SERVER_KINDS.contains(kind)).collect();
        found.sort();
        let expected: Vec<_> = expected.iter().map(|(kind, server)| (server.address().to_string(), *kind)).collect();
        assert_eq!((self.exit, found), (4, expected), "{:#}", self.json);
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.json["findings"].as_array().unwrap().iter()
    }
}

/// A Ready node that renews at a kubelet's pace, with a clock that is `skew` seconds off.
fn node_with_clock(lab: &Lab, name: &str, skew: i64) -> Background {
    let api = lab.api();
    let path = format!("{NODE_LEASES}/{name}");
    let lease = move || {
        let now = format!("{:.6}", Timestamp::now() + SignedDuration::from_secs(skew));
        json!({"spec": {"leaseDurationSeconds": 40, "renewTime": now}})
    };
    let mut first = lease();
    first["metadata"] = json!({"name": name});
    assert_eq!(api.send("POST", NODE_LEASES, &first).status, 201);
    let node = json!({"metadata": {"name": name}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    assert_eq!(api.send("POST", "/api/v1/nodes", &node).status, 201);
    Background::every(secs(8), move || drop(api.try_send("PATCH", &path, &lease())))
}
