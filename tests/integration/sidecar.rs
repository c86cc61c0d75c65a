//! `run --in-cluster`: a proxy that starts from a pod's service account and the Service address.

use std::os::unix::fs::MetadataExt;

use crate::harness::*;

const OPERATOR: &str = "system:serviceaccount:operators:widgets";

async fn sidecar(discovery: Discovery) -> Rig {
    let mut rig = Rig::new(3, &[HEDGING]).await;
    rig.cluster.allow_discovery(discovery);
    rig.cluster.allow_drains(discovery != Discovery::Denied);
    let service = rig.cluster.front(&rig.cluster.servers).await.unwrap();
    let token = rig.cluster.token(OPERATOR);
    rig.write("account/token", &token);
    rig.write("account/ca.crt", rig.cluster.server_ca().pem());
    rig.write("account/namespace", "operators");
    rig.login = Login::token(&token);
    rig.arguments = vec!["--in-cluster".into(), "--service-account-dir".into(), rig.name("account")];
    rig.arguments.extend(["--export-kubeconfig".into(), rig.name("exported")]);
    rig.environment = vec![
        ("KUBERNETES_SERVICE_HOST", service.ip().to_string()),
        ("KUBERNETES_SERVICE_PORT", service.port().to_string()),
    ];
    rig.start().await;
    rig
}

#[tokio::test]
async fn the_main_container_is_handed_a_kubeconfig_that_follows_its_own_token() {
    let rig = sidecar(Discovery::Slices).await;
    rig.settle().await;
    let text = rig.read("exported");
    assert_eq!(text, rig.read("state/kubeconfig"));
    assert_ne!(rig.path("exported").metadata().unwrap().mode() & 0o004, 0, "the main container has its own user");
    let kubeconfig: Value = serde_saphyr::from_str(&text).unwrap();
    assert_eq!(kubeconfig["users"][0]["user"], json!({"tokenFile": rig.name("account/token")}));
    assert_eq!(kubeconfig["contexts"][0]["context"]["namespace"], "operators");

    rig.renew(&rig.client().await).await;
    let status = rig.status().await;
    assert_eq!(status["client"], OPERATOR);
    assert!(status["renewals"].as_u64() >= Some(1));
    assert_eq!(rig.user_with(&Login::default()).await.as_deref(), Some("system:anonymous"));
}

#[tokio::test]
async fn token_rotation_is_followed_and_both_tokens_are_the_clients() {
    let rig = sidecar(Discovery::Slices).await;
    rig.settle().await;
    let old = rig.client().await;
    let next = rig.cluster.token(OPERATOR);
    rig.write("account/token", &next);
    let bearer = format!("Bearer {next}");
    let uses_next = |request: &ReceivedRequest| request.is_own() && request.headers["authorization"] == bearer;
    until("the proxy uses the new token", async || !rig.cluster.seen(uses_next).is_empty()).await;

    // client-go reads the file once a minute.
    rig.renew(&old).await;
    rig.cluster.revoke(rig.login.token.as_ref().unwrap());
    let new = rig.connect(&Login::token(&next), Protocol::Http2).await.unwrap();
    rig.renew_for(&new, ms(1500)).await;
    rig.settle().await;
    assert!(rig.records_in("strangers", "lease").is_empty());
    assert_eq!(get(&old, SERVICES).await.status(), 401, "the proxy swapped a caller's token for its own");
}

#[tokio::test]
async fn with_discovery_denied_leases_are_hedged_over_separate_connections_to_the_service() {
    futures_util::future::join_all([MockFault::Silent, MockFault::StorageLoss].map(|fault| async move {
        let rig = sidecar(Discovery::Denied).await;
        let client = rig.client().await;
        for _ in 0..3 {
            let hidden = served_by(&get(&client, LEASE).await);
            rig.cluster.server(&hidden.to_string()).unwrap().fail(fault);
            let answer = call(&client, rig.lease_put("?timeout=5s")).await;
            assert_eq!(answer.status(), 200, "{fault:?}: {answer:?}");
            assert_ne!(served_by(&answer), hidden);
            rig.heal_all();
        }
    }))
    .await;
}

#[tokio::test]
async fn with_discovery_denied_a_watch_leaves_a_hidden_server_that_has_failed() {
    futures_util::future::join_all([MockFault::Silent, MockFault::StorageLoss].map(|fault| async move {
        let rig = sidecar(Discovery::Denied).await;
        let client = rig.client().await;
        let mut watch = Watch::open(&client).await;
        rig.cluster.server(&watch.server.to_string()).unwrap().fail(fault);
        watch.ends_cleanly().await;
        // The Service may well choose the same server again.
        until("a watch opens elsewhere", async || Watch::open(&client).await.server != watch.server).await;
    }))
    .await;
}

#[tokio::test]
async fn outside_a_pod_the_missing_variable_is_named() {
    let mut rig = Rig::new(1, &[]).await;
    rig.arguments = vec!["--in-cluster".into(), "--service-account-dir".into(), rig.name("account")];
    assert_mentions(&rig.refusal().await, &["KUBERNETES_SERVICE_HOST"]);
}
