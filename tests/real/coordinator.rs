//! The coordinator, with exactly the rights in deploy/coordinator, registered in real API servers.

pub mod fixture;
mod lookout;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use self::fixture::{Coordinated, DEPLOY, DRAINS, REGISTRATION};
use crate::lab::*;

const HOLD: Duration = secs(2);
const WEBHOOK_TIMEOUT: Duration = secs(5);

#[test]
fn an_operator_drains_for_the_whole_cluster() {
    let cluster = Coordinated::new();
    let admin = cluster.lab.admin_kubeconfig();
    let order = |verb, server: &Server| {
        cluster.lab.desk.run(&[binary(), verb, &server.address().to_string(), "--kubeconfig", &admin])
    };
    let server = cluster.proxy.active(&cluster.lab);
    assert_eq!(cluster.lab.api().send("DELETE", DRAINS, &Value::Null).status, 200);
    order("drain", &server);
    wait_until("the proxy to leave", secs(20), || cluster.proxy.active(&cluster.lab).ip != server.ip);
    assert_eq!(cluster.proxy.backend(&server)["state"], "draining");

    // Writers that race lose nothing, and neither does applying the manifests again.
    let servers = cluster.lab.servers();
    let order_all_at_once = |verb| {
        std::thread::scope(|scope| {
            for server in &servers {
                scope.spawn(move || order(verb, server));
            }
        });
    };
    order_all_at_once("drain");
    cluster.lab.kubectl(&["apply", "-k", DEPLOY]);
    assert_eq!(cluster.drained().len(), 3);
    assert_eq!(cluster.renew().status, 200, "draining every server leaves the node working");
    order_all_at_once("undrain");
    assert!(cluster.drained().is_empty() && order("undrain", &server).contains("was not drained"));
    cluster.proxy.wait_for_healthy(3);
}

#[test]
fn each_drain_has_one_event_and_the_metrics_tell_a_failed_server_from_a_drained_one() {
    let cluster = Coordinated::new();
    let lab = &cluster.lab;
    let _replicas = cluster.start_in_cluster();
    let servers = lab.servers();
    lab.desk.run(&[binary(), "drain", "cp-2", "--kubeconfig", &lab.admin_kubeconfig()]);
    cluster.set_cordon("cp-1", true);
    lab.strike(Fault::StorageLoss, &servers[2..]);
    let series = |name: &str, server: usize, value: u8| {
        format!("leasegate_coordinator_server_{name}{{server=\"{}\"}} {value}", servers[server].address())
    };
    let expected = [series("healthy", 0, 1), series("drained", 1, 1), series("healthy", 2, 0), series("drained", 2, 0)];
    wait_until("the metrics", secs(60), || {
        [0, 1]
            .map(|replica| cluster.metrics(replica))
            .iter()
            .all(|page| expected.iter().all(|line| page.contains(line)))
    });
    let events = lab.kubectl(&words("get events -A --no-headers --field-selector=reason=LeasegateDrained"));
    assert!(events.lines().count() == 2 && events.contains("node/cp-1") && events.contains("node/cp-2"), "{events}");
    assert!(lab.kubectl(&["describe", "node", "cp-2"]).contains("drained by the operator"));
}

#[test]
fn only_a_control_plane_cordon_reaches_the_webhook() {
    let cluster = Coordinated::new();
    let _replicas = cluster.start_in_cluster();
    let api = cluster.lab.api();
    let before = cluster.webhook_calls();
    cluster.lab.kubectl(&["cordon", "worker"]);
    cluster.lab.kubectl(&["label", "node", "cp-1", "a=b"]);
    write_status(&api, "cp-1");
    assert_eq!((cluster.webhook_calls(), cluster.drained()), (before, vec![]));
}

#[test]
fn a_dry_run_drains_nothing() {
    let cluster = Coordinated::new();
    let _replicas = cluster.start_in_cluster();
    let before = cluster.webhook_calls();
    cluster.lab.kubectl(&["cordon", "cp-1", "--dry-run=server"]);
    assert_eq!((cluster.webhook_calls(), cluster.drained()), (before + 1, vec![]));
}

/// The Service takes the replicas in turn, so the repeated review goes to the one that did not publish.
#[test]
fn the_hold_is_not_repeated_while_the_node_is_written() {
    let cluster = Coordinated::new();
    let _replicas = cluster.start_in_cluster();
    let api = cluster.lab.api();
    let _kubelet = Background::every(secs(1), move || write_status(&api, "cp-2"));
    // A second hold would make every try take two; a busy machine makes only some of them slow.
    let quick = (0..8).any(|_| {
        let calls = cluster.webhook_calls();
        let start = Instant::now();
        cluster.lab.kubectl(&["cordon", "cp-2"]);
        let took = start.elapsed();
        let reviews = cluster.webhook_calls() - calls;
        println!("kubectl cordon took {took:.2?}, in {reviews} reviews");
        cluster.lab.kubectl(&["uncordon", "cp-2"]);
        wait_until("the drain to be lifted", secs(20), || cluster.drained().is_empty());
        reviews > 1 && (HOLD..2 * HOLD).contains(&took)
    });
    assert!(quick);
}

#[test]
fn the_reconciler_reads_only_the_control_planes_nodes_from_etcd() {
    let cluster = Coordinated::new();
    let since = Timestamp::now();
    let _replicas = cluster.start_in_cluster();
    let of_nodes = |verb: &str| {
        let requests = cluster.lab.requests(since).into_iter().filter(|it| it.user.ends_with(":leasegate-coordinator"));
        requests
            .filter(|it| it.verb == verb && it.uri.starts_with("/api/v1/nodes"))
            .map(|it| it.uri)
            .collect::<Vec<_>>()
    };
    let host = format!("/api/v1/nodes/{}", cluster.lab.servers()[0].name);
    wait_until("a few rounds", secs(90), || of_nodes("get").iter().filter(|uri| uri.starts_with(&host)).count() > 3);
    let lists = of_nodes("list");
    assert!(lists.iter().all(|uri| uri.contains("resourceVersion=0")), "{lists:?}");
}

#[test]
fn the_fault_after_a_cordon_causes_no_hedge() {
    let cluster = Coordinated::new();
    let replicas = cluster.start_in_cluster();
    let Coordinated { lab, proxy, .. } = &cluster;
    proxy.wait_for_healthy(3);
    let victim = proxy.active(lab);
    lab.kubectl(&["cordon", &victim.name]);
    let since = Timestamp::now();
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
    for _ in 0..20 {
        assert_eq!(cluster.renew().status, 200);
    }
    let records =
        wait_for("the journal", secs(10), || Some(proxy.journal("lease", since)).filter(|all| all.len() == 40));
    for record in records {
        let attempts = record["attempts"].as_array().unwrap();
        assert!(attempts.len() == 1 && attempts[0]["backend"] != victim.address().to_string(), "{record}");
    }
    assert_eq!(cluster.drained(), [victim.ip.to_string()]);
    // On an idle machine the reconciler alone would beat the fault, so look at the head start too.
    let published: Timestamp = cluster.drains()[0]["since"].as_str().unwrap().parse().unwrap();
    assert!(published + HOLD <= since, "published at {published}, and the cordon returned at {since}");

    lab.heal();
    let said =
        lab.desk.run(&[binary(), "undrain", &victim.address().to_string(), "--kubeconfig", &lab.admin_kubeconfig()]);
    assert!(said.contains(&format!("kubectl uncordon {}", victim.name)), "{said}");
    lab.kubectl(&["uncordon", &victim.name]);
    wait_until("the uncordon to lift the drain", secs(60), || proxy.backend(&victim)["state"] == "healthy");
    for replica in replicas {
        assert!(replica.stop().success() && !replica.log().contains("forbidden"));
    }
}

#[test]
fn a_forged_review_drains_nothing() {
    let cluster = Coordinated::new();
    let _replicas = cluster.start_outside();
    let url = cluster.webhook()["clientConfig"]["url"].as_str().unwrap().to_owned();
    let secret_path = &url[url.rfind('/').unwrap()..];
    let forge = |path: &str, name: &str| {
        // The review claims the role, and a real server's address.
        let old = cluster.lab.servers()[0].node_object(name);
        let mut new = old.clone();
        new["spec"] = json!({"unschedulable": true});
        let request = json!({
            "uid": "1", "name": name, "operation": "UPDATE", "userInfo": {}, "dryRun": false, "object": new, "oldObject": old,
            "kind": {"group": "", "version": "v1", "kind": "Node"},
            "resource": {"group": "", "version": "v1", "resource": "nodes"},
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        cluster.replica(0).try_send("POST", path, &review)
    };
    for path in ["/", "/0123456789abcdef0123456789abcdef", &secret_path[..20]] {
        // The refusal may come as a reset, since the body is left unread.
        assert!(forge(path, "cp-1").ok().is_none_or(|reply| reply.status == 404));
    }
    for name in ["worker", "nobody", "../nodes/cp-1"] {
        assert_eq!(forge(secret_path, name).unwrap().json()["response"]["allowed"], true);
    }
    assert_eq!(cluster.replica(0).send("POST", secret_path, &json!([])).status, 400);
    assert!(cluster.drained().is_empty());
}

#[test]
fn certificates_are_renewed_with_no_untrusted_moment() {
    let cluster = Coordinated::new();
    let _replicas = cluster.start_outside();
    let first_bundle = cluster.bundle();
    let first_ca = first_bundle.rsplit("-----BEGIN").next().unwrap();
    wait_until("the first CA to be retired", secs(90), || {
        for replica in 0..2 {
            assert_eq!(cluster.replica(replica).get("/healthz").status, 200);
        }
        !cluster.bundle().contains(first_ca)
    });
    // The coordinator may recreate the ConfigMap with the rights that it has.
    assert_eq!(cluster.lab.api().send("DELETE", DRAINS, &Value::Null).status, 200);
    assert!(cluster.set_cordon("cp-3", true) >= HOLD, "the API server trusts the new certificate");
    assert_eq!(cluster.drained().len(), 1);
    cluster.set_cordon("cp-3", false);
    wait_until("the drain to be lifted", secs(20), || cluster.drained().is_empty());
}

#[test]
fn a_cordon_succeeds_while_the_coordinator_hangs_and_is_drained_afterwards() {
    let cluster = Coordinated::new();
    let replicas = cluster.start_outside();
    let lab = &cluster.lab;
    replicas[1].kill();
    replicas[0].signal(Signal::STOP);
    let took = cluster.set_cordon("cp-1", true);
    assert!((WEBHOOK_TIMEOUT..2 * WEBHOOK_TIMEOUT).contains(&took), "one timeout and no more, not {took:?}");
    replicas[0].signal(Signal::CONT);
    wait_until("the reconciler to make up for it", secs(40), || cluster.drained() == [lab.servers()[0].ip.to_string()]);
    assert_eq!(lab.api().send("DELETE", "/api/v1/nodes/cp-1", &Value::Null).status, 200);
    wait_until("the drain to go with its Node", secs(60), || cluster.drained().is_empty());
}

#[test]
fn a_cordon_does_not_wait_for_a_coordinator_that_lacks_its_rights() {
    let cluster = Coordinated::new();
    let replicas = cluster.start_outside();
    cluster.lab.kubectl(&["-n", "kube-system", "delete", "rolebinding", "leasegate-coordinator"]);
    wait_until("the coordinator to say what it lacks", secs(30), || replicas[0].log().contains("kubectl apply -k"));
    assert!(cluster.set_cordon("cp-2", true) < WEBHOOK_TIMEOUT);
    assert!(replicas[0].is_running());
}

#[test]
fn a_cordon_does_not_wait_for_a_dead_coordinator_and_its_removal_takes_the_webhook_along() {
    let cluster = Coordinated::new();
    for replica in cluster.start_outside() {
        replica.kill();
    }
    assert!(cluster.set_cordon("cp-3", true) < WEBHOOK_TIMEOUT);

    cluster.lab.kubectl(&["delete", "--ignore-not-found", "--wait=false", "-k", DEPLOY]);
    assert_eq!(cluster.lab.api().get(REGISTRATION).status, 404);
}

fn write_status(api: &Api, node: &str) {
    let patch = json!({"status": {"nodeInfo": {"bootID": Timestamp::now()}}});
    assert_eq!(api.send("PATCH", &format!("/api/v1/nodes/{node}/status"), &patch).status, 200);
}
