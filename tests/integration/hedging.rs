//! Lease GETs and PUTs race across backends, and the caller gets the right answer.

use crate::harness::*;

const FLOW_CONTROL: &[(&str, &str)] = &[("retry-after", "1"), ("x-kubernetes-pf-flowschema-uid", "f")];

#[tokio::test]
async fn a_healthy_backend_gets_one_copy_and_its_answer_is_unaltered() {
    let (rig, client) = Rig::running(3, &[]).await;
    let answer = call(&client, rig.lease_put("")).await;
    assert_eq!(answer.body(), &rig.cluster.get(LEASE).unwrap().to_string());
    assert_eq!(rig.seen("PUT", LEASE).len(), 1);
}

#[tokio::test]
async fn a_slow_put_is_also_sent_to_the_next_backend_and_the_loser_is_cancelled() {
    let (rig, client) = Rig::running(2, &[HEDGING]).await;
    let [first, second] = rig.ranked().await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hang).on(&first));
    let body = lease("kube-node-lease", "worker-1", &rig.lease_version()).to_string();
    let answer = call(&client, request("PUT", LEASE, &body)).await;
    assert_eq!((answer.status().as_u16(), served_by(&answer)), (200, second.address()));

    let copies = rig.until_received("PUT", LEASE, 2).await;
    assert!(copies.iter().any(|copy| copy.body().is_some_and(|sent| sent == &body)));
    until("the loser is cancelled", async || copies.iter().any(ReceivedRequest::is_abandoned)).await;
    assert_eq!(outcomes(&rig.lease_records(1).await[0]), ["cancelled", "won"]);
}

#[tokio::test]
async fn a_get_in_any_namespace_is_hedged_past_two_dead_backends_of_five() {
    let (rig, _) = Rig::running(5, &[HEDGING]).await;
    let path = lease_path("operators", "leader");
    let token = rig.cluster.token("operator");
    rig.cluster.put(&path, lease("operators", "leader", ""));
    let caller = rig.connect(&Login::token(&token), Protocol::Http2).await.unwrap();
    let [first, second] = rig.ranked().await;
    for server in [first, second] {
        rig.cluster.script(Script::new("GET", "/leader", Action::Hang).on(&server));
    }
    assert_eq!(get(&caller, &path).await.status(), 200);
}

#[tokio::test]
async fn an_earlier_attempt_stays_alive_and_can_still_win() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hold(release.clone())));
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hang).always());
    let answer = in_background(&client, rig.lease_put(""));
    let copies = rig.until_received("PUT", LEASE, 3).await;
    release.cancel();
    let answer = answer.await.unwrap();
    assert_eq!((answer.status().as_u16(), served_by(&answer)), (200, copies[0].server));
}

#[tokio::test]
async fn an_error_starts_the_next_attempt_with_no_delay() {
    // The hedge delay is longer than the deadline, so only the error can start the second attempt.
    let (rig, client) = Rig::running(2, &[]).await;
    let refusals = [500, 503, 504, 401, 403].map(|code| Action::Respond(code, &[]));
    let others = [
        Action::ResetStream(h2::Reason::INTERNAL_ERROR),
        Action::BreakBody("{".into(), h2::Reason::INTERNAL_ERROR),
        Action::ResetConnection,
    ];
    for (index, action) in refusals.into_iter().chain(others).enumerate() {
        rig.cluster.clear_log();
        rig.cluster.script(Script::new("PUT", LEASE, action));
        let answer = call(&client, rig.lease_put("")).await;
        assert_eq!(parsed(&answer), rig.cluster.get(LEASE).unwrap(), "case {index}");
        assert_eq!(rig.seen("PUT", LEASE).len(), 2, "case {index}");
    }
}

#[tokio::test]
async fn a_backend_that_comes_back_gets_no_copy_while_one_elsewhere_is_not_yet_overdue() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [refusing, holding] = rig.ranked().await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("PUT", LEASE, Action::Respond(500, &[])).on(&refusing));
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hold(release.clone())).on(&holding));
    let answer = in_background(&client, rig.lease_put("?timeout=60s"));
    rig.until_received("PUT", LEASE, 2).await;
    refusing.fail(MockFault::Terminated);
    rig.until_state(&refusing, "failed").await;
    refusing.heal().unwrap();
    rig.until_state(&refusing, "healthy").await;
    release.cancel();
    assert_eq!(served_by(&answer.await.unwrap()), holding.address());
    assert_eq!(outcomes(&rig.lease_records(1).await[0]), ["answered", "won"]);
}

#[tokio::test]
async fn a_429_is_passed_on_and_starts_no_attempt() {
    for headers in [FLOW_CONTROL, &FLOW_CONTROL[..1]] {
        let (rig, client) = Rig::running(3, &[]).await;
        rig.cluster.script(Script::new("PUT", LEASE, Action::Respond(429, headers)));
        let answer = call(&client, rig.lease_put("")).await;
        assert_eq!(answer.status(), 429);
        assert_eq!(answer.headers()["retry-after"], "1");
        assert_eq!(rig.seen("PUT", LEASE).len(), 1);
    }
}

#[tokio::test]
async fn status_a_metric_and_the_journal_show_that_every_server_is_full() {
    let mut rig = Rig::new(2, &[]).await;
    rig.serve_metrics();
    let client = rig.start_and_settle().await;
    let is_overloaded = r#"load_budget_state{state="overloaded"}"#;
    assert_eq!(rig.metric(is_overloaded).await, 0.0);

    for method in ["GET", "PUT"] {
        rig.cluster.script(Script::new(method, "/", Action::Respond(429, FLOW_CONTROL)).always());
    }
    until("the budget to show it", async || {
        call(&client, rig.lease_put("")).await;
        rig.status().await["load_budget"]["state"] == "overloaded"
    })
    .await;
    assert_eq!(rig.metric(is_overloaded).await, 1.0);
    let is_recorded = async || rig.records("budget").iter().any(|record| record["state"] == "overloaded");
    until("the journal to show it", is_recorded).await;
}

#[tokio::test]
async fn no_refusal_is_passed_on_while_another_attempt_is_in_flight() {
    for refusal in [Action::Respond(500, &[]), Action::Respond(403, &[]), Action::Respond(429, FLOW_CONTROL)] {
        let (rig, client) = Rig::running(2, &[HEDGING]).await;
        let release = CancellationToken::new();
        rig.cluster.script(Script::new("PUT", LEASE, Action::Hold(release.clone())));
        rig.cluster.script(Script::new("PUT", LEASE, refusal));
        let answer = in_background(&client, rig.lease_put(""));
        rig.until_received("PUT", LEASE, 2).await;
        sleep(ms(500)).await;
        release.cancel();
        assert_eq!(answer.await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn when_all_fail_the_earliest_attempts_answer_is_passed_on() {
    let (rig, client) = Rig::running(3, &[]).await;
    for code in [403, 500, 503] {
        rig.cluster.script(Script::new("PUT", LEASE, Action::Respond(code, &[])));
    }
    let answer = call(&client, rig.lease_put("")).await;
    let copies = rig.seen("PUT", LEASE);
    assert_eq!((answer.status().as_u16(), served_by(&answer), copies.len()), (403, copies[0].server, 3));
}

#[tokio::test]
async fn a_conflict_with_our_own_copy_is_held_for_that_copys_answer() {
    let (rig, client) = Rig::running(2, &[("hedge_delay_min", "2s")]).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("PUT", LEASE, Action::CommitAndHold(release.clone())));
    let answer = in_background(&client, rig.lease_put(""));
    until("the hedge conflicts", async || rig.seen("PUT", LEASE).iter().any(|copy| copy.status() == Some(409))).await;
    sleep(ms(200)).await;
    release.cancel();
    assert_eq!(answer.await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_conflict_is_not_held_for_ever_when_the_committed_copy_never_answers() {
    let (rig, client) = Rig::running(2, &[HEDGING]).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::CommitAndHold(CancellationToken::new())));
    assert_eq!(call(&client, rig.lease_put("?timeout=60s")).await.status(), 409);
}

#[tokio::test]
async fn a_lost_reply_is_never_made_up_and_the_write_commits_once() {
    let (rig, client) = Rig::running(3, &[]).await;
    let before: u64 = rig.lease_version().parse().unwrap();
    rig.cluster.script(Script::new("PUT", LEASE, Action::CommitAndLoseReply));
    assert_eq!(call(&client, rig.lease_put("")).await.status(), 409);
    assert_eq!(rig.lease_version(), (before + 1).to_string());
    rig.renew(&client).await;
}

#[tokio::test]
async fn an_answer_from_storage_is_final() {
    let (rig, client) = Rig::running(3, &[]).await;
    for (version, code) in [("999", 409), ("", 422)] {
        let put = request("PUT", LEASE, lease("kube-node-lease", "worker-1", version));
        assert_eq!(call(&client, put).await.status(), code);
    }
    rig.cluster.delete(LEASE);
    assert_eq!(get(&client, LEASE).await.status(), 404);
    assert_eq!((rig.seen("PUT", LEASE).len(), rig.seen("GET", LEASE).len()), (2, 1));
}

#[tokio::test]
async fn an_overtaken_backend_loses_the_next_request() {
    let (rig, client) = Rig::running(2, &[HEDGING, NO_PROBES, NO_STANDBY_PROBES, NO_DISCOVERY]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::StorageLoss);
    rig.renew(&client).await;
    assert_eq!(served_by(&get(&client, SERVICES).await), second.address());
    call(&client, rig.lease_put("?next")).await;
    assert_eq!(rig.seen("PUT", "?next")[0].server, second.address());
}

#[tokio::test]
async fn a_hedge_that_overtakes_two_backends_moves_once() {
    let (mut rig, client) = Rig::running(3, &[HEDGING, NO_PROBES, NO_STANDBY_PROBES, NO_DISCOVERY]).await;
    let [first, second, _] = rig.ranked().await;
    let since = jiff::Timestamp::now();
    for server in [first, second] {
        server.fail(MockFault::StorageLoss);
    }
    rig.renew(&client).await;
    rig.stop().await;
    assert_eq!(rig.moves_since(since), 1);
}

#[tokio::test]
async fn slow_storage_is_not_sent_double_the_work_after_the_first_write() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    rig.fail_all(MockFault::Slow(ms(700)));
    for _ in 0..5 {
        assert_eq!(call(&client, rig.lease_put("")).await.status(), 200);
    }
    let attempts: Vec<_> = rig.lease_records(5).await.iter().map(|record| outcomes(record).len()).collect();
    assert!(attempts[0] > 1 && attempts[1..].iter().sum::<usize>() <= 6, "{attempts:?}");
}

#[tokio::test]
async fn a_lease_request_ends_at_its_own_timeout_or_else_after_ten_seconds() {
    let (rig, client) = Rig::running(2, &[HEDGING]).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hang).always());
    let start = Instant::now();
    let unlimited = in_background(&client, rig.lease_put(""));
    let answer = call(&client, rig.lease_put("?timeout=1s")).await;
    assert_eq!(answer.status(), 504);
    own_error(&answer);
    assert!(start.elapsed() >= ms(900) && !unlimited.is_finished());

    own_error(&unlimited.await.unwrap());
    assert!(start.elapsed() >= ms(9900));
    for record in rig.lease_records(2).await {
        assert!(outcomes(&record).iter().all(|outcome| *outcome == "timed_out"), "{record}");
    }
    until("every copy is cancelled", async || rig.seen("PUT", LEASE).iter().all(ReceivedRequest::is_abandoned)).await;
}

#[tokio::test]
async fn creating_patching_and_deleting_a_lease_are_never_hedged() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    for (method, path) in [("PATCH", LEASE), ("DELETE", LEASE), ("POST", LEASES)] {
        rig.cluster.script(Script::new(method, LEASES, Action::Delay(ms(400))));
        let answer = call(&client, request(method, path, lease("kube-node-lease", "worker-1", ""))).await;
        assert!(answer.status().is_success(), "{answer:?}");
        assert_eq!(rig.seen(method, LEASES).len(), 1);
    }
}

#[tokio::test]
async fn leases_have_a_warm_connection_of_their_own() {
    let (rig, client) = Rig::running(1, &[("check_patience", "20s")]).await;
    let warm = rig.cluster.servers[0].connections();
    let _watch = Watch::open(&client).await;
    get(&client, SERVICES).await;
    rig.renew(&client).await;
    let renewal = rig.seen("PUT", LEASE)[0].connection;
    assert!(warm.contains(&renewal));
    assert!(rig.seen("GET", SERVICES).iter().all(|request| request.connection != renewal));
}
