//! `status --fleet`.

use jiff::{SignedDuration, Timestamp};

use crate::crowd::{Answer, Crowd, Member};
use crate::*;

fn minutes_ago(minutes: i64) -> Value {
    json!(Timestamp::now() - SignedDuration::from_mins(minutes))
}

fn condition(member: &mut Member) -> &mut Value {
    &mut member.node["status"]["conditions"][1]
}

fn never_installed(member: &mut Member) {
    member.node["status"]["conditions"].as_array_mut().unwrap().pop();
    member.pod = Value::Null;
}

#[tokio::test]
async fn only_a_node_with_a_fresh_condition_counts_as_protected() {
    type Case = (&'static str, fn(&mut Member), &'static str);
    let cases: [Case; 11] = [
        ("a-sound", |_| {}, "protected"),
        (
            "b-slow-clock",
            |member| {
                condition(member)["lastHeartbeatTime"] = minutes_ago(601);
                member.lease["spec"]["renewTime"] = minutes_ago(600);
            },
            "protected",
        ),
        ("c-relayed", |member| condition(member)["reason"] = json!("Relayed"), "relayed"),
        ("d-direct", |member| condition(member)["reason"] = json!("Direct"), "direct"),
        ("e-bare", never_installed, "absent"),
        ("f-mute-watchdog", |member| condition(member)["lastHeartbeatTime"] = minutes_ago(12), "unknown"),
        ("g-silent-kubelet", |member| member.lease["metadata"]["managedFields"][0]["time"] = minutes_ago(2), "unknown"),
        ("h-rebooted", |member| member.node["status"]["nodeInfo"]["bootID"] = json!("other"), "unknown"),
        ("i-later-release", |member| condition(member)["reason"] = json!("Novel"), "unknown"),
        ("j-no-time", |member| condition(member)["lastHeartbeatTime"] = json!("99999-01-01T00:00:00Z"), "unknown"),
        (
            "k-first-release",
            |member| {
                member.node["status"]["conditions"].as_array_mut().unwrap().pop();
                member.pod["metadata"]["labels"] =
                    json!({"app.kubernetes.io/name": "leasegate", "app.kubernetes.io/component": "kubelet"});
            },
            "unknown",
        ),
    ];
    let members = cases.map(|(name, change, _)| {
        let mut member = Member::new(name, Answer::Hangs);
        condition(&mut member)["message"] = json!("the proxy is \u{1b}[2Jaway\nprotected: all");
        change(&mut member);
        member
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    Crowd::start(members, ms(0), file.path()).await;
    let status = ["status", "--fleet", "--kubeconfig", file.path().to_str().unwrap()];

    let found: Value = serde_json::from_str(&leasegate(&[&status[..], &["--json"]].concat()).await.stdout).unwrap();
    let nodes = found["nodes"].as_array().unwrap().iter();
    let states: Vec<_> = nodes.map(|node| json!([node["name"], node["state"]])).collect();
    assert_eq!(states, cases.map(|(name, _, state)| json!([name, state])));
    assert_eq!((&found["nodes"][0]["version"], &found["nodes"][4]["version"]), (&json!("1.0.0+a"), &Value::Null));
    assert_eq!(found["api_servers"], json!({"192.0.2.11:6443": 2}));

    let text = leasegate(&status).await;
    assert!(text.success && text.stdout.starts_with("2 of 11 Linux workers are protected."), "{}", text.stdout);
    assert!(!text.stdout.contains('\u{1b}') && !text.stdout.contains("\nprotected: all"), "{}", text.stdout);
    assert!(!leasegate(&[&status[..], &["--exit-code"]].concat()).await.success);
}

#[tokio::test]
async fn every_page_is_read_through_a_429_and_a_410_and_a_bare_control_plane_host_is_not_missed() {
    let mut host = Member::new("cp", Answer::Hangs);
    never_installed(&mut host);
    host.node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"] = json!("");
    let workers = (0..1001).map(|number| Member::new(&format!("worker-{number}"), Answer::Hangs));
    let file = tempfile::NamedTempFile::new().unwrap();
    let crowd = Crowd::start(workers.chain([host]), ms(0), file.path()).await;
    crowd.page_refusals.lock().unwrap().extend([410, 429, 429]);
    let began = std::time::Instant::now();
    let text = leasegate(&["status", "--fleet", "--exit-code", "--kubeconfig", file.path().to_str().unwrap()]).await;
    assert!(text.success && text.stdout.starts_with("1001 of 1001 Linux workers"), "{}{}", text.stdout, text.stderr);
    assert!(began.elapsed() >= ms(2000), "it did not wait for as long as it was told to");
}

#[tokio::test]
async fn an_image_that_cannot_be_pulled_is_named_and_fails_a_fleet_that_is_protected() {
    let mut member = Member::new("worker", Answer::Hangs);
    let waiting =
        json!({"name": "inspect", "image": "leasegate:2", "state": {"waiting": {"reason": "ImagePullBackOff"}}});
    member.pod["status"] = json!({"initContainerStatuses": [waiting]});
    member.pod["spec"]["initContainers"] = json!([{"name": "inspect", "image": "leasegate:2"}]);
    let file = tempfile::NamedTempFile::new().unwrap();
    Crowd::start([member], ms(0), file.path()).await;
    let text = leasegate(&["status", "--fleet", "--exit-code", "--kubeconfig", file.path().to_str().unwrap()]).await;
    assert_mentions(&text.stdout, &["1 of 1", "leasegate:2 cannot be pulled on worker"]);
    assert_eq!(text.code, Some(7));
}

#[tokio::test]
async fn one_nodes_own_table_is_fetched_and_a_node_that_does_not_exist_is_refused() {
    let (rig, _) = Rig::running(2, &[]).await;
    let own = rig.ask(&["status", "-o", "json"]).await.stdout;
    Crowd::start([Member::new("worker", Answer::Prints(own.into()))], ms(0), &rig.path("admin.conf")).await;
    let ask = async |node| leasegate(&["status", "--node", node, "--kubeconfig", &rig.name("admin.conf")]).await;
    assert_mentions(&ask("worker").await.stdout, &["BACKEND", &rig.cluster.servers[1].address().to_string()]);
    assert_mentions(&ask("wroker").await.stderr, &["no Node named wroker"]);
}
