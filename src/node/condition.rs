//! A node's protection, as published on its Node object: a condition, three annotations, and an Event for each change.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use http::{Method, Request, header};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::client::Client;
use super::detect::kubelet::node_name;
use super::files::state;
use super::host::Host;
use super::setup::Setup;
use crate::k8s::client::{ApiClient, success_body, within};
use crate::k8s::credentials::Credentials;
use crate::k8s::resolve;
use crate::telemetry::journal;
use crate::telemetry::standing::Protection;

pub const CONDITION: &str = "LeasegateProtected";
pub const VERSION: &str = "leasegate/version";
pub const API_SERVER: &str = "leasegate/api-server";
/// The start of the boot's ID. Readers ignore a condition from an earlier boot.
pub const BOOT: &str = "leasegate/boot";
/// As often as a kubelet repeats its own status.
pub const HEARTBEAT: Duration = Duration::from_secs(300);
/// Readers ignore a condition once two heartbeats have been missed.
pub const EXPIRY: Duration = Duration::from_secs(660);

const SERVER_TIMEOUT: Duration = Duration::from_secs(3);
const SERVERS_TRIED: usize = 4;
const MAX_MESSAGE_CHARS: usize = 500;

#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    pub state: Protection,
    pub message: String,
    pub version: String,
    /// The backend in use.
    pub api_server: Option<String>,
}

/// One Node, reached with its kubelet's own rights and never through the proxy.
pub struct NodeObject {
    pub name: String,
    pub credentials: Arc<Credentials>,
    /// Best first.
    pub servers: Vec<SocketAddr>,
}

impl NodeObject {
    /// By way of the kubeconfig's server, and then those that the kubelet's proxy remembers.
    pub async fn of(host: &Host, credentials: Arc<Credentials>) -> Self {
        let mut servers = resolve::lookup(&credentials.server.host, credentials.server.port).await.unwrap_or_default();
        if let Ok(Some(setup)) = Setup::load(host, Client::Kubelet) {
            servers.extend(state::remembered(host, &setup));
        }
        Self { name: node_name(host, &credentials), credentials, servers }
    }

    /// Writes the condition. `None` removes it.
    pub async fn post(&self, wanted: Option<&NodeCondition>) -> Result<()> {
        self.on_any_server(|server| self.publish_at(server, wanted)).await
    }

    pub async fn labels(&self) -> Result<BTreeMap<String, String>> {
        self.on_any_server(|server| async move {
            let client = ApiClient::connect(self.credentials.clone(), server).await?;
            let mut node: Value = client.get_json(&format!("{}?resourceVersion=0", self.path())).await?;
            Ok(serde_json::from_value(node["metadata"]["labels"].take()).unwrap_or_default())
        })
        .await
    }

    /// `None` removes it.
    pub async fn set_label(&self, key: &str, value: Option<&str>) -> Result<()> {
        let patch = &json!({"metadata": {"labels": {key: value}}});
        self.on_any_server(|server| async move {
            let client = ApiClient::connect(self.credentials.clone(), server).await?;
            send(&client, Method::PATCH, &self.path(), "application/merge-patch+json", patch).await
        })
        .await
    }

    async fn on_any_server<T, Call: Future<Output = Result<T>>>(&self, call: impl Fn(SocketAddr) -> Call) -> Result<T> {
        let mut outcome = Err(anyhow!("no API server is known"));
        for &server in self.servers.iter().take(SERVERS_TRIED) {
            outcome = within(SERVER_TIMEOUT, call(server)).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn path(&self) -> String {
        format!("/api/v1/nodes/{}", form_urlencoded::byte_serialize(self.name.as_bytes()).collect::<String>())
    }

    async fn publish_at(&self, server: SocketAddr, wanted: Option<&NodeCondition>) -> Result<()> {
        let client = ApiClient::connect(self.credentials.clone(), server).await?;
        let path = self.path();
        let node = match client.get_body(&format!("{path}?resourceVersion=0")).await {
            Err(error) if error.is_not_found() && wanted.is_none() => return Ok(()),
            node => node.map_err(|error| error.briefly(&path))?,
        };
        let Some(NodeUpdate { patch, event }) = plan_update(&serde_json::from_slice(&node)?, wanted, Timestamp::now())
        else {
            return Ok(());
        };
        let content_type = "application/strategic-merge-patch+json";
        send(&client, Method::PATCH, &format!("{path}/status"), content_type, &patch).await?;
        if let Some(event) = event {
            // Events are best effort, and the condition is already stored.
            _ = send(&client, Method::POST, "/api/v1/namespaces/default/events", "application/json", &event).await;
        }
        Ok(())
    }
}

async fn send(client: &ApiClient, method: Method, path: &str, content_type: &str, body: &Value) -> Result<()> {
    let head = Request::builder().method(method).uri(path).header(header::CONTENT_TYPE, content_type);
    success_body(client.send(head, body.to_string().into()).await?).map_err(|error| error.briefly(path))?;
    Ok(())
}

struct NodeUpdate {
    patch: Value,
    event: Option<Value>,
}

/// `None` if the condition is to be removed and is already absent.
fn plan_update(node: &Value, wanted: Option<&NodeCondition>, now: Timestamp) -> Option<NodeUpdate> {
    let before = node["status"]["conditions"]
        .as_array()
        .and_then(|all| all.iter().find(|condition| condition["type"] == CONDITION));
    let now = now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let patch = |annotations: [Option<&str>; 3], condition: Value| {
        let [version, api_server, boot] = annotations;
        json!({
            "metadata": {"annotations": {VERSION: version, API_SERVER: api_server, BOOT: boot}},
            "status": {"conditions": [condition]},
        })
    };
    let Some(wanted) = wanted else {
        return before.map(|_| NodeUpdate {
            patch: patch([None; 3], json!({"type": CONDITION, "$patch": "delete"})),
            event: Some(event(node, "Normal", "Removed", "leasegate was taken off this node", &now)),
        });
    };

    let reason = reason(wanted.state);
    let message: String = wanted.message.chars().take(MAX_MESSAGE_CHARS).collect();
    let (status, kind) = match wanted.state {
        Protection::Protected => ("True", "Normal"),
        Protection::Relayed | Protection::Direct | Protection::Absent => ("False", "Warning"),
        Protection::Unknown => ("Unknown", "Warning"),
    };
    let since = before
        .filter(|condition| condition["reason"] == reason)
        .and_then(|condition| condition["lastTransitionTime"].as_str());
    let needs_event = since.is_none() || node["metadata"]["annotations"][VERSION] != wanted.version;
    let condition = json!({
        "type": CONDITION, "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now, "lastTransitionTime": since.unwrap_or(&now),
    });
    Some(NodeUpdate {
        patch: patch([Some(&wanted.version), wanted.api_server.as_deref(), Some(&journal::boot())], condition),
        event: needs_event
            .then(|| event(node, kind, reason, &format!("leasegate {}: {message}", wanted.version), &now)),
    })
}

/// The condition's `reason`.
pub fn reason(state: Protection) -> &'static str {
    match state {
        Protection::Protected => "Protected",
        Protection::Relayed => "Relayed",
        Protection::Direct => "Direct",
        Protection::Absent | Protection::Unknown => "Unknown",
    }
}

fn event(node: &Value, kind: &str, reason: &str, message: &str, now: &str) -> Value {
    let name = node["metadata"]["name"].as_str().unwrap_or_default();
    json!({
        "metadata": {"generateName": "leasegate-"},
        // A kubelet gives the name for the UID too, and `kubectl describe node` looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name},
        "source": {"component": "leasegate", "host": name},
        "type": kind, "reason": format!("Leasegate{reason}"), "message": message,
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_state_or_version_is_an_event_and_only_a_new_state_a_transition() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first =
            NodeCondition { state: Protection::Protected, message: "a".into(), version: "1".into(), api_server: None };
        assert!(plan_update(&json!({}), None, at(0)).is_none());
        let NodeUpdate { patch: node, event } = plan_update(&json!({}), Some(&first), at(0)).unwrap();
        assert_eq!(event.unwrap()["reason"], "LeasegateProtected");
        for (wanted, is_event, is_transition) in [
            (NodeCondition { message: "b".into(), api_server: Some("c:1".into()), ..first.clone() }, false, false),
            (NodeCondition { version: "2".into(), ..first.clone() }, true, false),
            (NodeCondition { state: Protection::Relayed, ..first.clone() }, true, true),
        ] {
            let NodeUpdate { patch, event } = plan_update(&node, Some(&wanted), at(9)).unwrap();
            let condition = &patch["status"]["conditions"][0];
            let has_moved = condition["lastTransitionTime"] == condition["lastHeartbeatTime"];
            assert_eq!((event.is_some(), has_moved), (is_event, is_transition), "{wanted:?}");
        }
    }
}
