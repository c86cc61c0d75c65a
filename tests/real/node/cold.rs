//! A host that boots with leasegate installed, and whose kubelet can reach no API server by itself.

use std::fs::File;
use std::io::ErrorKind;

use jiff::Timestamp;

use super::dns;
use super::machine::{KUBELET_GROUP, Machine, is_renewal};
use super::readiness::ReadinessLog;
use super::renewals::{LONGEST_GAP, assert_undisturbed};
use crate::lab::{FLOATING, Fault, KUBELET_CONF, Lab, Server, secs, wait_until};

const NODE: &str = "cold";
/// A kubelet with no pods that need a Secret or a ConfigMap holds at least this many.
const KUBELET_WATCHES: u64 = 5;

#[test]
fn a_kubelet_starts_the_pod_from_cold_and_rides_out_a_power_off() {
    rides_out(Fault::PowerOff);
}

#[test]
fn a_kubelet_starts_the_pod_from_cold_and_rides_out_a_storage_loss() {
    rides_out(Fault::StorageLoss);
}

/// Strikes the server in use.
fn rides_out(fault: Fault) {
    let lab = Lab::start(2);
    let machine = isolated_machine(&lab);
    install_and_boot(&lab, &machine, &[]);
    let proxy = &machine.proxy;
    let processes = || (machine.proxy_pid().unwrap(), machine.kubelet_pid());
    let before = processes();
    let watches_on = |servers: &[Server]| servers.iter().map(|server| proxy.watches_on(&lab, server)).sum::<u64>();
    wait_until("the watches to leave the relay", secs(60), || watches_on(&lab.servers()) >= KUBELET_WATCHES);

    let mut readiness = None;
    assert_undisturbed(&lab, NODE, &fault.to_string(), LONGEST_GAP, || {
        let victims = lab.strike(fault, &[proxy.active(&lab)]);
        readiness = Some(ReadinessLog::observe(lab.api(), &[NODE]));
        wait_until("requests and watches to leave the victim", secs(60), || {
            proxy.active(&lab).ip != victims[0].ip
                && watches_on(&victims) == 0
                && watches_on(&lab.sound_servers()) >= KUBELET_WATCHES
        });
    });
    readiness.unwrap().assert_always_ready();
    assert_eq!(processes(), before);
    assert_eq!(machine.state(), "protected");
}

#[test]
fn the_watchdog_does_not_blame_the_pod_for_slow_storage() {
    let lab = Lab::with_relays(2);
    let machine = isolated_machine(&lab);
    install_and_boot(&lab, &machine, &[]);
    machine.wait_for_renewal_through_proxy();
    let pod = machine.proxy_pid().unwrap();

    let since = lab.leases.wait_until_due(NODE);
    lab.strike(Fault::SlowStorage, &[]);
    wait_until("two slow renewals", secs(60), || {
        let records = machine.proxy.journal("lease", since).into_iter();
        records.filter(|record| is_renewal(record) && record["latency_ms"].as_f64() > Some(2000.0)).count() >= 2
    });
    // The stranger is the watchdog, which reads the Lease through a proxy that it doubts.
    let records = machine.proxy.journal("lease", since);
    assert!(records.iter().all(|record| is_renewal(record) || record["stranger"] == true), "{records:?}");
    assert_eq!(machine.proxy_pid(), Some(pod));
    assert!(machine.kubelet_is_proxied());
}

#[test]
fn the_pod_takes_over_from_the_relay_and_can_write_neither_its_image_nor_the_hosts_credentials() {
    let lab = Lab::start(1);
    let machine = isolated_machine(&lab);
    // The pod would otherwise race the relay for the port.
    machine.refuse_containers("--state-dir");
    machine.leasegate(&["install", "--root", "/"]);
    machine.verify_units();
    machine.boot(&lab);
    machine.allow_containers();
    machine.wait_for_state("protected");
    assert_eq!(machine.proxy.journal("route", Timestamp::MIN)[0]["route"], "relayed");
    assert!(machine.images()[0].contains("io.cri-containerd.pinned=pinned"));

    let pod = machine.proxy_pid().unwrap();
    for file in ["var/lib/leasegate/kubeconfig", "var/lib/leasegate/serving.pem", "etc/kubernetes/new", "new"] {
        let refused = File::options().create(true).append(true).open(format!("/proc/{pod}/root/{file}"));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem, "{file}");
    }
}

#[test]
fn the_pod_resolves_names_as_the_host_does_and_follows_an_edit_of_etc_hosts() {
    let lab = Lab::start(2);
    let machine = isolated_machine(&lab);
    let servers = lab.servers();
    // The kubeconfig's server is known to DNS, and a configured one to /etc/hosts.
    let _dns = dns::serve(&machine, "api.lab.example", FLOATING.ip().to_string().parse().unwrap());
    machine.sh(&format!(
        "printf '%s\\n' 'search a.example\\032b.example' 'nameserver 127.0.0.1' >/etc/resolv.conf
         echo {} named.lab.example >>/etc/hosts
         sed -i 's|^resolvConf:.*|resolvConf: /etc/resolv.conf|' /var/lib/kubelet/config.yaml
         sed -i 's|server: .*|server: https://api.lab.example:6443\\n    tls-server-name: kubernetes|' {KUBELET_CONF}",
        servers[1].ip
    ));
    install_and_boot(&lab, &machine, &["--backend", "named.lab.example:6443"]);

    let is_configured = |server: &Server| machine.proxy.backend(server)["sources"].to_string().contains("configured");
    wait_until("both names to be resolved", secs(60), || {
        let backends = machine.proxy.status()["backends"].take();
        backends.as_array().unwrap().iter().any(|backend| backend["address"] == FLOATING.to_string())
            && is_configured(&servers[1])
    });
    assert!(!is_configured(&servers[0]));

    // sed replaces the file, which a mount of the file alone would not show.
    machine.sh(&format!("sed -i 's/{} named/{} named/' /etc/hosts", servers[1].ip, servers[0].ip));
    wait_until("the new address", secs(120), || is_configured(&servers[0]));
}

/// Its kubelet can reach only the loopback.
fn isolated_machine(lab: &Lab) -> Machine {
    let machine = Machine::new(lab, &lab.host(NODE));
    machine.nft(&format!("add rule inet faults output meta skgid {KUBELET_GROUP} drop"));
    machine
}

fn install_and_boot(lab: &Lab, machine: &Machine, flags: &[&str]) {
    machine.leasegate(&[&["install", "--root", "/"], flags].concat());
    machine.boot(lab);
    lab.wait_until_settled(machine);
    machine.wait_for_state("protected");
    machine.wait_for_healthy_servers(lab);
}
