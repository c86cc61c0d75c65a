//! The Helm chart, with a real scheduler and DaemonSet controller.

mod control_plane;
mod failures;
pub mod fleet;
pub mod operator;
mod remote;
mod templates;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use self::fleet::{Fleet, INSTALLERS, REMOVERS};
use self::operator::Image;
use crate::lab::{Fault, Lab, secs, wait_for, wait_until, words};
use crate::node::machine::Machine;

#[test]
fn a_fleet_is_installed_and_removed() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good]);
    let operator = &fleet.operator;
    let machine = &fleet.machines[0];
    assert_eq!(operator.status()["states"], json!({"absent": 1}));

    fleet.install();
    operator.leasegate("status --fleet --exit-code");
    assert!(machine.kubelet_is_proxied());
    assert!(lab.kubectl(&["describe", "node", &machine.name]).contains("the kubelet goes through the proxy"));
    wait_until("an event", secs(60), || lab.kubectl(&["get", "events"]).contains("LeasegateProtected"));
    let scraped = lab.desk.http_get((machine.ip, 7444).into(), "/metrics").unwrap();
    assert!(scraped.body.contains("leasegate_build_info"));

    assert!(machine.sh("/usr/local/bin/leasegate status").starts_with("protected"));
    assert_only_the_journal_is_in_reach(machine);

    fleet.assert_restarts_each_kubelet_once("the removal", || {
        operator.helm("upgrade leasegate CHART --reuse-values --set state=removed");
        operator.wait_for_rollout(REMOVERS, 1);
        assert!(!operator.helm("uninstall leasegate").contains("still-on-the-nodes"));
        operator.wait_for_nodes("absent", |node| node["state"] == "absent");
    });
    assert!(!machine.kubelet_is_proxied());
    assert_eq!(machine.installed_files(), "");
}

/// Of the installer's pod, once that is ready.
fn assert_only_the_journal_is_in_reach(machine: &Machine) {
    for step in ["inspect", "wait", "change"] {
        assert_eq!(machine.container_pid(&format!("installer {step} ")), None);
    }
    let pid = machine.container_pid("installer stay ").unwrap();
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    assert!(status.contains("Uid:\t65532") && status.contains("CapBnd:\t0000000000000000"), "{status}");
    let list = format!("cd /proc/{pid}/root && find . -path ./proc -prune -o -path ./sys -prune -o -type f -print");
    let files = std::process::Command::new("sh").args(["-c", &list]).output().unwrap().stdout;
    let files = String::from_utf8(files).unwrap();
    let is_allowed = |file: &str| {
        let own = ["./leasegate", "./shared/progress.json", "./etc/hosts", "./etc/hostname", "./etc/resolv.conf"];
        own.contains(&file) || file.starts_with("./dev/") || file.starts_with("./host/var/lib/leasegate/journal/")
    };
    assert!(files.contains("journal/client-") && files.lines().all(is_allowed), "{files}");
}

#[test]
fn the_first_node_is_installed_alone_and_only_a_node_that_must_change_takes_a_turn() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 3, &[Image::Good]);
    let operator = &fleet.operator;

    let mut samples = Vec::<BTreeSet<String>>::new();
    fleet.assert_restarts_each_kubelet_once("the install", || {
        fleet.begin_install();
        wait_until("the rollout", secs(400), || {
            samples.push(operator.turn_holders());
            operator.has_rolled_out(INSTALLERS, 3)
        });
    });
    samples.dedup();
    let first = samples.iter().flatten().next().unwrap();
    assert!(samples.iter().all(|holders| holders.len() <= if holders.contains(first) { 1 } else { 2 }), "{samples:?}");
    assert_eq!(samples.iter().flatten().collect::<BTreeSet<_>>().len(), 3, "{samples:?}");

    let state =
        || fleet.machines.iter().map(|machine| (machine.proxy_pid(), machine.installed_files())).collect::<Vec<_>>();
    let before = state();
    lab.kubectl(&["-n=kube-system", "delete", "pods", "-l", "app.kubernetes.io/name=leasegate-installer"]);
    wait_until("the DaemonSet to miss its pods", secs(60), || !operator.has_rolled_out(INSTALLERS, 3));
    wait_until("new installers", secs(120), || {
        assert_eq!(operator.turn_holders(), BTreeSet::new());
        operator.has_rolled_out(INSTALLERS, 3)
    });
    assert_eq!(state(), before);
}

#[test]
fn the_fleets_report_makes_one_incident_of_a_server_that_fails_under_several_nodes() {
    let lab = Lab::start(2);
    let fleet = Fleet::start(&lab, 2, &[Image::Good]);
    fleet.install();
    for machine in &fleet.machines {
        machine.wait_for_healthy_servers(&lab);
    }

    let since = Timestamp::now();
    let victim = fleet.machines[0].proxy.active(&lab);
    let mut affected: Vec<_> = fleet.machines.iter().map(|machine| &machine.proxy).collect();
    affected.retain(|proxy| proxy.active(&lab).ip == victim.ip);
    fleet.assert_undisturbed("a storage loss", || {
        lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
        let is_verdict = |record: &Value| record["backend"] == json!(victim.address()) && record["state"] == "failed";
        wait_until("each affected node's verdict", secs(60), || {
            affected.iter().all(|proxy| proxy.journal("backend", since).iter().any(is_verdict))
        });
        lab.heal();
    });

    let page = format!("{}/fleet.html", env!("CARGO_TARGET_TMPDIR"));
    eprint!("{}", fleet.operator.leasegate(&format!("report --fleet --html {page}")));
    let report = fleet.operator.json(&format!("report --fleet --since {since} --until 0s"));
    // A busy machine may add an incident of slow renewals.
    let incidents = report["incidents"].as_array().unwrap().iter();
    let failures: Vec<_> = incidents.filter(|incident| incident["verdict"] == "backend_failed").collect();
    let [incident] = failures[..] else { panic!("{report:#}") };
    assert_eq!(incident["servers"][0]["address"], json!(victim.address()), "{report:#}");
    assert!(incident["nodes"].as_u64() >= Some(affected.len() as u64), "{report:#}");
    assert_eq!(report["unanswered"], json!([]), "{report:#}");
}

#[test]
fn an_upgrade_brings_a_new_image_and_new_settings_and_restarts_no_kubelet() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good, Image::Newer]);
    fleet.install();
    fleet.assert_undisturbed("an upgrade", || {
        let proxy = "proxy.podLabels.team=a,proxy.logLevel=debug,proxy.resources.requests.cpu=40m";
        fleet.operator.helm(&format!(
            "upgrade leasegate CHART --reuse-values --set image.tag=newer,settings.drain_spread=17s,{proxy}"
        ));
        fleet.wait_until_running(Image::Newer);
    });
    assert!(fleet.machines[0].sh("cat /etc/leasegate/chart-settings-*").contains("17s"));
    let mirror = lab.kubectl(&words("-n kube-system get pods -l team=a -o yaml"));
    assert!(mirror.contains("cpu: 40m") && mirror.contains("--log=warn,leasegate=debug"), "{mirror}");
}

#[test]
fn a_bad_setting_stops_the_rollout_before_any_proxy_is_replaced() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good]);
    assert_eq!(stop_and_roll_back(&fleet, "settings.drain_spread=soon", "drain_spread"), 0);
}

#[test]
fn a_bad_image_stops_the_rollout_at_its_first_node() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 2, &[Image::Good, Image::Bad]);
    // Both nodes get the bad installer at once, so that only the stop protects the second.
    let change = "image.tag=bad,rollout.maxUnavailable=2";
    assert_eq!(stop_and_roll_back(&fleet, change, "earlier install is back"), 1);
}

/// Installs the chart, makes a `change` that must stop for `reason`, and rolls it back. Returns how many proxies were
/// replaced.
fn stop_and_roll_back(fleet: &Fleet, change: &str, reason: &str) -> usize {
    let operator = &fleet.operator;
    fleet.install();
    let pids = || fleet.machines.iter().map(Machine::proxy_pid).collect::<Vec<_>>();
    let before = pids();
    fleet.assert_undisturbed(change, || {
        operator.helm(&format!("upgrade leasegate CHART --reuse-values --set {change}"));
        let stop = wait_for("the rollout to stop", secs(400), || operator.stopped_rollout());
        assert!(stop["reason"].as_str().unwrap().contains(reason), "{stop:#}");
        operator.wait_for_image(Image::Good);

        operator.helm("rollback leasegate");
        fleet.wait_until_running(Image::Good);
        wait_until("the stop to be forgotten", secs(60), || operator.stopped_rollout().is_none());
    });
    pids().into_iter().zip(before).filter(|(now, before)| now != before).count()
}

#[test]
fn a_label_takes_leasegate_off_one_node() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 2, &[Image::Good]);
    fleet.install();
    let labelled = &fleet.machines[0];
    lab.kubectl(&["label", "node", &labelled.name, "leasegate/enabled=false"]);
    fleet.operator.wait_for_rollout(REMOVERS, 1);
    fleet.operator.wait_for_nodes("protected, but for the labelled one", |node| {
        node["state"] == if node["name"] == labelled.name { "absent" } else { "protected" }
    });
    assert!(!labelled.kubelet_is_proxied());
    assert_eq!(labelled.installed_files(), "");
}
