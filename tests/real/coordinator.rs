//! The coordinator, with exactly the rights in deploy/coordinator, registered in real API servers.

mod fixture;
mod lookout;

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use self::fixture::{DEPLOY, DRAINS, REGISTRATION, Scene};
use crate::lab::*;

const HOLD: Duration = secs(2);
const WEBHOOK_TIMEOUT: Duration = secs(5);

#[test]
fn a_cordon_drains_its_server_and_never_depends_on_the_coordinator() {
    let scene = Scene::new();
    an_operator_drains_for_the_whole_cluster(&scene);

    let replicas = scene.start_in_cluster();
    only_a_control_plane_cordon_reaches_the_webhook(&scene);
    a_dry_run_drains_nothing(&scene);
    the_fault_after_a_cordon_causes_no_hedge(&scene);
    the_hold_is_not_repeated_while_the_node_is_written(&scene);
    replicas.iter().for_each(|replica| assert!(replica.stop().success() && !replica.log().contains("forbidden")));

    let replicas = scene.start_outside();
    let first_bundle = scene.bundle();
    a_forged_review_drains_nothing(&scene);
    certificates_are_renewed_with_no_untrusted_moment(&scene, &first_bundle);
    a_cordon_succeeds_with_the_coordinator_hung_denied_or_dead(&scene, &replicas);
}

fn an_operator_drains_for_the_whole_cluster(scene: &Scene) {
    let admin = scene.lab.admin_kubeconfig();
    let order = |verb, server: &Server| {
        scene.lab.desk.run(&[binary(), verb, &server.address().to_string(), "--kubeconfig", &admin])
    };
    let server = scene.proxy.active(&scene.lab);
    assert_eq!(scene.lab.api().send("DELETE", DRAINS, &Value::Null).status, 200);
    order("drain", &server);
    wait_until("the proxy to leave", secs(20), || scene.proxy.active(&scene.lab).ip != server.ip);
    assert_eq!(scene.proxy.backend(&server)["state"], "draining");

    // Writers that race lose nothing, and neither does applying the manifests again.
    let servers = scene.lab.servers();
    std::thread::scope(|scope| servers.iter().for_each(|server| drop(scope.spawn(|| order("drain", server)))));
    scene.lab.kubectl(&["apply", "-k", DEPLOY]);
    assert_eq!(scene.drained().len(), 3);
    assert_eq!(scene.renew().status, 200, "draining every server leaves the node working");
    std::thread::scope(|scope| servers.iter().for_each(|server| drop(scope.spawn(|| order("undrain", server)))));
    assert!(scene.drained().is_empty() && order("undrain", &server).contains("was not drained"));
    scene.proxy.wait_for_healthy(3);
}

fn only_a_control_plane_cordon_reaches_the_webhook(scene: &Scene) {
    let api = scene.lab.api();
    let before = scene.webhook_calls();
    scene.lab.kubectl(&["cordon", "worker"]);
    scene.lab.kubectl(&["label", "node", "cp-1", "a=b"]);
    write_status(&api, "cp-1");
    assert_eq!((scene.webhook_calls(), scene.drained()), (before, vec![]));
}

fn a_dry_run_drains_nothing(scene: &Scene) {
    let before = scene.webhook_calls();
    scene.lab.kubectl(&["cordon", "cp-1", "--dry-run=server"]);
    assert_eq!((scene.webhook_calls(), scene.drained()), (before + 1, vec![]));
}

/// The Service takes the replicas in turn, so the repeated review goes to the one that did not publish.
fn the_hold_is_not_repeated_while_the_node_is_written(scene: &Scene) {
    let api = scene.lab.api();
    let _kubelet = Background::every(secs(1), move || write_status(&api, "cp-2"));
    // A second hold would make every try take 4 s; a busy machine makes only some of them slow.
    let quick = (0..8).any(|_| {
        let calls = scene.webhook_calls();
        let start = Instant::now();
        scene.lab.kubectl(&["cordon", "cp-2"]);
        let took = start.elapsed();
        let reviews = scene.webhook_calls() - calls;
        println!("kubectl cordon took {took:.2?}, in {reviews} reviews");
        scene.lab.kubectl(&["uncordon", "cp-2"]);
        wait_until("the drain to be lifted", secs(20), || scene.drained().is_empty());
        reviews > 1 && (HOLD..secs(3)).contains(&took)
    });
    assert!(quick);
}

fn the_fault_after_a_cordon_causes_no_hedge(scene: &Scene) {
    let Scene { lab, proxy, .. } = scene;
    proxy.wait_for_healthy(3);
    let victim = proxy.active(lab);
    lab.kubectl(&["cordon", &victim.name]);
    let since = Timestamp::now();
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
    (0..20).for_each(|_| assert_eq!(scene.renew().status, 200));
    let records =
        wait_for("the journal", secs(10), || Some(proxy.journal("lease", since)).filter(|all| all.len() == 40));
    for record in records {
        let attempts = record["attempts"].as_array().unwrap();
        assert!(attempts.len() == 1 && attempts[0]["backend"] != victim.address().to_string(), "{record}");
    }
    assert_eq!(scene.drained(), [victim.ip.to_string()]);
    // On an idle machine the reconciler alone would beat the fault, so look at the head start too.
    let published: Timestamp = scene.drains()[0]["since"].as_str().unwrap().parse().unwrap();
    assert!(published + HOLD <= since, "published at {published}, and the cordon returned at {since}");

    lab.heal();
    let said =
        lab.desk.run(&[binary(), "undrain", &victim.address().to_string(), "--kubeconfig", &lab.admin_kubeconfig()]);
    assert!(said.contains(&format!("kubectl uncordon {}", victim.name)), "{said}");
    lab.kubectl(&["uncordon", &victim.name]);
    wait_until("the uncordon to lift the drain", secs(60), || proxy.backend(&victim)["state"] == "healthy");
}

fn a_forged_review_drains_nothing(scene: &Scene) {
    let url = scene.webhook()["clientConfig"]["url"].as_str().unwrap().to_owned();
    let secret_path = &url[url.rfind('/').unwrap()..];
    let forge = |path: &str, name: &str| {
        // The review claims the role, and a real server's address.
        let old = scene.lab.servers()[0].node_object(name);
        let mut new = old.clone();
        new["spec"] = json!({"unschedulable": true});
        let request = json!({
            "uid": "1", "name": name, "operation": "UPDATE", "userInfo": {}, "dryRun": false, "object": new, "oldObject": old,
            "kind": {"group": "", "version": "v1", "kind": "Node"},
            "resource": {"group": "", "version": "v1", "resource": "nodes"},
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        scene.replica(0).try_send("POST", path, &review)
    };
    for path in ["/", "/0123456789abcdef0123456789abcdef", &secret_path[..20]] {
        // The refusal may come as a reset, since the body is left unread.
        assert!(forge(path, "cp-1").ok().is_none_or(|reply| reply.status == 404));
    }
    for name in ["worker", "nobody", "../nodes/cp-1"] {
        assert_eq!(forge(secret_path, name).unwrap().json()["response"]["allowed"], true);
    }
    assert_eq!(scene.replica(0).send("POST", secret_path, &json!([])).status, 400);
    assert!(scene.drained().is_empty());
}

fn certificates_are_renewed_with_no_untrusted_moment(scene: &Scene, first_bundle: &str) {
    let first_ca = first_bundle.rsplit("-----BEGIN").next().unwrap();
    wait_until("the first CA to be retired", secs(90), || {
        (0..2).for_each(|replica| assert_eq!(scene.replica(replica).get("/healthz").status, 200));
        !scene.bundle().contains(first_ca)
    });
    // The coordinator may recreate the ConfigMap with the rights that it has.
    assert_eq!(scene.lab.api().send("DELETE", DRAINS, &Value::Null).status, 200);
    assert!(scene.set_cordon("cp-3", true) >= HOLD, "the API server trusts the new certificate");
    assert_eq!(scene.drained().len(), 1);
    scene.set_cordon("cp-3", false);
    wait_until("the drain to be lifted", secs(20), || scene.drained().is_empty());
}

fn a_cordon_succeeds_with_the_coordinator_hung_denied_or_dead(scene: &Scene, replicas: &[Process; 2]) {
    let lab = &scene.lab;
    replicas[1].kill();
    replicas[0].signal(Signal::STOP);
    let took = scene.set_cordon("cp-1", true);
    assert!((WEBHOOK_TIMEOUT..2 * WEBHOOK_TIMEOUT).contains(&took), "one timeout and no more, not {took:?}");
    replicas[0].signal(Signal::CONT);
    wait_until("the reconciler to make up for it", secs(40), || scene.drained() == [lab.servers()[0].ip.to_string()]);
    assert_eq!(lab.api().send("DELETE", "/api/v1/nodes/cp-1", &Value::Null).status, 200);
    wait_until("the drain to go with its Node", secs(60), || scene.drained().is_empty());

    lab.kubectl(&["-n", "kube-system", "delete", "rolebinding", "leasegate-coordinator"]);
    wait_until("the coordinator to say what it lacks", secs(30), || replicas[0].log().contains("kubectl apply -k"));
    assert!(scene.set_cordon("cp-2", true) < WEBHOOK_TIMEOUT && replicas[0].is_running());
    replicas[0].kill();
    assert!(scene.set_cordon("cp-3", true) < WEBHOOK_TIMEOUT);

    lab.kubectl(&["delete", "--ignore-not-found", "--wait=false", "-k", DEPLOY]);
    assert_eq!(lab.api().get(REGISTRATION).status, 404);
}

fn write_status(api: &Api, node: &str) {
    let patch = json!({"status": {"nodeInfo": {"bootID": Timestamp::now()}}});
    assert_eq!(api.send("PATCH", &format!("/api/v1/nodes/{node}/status"), &patch).status, 200);
}
