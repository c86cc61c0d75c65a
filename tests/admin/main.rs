//! `doctor` and `coordinator` as their users meet them, against mock servers.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod drain;
mod kubeconfigs;
mod lookout;

use std::process::Output;
use std::time::Duration;

use leasegate::mock::{MockCluster, MockFault};
use serde_json::{Value, json};
use tempfile::TempDir;

struct AdminRig {
    cluster: MockCluster,
    dir: TempDir,
}

impl AdminRig {
    async fn new(servers: usize) -> AdminRig {
        let rig = AdminRig { cluster: MockCluster::start(servers).await.unwrap(), dir: tempfile::tempdir().unwrap() };
        rig.cluster.write_kubeconfig(&rig.dir.path().join("kubeconfig"), "admin").unwrap();
        rig
    }

    async fn run(&self, line: &str) -> Output {
        self.run_with(&[], line).await
    }

    async fn run_with(&self, variables: &[(&str, &str)], line: &str) -> Output {
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_leasegate"));
        command.args(line.split(' ')).current_dir(&self.dir).env_clear().kill_on_drop(true);
        // With no HOME, the user's own kubeconfig would be found through the password file.
        command.env("HOME", self.dir.path()).envs(variables.iter().copied());
        tokio::time::timeout(Duration::from_secs(60), command.output()).await.expect(line).unwrap()
    }

    /// The exit status, and each finding as `KIND SUBJECT`.
    async fn doctor(&self, flags: &str) -> (i32, Vec<String>) {
        let output = self.run(format!("doctor --kubeconfig kubeconfig --json {flags}").trim()).await;
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let findings = json["findings"].as_array().unwrap().iter();
        let findings = findings
            .map(|finding| format!("{} {}", finding["kind"].as_str().unwrap(), finding["subject"].as_str().unwrap()));
        (output.status.code().unwrap(), findings.collect())
    }

    fn address(&self, server: usize) -> String {
        self.cluster.servers[server].address().to_string()
    }
}

#[tokio::test]
async fn the_doctor_prints_outside_text_as_text_and_exits_by_severity() {
    let rig = AdminRig::new(2).await;
    let condition = json!({"type": "Ready", "status": "False", "message": "no\u{1b}[2J network"});
    rig.cluster
        .put("/api/v1/nodes/w", json!({"apiVersion": "v1", "kind": "Node", "status": {"conditions": [condition]}}));
    let output = rig.run("doctor --kubeconfig kubeconfig").await;
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("WARNING   Node w is NotReady") && text.contains(&rig.address(1)), "{text}");
    assert_eq!((output.status.code(), text.contains('\u{1b}')), (Some(3), false), "{text}");
    assert!(rig.cluster.seen(|request| request.method != "GET").is_empty());
}

#[tokio::test]
async fn the_doctor_gets_past_a_dead_kubeconfig_address_only_with_a_backend() {
    let rig = AdminRig::new(3).await;
    rig.cluster.servers[0].fail(MockFault::Silent);
    rig.cluster.servers[1].fail(MockFault::Hung);
    let backend = format!("--backend {}", rig.address(2));
    let (alone, helped) = tokio::join!(rig.doctor(""), rig.doctor(&backend));
    let unreachable = |server| format!("server_unreachable {}", rig.address(server));
    assert_eq!((alone.0, &alone.1[..2]), (4, &[unreachable(0), "servers_gone cluster".into()][..]));
    assert_eq!(helped, (4, vec![unreachable(0), unreachable(1), "servers_gone cluster".into()]));
}

#[tokio::test]
async fn the_doctor_distinguishes_an_election_and_a_lost_quorum_from_one_servers_fault() {
    let examine = async |faulty: usize, lasts: Duration| {
        let rig = AdminRig::new(3).await;
        let fault = async {
            let watching = async {
                while rig.cluster.seen(|request| request.has("/v1/leases")).is_empty() {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            tokio::time::timeout(Duration::from_secs(30), watching).await.unwrap();
            // The fault must begin between the doctor's two readings of the Leases.
            tokio::time::sleep(Duration::from_secs(1)).await;
            for server in &rig.cluster.servers[..faulty] {
                server.fail(MockFault::StorageLoss);
            }
            tokio::time::sleep(lasts).await;
            for server in &rig.cluster.servers {
                server.heal().unwrap();
            }
        };
        let ((_, mut findings), ()) = tokio::join!(rig.doctor(""), fault);
        findings.retain(|finding| !finding.starts_with("incomplete"));
        findings
    };
    let seconds = Duration::from_secs;
    let (one, brief, long) = tokio::join!(examine(1, seconds(2)), examine(3, seconds(2)), examine(3, seconds(7)));
    assert_eq!(
        [one.join(", "), brief.join(", "), long.join(", ")],
        ["", "etcd_election cluster", "quorum_lost cluster"]
    );
}

#[tokio::test]
async fn the_doctor_says_so_when_it_is_denied() {
    let rig = AdminRig::new(1).await;
    rig.cluster.servers[0].fail(MockFault::Forbidding);
    let (exit, findings) = rig.doctor("").await;
    assert_eq!((exit, &findings[0]), (4, &format!("server_denies {}", rig.address(0))));
}

#[tokio::test]
async fn bad_input_is_refused_by_name() {
    let rig = AdminRig::new(1).await;
    let port_in_use = format!("coordinator --kubeconfig kubeconfig --listen {}", rig.address(0));
    for (line, exit, words) in [
        ("doctor --kubeconfig absent.conf", 1, "absent.conf"),
        ("doctor --kubeconfig kubeconfig --grace soon", 2, "--grace"),
        ("coordinator --kubeconfig absent.conf --listen 127.0.0.1:0", 1, "absent.conf"),
        ("coordinator --listen 127.0.0.1:0", 1, "--kubeconfig"),
        ("coordinator --url http://127.0.0.1:1", 2, "https://HOST"),
        ("coordinator --certificate-lifetime 0s", 2, "between"),
        (&port_in_use, 1, "--listen"),
    ] {
        let output = rig.run(line).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(exit) && said.contains(words), "{line}: {output:?}");
    }
}
