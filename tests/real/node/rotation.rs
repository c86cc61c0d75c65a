//! The kubelet's client certificate changes under a running proxy.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::machine::{KUBELET, Machine};
use super::renewals::LONGEST_GAP;
use crate::lab::{Lab, secs, wait_until, words};

#[test]
fn a_kubelet_rotates_short_lived_certificates_past_the_first_ones_expiry_with_no_failed_renewal() {
    let lab = Lab::start(1);
    let machine = Machine::new(&lab, &lab.host("rotating"));
    let role = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    lab.kubectl(&words(&format!("create clusterrolebinding rotate --clusterrole={role} --group=system:nodes")));
    let signer = lab.kubeconfig("system:kube-controller-manager", "", lab.servers()[0].address());
    let flags = "--controllers=csrapproving,csrsigning --cluster-signing-duration=70s --leader-elect=false";
    lab.start_controller_manager(&lab.desk, &signer, &words(flags));
    machine.boot(&lab);
    machine.leasegate(&["install"]);

    // A short-lived certificate starts the rotations. The signer backdates its own by five minutes, so the kubelet
    // replaces each of those within 33 s.
    let short_lived = lab.pki().client_valid_for(&machine.user(), "system:nodes", secs(30));
    machine.write("/var/lib/kubelet/pki/kubelet-client-2020-01-02-00-00-00.pem", short_lived.pem());
    machine.sh("cd /var/lib/kubelet/pki && ln -sf \"$PWD\"/kubelet-client-2020-01-02-*.pem kubelet-client-current.pem");
    machine.run(&["systemctl", "restart", KUBELET]);
    machine.wait_for_renewal_through_proxy();
    let since = Timestamp::now();
    let kubelet = machine.kubelet_pid();
    let pod = machine.proxy_pid();

    let mut signed = BTreeMap::new();
    wait_until("four rotations, and the first signed certificate's expiry", secs(240), || {
        for entry in std::fs::read_dir(machine.path("/var/lib/kubelet/pki")).unwrap().flatten() {
            let name = entry.file_name().into_string().unwrap();
            if name.starts_with("kubelet-client-2") && !name.contains("-2020-") {
                signed.entry(name).or_insert_with(Timestamp::now);
            }
        }
        signed.len() >= 4 && signed.values().any(|&seen| seen + secs(70) < Timestamp::now())
    });
    machine.wait_for_renewal_through_proxy();

    // On each rotation the kubelet closes its connections, and so may abandon a request, which then has no status.
    let requests = machine.proxy.journal("lease", since);
    let failed = |request: &serde_json::Value| request["status"].as_u64().is_some_and(|code| code > 299 && code != 409);
    assert!(!requests.iter().any(failed), "{requests:?}");
    let gap = lab.leases.longest_gap("rotating", since + secs(1));
    eprintln!("{} rotations, {} lease requests, longest gap {gap:.1?}", signed.len(), requests.len());
    assert!(gap <= LONGEST_GAP, "{gap:?}");
    assert_eq!((machine.kubelet_pid(), machine.proxy_pid()), (kubelet, pod));
    assert_eq!(machine.proxy.status()["restarts"], 0);
    assert!(!machine.systemd.process(KUBELET).unwrap().log().contains("Unauthorized"));
}
