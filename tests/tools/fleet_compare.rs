//! `compare --fleet`.

use crate::*;

const NODES: [&str; 2] = ["plain", "gated"];

/// The mock servers know no label selectors, so a script answers each selector with its nodes.
async fn cluster(servers: usize) -> (MockCluster, tempfile::TempDir, String) {
    let cluster = MockCluster::start(servers).await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let kubeconfig = dir.path().join("admin.conf");
    cluster.write_kubeconfig(&kubeconfig, "admin").unwrap();
    for (selector, names) in [("plain", &NODES[..1]), ("gated", &NODES[1..]), ("both", &NODES), ("none", &[])] {
        let items: Vec<_> = names.iter().map(|name| json!({"metadata": {"name": name}})).collect();
        let list = json!({"apiVersion": "v1", "kind": "NodeList", "metadata": {}, "items": items}).to_string();
        let asked = move |request: &ReceivedRequest| request.has(&format!("labelSelector={selector}"));
        cluster.script(Script::when(asked, Action::Body(list.into())).always());
    }
    renew(&cluster, &NODES, 1).await;
    (cluster, dir, kubeconfig.to_str().unwrap().to_owned())
}

/// Renews the nodes' Leases `times` times, five times a second.
async fn renew(cluster: &MockCluster, nodes: &[&str], times: usize) {
    for _ in 0..times {
        for node in nodes {
            cluster.put(&lease_path("kube-node-lease", node), lease("kube-node-lease", node, ""));
        }
        sleep(ms(200)).await;
    }
}

fn arguments<'a>(kubeconfig: &'a str, direct: &'a str) -> [&'a str; 9] {
    ["compare", "--fleet", "--json", "--kubeconfig", kubeconfig, "--direct", direct, "--proxied", "gated"]
}

#[tokio::test]
async fn a_stalled_cohort_is_detected_although_the_first_watch_hangs() {
    let (cluster, _dir, kubeconfig) = cluster(1).await;
    cluster.script(Script::when(|request| request.has("/leases") && request.has("watch=true"), Action::Hang));
    let mut compare = BackgroundCommand::start(&arguments(&kubeconfig, "plain")).until_measuring().await;
    renew(&cluster, &NODES, 15).await;
    renew(&cluster, &["gated"], 40).await;
    compare.interrupt().await;

    let result = compare.json();
    assert_eq!(
        (&result["verdict"], &result["direct"]["worst_node"]),
        (&json!("proxied_better"), &json!("plain")),
        "{result:#}"
    );
    assert!(number(&result["proxied"]["samples"]) > 10.0, "the watch was not replaced: {result:#}");
}

#[tokio::test]
async fn time_with_no_reachable_server_counts_as_blind_and_not_as_a_gap() {
    let (cluster, _dir, kubeconfig) = cluster(1).await;
    let mut compare = BackgroundCommand::start(&arguments(&kubeconfig, "plain")).until_measuring().await;
    renew(&cluster, &NODES, 3).await;
    cluster.servers[0].fail(MockFault::Terminated);
    renew(&cluster, &NODES, 30).await;
    cluster.clear_log();
    cluster.servers[0].heal().unwrap();
    until("it watches again", async || {
        !cluster.seen(|request| request.has("/leases") && request.has("watch=true")).is_empty()
    })
    .await;
    compare.interrupt().await;

    let result = compare.json();
    assert!(
        number(&result["blind_seconds"]) > 5.0 && number(&result["direct"]["worst_gap_seconds"]) < 5.0,
        "{result:#}"
    );
}

#[tokio::test]
async fn empty_or_overlapping_cohorts_and_a_user_without_rights_are_refused() {
    let (cluster, dir, admin) = cluster(1).await;
    let stranger = dir.path().join("stranger.conf");
    cluster.write_kubeconfig(&stranger, "stranger").unwrap();
    let denied = |request: &ReceivedRequest| request.user.as_deref() == Some("stranger") && request.has("/leases");
    cluster.script(Script::when(denied, Action::Respond(403, &[])).always());
    for (kubeconfig, direct, words) in [
        (admin.as_str(), "none", "no node matches `none`"),
        (admin.as_str(), "both", "gated matches both"),
        (stranger.to_str().unwrap(), "plain", "administrator's kubeconfig"),
    ] {
        let output = leasegate(&arguments(kubeconfig, direct)).await;
        assert!(!output.success && output.stderr.contains(words), "{}", output.stderr);
    }
}
