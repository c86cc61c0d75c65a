//! What an operator sees and sets: `status`, the log, the metrics port, the config file and SIGTERM.

use crate::harness::*;

#[tokio::test]
async fn status_shows_what_is_in_use_why_the_rest_is_not_and_the_last_renewal() {
    let mut rig = Rig::new(3, &[]).await;
    rig.cluster.servers[1].set_version("v1.35.0\x1b[2J");
    let client = rig.start_and_settle().await;
    assert_eq!(rig.status().await["last_renewal"], Value::Null);
    rig.renew(&client).await;
    let [first, _, last] = rig.ranked().await;
    rig.until_status("versions are known", |status| (0..3).all(|rank| status["backends"][rank]["version"].is_string()))
        .await;
    last.fail(MockFault::Terminated);
    rig.until_state(&last, "failed").await;

    let status = rig.status().await;
    assert_eq!((&status["client"], &status["last_renewal"]["name"]), (&json!(NODE), &json!("worker-1")));
    assert_eq!(status["last_renewal"]["backend"], json!(first.address()));
    let table = rig.ask(&["status"]).await.stdout;
    assert_mentions(&table, &[NODE, "renewal", "ago", "v1.34.3", "v1.35.0"]);
    assert!(!table.contains("\x1b[2J"));
    let row = table.lines().find(|line| line.contains(&last.address().to_string())).unwrap();
    assert_mentions(row, &["failed", "refused"]);
}

#[tokio::test]
async fn status_says_so_when_no_proxy_runs() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    rig.kill().await;
    let output = rig.ask(&["status"]).await;
    assert!(!output.success);
    assert_mentions(&output.stderr, &[&rig.name("state"), "running"]);
}

#[tokio::test]
async fn the_log_is_quiet_while_all_is_well_and_names_a_backend_that_fails() {
    let (rig, client) = Rig::running(2, &[]).await;
    rig.renew_for(&client, ms(500)).await;
    let before = rig.log();
    let _watch = Watch::open(&client).await;
    rig.renew_for(&client, ms(2500)).await;
    assert_eq!(rig.log(), before);

    let first = rig.active().await;
    first.fail(MockFault::Terminated);
    until("the failure is logged", async || rig.log()[before.len()..].contains(&first.address().to_string())).await;
}

#[tokio::test]
async fn no_key_token_or_body_reaches_the_log_the_journal_or_status() {
    let mut rig = Rig::new(2, &[]).await;
    let own = rig.cluster.token(NODE);
    let other = rig.cluster.token("alice");
    let mut kubeconfig = rig.kubeconfig();
    kubeconfig.user["token"] = json!(own);
    rig.write("kubelet.conf", &kubeconfig);
    rig.environment.push(("LEASEGATE_LOG", "trace".into()));
    rig.serve_metrics();
    let client = rig.start_and_settle().await;
    let stranger = rig.connect(&Login::token(&other), Protocol::Http1).await.unwrap();
    for _ in 0..2 {
        for caller in [&client, &stranger] {
            call(caller, request("PUT", LEASE, json!({"note": "hunter2"}))).await;
            call(caller, request("POST", &format!("{EVENTS}?token=hunter2"), "hunter2")).await;
        }
        rig.fail_all(MockFault::Terminated);
    }
    rig.write(
        "kubelet.conf",
        kubeconfig.to_string().replace("token: \"", "token: [\"").replace("key-data: ", "key-data "),
    );
    until("the bad edit is noticed", async || rig.metric("reload_errors_total").await > 0.0).await;
    let reported = rig.status().await.to_string() + &rig.scrape("GET", "/metrics").await;
    rig.stop().await;

    let everything = reported + &rig.log() + &rig.journal_text("") + &rig.refusal().await;
    assert_mentions(&everything, &["DEBUG"]);
    let key = kubeconfig.user["client-key-data"].as_str().unwrap();
    for secret in [&own[30..60], &other[30..50], &key[..30], &key[80..110], "hunter2"] {
        assert!(!everything.contains(secret), "{secret} leaked");
    }
}

#[tokio::test]
async fn the_metrics_port_counts_and_its_liveness_reflects_the_proxy_alone() {
    let mut rig = Rig::new(2, &[]).await;
    rig.serve_metrics();
    let client = rig.start_and_settle().await;
    let _watch = Watch::open(&client).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::Respond(500, &[])));
    rig.renew(&client).await;
    for name in ["lease_request_duration_seconds_count", "hedges_total", "open_watches", "backend_active"] {
        assert_eq!(rig.metric(name).await, 1.0, "{name}");
    }
    rig.fail_all(MockFault::Terminated);
    assert!(rig.scrape("GET", "/livez").await.starts_with("HTTP/1.1 200"));
    for (method, path) in [("GET", LEASE), ("POST", "/drain")] {
        assert!(rig.scrape(method, path).await.starts_with("HTTP/1.1 4"));
    }
}

#[tokio::test]
async fn a_bad_setting_is_named_at_the_start() {
    let rig = Rig::new(1, &[]).await;
    for (text, key) in [("ping_interval: soon\n", "ping_interval"), ("probe_interval: 0s\n", "probe_interval")] {
        rig.write("config.yaml", text);
        assert_mentions(&rig.refusal().await, &["config.yaml", key]);
    }
}

#[tokio::test]
async fn a_config_file_works_as_people_really_save_it() {
    let saved = ["\u{feff}# tuned\r\nhedge_delay_min: 2s\r\nhedge_dealy: 1s\r\n", r#"{"hedge_delay_min": "2s"}"#];
    futures_util::future::join_all(saved.map(|text| async move {
        let mut rig = Rig::new(2, &[]).await;
        rig.write("config.yaml", text);
        let client = rig.start_and_settle().await;
        rig.cluster.script(Script::new("PUT", LEASE, Action::Hang));
        rig.renew(&client).await;
        assert!(rig.lease_records(1).await[0]["attempts"][1]["start_ms"].as_f64().unwrap() >= 2000.0);
        assert_eq!(
            rig.log().contains("hedge_dealy"),
            text.contains("hedge_dealy"),
            "an unknown key is worth a warning"
        );
    }))
    .await;
}

#[tokio::test]
async fn sigterm_lets_requests_finish_and_ends_watches_cleanly() {
    let (mut rig, client) = Rig::running(1, &[]).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("POST", EVENTS, Action::Hold(release.clone())));
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hold(release.clone())));
    let write = in_background(&client, new_event("a"));
    let renewal = in_background(&client, rig.lease_put(""));
    rig.until_received("POST", EVENTS, 1).await;
    rig.until_received("PUT", LEASE, 1).await;
    let mut watch = Watch::open(&client).await;

    signal(rig.process().first(), Signal::TERM);
    watch.ends_cleanly().await;
    release.cancel();
    assert_eq!(write.await.unwrap().status(), 201);
    assert_eq!(renewal.await.unwrap().status(), 200);
    rig.stopped().await;
    assert_eq!(rig.records("lease").len(), 1);
}

#[tokio::test]
async fn sigterm_waits_for_a_stuck_request_no_longer_than_the_grace_and_records_it() {
    let (mut rig, client) = Rig::running(1, &[("shutdown_grace", "1s")]).await;
    rig.cluster.script(Script::new("PUT", LEASE, Action::Hang));
    let _log = client.send(request("GET", &format!("{POD}/log"), "")).await.unwrap();
    let put = rig.lease_put("?timeout=5m");
    tokio::spawn(async move { client.fetch(put).await });
    rig.until_received("PUT", LEASE, 1).await;
    // systemd signals the whole group.
    rig.process().signal_all(Signal::TERM);
    rig.stopped().await;
    assert_eq!(rig.records("lease").len(), 1);
}
