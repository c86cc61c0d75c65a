//! `compare` on one node.

use crate::*;

fn start_compare(rig: &Rig, more: &[&str]) -> BackgroundCommand {
    let state = rig.name("state");
    let pki = rig.name("pki");
    BackgroundCommand::start(
        &[&["compare", "--state-dir", &state, "--cert-dir", &pki, "--json", "--gate"], more].concat(),
    )
}

async fn compare(rig: &Rig, more: &[&str]) -> BackgroundCommand {
    start_compare(rig, more).until_measuring().await
}

fn dry_runs(rig: &Rig) -> Vec<ReceivedRequest> {
    rig.cluster.seen(|request| request.method == "PUT" && request.has("dryRun=All"))
}

async fn until_more_calls(rig: &Rig, more: usize) {
    let wanted = dry_runs(rig).len() + more;
    until("more calls are made", async || dry_runs(rig).len() >= wanted).await;
}

#[tokio::test]
async fn compare_never_changes_the_lease_and_a_renewal_beside_it_is_no_failure() {
    let (rig, kubelet) = Rig::running(2, &[]).await;
    let mut compare = compare(&rig, &["--interval", "20ms", "--html", &rig.name("page.html")]).await;
    until_more_calls(&rig, 30).await;
    kubelet.renew("kube-node-lease", "worker-1", &mut String::new()).await.unwrap();
    let renewed = rig.cluster.get(LEASE);
    until_more_calls(&rig, 60).await;
    compare.interrupt().await;

    assert_eq!(rig.cluster.get(LEASE), renewed);
    assert_eq!(rig.cluster.seen(|request| request.method != "GET" && !request.has("dryRun=All")).len(), 1);
    assert!(dry_runs(&rig).iter().any(|request| request.status() == Some(409)));
    let result = compare.json();
    for side in [&result["direct"], &result["proxied"]] {
        assert!(number(&side["samples"]) >= 20.0 && side["failures"] == 0, "{result:#}");
    }
    assert!(number(&result["difference"]["low_ms"]) < number(&result["difference"]["high_ms"]));
    assert!(rig.read("page.html").contains("<svg"));
    assert_eq!(rig.status().await["renewals"], 1);
}

#[tokio::test]
async fn the_direct_side_stays_on_a_server_that_lost_its_storage_and_the_proxy_wins() {
    let (rig, _) = Rig::running(2, &[HEDGING]).await;
    let mut compare = compare(&rig, &["--interval", "100ms", "--grace", "3s"]).await;
    until_more_calls(&rig, 10).await;
    rig.cluster.servers[0].fail(MockFault::StorageLoss);
    until_more_calls(&rig, 45).await;

    assert_eq!(compare.interrupt().await, Some(0));
    let result = compare.json();
    assert_eq!(result["verdict"], "proxied_better", "{result:#}");
    assert_eq!((&result["direct"]["gaps_past_grace"], &result["proxied"]["gaps_past_grace"]), (&json!(1), &json!(0)));
}

#[tokio::test]
async fn the_direct_side_holds_a_watch_on_its_one_connection_and_leaves_it_only_on_goaway() {
    let (rig, kubelet) = Rig::running(2, &[]).await;
    kubelet.renew("kube-node-lease", "worker-1", &mut String::new()).await.unwrap();
    let own = rig.cluster.servers[0].clone();
    let identity = rig.cluster.client_ca().client("direct-admin").unwrap();
    rig.write("direct.conf", rig.kubeconfig().certificate(&identity));
    let is_direct = |request: &ReceivedRequest| request.user.as_deref() == Some("direct-admin");
    let connections =
        || std::collections::BTreeSet::from_iter(rig.cluster.seen(is_direct).iter().map(|request| request.connection));
    let until_direct_calls = async |more| {
        let wanted = rig.cluster.seen(is_direct).len() + more;
        until("the direct side calls", async || rig.cluster.seen(is_direct).len() >= wanted).await;
    };

    let mut compare = compare(&rig, &["--interval", "20ms", "--kubeconfig", &rig.name("direct.conf")]).await;
    until_direct_calls(5).await;
    rig.cluster
        .script(Script::when(move |request| is_direct(request) && request.method == "PUT", Action::Respond(500, &[])));
    until_direct_calls(5).await;
    assert_eq!(connections().len(), 1);
    assert_eq!(rig.cluster.seen(|request| is_direct(request) && request.has("watch=true")).len(), 1);

    own.go_away();
    until("it reconnects", async || connections().len() == 2).await;
    until_direct_calls(5).await;
    compare.interrupt().await;
    assert_eq!(compare.json()["direct"]["failures"], 1, "{:#}", compare.json());
}

#[tokio::test]
async fn the_gate_fails_on_too_few_samples_and_on_a_proxy_that_dies() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    // It may have ended before the test looks, so do not wait for it to begin.
    let mut brief = start_compare(&rig, &["--for", "1s"]);
    assert_eq!(soon("its end", brief.child.wait()).await.unwrap().code(), Some(4));
    assert_eq!(brief.json()["verdict"], "too_few_samples");

    let mut compare = compare(&rig, &["--interval", "100ms"]).await;
    rig.kill().await;
    until_more_calls(&rig, 35).await;
    assert_eq!(compare.interrupt().await, Some(3), "{:#}", compare.json());
    assert!(compare.json()["proxied"]["last_error"].is_string());
}

#[tokio::test]
async fn mistakes_are_refused_before_any_time_is_spent() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    let mistakes: [(&[&str], &str); 6] = [
        (&["--lease", "kube-node-lease/other"], "403 Forbidden"),
        (&["--lease", "../x?y"], "NAMESPACE/NAME"),
        (&["--for", "5"], "with its unit"),
        (&["--interval", "0s"], "from `10ms`"),
        (&["--html", "/nonexistent/page.html"], "cannot write /nonexistent/page.html"),
        (&["--direct", "a=b"], "--fleet"),
    ];
    for (arguments, words) in mistakes {
        let output = rig.ask(&[&["compare", "--cert-dir", &rig.name("pki")], arguments].concat()).await;
        assert!(!output.success && output.stderr.contains(words), "{arguments:?}: {}", output.stderr);
    }
    rig.stop().await;
    let output = rig.ask(&["compare"]).await;
    assert!(!output.success && output.stderr.contains(&rig.name("state")), "{}", output.stderr);
}
