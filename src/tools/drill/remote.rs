//! Runs a drill on a node from an administrator's machine.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams};
use kube::runtime::wait::{await_condition, conditions};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::event::DrillEvent;
use crate::k8s::objects::explain;
use crate::node::client::Client;
use crate::policy::drain::NAMESPACE;
use crate::tools::cluster::exec::{self, ExecTarget};
use crate::tools::fleet::inventory::{InstallerPod, InventoryNode};

const POD_START_TIMEOUT: Duration = Duration::from_secs(60);
/// What a drill may take besides its fault.
const OVERHEAD: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 4 << 20;

/// `arguments` are those of `drill` on the node, and `stop` ends it early.
pub async fn run(
    client: &kube::Client,
    node: &str,
    arguments: &[String],
    lasts: Duration,
    stop: impl Future<Output = ()>,
    emit: impl Fn(DrillEvent),
) -> Result<()> {
    let pods = InventoryNode::pods_of(client, node).await?;
    let limit = lasts + OVERHEAD;
    if let Some(proxy) = pods.proxies.get(&Client::Kubelet) {
        return follow(client, proxy, arguments, limit, stop, emit).await;
    }
    // A proxy that is a unit has no pod, and the chart's own may not reach its socket.
    let installer = pods.installer.with_context(|| {
        format!("neither a proxy's pod nor the chart's runs on {node}; run `leasegate drill` on the node")
    })?;
    let api = Api::<Pod>::namespaced(client.clone(), NAMESPACE);
    let pod = api.create(&PostParams::default(), &helper_pod(node, &installer, limit + POD_START_TIMEOUT)?).await;
    let pod = pod.map_err(explain).context("cannot make a pod for the drill")?.name_any();
    let drill = async {
        let runs = timeout(POD_START_TIMEOUT, await_condition(api.clone(), &pod, conditions::is_pod_running())).await;
        runs.with_context(|| format!("the drill's pod did not start; see `kubectl -n {NAMESPACE} get events`"))??;
        let target =
            ExecTarget { namespace: NAMESPACE.into(), pod: pod.clone(), container: None, flag: "--root=/host".into() };
        follow(client, &target, arguments, limit, stop, emit).await
    };
    let result = drill.await;
    if let Err(error) = api.delete(&pod, &DeleteParams::default()).await {
        tracing::warn!("cannot delete the pod {NAMESPACE}/{pod}, which ends by itself: {:#}", explain(error));
    }
    result
}

async fn follow(
    client: &kube::Client,
    target: &ExecTarget,
    arguments: &[String],
    limit: Duration,
    stop: impl Future<Output = ()>,
    emit: impl Fn(DrillEvent),
) -> Result<()> {
    let mut process = target.start(client, arguments, true).await?;
    let mut input = process.stdin().context("no stream")?;
    let mut lines = BufReader::new(process.stdout().context("no stream")?.take(MAX_OUTPUT_BYTES)).lines();
    let read = async {
        while let Some(line) = lines.next_line().await? {
            let event = serde_json::from_str(&line).context("the node's answer is no drill's")?;
            let is_last = matches!(event, DrillEvent::Ended { .. });
            emit(event);
            if is_last {
                return anyhow::Ok(true);
            }
        }
        Ok(false)
    };
    let pass_on_stop = async {
        stop.await;
        _ = input.write_all(b"\n").await;
        std::future::pending().await
    };
    let both = async { tokio::try_join!(read, exec::failure(&mut process)) };
    let ended = tokio::select! { ended = timeout(limit, both) => ended, never = pass_on_stop => never };
    match ended.context("the node stopped answering; its proxy ends the drill on time by itself")?? {
        (true, _) => Ok(()),
        (false, why) => bail!(why),
    }
}

/// It can read the host's files, and reach the proxy's socket, until it is deleted or its time is up.
fn helper_pod(node: &str, installer: &InstallerPod, lifetime: Duration) -> Result<Pod> {
    Ok(serde_json::from_value(json!({
        "metadata": {"generateName": "leasegate-drill-", "labels": {"app.kubernetes.io/name": "leasegate-drill"}},
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": lifetime.as_secs(),
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "serviceAccountName": "leasegate-installer",
            "hostNetwork": true,
            // The host's /proc must know this process.
            "hostPID": true,
            "tolerations": [{"operator": "Exists"}],
            "imagePullSecrets": installer.pull_secrets,
            "containers": [{
                "name": "drill",
                "image": installer.image,
                "imagePullPolicy": "IfNotPresent",
                "args": ["drill", "--idle"],
                "securityContext": {
                    "runAsUser": 0,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"], "add": ["SYS_CHROOT"]},
                    "seLinuxOptions": {"type": "spc_t"},
                },
                "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true}],
            }],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
        },
    }))?)
}
