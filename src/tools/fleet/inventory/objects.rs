//! The fields that the inventory reads. Whole Nodes take too much memory.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// A node writes its own times, and one that is out of range must not fail the whole list.
fn lenient<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.and_then(|text| text.parse().ok()))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedMetadata {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    managed_fields: Vec<ManagedFieldsEntry>,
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
    pub init_containers: Vec<ListedContainer>,
    pub image_pull_secrets: Vec<serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedContainer {
    pub name: String,
    pub image: String,
    pub args: Vec<String>,
    #[serde(rename = "volumeMounts")]
    pub volume_mounts: Vec<ListedMount>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedPodStatus {
    pub phase: String,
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
    pub waiting: Option<ListedWait>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedMount {
    pub name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedWait {
    pub reason: String,
}

impl ListedPod {
    /// The image that keeps it from running, if one cannot be pulled.
    pub fn unpullable_image(&self) -> Option<&str> {
        let is_about_image = |wait: &ListedWait| wait.reason.contains("Image") || wait.reason == "RegistryUnavailable";
        let mut statuses = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        let stuck = statuses.find(|status| status.state.waiting.as_ref().is_some_and(is_about_image))?;
        let mut containers = self.spec.init_containers.iter().chain(&self.spec.containers);
        containers.find(|container| container.name == stuck.name).map(|container| container.image.as_str())
    }
}
