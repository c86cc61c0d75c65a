//! `install` on a node that has leasegate already. The relay serves the kubelet while the pod is replaced.

use procfs_core::FromRead;
use procfs_core::process::Stat;
use serde_json::Value;

use super::machine::{BREAK_BINARY, Machine, WATCHDOG};
use super::renewals::{LONGEST_GAP, assert_undisturbed};
use super::workers::{all_stay_ready, stays_ready};
use crate::lab::{FLOATING, Fault, Lab, Signal, binary, secs, signal, wait_until, words};

#[test]
fn installing_again_replaces_only_what_differs_and_restarts_no_kubelet() {
    all_stay_ready(&[("same", install_the_same_version), ("newer", install_a_newer_version)]);
}

fn install_the_same_version(lab: &Lab, machine: &Machine) {
    machine.install(lab);
    let kubelet = machine.kubelet_pid();
    let pod = machine.proxy_pid();
    let reloads = machine.systemd.reloads();
    // A file that systemd has not read, such as a killed install leaves.
    machine.write("/etc/systemd/system/kubelet.service.d/20-unread.conf", "[Service]\nEnvironment=UNREAD=1\n");
    assert!(!machine.leasegate(&["install"]).contains("wrote"));
    assert_eq!(machine.kubelet_pid(), kubelet);
    assert_eq!(machine.proxy_pid(), pod);
    assert_eq!(machine.systemd.reloads(), reloads + 1);
}

fn install_a_newer_version(lab: &Lab, machine: &Machine) {
    machine.sh(&format!("cp {} /run/newer; echo >>/run/newer", binary()));
    machine.install(lab);
    let kubelet = machine.kubelet_pid();
    let pod = machine.proxy_pid();
    let images = machine.images();
    let reloads = machine.systemd.reloads();
    assert!(machine.kubelet_is_proxied() && images[0].contains("io.cri-containerd.pinned=pinned"), "{images:?}");

    assert_undisturbed(lab, &machine.name, "an upgrade", LONGEST_GAP, || {
        let result: Value = serde_json::from_str(&machine.run(&["/run/newer", "install", "--json"])).unwrap();
        assert!(result["outcome"] == "installed" && result["standing"]["state"] == "protected", "{result:#}");
    });
    assert!(machine.proxy_pid() != pod && machine.images() != images && machine.images().len() == 1);
    assert_eq!(machine.kubelet_pid(), kubelet);
    assert_eq!(machine.systemd.reloads(), reloads, "no unit has changed");
}

#[test]
fn a_version_that_cannot_start_is_rolled_back_and_restarts_no_kubelet() {
    stays_ready(|lab, machine| {
        machine.sh(&format!("{BREAK_BINARY} {} >/run/bad; chmod +x /run/bad", binary()));
        machine.install(lab);
        let state = || (machine.installed_files(), machine.images(), machine.kubelet_pid(), machine.systemd.reloads());
        let before = state();

        assert_undisturbed(lab, &machine.name, "a bad version and its rollback", LONGEST_GAP, || {
            let error = machine.error_of(&["/run/bad", "install", "--timeout=45s"]);
            assert!(error.contains("did not start") && error.contains("the kubelet is behind it"), "{error}");
        });
        assert_eq!(state(), before);
        let proxy = machine.proxy_pid().unwrap();
        let watchdog = machine.systemd.process(WATCHDOG).unwrap().pid;
        assert!(started(proxy) < started(watchdog), "the relay was restarted while it was the only route");
        assert_eq!(machine.state(), "protected");
    });
}

#[test]
fn an_install_under_the_relay_leaves_the_port_open_whether_or_not_its_proxy_works() {
    stays_ready(|lab, machine| {
        machine.sh(&format!("{BREAK_BINARY} {} >/run/bad; chmod +x /run/bad", binary()));
        machine.sh(&format!("cp {} /run/newer; echo >>/run/newer", binary()));
        machine.install(lab);
        machine.refuse_containers("--state-dir");
        signal(machine.proxy_pid().unwrap(), Signal::KILL);
        machine.wait_for_state("relayed");
        let watchdog = machine.systemd.process(WATCHDOG).unwrap();

        assert_undisturbed(lab, &machine.name, "two installs under the relay", LONGEST_GAP, || {
            let error = machine.error_of(&["/run/bad", "install", "--timeout=8s"]);
            assert!(error.contains("the kubelet is relayed") && watchdog.is_running(), "{error}");
            machine.allow_containers();
            machine.run(&["/run/newer", "install"]);
        });
        let watchdog = machine.systemd.process(WATCHDOG).unwrap().pid;
        assert!(started(machine.proxy_pid().unwrap()) < started(watchdog), "the relay went before a proxy had come");
        assert_eq!(machine.state(), "protected");
    });
}

fn started(pid: u32) -> u64 {
    Stat::from_file(format!("/proc/{pid}/stat")).unwrap().starttime
}

#[test]
fn with_the_floating_address_on_a_server_that_has_lost_etcd_check_and_an_upgrade_use_the_others() {
    let lab = Lab::start(2);
    let machine = Machine::joined(&lab, "worker");
    machine.install(&lab);
    machine.wait_for_healthy_servers(&lab);
    let sick = lab.floating_server();
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&sick));
    machine.pin_floating_address(&sick);
    wait_until("the proxy to give up on it", secs(120), || {
        let status = machine.proxy.status();
        let mut backends = status["backends"].as_array().unwrap().iter();
        backends.any(|backend| backend["address"] == FLOATING.to_string() && backend["state"] == "failed")
    });

    let check: Value = serde_json::from_slice(&machine.output(&[binary(), "check", "--json"]).stdout).unwrap();
    let result = |name: String| {
        check["checks"].as_array().unwrap().iter().find(|row| row["check"] == name).unwrap()["result"].clone()
    };
    assert_eq!(result(format!("backend {FLOATING}")), "failed", "{check:#}");
    assert_eq!(result(format!("backend {}", lab.sound_servers()[0].address())), "ok", "{check:#}");
    assert!(!check.to_string().contains("no API server works"), "{check:#}");
    assert_undisturbed(&lab, "worker", "an upgrade", LONGEST_GAP, || {
        machine.leasegate(&words("install --client-version 1.20"));
    });
}
