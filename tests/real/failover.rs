//! A real kubelet while the server under it fails.

use crate::lab::{Fault, KUBELET_CONF, Lab, secs, wait_until};

#[test]
fn a_direct_kubelet_stalls_for_over_100_seconds_under_storage_loss() {
    let lab = Lab::start(2);
    lab.node("direct").start_kubelet(KUBELET_CONF, &[]);
    lab.wait_until_ready("direct");

    let since = lab.leases.wait_until_due("direct");
    lab.strike(Fault::StorageLoss, &[lab.floating_server()]);
    wait_until("a stall of over 100 s", secs(110), || lab.leases.longest_gap("direct", since) > secs(101));
}
