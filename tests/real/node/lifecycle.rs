//! Getting in, staying up and getting out, on workers that a real node controller judges.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::Value;

use super::machine::{KUBELET, KUBELET_GROUP, Machine};
use crate::lab::{Background, LEASEGATE, Lab, Release, Signal, children_of, secs, signal, wait_for, wait_until, words};

const WATCHDOG: &str = "leasegate-watchdog.service";

/// Returns when it restarted the kubelet with no API server in reach, if it did.
type Scenario = fn(&Lab, &Machine) -> Option<Timestamp>;

#[test]
fn kills_upgrades_fall_backs_and_uninstalls_never_make_a_node_not_ready() {
    let lab = Lab::start(2);
    let kubeconfig = lab.kubeconfig("system:kube-controller-manager", "", lab.servers()[0].address());
    let flags = "--controllers=nodelifecycle --leader-elect=false";
    let controller = lab.start_controller_manager(&lab.desk, &kubeconfig, &words(flags));
    let scenarios: [(&str, Scenario); 4] =
        [("killed", kills), ("upgraded", upgrades), ("abandoned", fall_backs), ("with-unit", failures_and_the_unit)];
    thread::scope(|scope| {
        for (name, scenario) in scenarios {
            let lab = &lab;
            scope.spawn(move || stays_ready(lab, name, scenario));
        }
    });
    assert!(controller.is_running() && controller.log().contains("Sending events to api server"));
}

fn stays_ready(lab: &Lab, name: &'static str, scenario: Scenario) {
    let machine = Machine::joined(lab, name);
    let (since, api, lapses) = (Timestamp::now(), lab.api(), Arc::new(Mutex::new(Vec::new())));
    let noted = lapses.clone();
    let _observer = Background::every(secs(1), move || {
        let node = api.get(&format!("/api/v1/nodes/{name}")).json();
        let conditions = node["status"]["conditions"].as_array().unwrap().iter();
        noted.lock().unwrap().extend(conditions.filter(|c| c["type"] == "Ready" && c["status"] != "True").cloned());
    });
    let blind_start = scenario(lab, &machine);
    lab.leases.wait_for_renewals(name, 1);
    let gap = lab.leases.longest_gap(name, since);
    eprintln!("{name}: longest gap {gap:.1?} in {:.0?}", since.duration_until(Timestamp::now()).unsigned_abs());
    assert!(gap < Release::under_test().node_grace(), "{name}: {gap:?}");
    // Any kubelet that starts so may post this about itself, if it reaches the API for its Node before its CSINode.
    let is_kubelets_own = |lapse: &Value| {
        let began: Timestamp = lapse["lastTransitionTime"].as_str().unwrap().parse().unwrap();
        lapse["message"] == "CSINode is not yet initialized"
            && blind_start.is_some_and(|start| began.as_second() >= start.as_second())
    };
    assert!(lapses.lock().unwrap().iter().all(is_kubelets_own), "{name}: {lapses:?}");
}

fn kills(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let (name, pod, kubelet) = (&machine.name, machine.pod().unwrap(), machine.kubelet_pid());
    let mut api = machine.proxy.api(Some(&machine.identity));
    api.patience = secs(10);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}");
    let outage = |which| {
        let (serving, began) = (children_of(pod)[0], Instant::now());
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
    assert_eq!((machine.pod(), machine.kubelet_pid()), (Some(pod), kubelet));
    assert_eq!(machine.proxy.status()["restarts"], 11);

    // With the first process frozen as well, it falls to the liveness probe.
    let serving = children_of(pod)[0];
    [pod, serving].into_iter().for_each(|pid| signal(pid, Signal::STOP));
    wait_until("a new container", secs(60), || machine.pod().is_some_and(|new| new != pod));

    lab.leases.wait_for_renewals(name, 1);
    machine.black_out();
    let blind_start = Timestamp::now();
    machine.leasegate(&["uninstall"]);
    machine.restore_link();
    assert_is_gone(machine);
    Some(blind_start)
}

fn upgrades(_: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let (kubelet, pod, image) = (machine.kubelet_pid(), machine.pod(), machine.images());
    assert!(machine.kubelet_is_proxied() && image[0].contains("io.cri-containerd.pinned=pinned"), "{image:?}");
    assert!(!machine.leasegate(&["install"]).contains("wrote"));
    assert_eq!((machine.kubelet_pid(), machine.pod()), (kubelet, pod));

    machine.run(&["sh", "-c", "cp \"$0\" /run/newer && echo >>/run/newer", LEASEGATE]);
    machine.run(&["/run/newer", "install"]);
    assert!(machine.pod() != pod && machine.images() != image && machine.images().len() == 1);
    assert!(machine.kubelet_is_proxied());

    // The next version's container never starts.
    let (files, image) = (machine.installed_files(), machine.images());
    machine.write("/run/refused", "--metrics-listen=127.0.0.1:7555");
    let error = machine.error_of(&[LEASEGATE, "install", "--metrics-listen=127.0.0.1:7555", "--timeout=40s"]);
    assert!(error.contains("did not start") && error.contains("the kubelet is behind it"), "{error}");
    assert_eq!((machine.installed_files(), machine.images(), machine.kubelet_is_proxied()), (files, image, true));

    machine.leasegate(&["uninstall"]);
    assert_is_gone(machine);
    None
}

fn fall_backs(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    let falls_back = |cause: &str| {
        let watchdog = machine.systemd.process(WATCHDOG).unwrap();
        wait_until("the fall-back", secs(40), || !machine.kubelet_is_proxied());
        wait_until("the watchdog to be listed as failed", secs(20), || machine.systemd.state(WATCHDOG) == "failed");
        assert!(watchdog.log().lines().any(|line| line.contains("FALLING BACK") && line.contains(cause)), "{cause}");
        assert!(machine.leasegate(&["check"]).contains("FELL BACK"));
        let status = machine.error_of(&[LEASEGATE, "status"]);
        assert!(status.contains("FELL BACK") && status.contains(cause), "{status}");
    };
    machine.leasegate(&["install"]);
    machine.write("/run/refused", "--state-dir");
    lab.leases.wait_until_due(&machine.name);
    signal(machine.pod().unwrap(), Signal::KILL);
    falls_back("no TLS handshake");
    lab.leases.wait_for_renewals(&machine.name, 1);
    machine.run(&["systemctl", "restart", KUBELET]);
    assert!(!machine.kubelet_is_proxied(), "a fall-back outlasts a restart of the kubelet");

    machine.sh("rm /run/refused");
    machine.leasegate(&["install"]);
    assert!(machine.kubelet_is_proxied());
    wait_until("the wipe", secs(10), || machine.output(&["rm", "-rf", "/var/lib/leasegate"]).status.success());
    falls_back("/var/lib/leasegate");
    lab.leases.wait_for_renewals(&machine.name, 2);
    machine.leasegate(&["install"]);
    assert!(machine.kubelet_is_proxied());
    None
}

fn failures_and_the_unit(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    // The proxy answers everyone but the kubelet.
    machine.nft(&format!("insert rule inet faults output meta skgid {KUBELET_GROUP} tcp dport 7443 drop"));
    let error = machine.error_of(&[LEASEGATE, "install"]);
    assert!(error.contains("no renewal passed") && error.contains("Everything was undone"), "{error}");
    assert_is_gone(machine);
    assert!(!machine.path("/var/lib/leasegate").exists());
    machine.restore_link();
    lab.leases.wait_for_renewals(&machine.name, 1);

    machine.leasegate(&["install", "--systemd"]);
    machine.verify_units();
    assert!(machine.kubelet_is_proxied() && machine.pod().is_none());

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
    wait_until("the pod to end", secs(60), || machine.pod().is_none());
}
