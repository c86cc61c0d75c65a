//! The port for the node's other clients, such as kube-proxy. Each does TLS with an API server itself.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use super::accept::{ACCEPT_PAUSE, wait_for_port};
use super::admission::descriptor_share;
use super::state::ProxyState;
use crate::base::port;
use crate::base::splice::{Splice, Traffic};
use crate::telemetry::route::Route;
use crate::telemetry::status::RelayStatus;
use crate::upstream::RelayCloseReason;

pub struct RelayPort {
    state: Arc<ProxyState>,
    /// Its address once it is open, and until then why it is not.
    bound: Mutex<Option<Result<SocketAddr, String>>>,
    /// Every relayed connection, including those whose backend is still being dialled.
    callers: TaskTracker,
    by_backend: Mutex<BTreeMap<SocketAddr, usize>>,
    traffic: Traffic,
}

impl RelayPort {
    pub fn new(state: Arc<ProxyState>) -> Self {
        Self {
            state,
            bound: Mutex::default(),
            callers: TaskTracker::new(),
            by_backend: Mutex::default(),
            traffic: Traffic::default(),
        }
    }

    pub async fn serve(self: Arc<Self>, socket: TcpListener, address: SocketAddr) {
        // A watchdog releases this port together with the client's, so under one the wait deserves no warning.
        while let Err(error) = port::take(&socket, address)
            && !self.state.options.guarded
        {
            *self.bound.lock() = Some(Err(error.to_string()));
            self.state.pause().await;
        }
        let Ok(listener) = wait_for_port(&self.state, socket, address).await else { return };
        *self.bound.lock() = listener.local_addr().ok().map(Ok);
        loop {
            match listener.accept().await {
                Ok(_) if self.callers.len() >= self.limit() => self.count_closed("limit"),
                Ok((caller, _)) => {
                    self.state.connections.spawn(self.callers.track_future(self.clone().relay(caller)));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
            tokio::task::yield_now().await;
        }
    }

    async fn relay(self: Arc<Self>, caller: TcpStream) {
        let stopping = &self.state.backends.tasks.stopping;
        _ = caller.set_nodelay(true);
        let Some(Some((server, session))) = stopping.run_until_cancelled(self.state.backends.relayer.connect()).await
        else {
            self.count_closed("no_backend");
            return;
        };
        *self.by_backend.lock().entry(session.backend).or_default() += 1;
        let splice = Splice::new(&self.traffic);
        let stop = async {
            stopping.cancelled().await;
            session.idle_for_shutdown(&splice).await;
        };
        tokio::select! {
            () = splice.carry(caller, server) => {}
            () = stop => {}
            reason = session.ends(&splice) => self.count_closed(match reason {
                RelayCloseReason::Failed => "failed",
                RelayCloseReason::Drained => "drained",
            }),
        }
        self.by_backend.lock().retain(|backend, count| {
            *count -= usize::from(*backend == session.backend);
            *count > 0
        });
    }

    fn count_closed(&self, reason: &str) {
        self.state.metrics.relay_closed.with_label_values(&[reason]).inc();
    }

    /// Each relayed connection costs two descriptors, and most descriptors must stay free for the client.
    fn limit(&self) -> usize {
        self.state.settings.live.load().max_relayed.min(descriptor_share()).max(1) as usize
    }

    pub fn status(&self) -> Option<RelayStatus> {
        let Self { bound, by_backend, traffic, .. } = self;
        let wanted = self.state.options.relay_listen?;
        let bound = bound.lock().clone().and_then(Result::ok);
        Some(RelayStatus {
            listen: bound.unwrap_or(wanted),
            open: bound.is_some(),
            connections: by_backend.lock().iter().map(|(backend, count)| (backend.to_string(), *count)).collect(),
            bytes_to_servers: traffic.to_servers.load(Relaxed),
            bytes_to_callers: traffic.to_callers.load(Relaxed),
        })
    }

    fn is_route_protected(&self) -> bool {
        self.state.has_port.load(Relaxed)
            && self.state.recent_watchdog_counters().is_some_and(|counters| counters.route == Some(Route::Protected))
    }

    pub fn warning(&self) -> Option<String> {
        let address = self.state.options.relay_listen?;
        let why = match self.bound.lock().clone() {
            Some(bound) => bound.err()?,
            None => self.is_route_protected().then_some("it is in use")?.into(),
        };
        Some(format!("cannot open the relay's port {address} ({why}); free it, or give another --relay-listen"))
    }
}
