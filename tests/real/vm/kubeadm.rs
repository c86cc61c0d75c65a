//! What `kubeadm init` leaves in a cluster for `kubeadm join`.

use crate::lab::{Lab, Release, words};

const TOKEN: &str = "labtok.0123456789abcdef";

/// Returns the command that joins a node. Its kubelet gives critical pods 45 s of a shutdown, as kubespray's does.
pub fn prepare(lab: &Lab) -> String {
    let server = lab.servers()[0].address();
    let admin = lab.kubeconfig("lab-admin", "system:masters", server);
    let minor = Release::under_test().minor();
    let version = if minor < 31 { "v1beta3" } else { "v1beta4" };
    let config = format!(
        "apiVersion: kubeadm.k8s.io/{version}
kind: InitConfiguration
bootstrapTokens: [{{token: {TOKEN}}}]
localAPIEndpoint: {{advertiseAddress: {}}}
---
apiVersion: kubeadm.k8s.io/{version}
kind: ClusterConfiguration
kubernetesVersion: v1.{minor}.0
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {}
shutdownGracePeriod: 55s
shutdownGracePeriodCriticalPods: 45s
",
        server.ip(),
        Release::under_test().kubelet_gates()
    );
    let config = lab.file("kubeadm.yaml", &config);
    for phase in ["bootstrap-token", "upload-config all"] {
        lab.desk.run(&words(&format!("kubeadm init phase {phase} --config {config} --kubeconfig {admin}")));
    }
    let manager = lab.kubeconfig("system:kube-controller-manager", "", server);
    let flags = "--controllers=csrapproving,csrsigning,bootstrapsigner,nodelifecycle --leader-elect=false";
    lab.start_controller_manager(&lab.desk, &manager, &words(flags));
    format!(
        "kubeadm join {server} --token {TOKEN} --discovery-token-unsafe-skip-ca-verification --ignore-preflight-errors=all"
    )
}
