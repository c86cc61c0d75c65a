//! What the servers say that they were asked.

use std::fs;
use std::path::PathBuf;

use jiff::Timestamp;
use serde_json::Value;

use super::{Host, Lab};

/// Each request once, as it arrives, so that one that hangs or fails counts too.
pub const POLICY: &str = "apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
- {level: None, users: [system:apiserver, lab-admin]}
- {level: Metadata}
";

pub fn path(server: &Host) -> PathBuf {
    server.sandbox.dir.join(format!("logs/{}.audit", server.name))
}

#[derive(Clone, Debug)]
pub struct Request {
    pub time: Timestamp,
    pub audit_id: String,
    /// The name of the server that got it.
    pub server: String,
    /// The address that it came from.
    pub source: String,
    pub user: String,
    pub agent: String,
    /// Tells a service account's tokens apart.
    pub credential: String,
    /// `get`, `list`, `watch`, `update` and so on.
    pub verb: String,
    pub uri: String,
}

impl Request {
    /// The proxy made it for itself.
    pub fn is_own(&self) -> bool {
        self.agent.starts_with("leasegate/")
    }
}

impl Lab {
    /// The requests of all but the administrator, at retired servers too, in order.
    pub fn requests(&self, since: Timestamp) -> Vec<Request> {
        let mut requests = Vec::new();
        for log in fs::read_dir(self.dir().join("logs")).unwrap().flatten() {
            if let Some(server) = log.file_name().to_string_lossy().strip_suffix(".audit") {
                let text = fs::read_to_string(log.path()).unwrap();
                requests.extend(text.lines().filter_map(|line| parse(server, line)).filter(|r| r.time >= since));
            }
        }
        requests.sort_by_key(|request| request.time);
        requests
    }

    /// The lists of one user, such as `system:node:worker`. Once a client has started, each is a relist.
    pub fn lists(&self, user: &str, since: Timestamp) -> Vec<Request> {
        let is_list = |request: &Request| request.verb == "list" || request.uri.contains("sendInitialEvents=true");
        let requests = self.requests(since).into_iter();
        requests.filter(|request| request.user == user && !request.is_own() && is_list(request)).collect()
    }
}

fn parse(server: &str, line: &str) -> Option<Request> {
    let event: Value = serde_json::from_str(line).ok()?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Some(Request {
        time: text(&event["requestReceivedTimestamp"]).parse().ok()?,
        audit_id: text(&event["auditID"]),
        server: server.to_owned(),
        source: text(event["sourceIPs"].as_array()?.last()?),
        user: text(&event["user"]["username"]),
        agent: text(&event["userAgent"]),
        credential: text(&event["user"]["extra"]["authentication.kubernetes.io/credential-id"][0]),
        verb: text(&event["verb"]),
        uri: text(&event["requestURI"]),
    })
}
