//! Stands in for the proxy on its ports: relays on the client's and the other clients', and pages on the metrics'.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::machine::Port;
use super::state::Board;
use crate::base::network::System;
use crate::base::port;
use crate::base::splice::{self, Splice, Traffic};
use crate::telemetry::admin::{self, AdminPages};
use crate::telemetry::metrics;

/// The kubeconfig's server is the only one whose certificate surely has the client's name for it, so it gets time.
const HEAD_START: Duration = Duration::from_secs(1);
/// For the first lookup of that server.
const LOOKUP: Duration = Duration::from_secs(10);
/// A client that is never quiet is moved after this long.
const LONGEST_FAREWELL: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 2048;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub struct Post {
    relay: Relay,
    /// For the node's other clients. It has a limit of its own, so that they cannot crowd the client out.
    others: Relay,
    /// Each is the task that holds a port.
    callers: Option<Task>,
    other_callers: Option<Task>,
    metrics: Option<Task>,
}

type Task = AbortOnDropHandle<()>;

#[derive(Clone)]
struct Relay {
    board: Arc<Board>,
    connections: TaskTracker,
    dismissed: watch::Sender<bool>,
}

impl Post {
    pub fn new(board: Arc<Board>) -> Self {
        let relay = Relay { board, connections: TaskTracker::new(), dismissed: watch::Sender::new(false) };
        let others = Relay { connections: TaskTracker::new(), ..relay.clone() };
        Self { relay, others, callers: None, other_callers: None, metrics: None }
    }

    /// Takes whichever of the ports is free.
    pub fn hold(&mut self) -> Port {
        let board = &self.relay.board;
        let setup = board.setup.load();
        let port = match self.callers.is_none().then(|| listen(setup.listen)) {
            None => Port::Ours,
            Some(None) => Port::Taken,
            Some(Some(_)) if setup.relay_to.is_none() => Port::Free,
            Some(Some(listener)) => {
                board.servers_wanted.notify_one();
                self.callers = Some(spawn(self.relay.clone().accept(listener)));
                Port::Ours
            }
        };
        if port == Port::Taken && board.view.lock().proxy_runs {
            (self.other_callers, self.metrics) = (None, None);
            return port;
        }
        if self.metrics.is_none() {
            self.metrics = listen(setup.metrics_listen).map(|listener| spawn(admin::serve(listener, board.clone())));
        }
        if self.other_callers.is_none() {
            let listener = setup.relay_listen.and_then(listen);
            self.other_callers = listener.map(|listener| spawn(self.others.clone().accept(listener)));
        }
        port
    }

    /// Connections that are open stay so.
    pub fn release(&mut self) {
        (self.callers, self.other_callers, self.metrics) = (None, None, None);
    }

    pub fn dismiss(&self, dismissed: bool) {
        self.relay.dismissed.send_if_modified(|was| std::mem::replace(was, dismissed) != dismissed);
    }

    pub fn other_connections(&self) -> usize {
        self.others.connections.len()
    }

    pub fn connections(&self) -> usize {
        self.relay.connections.len()
    }
}

fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Task {
    AbortOnDropHandle::new(tokio::spawn(work))
}

fn listen(address: SocketAddr) -> Option<TcpListener> {
    port::open(address).and_then(port::into_async).ok()
}

impl Relay {
    async fn accept(self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok(_) if self.connections.len() >= MAX_CONNECTIONS => tokio::task::yield_now().await,
                Ok((caller, _)) => _ = self.connections.spawn(self.clone().pass(caller)),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn pass(self, caller: TcpStream) {
        let traffic = Traffic::default();
        let passage = Splice::new(&traffic);
        let carry = async {
            _ = caller.set_nodelay(true);
            let servers = timeout(LOOKUP, self.servers()).await.unwrap_or_default();
            if let Some((_, server)) = splice::dial(&System, &servers, HEAD_START).await {
                passage.carry(caller, server).await;
            }
        };
        let mut dismissed = self.dismissed.subscribe();
        // The proxy may relapse during the wait for a lull.
        let farewell = async {
            while dismissed.wait_for(|dismissed| *dismissed).await.is_ok() {
                passage.lull(LONGEST_FAREWELL).await;
                if *dismissed.borrow() {
                    return;
                }
            }
        };
        tokio::select! { () = carry => {}, () = farewell => {} }
    }

    async fn servers(&self) -> Vec<SocketAddr> {
        loop {
            let servers = self.board.servers.lock().for_relay(&self.board.setup.load());
            if !servers.is_empty() {
                return servers;
            }
            sleep(ACCEPT_PAUSE).await;
        }
    }
}

impl AdminPages for Arc<Board> {
    fn metrics(&self) -> anyhow::Result<String> {
        Ok(metrics::of_guard(&self.view.lock().tally)?)
    }

    /// The kubelet's liveness probe lands here while the proxy waits for its ports, and must not end that wait.
    async fn livez(&self) -> anyhow::Result<()> {
        ensure!(self.view.lock().proxy_runs, "the proxy is not running");
        Ok(())
    }
}
