//! Whether each node is protected, by the condition on its Node object, unless that is stale.

mod objects;

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use self::objects::{ListedLease, ListedNode, ListedPod, RenewalTimes, list};
use super::truncate;
use crate::base::terminal::span;
use crate::node::condition;
use crate::node::installer::turns::RolloutStop;
use crate::node::status::Protection;
use crate::policy::drain::{NAMESPACE, is_control_plane};

/// A kubelet with an older Lease has gone silent. No node controller waits this long by default.
const MAX_LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);
const PROXY: &str = "leasegate";
const INSTALLER: &str = "leasegate-installer";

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
    pub report_pod: Option<ReportPod>,
}

/// A pod in which `leasegate report` can read the node's journal.
pub struct ReportPod {
    pub pod: String,
    /// `None` for its main one.
    pub container: Option<String>,
    /// Tells `report` where the journal is.
    pub flag: String,
}

pub struct Inventory {
    pub nodes: Vec<InventoryNode>,
    pub stopped_rollouts: Vec<RolloutStop>,
    pub notes: Vec<String>,
}

/// What leasegate's pods on one node show.
#[derive(Default)]
struct NodePods {
    report_pod: Option<ReportPod>,
    /// The tag of the static pod's image.
    proxy: Option<String>,
    /// What the chart's pod is doing, while it is not ready.
    unready: Option<String>,
}

impl Inventory {
    pub async fn read(client: &kube::Client, selector: Option<&str>) -> Result<Self> {
        let mut notes = Vec::new();
        let mut leases = HashMap::new();
        let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
        let visit = |lease: ListedLease, now| {
            leases.insert(lease.metadata.name.clone(), (lease.renewal(), now));
        };
        let listed = list(client, path, None, visit).await;
        listed.context("cannot list the nodes' Leases; --fleet needs an administrator's kubeconfig")?;

        let mut pods = HashMap::<String, NodePods>::new();
        let mut revisions = BTreeSet::new();
        let ours = format!("app.kubernetes.io/name in ({PROXY},{INSTALLER})");
        let visit = |pod: ListedPod, _| {
            revisions.extend(pod.metadata.labels.get("controller-revision-hash").cloned());
            pods.entry(pod.spec.node_name.clone()).or_default().add(&pod);
        };
        if let Err(error) = list(client, &format!("/api/v1/namespaces/{NAMESPACE}/pods"), Some(&ours), visit).await {
            notes.push(format!("The pods in {NAMESPACE} cannot be listed: {error:#}."));
        }

        let mut stopped_rollouts = Vec::new();
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases");
        let mut failures = Vec::new();
        let visit = |lease: ListedLease, _| {
            stopped_rollouts.extend(RolloutStop::from_annotations(&lease.metadata.annotations));
            failures.extend(RolloutStop::tolerated(&lease.metadata.annotations));
        };
        if let Err(error) = list(client, &path, Some(&format!("app.kubernetes.io/name={INSTALLER}")), visit).await {
            notes.push(format!("Whether a rollout has stopped is not known: {error:#}."));
        }
        // A rollout that has been rolled back or restarted has no pods left.
        stopped_rollouts.retain(|stop| revisions.contains(&stop.revision));
        for failure in failures.iter().filter(|failure| revisions.contains(&failure.revision)) {
            notes.push(format!(
                "The rollout has failed on {}: {}.",
                truncate(&failure.node, 253),
                failure.reason_in_one_line()
            ));
        }

        let mut nodes = Vec::new();
        let visit = |node: ListedNode, now| {
            let (renewal, listed) = leases.remove(&node.metadata.name).unwrap_or((None, now));
            let pods = pods.remove(&node.metadata.name).unwrap_or_default();
            nodes.push(assess_node(node, renewal, listed, pods));
        };
        let listed = list(client, "/api/v1/nodes", selector, visit).await;
        listed.context("cannot list the nodes; check the selector, and use an administrator's kubeconfig")?;
        if let Some(selector) = selector {
            ensure!(!nodes.is_empty(), "no node matches `{selector}`; see `kubectl get nodes --show-labels`");
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { nodes, stopped_rollouts, notes })
    }
}

impl NodePods {
    fn add(&mut self, pod: &ListedPod) {
        let label = |key: &str| pod.metadata.labels.get(&format!("app.kubernetes.io/{key}")).map(String::as_str);
        let Some(container) = pod.spec.containers.first() else { return };
        let status = pod.status.container_statuses.first();
        let runs = status.is_some_and(|status| status.state.running.is_some());
        let report_pod = |flag: &str| ReportPod { pod: pod.metadata.name.clone(), container: None, flag: flag.into() };
        if label("name") == Some(INSTALLER) {
            let mut steps = pod.status.init_container_statuses.iter();
            let step = steps.find(|step| step.state.running.is_some()).map(|step| step.name.as_str());
            self.unready = (!status.is_some_and(|status| status.ready)).then(|| match step {
                Some(step) => format!(
                    "the chart's pod is at its step `{step}`; `kubectl -n {NAMESPACE} logs -c {step}` says more"
                ),
                None if runs => format!("the chart's pod is not ready; `kubectl -n {NAMESPACE} logs` says why"),
                None => "the chart's pod does not run".into(),
            });
            // The installer's pod is preferred: it outlives the proxy, and is there when the proxy is a unit too.
            let container = step.filter(|step| *step == "wait").map(String::from);
            if (runs || container.is_some()) && label("component") != Some("fallback") {
                self.report_pod = Some(ReportPod { container, ..report_pod("--root=/host") });
            }
        } else if label("component") == Some("kubelet") {
            self.proxy = container.image.rsplit_once(':').map(|(_, tag)| truncate(tag, 80));
            let dir = container.args.iter().find(|argument| argument.starts_with("--state-dir=")).filter(|_| runs);
            if self.report_pod.is_none() {
                self.report_pod = dir.map(|flag| report_pod(flag));
            }
        }
    }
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
        None if pods.proxy.is_some() => {
            unknown("it has a proxy's pod but says nothing: it is being installed or removed")
        }
        None => (Protection::Absent, pods.unready),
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
        version: reported.and(annotation(condition::VERSION)).or(pods.proxy),
        since: reported.filter(|_| state != Protection::Unknown).and_then(|reported| reported.last_transition_time),
        api_server: annotation(condition::API_SERVER).filter(|_| state == Protection::Protected),
        worker: !is_control_plane(labels) && labels.get("kubernetes.io/os").is_none_or(|os| os == "linux"),
        name: node.metadata.name,
        report_pod: pods.report_pod,
        state,
        reason,
        is_silent,
    }
}
