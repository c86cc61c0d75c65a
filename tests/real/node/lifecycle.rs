//! Getting in, staying up and getting out, on workers that a real node controller judges.

use std::time::Instant;

use jiff::Timestamp;

use super::machine::{KUBELET_GROUP, Machine, WATCHDOG};
use super::workers::all_stay_ready;
use crate::lab::{Lab, Signal, binary, children_of, secs, signal, wait_for, wait_until, words};

#[test]
fn kills_failed_installs_and_uninstalls_never_make_a_node_not_ready() {
    all_stay_ready(&[("killed", kills), ("with-unit", failures_and_the_unit)]);
}

fn kills(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let name = &machine.name;
    let pod = machine.proxy_pid().unwrap();
    let kubelet = machine.kubelet_pid();
    let mut api = machine.proxy.api(Some(&machine.identity));
    api.patience = secs(10);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}");
    let outage = |which| {
        let serving = children_of(pod)[0];
        let began = Instant::now();
        signal(serving, which);
        wait_until("service", secs(20), || {
            api.try_get(&lease).is_ok_and(|reply| reply.status == 200) && children_of(pod) != [serving]
        });
        began.elapsed()
    };

    let since = lab.leases.wait_until_due(name);
    let slowest = (0..10).map(|_| outage(Signal::KILL)).max().unwrap();
    lab.leases.wait_for_renewals(name, 1);
    let gap = lab.leases.longest_gap(name, since);
    eprintln!("ten kills: service back within {slowest:.2?}, longest gap {gap:.1?}");
    assert!(slowest <= secs(1) && gap <= secs(12), "{slowest:?}, {gap:?}");

    let since = lab.leases.wait_until_due(name);
    let stopped = outage(Signal::STOP);
    lab.leases.wait_for_renewals(name, 1);
    let gap = lab.leases.longest_gap(name, since);
    eprintln!("a stop: service back in {stopped:.2?}, longest gap {gap:.1?}");
    assert!(stopped <= secs(5) && gap <= secs(16), "{stopped:?}, {gap:?}");
    assert_eq!((machine.proxy_pid(), machine.kubelet_pid()), (Some(pod), kubelet));
    assert_eq!(machine.proxy.status()["restarts"], 11);

    machine.black_out();
    let blind_start = Timestamp::now();
    machine.leasegate(&["uninstall"]);
    machine.restore_link();
    assert_is_gone(machine);
    Some(blind_start)
}

fn failures_and_the_unit(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    // The proxy answers everyone but the kubelet.
    machine.nft(&format!("insert rule inet faults output meta skgid {KUBELET_GROUP} tcp dport 7443 drop"));
    let error = machine.error_of(&[binary(), "install"]);
    assert!(error.contains("no renewal passed") && error.contains("Everything was undone"), "{error}");
    assert_is_gone(machine);
    assert!(!machine.path("/var/lib/leasegate").exists());
    machine.restore_link();
    lab.leases.wait_for_renewals(&machine.name, 1);

    let _squatter = machine.in_network(|| std::net::TcpListener::bind("127.0.0.1:7449")).unwrap();
    assert!(machine.leasegate(&["install", "--systemd"]).contains("other clients get no relay"));
    machine.verify_units();
    let exposure = machine
        .output(&words("systemd-analyze security --offline=yes --threshold=25 /etc/systemd/system/leasegate.service"));
    assert!(exposure.status.success(), "{}", String::from_utf8_lossy(&exposure.stdout));
    assert!(machine.kubelet_is_proxied() && machine.proxy_pid().is_none());

    // With no API server to be reached, the proxy is alive all the same. Then there is no proxy either.
    machine.black_out();
    let watchdog = machine.systemd.process(WATCHDOG).unwrap();
    let livez = wait_for("/livez", secs(5), || machine.http_get(([127, 0, 0, 1], 7444).into(), "/livez").ok());
    assert_eq!(livez.status, 200);
    machine.run(&["systemctl", "stop", "leasegate.service"]);
    let blind_start = Timestamp::now();
    machine.leasegate(&["uninstall"]);
    machine.restore_link();
    assert_is_gone(machine);
    assert!(!watchdog.is_running());
    Some(blind_start)
}

#[track_caller]
fn assert_is_gone(machine: &Machine) {
    assert!(!machine.kubelet_is_proxied());
    assert_eq!((machine.installed_files(), machine.images()), (String::new(), Vec::new()));
    wait_until("the pod to end", secs(60), || machine.proxy_pid().is_none());
}
