//! The coordinator's lookout. How soon it publishes a suspicion is tested beside its detector, on a paused clock.

use leasegate::mock::{Action, Script};
use tokio::process::Child;

use super::*;

const DRAINS: &str = "/api/v1/namespaces/kube-system/configmaps/leasegate-drains";
const LEASE: &str = "/leases/leasegate-lookout";
const LIMIT: Duration = Duration::from_secs(30);

impl AdminRig {
    fn coordinator(&self, flags: &[&str]) -> Child {
        let log = std::fs::File::options().create(true).append(true).open(self.dir.path().join("log")).unwrap();
        let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_leasegate"));
        command.args(["coordinator", "--kubeconfig", "kubeconfig", "--listen", "127.0.0.1:0"]).args(flags);
        command.current_dir(&self.dir).env_clear().stderr(log).kill_on_drop(true).spawn().unwrap()
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.dir.path().join("log")).unwrap()
    }

    async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let start = std::time::Instant::now();
        while !holds() {
            assert!(start.elapsed() < LIMIT, "gave up waiting for {what}:\n{}", self.log());
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Waits until the last server has been asked for its cache `count` more times.
    async fn cache_checks(&self, count: usize) {
        let last = self.cluster.servers.last().unwrap().address();
        let checks =
            || self.cluster.seen(|request| request.server == last && request.has("lookout?resourceVersion=")).len();
        let before = checks();
        self.until("checks of the cache", || checks() >= before + count).await;
    }

    fn published(&self, key: &str) -> String {
        self.cluster.get(DRAINS).unwrap_or_default()["data"][key].as_str().unwrap_or("{}").to_owned()
    }

    fn suspicion(&self, server: usize) -> Option<Value> {
        let document: Value = serde_json::from_str(&self.published("suspicions.json")).unwrap();
        document["suspicions"]
            .as_array()?
            .iter()
            .find(|suspicion| suspicion["address"] == self.address(server))
            .cloned()
    }
}

#[tokio::test]
async fn lost_storage_and_a_stall_are_published_beside_the_drains_and_withdrawn() {
    let rig = AdminRig::new(3).await;
    assert!(rig.run("drain 192.0.2.1:6443 --kubeconfig kubeconfig --force").await.status.success());
    let drains = rig.published("drains.json");
    let _replicas = [rig.coordinator(&[]), rig.coordinator(&[])];
    rig.cache_checks(4).await;

    // The first is the kubeconfig's own server.
    rig.cluster.servers[0].fail(MockFault::StorageLoss);
    rig.cluster.servers[1].fail(MockFault::StalledCache);
    let stalled_at = rig.cluster.put("/api/v1/namespaces/marker", json!({}))["metadata"]["resourceVersion"].clone();
    rig.until("both suspicions", || rig.suspicion(0).is_some() && rig.suspicion(1).is_some()).await;
    let number = |version: &Value| version.as_str().unwrap().parse::<u64>().unwrap();
    assert!(number(&rig.suspicion(1).unwrap()["lease_version"]) > number(&stalled_at));
    assert_eq!((&rig.suspicion(0).unwrap()["lease_version"], rig.suspicion(2)), (&Value::Null, None));
    assert_eq!(rig.published("drains.json"), drains);

    for server in &rig.cluster.servers {
        server.heal().unwrap();
    }
    rig.until("their withdrawal", || rig.suspicion(0).is_none() && rig.suspicion(1).is_none()).await;
    assert_eq!(rig.published("drains.json"), drains);
}

#[tokio::test]
async fn nothing_is_published_when_all_servers_fail_together() {
    let rig = AdminRig::new(3).await;
    let _coordinator = rig.coordinator(&[]);
    rig.cache_checks(2).await;
    for server in &rig.cluster.servers {
        server.fail(MockFault::StorageLoss);
    }
    let abandoned =
        || rig.cluster.seen(|request| request.method == "GET" && request.has(LEASE) && request.is_abandoned()).len();
    rig.until("the checks to time out", || abandoned() >= 3).await;
    for server in &rig.cluster.servers {
        server.heal().unwrap();
    }
    rig.cache_checks(4).await;
    assert_eq!(rig.published("suspicions.json"), "{}", "{}", rig.log());
}

#[tokio::test]
async fn without_its_right_there_is_no_lookout_until_that_is_granted() {
    let rig = AdminRig::new(2).await;
    rig.cluster.script(Script::when(|request| request.has(LEASE), Action::Respond(403, &[])).always());
    let _coordinator = rig.coordinator(&[]);
    let explained = |line: &str| line.contains("cannot keep a lookout") && line.contains("kubectl apply -k");
    rig.until("the reason and the fix", || rig.log().lines().any(explained)).await;
    assert!(rig.cluster.seen(|request| request.method == "GET" && request.has(LEASE)).is_empty());
    rig.cluster.clear_scripts();
    rig.cache_checks(1).await;
}

#[tokio::test]
async fn documents_of_a_later_version_are_never_overwritten() {
    let rig = AdminRig::new(2).await;
    let later = r#"{"version":2}"#;
    let data = json!({"drains.json": later, "suspicions.json": later});
    rig.cluster.put(DRAINS, json!({"apiVersion": "v1", "kind": "ConfigMap", "data": data}));
    let refused = rig.run("drain 192.0.2.1:6443 --kubeconfig kubeconfig --force").await;
    assert!(String::from_utf8_lossy(&refused.stderr).contains("`version` 2"), "{refused:?}");

    let _coordinator = rig.coordinator(&[]);
    rig.cache_checks(2).await;
    rig.cluster.servers[0].fail(MockFault::StorageLoss);
    rig.until("its refusal", || rig.log().contains("cannot tell the nodes")).await;
    assert_eq!(rig.cluster.get(DRAINS).unwrap()["data"], data);
}

#[tokio::test]
async fn the_coordinator_serves_through_its_shutdown_delay_and_runs_without_the_lookout() {
    let rig = AdminRig::new(2).await;
    let mut coordinator = rig.coordinator(&["--no-lookout", "--shutdown-delay=1h"]);
    let tries = || rig.cluster.seen(|request| request.has("leasegate-coordinator")).len();
    rig.until("it to start", || tries() > 0).await;
    let pid = rustix::process::Pid::from_raw(coordinator.id().unwrap().try_into().unwrap()).unwrap();
    let terminate = || rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    terminate();
    rig.until("it to log the signal", || rig.log().contains("stopping in")).await;
    assert!(coordinator.try_wait().unwrap().is_none());
    terminate();
    assert!(tokio::time::timeout(LIMIT, coordinator.wait()).await.unwrap().unwrap().success());
    assert!(rig.cluster.seen(|request| request.has(LEASE)).is_empty());
}
