use jiff::Timestamp;

use super::dns;
use super::machine::{KUBELET_GROUP, Machine, is_renewal};
use crate::lab::{FLOATING, Fault, KUBELET_CONF, Lab, secs, wait_until};

#[test]
fn a_kubelet_with_no_other_route_starts_the_pod_from_cold_and_rides_out_each_fault() {
    let lab = Lab::with_relays(5);
    let machine = Machine::new(&lab, &lab.host("cold"));
    machine.nft(&format!("add rule inet faults output meta skgid {KUBELET_GROUP} drop"));

    // The pod finds the kubeconfig's server through DNS, and a configured one through /etc/hosts.
    let _dns = dns::serve(&machine, "api.lab.example", FLOATING.ip().to_string().parse().unwrap());
    let second = lab.servers()[1].clone();
    machine.sh(&format!(
        "printf '%s\\n' 'search a.example\\032b.example' 'nameserver 127.0.0.1' >/etc/resolv.conf
         echo {} second.lab.example >>/etc/hosts
         sed -i 's|^resolvConf:.*|resolvConf: /etc/resolv.conf|' /var/lib/kubelet/config.yaml
         sed -i 's|server: .*|server: https://api.lab.example:6443\\n    tls-server-name: kubernetes|' {KUBELET_CONF}",
        second.ip
    ));
    machine.leasegate(&["install", "--root", "/", "--backend", "second.lab.example:6443"]);
    machine.verify_units();
    machine.boot(&lab);

    machine.wait_for_state("protected");
    let proxy = &machine.proxy;
    assert_eq!(proxy.journal("route", Timestamp::MIN)[0]["route"], "relayed");
    proxy.wait_for_healthy(5);
    let status = proxy.status();
    assert!(status["backends"].as_array().unwrap().iter().any(|b| b["address"] == FLOATING.to_string()), "{status}");
    assert!(proxy.backend(&second)["sources"].as_array().unwrap().contains(&"configured".into()), "{status}");
    assert!(machine.images()[0].contains("io.cri-containerd.pinned=pinned"));
    let pod = machine.proxy_pid().unwrap();
    for file in ["var/lib/leasegate/kubeconfig", "var/lib/leasegate/serving.pem", "etc/kubernetes/new", "new"] {
        let refused = std::fs::File::options().create(true).append(true).open(format!("/proc/{pod}/root/{file}"));
        assert_eq!(refused.unwrap_err().kind(), std::io::ErrorKind::ReadOnlyFilesystem, "{file}");
    }

    // An edit on the host reaches the pod, even one that replaces the file.
    let third = lab.servers()[2].clone();
    machine.sh(&format!("sed -i 's/{} second/{} second/' /etc/hosts", second.ip, third.ip));
    wait_until("the new address", secs(120), || proxy.backend(&third)["sources"].to_string().contains("configured"));

    for fault in [Fault::StorageLoss, Fault::TwoOfFive, Fault::Freeze, Fault::PowerOff, Fault::Terminate] {
        proxy.wait_for_healthy(if fault == Fault::TwoOfFive { 3 } else { 2 });
        let ranking = proxy.ranking(&lab);
        let since = lab.leases.wait_until_due("cold");
        lab.strike(fault, &ranking);
        lab.leases.wait_for_renewals("cold", 2);
        let gap = lab.leases.longest_gap("cold", since);
        eprintln!("static pod, {fault}: longest gap {gap:.1?}");
        assert!(gap <= secs(15), "{fault}: {gap:?}");
        assert_ne!(proxy.active(&lab).ip, ranking[0].ip, "{fault}");
        if fault != Fault::Terminate {
            lab.heal();
        }
    }

    let since = Timestamp::now();
    lab.strike(Fault::SlowStorage, &[]);
    let is_slow_renewal = |record: &&_| is_renewal(record) && record["latency_ms"].as_f64() > Some(2000.0);
    wait_until("two slow renewals", secs(60), || {
        proxy.journal("lease", since).iter().filter(is_slow_renewal).count() >= 2
    });
    // The watchdog reads the Lease through a proxy that is in trouble.
    let records = proxy.journal("lease", since);
    assert!(records.iter().all(|record| is_renewal(record) || record["stranger"] == true), "{records:?}");
    assert_eq!((machine.proxy_pid(), machine.kubelet_is_proxied()), (Some(pod), true));
}
