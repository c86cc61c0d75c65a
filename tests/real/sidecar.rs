//! A real client-go leader with nothing but a pod's token, behind `run --in-cluster`, with no coordinator.

use jiff::Timestamp;

use crate::lab::*;

const EXPORTED: &str = "/run/kubeconfig";

#[test]
fn a_leader_keeps_its_lease_through_a_watch_stall() {
    let lab = Lab::with_relays(2);
    lab.apply(include_str!("../../deploy/coordinator/readers.yaml"));
    let operator = Operator::start(&lab, "default", "operator");
    operator.sidecar.wait_for_healthy(2);
    let victim = operator.sidecar.active(&lab);
    operator.survives(&lab, Fault::WatchStall, &victim);
    wait_until("the sidecar to leave the victim", secs(30), || operator.sidecar.active(&lab).ip != victim.ip);
}

#[test]
fn a_leader_with_no_right_to_list_the_servers_keeps_its_lease_through_the_service_address() {
    let lab = Lab::start(3);
    let blind = Operator::start(&lab, "kube-public", "blind");
    assert_eq!(blind.sidecar.status()["backends"].as_array().unwrap().len(), 1);
    let requests = lab.requests(Timestamp::now() - secs(20));
    let last = requests.iter().rfind(|request| request.verb == "update" && request.user.ends_with(":blind")).unwrap();
    blind.survives(&lab, Fault::PowerOff, lab.servers().iter().find(|server| server.name == last.server).unwrap());
}

/// kube-scheduler, standing in for any operator: client-go's leader election, with nothing but a pod's token.
struct Operator {
    name: String,
    leader: Process,
    sidecar: Proxy,
}

impl Operator {
    fn start(lab: &Lab, namespace: &str, name: &str) -> Operator {
        let account = format!("--serviceaccount={namespace}:{name}");
        let lease = format!("{name}-leader");
        let body = serde_json::json!({"metadata": {"name": name}});
        lab.api().send("POST", &format!("/api/v1/namespaces/{namespace}/serviceaccounts"), &body);
        for role in ["system:kube-scheduler", "system:volume-scheduler"] {
            lab.kubectl(&["create", "clusterrolebinding", &format!("{name}-{role}"), "--clusterrole", role, &account]);
        }
        lab.kubectl(&words(&format!("-n {namespace} create role {lease} --verb=get,create,update --resource=leases")));
        lab.kubectl(&words(&format!("-n {namespace} create rolebinding {lease} --role={lease} {account}")));

        let pod = lab.host(name);
        lab.route_service(&pod, &lab.servers());
        let environment = lab.pod_environment(&pod, namespace, name);
        let run = [
            binary(),
            "run",
            "--in-cluster",
            "--state-dir=/var/lib/sidecar",
            &format!("--export-kubeconfig={EXPORTED}"),
        ];
        pod.spawn("sidecar", &[&words(&environment)[..], &run].concat());
        let sidecar = Proxy::at(&pod, "/var/lib/sidecar");
        wait_until("the sidecar", secs(30), || pod.path(EXPORTED).exists() && sidecar.try_status().is_some());
        let line = format!(
            "kube-scheduler --kubeconfig={EXPORTED} --secure-port=0 --leader-elect-resource-namespace={namespace} \
             --leader-elect-resource-name={lease}"
        );
        let leader = pod.spawn("leader", &words(&line));
        lab.leases.wait_for_renewals(&lease, 2);
        Operator { name: lease, leader, sidecar }
    }

    fn survives(&self, lab: &Lab, fault: Fault, victim: &Server) {
        let since = Timestamp::now();
        lab.strike(fault, std::slice::from_ref(victim));
        // Longer than it would take to lose the lease.
        lab.leases.wait_for_renewals(&self.name, 6);
        let gap = lab.leases.longest_gap(&self.name, since);
        println!("{}, {fault}: longest gap {gap:.1?}", self.name);
        assert!(self.leader.is_running() && gap < secs(7), "one timed-out call makes a gap of 7 s");
        let failed: Vec<_> =
            self.sidecar.journal("lease", since).into_iter().filter(|it| it["status"].is_null()).collect();
        assert!(failed.is_empty(), "{failed:?}");
    }
}
