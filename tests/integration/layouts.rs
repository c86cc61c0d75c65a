//! Stacked etcd, a load balancer that every server advertises, and servers that have only just started.

use crate::harness::*;

#[tokio::test]
async fn a_write_that_storage_dropped_is_sent_again_when_a_later_read_returns() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    let elected = CancellationToken::new();
    for server in &rig.cluster.servers {
        rig.cluster.script(Script::new("PUT", LEASE, Action::Hang).on(server));
    }
    rig.cluster.script(
        Script::when(|request| request.method == "GET" && request.has(LEASE), Action::Hold(elected.clone())).always(),
    );
    let answer = in_background(&client, rig.lease_put("?timeout=20s"));
    rig.until_received("PUT", LEASE, 3).await;
    sleep(ms(1500)).await;
    assert_eq!(rig.seen("PUT", LEASE).len(), 3, "nothing is sent again while storage is silent");
    elected.cancel();
    assert_eq!(answer.await.unwrap().status(), 200);

    let record = rig.lease_records(1).await.remove(0);
    let attempts = record["attempts"].as_array().unwrap();
    assert!(attempts.iter().any(|attempt| attempt["lost"] == true), "{record}");
    for copy in rig.seen("PUT", LEASE) {
        let is_this_copy = |attempt: &&Value| attempt["audit_id"] == copy.headers["audit-id"].to_str().unwrap();
        assert_eq!(
            attempts.iter().filter(is_this_copy).map(|attempt| &attempt["backend"]).collect::<Vec<_>>(),
            [&json!(copy.server)]
        );
    }
}

#[tokio::test]
async fn the_clients_own_audit_id_is_kept_and_a_conflict_with_our_copy_is_marked_in_the_journal() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::CommitAndLoseReply));
    let mut put = rig.lease_put("");
    put.headers_mut().insert("audit-id", "the-clients".parse().unwrap());
    assert_eq!(call(&client, put).await.status(), 409);
    assert!(rig.seen("PUT", LEASE).iter().all(|copy| copy.headers["audit-id"] == "the-clients"));
    let stale = request("PUT", LEASE, lease("kube-node-lease", "worker-1", "1"));
    assert_eq!(call(&client, stale).await.status(), 409);

    let records = rig.lease_records(2).await;
    assert_eq!((&records[0]["own_conflict"], &records[1]["own_conflict"]), (&json!(true), &Value::Null));
    assert_eq!(records[0]["attempts"][1]["audit_id"], "the-clients");
}

#[tokio::test]
async fn an_address_that_every_server_advertises_may_hide_several() {
    let mut rig = Rig::new(2, &[HEDGING]).await;
    let balancer = rig.cluster.front(&rig.cluster.servers).await.unwrap();
    rig.cluster.advertise(&[balancer]);
    rig.write("kubelet.conf", KubeconfigBuilder::new(balancer, rig.cluster.server_ca()).certificate(&rig.identity));
    rig.start().await;
    rig.until_status("it is taken for one server", |status| status["backends"][0]["state"] == "healthy").await;
    let client = rig.client().await;

    let hidden = rig.cluster.server(&served_by(&get(&client, LEASE).await).to_string()).unwrap();
    hidden.fail(MockFault::StorageLoss);
    assert_eq!(call(&client, rig.lease_put("?timeout=5s")).await.status(), 200);
    rig.heal_all();

    let mut watch = Watch::open(&client).await;
    rig.cluster.server(&watch.server.to_string()).unwrap().fail(MockFault::StorageLoss);
    watch.ends_cleanly().await;
    Watch::open(&client).await.hears(&rig).await;
}

#[tokio::test]
async fn a_watch_that_every_server_fails_gets_their_answer() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.cluster.script(Script::new("GET", "/services?watch", Action::Respond(500, &[])).always());
    for query in ["", "&sendInitialEvents=true"] {
        let answer = get(&client, &format!("{SERVICES}?watch=true{query}")).await;
        assert_eq!(answer.status(), 500);
        assert_mentions(parsed(&answer)["message"].as_str().unwrap(), &["scripted by"]);
    }
}

#[tokio::test]
async fn a_cache_that_is_still_filling_sends_reads_to_the_next_server() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    rig.cluster.script(Script::new("GET", "", Action::Initializing).on(&first).always());
    assert_eq!(Watch::open(&client).await.server, second.address());
    for path in [SERVICES, LEASE] {
        assert_eq!(served_by(&get(&client, path).await), second.address());
    }
    rig.cluster.script(Script::new("GET", "", Action::Initializing).always());
    let answer = get(&client, SERVICES).await;
    assert_eq!(answer.status(), 429);
    assert_mentions(parsed(&answer)["message"].as_str().unwrap(), &["storage is (re)initializing"]);
}

#[tokio::test]
async fn a_403_from_a_server_that_has_just_returned_is_retried_elsewhere() {
    const SECRET: &str = "/api/v1/namespaces/default/secrets/pull";
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    rig.cluster.put(SECRET, json!({}));
    rig.cluster.script(Script::when(|request| request.has("/secrets"), Action::Respond(403, &[])).on(&first).always());
    assert_eq!(get(&client, SECRET).await.status(), 403, "a 403 from a server that has been up all along is final");

    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    first.heal().unwrap();
    until("new requests drift back", async || served_by(&get(&client, SERVICES).await) == first.address()).await;
    let watch = request("GET", "/api/v1/namespaces/default/secrets?watch=true", "");
    for request in [request("GET", SECRET, ""), request("PATCH", SECRET, "{}"), watch] {
        let answer = soon("an answer", client.send(request)).await.unwrap();
        assert_eq!((answer.status().as_u16(), served_by(&answer)), (200, second.address()));
    }
}

#[tokio::test]
async fn stored_files_of_an_unknown_version_are_refused_by_name_and_kept() {
    let mut rig = Rig::new(1, &[]).await;
    let unlisted = rig.cluster.add().unwrap();
    let now = jiff::Timestamp::now();
    let backends = json!({"version": 2, "backends": [{"address": unlisted.address(), "verified": now}]});
    rig.write("state/backends.json", &backends);
    rig.write("state/drains.json", json!({"version": "next"}));
    rig.start().await;
    rig.renew(&rig.client().await).await;
    assert_mentions(&rig.log(), &["backends.json has `version` 2", "drains.json has `version` \"next\""]);
    assert_eq!((rig.read("state/backends.unknown-version"), unlisted.accepted()), (backends.to_string(), 0));
}

#[tokio::test]
async fn a_copy_that_is_sent_again_and_dropped_again_is_followed_up_too() {
    let (rig, client) = Rig::running(2, &[HEDGING]).await;
    for _ in 0..5 {
        rig.cluster.script(Script::new("PUT", LEASE, Action::Hang));
    }
    assert_eq!(call(&client, rig.lease_put("?timeout=20s")).await.status(), 200);
}
