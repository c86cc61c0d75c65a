//! The watchdog's relay while an API server has failed.

use jiff::Timestamp;

use super::machine::{KUBELET, KUBELET_GROUP, Machine};
use super::renewals::{LONGEST_GAP_WITH_HANG, assert_renews_through};
use crate::lab::{FLOATING, Fault, KUBELET_CONF, Lab, Signal, binary, secs, wait_until, words};

const PROXY: &str = "leasegate.service";

#[test]
fn a_proxy_that_has_died_again_and_again_gets_the_port_when_the_relays_server_loses_etcd() {
    let lab = Lab::start(2);
    let machine = Machine::joined(&lab, "worker");
    let sick = lab.floating_server();
    machine.pin_floating_address(&sick);
    machine.leasegate(&["install", "--systemd"]);
    machine.wait_for_healthy_servers(&lab);
    for hold_down in [10, 20, 40, 80] {
        machine.wait_for_state("protected");
        machine.systemd.process(PROXY).unwrap().signal(Signal::KILL);
        let reason = format!("once it has worked for {hold_down} s");
        wait_until(&reason, secs(30), || {
            String::from_utf8_lossy(&machine.output(&[binary(), "status"]).stdout).contains(&reason)
        });
    }

    assert_renews_through(&lab, "worker", "a storage loss under the relay", LONGEST_GAP_WITH_HANG, || {
        lab.strike(Fault::StorageLoss, std::slice::from_ref(&sick));
        machine.wait_for_state("protected");
    });
}

#[test]
fn a_kubelet_that_names_one_servers_address_is_relayed_to_no_other() {
    let lab = Lab::start(2);
    let own = lab.servers()[0].clone();
    let machine = Machine::new(&lab, &lab.host("worker"));
    machine.write(KUBELET_CONF, machine.read(KUBELET_CONF).replace(&FLOATING.to_string(), &own.address().to_string()));
    machine.boot(&lab);
    machine.leasegate(&["install", "--systemd"]);
    machine.wait_for_healthy_servers(&lab);

    lab.strike(Fault::StorageLoss, std::slice::from_ref(&own));
    wait_until("the proxy to leave it", secs(60), || machine.proxy.backend(&own)["state"] == "failed");
    lab.leases.wait_for_renewals("worker", 1);
    machine.run(&["systemctl", "stop", PROXY]);
    machine.wait_for_state("relayed");
    // Every server holds the name that the node's other clients verify.
    let server = "--server https://127.0.0.1:7449 --tls-server-name kubernetes --request-timeout 10s";
    machine.run(&words(&format!("kubectl --kubeconfig {KUBELET_CONF} {server} get node worker")));

    lab.heal();
    let healed = Timestamp::now();
    lab.leases.wait_for_renewals("worker", 1);
    assert!(healed.duration_until(Timestamp::now()).unsigned_abs() < LONGEST_GAP_WITH_HANG);
    assert!(!machine.systemd.process(KUBELET).unwrap().log().contains("x509: certificate is valid for"));
}

#[test]
fn the_report_knows_the_gap_of_a_node_that_was_relayed() {
    let lab = Lab::start(1);
    let machine = Machine::joined(&lab, "worker");
    machine.leasegate(&["install", "--systemd"]);
    machine.wait_for_renewal_through_proxy();
    machine.run(&["systemctl", "stop", PROXY]);
    machine.wait_for_state("relayed");
    lab.leases.wait_for_renewals("worker", 1);
    let since = Timestamp::now();
    machine.nft(&format!(
        "add table inet mute; add chain inet mute out {{ type filter hook output priority -1; }}; \
         add rule inet mute out meta skgid {KUBELET_GROUP} tcp dport 7443 reject with tcp reset"
    ));
    std::thread::sleep(secs(35));
    machine.nft("delete table inet mute");
    lab.leases.wait_for_renewals("worker", 3);

    let real = lab.leases.longest_gap("worker", since).as_secs_f64();
    eprint!("A gap of {real:.1} s:\n{}", machine.leasegate(&["report"]));
    let report: serde_json::Value = serde_json::from_str(&machine.leasegate(&["report", "--json"])).unwrap();
    let reported = report["longest_gaps"][0]["seconds"].as_f64().unwrap();
    assert!((reported - real).abs() < 2.0 && report["verdict"] == "renewals_late", "{real}: {report:#}");
}
