//! Each API server's way to etcd.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tokio::runtime::Runtime;

use super::etcd::{self, Members};
use super::relay::{self, Relay};
use super::{Host, Process};

pub struct Storage {
    etcd: Etcd,
    relayed: bool,
    slow: Arc<AtomicBool>,
    /// One on each host that runs etcd.
    delays: Mutex<Vec<Runtime>>,
    /// By server name.
    relays: Mutex<HashMap<String, Relay>>,
}

enum Etcd {
    Alone(Host, Process),
    Stacked(Members),
}

impl Storage {
    /// Starts one etcd on `alone`. With no such host, etcd is stacked, and starts with the servers.
    pub fn start(alone: Option<Host>, desk: &Host, relayed: bool) -> Storage {
        let etcd = match alone {
            Some(host) => Etcd::Alone(host.clone(), etcd::start_alone(&host)),
            None => Etcd::Stacked(Members::new(desk)),
        };
        let storage =
            Storage { etcd, relayed, slow: Arc::default(), delays: Mutex::default(), relays: Mutex::default() };
        if let Etcd::Alone(host, _) = &storage.etcd {
            storage.start_delay(host);
        }
        storage
    }

    /// Starts what new servers need at [`Storage::endpoint_for`].
    pub fn provide_for(&self, servers: &[Host]) {
        if let Etcd::Stacked(members) = &self.etcd {
            members.add(servers);
            for server in servers {
                self.start_delay(server);
            }
        }
        for server in servers {
            self.start_relay(server);
        }
    }

    pub fn endpoint_for(&self, server: &Host) -> SocketAddr {
        let port = if self.relayed { Relay::port(server) } else { etcd::CLIENT_PORT };
        match &self.etcd {
            Etcd::Alone(host, _) => (host.ip, port).into(),
            Etcd::Stacked(_) => (Ipv4Addr::LOCALHOST, port).into(),
        }
    }

    pub fn is_stacked(&self) -> bool {
        matches!(self.etcd, Etcd::Stacked(_))
    }

    pub fn lone_process(&self) -> &Process {
        let Etcd::Alone(_, process) = &self.etcd else { panic!("this needs one etcd for all servers") };
        process
    }

    pub fn members(&self) -> &Members {
        let Etcd::Stacked(members) = &self.etcd else { panic!("this needs Layout::stacked") };
        members
    }

    /// Drops a server's traffic with etcd, until [`Host::restore_link`]. A stacked member stays in its cluster.
    pub fn cut_off(&self, server: &Host) {
        let port = self.endpoint_for(server).port();
        match &self.etcd {
            Etcd::Alone(host, _) => server.cut_from(host.ip),
            Etcd::Stacked(_) => server.nft(&format!(
                "insert rule inet faults input iifname lo tcp dport {port} drop; \
                 insert rule inet faults input iifname lo tcp sport {port} drop"
            )),
        }
    }

    pub fn remove_member(&self, server: &Host) {
        self.members().remove(server);
        // A relay would answer with errors of its own, where the server should find the port closed.
        if let Some(relay) = self.relays.lock().unwrap().remove(&server.name) {
            relay.stop();
        }
    }

    pub fn restore_member(&self, server: &Host) {
        self.members().add(std::slice::from_ref(server));
        self.start_relay(server);
    }

    pub fn set_slow(&self, slow: bool) {
        assert!(self.relayed, "slow-storage needs Layout::relays");
        self.slow.store(slow, Ordering::Relaxed);
    }

    pub fn is_slow(&self) -> bool {
        self.slow.load(Ordering::Relaxed)
    }

    pub fn watch_hop(&self, server: &Host) -> Process {
        let hop = self.relays.lock().unwrap().get(&server.name).map(|relay| relay.watch_hop.clone());
        hop.expect("watch-stall needs Layout::relays")
    }

    pub fn stop_delays(&self) {
        for runtime in self.delays.lock().unwrap().drain(..) {
            runtime.shutdown_background();
        }
    }

    fn start_delay(&self, host: &Host) {
        if self.relayed {
            let delay = host.in_network(|| relay::start_delay(self.slow.clone()));
            self.delays.lock().unwrap().push(delay);
        }
    }

    fn start_relay(&self, server: &Host) {
        if self.relayed {
            let relay = match &self.etcd {
                Etcd::Alone(host, _) => Relay::start(host, server),
                Etcd::Stacked(_) => Relay::start(server, server),
            };
            self.relays.lock().unwrap().insert(server.name.clone(), relay);
        }
    }
}
