//! Listens on the proxy's ports while the proxy is away: it relays the client and the node's other clients, and serves
//! the metrics.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::machine::PortState;
use super::relay_dial::RelayDialler;
use super::state::WatchdogState;
use crate::base::port;
use crate::base::splice::{Splice, Traffic};
use crate::telemetry::admin::{self, AdminPages};
use crate::telemetry::metrics;

/// A connection that is never idle is closed after this long, so that the client moves to the proxy.
const IDLE_WAIT_LIMIT: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub struct RelayListeners {
    relay: HostRelay,
    /// For the node's other clients. It has a limit of its own, so that they cannot crowd the client out.
    others: HostRelay,
    /// Each of these tasks holds one port, which is freed when the task is dropped.
    callers: Option<ListenerTask>,
    other_callers: Option<ListenerTask>,
    metrics: Option<ListenerTask>,
}

type ListenerTask = AbortOnDropHandle<()>;

#[derive(Clone)]
struct HostRelay {
    dialler: RelayDialler,
    connections: TaskTracker,
    closing: watch::Sender<bool>,
}

impl RelayListeners {
    pub fn new(shared: Arc<WatchdogState>) -> Self {
        let closing = watch::Sender::new(false);
        let [relay, others] = [true, false].map(|is_for_client| HostRelay {
            dialler: RelayDialler { shared: shared.clone(), is_for_client },
            connections: TaskTracker::new(),
            closing: closing.clone(),
        });
        Self { relay, others, callers: None, other_callers: None, metrics: None }
    }

    /// Takes whichever of the ports is free.
    pub fn hold(&mut self) -> PortState {
        let shared = &self.relay.dialler.shared;
        let setup = shared.setup.load();
        let port = match self.callers.is_none().then(|| listen(setup.listen)) {
            None => PortState::Ours,
            Some(None) => PortState::Taken,
            Some(Some(_)) if setup.relay_to.is_none() => PortState::Free,
            Some(Some(listener)) => {
                shared.servers_wanted.notify_one();
                self.callers = Some(spawn(self.relay.clone().accept(listener)));
                PortState::Ours
            }
        };
        if port == PortState::Taken && shared.view.lock().proxy_runs {
            self.other_callers = None;
            self.metrics = None;
            return port;
        }
        if self.metrics.is_none() {
            self.metrics = listen(setup.metrics_listen).map(|listener| spawn(admin::serve(listener, shared.clone())));
        }
        if self.other_callers.is_none() {
            let listener = setup.relay_listen.and_then(listen);
            self.other_callers = listener.map(|listener| spawn(self.others.clone().accept(listener)));
        }
        port
    }

    /// Frees the ports. Connections that are open stay so.
    pub fn release(&mut self) {
        self.callers = None;
        self.other_callers = None;
        self.metrics = None;
    }

    pub fn close_relayed(&self, closing: bool) {
        self.relay.closing.send_if_modified(|was| std::mem::replace(was, closing) != closing);
    }

    pub fn other_connections(&self) -> usize {
        self.others.connections.len()
    }

    pub fn connections(&self) -> usize {
        self.relay.connections.len()
    }
}

fn spawn(work: impl Future<Output = ()> + Send + 'static) -> ListenerTask {
    AbortOnDropHandle::new(tokio::spawn(work))
}

fn listen(address: SocketAddr) -> Option<TcpListener> {
    port::open(address).and_then(port::into_async).ok()
}

impl HostRelay {
    async fn accept(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok(_) if self.connections.len() >= MAX_CONNECTIONS => tokio::task::yield_now().await,
                Ok((caller, _)) => {
                    self.connections.spawn(self.clone().relay_connection(caller));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn relay_connection(self, caller: TcpStream) {
        let traffic = Traffic::default();
        let splice = Splice::new(&traffic);
        let forward = async {
            _ = caller.set_nodelay(true);
            if let Some(server) = self.dialler.dial().await {
                splice.carry(caller, server).await;
            }
        };
        let mut closing = self.closing.subscribe();
        let mut fails = self.dialler.shared.relay_fails.subscribe();
        // The proxy may fail again during the wait for an idle moment, and the connection then stays.
        let close_when_idle = async {
            while closing.wait_for(|closing| *closing).await.is_ok() {
                tokio::select! { () = splice.lull(IDLE_WAIT_LIMIT) => {}, _ = fails.wait_for(|fails| *fails) => {} }
                if *closing.borrow() {
                    return;
                }
            }
        };
        tokio::select! { () = forward => {}, () = close_when_idle => {} }
    }
}

impl AdminPages for Arc<WatchdogState> {
    fn metrics(&self) -> anyhow::Result<String> {
        Ok(metrics::watchdog_page(&self.view.lock().tally)?)
    }

    fn status(&self) -> Option<String> {
        serde_json::to_string(self.view.lock().tally.standing.as_ref()?).ok()
    }

    /// The kubelet's liveness probe lands here while the proxy waits for its ports, and must not end that wait.
    async fn livez(&self) -> anyhow::Result<()> {
        ensure!(self.view.lock().proxy_runs, "the proxy is not running");
        Ok(())
    }
}
