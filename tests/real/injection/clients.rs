//! Clients with no settings in an injected pod.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{has_sidecar, labelled};
use crate::lab::*;

const IN_POD: &str = "LAB_IS_THE_KUBE_CLIENT";
const PYTHON: &str = "
import time, kubernetes
kubernetes.config.load_incluster_config()
api = kubernetes.client.CoordinationV1Api()
while True:
    api.read_namespaced_lease('python', 'team')
    time.sleep(2)
";

fn make_lease(lab: &Lab, name: &str) {
    let leases = "/apis/coordination.k8s.io/v1/namespaces/team/leases";
    assert_eq!(lab.api().send("POST", leases, &json!({"metadata": {"name": name}})).status, 201);
}

/// The names of the Leases that have been read through the pod's sidecar, by its client.
fn served(pod: &Pod, since: Timestamp) -> BTreeSet<String> {
    let records = pod.sidecar().journal("lease", since).into_iter().filter(|record| record["status"] == 200);
    records.map(|record| record["name"].as_str().unwrap().to_owned()).collect()
}

#[tokio::main(flavor = "current_thread")]
async fn read_with_kube() {
    let leases = kube::Api::<k8s_openapi::api::coordination::v1::Lease>::default_namespaced(
        kube::Client::try_default().await.unwrap(),
    );
    loop {
        leases.get("kube").await.unwrap();
        tokio::time::sleep(secs(2)).await;
    }
}

#[test]
fn kubectl_python_and_kube_pass_through_as_any_user_and_still_do_with_the_next_token() {
    // This program is the pod's kube client too.
    if std::env::var_os(IN_POD).is_some() {
        return read_with_kube();
    }
    let cluster = PodNode::start(Layout::of(1));
    let lab = &cluster.lab;
    cluster.namespace("team", labelled());
    let names = ["init", "kube", "kubectl", "python"];
    for name in names {
        make_lease(lab, name);
    }
    std::fs::copy(std::env::current_exe().unwrap(), lab.dir().join("tests")).unwrap();
    lab.file("client.py", PYTHON);
    lab.desk.sh(&format!("chmod o+rx {}", lab.dir().display()));
    let kube = format!("{IN_POD}=1 exec /lab/tests --exact {}", std::thread::current().name().unwrap());
    let containers = [
        PodNode::container("kube", &kube),
        PodNode::container("kubectl", "while kubectl get lease kubectl; do sleep 4; done"),
        PodNode::container("python", "exec /usr/bin/python3 /lab/client.py"),
    ];
    let mut manifest = cluster.manifest("clients", &containers);
    manifest["spec"]["initContainers"] = json!([PodNode::container("init", "kubectl get lease init")]);
    manifest["spec"]["securityContext"] = json!({"runAsUser": 1234});
    manifest["spec"]["restartPolicy"] = "Never".into();
    let began = Timestamp::now();
    let pod = cluster.create("team", &manifest);
    pod.wait_for_phase("Running");
    wait_until("each client to be served", secs(120), || served(&pod, began) == names.map(String::from).into());

    // A kubelet that restarts asks for a new token, and writes it as it does when one is due.
    let tokens = |name: &str| {
        let reads = lab.requests(began).into_iter().filter(|request| request.uri.contains(&format!("/leases/{name}")));
        reads
            .filter(|request| !request.is_own())
            .map(|request| (request.user, request.credential))
            .collect::<BTreeSet<_>>()
    };
    cluster.node.start_kubelet(KUBELET_CONF, &[]);
    wait_until("each client to use the next token", secs(200), || {
        std::thread::sleep(secs(2));
        names[1..].iter().all(|name| tokens(name).len() == 2)
    });
    assert!(tokens("python").iter().all(|(user, _)| user == "system:serviceaccount:team:default"));
    let rotated = Timestamp::now();
    wait_until("each to be served again", secs(30), || served(&pod, rotated).len() == 3);
}

#[test]
fn a_job_ends_a_last_request_is_served_a_policy_holds_and_a_bypass_shows() {
    let cluster = PodNode::start(Layout::of(2));
    let lab = &cluster.lab;
    cluster.namespace("team", labelled());
    make_lease(lab, "held");
    let start = |name: &str, script: &str| {
        cluster.create("team", &cluster.manifest(name, &[PodNode::container("main", script)]))
    };

    // The manifest that `inject` prints works where there is no label.
    cluster.namespace("plain", json!({}));
    let mut spec =
        cluster.manifest("job", &[PodNode::container("main", "kubectl -n team get lease held")])["spec"].take();
    spec["restartPolicy"] = "Never".into();
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"template": {"spec": spec}}});
    lab.kubectl(&["-n=plain", "create", "--validate=strict", "-f", &lab.file("job.yaml", &cluster.inject(&job))]);

    let leaver =
        start("leaver", "trap 'sleep 2; kubectl create -f /lab/last.json; exit' TERM; echo ready; sleep 999 & wait");
    lab.file(
        "last.json",
        &json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "last"}}).to_string(),
    );
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let by_address =
        format!("--server=https://{SERVICE} --certificate-authority={account}/ca.crt --token=$(cat {account}/token)");
    let bypasser = start("bypasser", &format!("exec kubectl {by_address} get pods --watch"));

    lab.kubectl(&words("-n plain wait --for=condition=complete job/job --timeout=120s"));
    assert!(has_sidecar(&lab.api().get("/api/v1/namespaces/plain/pods").json()["items"][0]));
    wait_until("the pod to be ready", secs(60), || leaver.log("main").contains("ready"));
    leaver.delete();
    wait_until("its last request", secs(30), || {
        lab.api().get("/apis/coordination.k8s.io/v1/namespaces/team/leases/last").status == 200
    });

    let ip: std::net::IpAddr = bypasser.wait_for_phase("Running")["status"]["podIP"].as_str().unwrap().parse().unwrap();
    wait_until("the metric", secs(30), || {
        lab.desk.http_get((ip, 27444).into(), "/metrics").unwrap().body.contains("\nleasegate_client_bypassing 1")
    });
    let status = lab.kubectl(&words("-n team exec bypasser -c leasegate -- /leasegate status"));
    eprintln!("{status}");
    assert!(status.starts_with("direct: "), "{status}");

    // No network plugin here enforces policies, so these rules do what the strictest would.
    let fence = |rule: &str| {
        cluster.node.nft(&format!("add rule ip fence passing ip saddr 10.88.0.0/24 tcp dport 6443 {rule} drop"))
    };
    cluster.node.nft("add table ip fence; add chain ip fence passing { type filter hook forward priority -1; }");
    let outcome = |name: &str, phase: &str| -> Value {
        let script = "for i in 1 2 3; do timeout 8 kubectl get lease held; sleep 2; done";
        let mut manifest = cluster.manifest(name, &[PodNode::container("main", script)]);
        manifest["spec"]["restartPolicy"] = "Never".into();
        cluster.create("team", &manifest).wait_for_phase(phase)
    };
    fence(&format!("ct original ip daddr != {}", SERVICE.ip()));
    assert!(has_sidecar(&outcome("service-only", "Succeeded")));
    fence("");
    assert!(has_sidecar(&outcome("shut-in", "Failed")));
}
