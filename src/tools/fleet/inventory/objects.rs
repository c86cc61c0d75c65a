//! Lists objects a page at a time, with only the fields that the inventory reads. Whole Nodes take too much memory.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kube::client::Body;
use kube::core::Status;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::policy::reply;

const PAGE_SIZE: &str = "500";
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// Hands each item to `visit`, with the API server's time.
pub async fn list<T: DeserializeOwned>(
    client: &kube::Client,
    path: &str,
    selector: Option<&str>,
    mut visit: impl FnMut(T, Timestamp),
) -> Result<()> {
    #[derive(Deserialize)]
    struct ListPage<T> {
        metadata: ListedMetadata,
        items: Vec<T>,
    }
    let mut next = String::new();
    loop {
        let pairs = [("limit", PAGE_SIZE), ("continue", &next), ("labelSelector", selector.unwrap_or_default())];
        let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let read = async {
            let request = http::Request::get(format!("{path}?{query}")).body(Body::empty())?;
            let (head, body) = client.send(request).await?.into_parts();
            anyhow::Ok((head, body.collect_bytes().await?))
        };
        let (head, body) = tokio::time::timeout(PAGE_TIMEOUT, read).await.context("no answer")??;
        if !head.status.is_success() {
            bail!(serde_json::from_slice::<Status>(&body).map_or(head.status.to_string(), |status| status.message));
        }
        let page: ListPage<T> = serde_json::from_slice(&body)?;
        let now = reply::date(&head.headers).unwrap_or_else(Timestamp::now);
        for item in page.items {
            visit(item, now);
        }
        next = page.metadata.next;
        if next.is_empty() {
            return Ok(());
        }
    }
}

/// A node writes its own times, and one that is out of range must not fail the whole list.
fn lenient<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedMetadata {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    managed_fields: Vec<ManagedFieldsEntry>,
    #[serde(rename = "continue")]
    next: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ManagedFieldsEntry {
    #[serde(deserialize_with = "lenient")]
    time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedNode {
    pub metadata: ListedMetadata,
    pub status: ListedNodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedNodeStatus {
    pub conditions: Vec<ListedCondition>,
    pub node_info: ListedNodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedNodeInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    #[serde(deserialize_with = "lenient")]
    pub last_heartbeat_time: Option<Timestamp>,
    #[serde(deserialize_with = "lenient")]
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedLease {
    pub metadata: ListedMetadata,
    spec: ListedLeaseSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListedLeaseSpec {
    #[serde(deserialize_with = "lenient")]
    renew_time: Option<Timestamp>,
}

/// When a Lease was last renewed, by the node's clock and by the API server's.
#[derive(Clone, Copy)]
pub struct RenewalTimes {
    pub by_node: Timestamp,
    pub by_server: Timestamp,
}

impl ListedLease {
    pub fn renewal(&self) -> Option<RenewalTimes> {
        let by_node = self.spec.renew_time?;
        let by_server = self.metadata.managed_fields.iter().filter_map(|write| write.time).max();
        Some(RenewalTimes { by_node, by_server: by_server.unwrap_or(by_node) })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedPod {
    pub metadata: ListedMetadata,
    pub spec: ListedPodSpec,
    pub status: ListedPodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedPodSpec {
    pub node_name: String,
    pub containers: Vec<ListedContainer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedContainer {
    pub image: String,
    pub args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedPodStatus {
    pub container_statuses: Vec<ListedContainerStatus>,
    pub init_container_statuses: Vec<ListedContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedContainerStatus {
    pub name: String,
    pub ready: bool,
    pub state: ListedContainerState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedContainerState {
    pub running: Option<IgnoredAny>,
}
