//! Servers that half work, and faults that small requests do not show.

use std::slice::from_ref;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::lab::*;

const RELAY: &str = "127.0.0.1:7449";
const KUBELET_PACE: Duration = secs(10);

/// A client behind a proxy, with one watch and a kubelet's renewals.
fn proxied_client(lab: &Lab, node: &Node, flags: &[&str]) -> (Proxy, Client) {
    let proxy = node.start_proxy(flags);
    proxy.wait_for_healthy(lab.servers().len());
    let mut client = Client::start(node, &node.name, &["--kubeconfig", &proxy.kubeconfig()]);
    client.keep_watching(1);
    client.keep_renewing(KUBELET_PACE);
    (proxy, client)
}

fn use_jumbo_frames(host: &Host) {
    let port = format!("port{}", host.ip.octets()[3]);
    host.sh(&format!("ip link set eth0 mtu 9001 && nsenter --target=1 --net ip link set {port} mtu 9001"));
}

#[test]
fn a_server_whose_path_drops_full_size_packets_is_left_until_they_pass_again() {
    let lab = Lab::start(2);
    // A server writes each object by itself, so smaller ones would fill no packet on so quick a link.
    let list = lab.repeated_list("listed", 2, 30_000);
    let node = lab.node("worker");
    use_jumbo_frames(&node);
    for server in lab.servers() {
        use_jumbo_frames(&server);
    }
    let (proxy, client) = proxied_client(&lab, &node, &[]);
    let victim = proxy.active(&lab);
    client.download(&list.path);
    node.nft(&format!("add rule inet faults input ip saddr {} meta length > 8950 drop", victim.ip));
    // By its end the proxy has tested the path once, and must not have been fooled.
    let tally = list.repeat(&client, Instant::now() + secs(45));
    let backend = proxy.backend(&victim);
    eprintln!(
        "{} lists, at most {:.1} s apart, failed: {:?}; {backend}",
        tally.times.len(),
        tally.longest_gap,
        tally.failures
    );
    assert!((2.0..15.0).contains(&tally.longest_gap) && tally.failures.len() <= 1);
    assert_eq!((&backend["state"], &backend["cause"]), (&json!("degraded"), &json!("unfinished")));
    assert!(backend["reason"].as_str().unwrap().contains("MTU"));
    node.restore_link();
    wait_until("the server to be taken back", secs(120), || proxy.backend(&victim)["state"] == "healthy");
}

#[test]
fn when_all_are_down_and_the_kubeconfigs_server_refuses_a_call_fails_at_once() {
    let lab = Lab::start(2);
    let (proxy, client) = proxied_client(&lab, &lab.node("worker"), &[]);
    let [refusing, silent] = &lab.servers()[..] else { unreachable!() };
    lab.strike(Fault::PowerOff, from_ref(silent));
    refusing.process().kill();
    wait_until("every backend to fail", secs(90), || {
        proxy.status()["backends"].as_array().unwrap().iter().all(|backend| backend["state"] == "failed")
    });
    for (method, body) in [("GET", Value::Null), ("POST", json!({"metadata": {"name": "mirror"}}))] {
        let began = Instant::now();
        let error = client.call(method, "/api/v1/namespaces/default/pods", &body).unwrap_err().to_string();
        eprintln!("{method} failed after {:.2?}: {error}", began.elapsed());
        // A wait for the silent server would last 30 s.
        assert!(began.elapsed() < secs(5) && error.contains("503"));
    }
}

#[test]
fn a_server_that_loses_an_etcd_that_is_slow_for_all_loses_its_watches() {
    let lab = Lab::with_relays(2);
    let (proxy, client) = proxied_client(&lab, &lab.node("worker"), &[]);
    lab.strike(Fault::SlowStorage, &[]);
    wait_until("the proxy to notice", secs(60), || proxy.status()["load_budget"]["state"] == "all_slow");
    sleep(2 * KUBELET_PACE);
    assert_eq!(client.experience().watches_ended, 0);
    let victim = lab.servers().into_iter().find(|server| proxy.watches_on(&lab, server) > 0).unwrap();
    lab.strike(Fault::StorageLoss, from_ref(&victim));
    let struck = Instant::now();
    wait_until("the watch to move", secs(30), || client.experience().watches_ended > 0);
    eprintln!("the watch moved after {:.1?}", struck.elapsed());
}

#[test]
fn a_server_that_serves_only_reads_is_left_when_its_cache_stalls() {
    let lab = Lab::with_relays(2);
    let node = lab.node("worker");
    let (proxy, client) = proxied_client(&lab, &node, &[]);
    let victim = proxy.active(&lab);
    // A drain leaves the watch where a restart would.
    let order = |verb| node.run(&[binary(), verb, &victim.address().to_string(), "--state-dir", &proxy.state_dir]);
    order("drain");
    wait_until("the watch to move", secs(30), || client.experience().watches_ended > 0);
    order("undrain");
    wait_until("requests to return", secs(90), || proxy.active(&lab).ip == victim.ip);
    assert_eq!(proxy.watches_on(&lab, &victim), 0);
    lab.strike(Fault::WatchStall, from_ref(&victim));
    let service = json!({"metadata": {"name": "new"}, "spec": {"ports": [{"port": 80}]}});
    assert_eq!(lab.api().send("POST", "/api/v1/namespaces/default/services", &service).status, 201);
    let cached = "/api/v1/namespaces/default/services/new?resourceVersion=0";
    assert_eq!(victim.api().get(cached).status, 404, "the fault missed");
    wait_until("a fresh read", secs(30), || client.call("GET", cached, &Value::Null).is_ok());
}

#[test]
fn a_drain_or_a_stall_of_etcd_breaks_no_write_on_the_relays_port() {
    let lab = Lab::start(2);
    lab.allow_writes();
    let write = lab.repeated_slow_write_of(secs(3));
    let _ticking = tick(&lab.servers()[0]);
    for fault in [Some(Fault::StorageLoss), None] {
        let node = lab.node(if fault.is_some() { "stalled" } else { "drained" });
        let (proxy, mut renewer) = proxied_client(&lab, &node, &["--relay-listen", RELAY]);
        // At this pace the proxy notices even a brief stall.
        renewer.keep_renewing(Duration::from_millis(200));
        let victim = proxy.active(&lab);
        let server = format!("--server=https://{RELAY}");
        let flags = ["--kubeconfig", KUBELET_CONF, &server, "--tls-server-name=kubernetes.default.svc"];
        let mut relayed = Client::start(&node, &node.name, &flags);
        relayed.keep_watching(1);
        let end = Instant::now() + secs(20);
        let failures: Vec<_> = thread::scope(|scope| {
            let start_writer = |_| {
                sleep(Duration::from_millis(700));
                scope.spawn(|| write.repeat(&relayed, end).failures)
            };
            let writers: Vec<_> = (0..4).map(start_writer).collect();
            if let Some(fault) = fault {
                lab.strike(fault, from_ref(&victim));
                sleep(Duration::from_millis(2500));
                lab.heal();
            } else {
                node.run(&[binary(), "drain", &victim.address().to_string(), "--state-dir", &proxy.state_dir]);
            }
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        });
        assert_eq!(failures, Vec::<String>::new(), "{fault:?}");
        wait_until("the caller to leave once it no longer waits", secs(60), || {
            fault.is_some() || relayed.experience().watches_ended > 0
        });
    }
}
