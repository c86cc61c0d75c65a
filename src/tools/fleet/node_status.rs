//! One node's own `status`, fetched through a pod on it.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::inventory::NodePods;
use crate::k8s::client::within;
use crate::telemetry::standing::ClientStatus;
use crate::telemetry::status::Status;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// The [`Status`] is `None` if no proxy answers there.
pub async fn fetch(client: &kube::Client, pods: &NodePods) -> Result<(ClientStatus, Option<Status>)> {
    let arguments = ["status", "--json", "--exit-code"].map(String::from);
    let output = within(ANSWER_TIMEOUT, pods.for_status()?.output(client, &arguments)).await?;
    let document: Value = serde_json::from_slice(&output).context("its answer is no status")?;
    let standing = serde_json::from_value(document.clone()).context("its answer is no status")?;
    Ok((standing, serde_json::from_value(document).ok()))
}
