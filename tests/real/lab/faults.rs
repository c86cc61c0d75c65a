//! Breaking servers, healing them, and the floating address that follows.

use std::fmt;
use std::time::Duration;

use super::host::run_everywhere;
use super::wait::{Background, secs, wait_until};
use super::{Cluster, FLOATING, Host, Lab, SERVICE, Server, Signal, server, words};

/// How long a typical virtual-address manager takes to react.
const FLOAT_DELAY: Duration = secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// SIGTERM.
    Terminate,
    /// Every packet of the host is dropped.
    PowerOff,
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
}

impl Fault {
    pub const ALL: [Fault; 7] = [
        Fault::Terminate,
        Fault::PowerOff,
        Fault::TwoOfFive,
        Fault::Freeze,
        Fault::StorageLoss,
        Fault::SlowStorage,
        Fault::WatchStall,
    ];
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Fault::Terminate => "terminate",
            Fault::PowerOff => "power-off",
            Fault::TwoOfFive => "two-of-five",
            Fault::Freeze => "freeze",
            Fault::StorageLoss => "storage-loss",
            Fault::SlowStorage => "slow-storage",
            Fault::WatchStall => "watch-stall",
        })
    }
}

impl Lab {
    /// Strikes the first of `targets` (the first two for two-of-five, none for slow-storage), and returns the victims.
    /// If the floating address is on one, it moves 5 s later; under storage-loss, only for new connections.
    pub fn strike(&self, fault: Fault, targets: &[Server]) -> Vec<Server> {
        let storage = &self.cluster.storage;
        let victims = match fault {
            Fault::SlowStorage => {
                storage.set_slow(true);
                &[]
            }
            Fault::TwoOfFive => &targets[..2],
            _ => &targets[..1],
        };
        for victim in victims {
            *victim.fault.lock().unwrap() = Some(fault);
            match fault {
                Fault::Terminate => victim.process().signal(Signal::TERM),
                Fault::PowerOff | Fault::TwoOfFive => victim.black_out(),
                Fault::Freeze => victim.process().signal(Signal::STOP),
                Fault::StorageLoss => victim.cut_from(storage.host.ip),
                Fault::WatchStall => storage.watch_hop(victim).signal(Signal::STOP),
                Fault::SlowStorage => {}
            }
        }
        let holder = self.floating_server();
        if fault != Fault::WatchStall && victims.iter().any(|victim| victim.ip == holder.ip) {
            let cluster = self.cluster.clone();
            *self.failover.lock().unwrap() =
                Some(Background::after(FLOAT_DELAY, move || match cluster.sound_servers().last() {
                    Some(next) if fault == Fault::StorageLoss => cluster.steer_to(next),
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
        self.servers().iter().for_each(|server| self.lift(server));
        for server in self.servers() {
            wait_until(&format!("{} to be ready again", server.name), secs(150), || server.is_ready());
            // Each resource has its own connection to etcd, which may still be waiting to retransmit.
            server.api().get("/apis/coordination.k8s.io/v1/namespaces/default/leases/absent");
        }
    }

    /// Undoes one server's fault. Only a terminated one, which must boot again, is waited for.
    pub fn lift(&self, server: &Server) {
        match server.fault() {
            Some(Fault::Terminate) => {
                server.process().kill();
                server::boot(std::slice::from_ref(server));
            }
            Some(Fault::PowerOff | Fault::TwoOfFive | Fault::StorageLoss) => server.restore_link(),
            Some(Fault::Freeze) => server.process().signal(Signal::CONT),
            Some(Fault::WatchStall) => self.cluster.storage.watch_hop(server).signal(Signal::CONT),
            Some(Fault::SlowStorage) | None => {}
        }
        *server.fault.lock().unwrap() = None;
    }

    /// Powers a server off for good, which also gives its CPU time back.
    pub fn retire(&self, server: &Server) {
        self.strike(Fault::PowerOff, std::slice::from_ref(server));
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

    /// Spreads a host's new connections to [`SERVICE`] over `servers` in turn, as kube-proxy would.
    /// Until then they go to the floating address.
    pub fn route_service(&self, host: &Host, servers: &[Server]) {
        let turns: Vec<_> =
            servers.iter().enumerate().map(|(turn, server)| format!("{turn} : {}", server.ip)).collect();
        host.nft(&format!(
            "flush chain ip routes service; add rule ip routes service ip daddr {} tcp dport 443 \
             dnat to numgen inc mod {} map {{ {} }} : 6443",
            SERVICE.ip(),
            servers.len(),
            turns.join(", ")
        ));
    }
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
