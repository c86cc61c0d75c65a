//! Writes the pod's manifest only while the scheduler keeps room for it, so that it evicts no pod that came after `check`.
//!
//! The room is kept by a mirror pod with no static pod behind it, which is the only kind that a node may create. The
//! scheduler counts it, and the kubelet neither runs it nor counts it, and deletes it within seconds.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use http::{Request, header};
use serde_json::{Value, json};

use super::capacity::{self, Capacity, NodeApi, SERVER_TIMEOUT};
use super::rows::CheckVerdict;
use crate::k8s::client::within;
use crate::k8s::credentials::Credentials;
use crate::node::files::plan::Plan;
use crate::node::host::Host;
use crate::node::setup::{ResourceRequests, Setup};
use crate::policy::quantity::held_by;

/// For a binding that the scheduler had decided on before it saw the reservation.
const SCHEDULER_DELAY: Duration = Duration::from_millis(200);
/// The kubelet may delete a reservation at once, and a cluster may refuse them all. The last sum then has to do.
const TRIES: u32 = 4;

/// Returns whether the file changed. The pod asks for less than planned if less is left.
pub async fn put_proxy(
    host: &Host,
    plan: &Plan,
    credentials: &Credentials,
    servers: &BTreeSet<SocketAddr>,
) -> Result<bool> {
    let running = crate::base::disk::read_yaml::<Value>(&host.path(&plan.proxy.path)).ok();
    let ResourceRequests { millicores, mebibytes } = plan.setup.requests;
    let has_room = |pod: &Value| held_by(pod, "cpu") >= millicores && held_by(pod, "memory") / 1000 >= mebibytes << 20;
    if !host.is_live() || !plan.setup.is_pod() || running.as_ref().is_some_and(has_room) {
        return plan.proxy.put(host);
    }
    let mut smaller = None;
    for (tries, &server) in (1..).zip(servers.iter().cycle()) {
        let plan: &Plan = smaller.as_ref().unwrap_or(plan);
        let measured = within(SERVER_TIMEOUT, reserve_and_measure(host, &plan.setup, server)).await;
        let is_certain = measured.as_ref().is_ok_and(|found| found.as_ref().is_none_or(|found| found.is_reserved));
        if !is_certain && tries < TRIES {
            continue;
        }
        let (verdict, detail, requests) = capacity::evaluate(measured, running.is_some(), plan.setup.requests);
        ensure!(verdict != CheckVerdict::Failed, "there is no room for the pod any more: {detail}");
        if requests == plan.setup.requests {
            return plan.proxy.put(host);
        }
        let fitted = Plan::new(host, Setup { requests, ..plan.setup.clone() }, credentials)?;
        fitted.setup_file.put(host)?;
        smaller = Some(fitted);
    }
    Err(anyhow!("no API server works"))
}

async fn reserve_and_measure(host: &Host, setup: &Setup, server: SocketAddr) -> Result<Option<Capacity>> {
    let api = NodeApi::connect(host, setup, server).await?;
    if let Some(node) = api.node().await? {
        let head =
            Request::post("/api/v1/namespaces/kube-system/pods").header(header::CONTENT_TYPE, "application/json");
        // The list shows whether it is there.
        _ = api.client.send(head, reservation(setup, &node).to_string().into()).await?;
        tokio::time::sleep(SCHEDULER_DELAY).await;
    }
    api.measure(host, setup).await
}

fn reservation(setup: &Setup, node: &Value) -> Value {
    let name = node["metadata"]["name"].as_str().unwrap_or_default();
    let owner =
        json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"], "controller": true});
    let ResourceRequests { millicores, mebibytes } = setup.requests;
    json!({
        "metadata": {
            "name": capacity::reservation_name(setup.client, name),
            "annotations": {"kubernetes.io/config.mirror": "reserved"},
            "ownerReferences": [owner],
        },
        "spec": {
            "nodeName": name,
            "priorityClassName": "system-node-critical",
            "containers": [{
                "name": "reserved",
                "image": "localhost/leasegate/never-run",
                "resources": {"requests": {"cpu": format!("{millicores}m"), "memory": format!("{mebibytes}Mi")}},
            }],
        },
    })
}
