//! Someone who has only a kubeconfig, Helm and leasegate.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::lab::{Lab, binary, secs, wait_until, words};
use crate::node::machine::BREAK_BINARY;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");
/// The build of the image `newer`.
pub const NEWER: &str = "00000000beef";

pub struct Operator<'a> {
    lab: &'a Lab,
    kubeconfig: String,
}

/// Returns a directory of archives, tagged `good`, `newer` and `bad`.
pub fn images(lab: &Lab) -> String {
    let leasegate = binary();
    let dir = format!("{}/images", lab.dir().display());
    lab.desk.sh(&format!(
        "mkdir {dir}; cd {dir}; strip -o good {leasegate}; {BREAK_BINARY} good >bad
         LC_ALL=C sed s/{}/{NEWER}/g good >newer
         for tag in good newer bad; do ./good image --binary $tag --name localhost/leasegate:$tag -o $tag.tar; done
         rm good newer bad",
        env!("LEASEGATE_BUILD")
    ));
    dir
}

impl<'a> Operator<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        Self { lab, kubeconfig: lab.admin_kubeconfig() }
    }

    /// Those that put a DaemonSet's pods on the nodes, and the one that judges the nodes.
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
            std::thread::sleep(secs(1));
            self.status()["nodes"].as_array().unwrap().iter().all(&holds)
        });
    }

    /// As `kubectl rollout status` judges it.
    pub fn has_rolled_out(&self, name: &str, nodes: u64) -> bool {
        let set = self.lab.api().get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}")).json();
        let counts = ["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"];
        set["status"]["observedGeneration"] == set["metadata"]["generation"]
            && counts.iter().all(|count| set["status"][count] == nodes)
    }

    /// Whether some revision that has pods is on record as stopped.
    pub fn has_stopped(&self) -> bool {
        std::thread::sleep(secs(2));
        self.status()["stopped_rollouts"][0].is_object()
    }

    pub fn turn_holders(&self) -> BTreeSet<String> {
        let path = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases?labelSelector=app.kubernetes.io/name";
        let leases = self.lab.api().get(path).json();
        let leases = leases["items"].as_array().unwrap().iter();
        leases.filter_map(|lease| lease["spec"]["holderIdentity"].as_str()).map(String::from).collect()
    }
}
