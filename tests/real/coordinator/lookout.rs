//! The lookout over real API servers on stacked etcd, with exactly the rights in deploy/coordinator.

use std::time::Instant;

use serde_json::{Value, json};

use super::fixture::{DEPLOY, DRAINS};
use crate::lab::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/roles/leasegate-coordinator";

#[test]
fn the_lookout_names_one_sick_server_and_is_silent_when_all_are() {
    let lab = Layout::of(3).stacked().relays().start();
    lab.kubectl(&["apply", "-k", DEPLOY]);
    assert_eq!(lab.api().send("POST", LEASES, &json!({"metadata": {"name": "worker"}})).status, 201);
    let coordinator = start_with_an_old_role(&lab);
    lab.kubectl(&["apply", "-k", DEPLOY]);
    wait_until("the lookout", secs(60), || coordinator.log().contains("lookout over 3 API servers"));
    let order = |verb| lab.desk.run(&[binary(), verb, "192.0.2.1:6443", "--kubeconfig", &lab.admin_kubeconfig()]);
    order("drain");

    let victim = lab.servers()[0].clone();
    let stall = suspicion_after(&lab, Fault::WatchStall, &victim);
    // What a proxy does with it: any Lease will do, at that version.
    let canary = format!("{LEASES}/worker?resourceVersion={}", stall["lease_version"].as_str().unwrap());
    assert_eq!((lab.api().get(&canary).status, victim.api().get(&canary).status), (200, 504));
    assert_eq!(document(&lab, "drains")[0]["address"], "192.0.2.1:6443", "the suspicion leaves the drain alone");
    order("undrain");
    assert_eq!(document(&lab, "suspicions"), [stall], "and the other way round");
    heal(&lab);

    assert!(suspicion_after(&lab, Fault::StorageLoss, &victim)["lease_version"].is_null());
    heal(&lab);

    let told = || coordinator.log().matches("told the nodes").count();
    let before = told();
    lab.strike(Fault::QuorumLoss, &[]);
    wait_until("the coordinator to feel it", secs(60), || coordinator.log().matches("cannot keep").count() > 1);
    assert_eq!(told(), before, "{}", coordinator.log());
}

/// The Role as it was before there was a lookout.
fn start_with_an_old_role(lab: &Lab) -> Process {
    let mut role = lab.api().get(ROLE).json();
    role["rules"].as_array_mut().unwrap().retain(|rule| rule["resources"][0] != "leases");
    assert_eq!(lab.api().send("PUT", ROLE, &role).status, 200);
    let token = lab.kubectl(&["-n", "kube-system", "create", "token", "leasegate-coordinator"]);
    let kubeconfig = lab.file("coordinator.conf", &lab.pki().kubeconfig_with(&[("token", token.trim())], FLOATING));
    let coordinator = lab.host("pod").spawn("coordinator", &[binary(), "coordinator", "--kubeconfig", &kubeconfig]);
    wait_until("it to work on, and say what it lacks", secs(30), || {
        let log = coordinator.log();
        log.contains("registered the webhook") && log.contains("cannot keep a lookout: cannot write the Lease")
    });
    coordinator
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
    let suspicion = wait_for("a suspicion", secs(20), || document(lab, "suspicions").into_iter().find(names_it));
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
