//! `drill` on one node.

use std::collections::BTreeSet;

use crate::*;

/// A drill is refused if the proxy changes server during its warm-up. On a loaded machine an early hedge would cause that.
const LATE_HEDGING: (&str, &str) = ("hedge_delay_min", "2s");

fn start_drill(rig: &Rig, more: &[&str]) -> BackgroundCommand {
    BackgroundCommand::start(&[&["drill", "--state-dir", &rig.name("state"), "--json"], more].concat())
}

async fn until_staged(rig: &Rig) {
    rig.until_status("the fault is staged", |status| status["drill"]["running"] == true).await;
}

#[tokio::test]
async fn the_proxy_wins_a_staged_fault_that_no_server_suffers_and_no_report_calls_an_incident() {
    futures_util::future::join_all(["storage-loss", "power-off"].map(|fault| async move {
        let (mut rig, kubelet) = Rig::running(2, &[LATE_HEDGING]).await;
        let server = rig.active().await;
        rig.renew(&kubelet).await;
        let mut drill = start_drill(&rig, &["--fault", fault, "--for=8s", "--html", &rig.name("page.html")]);
        until_staged(&rig).await;
        rig.renew(&kubelet).await;
        rig.until_left(&server).await;
        assert_mentions(&start_refusal(&rig).await, &["already running"]);

        assert_eq!(soon("its end", drill.child.wait()).await.unwrap().code(), Some(0), "{}", drill.read("stdout"));
        let result = drill.json();
        assert!(result["staged"] == true && result["server"] == json!(server.address()), "{result:#}");
        let gap = |side: &str| number(&result[side]["worst_gap_seconds"]);
        assert!(gap("direct") >= 7.5 && gap("proxied") < gap("direct"), "{result:#}");
        assert_mentions(&rig.read("page.html"), &["The fault was staged"]);
        // Either of the test's renewals may have been hedged.
        let writes = rig.cluster.seen(|request| request.method != "GET" && !request.has("dryRun=All"));
        assert_eq!(writes.iter().filter_map(|write| write.body()).collect::<BTreeSet<_>>().len(), 2);

        rig.until_state(&server, "healthy").await;
        rig.stop().await;
        let report: Value = serde_json::from_str(&rig.ask(&["report", "--json"]).await.stdout).unwrap();
        assert!(report["drills"] == 1 && report["incidents"] == json!([]), "{report:#}");
    }))
    .await;
}

async fn start_refusal(rig: &Rig) -> String {
    let output = rig.ask(&["drill"]).await;
    assert_eq!(output.code, Some(1), "{}", output.stdout);
    output.stderr
}

#[tokio::test]
async fn it_is_refused_with_no_second_sound_server() {
    let (rig, _) = Rig::running(2, &[]).await;
    let spare = &rig.cluster.servers[1];
    rig.ask(&["drain", &spare.address().to_string()]).await;
    rig.until_state(spare, "draining").await;
    assert_mentions(&start_refusal(&rig).await, &["no second API server is sound"]);
    assert!(rig.records("drill").is_empty());
}

#[tokio::test]
async fn real_trouble_stops_it_and_gives_the_staged_server_back() {
    let (rig, kubelet) = Rig::running(2, &[LATE_HEDGING]).await;
    let [staged, spare] = rig.ranked().await;
    let mut drill = start_drill(&rig, &["--for=5m"]);
    until_staged(&rig).await;
    rig.until_left(&staged).await;
    spare.fail(MockFault::Silent);
    assert_eq!(soon("its end", drill.child.wait()).await.unwrap().code(), Some(6), "{}", drill.read("stderr"));
    assert!(drill.json()["stopped"].is_string());
    rig.renew(&kubelet).await;
}

#[tokio::test]
async fn it_ends_on_time_though_the_command_is_killed() {
    let (rig, _) = Rig::running(2, &[LATE_HEDGING]).await;
    let server = rig.active().await;
    let mut drill = start_drill(&rig, &["--for=5s"]);
    until_staged(&rig).await;
    drill.child.kill().await.unwrap();
    rig.until_status("the drill is over", |status| status["drill"]["running"] == false).await;
    rig.until_state(&server, "healthy").await;
}
