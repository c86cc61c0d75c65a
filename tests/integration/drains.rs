//! A drained backend is left gently, and a drain can never strand the node.

use jiff::Timestamp;

use crate::harness::*;

async fn run_drain_command(rig: &Rig, verb: &str, server: &MockServer, more: &[&str]) {
    let output = rig.ask(&[&[verb, &server.address().to_string()], more].concat()).await;
    assert!(output.success, "{}", output.stderr);
}

fn drain_document(address: impl ToString, lasting: Duration) -> String {
    let since = Timestamp::now();
    let address = address.to_string();
    json!({"version": 1, "drains": [{"address": address, "source": "operator", "since": since, "until": since + lasting}]}).to_string()
}

#[tokio::test]
async fn a_server_that_reports_shutdown_is_drained() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    let mut watch = Watch::open(&client).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("POST", EVENTS, Action::Hold(release.clone())));
    let running = in_background(&client, new_event("a"));
    rig.until_received("POST", EVENTS, 1).await;
    first.fail(MockFault::ShuttingDown);
    watch.ends_cleanly().await;
    assert_eq!(served_by(&get(&client, SERVICES).await), second.address());
    assert_eq!(rig.backend(&first).await["cause"], "shutting_down");
    release.cancel();
    assert_eq!(running.await.unwrap().status(), 201);
}

#[tokio::test]
async fn a_server_that_leaves_the_endpoints_is_drained() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [_, second] = rig.ranked().await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.advertise(&[second.address()]);
    watch.ends_cleanly().await;
    assert_eq!(served_by(&get(&client, SERVICES).await), second.address());
}

#[tokio::test]
async fn a_drain_moves_new_requests_at_once_lets_running_ones_finish_and_spreads_the_watches() {
    let (rig, client) = Rig::running(2, &[("drain_spread", "4s")]).await;
    let [first, second] = rig.ranked().await;
    let mut watches = Watch::open_many(&client, 40).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("POST", EVENTS, Action::Hold(release.clone())));
    let running = in_background(&client, new_event("a"));
    rig.until_received("POST", EVENTS, 1).await;

    run_drain_command(&rig, "drain", &first, &[]).await;
    let ages = futures_util::future::join_all(watches.iter_mut().map(Watch::ends_cleanly));
    let (ages, ()) = tokio::join!(ages, async {
        for path in [SERVICES, LEASE] {
            assert_eq!(served_by(&get(&client, path).await), second.address());
        }
    });
    assert!(*ages.iter().max().unwrap() - *ages.iter().min().unwrap() > ms(1000), "{ages:?}");
    release.cancel();
    let answer = running.await.unwrap();
    assert_eq!((answer.status().as_u16(), served_by(&answer)), (201, first.address()));

    run_drain_command(&rig, "undrain", &first, &[]).await;
    rig.settle().await;
}

#[tokio::test]
async fn a_drain_survives_a_restart() {
    let (mut rig, _) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    run_drain_command(&rig, "drain", &first, &["--for", "10m"]).await;
    rig.kill().await;
    rig.start().await;
    rig.until_state(&first, "draining").await;
    rig.until_state(&second, "healthy").await;
    assert_eq!(served_by(&get(&rig.client().await, LEASE).await), second.address());
}

#[tokio::test]
async fn a_change_that_cannot_reach_the_disk_holds_and_the_command_says_so() {
    let (rig, _) = Rig::running(2, &[]).await;
    let first = rig.active().await;
    std::fs::create_dir(rig.name("state/drains.json")).unwrap();
    for (command, state) in [("drain", "draining"), ("undrain", "healthy")] {
        let output = rig.ask(&[command, &first.address().to_string()]).await;
        assert!(output.success, "{}", output.stderr);
        assert_mentions(&output.stdout, &["not on the disk yet"]);
        rig.until_state(&first, state).await;
    }
}

#[tokio::test]
async fn a_drain_expires() {
    let (rig, _) = Rig::running(2, &[]).await;
    let first = rig.active().await;
    let start = Instant::now();
    run_drain_command(&rig, "drain", &first, &["--for", "2s"]).await;
    rig.until_state(&first, "healthy").await;
    assert!(start.elapsed() >= ms(1900));
}

#[tokio::test]
async fn draining_every_backend_leaves_the_node_working() {
    let (rig, client) = Rig::running(2, &[]).await;
    for server in &rig.cluster.servers {
        run_drain_command(&rig, "drain", server, &[]).await;
    }
    rig.renew(&client).await;
    let mut watch = Watch::open(&client).await;
    watch.stays_open_for(ms(2500)).await;
    rig.active().await.fail(MockFault::Terminated);
    rig.renew(&client).await;
}

#[tokio::test]
async fn draining_an_unknown_backend_is_an_error_that_lists_the_known() {
    let (rig, _) = Rig::running(1, &[]).await;
    let unknown = free_address().to_string();
    let output = rig.ask(&["drain", &unknown]).await;
    assert!(!output.success);
    assert_mentions(&output.stderr, &[&unknown, &rig.cluster.servers[0].address().to_string()]);
}

#[tokio::test]
async fn the_clusters_drain_reaches_the_proxy_and_is_lifted_with_its_config_map() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.publish_drains(&drain_document(first.address().ip(), ms(600_000)));
    watch.ends_cleanly().await;
    assert_eq!(served_by(&get(&client, LEASE).await), second.address());
    assert_eq!(rig.backend(&first).await["state"], "draining");
    rig.cluster.delete("/api/v1/namespaces/kube-system/configmaps/leasegate-drains");
    rig.settle().await;
}

#[tokio::test]
async fn the_clusters_drains_still_arrive_after_a_failover() {
    let (rig, _) = Rig::running(3, &[]).await;
    let [first, second, third] = rig.ranked().await;
    first.fail(MockFault::StorageLoss);
    rig.until_left(&first).await;
    rig.cluster.publish_drains(&drain_document(second.address(), ms(600_000)));
    rig.until_status("the third is active", |status| status["active"] == json!(third.address())).await;
}

#[tokio::test]
async fn an_administrator_drains_and_undrains_for_the_whole_cluster() {
    let (rig, _) = Rig::running(2, &[]).await;
    rig.cluster.write_kubeconfig(&rig.path("admin.conf"), "kubernetes-admin").unwrap();
    let [first, second] = rig.ranked().await;
    for (verb, server, state) in
        [("drain", &first, "draining"), ("drain", &second, "draining"), ("undrain", &first, "healthy")]
    {
        let output = leasegate(&[verb, &server.address().to_string(), "--kubeconfig", &rig.name("admin.conf")]).await;
        assert!(output.success, "{}", output.stderr);
        rig.until_state(server, state).await;
    }
    assert_eq!(rig.backend(&second).await["state"], "draining");
}

#[tokio::test]
async fn a_corrupt_expired_or_unknown_drain_changes_nothing() {
    let (mut rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    let unknown = rig.cluster.add().unwrap();
    let mut watch = Watch::open(&client).await;
    let expired = json!({"version": 1, "drains": [
        {"address": first.address(), "source": "operator", "since": "2001-01-01T00:00:00Z", "until": "2001-01-01T00:30:00Z"},
    ]});
    for text in ["not json".to_owned(), expired.to_string(), drain_document(unknown.address(), ms(600_000))] {
        rig.cluster.publish_drains(&text);
        watch.stays_open_for(ms(700)).await;
    }
    rig.cluster.publish_drains(&drain_document(second.address(), ms(600_000)));
    rig.until_state(&second, "draining").await;
    watch.hears(&rig).await;
    assert_eq!(unknown.accepted(), 0);
}

#[tokio::test]
async fn a_drain_with_no_sensible_end_is_capped() {
    let (rig, client) = Rig::running(2, &[("drain_limit", "3s")]).await;
    let first = rig.active().await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.publish_drains(&drain_document(first.address(), ms(1 << 40)));
    watch.ends_cleanly().await;
    rig.until_state(&first, "healthy").await;
}

#[tokio::test]
async fn the_right_to_read_drains_may_be_granted_later() {
    let mut rig = Rig::new(2, &[("drain_retry_interval", "500ms")]).await;
    rig.cluster.allow_drains(false);
    rig.start_and_settle().await;
    let first = rig.active().await;
    rig.cluster.publish_drains(&drain_document(first.address(), ms(600_000)));
    rig.until_asked("configmaps", 1).await;
    rig.cluster.allow_drains(true);
    rig.until_state(&first, "draining").await;
}
