//! client-go's leader election in a pod. kube-scheduler with no kubeconfig calls `InClusterConfig()`.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::labelled;
use crate::chart::operator::Operator;
use crate::lab::*;

const LIMIT: std::time::Duration = secs(3);

/// Its Lease has the pod's name.
fn leader(namespace: &str, name: &str) -> Value {
    let flags = format!("--leader-elect-resource-namespace={namespace} --leader-elect-resource-name={name}");
    PodNode::container("main", &format!("exec kube-scheduler --secure-port=0 {flags}"))
}

fn has_lost(pod: &Pod) -> bool {
    pod.log("main").contains("Leaderelection lost")
}

/// kube-proxy chooses a server at random, so this starts leaders until one is on `server`.
fn direct_leader_on<'a>(cluster: &'a PodNode, server: &Server) -> Pod<'a> {
    wait_for("a direct leader on that server", secs(300), || {
        let name = format!("direct-{}", fastrand::u32(..));
        let since = Timestamp::now();
        let pod = cluster.create("plain", &cluster.manifest(&name, &[leader("plain", &name)]));
        cluster.lab.leases.wait_for_renewals(&name, 1);
        let last = cluster
            .lab
            .requests(since)
            .into_iter()
            .rfind(|request| request.uri.contains(&name) && request.user.contains(":plain:"));
        if last.unwrap().server == server.name {
            return Some(pod);
        }
        pod.delete();
        None
    })
}

#[test]
fn two_operators_keep_their_leases_through_a_power_off_and_a_storage_loss() {
    survive([Fault::PowerOff, Fault::StorageLoss]);
}

#[test]
fn two_operators_keep_their_leases_through_a_freeze_and_a_member_removal() {
    survive([Fault::Freeze, Fault::MemberRemoval]);
}

fn survive(faults: [Fault; 2]) {
    let cluster = PodNode::start(Layout::of(3).stacked());
    let lab = &cluster.lab;
    for (namespace, labels) in [("one", labelled()), ("two", labelled()), ("plain", json!({}))] {
        cluster.namespace(namespace, labels);
    }
    let watcher = PodNode::container("watcher", "exec kubectl proxy --unix-socket=/lab/watcher.sock");
    let operators = [
        cluster.create("one", &cluster.manifest("first", &[leader("one", "first"), watcher])),
        cluster.create("two", &cluster.manifest("second", &[leader("two", "second")])),
    ];
    for operator in &operators {
        operator.wait_for_phase("Running");
        operator.sidecar().wait_for_healthy(3);
    }
    let log =
        cluster.node.spawn("watcher", &["sh", "-c", &format!("exec tail -F {}", operators[0].log_files("watcher"))]);
    drop(tick(&lab.servers()[0]));
    let mut client = Client::at(lab.dir().join("watcher.sock"), log, "watcher");
    client.keep_watching(3);
    lab.wait_for_caches();

    // Watches that open with the pod go through the Service, and may be on another server than its renewals.
    for (fault, verb) in faults.into_iter().flat_map(|fault| [(fault, "watch"), (fault, "update")]) {
        lab.heal();
        let sidecar = operators[0].sidecar();
        sidecar.wait_for_healthy(3);
        let mut requests =
            lab.requests(Timestamp::MIN).into_iter().filter(|it| it.user.contains(":one:") && !it.is_own());
        let last =
            requests.rfind(|it| it.verb == verb && (verb != "watch" || it.uri.contains("/default/services"))).unwrap();
        let victim = [lab.servers().into_iter().find(|server| server.name == last.server).unwrap()];
        lab.prepare(fault, &victim);
        let direct = direct_leader_on(&cluster, &victim[0]);
        let _ticks = tick(lab.servers().iter().find(|server| server.ip != victim[0].ip).unwrap());
        client.reset();
        let since = Timestamp::now();
        lab.strike(fault, &victim);
        wait_until("the pod with no label to lose its Lease", secs(40), || has_lost(&direct));
        direct.delete();

        let seen = client.experience();
        let gaps = operators.each_ref().map(|operator| lab.leases.longest_gap(&operator.name, since));
        eprintln!(
            "{fault}, of the server with its last {verb}: longest gaps {gaps:.2?}, watches deaf for {:.2} s",
            seen.worst_silence
        );
        assert!(gaps.iter().all(|gap| *gap <= LIMIT) && !operators.iter().any(has_lost), "{fault}: {gaps:?}");
        assert!(seen.worst_silence <= LIMIT.as_secs_f64() && seen.relists == 0, "{fault}: {seen:?}");
        for namespace in ["one", "two"] {
            let relists = lab.lists(&format!("system:serviceaccount:{namespace}:default"), since);
            assert!(relists.is_empty(), "{fault}: {relists:#?}");
        }
    }
}

#[test]
fn one_label_protects_an_operator_that_the_doctor_names_and_its_journal_outlives_its_container() {
    let cluster = PodNode::start(Layout::of(2));
    let lab = &cluster.lab;
    let operator = Operator::new(lab);
    cluster.namespace("capi", json!({}));
    let pod = cluster.manifest("manager", &[leader("capi", "manager")]);
    let template = json!({"metadata": {"labels": {"app": "manager"}}, "spec": pod["spec"]});
    let spec = json!({"selector": {"matchLabels": {"app": "manager"}}, "template": template});
    let metadata = json!({"name": "manager", "namespace": "capi"});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec});
    lab.apply(&deployment.to_string());
    lab.leases.wait_for_renewals("manager", 1);
    let doctor = |more: &[&str]| {
        lab.desk.output(&[&[binary(), "doctor", "--kubeconfig", &lab.admin_kubeconfig()], more].concat())
    };
    let diagnose = || serde_json::from_slice::<Value>(&doctor(&["-o", "json"]).stdout).unwrap();
    let before = diagnose();
    assert!(!before["leaders"].to_string().contains("leasegate-"), "{before:#}");
    eprint!("{}", String::from_utf8_lossy(&doctor(&[]).stdout));
    let workload = &before["workloads"][0];
    assert!(workload["name"] == "deployment/manager" && workload["protected"] == false, "{before:#}");
    if PodNode::has_injector() {
        lab.desk.sh(&format!("export KUBECONFIG={}; {}", lab.admin_kubeconfig(), workload["advice"].as_str().unwrap()));
    } else {
        lab.apply(&cluster.inject(&deployment));
    }
    let lease = || lab.api().get("/apis/coordination.k8s.io/v1/namespaces/capi/leases/manager").json()["spec"].take();
    wait_until("the new pod to lead", secs(120), || {
        lease()["leaseTransitions"].as_u64() > Some(0) && lease()["holderIdentity"] != ""
    });
    let pod = cluster.pod("capi", lease()["holderIdentity"].as_str().unwrap().split('_').next().unwrap());
    let after = diagnose()["workloads"][0].take();
    assert!(after["protected"] == true && after["leader_changes"].as_u64() > Some(0), "{after:#}");
    assert_eq!(operator.status()["sidecars"], json!({format!("{REGISTRY}/leasegate:good"): 1}));

    let since = Timestamp::now();
    signal(pod.sidecar_pid(), Signal::KILL);
    lab.leases.wait_for_renewals("manager", 6);
    eprintln!("a killed sidecar: longest gap {:.1?}", lab.leases.longest_gap("manager", since));
    assert!(!has_lost(&pod) && pod.sidecar().status()["restarts"] == 1);

    lab.etcd().signal(Signal::STOP);
    wait_until("it to lose its Lease", secs(60), || has_lost(&pod));
    lab.etcd().signal(Signal::CONT);
    lab.leases.wait_for_renewals("manager", 2);
    eprint!("{}", operator.leasegate("report --fleet"));
    let report = operator.json("report --fleet")["leaders"][0].take();
    assert_eq!(report["name"], format!("capi/{}", pod.name), "{report:#}");
    assert!(report["incidents"].to_string().contains("etcd"), "{report:#}");
}
