//! The port changes hands between the proxy and the host's relay, and the kubelet is not restarted for it.

use std::net::TcpListener;
use std::time::Instant;

use jiff::Timestamp;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use serde_json::Value;

use super::machine::{BREAK_BINARY, KUBELET, Machine, WATCHDOG};
use super::renewals::{LONGEST_GAP, assert_renews_through, assert_undisturbed};
use super::workers::all_stay_ready;
use crate::lab::{
    FLOATING, Fault, KUBELET_CONF, Lab, Signal, binary, children_of, secs, signal, sleep_until, wait_for, wait_until,
    words,
};

#[test]
fn upgrades_deaths_hangs_and_a_new_key_restart_no_kubelet() {
    all_stay_ready(&[
        ("upgraded", upgrades),
        ("bereft", deaths),
        ("kops", a_replaced_kubeconfig),
        ("evicted", last_resort),
    ]);
}

fn upgrades(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let kubelet = machine.kubelet_pid();
    let pod = machine.proxy_pid();
    let image = machine.images();
    assert!(machine.kubelet_is_proxied() && image[0].contains("io.cri-containerd.pinned=pinned"), "{image:?}");
    // A file that systemd has not read, such as a killed install leaves.
    machine.write("/etc/systemd/system/kubelet.service.d/20-unread.conf", "[Service]\nEnvironment=UNREAD=1\n");
    let reloads = machine.systemd.reloads() + 1;
    assert!(!machine.leasegate(&["install"]).contains("wrote"));
    assert_eq!((machine.kubelet_pid(), machine.proxy_pid(), machine.systemd.reloads()), (kubelet, pod, reloads));

    machine.run(&[
        "sh",
        "-c",
        &format!("cp \"$0\" /run/newer && echo >>/run/newer && {BREAK_BINARY} \"$0\" >/run/bad"),
        binary(),
    ]);
    assert_undisturbed(lab, &machine.name, "an upgrade", LONGEST_GAP, || {
        let outcome: Value = serde_json::from_str(&machine.run(&["/run/newer", "install", "--json"])).unwrap();
        assert_eq!((&outcome["outcome"], &outcome["standing"]["state"]), (&"installed".into(), &"protected".into()));
    });
    assert!(machine.proxy_pid() != pod && machine.images() != image && machine.images().len() == 1);

    let files = machine.installed_files();
    let image = machine.images();
    machine.sh("chmod +x /run/bad");
    assert_undisturbed(lab, &machine.name, "a bad version and its rollback", LONGEST_GAP, || {
        let error = machine.error_of(&["/run/bad", "install", "--timeout=45s"]);
        assert!(error.contains("did not start") && error.contains("the kubelet is behind it"), "{error}");
    });
    assert_eq!((machine.installed_files(), machine.images(), machine.kubelet_pid()), (files, image, kubelet));
    assert_eq!(machine.systemd.reloads(), reloads, "no unit has changed");
    let started = |pid: u32| Stat::from_file(format!("/proc/{pid}/stat")).unwrap().starttime;
    let proxy = machine.proxy_pid().unwrap();
    let watchdog = machine.systemd.process(WATCHDOG).unwrap().pid;
    assert!(started(proxy) < started(watchdog), "the relay was restarted while it was the only route");
    assert_eq!(machine.state(), "protected");
    None
}

fn deaths(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    let kubelet = machine.kubelet_pid();
    let name = &machine.name;
    let until_relayed = |event: &str, limit| {
        let began = Instant::now();
        wait_until("the relay", secs(20), || machine.metrics().contains("leasegate_route{route=\"relayed\"} 1"));
        eprintln!("{event}: relayed after {:.2?}", began.elapsed());
        assert!(began.elapsed() <= limit, "{event}: {:?}", began.elapsed());
    };

    let other_client = || {
        let line = format!(
            "kubectl --kubeconfig {KUBELET_CONF} --server https://127.0.0.1:7449 --tls-server-name kubernetes get node {name}"
        );
        machine.run(&words(&line));
    };
    other_client();

    machine.write("/run/refused", "--state-dir");
    assert_undisturbed(lab, name, "a death", LONGEST_GAP, || {
        signal(machine.proxy_pid().unwrap(), Signal::KILL);
        until_relayed("a death", secs(2));
        let relayed = Timestamp::now();
        lab.leases.wait_for_renewals(name, 2);
        let status = machine.output(&[binary(), "status", "--exit-code"]);
        let text = String::from_utf8_lossy(&status.stdout);
        assert!(text.starts_with("relayed: ") && text.contains("\nReason: the proxy is not running\nFix: "), "{text}");
        assert_eq!(status.status.code(), Some(3));
        other_client();
        let _caller = machine.connect(([127, 0, 0, 1], 7449).into()).unwrap();
        wait_until("the warning", secs(8), || {
            machine.leasegate(&["uninstall", "--dry-run"]).contains("7449 has 1 open")
        });
        assert!(!machine.metrics().contains("last_renewal"), "a series that stands still would page");
        // For longer than a renewal may be late, however soon the kubelet tries the pod again.
        sleep_until(relayed + secs(16));
        machine.sh("rm /run/refused");
        machine.wait_for_state("protected");
    });
    let report: Value = serde_json::from_str(&machine.leasegate(&["report", "--json"])).unwrap();
    assert!(report["verdict"] == "renewals_fine" && report["relayed_seconds"].as_f64() > Some(15.0), "{report:#}");
    let metrics = machine.metrics();
    let relayed =
        metrics.lines().find_map(|line| line.strip_prefix("leasegate_route_seconds_total{route=\"relayed\"} "));
    assert!(relayed.unwrap().parse::<f64>().unwrap() > 15.0, "{metrics}");

    // The first process too, so that only the host can help. The lab is allowed a second beyond the 5 s.
    let pod = machine.proxy_pid().unwrap();
    // A process that is killed with requests unread resets its connections, and the kubelet may then list again.
    assert_renews_through(lab, name, "a hang", LONGEST_GAP + secs(5), || {
        [pod, children_of(pod)[0]].into_iter().for_each(|pid| signal(pid, Signal::STOP));
        until_relayed("a hang", secs(6));
        machine.wait_for_state("protected");
    });
    assert!(machine.proxy_pid() != Some(pod) && machine.kubelet_pid() == kubelet);
    None
}

/// As under kops: the key is in the kubeconfig, which lies beside other pods' Secrets and so is mounted alone.
fn a_replaced_kubeconfig(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    const FILE: &str = "/var/lib/kubelet/kubeconfig";
    let replace = || {
        machine.write("/var/lib/kubelet/next", lab.pki().kubeconfig(&lab.pki().node(&machine.name), FLOATING));
        machine.run(&["mv", "/var/lib/kubelet/next", FILE]);
    };
    replace();
    machine.sh(&format!(
        "sed -i 's|={KUBELET_CONF}|={FILE}|' /etc/systemd/system/kubelet.service.d/10-kubeadm.conf
         sed -i 's/^rotateCertificates:.*//' /var/lib/kubelet/config.yaml
         rm /var/lib/kubelet/pki/kubelet-client-*"
    ));
    machine.leasegate(&["install"]);
    let kubelet = machine.kubelet_pid();
    let pod_is_replaced = |old| {
        wait_until("a new container", secs(90), || machine.proxy_pid().is_some_and(|new| Some(new) != old));
        machine.wait_for_state("protected");
        machine.wait_for_renewal_through_proxy();
    };

    // The kubelet goes on with the old key, which the new container finds in no file of the host's.
    assert_undisturbed(lab, &machine.name, "a new key", LONGEST_GAP, || {
        let old = machine.proxy_pid();
        replace();
        pod_is_replaced(old);
    });
    assert_eq!(machine.kubelet_pid(), kubelet);

    // The old container refuses the new key, so this kubelet has no route until the relay takes the port.
    let old = machine.proxy_pid();
    let blind_start = Timestamp::now();
    replace();
    machine.run(&["systemctl", "restart", KUBELET]);
    pod_is_replaced(old);
    assert!(machine.kubelet_is_proxied());
    Some(blind_start)
}

fn last_resort(lab: &Lab, machine: &Machine) -> Option<Timestamp> {
    machine.leasegate(&["install"]);
    machine.write("/run/refused", "--state-dir");
    let watchdog = machine.systemd.process(WATCHDOG).unwrap();
    watchdog.signal(Signal::STOP);
    signal(machine.proxy_pid().unwrap(), Signal::KILL);
    let squatter = wait_for("the port", secs(10), || machine.in_network(|| TcpListener::bind("127.0.0.1:7443")).ok());
    watchdog.signal(Signal::CONT);
    wait_until("the kubelet to be sent direct", secs(40), || !machine.kubelet_is_proxied());
    drop(squatter);
    machine.wait_for_state("direct");
    let status = machine.output(&[binary(), "status"]);
    let check = machine.output(&[binary(), "check"]);
    for output in [status, check] {
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(!output.status.success() && text.contains("another program has its port"), "{text}");
    }
    wait_until("the metrics", secs(10), || machine.metrics().contains("leasegate_route{route=\"direct\"} 1"));
    lab.leases.wait_for_renewals(&machine.name, 1);
    machine.run(&["systemctl", "restart", KUBELET]);
    assert!(!machine.kubelet_is_proxied(), "it outlasts a restart of the kubelet");

    machine.sh("rm /run/refused");
    machine.leasegate(&["install"]);
    let kubelet = machine.kubelet_pid();
    wait_until("the wipe", secs(10), || machine.output(&["rm", "-rf", "/var/lib/leasegate"]).status.success());
    lab.leases.wait_for_renewals(&machine.name, 1);
    let status = machine.output(&[binary(), "status"]).stdout;
    assert!(String::from_utf8_lossy(&status).contains("has been wiped") && machine.kubelet_pid() == kubelet);
    machine.leasegate(&["install"]);
    assert_eq!(machine.state(), "protected");
    None
}

#[test]
fn with_the_floating_address_on_a_server_that_has_lost_etcd_check_and_an_upgrade_use_the_others() {
    let lab = Lab::start(2);
    let machine = Machine::joined(&lab, "adrift");
    machine.leasegate(&["install"]);
    machine.proxy.wait_for_healthy(2);
    let sick = lab.floating_server();
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&sick));
    // The lab moves the floating address, which a balancer that checks only the port would not.
    machine.nft(&format!(
        "add chain ip routes stuck {{ type nat hook output priority -110; }}; \
         add rule ip routes stuck ip daddr {} dnat to {}",
        FLOATING.ip(),
        sick.ip
    ));
    wait_until("the proxy to give up on it", secs(120), || {
        let status = machine.proxy.status();
        let mut backends = status["backends"].as_array().unwrap().iter();
        backends.any(|it| it["address"] == FLOATING.to_string() && it["state"] == "failed")
    });

    let check: Value = serde_json::from_slice(&machine.output(&[binary(), "check", "--json"]).stdout).unwrap();
    let result = |name: String| {
        check["checks"].as_array().unwrap().iter().find(|row| row["check"] == name).unwrap()["result"].clone()
    };
    assert_eq!(result(format!("backend {FLOATING}")), "failed", "{check:#}");
    assert_eq!(result(format!("backend {}", lab.sound_servers()[0].address())), "ok", "{check:#}");
    assert!(!check.to_string().contains("no API server works"), "{check:#}");
    assert_undisturbed(&lab, "adrift", "an upgrade", LONGEST_GAP, || {
        machine.leasegate(&words("install --client-version 1.20"));
    });
}
