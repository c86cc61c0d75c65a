//! Every lease request is on record, and the record never costs a request.

use std::fs;
use std::io::Write;

use crate::harness::*;

#[tokio::test]
async fn each_lease_request_is_one_line_and_nothing_else_is() {
    let (rig, client) = Rig::running(2, &[]).await;
    let started = jiff::Timestamp::now();
    get(&client, LEASE).await;
    call(&client, rig.lease_put("?timeout=10s")).await;
    call(&client, rig.lease_put("?dryRun=All")).await;
    call(&client, request("PATCH", LEASE, "{}")).await;
    for path in [SERVICES, LEASES, &format!("{LEASES}?watch=true")] {
        get(&client, path).await;
    }
    call(&client, request("DELETE", LEASE, "")).await;
    call(&client, request("POST", LEASES, lease("kube-node-lease", "worker-1", ""))).await;

    let records = rig.lease_records(6).await;
    let summary: Vec<_> =
        records.iter().map(|record| json!([record["method"], record["name"], record["status"]])).collect();
    let expected = [
        ("GET", "worker-1", 200),
        ("PUT", "worker-1", 200),
        ("PUT", "worker-1", 200),
        ("PATCH", "worker-1", 200),
        ("DELETE", "worker-1", 200),
        ("POST", "", 201),
    ];
    assert_eq!(json!(summary), json!(expected));
    assert_eq!((&records[1]["dry_run"], &records[2]["dry_run"]), (&Value::Null, &json!(true)));
    let active = rig.active().await.address();
    for record in &records {
        let attempt = &record["attempts"][0];
        assert_eq!((&record["v"], &record["namespace"]), (&json!(1), &json!("kube-node-lease")));
        assert_eq!((&attempt["backend"], outcomes(record)), (&json!(active), vec!["won"]));
        assert!(record["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() >= started - ms(1));
        assert!(attempt["latency_ms"].as_f64().unwrap() <= record["latency_ms"].as_f64().unwrap());
    }
    assert_eq!(rig.status().await["renewals"], 1);
}

#[tokio::test]
async fn cancelled_and_failed_requests_are_on_record() {
    let (rig, client) = Rig::running(1, &[]).await;
    for (count, method) in [(1, "PUT"), (2, "PATCH")] {
        rig.cluster.script(Script::new(method, LEASE, Action::Hang));
        let answer = in_background(&client, request(method, LEASE, "{}"));
        rig.until_received(method, LEASE, 1).await;
        answer.abort();
        let record = rig.lease_records(count).await.pop().unwrap();
        assert_eq!((&record["status"], outcomes(&record)), (&Value::Null, vec!["cancelled"]));
    }
    rig.fail_all(MockFault::Terminated);
    let answer = call(&client, rig.lease_put("")).await;
    let record = rig.lease_records(3).await.pop().unwrap();
    assert_eq!((&record["status"], outcomes(&record)[0]), (&json!(answer.status().as_u16()), "failed"));
    assert!(record["error"].is_string() && record["attempts"][0]["error"].is_string(), "{record}");
}

#[tokio::test]
async fn changes_of_state_are_on_record_with_their_reasons() {
    let (mut rig, _) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    rig.until_left(&first).await;
    first.heal().unwrap();
    rig.settle().await;
    rig.stop().await;

    let mut changes = rig.records("backend");
    changes.retain(|record| record["backend"] == json!(first.address()));
    let since: Vec<_> = changes.iter().skip_while(|record| record["state"] != "failed").collect();
    assert_eq!(since.iter().map(|record| &record["state"]).collect::<Vec<_>>(), ["failed", "recovering", "healthy"]);
    assert_eq!(since[0]["cause"], "refused");
    assert!(changes.iter().all(|record| record["reason"] != ""));
    assert!(rig.records("active").iter().any(|record| record["backend"] == json!(second.address())));
    assert_eq!((rig.records("start").len(), rig.records("stop").len()), (1, 1));
}

#[tokio::test]
async fn the_journal_rotates_within_its_cap_and_keeps_the_newest() {
    const CAP: u64 = 16_384;
    let (mut rig, client) = Rig::running(1, &[("journal_bytes", &CAP.to_string())]).await;
    for index in 0..120 {
        get(&client, &lease_path("numbered", &index.to_string())).await;
    }
    rig.stop().await;
    let size: u64 = rig.journal_files("").iter().map(|file| fs::metadata(file).unwrap().len()).sum();
    assert!((CAP / 3..=CAP).contains(&size), "{size} bytes");
    let kept: Vec<usize> =
        rig.records("lease").iter().map(|record| record["name"].as_str().unwrap().parse().unwrap()).collect();
    assert_eq!(kept, (120 - kept.len()..120).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_journal_survives_sigkill_and_a_torn_last_line() {
    let (mut rig, client) = Rig::running(1, &[]).await;
    rig.renew(&client).await;
    rig.lease_records(1).await;
    rig.kill().await;
    let mut newest = fs::File::options().append(true).open(rig.journal_files("client").pop().unwrap()).unwrap();
    newest.write_all(br#"{"v":1,"time":"20"#).unwrap();

    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    rig.lease_records(2).await;
    assert_eq!((rig.records("start").len(), rig.records("stop").len()), (2, 0));
}

#[tokio::test]
async fn a_journal_that_cannot_be_written_costs_counted_records_and_no_request() {
    let mut rig = Rig::new(1, &[]).await;
    // Unlike a directory's mode, this stops root too.
    rig.write("state/journal", "a file, where a directory belongs");
    let client = rig.start_and_settle().await;
    for _ in 0..20 {
        rig.renew(&client).await;
    }
    let status = rig.until_status("the loss is counted", |status| status["dropped_records"].as_u64() >= Some(20)).await;
    assert_mentions(&format!("{} {}", status["warnings"], rig.log()), &["journal"]);

    fs::remove_file(rig.path("state/journal")).unwrap();
    until("records are kept again", async || {
        rig.renew(&client).await;
        !rig.records("lease").is_empty() && !rig.records("dropped").is_empty()
    })
    .await;
    assert!(rig.records("dropped")[0]["count"].as_u64() >= Some(20));
}

#[tokio::test]
async fn a_journal_whose_files_are_deleted_starts_again() {
    let (rig, client) = Rig::running(1, &[]).await;
    rig.renew(&client).await;
    rig.lease_records(1).await;
    fs::remove_dir_all(rig.path("state/journal")).unwrap();
    until("records are kept again", async || {
        rig.renew(&client).await;
        !rig.records("lease").is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_hostile_name_stays_one_line_of_text() {
    let (rig, client) = Rig::running(1, &[]).await;
    get(&client, &lease_path("default", "a%0A%7B%22kind%22:%22lease%22%7D%1B[2J")).await;
    get(&client, &lease_path("default", &"n".repeat(30_000))).await;
    rig.lease_records(2).await;
    let text = rig.journal_text("client");
    assert!(!text.contains('\x1b') && text.lines().all(|line| line.len() < 4096), "a name can flood the journal");
}
