//! A control plane in mid-upgrade: a server that is older than the client is passed over.

use crate::harness::*;

const MANAGER: &str = "system:kube-controller-manager";
const MANAGER_AGENT: &str = "kube-controller-manager/v1.34.3 (linux/amd64) kubernetes/abc/leader-election";
const KUBELET_AGENT: &str = "kubelet/v1.34.3 (linux/amd64) kubernetes/abc";

fn with_agent(agent: &'static str, mut request: Request<MockBody>) -> Request<MockBody> {
    request.headers_mut().insert("user-agent", agent.parse().unwrap());
    request
}

async fn list(caller: &MockCaller, agent: &'static str) -> Answer {
    call(caller, with_agent(agent, request("GET", SERVICES, ""))).await
}

/// The kubeconfig's server is at 1.34, and the other at 1.33.
async fn half_upgraded(user: &str) -> (Rig, MockServer, MockServer) {
    let mut rig = Rig::new(2, &[HEDGING]).await;
    rig.login = Login::certificate(&rig.cluster.write_kubeconfig(&rig.path("kubelet.conf"), user).unwrap());
    let new = rig.cluster.servers[0].clone();
    let old = rig.cluster.servers[1].clone();
    old.set_version("v1.33.4");
    rig.serve_metrics();
    (rig, new, old)
}

fn callers_requests(rig: &Rig, server: &MockServer) -> Vec<ReceivedRequest> {
    rig.cluster.seen(|request| !request.is_own() && request.server == server.address())
}

#[tokio::test]
async fn a_controller_manager_never_reaches_an_older_server_not_even_for_its_lease() {
    let (mut rig, new, old) = half_upgraded(MANAGER).await;
    let client = rig.start_and_settle().await;
    assert!(rig.ask(&["drain", &new.address().to_string()]).await.success);
    assert_eq!(served_by(&list(&client, MANAGER_AGENT).await), new.address());
    assert_mentions(rig.backend(&old).await["passed_over"].as_str().unwrap(), &["1.33", "1.34", "never"]);
    assert_mentions(&rig.ask(&["status"]).await.stdout, &["passed over", "older than the client's 1.34"]);
    assert_eq!(rig.metric(&format!("backend_passed_over{{backend=\"{}\",reason=\"older\"", old.address())).await, 1.0);

    new.fail(MockFault::Terminated);
    own_error(&call(&client, with_agent(MANAGER_AGENT, rig.lease_put(""))).await);
    // Its controllers call with tokens of their own, and may be first after a restart.
    rig.stop().await;
    rig.start().await;
    let collector = Login::token(&rig.cluster.token("system:serviceaccount:kube-system:generic-garbage-collector"));
    own_error(&list(&rig.connect(&collector, Protocol::Http2).await.unwrap(), MANAGER_AGENT).await);
    own_error(&list(&rig.client().await, MANAGER_AGENT).await);
    assert!(callers_requests(&rig, &old).is_empty());
}

#[tokio::test]
async fn a_server_that_changes_its_version_is_checked_for_skew_again() {
    let (mut rig, new, other) = half_upgraded(MANAGER).await;
    let client = rig.start_and_settle().await;
    list(&client, MANAGER_AGENT).await;
    new.fail(MockFault::Terminated);
    other.set_version("v1.34.0");
    other.reset_connections();
    until("the upgraded server is used", async || list(&client, MANAGER_AGENT).await.status() == 200).await;

    other.set_version("v1.33.4");
    other.reset_connections();
    rig.cluster.clear_log();
    sleep(ms(100)).await;
    own_error(&list(&client, MANAGER_AGENT).await);
    assert!(callers_requests(&rig, &other).is_empty());
}

#[tokio::test]
async fn a_server_of_unknown_version_is_not_used_by_a_controller_manager() {
    let (mut rig, new, other) = half_upgraded(MANAGER).await;
    other.set_version("v1.34.3");
    rig.cluster.script(Script::when(|request| request.has("/version"), Action::Respond(500, &[])).on(&other).always());
    let client = rig.start_and_settle().await;
    new.fail(MockFault::Terminated);
    own_error(&list(&client, MANAGER_AGENT).await);
    assert_mentions(rig.backend(&other).await["passed_over"].as_str().unwrap(), &["not yet known"]);
    rig.cluster.clear_scripts();
    until("its version is known", async || list(&client, MANAGER_AGENT).await.status() == 200).await;
}

#[tokio::test]
async fn a_server_that_is_as_new_as_the_kubeconfigs_own_is_always_allowed() {
    let (mut rig, own, other) = half_upgraded(MANAGER).await;
    own.set_version("v1.33.4");
    let client = rig.start_and_settle().await;
    assert_eq!(list(&client, MANAGER_AGENT).await.status(), 200);
    own.fail(MockFault::Terminated);
    assert_eq!(served_by(&list(&client, MANAGER_AGENT).await), other.address());
}

#[tokio::test]
async fn a_kubelet_uses_an_older_server_only_while_no_other_works() {
    let (mut rig, new, old) = half_upgraded(NODE).await;
    let client = rig.start_and_settle().await;
    assert!(rig.ask(&["drain", &new.address().to_string()]).await.success);
    assert_eq!(served_by(&list(&client, KUBELET_AGENT).await), new.address());
    assert_eq!(rig.status().await["client_version"], "1.34");
    rig.cluster.script(Script::new("GET", SERVICES, Action::Respond(500, &[])));
    assert_eq!(list(&client, KUBELET_AGENT).await.status(), 500, "the older server's 404 would be no better");

    new.fail(MockFault::Terminated);
    let mut watch = Watch::open(&client).await;
    assert_eq!(watch.server, old.address());
    rig.until_state(&new, "failed").await;
    new.heal().unwrap();
    watch.ends_cleanly().await;
    assert_eq!(Watch::open(&client).await.server, new.address());
}

#[tokio::test]
async fn an_operators_user_agent_sets_no_client_version_and_the_flag_overrides_any() {
    let (mut rig, _, old) = half_upgraded(NODE).await;
    let client = rig.start_and_settle().await;
    list(&client, "widget-operator/v1.99.0").await;
    assert_eq!(rig.backend(&old).await["passed_over"], Value::Null);

    rig.stop().await;
    rig.arguments.extend(["--client-version".into(), "v1.34.1".into()]);
    let client = rig.start_and_settle().await;
    list(&client, "kubelet/v1.30.0").await;
    assert_mentions(rig.backend(&old).await["passed_over"].as_str().unwrap(), &["1.33", "1.34"]);
    rig.stop().await;
    *rig.arguments.last_mut().unwrap() = "latest".into();
    assert_mentions(&rig.refusal().await, &["--client-version", "such as 1.34"]);
}
