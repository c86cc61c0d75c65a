//! The chart on control-plane hosts, and its coordinator.

use serde_json::json;

use super::fleet::{Fleet, REMOVERS};
use super::operator::{Image, Operator};
use crate::lab::{Lab, binary, secs, wait_until, words};

const REGISTRATION: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/leasegate-coordinator";

#[test]
fn hosts_change_one_at_a_time_and_lose_what_is_turned_off_even_with_a_plain_apply() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 3, &[Image::Good]);
    let operator = &fleet.operator;
    let labels = ["node-role.kubernetes.io/control-plane=", "node.kubernetes.io/microk8s-controlplane=yes"];
    for (machine, label) in fleet.machines.iter().zip(labels.iter().cycle()) {
        lab.kubectl(&["label", "node", &machine.name, label]);
    }
    let roll = |values: &str, is_done: &dyn Fn() -> bool| {
        lab.apply(&operator.helm(&format!("template leasegate CHART {}", Fleet::values(values))));
        wait_until(values, secs(400), || {
            let holders = operator.turn_holders();
            assert!(holders.len() <= 1, "{values}: {holders:?}");
            is_done()
        });
    };
    let are_clean = || fleet.machines.iter().all(|machine| !machine.path("/etc/leasegate").exists());

    roll("controlPlane.kubelet=true", &|| operator.has_rolled_out("leasegate-control-plane", 3));
    roll("state=removed", &|| {
        let is_reported = operator.has_rolled_out(REMOVERS, 3);
        assert!(!is_reported || are_clean(), "the removal was reported too early");
        is_reported
    });

    // One host is enough for the rest.
    for machine in &fleet.machines[1..] {
        lab.kubectl(&["label", "node", &machine.name, "leasegate/enabled=false"]);
    }
    roll("controlPlane.kubelet=true", &|| operator.has_rolled_out("leasegate-control-plane", 1));
    assert!(fleet.machines[0].kubelet_is_proxied());
    roll("controlPlane.kubelet=false", &|| are_clean() && operator.has_rolled_out("leasegate-control-plane", 0));
    assert!(!fleet.machines[0].kubelet_is_proxied());
}

#[test]
fn the_coordinator_is_turned_on_after_a_drain_and_can_change_only_its_ca_bundle_and_path() {
    let lab = Lab::start(1);
    let operator = Operator::new(&lab);
    let server = lab.servers()[0].address();
    operator.helm("install leasegate CHART --set coordinator.enabled=false");
    operator.leasegate(&format!("drain {server}"));
    operator.helm("upgrade leasegate CHART --reset-values");
    assert!(lab.kubectl(&words("-n kube-system get configmap leasegate-drains -o yaml")).contains(&server.to_string()));
    if crate::lab::Release::under_test().minor() < 30 {
        return;
    }

    let token = lab.kubectl(&words("-n kube-system create token leasegate-coordinator"));
    let kubeconfig = lab.file("coordinator.conf", &lab.pki().kubeconfig_with(&[("token", token.trim())], server));
    let as_coordinator = |change: &serde_json::Value| {
        let mut change = change.clone();
        change["name"] = "cordon.coordinator.leasegate".into();
        let patch = json!({"webhooks": [change]}).to_string();
        let command =
            format!("kubectl --kubeconfig {kubeconfig} patch validatingwebhookconfiguration leasegate-coordinator");
        lab.desk.output(&[&words(&command)[..], &["--dry-run=server", "-p", &patch]].concat())
    };
    // Only once the policy is in force does the registration show that it lets the real coordinator through.
    let whole =
        json!({"sideEffects": "None", "admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://a.invalid"}});
    wait_until("the policy", secs(60), || !as_coordinator(&whole).status.success());
    lab.desk.spawn("coordinator", &[binary(), "coordinator", "--kubeconfig", &kubeconfig, "--listen=127.0.0.1:9443"]);
    wait_until("the registration", secs(60), || lab.api().get(REGISTRATION).json()["webhooks"].is_array());

    assert!(as_coordinator(&json!({"clientConfig": {"caBundle": "", "service": {"path": "/new"}}})).status.success());
    for change in [
        json!({"rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["secrets"]}]}),
        json!({"matchConditions": null}),
        json!({"failurePolicy": "Fail"}),
        json!({"timeoutSeconds": 30}),
        json!({"clientConfig": {"service": {"name": "other"}}}),
        json!({"clientConfig": {"service": null, "url": "https://a.invalid"}}),
    ] {
        let error = String::from_utf8(as_coordinator(&change).stderr).unwrap();
        assert!(error.contains("ValidatingAdmissionPolicy"), "{change}: {error}");
    }
}
