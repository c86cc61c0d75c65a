//! Which backend is active: it is left only for a better one, and a returning one must first stay healthy.

use crate::harness::*;

#[tokio::test]
async fn all_requests_go_to_the_one_active_backend() {
    let (rig, client) = Rig::running(3, &[]).await;
    let active = rig.active().await.address();
    for index in 0..10 {
        rig.renew(&client).await;
        get(&client, SERVICES).await;
        call(&client, new_event(&index.to_string())).await;
    }
    assert!(rig.cluster.seen(|request| !request.is_own()).iter().all(|request| request.server == active));
}

#[tokio::test]
async fn each_fault_is_survived_and_named() {
    let cases = [
        (MockFault::Terminated, &["refused"][..]),
        (MockFault::Silent, &["silent"]),
        (MockFault::Hung, &["hung"]),
        (MockFault::StorageLoss, &["hung", "unready"]),
        (MockFault::Forbidding, &["denied"]),
    ];
    futures_util::future::join_all(cases.map(|(fault, causes)| async move {
        let (rig, client) = Rig::running(3, &[HEDGING]).await;
        let first = rig.active().await;
        first.fail(fault);
        // A forbidding server passes /readyz, so keep renewing until its checks read the Lease too.
        until(&format!("{fault:?} is named"), async || {
            rig.renew(&client).await;
            let last = &rig.status().await["backends"][2];
            last["address"] == first.address().to_string()
                && last["state"] == "failed"
                && causes.iter().any(|cause| last["cause"] == *cause)
        })
        .await;
        assert_ne!(served_by(&get(&client, SERVICES).await), first.address());
    }))
    .await;
}

#[tokio::test]
async fn pings_alone_notice_a_powered_off_server() {
    let (rig, client) = Rig::running(2, &[NO_PROBES, NO_STANDBY_PROBES, NO_DISCOVERY]).await;
    let mut watch = Watch::open(&client).await;
    rig.active().await.fail(MockFault::Silent);
    watch.ends_cleanly().await;
}

#[tokio::test]
async fn a_returning_backend_is_not_preferred_until_it_has_stayed_good() {
    let (rig, client) = Rig::running(2, &[("recovery_time", "3s")]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    let mut watch = Watch::open(&client).await;
    first.heal().unwrap();
    let healed = Instant::now();
    until("new requests drift back", async || served_by(&get(&client, SERVICES).await) == first.address()).await;
    assert!(healed.elapsed() >= ms(3000));

    watch.stays_open_for(ms(1000)).await;
    // The standby still carries a watch, so its failure must be noticed.
    second.fail(MockFault::StorageLoss);
    watch.ends_cleanly().await;
}

#[tokio::test]
async fn a_server_that_has_just_started_gets_watches_only_when_no_older_one_works() {
    let (rig, client) = Rig::running(2, &[("watch_warmup", "5m")]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    // A real server is unready for a while after it starts.
    rig.cluster.script(Script::when(|request| request.has("/readyz"), Action::Respond(500, &[])).on(&first));
    first.heal().unwrap();
    until("new requests drift back", async || served_by(&get(&client, SERVICES).await) == first.address()).await;
    assert_eq!(Watch::open(&client).await.server, second.address());
    second.fail(MockFault::Terminated);
    assert_eq!(Watch::open(&client).await.server, first.address());
}

#[tokio::test]
async fn a_recovering_backend_is_used_when_nothing_else_works() {
    let (rig, client) = Rig::running(2, &[NO_RETURN]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    first.heal().unwrap();
    rig.until_state(&first, "recovering").await;
    second.fail(MockFault::Terminated);
    assert_eq!(served_by(&get(&client, SERVICES).await), first.address());
}

#[tokio::test]
async fn with_every_backend_down_requests_say_why_and_the_first_after_a_return_succeeds() {
    let (rig, client) = Rig::running(3, &[NO_PROBES, NO_STANDBY_PROBES, NO_DISCOVERY]).await;
    let [_, _, last] = rig.ranked().await;
    rig.fail_all(MockFault::Terminated);
    rig.until_status("all have failed", |status| status["backends"][0]["state"] == "failed").await;
    for request in [rig.lease_put("?timeout=60s"), request("GET", SERVICES, ""), new_event("a")] {
        assert_mentions(&own_error(&call(&client, request).await), &["refused", "127.0.0.1"]);
    }
    last.heal().unwrap();
    rig.renew(&client).await;
    assert_eq!(call(&client, new_event("a")).await.status(), 201);
}

#[tokio::test]
async fn a_proxy_starts_with_every_server_down_and_serves_once_one_is_up() {
    let mut rig = Rig::new(1, &[]).await;
    rig.fail_all(MockFault::Terminated);
    rig.start().await;
    let client = rig.client().await;
    own_error(&get(&client, LEASE).await);
    rig.heal_all();
    rig.renew(&client).await;
}

#[tokio::test]
async fn when_storage_is_slow_everywhere_requests_succeed_and_nothing_moves() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    let active = rig.active().await;
    let mut watch = Watch::open(&client).await;
    rig.fail_all(MockFault::Slow(ms(2500)));
    let write = in_background(&client, new_event("a"));
    for _ in 0..2 {
        assert_eq!(call(&client, rig.lease_put("")).await.status(), 200);
    }
    assert_eq!(write.await.unwrap().status(), 201);
    assert_eq!(rig.active().await.address(), active.address());
    rig.heal_all();
    watch.stays_open_for(ms(2000)).await;
}

#[tokio::test]
async fn failed_requests_cannot_steer_the_ranking() {
    let (rig, client) = Rig::running(2, &[HEDGING, NO_RETURN]).await;
    let active = rig.active().await;
    let since = jiff::Timestamp::now();
    let stranger = rig.connect(&Login::token(&rig.cluster.token("alice")), Protocol::Http2).await.unwrap();
    rig.cluster.script(Script::new("GET", SERVICES, Action::Respond(500, &[])).on(&active).always());
    rig.cluster.script(Script::new("GET", LEASE, Action::Hang).on(&active).always());
    for _ in 0..10 {
        get(&client, SERVICES).await;
        assert_eq!(get(&stranger, LEASE).await.status(), 200);
    }
    assert_eq!(rig.backend(&active).await["state"], "healthy");
    assert_eq!(rig.moves_since(since), 0);
}

#[tokio::test]
async fn a_floating_address_ranks_below_the_servers_and_is_kept() {
    let mut rig = Rig::new(2, &[]).await;
    let floating = rig.cluster.front(&rig.cluster.servers).await.unwrap();
    rig.write("kubelet.conf", KubeconfigBuilder::new(floating, rig.cluster.server_ca()).certificate(&rig.identity));
    rig.start_and_settle().await;
    let last = &rig.status().await["backends"][2];
    assert_eq!((&last["address"], &last["state"]), (&json!(floating), &json!("fallback")));
}

#[tokio::test]
async fn a_stale_200_from_a_standby_that_is_just_as_slow_moves_nothing() {
    let (rig, client) = Rig::running(3, &[NO_STANDBY_PROBES]).await;
    let [_, _, last] = rig.ranked().await;
    let mut watch = Watch::open(&client).await;
    // From here on a check reads the Lease as well.
    rig.renew(&client).await;
    until("the canary passes", async || {
        !rig.cluster.seen(|request| request.is_own() && request.has(LEASE) && request.status() == Some(200)).is_empty()
    })
    .await;
    let since = jiff::Timestamp::now();
    rig.cluster.script(Script::when(|request| request.has("/readyz"), Action::Body("ok".into())).on(&last).always());
    rig.fail_all(MockFault::Slow(ms(2500)));
    watch.stays_open_for(ms(8000)).await;
    assert_eq!((rig.active().await.address(), rig.moves_since(since)), (watch.server, 0));
    assert!(rig.records("backend").iter().all(|record| record["state"] != "overtaken"));
}
