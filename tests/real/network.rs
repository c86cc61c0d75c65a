//! Bad networks between a node and sound servers. Each strikes a direct client and a proxied one on the same host.

use std::thread::{self, sleep};
use std::time::Duration;

use jiff::Timestamp;

use crate::lab::{Client, Lab, Node, Proxy, Server, Signal, secs, signal, tick, wait_until};

const SPELL: Duration = secs(20);
const PACE: Duration = Duration::from_millis(500);
/// Which of two clients meets a fault first, and how far its retransmissions have backed off, is luck.
const LUCK_SECONDS: f64 = 3.0;
/// After each of four flaps, a waiting renewal and a waiting check can each cause a move, and then comes a return.
/// A proxy that oscillated would move at most of its 40 renewals.
const MOST_MOVES: usize = 12;

type Trouble = fn(&Scene);

const TROUBLES: [(&str, Trouble); 7] = [
    ("flapping-link", |scene| flap(&scene.node, || scene.node.black_out())),
    ("flapping-server", |scene| flap(&scene.node, || scene.node.cut_from(scene.server.ip))),
    ("new-address", change_address),
    ("forgotten-flow", forget_flows),
    ("loss", lose_packets),
    ("delay", delay_packets),
    ("pause", pause_host),
];

struct Scene {
    node: Node,
    proxy: Proxy,
    /// Where both clients start.
    server: Server,
    direct: Client,
    proxied: Client,
}

#[test]
fn no_network_fault_leaves_the_proxy_stuck_oscillating_or_worse_than_direct() {
    let lab = Lab::start(3);
    let _ticking = tick(&lab.servers()[0]);
    let scenes = TROUBLES.map(|(name, _)| Scene::new(&lab, name));
    thread::scope(|scope| {
        for (scene, (_, trouble)) in scenes.iter().zip(TROUBLES) {
            scope.spawn(move || scene.endure(trouble));
        }
    });
}

impl Scene {
    fn new(lab: &Lab, name: &str) -> Scene {
        let node = lab.node(name);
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
        Scene { node, proxy, server, direct, proxied }
    }

    fn endure(&self, trouble: Trouble) {
        let (name, since) = (&self.node.name, Timestamp::now());
        self.direct.reset();
        self.proxied.reset();
        trouble(self);
        let renewals = self.proxied.experience().renewals;
        wait_until(&format!("renewals and events after {name}"), secs(20), || {
            let now = self.proxied.experience();
            now.renewals > renewals + 3 && now.silent < 1.0
        });

        let (direct, proxied) = (self.direct.experience(), self.proxied.experience());
        let moves = self.proxy.journal("active", since).len();
        let story = format!("{name}: {moves} moves\n  proxied {proxied:.2?}\n  direct {direct:.2?}");
        eprintln!("{story}");
        assert!(proxied.worst_delay <= direct.worst_delay + LUCK_SECONDS, "{story}");
        assert!(proxied.relists <= direct.relists, "{story}");
        assert!(moves <= MOST_MOVES, "{story}");
        assert_eq!(self.proxy.status()["restarts"], 0, "{story}");
    }
}

fn flap(node: &Node, cut: impl Fn()) {
    for _ in 0..SPELL.as_secs() / 5 {
        cut();
        sleep(secs(2));
        node.restore_link();
        sleep(secs(3));
    }
}

fn change_address(Scene { node, .. }: &Scene) {
    let new = format!("10.77.3.{}", node.ip.octets()[3]);
    node.sh(&format!("ip address del {}/16 dev eth0; ip address add {new}/16 dev eth0", node.ip));
    sleep(SPELL);
}

/// As a firewall that has lost its table does, for good.
fn forget_flows(scene: &Scene) {
    for (port, server) in scene.node.api_connections() {
        if server == scene.server.address() {
            scene.node.drop_packets(&format!("tcp dport {port}"), &format!("tcp sport {port}"));
        }
    }
    sleep(SPELL);
}

/// The loss is on the way in, because a sender is told of a drop on its own host, and sends again at once.
fn lose_packets(Scene { node, .. }: &Scene) {
    node.nft("add rule inet faults input numgen random mod 10 0 drop");
    sleep(SPELL);
    node.restore_link();
}

fn delay_packets(scene: &Scene) {
    scene.node.delay_link(Duration::from_millis(100));
    sleep(SPELL);
    assert!(scene.direct.experience().median_delay >= 0.2, "the link was not delayed");
}

/// As when a virtual machine is migrated or suspended.
fn pause_host(scene: &Scene) {
    let pids =
        [scene.proxy.process().pid, scene.proxy.serving_pid(), scene.direct.process.pid, scene.proxied.process.pid];
    scene.node.black_out();
    pids.iter().for_each(|pid| signal(*pid, Signal::STOP));
    sleep(secs(8));
    scene.node.restore_link();
    pids.iter().for_each(|pid| signal(*pid, Signal::CONT));
}
