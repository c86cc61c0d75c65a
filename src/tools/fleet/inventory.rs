//! Whether each node is protected, by the condition on its Node object, unless that is stale.

mod objects;
mod pods;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use self::objects::{ListedLease, ListedNode, ListedPod, RenewalTimes};
use self::pods::{INSTALLER, PROXY};
pub use self::pods::{InstallerPod, NodePods, SidecarPod};
use super::{list_names, truncate};
use crate::base::terminal::span;
use crate::k8s::client::ApiClient;
use crate::k8s::objects::is_name;
use crate::node::condition;
use crate::node::installer::turns::RolloutStop;
use crate::policy::drain::{NAMESPACE, is_control_plane};
use crate::policy::injection::INJECTED_LABEL;
use crate::telemetry::standing::Protection;
use crate::tools::cluster::list::{cannot_list, list};
use crate::tools::drain::notices::{self, Notices};

/// A kubelet with an older Lease has gone silent. No node controller waits this long by default.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Serialize)]
pub struct InventoryNode {
    pub name: String,
    pub state: Protection,
    pub version: Option<String>,
    /// Why it is not protected.
    pub reason: Option<String>,
    pub since: Option<Timestamp>,
    /// The API server in use, as of up to 90 s ago.
    pub api_server: Option<String>,
    /// A Linux node that is no control-plane host.
    pub worker: bool,
    /// Its kubelet has stopped talking to the API.
    #[serde(skip)]
    pub is_silent: bool,
    #[serde(skip)]
    pub pods: NodePods,
}

pub struct Inventory {
    pub nodes: Vec<InventoryNode>,
    /// Those on the `nodes`.
    pub sidecars: Vec<SidecarPod>,
    pub stopped_rollouts: Vec<RolloutStop>,
    /// Whatever else keeps leasegate from being as it was told to be.
    pub problems: Vec<String>,
    pub notices: Notices,
    pub notes: Vec<String>,
}

impl InventoryNode {
    /// Reads one node alone, and nothing of how it stands.
    pub async fn pods_of(client: &kube::Client, name: &str) -> Result<NodePods> {
        let mut exists = false;
        if is_name(name) {
            let named = format!("metadata.name={name}");
            let visit = |node: ListedNode, _| exists |= node.metadata.name == name;
            let listed = list(client, "/api/v1/nodes", &[("fieldSelector", &named)], visit).await;
            listed.map_err(|error| cannot_list("the nodes", error))?;
        }
        ensure!(exists, "there is no Node named {name}; see `kubectl get nodes`");
        let mut pods = NodePods::default();
        let visit = |pod: ListedPod| {
            if pod.spec.node_name == name {
                pods.add(&pod);
            }
        };
        list_own_pods(client, &format!("spec.nodeName={name}"), visit).await?;
        Ok(pods)
    }
}

impl Inventory {
    pub async fn read(client: &kube::Client, selector: Option<&str>) -> Result<Self> {
        let mut notes = Vec::new();
        let mut leases = HashMap::new();
        let mut now = Timestamp::now();
        let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
        let visit = |lease: ListedLease, listed| {
            now = listed;
            leases.insert(lease.metadata.name.clone(), (lease.renewal(), listed));
        };
        list(client, path, &[], visit).await.map_err(|error| cannot_list("the nodes' Leases", error))?;

        let mut pods = HashMap::<String, NodePods>::new();
        let mut revisions = BTreeSet::new();
        let mut unpullable = BTreeMap::<String, BTreeSet<String>>::new();
        let mut note_image = |pod: &ListedPod| {
            if let Some(image) = pod.unpullable_image() {
                unpullable.entry(truncate(image, 300)).or_default().insert(pod.spec.node_name.clone());
            }
        };
        let visit = |pod: ListedPod| {
            note_image(&pod);
            revisions.extend(pod.metadata.labels.get("controller-revision-hash").cloned());
            pods.entry(pod.spec.node_name.clone()).or_default().add(&pod);
        };
        let mut problems = Vec::new();
        if let Err(error) = list_own_pods(client, "", visit).await {
            problems.push(format!("Whether the pods run is not known: {error:#}."));
        }
        let mut sidecars = Vec::new();
        let visit = |pod: ListedPod, _| {
            let Some(sidecar) = SidecarPod::of(&pod) else { return };
            if pod.unpullable_image() == Some(&sidecar.image) {
                note_image(&pod);
            }
            sidecars.push(sidecar);
        };
        if let Err(error) = list(client, "/api/v1/pods", &[("labelSelector", INJECTED_LABEL)], visit).await {
            notes.push(format!("The sidecars cannot be counted: {error:#}."));
        }
        let (stopped_rollouts, failures) = read_rollouts(client, &revisions).await.unwrap_or_else(|error| {
            (Vec::new(), vec![format!("Whether a rollout has stopped is not known: {error:#}.")])
        });
        problems.extend(failures);
        let notices = ApiClient::from(client.clone()).get_json(notices::PATH).await.unwrap_or_else(|error| {
            notes.push(format!("The drains cannot be read: {error}."));
            serde_json::Value::Null
        });

        let mut nodes = Vec::new();
        let visit = |node: ListedNode, now| {
            let (renewal, listed) = leases.remove(&node.metadata.name).unwrap_or((None, now));
            let pods = pods.remove(&node.metadata.name).unwrap_or_default();
            nodes.push(assess_node(node, renewal, listed, pods));
        };
        let listed = list(client, "/api/v1/nodes", &[("labelSelector", selector.unwrap_or_default())], visit).await;
        listed.map_err(|error| cannot_list("the nodes", error))?;
        if let Some(selector) = selector {
            ensure!(!nodes.is_empty(), "no node matches `{selector}`; see `kubectl get nodes --show-labels`");
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let is_chosen = |name: &String| nodes.binary_search_by(|node| node.name.cmp(name)).is_ok();
        sidecars.retain(|sidecar| is_chosen(&sidecar.node));
        for (image, on) in unpullable.iter().filter(|(_, on)| on.iter().any(is_chosen)) {
            let on = list_names(on.iter().filter(|name| is_chosen(name)).map(String::as_str));
            problems
                .push(format!("The image {image} cannot be pulled on {on}. Check its name and `image.pullSecrets`."));
        }
        Ok(Self { nodes, sidecars, stopped_rollouts, problems, notices: Notices::of(&notices, now), notes })
    }
}

async fn list_own_pods(client: &kube::Client, fields: &str, mut visit: impl FnMut(ListedPod)) -> Result<()> {
    let ours = format!("app.kubernetes.io/name in ({PROXY},{INSTALLER},leasegate-coordinator)");
    let path = format!("/api/v1/namespaces/{NAMESPACE}/pods");
    let listed = list(client, &path, &[("labelSelector", &ours), ("fieldSelector", fields)], |pod, _| visit(pod)).await;
    listed.map_err(|error| cannot_list(&format!("the pods in {NAMESPACE}"), error))
}

/// The rollouts that have stopped, and a sentence for each node that has failed without stopping one. A rollout that has
/// been rolled back or restarted is of none of the pods' `revisions`.
async fn read_rollouts(client: &kube::Client, revisions: &BTreeSet<String>) -> Result<(Vec<RolloutStop>, Vec<String>)> {
    let mut stopped = Vec::new();
    let mut tolerated = Vec::new();
    let visit = |lease: ListedLease, _| {
        stopped.extend(RolloutStop::from_annotations(&lease.metadata.annotations));
        tolerated.extend(RolloutStop::tolerated(&lease.metadata.annotations));
    };
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases");
    list(client, &path, &[("labelSelector", &format!("app.kubernetes.io/name={INSTALLER}"))], visit).await?;
    for stops in [&mut stopped, &mut tolerated] {
        stops.retain(|stop| revisions.contains(&stop.revision));
    }
    let describe = |failure: &RolloutStop| {
        format!("The rollout has failed on {}: {}.", truncate(&failure.node, 253), failure.reason_in_one_line())
    };
    Ok((stopped, tolerated.iter().map(describe).collect()))
}

/// `now` is the API server's time when it listed the Lease.
fn assess_node(node: ListedNode, renewal: Option<RenewalTimes>, now: Timestamp, pods: NodePods) -> InventoryNode {
    let annotation = |key: &str| node.metadata.annotations.get(key).map(|text| truncate(text, 80));
    let condition = |kind: &str| node.status.conditions.iter().find(|condition| condition.kind == kind);
    let is_silent = condition("Ready").is_some_and(|ready| ready.status == "Unknown")
        || renewal.is_some_and(|renewal| now.duration_since(renewal.by_server) > MAX_LEASE_AGE);
    let unknown = |reason: &str| (Protection::Unknown, Some(reason.to_owned()));
    let reported = condition(condition::CONDITION);
    let (state, reason) = match reported {
        None if pods.proxy_tag.is_some() => {
            unknown("it has a proxy's pod but says nothing: it is being installed or removed")
        }
        None => (Protection::Absent, pods.unready.clone()),
        Some(_) if is_silent => unknown("its kubelet has gone silent"),
        Some(_)
            if annotation(condition::BOOT).is_some_and(|boot| !node.status.node_info.boot_id.starts_with(&boot)) =>
        {
            unknown("it has said nothing since it rebooted")
        }
        Some(reported) => {
            // The heartbeat is stamped by the node's clock, which may be wrong, so compare it with that clock.
            let node_now = renewal.map_or(now, |renewal| renewal.by_node);
            let age = reported.last_heartbeat_time.map(|time| node_now.duration_since(time).as_secs_f64());
            let known = [Protection::Protected, Protection::Relayed, Protection::Direct];
            match known.into_iter().find(|state| condition::reason(*state) == reported.reason) {
                _ if age.is_none_or(|age| age.abs() > condition::EXPIRY.as_secs_f64()) => {
                    unknown(&format!("its watchdog has said nothing for over {}", span(condition::EXPIRY)))
                }
                Some(Protection::Protected) => (Protection::Protected, None),
                state => (state.unwrap_or(Protection::Unknown), Some(truncate(&reported.message, 500))),
            }
        }
    };
    let labels = &node.metadata.labels;
    InventoryNode {
        version: reported.and(annotation(condition::VERSION)).or(pods.proxy_tag.clone()),
        since: reported.filter(|_| state != Protection::Unknown).and_then(|reported| reported.last_transition_time),
        api_server: annotation(condition::API_SERVER).filter(|_| state == Protection::Protected),
        worker: !is_control_plane(labels) && labels.get("kubernetes.io/os").is_none_or(|os| os == "linux"),
        name: node.metadata.name,
        pods,
        state,
        reason,
        is_silent,
    }
}
