//! Bad networks between a node and sound servers. Each fault strikes a direct client and a proxied one on the same host.

mod links;

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;

use self::links::{MARGIN_SECONDS, PACE};
use crate::lab::{Client, Lab, Link, Node, Proxy, Server, Shape, Signal, secs, signal, tick, wait_until};

const FAULT_DURATION: Duration = secs(20);
/// A proxy that oscillated would change its server at most of its 40 renewals. A change by itself harms no request.
const MOST_SWITCHES: usize = 12;

struct Clients {
    node: Node,
    link: Link,
    proxy: Proxy,
    /// Where both clients start.
    server: Server,
    direct: Client,
    proxied: Client,
}

/// After `fault` the proxy must not be stuck, have oscillated, or have served its client worse than a direct connection.
fn assert_no_worse_than_direct(fault: impl FnOnce(&Clients)) {
    let lab = Lab::start(2);
    let _ticking = tick(&lab.servers()[0]);
    let clients = Clients::start(&lab, "worker");
    let since = Timestamp::now();
    clients.direct.reset();
    clients.proxied.reset();
    fault(&clients);
    let renewals = clients.proxied.experience().renewals;
    wait_until("renewals and events after the fault", secs(30), || {
        let now = clients.proxied.experience();
        now.renewals > renewals + 3 && now.silent < 1.0
    });

    let direct = clients.direct.experience();
    let proxied = clients.proxied.experience();
    let switches = clients.proxy.journal("active", since).len();
    let summary = format!("{switches} switches\n  proxied {proxied:.2?}\n  direct {direct:.2?}");
    eprintln!("{summary}");
    assert!(proxied.worst_delay <= direct.worst_delay + MARGIN_SECONDS, "{summary}");
    assert!(proxied.relists <= direct.relists, "{summary}");
    assert!(switches <= MOST_SWITCHES, "{summary}");
    assert_eq!(clients.proxy.status()["restarts"], 0, "{summary}");
}

impl Clients {
    fn start(lab: &Lab, name: &str) -> Clients {
        let node = lab.node(name);
        let link = Link::insert(&node, Shape::CLEAN);
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(lab.servers().len());
        let server = proxy.active(lab);
        let twin = format!("{name}-direct");
        let kubeconfig = lab.kubeconfig(&format!("system:node:{twin}"), "system:nodes", server.address());
        let [direct, proxied] = [(&*twin, kubeconfig), (name, proxy.kubeconfig())].map(|(name, kubeconfig)| {
            let mut client = Client::start(&node, name, &["--kubeconfig", &kubeconfig]);
            client.keep_watching(1);
            client.keep_renewing(PACE);
            client
        });
        Clients { node, link, proxy, server, direct, proxied }
    }
}

/// No server is to blame when the node's own link goes, so the client must notice nothing but the wait.
#[test]
fn a_flapping_link_ends_no_watch_and_fails_no_renewal() {
    assert_no_worse_than_direct(|Clients { node, proxied, .. }| {
        flap(node, || node.black_out());
        let experience = proxied.experience();
        assert_eq!((experience.watches_ended, experience.failures), (0, 0), "{experience:.2?}");
    });
}

#[test]
fn a_flapping_route_to_one_server_is_no_worse_than_direct() {
    assert_no_worse_than_direct(|Clients { node, server, .. }| flap(node, || node.cut_from(server.ip)));
}

fn flap(node: &Node, cut: impl Fn()) {
    for _ in 0..FAULT_DURATION.as_secs() / 5 {
        cut();
        sleep(secs(2));
        node.restore_link();
        sleep(secs(3));
    }
}

#[test]
fn a_new_address_of_the_node_is_no_worse_than_direct() {
    assert_no_worse_than_direct(|Clients { node, .. }| {
        let new = format!("10.77.3.{}", node.ip.octets()[3]);
        node.sh(&format!("ip address del {}/16 dev eth0; ip address add {new}/16 dev eth0", node.ip));
        sleep(FAULT_DURATION);
    });
}

/// The open connections to the server are dropped for good, and new ones pass.
#[test]
fn a_firewall_that_forgets_its_flows_is_no_worse_than_direct() {
    assert_no_worse_than_direct(|Clients { node, server, .. }| {
        for (port, peer) in node.api_connections() {
            if peer == server.address() {
                node.drop_packets(&format!("tcp dport {port}"), &format!("tcp sport {port}"));
            }
        }
        sleep(FAULT_DURATION);
    });
}

#[test]
fn losing_a_tenth_of_incoming_packets_is_no_worse_than_direct() {
    assert_no_worse_than_direct(|Clients { node, .. }| {
        node.nft("add rule inet faults input numgen random mod 10 0 drop");
        sleep(FAULT_DURATION);
        node.restore_link();
    });
}

#[test]
fn a_sudden_delay_is_no_worse_than_direct() {
    let delay = Duration::from_millis(200);
    assert_no_worse_than_direct(|Clients { link, direct, .. }| {
        link.set(Shape::far(delay));
        sleep(FAULT_DURATION);
        assert!(direct.experience().median_delay >= delay.as_secs_f64(), "the link was not delayed");
    });
}

/// As when a virtual machine is migrated or suspended.
#[test]
fn a_paused_host_is_no_worse_than_direct() {
    assert_no_worse_than_direct(|Clients { node, proxy, direct, proxied, .. }| {
        let pids = [proxy.process().pid, proxy.serving_pid(), direct.process.pid, proxied.process.pid];
        node.black_out();
        for pid in pids {
            signal(pid, Signal::STOP);
        }
        sleep(secs(8));
        node.restore_link();
        for pid in pids {
            signal(pid, Signal::CONT);
        }
    });
}
