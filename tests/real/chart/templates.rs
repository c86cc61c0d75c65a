//! What `helm template` gives.

use std::process::{Command, Output};

use serde_json::{Value, json};

use super::operator::CHART;
use crate::lab::{Lab, words};

const EVERYTHING: &str = "controlPlane.scheduler=true,controlPlane.controllerManager=true,\
                          metrics.dashboard.enabled=true,nodes.selector.cohort=gated,image.pullSecrets={a}";

fn helm(line: &str) -> Output {
    Command::new("helm").args(words(line)).arg(CHART).env("KUBECONFIG", "/dev/null").output().unwrap()
}

fn render(values: &str) -> String {
    let output = helm(&format!("template --set {values}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn objects(values: &str, kind: &str) -> Vec<Value> {
    let all = render(values);
    let all = all.split("\n---\n").map(|text| serde_saphyr::from_str::<Value>(text).unwrap());
    all.filter(|object| object["kind"] == kind).collect()
}

#[test]
fn a_real_server_takes_the_plain_manifests_and_gives_the_installers_only_their_leases() {
    assert!(helm("lint --strict").status.success());
    let lab = Lab::start(1);
    lab.kubectl(&["apply", "--validate=strict", "-f", &lab.file("all.yaml", &render(EVERYTHING))]);
    let rights = |account: &str| {
        let user = format!("--as=system:serviceaccount:kube-system:{account}");
        lab.kubectl(&["-n=kube-system", "auth", "can-i", "--list", &user])
    };
    let default_rights = rights("nobody");
    let default_rights: Vec<_> = default_rights.lines().map(words).collect();
    let installers = rights("leasegate-installer");
    let granted: Vec<_> = installers.lines().map(words).filter(|line| !default_rights.contains(line)).collect();
    assert_eq!(granted.len(), 11, "{granted:?}");
    for line in granted {
        let is_own_lease = line[0] == "leases.coordination.k8s.io" && line[2].starts_with("[leasegate-");
        assert!(is_own_lease && line[3..] == ["[get", "update]"], "{line:?}");
    }
}

#[test]
fn the_monitor_names_ports_that_the_pods_have_and_the_rules_are_the_shipped_ones() {
    let values = format!("{EVERYTHING},metrics.podMonitor.enabled=true,metrics.prometheusRule.enabled=true");
    let monitor = objects(&values, "PodMonitor").remove(0);
    let mut ports = Vec::new();
    for set in [objects(&values, "DaemonSet"), objects(&values, "Deployment")].concat() {
        let pod = &set["spec"]["template"];
        let selector = &monitor["spec"]["selector"]["matchExpressions"][0];
        assert!(
            selector["values"]
                .as_array()
                .unwrap()
                .contains(&pod["metadata"]["labels"][selector["key"].as_str().unwrap()])
        );
        let named = pod["spec"]["containers"][0]["ports"].as_array().into_iter().flatten();
        ports.extend(named.map(|port| port["name"].clone()));
    }
    let endpoints = monitor["spec"]["podMetricsEndpoints"].as_array().unwrap();
    assert!(endpoints.len() == 4 && endpoints.iter().all(|endpoint| ports.contains(&endpoint["port"])), "{ports:?}");
    let rules: Value = serde_saphyr::from_str(include_str!("../../../deploy/monitoring/alerts.yaml")).unwrap();
    assert_eq!(objects(&values, "PrometheusRule")[0]["spec"], rules);
    let linked = render(&format!("{values},metrics.prometheusRule.runbookUrl=https://wiki.invalid/book"));
    assert!(linked.contains("https://wiki.invalid/book#leasegateserverfailed") && !linked.contains("docs/runbook.md"));
}

#[test]
fn a_selector_chooses_the_cohort_and_a_mistyped_value_is_refused_by_name() {
    let sets = objects("nodes.selector.cohort=gated", "DaemonSet");
    let workers = sets.iter().find(|set| set["metadata"]["name"] == "leasegate-installer").unwrap();
    let affinity = &workers["spec"]["template"]["spec"]["affinity"]["nodeAffinity"];
    let terms = &affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"][0]["matchExpressions"];
    assert!(terms.as_array().unwrap().contains(&json!({"key": "cohort", "operator": "In", "values": ["gated"]})));
    for (value, name) in [
        ("runAs=vm", "runAs"),
        ("rollout.turns=0", "turns"),
        ("state=gone", "state"),
        ("runas=pod", "runas"),
        ("settings.drain_spraed=1s", "drain_spraed"),
        ("proxy.resources.limits.cpu=1", "limits"),
    ] {
        let output = helm(&format!("template --set {value}"));
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(name), "{value}");
    }
}

#[test]
fn every_pod_takes_the_usual_values() {
    let common = |pod: &str| {
        format!(
            "{pod}.podLabels.team=a,{pod}.podAnnotations.note=b,{pod}.logLevel=debug,{pod}.resources.requests.cpu=7m"
        )
    };
    let values = [common("installer"), common("coordinator"), common("proxy")].join(",")
        + ",installer.priorityClassName=high,coordinator.priorityClassName=high,coordinator.nodeSelector.pool=c,\
           coordinator.tolerations[0].operator=Exists,settings.drain-spread=1s";
    let coordinator = objects(&values, "Deployment").remove(0);
    let sets = objects(&values, "DaemonSet");
    for owner in sets.iter().chain([&coordinator]) {
        let pod = &owner["spec"]["template"];
        let container = &pod["spec"]["containers"][0];
        assert!(pod["metadata"]["labels"]["team"] == "a" && pod["metadata"]["annotations"]["note"] == "b", "{pod:#}");
        assert!(pod["spec"]["priorityClassName"] == "high" && pod["spec"]["tolerations"][0]["operator"] == "Exists");
        assert!(container["resources"]["requests"]["cpu"] == "7m" && container.to_string().contains("leasegate=debug"));
    }
    assert_eq!(
        coordinator["spec"]["template"]["spec"]["nodeSelector"],
        json!({"kubernetes.io/os": "linux", "pool": "c"})
    );
}
