//! Reads move on after an error; other writes are resent only if they provably never ran.

use h2::Reason;

use crate::harness::*;

#[tokio::test]
async fn a_read_moves_to_the_next_backend_after_an_error() {
    let (rig, client) = Rig::running(2, &[]).await;
    for action in [Action::ResetConnection, Action::ResetStream(Reason::INTERNAL_ERROR), Action::ShutdownNotice] {
        rig.cluster.script(Script::new("GET", SERVICES, action));
        assert_eq!(get(&client, SERVICES).await.status(), 200);
    }
    assert_eq!(rig.seen("GET", SERVICES).len(), 6);
}

#[tokio::test]
async fn a_read_is_never_repeated_for_slowness_alone() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    for path in [SERVICES, LEASES] {
        rig.cluster.script(Script::new("GET", path, Action::Delay(ms(1500))));
        get(&client, path).await;
        assert_eq!(rig.seen("GET", path).len(), 1);
    }
}

#[tokio::test]
async fn a_waiting_read_moves_when_its_backend_is_demoted() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    rig.cluster.script(Script::new("GET", SERVICES, Action::Hang));
    let answer = in_background(&client, request("GET", SERVICES, ""));
    rig.until_received("GET", SERVICES, 1).await;
    first.fail(MockFault::Silent);
    assert_eq!(served_by(&answer.await.unwrap()), second.address());
}

#[tokio::test]
async fn a_read_that_breaks_after_its_headers_is_reset_and_never_looks_whole() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.cluster.script(Script::new("GET", SERVICES, Action::BreakBody("{".into(), Reason::REFUSED_STREAM)).always());
    let answer = client.send(request("GET", SERVICES, "")).await.unwrap();
    let error = format!("{:?}", answer.collect().await.unwrap_err());
    assert!(!error.contains("REFUSED_STREAM"), "that tells the client to replay: {error}");
    assert!(rig.connect(&rig.login, Protocol::Http1).await.unwrap().get(SERVICES).await.is_err());
    assert_eq!(rig.seen("GET", SERVICES).len(), 2);
}

#[tokio::test]
async fn a_server_whose_responses_stall_is_left_and_status_says_why() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    let is_large = |request: &ReceivedRequest| request.is("GET", SERVICES) || request.uri.path().contains("openapi");
    rig.cluster.script(Script::when(is_large, Action::StallBody("{".into())).on(first.address()).always());
    let is_degraded = |status: &Value| status["backends"].to_string().contains("\"unfinished\"");
    let stalled = futures_util::future::join_all([SERVICES; 2].map(|path| client.get(path)));
    tokio::select! {
        _ = stalled => panic!("a response ended"),
        _ = rig.until_status("it is degraded", is_degraded) => {}
    }
    assert_eq!(served_by(&get(&client, SERVICES).await), second.address());
    assert_mentions(&rig.ask(&["status"]).await.stdout, &["degraded"]);
}

#[tokio::test]
async fn a_response_that_still_flows_is_not_cut_when_its_server_fails_its_checks() {
    let (rig, client) = Rig::running(2, &[]).await;
    let server = rig.active().await;
    let answer = client.send(request("GET", "/mock/bytes/50000000", "")).await.unwrap();
    server.fail(MockFault::Hung);
    rig.until_state(&server, "failed").await;
    assert_eq!(soon("the rest", answer.collect()).await.unwrap().to_bytes().len(), 50_000_000);
}

#[tokio::test]
async fn a_write_that_may_have_run_is_never_sent_again() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    for (method, path) in
        [("POST", EVENTS), ("PATCH", POD), ("PUT", POD), ("DELETE", POD), ("PATCH", LEASE), ("POST", LEASES)]
    {
        for action in [Action::CommitAndLoseReply, Action::ResetStream(Reason::INTERNAL_ERROR)] {
            rig.cluster.clear_log();
            rig.cluster.script(Script::new(method, path, action));
            own_error(&call(&client, request(method, path, json!({"metadata": {"name": "worker-1"}}))).await);
            assert_eq!(rig.seen(method, path).len(), 1, "{method} {path}");
        }
    }
}

#[tokio::test]
async fn a_servers_error_to_a_write_is_passed_on() {
    let (rig, client) = Rig::running(3, &[]).await;
    for code in [500, 503, 504] {
        rig.cluster.script(Script::new("POST", EVENTS, Action::Respond(code, &[])));
        assert_eq!(call(&client, new_event("a")).await.status(), code);
    }
    assert_eq!(rig.seen("POST", EVENTS).len(), 3);
}

#[tokio::test]
async fn a_write_that_was_refused_before_any_handler_is_sent_again_whole() {
    let (rig, client) = Rig::running(2, &[]).await;
    for (name, action) in [("a", Action::ResetStream(Reason::REFUSED_STREAM)), ("b", Action::ShutdownNotice)] {
        rig.cluster.script(Script::new("POST", EVENTS, action));
        let note = "x".repeat(40_000);
        let answer = call(&client, request("POST", EVENTS, json!({"metadata": {"name": name}, "note": note}))).await;
        assert_eq!(answer.status(), 201, "{answer:?}");
        assert_eq!(parsed(&answer)["note"], note);
    }
}

#[tokio::test]
async fn a_write_goes_elsewhere_when_no_connection_can_be_made() {
    let (rig, _) = Rig::running(2, &[NO_PROBES, NO_DISCOVERY]).await;
    let [first, second] = rig.ranked().await;
    // Open connections keep the backend looking well, while a new caller's fails to verify.
    first.present(&Authority::new("elsewhere").unwrap().serving(&["kubernetes.default.svc"]).unwrap(), true).unwrap();
    let caller = rig.connect(&Login::token(&rig.cluster.token("alice")), Protocol::Http2).await.unwrap();
    let answer = call(&caller, new_event("a")).await;
    assert_eq!((answer.status().as_u16(), served_by(&answer)), (201, second.address()));
}

#[tokio::test]
async fn a_write_in_flight_on_a_dead_backend_fails_promptly() {
    let (rig, client) = Rig::running(2, &[]).await;
    let first = rig.active().await;
    rig.cluster.script(Script::new("POST", EVENTS, Action::Hang));
    let answer = in_background(&client, new_event("a"));
    rig.until_received("POST", EVENTS, 1).await;
    first.fail(MockFault::Silent);
    own_error(&answer.await.unwrap());
    assert_eq!(rig.seen("POST", EVENTS).len(), 1);
}

#[tokio::test]
async fn goaway_costs_no_request_and_repeats_none_and_moves_nothing() {
    let (rig, client) = Rig::running(2, &[]).await;
    let active = rig.active().await;
    let mut watch = Watch::open(&client).await;
    for round in 0..10 {
        let writes: Vec<_> =
            (0..5).map(|index| in_background(&client, new_event(&format!("{round}-{index}")))).collect();
        sleep(ms(round)).await;
        active.go_away();
        for write in writes {
            let answer = write.await.unwrap();
            assert_eq!(answer.status(), 201, "{answer:?}");
        }
        rig.renew(&client).await;
    }
    assert_eq!(rig.seen("POST", EVENTS).len(), 50);
    watch.hears(&rig).await;
    assert_eq!(rig.active().await.address(), active.address());
}

#[tokio::test]
async fn reads_and_writes_end_at_their_timeout() {
    let (rig, client) = Rig::running(2, &[]).await;
    for method in ["GET", "POST"] {
        rig.cluster.script(Script::new(method, EVENTS, Action::Hang));
        let answer = call(&client, request(method, &format!("{EVENTS}?timeout=2s"), "")).await;
        own_error(&answer);
        assert_eq!((answer.status().as_u16(), rig.seen(method, EVENTS).len()), (504, 1));
    }
}

#[tokio::test]
async fn the_default_deadline_covers_the_headers_only_and_spares_logs_and_proxies() {
    let (rig, client) = Rig::running(1, &[("request_deadline", "3s")]).await;
    rig.cluster.put(POD, json!({}));
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("GET", POD, Action::Hold(release.clone())).always());
    let list = client.send(request("GET", "/mock/bytes/10000000", "")).await.unwrap();
    let exempt = ["log", "proxy/metrics"].map(|part| client.send(request("GET", &format!("{POD}/{part}"), "")));
    // This request starts after the others, so when it times out they have outlasted the deadline too.
    let limited = async {
        rig.until_received("GET", POD, 2).await;
        own_error(&get(&client, POD).await);
        release.cancel();
    };
    let (exempt, ()) = tokio::join!(futures_util::future::try_join_all(exempt), limited);
    assert!(exempt.unwrap().iter().all(|answer| answer.status() == 200));
    assert_eq!(list.collect().await.unwrap().to_bytes().len(), 10_000_000);
}

#[tokio::test]
async fn a_caller_that_leaves_cancels_its_request_upstream() {
    let (rig, client) = Rig::running(1, &[]).await;
    rig.cluster.script(Script::new("GET", SERVICES, Action::Hang));
    let answer = in_background(&client, request("GET", SERVICES, ""));
    let received = rig.until_received("GET", SERVICES, 1).await;
    answer.abort();
    until("the server's request is cancelled", async || received[0].is_abandoned()).await;
}
