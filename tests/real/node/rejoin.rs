//! What `kubeadm reset` and `kubeadm join` do to the kubelet and its files. The virtual machine runs the real ones.

use super::machine::KUBELET;
use super::workers::stays_ready;
use crate::lab::{KUBELET_CONF, binary, secs, wait_until};

#[test]
fn a_node_that_is_reset_and_joins_again_is_protected_again() {
    stays_ready(|lab, machine| {
        machine.install(lab);
        let kubeconfig = machine.read(KUBELET_CONF);
        machine.sh(&format!(
            "systemctl stop {KUBELET}
             rm {KUBELET_CONF} /etc/kubernetes/manifests/* /var/lib/kubelet/pki/kubelet-client-*
             for task in $(ctr -n k8s.io tasks list -q); do ctr -n k8s.io tasks kill -s KILL $task || true; done"
        ));
        wait_until("the copied kubeconfig to go", secs(30), || {
            machine.read("/var/lib/leasegate/kubeconfig").is_empty()
        });
        let status = machine.error_of(&[binary(), "status"]);
        assert!(status.contains("the node has been reset"), "{status}");

        machine.run(&["systemctl", "start", KUBELET]);
        machine.write("/var/lib/kubelet/pki/kubelet-client-current.pem", lab.pki().node(&machine.name).pem());
        machine.write(KUBELET_CONF, kubeconfig);
        // A kubelet that had bootstrapped would go on by itself. This one was handed its files, so it needs a restart.
        machine.run(&["systemctl", "restart", KUBELET]);
        let starts = machine.systemd.starts(KUBELET);
        machine.wait_for_state("protected");
        machine.wait_for_renewal_through_proxy();
        assert!(machine.systemd.starts(KUBELET) <= starts + 1);
    });
}
