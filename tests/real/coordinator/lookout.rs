//! The lookout over real API servers, with exactly the rights in deploy/coordinator.

use std::time::Instant;

use serde_json::{Value, json};

use super::fixture::{DEPLOY, DRAINS};
use crate::lab::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/roles/leasegate-coordinator";

#[test]
fn the_lookout_suspects_a_server_whose_watches_stall() {
    let lab = Lab::with_relays(2);
    start_lookout(&lab);
    assert_eq!(lab.api().send("POST", LEASES, &json!({"metadata": {"name": "worker"}})).status, 201);
    let order = |verb| {
        lab.desk.run(
            &[&[binary()], &words(verb)[..], &["192.0.2.1:6443", "--kubeconfig", &lab.admin_kubeconfig()]].concat(),
        )
    };
    order("drain --force");

    let victim = lab.servers()[0].clone();
    let stall = suspicion_after(&lab, Fault::WatchStall, &victim);
    // What a proxy does with it: any Lease will do, at that version.
    let canary = format!("{LEASES}/worker?resourceVersion={}", stall["lease_version"].as_str().unwrap());
    assert_eq!((lab.api().get(&canary).status, victim.api().get(&canary).status), (200, 504));
    assert_eq!(document(&lab, "drains")[0]["address"], "192.0.2.1:6443", "the suspicion leaves the drain alone");
    order("undrain");
    assert_eq!(document(&lab, "suspicions"), [stall], "and the other way round");
    heal(&lab);
}

#[test]
fn the_lookout_suspects_a_server_that_has_lost_etcd() {
    let lab = Layout::of(3).stacked().start();
    start_lookout(&lab);
    let vouches_for = |count| {
        wait_until(&format!("a report of {count} servers"), secs(60), || {
            let text = lab.api().get(DRAINS).json()["data"]["lookout.json"].as_str().unwrap_or("{}").to_owned();
            serde_json::from_str::<Value>(&text).unwrap()["passing"].as_array().map(Vec::len) == Some(count)
        });
    };
    vouches_for(3);
    assert!(suspicion_after(&lab, Fault::StorageLoss, &lab.servers()[0])["lease_version"].is_null());
    vouches_for(2);
    heal(&lab);
}

#[test]
fn a_node_leaves_a_server_whose_cache_of_one_resource_stalls() {
    let lab = Lab::with_relays(2);
    start_lookout(&lab);
    let account = "--as=system:serviceaccount:kube-system:leasegate-coordinator";
    for resource in ["pods", "secrets"] {
        let line = format!("kubectl --kubeconfig {} {account} -n kube-system get {resource}", lab.admin_kubeconfig());
        assert!(String::from_utf8_lossy(&lab.desk.output(&words(&line)).stderr).contains("Forbidden"));
    }
    let node = lab.node("worker");
    let proxy = node.start_proxy(&[]);
    let victim = lab.servers()[1].clone();
    for path in ["/pods", "/nodes", "/services", "discovery.k8s.io/endpointslices"] {
        let resource = path.rsplit('/').next().unwrap();
        lab.relay_only(&victim, path);
        wait_until("the proxy to use it", secs(60), || proxy.backend(&victim)["cause"].is_null());
        assert_eq!(suspicion_after(&lab, Fault::WatchStall, &victim)["resource"], resource);
        wait_until("the proxy to leave it", secs(30), || proxy.backend(&victim)["state"] == "degraded");
        assert!(proxy.backend(&victim)["reason"].as_str().unwrap().contains(resource));
        heal(&lab);
    }
}

#[test]
fn the_lookout_suspects_nobody_when_etcd_has_no_quorum() {
    let lab = Layout::of(3).stacked().start();
    let coordinator = start_lookout(&lab);
    let count = |words| coordinator.log().matches(words).count();
    let published = count("told the nodes");
    let failures = count("cannot keep");
    lab.strike(Fault::QuorumLoss, &[]);
    wait_until("the coordinator's writes to fail", secs(60), || count("cannot keep") > failures);
    assert_eq!(count("told the nodes"), published, "{}", coordinator.log());
}

#[test]
fn a_coordinator_with_no_right_to_leases_says_so_and_starts_its_lookout_once_it_has_it() {
    let lab = Lab::start(2);
    lab.kubectl(&["apply", "-k", DEPLOY]);
    let mut role = lab.api().get(ROLE).json();
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "leases");
    assert_eq!(lab.api().send("PUT", ROLE, &role).status, 200);
    let coordinator = spawn_coordinator(&lab);
    wait_until("it to work on, and say what it lacks", secs(30), || {
        let log = coordinator.log();
        log.contains("registered the webhook") && log.contains("cannot keep a lookout: cannot write the Lease")
    });
    lab.kubectl(&["apply", "-k", DEPLOY]);
    wait_for_lookout(&lab, &coordinator);
}

fn start_lookout(lab: &Lab) -> Process {
    lab.kubectl(&["apply", "-k", DEPLOY]);
    let coordinator = spawn_coordinator(lab);
    wait_for_lookout(lab, &coordinator);
    coordinator
}

fn spawn_coordinator(lab: &Lab) -> Process {
    let token = lab.kubectl(&["-n", "kube-system", "create", "token", "leasegate-coordinator"]);
    let kubeconfig = lab.file("coordinator.conf", &lab.pki().kubeconfig_with(&[("token", token.trim())], FLOATING));
    lab.host("pod").spawn("coordinator", &[binary(), "coordinator", "--kubeconfig", &kubeconfig])
}

fn wait_for_lookout(lab: &Lab, coordinator: &Process) {
    let line = format!("lookout over {} API servers", lab.servers().len());
    wait_until("the lookout", secs(90), || coordinator.log().contains(&line));
}

fn suspicion_after(lab: &Lab, fault: Fault, victim: &Server) -> Value {
    let targets = std::slice::from_ref(victim);
    lab.prepare(fault, targets);
    // A move of etcd's leader can drop a member's read. It then serves none for 7 s, and is rightly suspected.
    lab.wait_for_storage();
    wait_for_no_suspicion(lab);
    lab.strike(fault, targets);
    let struck = Instant::now();
    let names_it = |suspicion: &Value| suspicion["address"] == victim.address().to_string();
    let suspicion = wait_for("a suspicion", secs(60), || document(lab, "suspicions").into_iter().find(names_it));
    println!("{fault}: {suspicion} was seen after {:.2?}", struck.elapsed());
    suspicion
}

fn heal(lab: &Lab) {
    lab.heal();
    wait_for_no_suspicion(lab);
}

fn wait_for_no_suspicion(lab: &Lab) {
    wait_until("every suspicion to be withdrawn", secs(60), || document(lab, "suspicions").is_empty());
}

fn document(lab: &Lab, name: &str) -> Vec<Value> {
    let map = lab.api().get(DRAINS).json();
    let document: Value = serde_json::from_str(map["data"][format!("{name}.json")].as_str().unwrap_or("{}")).unwrap();
    document[name].as_array().cloned().unwrap_or_default()
}
