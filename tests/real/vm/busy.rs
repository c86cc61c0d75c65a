//! A node whose workload uses all the CPU that it has asked for.

use jiff::Timestamp;
use serde_json::json;

use super::guest::NAME;
use super::worker::{RunAs, Worker};
use crate::lab::{BUSYBOX, Lab, secs, wait_until};

#[test]
#[ignore = "needs the virtual machine"]
fn the_pod_holds_beside_one_that_spins_on_nine_tenths_of_the_only_cpu() {
    const POD: &str = "/api/v1/namespaces/default/pods";
    let lab = Lab::start(1);
    let worker = Worker::join(&lab, RunAs::Pod);
    let guest = &worker.guest;
    worker.install("leasegate", "");
    let container = json!({"name": "spin", "image": BUSYBOX, "imagePullPolicy": "Never",
        "command": ["sh", "-c", "while :; do :; done"], "resources": {"requests": {"cpu": "900m"}}});
    let spec = json!({"nodeName": NAME, "hostNetwork": true, "automountServiceAccountToken": false, "containers": [container]});
    let state = || guest.sh("pgrep -f -- '[l]easegate run .*--guarded'; cat /var/lib/leasegate/journal/host-*");
    let before = state();
    lab.api().send("POST", POD, &json!({"metadata": {"name": "spinner"}, "spec": spec}));
    let status = || lab.api().get(&format!("{POD}/spinner")).json()["status"].take();
    wait_until("the pod to run", secs(120), || status()["phase"] == "Running");

    let since = Timestamp::now();
    for _ in 0..15 {
        lab.leases.wait_for_renewals(NAME, 1);
    }
    let gap = lab.leases.longest_gap(NAME, since);
    eprintln!("a busy node: longest gap {gap:.1?}");
    assert_eq!(state(), before, "the proxy was replaced, or the node was relayed");
    assert!(gap <= secs(12), "{gap:?}");
    assert!(status()["phase"] == "Running" && status()["containerStatuses"][0]["restartCount"] == 0, "{}", status());
    assert_eq!(
        guest.sh("cat /sys/fs/cgroup/kubepods.slice/*burstable*/*pod*/cpu.weight | sort -n | tail -1").trim(),
        "100"
    );
}
