//! The chart's images, and the commands of an operator who has only a kubeconfig, Helm and leasegate.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::lab::{Lab, Registry, binary, secs, wait_until, words};
use crate::node::machine::BREAK_BINARY;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");
const BUILD: &str = env!("LEASEGATE_BUILD");
/// Takes the place of the build's first characters. An optimised binary may hold those apart from the rest.
const NEWER_PREFIX: &str = "0000beef";

/// Made from the binary under test, and tagged with the variant's name in lower case.
#[derive(Clone, Copy, Debug)]
pub enum Image {
    Good,
    /// Differs only in the name of its build.
    Newer,
    /// Its proxy cannot start.
    Bad,
}

impl Image {
    pub fn push(self, registry: &Registry) {
        let (tag, filter) = match self {
            Image::Good => ("good", "cat".to_owned()),
            Image::Newer => ("newer", format!("LC_ALL=C sed s/{}/{NEWER_PREFIX}/g", &BUILD[..NEWER_PREFIX.len()])),
            Image::Bad => ("bad", BREAK_BINARY.to_owned()),
        };
        registry.push_binary(tag, &filter);
    }
}

pub struct Operator<'a> {
    lab: &'a Lab,
    kubeconfig: String,
}

impl<'a> Operator<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, kubeconfig: lab.admin_kubeconfig() }
    }

    /// Starts the scheduler, the node controller, and the controllers that a DaemonSet needs.
    pub fn start_controllers(&self) {
        let lab = self.lab;
        let server = lab.servers()[0].address();
        let flags =
            "--controllers=daemonset,garbagecollector,nodelifecycle,root-ca-cert-publisher --leader-elect=false";
        lab.start_controller_manager(
            &lab.desk,
            &lab.kubeconfig("system:kube-controller-manager", "", server),
            &words(flags),
        );
        let kubeconfig = format!("--kubeconfig={}", lab.kubeconfig("system:kube-scheduler", "", server));
        lab.desk.spawn("scheduler", &["kube-scheduler", &kubeconfig, "--secure-port=0", "--leader-elect=false"]);
    }

    /// The word `CHART` in `line` stands for the chart's path.
    #[track_caller]
    pub fn helm(&self, line: &str) -> String {
        self.lab.desk.run(&words(&format!("helm --kubeconfig {} {}", self.kubeconfig, line.replace("CHART", CHART))))
    }

    #[track_caller]
    pub fn leasegate(&self, line: &str) -> String {
        let leasegate = binary();
        self.lab.desk.run(&words(&format!("{leasegate} {line} --kubeconfig {}", self.kubeconfig)))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.leasegate(&format!("{line} --json"))).unwrap()
    }

    pub fn status(&self) -> Value {
        self.json("status --fleet")
    }

    #[track_caller]
    pub fn wait_for_nodes(&self, how: &str, holds: impl Fn(&Value) -> bool) {
        wait_until(&format!("the nodes to be {how}"), secs(200), || {
            // Each look starts a process.
            std::thread::sleep(secs(1));
            let status = self.status();
            let nodes = status["nodes"].as_array().unwrap();
            !nodes.is_empty() && nodes.iter().all(&holds)
        });
    }

    /// As `kubectl rollout status` judges it.
    pub fn has_rolled_out(&self, name: &str, nodes: usize) -> bool {
        let set = self.lab.api().get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}")).json();
        let counts = ["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"];
        // The server leaves out a count of zero.
        set["metadata"]["generation"].is_number()
            && set["status"]["observedGeneration"] == set["metadata"]["generation"]
            && counts.iter().all(|count| set["status"][count].as_u64().unwrap_or(0) == nodes as u64)
    }

    #[track_caller]
    pub fn wait_for_rollout(&self, name: &str, nodes: usize) {
        wait_until(&format!("the rollout of {name}"), secs(400), || self.has_rolled_out(name, nodes));
    }

    /// Waits until every node is protected by that image's build, and names the API server that it uses.
    #[track_caller]
    pub fn wait_for_image(&self, image: Image) {
        let build = if matches!(image, Image::Newer) { NEWER_PREFIX } else { &BUILD[..NEWER_PREFIX.len()] };
        self.wait_for_nodes(&format!("protected by {image:?}"), |node| {
            let is_that_build = node["version"].as_str().is_some_and(|version| version.contains(&format!("+{build}")));
            node["state"] == "protected" && node["api_server"].is_string() && is_that_build
        });
    }

    /// The record of a stopped revision that still has pods. It pauses first, since each look starts a process.
    pub fn stopped_rollout(&self) -> Option<Value> {
        std::thread::sleep(secs(1));
        self.status()["stopped_rollouts"].as_array().unwrap().first().cloned()
    }

    pub fn turn_holders(&self) -> BTreeSet<String> {
        let path = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?labelSelector=app.kubernetes.io/name";
        let leases = self.lab.api().get(path).json();
        let leases = leases["items"].as_array().unwrap().iter();
        leases.filter_map(|lease| lease["spec"]["holderIdentity"].as_str()).map(String::from).collect()
    }
}
