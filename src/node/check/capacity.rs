//! Finds out what the pod may ask for. A static pod is critical, so the kubelet evicts workloads until it fits.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value;

use super::rows::{CheckVerdict, Rows};
use crate::k8s::client::{ApiClient, within};
use crate::k8s::credentials::{Credentials, Source};
use crate::node::client::Client;
use crate::node::detect::kubelet::{Kubelet, node_name};
use crate::node::host::Host;
use crate::node::setup::{ResourceRequests, Setup};
use crate::policy::quantity::{held_by, thousandths};

const SUBJECT: &str = "room for the pod";
pub const SERVER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_POD_LIST_BYTES: usize = 128 << 20;
const SYSTEMD_HINT: &str = "pass --systemd, which needs no pod";

/// What is left when every other pod has its share.
#[derive(Debug, PartialEq)]
pub struct Capacity {
    free: ResourceRequests,
    pods: u64,
    max_pods: u64,
    /// The scheduler has been told to keep room for the pod.
    pub is_reserved: bool,
}

pub async fn check(rows: &mut Rows, host: &Host, setup: &Setup, servers: &BTreeSet<SocketAddr>) -> ResourceRequests {
    let mut measured = Err(anyhow!("no API server works"));
    for &server in servers.iter().take(3) {
        measured =
            within(SERVER_TIMEOUT, async { NodeApi::connect(host, setup, server).await?.measure(host, setup).await })
                .await;
        if measured.is_ok() {
            break;
        }
    }
    let (verdict, detail, requests) = evaluate(measured, host.has(setup.proxy_file()), wanted(setup));
    rows.add(SUBJECT, verdict, detail);
    requests
}

/// What the pod asks for if there is room.
pub fn wanted(setup: &Setup) -> ResourceRequests {
    let usual = ResourceRequests::USUAL;
    let given = |resource: &str| setup.options.requests.get(resource).and_then(thousandths);
    let mebibytes = given("memory").map(|thousandths| thousandths.div_ceil(1000 << 20));
    ResourceRequests {
        millicores: given("cpu").unwrap_or(usual.millicores),
        mebibytes: mebibytes.unwrap_or(usual.mebibytes),
    }
}

/// With `is_replacement` the pod is already on the node, and so adds none to the count.
pub fn evaluate(
    measured: Result<Option<Capacity>>,
    is_replacement: bool,
    usual: ResourceRequests,
) -> (CheckVerdict, String, ResourceRequests) {
    let nothing = ResourceRequests::default();
    let capacity = match measured {
        Ok(Some(capacity)) => capacity,
        Ok(None) => return (CheckVerdict::Ok, "the node has not registered, so it runs no workload".into(), usual),
        Err(error) if is_replacement => {
            return (CheckVerdict::Warning, format!("not known ({error:#}), so the pod asks for nothing"), nothing);
        }
        Err(error) => {
            let detail =
                format!("cannot tell whether it would evict a workload ({error:#}): mend that, or {SYSTEMD_HINT}");
            return (CheckVerdict::Failed, detail, nothing);
        }
    };
    let Capacity { free: ResourceRequests { millicores, mebibytes }, pods, max_pods, .. } = capacity;
    let fitted =
        ResourceRequests { millicores: millicores.min(usual.millicores), mebibytes: mebibytes.min(usual.mebibytes) };
    let left = format!("{millicores}m of CPU and {mebibytes} MiB of memory are not yet requested");
    if pods >= max_pods && !is_replacement {
        let detail = format!(
            "the node runs {pods} pods and may run {max_pods}, so the kubelet would evict one: move a pod away, raise \
             maxPods, or {SYSTEMD_HINT}"
        );
        (CheckVerdict::Failed, detail, fitted)
    } else if fitted == usual {
        (CheckVerdict::Ok, format!("{left}; {pods} other pods of {max_pods}"), fitted)
    } else {
        let detail = format!(
            "only {left}, so the pod asks for {}m and {} MiB and evicts nothing. On a busy node it may then be slow \
             to start; to avoid that, {SYSTEMD_HINT}",
            fitted.millicores, fitted.mebibytes
        );
        (CheckVerdict::Warning, detail, fitted)
    }
}

/// One server, called with the kubelet's rights, whichever client the proxy is for.
pub struct NodeApi {
    pub client: ApiClient,
    pub name: String,
}

impl NodeApi {
    pub async fn connect(host: &Host, setup: &Setup, server: SocketAddr) -> Result<Self> {
        let kubelet = Kubelet::find(host)?;
        let source = match (setup.client, kubelet.kubeconfig) {
            (Client::Kubelet, _) | (_, None) => setup.source(host),
            (_, Some(path)) => Source::Kubeconfig { path, cert_dir: kubelet.cert_dir, root: None },
        };
        let credentials = Credentials::load(&source).await?;
        let name = node_name(host, &credentials);
        Ok(Self { client: ApiClient::connect(credentials, server).await?.with_body_limit(MAX_POD_LIST_BYTES), name })
    }

    pub async fn node(&self) -> Result<Option<Value>> {
        get(&self.client, &format!("/api/v1/nodes/{}", self.encoded_name())).await
    }

    /// `None` if the cluster has no such Node.
    pub async fn measure(&self, host: &Host, setup: &Setup) -> Result<Option<Capacity>> {
        let Self { client, name } = self;
        let node = self.node().await?;
        // From the server's cache, which has an index of pods by node. etcd would have to read every pod in the cluster.
        let list = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}&resourceVersion=0", self.encoded_name());
        let mut pods = get(client, &list).await?.context("the server has no pods")?["items"].take();
        let pods = pods.as_array_mut().map(std::mem::take).unwrap_or_default();
        match node {
            Some(node) => capacity(&node, pods, static_pods(host, setup), name, setup.client).map(Some),
            None if pods.is_empty() => Ok(None),
            None => bail!("the Node {name} has been deleted under its pods"),
        }
    }

    fn encoded_name(&self) -> String {
        form_urlencoded::byte_serialize(self.name.as_bytes()).collect()
    }
}

pub fn reservation_name(client: Client, node: &str) -> String {
    format!("{}-reserved-{node}", client.proxy_name())
}

/// `None` for a 404.
async fn get(client: &ApiClient, path: &str) -> Result<Option<Value>> {
    match client.get_body(path).await {
        Ok(body) => Ok(Some(serde_json::from_slice(&body)?)),
        Err(error) if error.is_not_found() => Ok(None),
        Err(error) => Err(error.briefly(path).into()),
    }
}

fn static_pods(host: &Host, setup: &Setup) -> Vec<Value> {
    let entries = setup.manifest_dir.iter().flat_map(|dir| host.path(dir).read_dir()).flatten().flatten();
    let files =
        entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.path().is_file());
    files
        .filter_map(|file| crate::base::disk::read_yaml::<Value>(&file.path()).ok())
        .filter(|manifest| manifest["kind"] == "Pod")
        .collect()
}

/// A static pod's mirror in the API may be missing or out of date, so its manifest stands in for it.
fn capacity(
    node: &Value,
    listed: Vec<Value>,
    manifests: Vec<Value>,
    node_name: &str,
    client: Client,
) -> Result<Capacity> {
    let key = |pod: &Value, suffix: &str| {
        let field = |name: &str| pod["metadata"][name].as_str().map(str::to_owned);
        (field("namespace").unwrap_or("default".into()), field("name").unwrap_or_default() + suffix)
    };
    let suffix = format!("-{node_name}");
    let is_live = |pod: &Value| !matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let listed = listed.into_iter().filter(is_live).map(|pod| (key(&pod, ""), pod));
    let mut pods: std::collections::BTreeMap<_, _> =
        listed.chain(manifests.into_iter().map(|pod| (key(&pod, &suffix), pod))).collect();
    pods.remove(&("kube-system".into(), client.proxy_name() + &suffix));
    let is_reserved = pods.remove(&("kube-system".into(), reservation_name(client, node_name))).is_some();

    let allocatable = |resource: &str| {
        thousandths(&node["status"]["allocatable"][resource]).with_context(|| format!("the Node lists no {resource}"))
    };
    let free = |resource| {
        allocatable(resource).map(|all| pods.values().map(|pod| held_by(pod, resource)).fold(all, u64::saturating_sub))
    };
    Ok(Capacity {
        free: ResourceRequests { millicores: free("cpu")?, mebibytes: (free("memory")? / 1000) >> 20 },
        pods: pods.len() as u64,
        max_pods: allocatable("pods")? / 1000,
        is_reserved,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_other_pod_counts_once_and_our_own_and_finished_ones_not_at_all() {
        let pod = |name: &str, cpu: &str, phase: &str| {
            let containers = [json!({"resources": {"requests": {"cpu": cpu, "memory": "100Mi"}}})];
            json!({"metadata": {"name": name, "namespace": "kube-system"}, "spec": {"containers": containers},
                "status": {"phase": phase}})
        };
        let node = json!({"status": {"allocatable": {"cpu": "2", "memory": "307300Ki", "pods": "110"}}});
        let listed =
            [("app", "1", "Running"), ("job", "1", "Succeeded"), ("leasegate-w", "25m", ""), ("vip-w", "1m", "")];
        let manifests = [("leasegate", "25m", ""), ("vip", "490m", ""), ("unmirrored", "500m", "")];
        let pods = |all: &[(&str, &str, &str)]| all.iter().map(|(name, cpu, phase)| pod(name, cpu, phase)).collect();
        let expected = Capacity {
            free: ResourceRequests { millicores: 10, mebibytes: 0 },
            pods: 3,
            max_pods: 110,
            is_reserved: false,
        };
        assert_eq!(capacity(&node, pods(&listed), pods(&manifests), "w", Client::Kubelet).unwrap(), expected);
    }

    #[test]
    fn the_pod_requests_no_more_than_is_free_and_never_risks_an_eviction() {
        let capacity = |millicores, pods| {
            Ok(Some(Capacity {
                free: ResourceRequests { millicores, mebibytes: 99 },
                pods,
                max_pods: 9,
                is_reserved: false,
            }))
        };
        for (measured, is_replacement, verdict, millicores) in [
            (capacity(25, 8), false, CheckVerdict::Ok, 25),
            (capacity(24, 8), false, CheckVerdict::Warning, 24),
            (capacity(0, 8), false, CheckVerdict::Warning, 0),
            (capacity(99, 9), false, CheckVerdict::Failed, 25),
            (capacity(99, 9), true, CheckVerdict::Ok, 25),
            (Ok(None), false, CheckVerdict::Ok, 25),
            (Err(anyhow!("403")), false, CheckVerdict::Failed, 0),
            (Err(anyhow!("403")), true, CheckVerdict::Warning, 0),
        ] {
            let (found, detail, requests) = evaluate(measured, is_replacement, ResourceRequests::USUAL);
            assert!(found == verdict && requests.millicores == millicores, "{detail}");
            assert!(found != CheckVerdict::Failed || detail.contains("--systemd"), "{detail}");
        }
    }
}
