//! `report` on one node's journal.

use crate::*;

async fn report(dir: &str, more: &[&str]) -> Value {
    let output = leasegate(&[&["report", "--json", "--state-dir", dir], more].concat()).await;
    serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {}", output.stderr))
}

#[tokio::test]
async fn the_journal_of_a_proxy_that_is_gone_names_the_server_that_failed() {
    let (mut rig, kubelet) = Rig::running(3, &[HEDGING]).await;
    let victim = rig.active().await;
    let version = &mut String::new();
    kubelet.renew("kube-node-lease", "worker-1", version).await.unwrap();
    victim.fail(MockFault::StorageLoss);
    kubelet.renew("kube-node-lease", "worker-1", version).await.unwrap();
    rig.until_state(&victim, "failed").await;
    rig.connect(&Login::default(), Protocol::Http1).await.unwrap().get(LEASE).await.unwrap();
    rig.stop().await;

    let found = report(&rig.name("state"), &["--html", &rig.name("page.html")]).await;
    let incident = &found["incidents"][0];
    assert_eq!(
        (&incident["verdict"], &incident["backends"]),
        (&json!("backend_failed"), &json!([victim.address()])),
        "{found:#}"
    );
    assert_eq!(
        (&found["renewals"], &found["requests"]["by_strangers"], &found["damaged_lines"]),
        (&json!(2), &json!(1), &json!(0))
    );
    for text in [rig.ask(&["report"]).await.stdout, rig.read("page.html")] {
        assert!(text.contains(&format!("One backend failed: {}", victim.address())), "{text}");
    }
}

#[tokio::test]
async fn three_days_give_three_incidents_and_since_and_until_take_an_age_or_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let renewals = sample::write(dir.path(), 3 * sample::DAY);
    let name = dir.path().to_str().unwrap();
    let verdicts = |report: &Value| {
        json!(report["incidents"].as_array().unwrap().iter().map(|incident| &incident["verdict"]).collect::<Vec<_>>())
    };

    let whole = report(name, &[]).await;
    assert_eq!(
        (verdicts(&whole), &whole["renewals"]),
        (json!(["backend_failed", "all_slow", "client_silent"]), &json!(renewals))
    );
    assert_eq!(verdicts(&report(name, &["--since", "2023-11-17T00:00:00+01:00"]).await), json!(["client_silent"]));
    let until = ["--until", "2023-11-17T00:00:00+01:00"];
    assert_eq!(verdicts(&report(name, &until).await), json!(["backend_failed", "all_slow"]));
    assert_eq!(report(name, &["--since", "2h"]).await["verdict"], "no_renewals");
}

#[tokio::test]
async fn a_wrong_directory_or_age_is_named_with_the_fix() {
    let dir = tempfile::tempdir().unwrap();
    let name = dir.path().to_str().unwrap();
    let output = leasegate(&["report", "--state-dir", name]).await;
    assert!(
        !output.success && output.stderr.contains(name) && output.stderr.contains("--state-dir"),
        "{}",
        output.stderr
    );
    let output = leasegate(&["report", "--state-dir", name, "--since", "yesterday"]).await;
    assert!(!output.success && output.stderr.contains("such as `2h`"), "{}", output.stderr);
    let output = leasegate(&["report", "--state-dir", name, "--since", "1h", "--until", "2h"]).await;
    assert!(!output.success && output.stderr.contains("is before --since"), "{}", output.stderr);
}
