//! Watches leave a failed backend in the one way that costs no relist, and otherwise stay.

use crate::harness::*;

/// The watch ends cleanly, and resumes elsewhere with the event that it would have missed.
async fn assert_watch_moves_after(fault: MockFault, protocol: Protocol) {
    let (rig, _) = Rig::running(3, &[]).await;
    let client = rig.connect(&rig.login, protocol).await.unwrap();
    let mut watch = Watch::open(&client).await;
    let first = rig.active().await;
    let version = rig.lease_version();
    first.fail(fault);
    let missed = rig.cluster.put(&format!("{SERVICES}/missed"), json!({}));
    watch.ends_cleanly().await;

    let mut resumed = Watch::try_open(&client, &format!("&resourceVersion={version}")).await.unwrap();
    assert_ne!(resumed.server, first.address());
    assert_eq!(soon("an event", resumed.next()).await, WatchItem::Event(json!({"type": "ADDED", "object": missed})));
}

#[tokio::test]
async fn a_watch_resumes_after_its_server_terminates() {
    assert_watch_moves_after(MockFault::Terminated, Protocol::Http2).await;
}

#[tokio::test]
async fn a_watch_over_http_1_resumes_too() {
    assert_watch_moves_after(MockFault::Terminated, Protocol::Http1).await;
}

#[tokio::test]
async fn a_watch_resumes_after_its_server_is_powered_off() {
    assert_watch_moves_after(MockFault::Silent, Protocol::Http2).await;
}

#[tokio::test]
async fn a_watch_resumes_after_its_server_loses_storage() {
    assert_watch_moves_after(MockFault::StorageLoss, Protocol::Http2).await;
}

#[tokio::test]
async fn a_watch_resumes_after_its_server_hangs() {
    assert_watch_moves_after(MockFault::Hung, Protocol::Http2).await;
}

#[tokio::test]
async fn a_reset_from_the_server_becomes_a_clean_end() {
    let (rig, client) = Rig::running(1, &[]).await;
    let half_an_event = Action::BreakBody("{\"type\":".into(), h2::Reason::INTERNAL_ERROR);
    rig.cluster.script(Script::new("GET", "watch=true", half_an_event));
    assert!(Watch::open(&client).await.ends_cleanly().await >= ms(1500));
}

#[tokio::test]
async fn a_watch_that_cannot_open_tries_the_next_backend() {
    let (rig, client) = Rig::running(2, &[]).await;
    for action in [Action::ResetConnection, Action::Respond(503, &[("retry-after", "1")]), Action::Respond(500, &[])] {
        rig.cluster.script(Script::new("GET", "/services?watch=true", action));
        Watch::open(&client).await.hears(&rig).await;
    }
}

#[tokio::test]
async fn a_watch_that_is_opening_on_a_silent_backend_moves() {
    let (rig, client) = Rig::running(2, &[]).await;
    get(&client, SERVICES).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Silent);
    assert_eq!(Watch::open(&client).await.server, second.address());
}

#[tokio::test]
async fn a_watch_that_no_backend_takes_gets_429() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.fail_all(MockFault::Terminated);
    for path in [format!("{SERVICES}?watch=true"), format!("{LEASES}?watch=1"), "/api/v1/watch/services".to_owned()] {
        let answer = get(&client, &path).await;
        own_error(&answer);
        assert_eq!(answer.status(), 429, "{path}");
    }
}

#[tokio::test]
async fn a_servers_own_refusal_of_a_watch_is_passed_on() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.cluster.script(Script::new("GET", "/services?watch", Action::Respond(410, &[])));
    assert_eq!(get(&client, &format!("{SERVICES}?watch=true")).await.status(), 410);
    assert_eq!(get(&client, &format!("{LEASES}?watch=true")).await.status(), 403);
}

#[tokio::test]
async fn an_open_watch_has_no_deadline_but_its_servers() {
    let (rig, client) = Rig::running(2, &[]).await;
    let mut watch = Watch::try_open(&client, "&timeout=3s&timeoutSeconds=5").await.unwrap();
    assert!(watch.ends_cleanly().await >= ms(5000));
    assert_eq!(rig.seen("GET", SERVICES).len(), 1);
}

#[tokio::test]
async fn watches_beyond_a_servers_stream_limit_all_open_and_all_close() {
    let (rig, client) = Rig::running(1, &[]).await;
    let mut watches = Watch::open_many(&client, 350).await;
    watches[349].hears(&rig).await;
    assert_eq!(get(&client, SERVICES).await.status(), 200);
    let server = &rig.cluster.servers[0];
    assert_eq!(rig.backend(server).await["watches"], 350);
    assert!(server.connections().len() <= 12, "{} connections", server.connections().len());

    drop(watches);
    until("the server's watches close", async || server.watches() == 0).await;
    rig.until_status("none is counted", |status| status["backends"][0]["watches"] == 0).await;
}

#[tokio::test]
async fn one_slow_renewal_cuts_no_watch() {
    let (rig, client) = Rig::running(2, &[HEDGING]).await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hang));
    rig.renew(&client).await;
    watch.stays_open_for(ms(3000)).await;
}

#[tokio::test]
async fn a_watch_skips_both_when_two_of_five_are_powered_off() {
    let (rig, client) = Rig::running(5, &[]).await;
    let dead = rig.ranked::<2>().await;
    let mut watch = Watch::open(&client).await;
    for server in &dead {
        server.fail(MockFault::Silent);
    }
    watch.ends_cleanly().await;
    Watch::open(&client).await.hears(&rig).await;
}
