//! The Event that records a drain.

use anyhow::Context;
use k8s_openapi::api::core::v1::Event;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::json;

use crate::k8s::objects::explain;
use crate::policy::drain::{CONFIG_MAP, Drain, NAMESPACE};

/// The same for every writer, so that replicas and the command make one Event between them. The drains of a cordoned
/// Node's several addresses share one.
pub fn name(drain: &Drain) -> String {
    let subject = drain.node.as_ref().unwrap_or(&drain.address);
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{subject} {}", drain.since).as_bytes());
    digest.as_ref().iter().take(8).fold("leasegate-drain.".into(), |name, byte| format!("{name}{byte:02x}"))
}

/// It is about the server's Node if it has one, and otherwise about the ConfigMap.
pub async fn post(client: &Client, drain: &Drain, node: Option<&str>) -> anyhow::Result<()> {
    let (namespace, subject) = match node {
        // `kubectl describe node` takes the name for the UID, as kubelets write it.
        Some(node) => ("default", json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node})),
        None => {
            (NAMESPACE, json!({"apiVersion": "v1", "kind": "ConfigMap", "name": CONFIG_MAP, "namespace": NAMESPACE}))
        }
    };
    let since = format!("{:.0}", drain.since);
    let event: Event = serde_json::from_value(json!({
        "metadata": {"name": name(drain)},
        "involvedObject": subject,
        "type": "Normal",
        "reason": "LeasegateDrained",
        "message": format!("The API server {:.253} is {}", drain.address, drain.reason()),
        "source": {"component": "leasegate"},
        "count": 1,
        "firstTimestamp": since,
        "lastTimestamp": since,
    }))?;
    match Api::namespaced(client.clone(), namespace).create(&PostParams::default(), &event).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        created => created.map(drop).map_err(explain).context("cannot post the drain's Event"),
    }
}
