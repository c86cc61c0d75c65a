//! A node that is full, and one that is reset and joins again.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::machine::{KUBELET, Machine};
use super::workers::all_stay_ready;
use crate::lab::{BUSYBOX, KUBELET_CONF, Lab, binary, secs, wait_until};

#[test]
fn no_workload_is_evicted_and_a_node_that_joins_again_is_protected_again() {
    all_stay_ready(&[("full", all_is_requested), ("crowded", no_place_is_left), ("rejoined", reset)]);
}

/// Returns a check that it has run undisturbed.
fn start_workload<'a>(lab: &'a Lab, node: &'a str, requests: Value) -> impl Fn() + 'a {
    let container =
        json!({"name": "work", "image": BUSYBOX, "imagePullPolicy": "Never", "resources": {"requests": requests}});
    let spec = json!({"nodeName": node, "hostNetwork": true, "automountServiceAccountToken": false, "containers": [container]});
    let created =
        lab.api().send("POST", "/api/v1/namespaces/default/pods", &json!({"metadata": {"name": node}, "spec": spec}));
    assert_eq!(created.status, 201, "{}", created.body);
    let status = move || lab.api().get(&format!("/api/v1/namespaces/default/pods/{node}")).json()["status"].take();
    wait_until("the workload to run", secs(60), || status()["phase"] == "Running");
    move || {
        assert!(status()["phase"] == "Running" && status()["containerStatuses"][0]["restartCount"] == 0, "{}", status())
    }
}

fn all_is_requested(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    let all = lab.api().get("/api/v1/nodes/full").json()["status"]["allocatable"].take();
    let is_undisturbed = start_workload(lab, "full", json!({"cpu": all["cpu"], "memory": all["memory"]}));
    let check = machine.leasegate(&["check"]);
    assert!(check.contains("only 0m of CPU and 0 MiB"), "{check}");
    machine.leasegate(&["install"]);
    lab.leases.wait_for_renewals("full", 1);
    is_undisturbed();
    None
}

fn no_place_is_left(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    let allow = |pods: u32| {
        machine.sh(&format!(
            "sed -i /^maxPods/d /var/lib/kubelet/config.yaml; echo maxPods: {pods} >>/var/lib/kubelet/config.yaml"
        ));
        machine.run(&["systemctl", "restart", KUBELET]);
        let allowed = || lab.api().get("/api/v1/nodes/crowded").json()["status"]["allocatable"]["pods"].take();
        wait_until("the new limit", secs(60), || allowed() == pods.to_string());
    };
    allow(1);
    let is_undisturbed = start_workload(lab, "crowded", json!({}));
    assert!(!machine.output(&[binary(), "check"]).status.success());
    machine.leasegate(&["check", "--systemd"]);
    let error = machine.error_of(&[binary(), "install"]);
    assert!(
        error.contains("would evict") && error.contains("--systemd") && machine.installed_files().is_empty(),
        "{error}"
    );

    // The new pod takes the old one's place, and needs no second.
    allow(2);
    machine.leasegate(&["install"]);
    machine.leasegate(&["install", "--metrics-listen=127.0.0.1:7555"]);
    is_undisturbed();
    None
}

/// What `kubeadm reset` and `kubeadm join` do to the kubelet and its files. The virtual machine runs the real ones.
fn reset(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let kubeconfig = machine.read(KUBELET_CONF);
    machine.sh(&format!(
        "systemctl stop {KUBELET}
         rm {KUBELET_CONF} /etc/kubernetes/manifests/* /var/lib/kubelet/pki/kubelet-client-*
         for task in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks kill -s KILL $task || true; done"
    ));
    wait_until("the copy to go", secs(20), || machine.read("/var/lib/leasegate/kubeconfig").is_empty());
    let status = machine.error_of(&[binary(), "status"]);
    assert!(status.contains("the node has been reset"), "{status}");

    machine.run(&["systemctl", "start", KUBELET]);
    machine.write("/var/lib/kubelet/pki/kubelet-client-current.pem", lab.pki().node(&machine.name).pem());
    machine.write(KUBELET_CONF, kubeconfig);
    // The real one goes on by itself once it has bootstrapped. Ours must be started again, and direct.
    machine.run(&["systemctl", "restart", KUBELET]);
    let joined = Timestamp::now();
    let starts = machine.systemd.starts(KUBELET);
    machine.wait_for_state("protected");
    machine.wait_for_renewal_through_proxy();
    eprintln!("protected again {:.0?} after the join", joined.duration_until(Timestamp::now()).unsigned_abs());
    assert!(machine.systemd.starts(KUBELET) <= starts + 1);
    None
}
