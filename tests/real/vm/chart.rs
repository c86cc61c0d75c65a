//! The chart's installer, under a real systemd.

use jiff::Timestamp;
use serde_json::json;

use super::guest::{NAME, build_dir};
use super::worker::{RunAs, Worker};
use crate::chart::operator::{Image, Operator};
use crate::lab::{Lab, REGISTRY, Registry, secs, wait_until};
use crate::node::renewals::wait_for_first_lists;

#[test]
#[ignore = "needs the virtual machine"]
fn the_previous_releases_chart_is_upgraded_with_no_restart_then_made_a_unit_and_removed() {
    let lab = Lab::start(1);
    let worker = Worker::join(&lab, RunAs::Pod);
    let guest = &worker.guest;
    let operator = Operator::new(&lab);
    operator.start_controllers();
    let registry = Registry::start(&lab);
    Image::Good.push(&registry);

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
    // The previous release cannot start its pod from an image that this kubelet has pulled, so that one is loaded by hand.
    guest.sh(&format!(
        "/lab/previous image --name {REGISTRY}/leasegate:previous --output - | ctr -n k8s.io images import -"
    ));
    let image = format!("--set image.repository={REGISTRY}/leasegate,image.tag");
    let since = Timestamp::now();
    roll(
        &format!("install leasegate {}/previous-chart {image}=previous", build_dir()),
        "leasegate-installer",
        "protected",
    );
    wait_for_first_lists(&lab, NAME, since);
    let journal = || guest.sh("cat /var/lib/leasegate/journal/client-*");
    let old_journal = journal();

    worker.assert_undisturbed("helm upgrade from the previous release", || {
        roll(&format!("upgrade leasegate CHART {image}=good"), "leasegate-installer", "protected");
    });
    operator.wait_for_image(Image::Good);
    assert!(journal().starts_with(&old_journal));
    guest.sh("test -e /etc/kubernetes/manifests/leasegate.yaml; ! pgrep -f '[i]nstaller (inspect|change|--root)'");
    worker.assert_units_are_confined();

    roll("upgrade leasegate CHART --reuse-values --set runAs=unit", "leasegate-installer", "protected");
    guest.sh("systemctl is-active leasegate; test ! -e /etc/kubernetes/manifests/leasegate.yaml");
    let report = operator.json("report --fleet");
    assert!(report["unanswered"] == json!([]) && report["renewals"].as_u64() > Some(0), "{report:#}");

    roll("upgrade leasegate CHART --reuse-values --set state=removed", "leasegate-remover", "absent");
    assert_eq!(
        guest.sh("find /etc /opt -path '*leasegate*'; systemctl --failed --no-legend | grep leasegate || true"),
        ""
    );
}
