//! A client's work besides its Lease and its watches: lists and writes of ConfigMaps, and how they went.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::wait::{secs, wait_until};
use super::{Client, Lab};

const PAUSE: Duration = Duration::from_millis(100);
const WRITES: &str = "/api/v1/namespaces/default/configmaps";
const SILENT_PORT: u16 = 9999;

/// One request, to be made again and again.
pub struct RepeatedRequest {
    method: &'static str,
    pub path: String,
    body: Value,
}

/// How a repeated request went. Times are in seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// How long each success took.
    pub times: Vec<f64>,
    /// Why each other try failed.
    pub failures: Vec<String>,
    /// The longest time without a success.
    pub longest_gap: f64,
}

impl Lab {
    /// Lets every node write as [`RepeatedRequest::write`] does.
    pub fn allow_writes(&self) {
        self.allow_nodes("default", &["create"]);
    }

    /// Rights are by namespace, since those to every ConfigMap would include the drains.
    fn allow_nodes(&self, namespace: &str, verbs: &[&str]) {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": verbs});
        let role = json!({"metadata": {"name": "chores"}, "rules": [rule]});
        let binding = json!({
            "metadata": {"name": "chores"},
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "chores"},
            "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": "system:nodes"}],
        });
        for (kind, object) in [("roles", role), ("rolebindings", binding)] {
            let path = format!("/apis/{RBAC}/v1/namespaces/{namespace}/{kind}");
            assert_eq!(self.api().send("POST", &path, &object).status, 201);
        }
    }

    /// Fills a new namespace with `count` ConfigMaps of `bytes` each, named `map-0` and so on, which nodes may read.
    pub fn repeated_list(&self, namespace: &str, count: usize, bytes: usize) -> RepeatedRequest {
        let api = self.api();
        assert_eq!(api.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": namespace}})).status, 201);
        self.allow_nodes(namespace, &["list", "watch"]);
        let maps = format!("/api/v1/namespaces/{namespace}/configmaps");
        for number in 0..count {
            let map = json!({"metadata": {"name": format!("map-{number}")}, "data": {"text": "x".repeat(bytes)}});
            assert_eq!(api.send("POST", &maps, &map).status, 201);
        }
        RepeatedRequest { method: "GET", path: format!("{maps}?resourceVersion=0"), body: Value::Null }
    }

    /// A small write that every server takes a second over, because it waits for a webhook that never answers.
    pub fn repeated_slow_write(&self) -> RepeatedRequest {
        self.repeated_slow_write_of(secs(1))
    }

    pub fn repeated_slow_write_of(&self, takes: Duration) -> RepeatedRequest {
        self.desk.drop_packets(&format!("tcp dport {SILENT_PORT}"), &format!("tcp sport {SILENT_PORT}"));
        let registration = json!({
            "metadata": {"name": "slow"},
            "webhooks": [{
                "name": "slow.lab.invalid",
                "clientConfig": {"url": format!("https://{}:{SILENT_PORT}/", self.desk.ip)},
                "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
                "objectSelector": {"matchLabels": {"slow": "true"}},
                "timeoutSeconds": takes.as_secs(),
                "failurePolicy": "Ignore",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }],
        });
        let registrations = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        assert_eq!(self.api().send("POST", registrations, &registration).status, 201);
        let mut request = RepeatedRequest::write(0);
        request.body["metadata"]["labels"] = json!({"slow": "true"});
        wait_until("a write to be slow", secs(30), || {
            let start = Instant::now();
            self.api().send(request.method, &request.path, &request.body).status == 201 && start.elapsed() >= takes
        });
        request
    }
}

impl RepeatedRequest {
    /// Creates a ConfigMap of this size, which no proxy may do twice.
    pub fn write(bytes: usize) -> RepeatedRequest {
        let body = json!({"metadata": {"generateName": "chore-"}, "data": {"text": "x".repeat(bytes)}});
        RepeatedRequest { method: "POST", path: WRITES.to_owned(), body }
    }

    /// Begins no try after `end`, but waits for the last one.
    pub fn repeat(&self, client: &Client, end: Instant) -> Tally {
        let mut tally = Tally::default();
        let mut last_success = Instant::now();
        while Instant::now() < end {
            let start = Instant::now();
            let outcome = client.call(self.method, &self.path, &self.body);
            tally.longest_gap = tally.longest_gap.max(last_success.elapsed().as_secs_f64());
            match outcome {
                Ok(_) => {
                    tally.times.push(start.elapsed().as_secs_f64());
                    last_success = Instant::now();
                }
                Err(error) => tally.failures.push(format!("{error:#}")),
            }
            sleep(PAUSE);
        }
        tally
    }
}
