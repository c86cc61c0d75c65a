//! A node that has no room for the static pod.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::machine::{KUBELET, Machine};
use super::workers::{all_stay_ready, stays_ready};
use crate::lab::{BUSYBOX, Lab, binary, secs, wait_until};

#[test]
fn an_install_on_a_full_node_evicts_no_workload() {
    all_stay_ready(&[("full", all_is_requested), ("crowded", no_place_is_left)]);
}

#[test]
fn an_install_evicts_no_pod_that_came_after_its_check() {
    stays_ready(|lab, machine| {
        // The image is loaded between the check and the manifest.
        let wait = "case \"$*\" in *import*) touch /run/checked; until [ -e /run/filled ]; do sleep 0.1; done ;; esac";
        machine.write(
            "/run/slow/ctr",
            format!("#!/bin/sh\n{wait}\nexec {} \"$@\"\n", machine.sh("command -v ctr").trim()),
        );
        let since = Timestamp::now();
        let install =
            machine.spawn("install", &["sh", "-c", &format!("PATH=/run/slow:$PATH exec {} install", binary())]);
        wait_until("the check", secs(60), || machine.path("/run/checked").exists());
        let all = lab.api().get("/api/v1/nodes/worker").json()["status"]["allocatable"].take();
        let assert_still_runs = start_workload(lab, "worker", json!({"cpu": all["cpu"]}));
        machine.write("/run/filled", "");
        assert!(install.wait(secs(150)).success(), "{}", install.log());
        assert_still_runs();
        // So the server took the reservation, and the kubelet has cleared it away.
        let is_cleared = |uri: &str| uri.ends_with("/pods/leasegate-reserved-worker");
        assert!(lab.requests(since).iter().any(|request| request.verb == "delete" && is_cleared(&request.uri)));
    });
}

/// Returns an assertion that the workload still runs, and has never restarted.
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

fn all_is_requested(lab: &Lab, machine: &Machine) {
    let all = lab.api().get("/api/v1/nodes/full").json()["status"]["allocatable"].take();
    let assert_still_runs = start_workload(lab, "full", json!({"cpu": all["cpu"], "memory": all["memory"]}));
    let check = machine.leasegate(&["check"]);
    assert!(check.contains("only 0m of CPU and 0 MiB"), "{check}");
    machine.leasegate(&["install"]);
    lab.leases.wait_for_renewals("full", 1);
    assert_still_runs();
}

fn no_place_is_left(lab: &Lab, machine: &Machine) {
    let allow = |pods: u32| {
        machine.sh(&format!(
            "sed -i /^maxPods/d /var/lib/kubelet/config.yaml; echo maxPods: {pods} >>/var/lib/kubelet/config.yaml"
        ));
        machine.run(&["systemctl", "restart", KUBELET]);
        let allowed = || lab.api().get("/api/v1/nodes/crowded").json()["status"]["allocatable"]["pods"].take();
        let quantity = pods.to_string();
        wait_until("the new limit", secs(60), || allowed() == quantity);
    };
    allow(1);
    let assert_still_runs = start_workload(lab, "crowded", json!({}));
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
    assert_still_runs();
}
