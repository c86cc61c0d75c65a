//! Finds the workloads behind the leaders' Leases, and whether each has the sidecar.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::time::Instant;

use super::api;
use super::facts::{LeaseFacts, WorkloadFacts};
use crate::k8s::client::{ApiClient, ApiError};
use crate::k8s::objects::is_name;
use crate::policy::injection::{self, LABEL};

const CONCURRENCY: usize = 8;

/// A holder is named after its host, which in a pod is the pod. One that names no pod is no workload's.
pub async fn find(
    clients: &[ApiClient],
    leaders: &[LeaseFacts],
    deadline: Instant,
) -> Result<Vec<WorkloadFacts>, ApiError> {
    let held = leaders.iter().filter_map(|lease| Some((lease, lease.host.as_ref().or(lease.holder.as_ref())?)));
    let lookups = stream::iter(held.filter(|(_, name)| is_name(name))).map(async |(lease, name)| {
        let path = format!("/api/v1/pods?resourceVersion=0&fieldSelector=metadata.name%3D{name}");
        let list: Value = api::get_from_any(clients, &path, Duration::from_secs(1), deadline).await?;
        let pods = list["items"].as_array().into_iter().flatten();
        let pod = pods.min_by_key(|pod| pod["metadata"]["namespace"] != lease.namespace);
        Ok::<_, ApiError>(pod.map(|pod| describe(lease, pod)))
    });
    let found: Vec<_> = lookups.buffered(CONCURRENCY).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}

fn describe(lease: &LeaseFacts, pod: &Value) -> WorkloadFacts {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let metadata = &pod["metadata"];
    let namespace = text(&metadata["namespace"]);
    let owner = metadata["ownerReferences"].as_array().into_iter().flatten().find(|owner| owner["controller"] == true);
    let hash = format!("-{}", text(&metadata["labels"]["pod-template-hash"]));
    let name = match &owner.map(|owner| (text(&owner["kind"]).to_lowercase(), text(&owner["name"]))) {
        Some((kind, name))
            if kind == "replicaset"
                && let Some(name) = name.strip_suffix(&hash) =>
        {
            format!("deployment/{name}")
        }
        Some((kind, name)) => format!("{kind}/{name}"),
        None => format!("pod/{}", text(&metadata["name"])),
    };
    let protected = injection::is_injected(pod);
    let advice = match injection::obstacle(pod) {
        _ if protected => None,
        Some(why) => Some(format!("It can have no sidecar: {why}.")),
        None if metadata["labels"][LABEL] == "false" => Some(format!("Its pods have the label {LABEL}=false.")),
        None => {
            let label = format!("kubectl label namespace {namespace} {LABEL}=true");
            // Whoever makes a pod may write anything as its owner, and an administrator will paste this line.
            Some(match name.split_once('/') {
                Some(("deployment" | "statefulset" | "daemonset", owner)) if is_name(owner) => {
                    format!("{label} && kubectl -n {namespace} rollout restart {name}")
                }
                _ => format!("{label} # and then replace the pod {}", text(&metadata["name"])),
            })
        }
    };
    let lease_name = format!("{}/{}", lease.namespace, lease.name);
    WorkloadFacts { namespace, name, lease: lease_name, leader_changes: lease.transitions, protected, advice }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_workload_that_kubectl_can_restart_is_named_in_the_command() {
        let advice = |kind: &str, name: &str| {
            let mount = json!({"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
            let sources =
                json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"items": [{"path": "ca.crt"}]}}]);
            let volume = json!({"name": "token", "projected": {"sources": sources}});
            let pod = json!({
                "metadata": {
                    "namespace": "capi", "name": "manager-1", "labels": {"pod-template-hash": "5f"},
                    "ownerReferences": [{"controller": true, "kind": kind, "name": name}],
                },
                "spec": {"containers": [{"volumeMounts": [mount]}], "volumes": [volume]},
            });
            let advice = describe(&LeaseFacts::default(), &pod).advice.unwrap();
            advice.strip_prefix("kubectl label namespace capi leasegate/inject=true ").expect(&advice).to_owned()
        };
        assert_eq!(advice("ReplicaSet", "manager-5f"), "&& kubectl -n capi rollout restart deployment/manager");
        assert_eq!(advice("StatefulSet", "manager"), "&& kubectl -n capi rollout restart statefulset/manager");
        for (kind, name) in [("Job", "a"), ("ReplicaSet", "a"), ("StatefulSet", "a; id"), ("deployment/$(id)", "a")] {
            assert_eq!(advice(kind, name), "# and then replace the pod manager-1");
        }
    }
}
