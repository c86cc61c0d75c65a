//! Who a real API server thinks that the proxy's callers are, and what the journal keeps of them.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Api, Lab, secs, wait_for};

const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

#[test]
fn only_the_holder_of_the_nodes_key_acts_as_the_node() {
    let lab = Lab::start(1);
    let node = lab.node("worker");
    let proxy = node.start_proxy(&[]);
    let token = lab.kubectl(&["create", "token", "default"]).trim().to_owned();
    let with_token = |api: Api| api.with_token(&token);
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let user = |api: &Api| api.send("POST", WHO_AM_I, &review).json()["status"]["userInfo"]["username"].clone();

    assert_eq!(user(&proxy.api(Some(&node.identity))), node.user());
    assert_eq!(user(&with_token(proxy.api(None))), "system:serviceaccount:default:default");

    let anonymous = proxy.api(None).get("/api/v1/nodes/worker");
    assert_eq!(anonymous.status, 403);
    assert!(anonymous.body.contains("system:anonymous"), "{anonymous:?}");
    assert_eq!(proxy.api(None).with_token("forged").get("/api/v1/nodes/worker").status, 401);

    // The second has the node's name and the cluster's signature, but another key.
    let since = Timestamp::now();
    for impostor in [lab.pki().node("other"), lab.pki().node("worker")] {
        for api in [proxy.api(Some(&impostor)), with_token(proxy.api(Some(&impostor)))] {
            let reply = api.try_send("POST", WHO_AM_I, &review);
            assert!(!reply.as_ref().is_ok_and(|reply| reply.status < 400), "{reply:?}");
        }
    }
    let passed_on: Vec<_> = lab.requests(since).into_iter().filter(|request| request.uri == WHO_AM_I).collect();
    assert!(passed_on.is_empty(), "{passed_on:#?}");
}

#[test]
fn the_journal_has_one_line_for_each_lease_request_and_none_for_others() {
    let lab = Lab::start(2);
    let node = lab.node("worker");
    let proxy = node.start_proxy(&[]);
    proxy.wait_for_healthy(2);
    let api = proxy.api(Some(&node.identity));
    let stranger = proxy.api(None);
    let own = format!("{LEASES}/worker");
    let mut sent = Vec::new();
    let mut send = |api: &Api, method: &str, path: &str, body: &Value| {
        let reply = api.send(method, path, body);
        sent.push((method.to_owned(), u64::from(reply.status)));
        reply.json()
    };

    send(&api, "GET", &own, &Value::Null);
    let created = send(&api, "POST", LEASES, &json!({"metadata": {"name": "worker"}}));
    let mut lease = created.clone();
    for turn in 0..20 {
        lease["spec"]["holderIdentity"] = turn.to_string().into();
        lease = send(&api, "PUT", &own, &lease);
    }
    send(&api, "PUT", &own, &created);
    send(&api, "PUT", &format!("{own}?dryRun=All"), &lease);
    send(&api, "PATCH", &own, &json!({"spec": {"holderIdentity": "patched"}}));
    send(&api, "GET", &format!("{LEASES}/other"), &Value::Null);
    api.get(LEASES);
    api.get("/api/v1/nodes/worker");
    for server in lab.servers() {
        server.process().kill();
    }
    send(&api, "PUT", &own, &lease);
    // Strangers have their own series, which is read last.
    send(&stranger, "GET", &own, &Value::Null);

    for status in [200, 201, 403, 404, 409] {
        assert!(sent.iter().any(|(_, answer)| *answer == status), "nothing got {status}: {sent:?}");
    }
    let lines = wait_for("the journal to catch up", secs(10), || {
        Some(proxy.journal("lease", Timestamp::MIN)).filter(|lines| lines.len() >= sent.len())
    });
    let summary = |line: &Value| (line["method"].as_str().unwrap().to_owned(), line["status"].as_u64().unwrap());
    assert_eq!(lines.iter().map(summary).collect::<Vec<_>>(), sent);

    // An answered attempt can be looked up in its server's own audit log. The last two requests reached none.
    let audited = lab.requests(Timestamp::MIN);
    for line in &lines[..lines.len() - 2] {
        let attempts = line["attempts"].as_array().unwrap();
        let answered: Vec<_> = attempts.iter().filter(|attempt| attempt["status"] == line["status"]).collect();
        assert!(!answered.is_empty(), "{line}");
        for attempt in answered {
            let found: Vec<_> = audited.iter().filter(|request| attempt["audit_id"] == request.audit_id).collect();
            let server = lab.server_at(attempt["backend"].as_str().unwrap());
            let is_the_attempt = found.iter().any(|it| it.server == server.name && it.uri.starts_with(LEASES));
            assert!(is_the_attempt, "{line} led to {found:#?}");
        }
    }
}
