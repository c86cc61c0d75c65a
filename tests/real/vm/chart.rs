//! The chart's installer, under a real systemd.

use jiff::Timestamp;
use serde_json::json;

use super::guest::{Guest, NAME};
use super::kubeadm;
use crate::chart::operator::Operator;
use crate::lab::{Lab, secs, wait_until};

#[test]
#[ignore = "needs the virtual machine"]
fn the_installer_makes_a_pod_then_a_unit_and_removes_it() {
    let lab = Lab::start(1);
    let join = kubeadm::prepare(&lab);
    let operator = Operator::new(&lab);
    let guest = Guest::start(&lab);
    operator.start_controllers();
    guest.sh(&format!("leasegate image --output - | ctr -n k8s.io images import -; {join}"));
    lab.wait_until_ready(NAME);

    let roll = |line: &str, set: &str, state: &str| {
        let since = Timestamp::now();
        operator.helm(line);
        wait_until(set, secs(600), || {
            assert_eq!(operator.stopped_rollout(), None);
            operator.has_rolled_out(set, 1) && operator.turn_holders().is_empty()
        });
        operator.wait_for_nodes(state, |node| node["state"] == state);
        eprintln!("chart, {line}: longest gap {:.1?}", lab.leases.longest_gap(NAME, since));
    };
    roll("install leasegate CHART", "leasegate-installer", "protected");
    guest.sh("test -e /etc/kubernetes/manifests/leasegate.yaml");

    roll("upgrade leasegate CHART --set runAs=unit", "leasegate-installer", "protected");
    guest.sh("systemctl is-active leasegate; test ! -e /etc/kubernetes/manifests/leasegate.yaml");
    let report = operator.json("report --fleet");
    assert!(report["unanswered"] == json!([]) && report["renewals"].as_u64() > Some(0), "{report:#}");

    roll("upgrade leasegate CHART --set state=removed", "leasegate-remover", "absent");
    assert_eq!(
        guest.sh("find /etc /opt -path '*leasegate*'; systemctl --failed --no-legend | grep leasegate || true"),
        ""
    );
}
