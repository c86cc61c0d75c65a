//! What leasegate's own pods show, and in which of them a command can be run.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use super::objects::ListedPod;
use crate::node::client::Client;
use crate::policy::drain::NAMESPACE;
use crate::policy::injection::CONTAINER;
use crate::tools::cluster::exec::ExecTarget;
use crate::tools::fleet::truncate;

pub const PROXY: &str = "leasegate";
pub const INSTALLER: &str = "leasegate-installer";

#[derive(Default)]
pub struct NodePods {
    /// The static pods that run. Only these have a proxy's control socket.
    pub proxies: BTreeMap<Client, ExecTarget>,
    pub installer: Option<InstallerPod>,
    /// The tag of the image of the kubelet's proxy.
    pub(super) proxy_tag: Option<String>,
    /// What the chart's pod is doing, while it is not ready.
    pub(super) unready: Option<String>,
}

/// The chart's pod, which outlives a proxy, and is there when the proxy is a unit too.
pub struct InstallerPod {
    target: ExecTarget,
    /// The clients whose journals it mounts.
    journals: Vec<Client>,
    pub image: String,
    pub pull_secrets: Vec<Value>,
}

pub struct SidecarPod {
    /// As `NAMESPACE/NAME`.
    pub name: String,
    pub node: String,
    pub image: String,
    /// `None` unless the sidecar runs.
    pub target: Option<ExecTarget>,
}

impl NodePods {
    pub(super) fn add(&mut self, pod: &ListedPod) {
        let label = |key: &str| pod.metadata.labels.get(&format!("app.kubernetes.io/{key}")).map(String::as_str);
        let Some(container) = pod.spec.containers.first() else { return };
        let status = pod.status.container_statuses.first();
        let runs = status.is_some_and(|status| status.state.running.is_some());
        if label("name") == Some(INSTALLER) {
            let mut steps = pod.status.init_container_statuses.iter();
            let step = steps.find(|step| step.state.running.is_some()).map(|step| step.name.as_str());
            self.unready = (!status.is_some_and(|status| status.ready)).then(|| match step {
                _ if pod.unpullable_image().is_some() => "the chart's image cannot be pulled".into(),
                Some(step) => format!(
                    "the chart's pod is at its step `{step}`; `kubectl -n {NAMESPACE} logs -c {step}` says more"
                ),
                None if runs => format!("the chart's pod is not ready; `kubectl -n {NAMESPACE} logs` says why"),
                None => "the chart's pod does not run".into(),
            });
            let waiting = step.filter(|step| *step == "wait");
            if (runs || waiting.is_some()) && label("component") != Some("fallback") {
                let has_journal = |client: &Client| {
                    container.volume_mounts.iter().any(|mount| mount.name == format!("journal-{client}"))
                };
                self.installer = Some(InstallerPod {
                    target: target(pod, waiting, "--root=/host"),
                    journals: Client::value_variants().iter().copied().filter(has_journal).collect(),
                    image: container.image.clone(),
                    pull_secrets: pod.spec.image_pull_secrets.clone(),
                });
            }
        } else if let Some(client) = label("component").and_then(|name| Client::from_str(name, false).ok()) {
            if client == Client::Kubelet {
                self.proxy_tag = container.image.rsplit_once(':').map(|(_, tag)| truncate(tag, 80));
            }
            let dir = container.args.iter().find(|argument| argument.starts_with("--state-dir=")).filter(|_| runs);
            self.proxies.extend(dir.map(|flag| (client, target(pod, None, flag))));
        }
    }

    /// Where `report` can read the journal of `client`'s proxy.
    pub fn for_report(&self, client: Client) -> Option<ExecTarget> {
        let installer = self.installer.as_ref();
        let own = self.proxies.get(&client).cloned();
        match installer.filter(|installer| installer.journals.contains(&client)) {
            Some(installer) => {
                let flag = format!("--state-dir=/host{}", client.default_state_dir().display());
                Some(ExecTarget { flag, ..installer.target.clone() })
            }
            // An earlier chart's pod has the host's whole root.
            None => own.or(installer.filter(|_| client == Client::Kubelet).map(|installer| installer.target.clone())),
        }
    }

    /// Where `status` can ask the kubelet's proxy.
    pub fn for_status(&self) -> Result<ExecTarget> {
        let flag = format!("--from-port={}", Client::Kubelet.default_addresses().1);
        let in_installer = self.installer.as_ref().map(|installer| ExecTarget { flag, ..installer.target.clone() });
        let target = self.proxies.get(&Client::Kubelet).cloned().or(in_installer);
        target.context("neither a proxy's pod nor the chart's runs there; run `leasegate status` on the node")
    }
}

impl SidecarPod {
    pub(super) fn of(pod: &ListedPod) -> Option<Self> {
        let container = pod.spec.init_containers.iter().find(|container| container.name == CONTAINER)?;
        let status = pod.status.init_container_statuses.iter().find(|status| status.name == CONTAINER);
        let runs = status.is_some_and(|status| status.state.running.is_some());
        (!["Succeeded", "Failed"].contains(&pod.status.phase.as_str())).then(|| Self {
            name: format!("{}/{}", pod.metadata.namespace, pod.metadata.name),
            node: pod.spec.node_name.clone(),
            image: truncate(&container.image, 300),
            target: runs.then(|| target(pod, Some(CONTAINER), "--state-dir=/var/lib/leasegate")),
        })
    }
}

fn target(pod: &ListedPod, container: Option<&str>, flag: &str) -> ExecTarget {
    let namespace = pod.metadata.namespace.clone();
    ExecTarget { namespace, pod: pod.metadata.name.clone(), container: container.map(Into::into), flag: flag.into() }
}
