//! Breaking servers, healing them, and the floating address that follows.

use std::fmt;
use std::net::SocketAddr;
use std::slice;
use std::thread;
use std::time::Duration;

use jiff::Timestamp;

use super::host::run_everywhere;
use super::wait::{Background, secs, wait_until};
use super::{Cluster, FLOATING, Host, Lab, Launch, Process, Release, SERVICE, Server, Signal, server, words};

/// How long a typical virtual-address manager takes to react.
const FLOAT_DELAY: Duration = secs(5);
/// A server that is told to stop waits a minute for its watches, having closed its listener at once.
const STOP_WAIT: Duration = secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGTERM.
    Terminate,
    /// Every packet of the host is dropped.
    PowerOff,
    /// The same, on the host that leads etcd. Needs stacked etcd, and [`Lab::prepare`].
    LeaderPowerOff,
    /// The same, on two servers.
    TwoOfFive,
    /// SIGSTOP.
    Freeze,
    /// Only its traffic with etcd is dropped.
    StorageLoss,
    /// Every server's etcd answers come 2.5 s late. Needs [`Lab::with_relays`].
    SlowStorage,
    /// Its etcd watches stall, and all else works. Needs [`Lab::with_relays`].
    WatchStall,
    /// Its etcd member is removed, and it runs on. Needs stacked etcd.
    MemberRemoval,
    /// No etcd member reaches another. Needs stacked etcd.
    QuorumLoss,
}

impl Fault {
    pub const ALL: [Fault; 10] = [
        Fault::Terminate,
        Fault::PowerOff,
        Fault::LeaderPowerOff,
        Fault::TwoOfFive,
        Fault::Freeze,
        Fault::StorageLoss,
        Fault::SlowStorage,
        Fault::WatchStall,
        Fault::MemberRemoval,
        Fault::QuorumLoss,
    ];

    fn victims(self, targets: &[Server]) -> &[Server] {
        match self {
            Fault::SlowStorage | Fault::QuorumLoss => &[],
            Fault::TwoOfFive => &targets[..2],
            _ => &targets[..1],
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Fault::Terminate => "terminate",
            Fault::PowerOff => "power-off",
            Fault::LeaderPowerOff => "leader-power-off",
            Fault::TwoOfFive => "two-of-five",
            Fault::Freeze => "freeze",
            Fault::StorageLoss => "storage-loss",
            Fault::SlowStorage => "slow-storage",
            Fault::WatchStall => "watch-stall",
            Fault::MemberRemoval => "member-removal",
            Fault::QuorumLoss => "quorum-loss",
        })
    }
}

impl Lab {
    /// Puts the leadership of stacked etcd on the victim for leader-power-off, and elsewhere for every other fault.
    pub fn prepare(&self, fault: Fault, targets: &[Server]) {
        if !self.cluster.storage.is_stacked() {
            return;
        }
        let victims = fault.victims(targets);
        let is_spared = |server: &Server| victims.iter().all(|victim| victim.ip != server.ip);
        if fault == Fault::LeaderPowerOff {
            self.move_etcd_leader(&victims[0]);
        } else if !is_spared(&self.etcd_leader()) {
            self.move_etcd_leader(&self.sound_servers().into_iter().rfind(is_spared).unwrap());
        }
    }

    /// Strikes the first of `targets` (two for two-of-five, none for a fault of all etcd), and returns the victims.
    /// If the floating address is on one, it moves 5 s later; from a server without etcd, only for new connections.
    pub fn strike(&self, fault: Fault, targets: &[Server]) -> Vec<Server> {
        let storage = &self.cluster.storage;
        let victims = fault.victims(targets);
        for victim in victims {
            if fault == Fault::LeaderPowerOff {
                assert_eq!(self.etcd_leader().name, victim.name, "the victim does not lead etcd: see Lab::prepare");
            }
            *victim.fault.lock().unwrap() = Some(fault);
        }
        match fault {
            Fault::Terminate => victims[0].process().signal(Signal::TERM),
            Fault::PowerOff | Fault::LeaderPowerOff | Fault::TwoOfFive => {
                for victim in victims {
                    victim.black_out();
                }
            }
            Fault::Freeze => victims[0].process().signal(Signal::STOP),
            Fault::StorageLoss => storage.cut_off(&victims[0]),
            Fault::SlowStorage => storage.set_slow(true),
            Fault::WatchStall => storage.watch_hop(&victims[0]).signal(Signal::STOP),
            Fault::MemberRemoval => storage.remove_member(&victims[0]),
            Fault::QuorumLoss => storage.members().separate(),
        }
        let holder = self.floating_server();
        if fault != Fault::WatchStall && victims.iter().any(|victim| victim.ip == holder.ip) {
            let cluster = self.cluster.clone();
            let keeps_connections = matches!(fault, Fault::StorageLoss | Fault::MemberRemoval);
            *self.failover.lock().unwrap() =
                Some(Background::after(FLOAT_DELAY, move || match cluster.sound_servers().last() {
                    Some(next) if keeps_connections => cluster.steer_to(next),
                    Some(next) => cluster.float_to(next),
                    None => {}
                }));
        }
        victims.to_vec()
    }

    /// Undoes every fault, and waits until all servers are ready. The floating address stays where it is.
    pub fn heal(&self) {
        *self.failover.lock().unwrap() = None;
        if self.cluster.storage.is_slow() {
            self.cluster.storage.set_slow(false);
        }
        if self.cluster.storage.is_stacked() {
            self.restore_quorum();
        }
        // etcd takes a new member only while all others are there.
        let mut servers = self.servers();
        servers.sort_by_key(|server| server.fault() == Some(Fault::MemberRemoval));
        for server in &servers {
            self.lift(server);
        }
        for server in servers {
            // Each resource has its own connection to etcd, which may still be waiting to retransmit.
            let what = format!("{} to be ready again", server.name);
            wait_until(&what, secs(150), || server.is_ready() && server.reads_storage());
        }
    }

    /// Undoes one server's fault. Only what must boot again, a terminated server or a removed member, is waited for.
    pub fn lift(&self, server: &Server) {
        match server.fault() {
            Some(Fault::Terminate) => {
                server.process().kill();
                server::boot(slice::from_ref(server));
            }
            Some(Fault::PowerOff | Fault::LeaderPowerOff | Fault::TwoOfFive | Fault::StorageLoss) => {
                server.restore_link();
            }
            Some(Fault::Freeze) => server.process().signal(Signal::CONT),
            Some(Fault::WatchStall) => self.cluster.storage.watch_hop(server).signal(Signal::CONT),
            Some(Fault::MemberRemoval) => self.cluster.storage.restore_member(server),
            Some(Fault::SlowStorage | Fault::QuorumLoss) | None => {}
        }
        *server.fault.lock().unwrap() = None;
    }

    /// Ends quorum-loss, and does not wait for a leader.
    pub fn restore_quorum(&self) {
        self.cluster.storage.members().reunite();
    }

    /// The server whose host leads stacked etcd.
    pub fn etcd_leader(&self) -> Server {
        let leader = self.cluster.storage.members().leader();
        self.servers().into_iter().find(|server| server.ip == leader.ip).unwrap()
    }

    /// Whom one server's member takes for the leader, which may be a dead one. It is cheap enough to poll.
    pub fn etcd_leader_seen_by(&self, server: &Server) -> Option<Host> {
        self.cluster.storage.members().leader_seen_by(server)
    }

    pub fn move_etcd_leader(&self, server: &Server) {
        self.cluster.storage.members().move_leader(server);
    }

    /// Waits until every sound server serves a linearizable read, and returns when the first one did.
    pub fn wait_for_storage(&self) -> Timestamp {
        let first_read = |server: &Server| {
            wait_until(&format!("{} to read from etcd", server.name), secs(60), || server.reads_storage());
            Timestamp::now()
        };
        let servers = self.sound_servers();
        thread::scope(|scope| {
            let readers: Vec<_> = servers.iter().map(|server| scope.spawn(|| first_read(server))).collect();
            readers.into_iter().map(|reader| reader.join().unwrap()).min().unwrap()
        })
    }

    /// Stops a server, starts `release` with `flags` in its place, and waits until that is ready.
    pub fn restart(&self, server: &Server, release: &Release, flags: &[&str]) {
        self.strike(Fault::Terminate, slice::from_ref(server));
        thread::sleep(STOP_WAIT);
        server.set_launch(Launch::new(release, flags));
        self.lift(server);
    }

    /// Restarts a server so that only one resource passes its relay, and [`Fault::WatchStall`] strikes only that. It is
    /// written as `GROUP/RESOURCE`.
    pub fn relay_only(&self, server: &Server, resource: &str) {
        let relay = self.cluster.storage.endpoint_for(server);
        let direct = format!("--etcd-servers=http://{}:{}", relay.ip(), super::etcd::CLIENT_PORT);
        let relayed = format!("--etcd-servers-overrides={resource}#http://{relay}");
        self.restart(server, &Release::under_test(), &[&direct, &relayed]);
    }

    /// Restarts the etcd member under a running server, as `kubeadm upgrade` does.
    pub fn restart_member(&self, server: &Server) {
        self.cluster.storage.members().restart(server);
    }

    /// Powers a server off for good, which also gives its CPU time back. Its etcd member is removed first.
    pub fn retire(&self, server: &Server) {
        if self.cluster.storage.is_stacked() && server.fault() != Some(Fault::MemberRemoval) {
            self.prepare(Fault::MemberRemoval, slice::from_ref(server));
            self.cluster.storage.remove_member(server);
        }
        self.strike(Fault::PowerOff, slice::from_ref(server));
        server.process().kill();
        self.cluster.servers.lock().unwrap().retain(|other| other.ip != server.ip);
    }

    /// The server that new connections to the floating address reach.
    pub fn floating_server(&self) -> Server {
        self.cluster.floating.lock().unwrap().clone().unwrap()
    }

    /// Moves the floating address now. Its old connections are reset when they next send.
    pub fn float_to(&self, server: &Server) {
        *self.failover.lock().unwrap() = None;
        self.cluster.float_to(server);
    }

    /// Sends new connections to the floating address to `server` now, as a load balancer would. Old ones stay.
    pub fn steer_to(&self, server: &Server) {
        *self.failover.lock().unwrap() = None;
        self.cluster.steer_to(server);
    }

    /// Spreads a host's new connections to the floating address over all servers in turn, as a load balancer would.
    pub fn balance(&self, host: &Host) {
        spread(host, "floating", FLOATING, &self.servers());
    }

    /// The etcd that all servers share.
    pub fn etcd(&self) -> &Process {
        self.cluster.storage.lone_process()
    }

    /// Spreads a host's new connections to [`SERVICE`] over `servers` in turn, as kube-proxy would.
    /// Until then they go to the floating address.
    pub fn route_service(&self, host: &Host, servers: &[Server]) {
        spread(host, "service", SERVICE, servers);
    }
}

fn spread(host: &Host, chain: &str, address: SocketAddr, servers: &[Server]) {
    let turns: Vec<_> = servers.iter().enumerate().map(|(turn, server)| format!("{turn} : {}", server.ip)).collect();
    host.nft(&format!(
        "flush chain ip routes {chain}; add rule ip routes {chain} ip daddr {} tcp dport {} \
         dnat to numgen inc mod {} map {{ {} }} : 6443",
        address.ip(),
        address.port(),
        servers.len(),
        turns.join(", ")
    ));
}

impl Cluster {
    fn float_to(&self, server: &Server) {
        let ip = FLOATING.ip();
        let release = format!("nft flush chain ip routes floating; ip address flush to {ip}/32");
        run_everywhere(&self.sandbox, &["sh", "-ec", &release]);
        server.run(&words(&format!("ip address add {ip}/32 dev eth0")));
        run_everywhere(&self.sandbox, &words(&format!("ip neighbour flush to {ip}")));
        *self.floating.lock().unwrap() = Some(server.clone());
    }

    fn steer_to(&self, server: &Server) {
        let rule = format!("add rule ip routes floating ip daddr {} dnat to {}", FLOATING.ip(), server.ip);
        run_everywhere(&self.sandbox, &["nft", &format!("flush chain ip routes floating; {rule}")]);
        *self.floating.lock().unwrap() = Some(server.clone());
    }
}
