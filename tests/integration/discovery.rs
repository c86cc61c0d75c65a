//! The proxy finds the API servers, follows changes, and is never stranded by a bad list.

use std::net::SocketAddr;

use crate::harness::*;

#[tokio::test]
async fn a_node_finds_every_server_and_follows_the_endpoints() {
    let (mut rig, _) = Rig::running(3, &[]).await;
    let added = rig.cluster.add().unwrap();
    rig.cluster.advertise(&rig.cluster.addresses());
    let entry = rig.until_state(&added, "healthy").await;
    assert!(entry["sources"].as_array().unwrap().contains(&json!("discovered")));
    assert!(rig.status().await["discovery_age_seconds"].is_number());
}

#[tokio::test]
async fn endpoint_slices_are_used_where_they_are_allowed() {
    let mut rig = Rig::new(3, &[]).await;
    rig.cluster.allow_discovery(Discovery::Slices);
    rig.start_and_settle().await;
    let added = rig.cluster.add().unwrap();
    rig.cluster.advertise(&rig.cluster.addresses());
    rig.until_state(&added, "healthy").await;
}

#[tokio::test]
async fn with_discovery_denied_the_configured_backends_serve() {
    let mut rig = Rig::new(2, &[]).await;
    rig.cluster.allow_discovery(Discovery::Denied);
    rig.cluster.allow_drains(false);
    rig.add_backend(rig.cluster.servers[1].address());
    rig.start().await;
    rig.until_state(&rig.cluster.servers[1], "healthy").await;
    let client = rig.client().await;
    rig.renew(&client).await;
    rig.cluster.servers[1].fail(MockFault::Terminated);
    rig.renew(&client).await;
}

#[tokio::test]
async fn ipv6_servers_are_found_used_and_remembered() {
    for discovery in [Discovery::Endpoints, Discovery::Slices] {
        let mut rig = Rig::new(1, &[]).await;
        rig.cluster.allow_discovery(discovery);
        let six = rig.cluster.add_at("[::1]:0".parse().unwrap()).unwrap();
        rig.cluster.advertise(&rig.cluster.addresses());
        rig.start_and_settle().await;
        rig.stop().await;
        rig.cluster.servers[0].fail(MockFault::Terminated);
        rig.start().await;
        assert_eq!(served_by(&get(&rig.client().await, LEASE).await), six.address());
    }
}

#[tokio::test]
async fn the_listener_and_the_kubeconfigs_server_may_be_ipv6() {
    let mut rig = Rig::new(1, &[]).await;
    let six = rig.cluster.add_at("[::1]:0".parse().unwrap()).unwrap();
    six.present(&rig.cluster.server_ca().serving(&["::1"]).unwrap(), true).unwrap();
    rig.cluster.allow_discovery(Discovery::Denied);
    rig.write(
        "kubelet.conf",
        KubeconfigBuilder::new(six.address(), rig.cluster.server_ca()).certificate(&rig.identity),
    );
    rig.listen = "[::1]:0".into();
    rig.start().await;
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn a_backend_may_be_given_by_name() {
    let mut rig = Rig::new(1, &[]).await;
    let four = rig.cluster.add_at("127.0.0.1:0".parse().unwrap()).unwrap();
    let port = four.address().port();
    // On some hosts the name leads here as well.
    rig.cluster.add_at(format!("[::1]:{port}").parse().unwrap()).unwrap();
    rig.add_backend(format!("localhost:{port}"));
    rig.start().await;
    assert_eq!(rig.until_state(&four, "healthy").await["sources"], json!(["configured"]));
    assert!(rig.ask(&["drain", &format!("localhost:{port}")]).await.success);
    rig.until_state(&four, "draining").await;
}

#[tokio::test]
async fn a_full_rollout_costs_no_renewal_and_the_new_servers_are_remembered() {
    let (mut rig, client) = Rig::running(3, &[HEDGING]).await;
    for step in 0..3 {
        let mut watch = Watch::open(&client).await;
        let added = rig.cluster.add().unwrap();
        rig.cluster.advertise(&rig.cluster.addresses()[step..]);
        rig.until_state(&added, "healthy").await;
        let old = rig.cluster.servers[step].clone();
        old.fail(MockFault::StorageLoss);
        rig.renew_for(&client, ms(500)).await;
        old.fail(MockFault::Silent);
        rig.cluster.advertise(&rig.cluster.addresses()[step + 1..]);
        rig.renew(&client).await;
        if watch.server == old.address() {
            watch.ends_cleanly().await;
        }
    }
    rig.kill().await;
    rig.cluster.allow_discovery(Discovery::Denied);
    rig.start().await;
    rig.renew(&rig.client().await).await;
    assert_eq!(serde_json::from_str::<Value>(&rig.read("state/backends.json")).unwrap()["version"], 1);
}

#[tokio::test]
async fn an_empty_or_corrupt_answer_erases_nothing() {
    let (rig, client) = Rig::running(3, &[]).await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.advertise(&[]);
    rig.until_asked("/endpoints/", 2).await;
    for body in ["<html>", r#"{"subsets":[{"addresses":[{"ip":"nonsense"}],"ports":[{"port":70000}]}]}"#] {
        rig.cluster.clear_scripts();
        rig.cluster.script(Script::when(|request| request.has("/endpoints/"), Action::Body(body.into())).always());
        rig.until_asked("/endpoints/", 2).await;
    }
    watch.hears(&rig).await;
    for server in &rig.cluster.servers[..2] {
        server.fail(MockFault::Terminated);
    }
    rig.renew(&client).await;
}

#[tokio::test]
async fn a_dropped_server_that_is_the_only_one_alive_is_found_again_across_a_restart() {
    let (mut rig, client) = Rig::running(3, &[]).await;
    let dropped = rig.cluster.servers[2].clone();
    rig.cluster.advertise(&rig.cluster.addresses()[..2]);
    rig.until_state(&dropped, "departed").await;
    rig.fail_all(MockFault::Terminated);
    own_error(&get(&client, LEASE).await);
    dropped.heal().unwrap();
    rig.renew(&client).await;

    rig.stop().await;
    rig.start().await;
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn a_corrupt_list_on_disk_is_replaced() {
    for junk in ["", "{\"version\":1,\"backends\":[{\"addr", "\0\0\0\0", "[1,2]"] {
        let mut rig = Rig::new(2, &[]).await;
        rig.write("state/backends.json", junk);
        rig.write("state/drains.json", junk);
        rig.start_and_settle().await;
        let found = rig.cluster.servers[1].address().to_string();
        until("the list is good again", async || rig.read("state/backends.json").contains(&found)).await;
    }
}

#[tokio::test]
async fn a_node_that_was_off_during_a_rollout_recovers_and_sends_another_cluster_nothing() {
    let mut rig = Rig::new(2, &[HEDGING]).await;
    let old = rig.cluster.servers.clone();
    let new = rig.cluster.add().unwrap();
    let point_at = async |rig: &Rig, servers: &[MockServer]| {
        let floating = rig.cluster.front(servers).await.unwrap();
        rig.write("kubelet.conf", KubeconfigBuilder::new(floating, rig.cluster.server_ca()).certificate(&rig.identity));
    };
    point_at(&rig, &old).await;
    rig.start().await;
    until("the old servers are remembered", async || {
        old.iter().all(|server| rig.read("state/backends.json").contains(&server.address().to_string()))
    })
    .await;
    rig.stop().await;

    old[0].fail(MockFault::Silent);
    old[1]
        .present(&Authority::new("another cluster").unwrap().serving(&["kubernetes.default.svc"]).unwrap(), true)
        .unwrap();
    old[1].reset_connections();
    rig.cluster.advertise(&[new.address()]);
    point_at(&rig, std::slice::from_ref(&new)).await;
    rig.cluster.clear_log();
    rig.start().await;
    rig.renew(&rig.client().await).await;
    rig.until_state(&new, "healthy").await;
    assert!(rig.cluster.seen(|request| request.server == old[1].address()).is_empty());
}

#[tokio::test]
async fn blocked_addresses_get_no_attempt_are_not_remembered_and_evict_nothing() {
    let (mut rig, client) = Rig::running(2, &[]).await;
    let verified = rig.cluster.addresses();
    let mut blocked: Vec<SocketAddr> = Vec::new();
    for _ in 0..80 {
        let server = rig.cluster.add().unwrap();
        server.fail(MockFault::Silent);
        blocked.push(server.address());
    }
    rig.cluster.advertise(&blocked);
    rig.until_status("they are known", |status| status["backends"].as_array().unwrap().len() > 5).await;
    rig.renew_for(&client, ms(1000)).await;
    assert_eq!(get(&client, &format!("{SERVICES}?timeout=5s")).await.status(), 200);

    let records = rig.records("lease");
    let attempts: Vec<_> = records.iter().flat_map(|record| record["attempts"].as_array().unwrap()).collect();
    let is_verified = |attempt: &&Value| verified.iter().any(|address| attempt["backend"] == address.to_string());
    assert!(!attempts.is_empty() && attempts.iter().all(is_verified), "{attempts:?}");
    let status = rig.status().await.to_string();
    let stored = rig.read("state/backends.json");
    assert!(status.contains(&verified[1].to_string()) && stored.contains(&verified[1].to_string()));
    assert!(blocked.iter().all(|address| !stored.contains(&address.to_string())));
}

#[tokio::test]
async fn a_restarted_server_that_still_refuses_takes_no_traffic() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    first.set_version("v1.35.1");
    first.heal().unwrap();
    first.fail(MockFault::Forbidding);
    let start = Instant::now();
    while start.elapsed() < ms(3000) {
        assert_eq!(served_by(&call(&client, new_event("a")).await), second.address());
        sleep(ms(100)).await;
    }
    first.heal().unwrap();
    rig.until_status("it is back, upgraded", |status| status["backends"][0]["version"] == "v1.35.1").await;
}

#[tokio::test]
async fn a_departed_server_ages_out_and_the_kubeconfigs_never_does() {
    let (rig, _) = Rig::running(3, &[("forget_after", "2s")]).await;
    let addresses = rig.cluster.addresses();
    rig.cluster.advertise(&addresses[2..]);
    for server in &rig.cluster.servers[..2] {
        server.fail(MockFault::Terminated);
    }
    let status = rig.until_status("one is forgotten", |status| status["backends"].as_array().unwrap().len() == 2).await;
    assert_eq!(status["backends"][1]["address"], json!(addresses[0]));
    until("the disk forgets it too", async || !rig.read("state/backends.json").contains(&addresses[1].to_string()))
        .await;
}
