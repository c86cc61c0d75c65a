//! `leasegate doctor` against a real control plane, sound and broken.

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
fn a_sound_cluster_has_no_finding() {
    let lab = Lab::start(3);
    start_control_plane(&lab);
    lab.direct_node("worker");
    let diagnosis = Diagnosis::of(&lab);
    assert_eq!((diagnosis.exit, &diagnosis.json["findings"]), (0, &json!([])));
    assert_eq!(diagnosis.json["servers"].as_array().unwrap().len(), 4, "three and the floating address");
    assert_eq!(diagnosis.json["leaders"][0]["host"], "cp-1");
}

#[test]
fn stalled_watches_are_found_and_shown_in_the_table() {
    let lab = Lab::with_relays(3);
    let servers = start_control_plane(&lab);
    lab.strike(Fault::WatchStall, &servers[1..]);
    let (diagnosis, table) = std::thread::scope(|scope| {
        let table = scope.spawn(|| lab.desk.output(&[binary(), "doctor", "--kubeconfig", &lab.admin_kubeconfig()]));
        (Diagnosis::of(&lab), String::from_utf8(table.join().unwrap().stdout).unwrap())
    });
    diagnosis.assert_blames(&[("watches_stalled", &servers[1])]);
    assert!(table.contains("STALLED") && table.contains("(cp-2) has stalled watches"), "{table}");
}

#[test]
fn a_server_without_storage_is_found() {
    assert_finds(Fault::StorageLoss, "storage_lost");
}

#[test]
fn a_frozen_server_is_unreachable() {
    assert_finds(Fault::Freeze, "server_unreachable");
}

#[test]
fn a_terminated_server_is_unreachable() {
    assert_finds(Fault::Terminate, "server_unreachable");
}

fn assert_finds(fault: Fault, kind: &str) {
    let lab = Lab::start(2);
    let servers = start_control_plane(&lab);
    lab.strike(fault, &servers[1..]);
    if fault == Fault::Terminate {
        wait_until("the server to stop listening", secs(60), || lab.desk.connect(servers[1].address()).is_err());
    }
    Diagnosis::of(&lab).assert_blames(&[(kind, &servers[1])]);
}

#[test]
fn slow_storage_is_found_on_every_server() {
    let lab = Lab::with_relays(2);
    let servers = start_control_plane(&lab);
    lab.strike(Fault::SlowStorage, &[]);
    Diagnosis::of(&lab).assert_blames(&[("storage_slow", &servers[0]), ("storage_slow", &servers[1])]);
}

#[test]
fn two_dead_servers_of_five_are_found_before_and_after_they_leave_the_endpoints() {
    let lab = Lab::start(5);
    let servers = start_control_plane(&lab);
    // The kubeconfig's address goes down with them, and moves 5 s into the doctor's run.
    lab.float_to(&servers[4]);
    lab.strike(Fault::TwoOfFive, &servers[3..]);
    let dead = [("server_unreachable", &servers[3]), ("server_unreachable", &servers[4])];
    Diagnosis::of(&lab).assert_blames(&dead);

    wait_for_endpoints(&lab, 3);
    let later = Diagnosis::of(&lab);
    later.assert_blames(&dead);
    later.assert_finding(
        "servers_gone",
        "cluster",
        "2 of 5 API servers are gone, and one more loses quorum if etcd is stacked",
    );
    assert_eq!(later.findings().count(), 3, "{:#}", later.json);
}

#[test]
fn nodes_whose_readiness_contradicts_their_lease_are_found_whatever_their_clocks() {
    let lab = Lab::start(1);
    let worker = lab.direct_node("worker");
    worker.kubelet().kill();
    let stale = Timestamp::now() + secs(60);
    start_control_plane(&lab);
    let _skewed = [node_with_clock(&lab, "behind", -3600), node_with_clock(&lab, "ahead", 3600)];
    sleep_until(stale);
    let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    for name in ["behind", "ahead"] {
        assert_eq!(lab.api().send("PATCH", &format!("/api/v1/nodes/{name}/status"), &unknown).status, 200);
    }

    // A real kubelet soon overwrites the node controller's verdict. This does so between the doctor's two looks.
    let api = lab.api();
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let _repair = Background::after(secs(7), move || drop(api.send("PATCH", "/api/v1/nodes/ahead/status", &ready)));
    let diagnosis = Diagnosis::of(&lab);
    diagnosis.assert_finding("ready_but_stale", "worker", "the node controller on cp-1 is not acting");
    diagnosis.assert_finding("not_ready_but_renewing", "behind", "NotReady though it renews");
    diagnosis.assert_finding("not_ready_but_renewing", "ahead", "though it renews");
    assert_eq!(diagnosis.findings().count(), 3, "{:#}", diagnosis.json);
}

/// Registers the servers' Nodes, and starts a leader on the first. Its node controller is off, as if it were stuck.
fn start_control_plane(lab: &Lab) -> Vec<Server> {
    let servers = lab.servers();
    lab.register_control_plane();
    let kubeconfig = lab.kubeconfig("system:kube-controller-manager", "", servers[0].address());
    lab.start_controller_manager(&servers[0], &kubeconfig, &["--controllers=ttl"]);
    lab.leases.wait_for_renewals("kube-controller-manager", 1);
    wait_for_endpoints(lab, servers.len());
    servers
}

#[track_caller]
fn wait_for_endpoints(lab: &Lab, count: usize) {
    wait_until(&format!("{count} servers in the endpoints"), secs(120), || {
        let listed = lab.api().get("/api/v1/namespaces/default/endpoints/kubernetes").json();
        listed["subsets"][0]["addresses"].as_array().is_some_and(|all| all.len() == count)
    });
}

/// One run of `doctor --json`.
struct Diagnosis {
    exit: i32,
    json: Value,
}

impl Diagnosis {
    fn of(lab: &Lab) -> Diagnosis {
        let kubeconfig = lab.kubeconfig("doctor", "system:masters", FLOATING);
        let start = Timestamp::now();
        let output = lab.desk.output(&[binary(), "doctor", "--json", "--kubeconfig", &kubeconfig]);
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        // An API server lets a request hang for 60 s.
        assert!(Timestamp::now() < start + secs(45), "a server that hangs held the doctor up");
        let mut requests = lab.requests(start);
        requests.retain(|request| request.user == "doctor");
        let only_reads = requests.iter().all(|request| ["get", "list"].contains(&&*request.verb));
        assert!(!requests.is_empty() && only_reads, "{requests:#?}");
        Diagnosis { exit: output.status.code().unwrap(), json }
    }

    #[track_caller]
    fn assert_finding(&self, kind: &str, subject: &str, words: &str) {
        let found = self.findings().find(|finding| finding["kind"] == kind && finding["subject"] == subject);
        assert!(found.is_some_and(|finding| finding["message"].as_str().unwrap().contains(words)), "{:#}", self.json);
    }

    /// The findings about servers must be exactly these, in order of address.
    #[track_caller]
    fn assert_blames(&self, expected: &[(&str, &Server)]) {
        let found = self
            .findings()
            .map(|finding| (finding["subject"].as_str().unwrap().to_owned(), finding["kind"].as_str().unwrap()));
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
