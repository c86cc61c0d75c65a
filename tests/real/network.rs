//! Bad networks between a node and sound servers. Each strikes a direct client and a proxied one on the same host.
//! The scenes of `links` share the lab.

mod links;

use std::thread::{self, sleep};
use std::time::Duration;

use jiff::Timestamp;

use crate::lab::{Client, Lab, Link, Node, Proxy, Server, Shape, Signal, secs, signal, tick, wait_until};

const FAULT_DURATION: Duration = secs(20);
const PACE: Duration = Duration::from_millis(500);
/// Which of two clients meets a fault first, and how far its retransmissions have backed off, is luck.
const MARGIN_SECONDS: f64 = 3.0;
/// A proxy that oscillated would change its server at most of its 40 renewals. A change by itself harms no request.
const MOST_SWITCHES: usize = 13;

type Trouble = fn(&Clients);

const TROUBLES: [(&str, Trouble); 7] = [
    ("flapping-link", blink),
    ("flapping-server", |scene| flap(&scene.node, || scene.node.cut_from(scene.server.ip))),
    ("new-address", change_address),
    ("forgotten-flow", forget_flows),
    ("loss", lose_packets),
    ("delay", delay_packets),
    ("pause", pause_host),
];

struct Clients {
    node: Node,
    link: Link,
    proxy: Proxy,
    /// Where both clients start.
    server: Server,
    direct: Client,
    proxied: Client,
}

#[test]
fn no_network_fault_leaves_the_proxy_stuck_oscillating_or_worse_than_direct() {
    let lab = Lab::start(3);
    lab.allow_writes();
    let far_survivors = links::FarSurvivors::new(&lab);
    let _ticking = tick(&far_survivors.survivor);
    let bad_links = links::BadLinks::new(&lab);
    let scenes = TROUBLES.map(|(name, _)| Clients::new(&lab, name));
    thread::scope(|scope| {
        for (scene, (_, trouble)) in scenes.iter().zip(TROUBLES) {
            scope.spawn(move || scene.endure(trouble));
        }
        bad_links.endure(scope);
    });
    // The last scene takes a server away from everyone.
    drop((scenes, bad_links));
    far_survivors.endure(&lab);
}

impl Clients {
    fn new(lab: &Lab, name: &str) -> Clients {
        let node = lab.node(name);
        let link = Link::insert(&node, Shape::CLEAN);
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(3);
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

    fn endure(&self, trouble: Trouble) {
        let name = &self.node.name;
        let since = Timestamp::now();
        self.direct.reset();
        self.proxied.reset();
        trouble(self);
        let renewals = self.proxied.experience().renewals;
        wait_until(&format!("renewals and events after {name}"), secs(20), || {
            let now = self.proxied.experience();
            now.renewals > renewals + 3 && now.silent < 1.0
        });

        let direct = self.direct.experience();
        let proxied = self.proxied.experience();
        let moves = self.proxy.journal("active", since).len();
        let summary = format!("{name}: {moves} moves\n  proxied {proxied:.2?}\n  direct {direct:.2?}");
        eprintln!("{summary}");
        assert!(proxied.worst_delay <= direct.worst_delay + MARGIN_SECONDS, "{summary}");
        assert!(proxied.relists <= direct.relists, "{summary}");
        assert!(moves < MOST_SWITCHES, "{summary}");
        assert_eq!(self.proxy.status()["restarts"], 0, "{summary}");
    }
}

/// No server is to blame when the node's own link goes, so the client must notice nothing but the wait.
fn blink(scene: &Clients) {
    flap(&scene.node, || scene.node.black_out());
    let seen = scene.proxied.experience();
    assert_eq!((seen.watches_ended, seen.failures), (0, 0), "after blinks: {seen:.2?}");
}

fn flap(node: &Node, cut: impl Fn()) {
    for _ in 0..FAULT_DURATION.as_secs() / 5 {
        cut();
        sleep(secs(2));
        node.restore_link();
        sleep(secs(3));
    }
}

fn change_address(Clients { node, .. }: &Clients) {
    let new = format!("10.77.3.{}", node.ip.octets()[3]);
    node.sh(&format!("ip address del {}/16 dev eth0; ip address add {new}/16 dev eth0", node.ip));
    sleep(FAULT_DURATION);
}

/// As a firewall that has lost its table does, for good.
fn forget_flows(scene: &Clients) {
    for (port, server) in scene.node.api_connections() {
        if server == scene.server.address() {
            scene.node.drop_packets(&format!("tcp dport {port}"), &format!("tcp sport {port}"));
        }
    }
    sleep(FAULT_DURATION);
}

/// A tenth of what comes in, and nothing that goes out.
fn lose_packets(Clients { node, .. }: &Clients) {
    node.nft("add rule inet faults input numgen random mod 10 0 drop");
    sleep(FAULT_DURATION);
    node.restore_link();
}

fn delay_packets(scene: &Clients) {
    scene.link.set(Shape::far(Duration::from_millis(200)));
    sleep(FAULT_DURATION);
    assert!(scene.direct.experience().median_delay >= 0.2, "the link was not delayed");
}

/// As when a virtual machine is migrated or suspended.
fn pause_host(scene: &Clients) {
    let pids =
        [scene.proxy.process().pid, scene.proxy.serving_pid(), scene.direct.process.pid, scene.proxied.process.pid];
    scene.node.black_out();
    pids.iter().for_each(|pid| signal(*pid, Signal::STOP));
    sleep(secs(8));
    scene.node.restore_link();
    pids.iter().for_each(|pid| signal(*pid, Signal::CONT));
}
