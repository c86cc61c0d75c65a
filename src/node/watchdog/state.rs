//! The state that the watchdog's tasks share. Any of them may be stuck on a disk or a peer, so none waits for another.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::machine::{ClientState, ObservedProxy, ProxyHealth};
use crate::base::network::{Network, System, reaches};
use crate::k8s::credentials::{Credentials, Reloader};
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::node::status::Bypass;
use crate::telemetry::route::WatchdogView;

/// How long the relay prefers the server that the proxy had failed over to. It is long enough for an upgrade. After
/// that, the kubeconfig's server may well have recovered.
const DETOUR_LIFETIME: Duration = Duration::from_secs(120);

pub struct WatchdogState {
    pub host: Host,
    pub setup: ArcSwap<Setup>,
    /// The client's credentials, for probes and the Node's condition. The relay uses only their CA.
    pub reloader: ArcSwapOption<Reloader>,
    pub client: Mutex<ClientState>,
    pub findings: Mutex<HostFindings>,
    pub probes: Mutex<ProxyProbeResults>,
    pub servers: Mutex<RelayServers>,
    /// Prompts a lookup of the kubeconfig's server.
    pub servers_wanted: Notify,
    pub view: Mutex<WatchdogView>,
    /// The client is relayed and its Lease is overdue, as read through a proxy that works.
    pub relay_fails: watch::Sender<bool>,
    /// When the relay last tested the kubeconfig's server, and whether that worked.
    pub entry_test: tokio::sync::Mutex<Option<(Instant, bool)>>,
}

/// What `status` would find in the host's files.
#[derive(Clone, Default)]
pub struct HostFindings {
    pub bypass: Option<Bypass>,
    pub wiped: Option<String>,
}

#[derive(Default)]
pub struct ProxyProbeResults {
    /// The proxy's state by its answers on the probe socket alone.
    pub proxy: ObservedProxy,
    pub troubled: bool,
    pub hears_nobody: bool,
    /// The pid of the last proxy through which a test request was sent, and the outcome.
    pub test_result: Option<(i32, ProxyHealth)>,
}

#[derive(Default)]
pub struct RelayServers {
    /// The addresses of the kubeconfig's server.
    pub entries: Vec<SocketAddr>,
    pub remembered: Vec<SocketAddr>,
    /// The server that the proxy had failed over to from the kubeconfig's, and when it last said so.
    pub detour: Option<(SocketAddr, Instant)>,
    /// Whether the client, or else the node's other clients, could verify a server, and when that was found.
    pub verified: HashMap<(SocketAddr, bool), (Instant, bool)>,
}

impl WatchdogState {
    pub fn new(host: Host, setup: Setup) -> Self {
        Self {
            host,
            setup: ArcSwap::from_pointee(setup),
            reloader: ArcSwapOption::empty(),
            client: Mutex::new(ClientState::Changing),
            findings: Mutex::default(),
            probes: Mutex::default(),
            servers: Mutex::default(),
            servers_wanted: Notify::new(),
            view: Mutex::default(),
            relay_fails: watch::Sender::new(false),
            entry_test: tokio::sync::Mutex::default(),
        }
    }

    pub fn credentials(&self) -> Option<Arc<Credentials>> {
        self.reloader.load().as_ref().map(|reloader| reloader.current())
    }
}

impl ProxyProbeResults {
    /// The proxy's state, with the test request taken into account. A proxy that has the port already needs no such
    /// request until it reports trouble.
    pub fn proxy(&self) -> ObservedProxy {
        let mut proxy = self.proxy.clone();
        if let ObservedProxy::Running(running) = &mut proxy
            && running.health == ProxyHealth::Healthy
        {
            match self.test_result.as_ref().filter(|(pid, _)| *pid == running.pid) {
                Some((_, health)) => running.health = health.clone(),
                None if running.has_port == Some(true) => {}
                None => running.health = ProxyHealth::Untested,
            }
        }
        proxy
    }
}

impl RelayServers {
    pub fn detour(&self) -> Option<SocketAddr> {
        self.detour.filter(|(_, at)| at.elapsed() < DETOUR_LIFETIME).map(|(address, _)| address)
    }

    /// In the order in which the relay dials them.
    pub fn for_relay(&self, setup: &Setup, takes_detour: bool) -> Vec<SocketAddr> {
        let detour = self.detour().filter(|_| takes_detour);
        let mut servers = Vec::new();
        for address in detour.iter().chain(&self.entries).chain(&self.remembered) {
            // The relay knows no versions, and an older server would have a controller delete what it cannot see.
            let is_allowed = setup.client == Client::Kubelet || self.entries.contains(address);
            let mut listeners = [setup.listen, setup.metrics_listen].into_iter().chain(setup.relay_listen);
            if is_allowed
                && !listeners.any(|own| reaches(*address, own, |ip| System.is_local(ip)))
                && !servers.contains(address)
            {
                servers.push(*address);
            }
        }
        servers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_kubeconfigs_server_comes_first_unless_it_had_just_failed_and_a_controller_gets_no_other() {
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let servers = RelayServers {
            entries: vec![at(1)],
            remembered: vec![at(3), at(2), at(1), at(7443)],
            detour: Some((at(2), Instant::now())),
            ..RelayServers::default()
        };
        let mut setup: Setup =
            serde_json::from_str(include_str!("../../../tests/node/version-1/kubelet.json")).unwrap();
        assert_eq!(servers.for_relay(&setup, true), [2, 1, 3].map(at));
        assert_eq!(servers.for_relay(&setup, false), [1, 3, 2].map(at));
        tokio::time::advance(DETOUR_LIFETIME).await;
        assert_eq!(servers.for_relay(&setup, true), [1, 3, 2].map(at));
        setup.client = Client::ControllerManager;
        assert_eq!(servers.for_relay(&setup, true), [at(1)]);
    }
}
