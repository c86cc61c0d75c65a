//! The files and objects in `tests/fixtures/0b6ff6a` still open whole. `tests/integration/compatibility.rs` has those
//! that can be checked through the binary.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use http::{Method, Request, Response};
use jiff::Timestamp;
use kube::client::Body;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::k8s::credentials::{Reloader, Source, public_key};
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::installer::record::ChartRecord;
use crate::node::installer::spec::{InstallerTask, JobOutcome};
use crate::node::installer::turns::{TurnWait, Turns};
use crate::node::setup::Setup;
use crate::policy::drain::{self, Drains};
use crate::policy::suspicion;
use crate::telemetry::record::{Event, Record, Route};

const ROLLOUT: &str = "leasegate-installer";
const INSTALLED_REVISION: &str = "799df59bc4";
const FAILED_REVISION: &str = "74f954b874";
/// When the worker last renewed its turn.
const TURN_RENEWED: &str = "2026-12-31T14:14:19Z";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/0b6ff6a").join(name)
}

fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

/// Parses `text`, and checks that writing it back loses no value.
#[track_caller]
fn parse_whole<T: DeserializeOwned + Serialize>(text: &str) -> T {
    let parsed = serde_json::from_str(text).unwrap();
    assert_contains(&json!(parsed), &serde_json::from_str(text).unwrap());
    parsed
}

/// A later release may add keys.
#[track_caller]
fn assert_contains(new: &Value, old: &Value) {
    let Value::Object(fields) = old else { return assert_eq!(new, old) };
    for (key, old) in fields {
        assert_contains(&new[key], old);
    }
}

/// The turns of `node`, on an API server that holds the stored Leases and whose clock reads `seconds` after
/// [`TURN_RENEWED`]. Also returns its count of requests.
fn turns(node: &str, revision: &str, seconds: u64) -> (Turns, Arc<AtomicUsize>) {
    let now = SystemTime::from(TURN_RENEWED.parse::<Timestamp>().unwrap()) + Duration::from_secs(seconds);
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let answer = move |request: Request<Body>| {
        counter.fetch_add(1, Relaxed);
        let name = if request.uri().path().ends_with("-rollout") { "rollout" } else { "turn" };
        let body = match *request.method() {
            Method::GET => Body::from(text(&format!("cluster/{name}-lease.json")).into_bytes()),
            _ => request.into_body(),
        };
        std::future::ready(Response::builder().header("date", httpdate::fmt_http_date(now)).body(body))
    };
    let turns = Turns {
        leases: kube::Api::default_namespaced(kube::Client::new(tower::service_fn(answer), drain::NAMESPACE)),
        rollout: ROLLOUT.into(),
        revision: revision.into(),
        node: node.into(),
        release: String::new(),
        is_control_plane: false,
        count: 1,
        max_failed: 0,
        timeout: Duration::from_secs(120),
    };
    (turns, requests)
}

#[tokio::test]
async fn a_stored_key_that_has_left_the_kubeconfig_is_still_the_clients() {
    let dir = tempfile::tempdir().unwrap();
    let kubeconfig = json!({
        "clusters": [{"cluster": {"server": "127.0.0.1:1", "certificate-authority": fixture("keys/ca.crt")}}],
        "users": [{"user": {"client-certificate": fixture("keys/current.pem")}}],
        "contexts": [{"context": {}}],
    });
    let path = dir.path().join("kubeconfig");
    std::fs::write(&path, kubeconfig.to_string()).unwrap();
    let source = Source::Kubeconfig { path, cert_dir: Some(dir.path().into()), root: None };
    let reloader = Reloader::new(source).await.unwrap();
    let is_client = |name: &str| {
        let key = public_key(&CertificateDer::from_pem_file(fixture(name)).unwrap()).unwrap();
        reloader.current().is_client_key(&key, Timestamp::now())
    };
    let certificates = ["keys/current.pem", "keys/earlier.crt", "keys/ca.crt"];
    assert_eq!(certificates.map(is_client), [true, false, false]);
    reloader.recall_keys(fixture("keys")).await.unwrap();
    assert_eq!(certificates.map(is_client), [true, true, false]);
}

#[test]
fn every_record_of_the_watchdogs_journal_is_read() {
    let journal = text("journal/host-00000001.jsonl");
    let events: Vec<_> = journal.lines().map(|line| parse_whole::<Record>(line).event).collect();
    let expected = [
        (Route::Protected, ""),
        (Route::Relayed, "the proxy has stopped"),
        (Route::Relayed, "the proxy is not running"),
        (Route::Protected, ""),
    ];
    assert_eq!(events, expected.map(|(route, reason)| Event::Route { route, reason: reason.into() }));
}

#[test]
fn the_suspicions_and_the_drain_beside_them_are_read() {
    let map: Value = serde_json::from_str(&text("cluster/drains-configmap.json")).unwrap();
    let document = |key: &str| map["data"][key].as_str().unwrap();
    let suspicions = suspicion::parse(document(suspicion::KEY)).unwrap();
    let [stalled, frozen] = &suspicions[..] else { panic!("{suspicions:?}") };
    assert_eq!(stalled.address.to_string(), "10.77.0.13:6443");
    assert_eq!(stalled.since.to_string(), "2026-12-31T14:14:01.114690785Z");
    assert_eq!(stalled.lease_version.as_deref(), Some("220"));
    assert_eq!(frozen.address.to_string(), "10.77.0.14:6443");
    assert_eq!(frozen.lease_version, None);

    let drains = Drains::parse(document(drain::KEY)).unwrap().drains;
    let [drain] = &drains[..] else { panic!("{drains:?}") };
    assert_eq!(drain.address, "192.0.2.1:6443");
    assert_eq!(drain.reason(), "drained by the operator until 2026-12-31T14:43:59Z");
}

#[test]
fn a_task_and_its_outcomes_are_read() {
    let task: InstallerTask = parse_whole(&text("installer/task-taken.json"));
    assert_eq!(task.settings_file().0, Path::new("/etc/leasegate/chart-settings-78bb308af2ab.yaml"));
    assert_eq!(parse_whole::<JobOutcome>(&text("installer/task-outcome.json")), task.outcome(None));
    let failed: JobOutcome = parse_whole(&text("installer/task-outcome-failed.json"));
    assert_eq!(failed.revision, FAILED_REVISION);
    assert!(failed.failure.unwrap().starts_with("the check failed"));
}

#[test]
fn the_record_of_an_install_is_read() {
    let root = tempfile::tempdir().unwrap();
    let host = Host::new(Some(root.path())).unwrap();
    let stored = text("installer/kubelet.json");
    host.write(Path::new("/etc/leasegate/kubelet.json"), stored.as_bytes(), 0o644).unwrap();
    let setup = Setup::load(&host, Client::Kubelet).unwrap().unwrap();
    assert_contains(&json!(setup), &serde_json::from_str(&stored).unwrap());
}

#[test]
fn the_charts_record_spares_a_node_its_turn_unless_the_program_is_another() {
    // The first is the fingerprint of the binary that wrote the record.
    for (fingerprint, asks_for_a_turn) in [("5813b4f20dfe", false), ("000000000000", true)] {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(Some(root.path())).unwrap();
        host.write(Path::new("/etc/leasegate/chart.json"), text("installer/chart.json").as_bytes(), 0o644).unwrap();
        let task = parse_whole(&text("installer/task-taken.json"));
        assert_eq!(ChartRecord::is_up_to_date(&host, &task, fingerprint).unwrap(), !asks_for_a_turn, "{fingerprint}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_turn_stays_its_nodes_until_it_runs_out() {
    assert_eq!(turns("worker-1", INSTALLED_REVISION, 0).0.find_own().await.unwrap(), Some(0));
    assert_eq!(turns("worker-2", INSTALLED_REVISION, 110).0.take().await.unwrap(), Err(TurnWait::Busy));
    assert_eq!(turns("worker-2", INSTALLED_REVISION, 130).0.take().await.unwrap(), Ok(0));
}

#[tokio::test(start_paused = true)]
async fn only_the_revision_that_was_installed_may_use_every_turn() {
    // One request reads the rollout's Lease, and one each turn that is open.
    for (revision, expected) in [(INSTALLED_REVISION, 3), ("untried", 2)] {
        let (turns, requests) = turns("worker-2", revision, 0);
        assert_eq!(Turns { count: 2, ..turns }.take().await.unwrap(), Err(TurnWait::Busy));
        assert_eq!(requests.load(Relaxed), expected, "{revision}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_rollout_stays_stopped() {
    let Err(TurnWait::Stopped(stop)) = turns("worker-2", FAILED_REVISION, 130).0.take().await.unwrap() else {
        panic!()
    };
    assert_eq!([&stop.rollout, &stop.revision, &stop.node], [ROLLOUT, FAILED_REVISION, "worker-1"]);
    assert!(stop.reason.contains("`drain_spread`: \"soon\" is not a duration"), "{}", stop.reason);
}
