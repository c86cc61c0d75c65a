//! `check` against mock API servers.

use std::net::TcpListener;
use std::process::Command;

use leasegate::mock::{Action, Authority, Discovery, KubeconfigBuilder, MockCluster, MockFault, Script};
use support::harness::until;

use crate::fixture::{CommandResult, LEASEGATE};

async fn check(kubeconfig: KubeconfigBuilder, flags: &[&str]) -> CommandResult {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
    let mut command = Command::new(LEASEGATE);
    command.args(["check", "--kubeconfig", "kubeconfig", "--cert-dir", "pki", "--metrics-listen", "127.0.0.1:0"]);
    if !flags.contains(&"--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    if !flags.contains(&"--relay-listen") {
        command.args(["--relay-listen", "off"]);
    }
    command.env_remove("https_proxy").env("HTTPS_PROXY", "http://127.0.0.1:1");
    command.args(flags).current_dir(&dir);
    let result = tokio::task::spawn_blocking(move || CommandResult::of(&mut command)).await.unwrap();
    assert_eq!(dir.path().read_dir().unwrap().count(), 1, "check wrote a file");
    result
}

fn node_of(cluster: &MockCluster) -> KubeconfigBuilder {
    let identity = cluster.client_ca().client("system:node:worker").unwrap();
    KubeconfigBuilder::new(cluster.servers[0].address(), cluster.server_ca()).certificate(&identity)
}

#[track_caller]
fn assert_row(table: &str, subject: impl ToString, words: &[&str]) {
    let rows = table.lines().filter(|row| row.contains(&subject.to_string()));
    assert!(rows.into_iter().any(|row| words.iter().all(|word| row.contains(word))), "{words:?}:\n{table}");
}

#[tokio::test]
async fn every_server_that_the_cluster_lists_is_called_and_nothing_is_written() {
    let cluster = MockCluster::start(3).await.unwrap();
    let table = check(node_of(&cluster), &[]).await.succeeds(&["system:node:worker"]);
    for address in cluster.addresses() {
        assert_row(&table, address, &[" ok ", "discovered"]);
    }
    assert!(!table.contains("warning"), "{table}");
    assert_eq!(cluster.seen(|seen| seen.method != "GET").len(), 0);
}

#[tokio::test]
async fn each_failing_server_gets_its_cause_and_fix() {
    let mut cluster = MockCluster::start(5).await.unwrap();
    let other = MockCluster::start(1).await.unwrap();
    let faults = [
        (MockFault::Terminated, "listens there"),
        (MockFault::Silent, "firewall"),
        (MockFault::ShuttingDown, "not ready"),
        (MockFault::Hung, "no answer"),
    ];
    for (server, (fault, _)) in cluster.servers[1..].iter().zip(faults) {
        server.fail(fault);
    }
    let forbidding = cluster.add().unwrap();
    cluster.script(Script::when(|seen| seen.has("/api"), Action::Respond(403, &[])).on(&forbidding).always());
    cluster.advertise(&cluster.addresses());
    let foreign = other.servers[0].address().to_string();
    let table = check(node_of(&cluster), &["--backend", &foreign]).await.fails(&["only one API server"]);
    for (server, (_, words)) in cluster.servers[1..].iter().zip(faults) {
        assert_row(&table, server.address(), &["FAILED", words]);
    }
    assert_row(&table, forbidding.address(), &["FAILED", "403"]);
    assert_row(&table, foreign, &["FAILED", "belongs to this cluster"]);
    assert_eq!(other.seen(|_| true).len(), 0);
}

#[tokio::test]
async fn one_server_to_choose_from_is_a_warning_behind_a_floating_address_too() {
    let mut cluster = MockCluster::start(1).await.unwrap();
    let mut floating = node_of(&cluster);
    floating.cluster["server"] = format!("https://{}", cluster.front(&cluster.servers).await.unwrap()).into();
    check(floating, &[]).await.succeeds(&["only one API server", "add another"]);

    let second = cluster.add().unwrap().address().to_string();
    cluster.allow_discovery(Discovery::Denied);
    check(node_of(&cluster), &[]).await.succeeds(&["only one API server", "--backend"]);
    assert!(!check(node_of(&cluster), &["--backend", &second]).await.succeeds(&[]).contains("warning"));
}

#[tokio::test]
async fn credentials_that_cannot_work_are_refused_by_name() {
    let cluster = MockCluster::start(2).await.unwrap();
    let stranger = Authority::new("another").unwrap().client("system:node:worker").unwrap();
    check(node_of(&cluster).certificate(&stranger), &[]).await.fails(&["401", "no API server works", "HTTPS_PROXY"]);

    let mut proxied = node_of(&cluster);
    proxied.cluster["proxy-url"] = "http://127.0.0.1:1".into();
    check(proxied, &[]).await.fails(&["proxy-url"]);

    let version = "client.authentication.k8s.io/v1";
    let status = serde_json::json!({"clientCertificateData": stranger.chain, "clientKeyData": stranger.key});
    let answer = serde_json::json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
    let exec = serde_json::json!({"apiVersion": version, "command": "/bin/echo", "args": [answer.to_string()]});
    let table = check(node_of(&cluster).user(serde_json::json!({"exec": exec})), &[]).await.fails(&["certificate"]);
    assert!(!table.contains("PRIVATE KEY"), "{table}");
}

#[tokio::test]
async fn a_request_that_the_server_did_not_take_is_sent_again() {
    let cluster = MockCluster::start(1).await.unwrap();
    cluster.script(Script::when(|seen| seen.has("/readyz"), Action::ResetStream(h2::Reason::REFUSED_STREAM)));
    assert_row(&check(node_of(&cluster), &[]).await.succeeds(&[]), cluster.servers[0].address(), &[" ok "]);
}

#[tokio::test]
async fn a_server_that_sends_goaway_between_two_requests_passes() {
    let cluster = MockCluster::start(1).await.unwrap();
    let release = tokio_util::sync::CancellationToken::new();
    cluster.script(Script::when(|seen| seen.has("/api"), Action::Hold(release.clone())).always());
    let go_away = async {
        until("the first request arrives", async || !cluster.seen(|seen| seen.has("/api")).is_empty()).await;
        cluster.servers[0].go_away();
        tokio::task::yield_now().await;
        release.cancel();
    };
    let (result, ()) = tokio::join!(check(node_of(&cluster), &[]), go_away);
    assert_row(&result.succeeds(&[]), cluster.servers[0].address(), &[" ok "]);
}

#[tokio::test]
async fn a_port_in_use_is_a_failure_but_for_the_relays() {
    let cluster = MockCluster::start(2).await.unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let table = check(node_of(&cluster), &["--listen", &address]).await.fails(&[]);
    assert_row(&table, address, &["FAILED", "in use", "--listen"]);
    let address = taken.local_addr().unwrap().to_string();
    let table = check(node_of(&cluster), &["--relay-listen", &address]).await.succeeds(&[]);
    assert_row(&table, address, &["warning", "in use", "--relay-listen"]);
}

#[tokio::test]
async fn a_server_that_is_older_than_the_client_is_named_with_what_follows() {
    let cluster = MockCluster::start(2).await.unwrap();
    let [own, old] = cluster.addresses()[..] else { unreachable!() };
    cluster.servers[1].set_version("v1.33.4");
    assert!(!check(node_of(&cluster), &["--client-version", "1.33"]).await.succeeds(&[]).contains("warning"));
    let table = check(node_of(&cluster), &["--client-version", "v1.34.3"]).await.succeeds(&["1.34, from --client"]);
    assert_row(&table, old, &["warning", "passed over", "1.33", "only when no other works"]);
    assert_row(&table, own, &[" ok "]);

    // With no version to go by, the kubeconfig's server stands in for a controller.
    let manager = node_of(&cluster).certificate(&cluster.client_ca().client("system:kube-controller-manager").unwrap());
    let table = check(manager, &[]).await.succeeds(&["only one API server", "finish the upgrade"]);
    assert_row(&table, old, &["warning", "never used"]);
    check(node_of(&cluster), &["--client-version", "latest"]).await.fails(&["--client-version", "such as 1.34"]);
}
