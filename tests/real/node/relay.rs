//! The watchdog's relay takes the proxy's port while the proxy is away, so that the kubelet need not be restarted.

use std::net::TcpListener;
use std::thread::sleep;

use serde_json::Value;

use super::machine::{KUBELET, Machine, WATCHDOG};
use super::renewals::{LONGEST_GAP, LONGEST_GAP_WITH_HANG, assert_renews_through, assert_undisturbed};
use super::workers::{all_stay_ready, stays_ready};
use crate::lab::{FLOATING, KUBELET_CONF, Lab, Signal, binary, children_of, secs, signal, wait_for, wait_until, words};

/// Where kops keeps it. It lies beside other pods' Secrets, and so is mounted alone.
const KOPS_KUBECONFIG: &str = "/var/lib/kubelet/kubeconfig";

#[test]
fn the_relay_serves_every_client_while_the_pod_is_dead_and_the_tools_say_so() {
    stays_ready(|lab, machine| {
        machine.install(lab);
        let kubelet = machine.kubelet_pid();
        call_as_another_client(machine);

        machine.refuse_containers("--state-dir");
        assert_undisturbed(lab, &machine.name, "a death", LONGEST_GAP, || {
            signal(machine.proxy_pid().unwrap(), Signal::KILL);
            wait_for_route(machine, "relayed");
            // Long enough for `report` to call the renewals late, if it overlooked the relay.
            sleep(secs(20));
            assert_is_relayed(machine);
            machine.allow_containers();
            machine.wait_for_state("protected");
        });
        assert_eq!(machine.kubelet_pid(), kubelet);

        let report: Value = serde_json::from_str(&machine.leasegate(&["report", "--json"])).unwrap();
        assert!(report["verdict"] == "renewals_fine" && report["relayed_seconds"].as_f64() > Some(15.0), "{report:#}");
        let metrics = machine.metrics();
        let relayed =
            metrics.lines().find_map(|line| line.strip_prefix("leasegate_route_seconds_total{route=\"relayed\"} "));
        assert!(relayed.unwrap().parse::<f64>().unwrap() > 15.0, "{metrics}");
    });
}

fn assert_is_relayed(machine: &Machine) {
    let status = machine.output(&[binary(), "status", "--exit-code"]);
    let text = String::from_utf8_lossy(&status.stdout);
    assert!(text.starts_with("relayed: ") && text.contains("\nReason: the proxy is not running\nFix: "), "{text}");
    assert_eq!(status.status.code(), Some(3));

    call_as_another_client(machine);
    wait_until("uninstall to refuse for another client", secs(60), || {
        // A new connection each time, because an API server closes one that never begins its handshake.
        let _connection = machine.connect(([127, 0, 0, 1], 7449).into()).unwrap();
        sleep(secs(2));
        let refused = machine.output(&[binary(), "uninstall", "--dry-run"]);
        !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("7449 has 1 open")
    });
    let metrics = machine.metrics();
    assert!(metrics.contains("leasegate_route{"), "{metrics}");
    assert!(!metrics.contains("last_renewal"), "a renewal time that stands still would raise an alert");
}

/// Through the port that kube-proxy uses.
#[track_caller]
fn call_as_another_client(machine: &Machine) {
    let server = "--server https://127.0.0.1:7449 --tls-server-name kubernetes";
    machine.run(&words(&format!("kubectl --kubeconfig {KUBELET_CONF} {server} get node {}", machine.name)));
}

#[test]
fn the_watchdog_kills_a_pod_that_hangs_whole_and_relays_until_the_next() {
    stays_ready(|lab, machine| {
        machine.install(lab);
        let kubelet = machine.kubelet_pid();
        let supervisor = machine.proxy_pid().unwrap();

        // Otherwise the next container could take the port back before the test has seen the relay.
        machine.refuse_containers("--state-dir");
        // Relists are allowed: a process that is killed with requests unread resets its connections.
        assert_renews_through(lab, &machine.name, "a hang", LONGEST_GAP_WITH_HANG, || {
            let serving = children_of(supervisor)[0];
            signal(supervisor, Signal::STOP);
            signal(serving, Signal::STOP);
            wait_for_route(machine, "relayed");
            machine.allow_containers();
            machine.wait_for_state("protected");
        });
        assert_ne!(machine.proxy_pid(), Some(supervisor));
        assert_eq!(machine.kubelet_pid(), kubelet);
    });
}

#[test]
fn a_new_key_in_a_kubeconfig_that_is_mounted_alone_gets_a_new_container() {
    all_stay_ready(&[("running", new_key_under_a_running_kubelet), ("restarted", new_key_and_a_new_kubelet)]);
}

/// The kubelet goes on with the old key, which the new container finds in no file of the host's.
fn new_key_under_a_running_kubelet(lab: &Lab, machine: &Machine) {
    install_as_under_kops(lab, machine);
    let kubelet = machine.kubelet_pid();
    let old = machine.proxy_pid().unwrap();
    assert_undisturbed(lab, &machine.name, "a new key", LONGEST_GAP, || {
        replace_key(lab, machine);
        wait_for_new_container(machine, old);
    });
    assert_eq!(machine.kubelet_pid(), kubelet);
}

/// The old container refuses the new key, so the kubelet must not start until the relay has the port.
fn new_key_and_a_new_kubelet(lab: &Lab, machine: &Machine) {
    install_as_under_kops(lab, machine);
    let old = machine.proxy_pid().unwrap();
    // A slow watchdog makes the moment long enough for a kubelet to start in it.
    let watchdog = machine.systemd.process(WATCHDOG).unwrap();
    watchdog.signal(Signal::STOP);
    replace_key(lab, machine);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            sleep(secs(4));
            watchdog.signal(Signal::CONT);
        });
        machine.run(&["systemctl", "restart", KUBELET]);
        let node =
            format!("kubectl --kubeconfig /var/lib/leasegate/kubeconfig get --raw /api/v1/nodes/{}", machine.name);
        machine.run(&words(&node));
    });
    wait_for_new_container(machine, old);
    assert!(machine.kubelet_is_proxied());
}

/// The key is inside the kubeconfig, and the kubelet does not rotate it.
fn install_as_under_kops(lab: &Lab, machine: &Machine) {
    replace_key(lab, machine);
    machine.sh(&format!(
        "sed -i 's|={KUBELET_CONF}|={KOPS_KUBECONFIG}|' /etc/systemd/system/kubelet.service.d/10-kubeadm.conf
         sed -i 's/^rotateCertificates:.*//' /var/lib/kubelet/config.yaml
         rm /var/lib/kubelet/pki/kubelet-client-*
         systemctl daemon-reload; systemctl restart kubelet.service"
    ));
    machine.install(lab);
}

fn replace_key(lab: &Lab, machine: &Machine) {
    machine.write("/var/lib/kubelet/next", lab.pki().kubeconfig(&lab.pki().node(&machine.name), FLOATING));
    machine.run(&["mv", "/var/lib/kubelet/next", KOPS_KUBECONFIG]);
}

fn wait_for_new_container(machine: &Machine, old: u32) {
    wait_until("a new container", secs(90), || machine.proxy_pid().is_some_and(|new| new != old));
    machine.wait_for_state("protected");
    machine.wait_for_renewal_through_proxy();
}

#[test]
fn the_kubelet_is_sent_direct_when_another_program_takes_the_port_until_the_next_install() {
    stays_ready(|lab, machine| {
        machine.install(lab);
        machine.refuse_containers("--state-dir");
        // The watchdog is paused, so that the test gets the port before the relay does.
        let watchdog = machine.systemd.process(WATCHDOG).unwrap();
        watchdog.signal(Signal::STOP);
        signal(machine.proxy_pid().unwrap(), Signal::KILL);
        let holder = wait_for("the port", secs(10), || machine.in_network(|| TcpListener::bind("127.0.0.1:7443")).ok());
        watchdog.signal(Signal::CONT);
        wait_until("the kubelet to be sent direct", secs(60), || !machine.kubelet_is_proxied());
        drop(holder);

        machine.wait_for_state("direct");
        for command in ["status", "check"] {
            let output = machine.output(&[binary(), command]);
            let text = String::from_utf8_lossy(&output.stdout);
            assert!(!output.status.success() && text.contains("another program has its port"), "{text}");
        }
        wait_for_route(machine, "direct");
        lab.leases.wait_for_renewals(&machine.name, 1);
        machine.run(&["systemctl", "restart", KUBELET]);
        assert!(!machine.kubelet_is_proxied(), "a restart put the kubelet back behind the proxy");

        machine.allow_containers();
        machine.leasegate(&["install"]);
        assert!(machine.kubelet_is_proxied());
    });
}

#[test]
fn a_wiped_state_directory_restarts_no_kubelet_and_install_repairs_it() {
    stays_ready(|lab, machine| {
        machine.install(lab);
        let kubelet = machine.kubelet_pid();
        // `rm` fails if the proxy writes a file in the meantime.
        wait_until("the wipe", secs(10), || machine.output(&["rm", "-rf", "/var/lib/leasegate"]).status.success());
        lab.leases.wait_for_renewals(&machine.name, 1);
        let status = String::from_utf8(machine.output(&[binary(), "status"]).stdout).unwrap();
        assert!(status.contains("has been wiped"), "{status}");
        assert_eq!(machine.kubelet_pid(), kubelet);

        machine.leasegate(&["install"]);
        assert_eq!(machine.state(), "protected");
    });
}

#[track_caller]
fn wait_for_route(machine: &Machine, route: &str) {
    let sample = format!("leasegate_route{{route=\"{route}\"}} 1");
    wait_until(&sample, secs(60), || machine.metrics().contains(&sample));
}
