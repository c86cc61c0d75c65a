//! A serving process that dies or hangs, an install that fails, and an uninstall with no API server.

use std::net::TcpListener;

use jiff::Timestamp;

use super::machine::{KUBELET_GROUP, Machine, WATCHDOG};
use super::renewals::{LONGEST_GAP, LONGEST_GAP_WITH_HANG, assert_renews_through};
use super::workers::{all_stay_ready, stays_ready};
use crate::lab::{Lab, Signal, binary, children_of, secs, signal, wait_for, wait_until, words};

#[test]
fn the_supervisor_replaces_a_serving_process_that_is_killed_ten_times() {
    stays_ready(|lab, machine| replaces_serving_process(lab, machine, Signal::KILL, 10));
}

#[test]
fn the_supervisor_replaces_a_serving_process_that_hangs() {
    stays_ready(|lab, machine| replaces_serving_process(lab, machine, Signal::STOP, 1));
}

/// Neither the container nor the kubelet may restart.
fn replaces_serving_process(lab: &Lab, machine: &Machine, which: Signal, times: u64) {
    machine.install(lab);
    let supervisor = machine.proxy_pid().unwrap();
    let kubelet = machine.kubelet_pid();
    let mut api = machine.proxy.api(Some(&machine.identity));
    api.timeout = secs(10);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", machine.name);

    let limit = if which == Signal::STOP { LONGEST_GAP_WITH_HANG } else { LONGEST_GAP };
    assert_renews_through(lab, &machine.name, &format!("{which:?}"), limit, || {
        for _ in 0..times {
            let serving = children_of(supervisor)[0];
            signal(serving, which);
            wait_until("a new serving process to answer", secs(20), || {
                !children_of(supervisor).contains(&serving)
                    && api.try_get(&lease).is_ok_and(|reply| reply.status == 200)
            });
        }
    });
    assert_eq!(machine.proxy_pid(), Some(supervisor));
    assert_eq!(machine.kubelet_pid(), kubelet);
    assert_eq!(machine.proxy.status()["restarts"], times);
}

#[test]
fn an_install_through_which_no_renewal_passes_undoes_itself() {
    stays_ready(|_, machine| {
        // The proxy answers everyone but the kubelet.
        machine.nft(&format!("insert rule inet faults output meta skgid {KUBELET_GROUP} tcp dport 7443 drop"));
        let error = machine.error_of(&[binary(), "install"]);
        assert!(error.contains("no renewal passed") && error.contains("Everything was undone"), "{error}");
        assert_is_uninstalled(machine);
        assert!(!machine.path("/var/lib/leasegate").exists());
    });
}

#[test]
fn uninstall_needs_no_api_server() {
    all_stay_ready(&[("with-pod", uninstall_pod), ("with-unit", uninstall_stopped_unit)]);
}

fn uninstall_pod(lab: &Lab, machine: &Machine) {
    machine.install(lab);
    machine.black_out();
    uninstall_and_reconnect(machine);
}

fn uninstall_stopped_unit(_: &Lab, machine: &Machine) {
    let _port_holder = machine.in_network(|| TcpListener::bind("127.0.0.1:7449")).unwrap();
    assert!(machine.leasegate(&["install", "--systemd"]).contains("other clients get no relay"));
    machine.verify_units();
    machine.run(&words("systemd-analyze security --offline=yes --threshold=25 /etc/systemd/system/leasegate.service"));
    assert!(machine.kubelet_is_proxied() && machine.proxy_pid().is_none());

    machine.black_out();
    let livez = wait_for("/livez", secs(20), || machine.http_get(([127, 0, 0, 1], 7444).into(), "/livez").ok());
    assert_eq!(livez.status, 200, "liveness must not depend on the API servers");
    machine.run(&["systemctl", "stop", "leasegate.service"]);
    uninstall_and_reconnect(machine);
}

fn uninstall_and_reconnect(machine: &Machine) {
    let watchdog = machine.systemd.process(WATCHDOG).unwrap();
    machine.offline_start.set(Timestamp::now()).unwrap();
    machine.leasegate(&["uninstall"]);
    machine.restore_link();
    assert_is_uninstalled(machine);
    assert!(!watchdog.is_running());
}

#[track_caller]
fn assert_is_uninstalled(machine: &Machine) {
    assert!(!machine.kubelet_is_proxied());
    assert_eq!(machine.installed_files(), "");
    assert_eq!(machine.images(), Vec::<String>::new());
    wait_until("the pod to end", secs(90), || machine.proxy_pid().is_none());
}
