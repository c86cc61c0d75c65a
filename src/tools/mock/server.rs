//! One server's listener and connections.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::access::PresentedCertificate;
use super::pki::Identity;
use super::state::{FaultState, MockClusterState, MockConnection, MockFault, MockServerState};
use super::{api, tls};

/// The address of a cluster's load balancer, which every serving certificate names.
pub const FRONT_IP: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 10);

#[derive(Clone)]
pub struct MockServer {
    state: Arc<MockServerState>,
    listener: Arc<MockListener>,
}

struct MockListener {
    /// Bound and not listening: keeps the port ours while the server is terminated.
    _reservation: TcpSocket,
    /// Stops the accept loop. `None` while the server is terminated.
    stop_accepting: Mutex<Option<CancellationToken>>,
    tls: Mutex<Arc<rustls::ServerConfig>>,
    connections: Mutex<HashMap<u64, MockConnection>>,
    accepted: AtomicUsize,
}

impl From<&MockServer> for SocketAddr {
    fn from(server: &MockServer) -> Self {
        server.address()
    }
}

impl MockServer {
    pub(super) fn start(cluster: Arc<MockClusterState>, address: SocketAddr) -> anyhow::Result<Self> {
        let reservation = bind(address)?;
        // As under kubeadm, a certificate names no peer's address.
        let names = ["kubernetes", "kubernetes.default.svc", &address.ip().to_string(), &FRONT_IP.to_string()];
        let tls = tls::server_config(&cluster.server_ca.serving(&names)?, true)?;
        let state = MockServerState {
            cluster,
            address: reservation.local_addr()?,
            fault_state: watch::Sender::default(),
            watches: AtomicUsize::new(0),
            version: Mutex::new("v1.34.3".into()),
        };
        let listener = MockListener {
            _reservation: reservation,
            stop_accepting: Mutex::default(),
            tls: Mutex::new(tls),
            connections: Mutex::default(),
            accepted: AtomicUsize::new(0),
        };
        let server = Self { state: Arc::new(state), listener: Arc::new(listener) };
        server.heal()?;
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.state.address
    }

    /// Replaces any earlier fault. Only [`Self::heal`] undoes [`Fault::Terminated`].
    pub fn fail(&self, fault: MockFault) {
        let stalls = matches!(fault, MockFault::StorageLoss | MockFault::StalledCache | MockFault::Hung);
        let stale = stalls.then(|| self.state.cluster.store.borrow().clone());
        self.state.fault_state.send_replace(FaultState { fault: Some(fault), stale });
        if fault == MockFault::Terminated {
            if let Some(stop) = self.listener.stop_accepting.lock().take() {
                stop.cancel();
            }
            self.reset_connections();
        }
    }

    pub fn heal(&self) -> anyhow::Result<()> {
        self.state.fault_state.send_replace(FaultState::default());
        let mut stop_accepting = self.listener.stop_accepting.lock();
        if stop_accepting.is_none() {
            let listener = bind(self.address())?.listen(1024)?;
            let server = self.clone();
            let stop = stop_accepting.insert(self.state.cluster.stop.child_token()).clone();
            tokio::spawn(stop.run_until_cancelled_owned(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    server.adopt(socket);
                }
            }));
        }
        Ok(())
    }

    pub fn reset_connections(&self) {
        for connection in self.listener.connections.lock().values() {
            connection.reset.cancel();
        }
    }

    /// Sends GOAWAY on every connection, and goes on serving.
    pub fn go_away(&self) {
        for connection in self.listener.connections.lock().values() {
            connection.go_away.cancel();
        }
    }

    /// Silences one connection for good, as a firewall does that has lost its state.
    pub fn black_hole(&self, id: u64) {
        if let Some(connection) = self.listener.connections.lock().get(&id) {
            connection.black_hole.cancel();
        }
    }

    /// New connections get this serving certificate, and only TLS 1.2 and HTTP/1.1 unless `modern`.
    pub fn present(&self, identity: &Identity, modern: bool) -> anyhow::Result<()> {
        *self.listener.tls.lock() = tls::server_config(identity, modern)?;
        Ok(())
    }

    pub fn set_version(&self, version: &str) {
        version.clone_into(&mut self.state.version.lock());
    }

    /// The IDs of the open connections.
    pub fn connections(&self) -> Vec<u64> {
        self.listener.connections.lock().keys().copied().collect()
    }

    /// How many connections it has ever accepted.
    pub fn accepted(&self) -> usize {
        self.listener.accepted.load(Ordering::Relaxed)
    }

    /// The open watches, other than the proxy's own.
    pub fn watches(&self) -> usize {
        self.state.watches.load(Ordering::Relaxed)
    }

    pub(super) fn adopt(&self, socket: TcpStream) {
        if self.state.fault() == Some(MockFault::Terminated) {
            return;
        }
        let id = self.state.cluster.next_connection_id.fetch_add(1, Ordering::Relaxed);
        let connection =
            MockConnection { id, reset: self.state.cluster.stop.child_token(), ..MockConnection::default() };
        self.listener.accepted.fetch_add(1, Ordering::Relaxed);
        self.listener.connections.lock().insert(id, connection.clone());
        let server = self.clone();
        tokio::spawn(async move {
            // Tests break connections on purpose, so an error here is not worth reporting.
            let _ = server.drive(socket, &connection).await;
            server.listener.connections.lock().remove(&id);
        });
    }

    /// Serves a connection until it ends or is reset. A silent one is not polled, so nothing is read or written.
    async fn drive(&self, socket: TcpStream, connection: &MockConnection) -> anyhow::Result<()> {
        socket.set_nodelay(true)?;
        let handle = SockRef::from(&socket).try_clone()?;
        let mut serving = pin!(self.serve(socket, connection));
        let mut fault_state = self.state.fault_state.subscribe();
        loop {
            let black_holed = connection.black_hole.is_cancelled();
            let silent = black_holed || fault_state.borrow_and_update().fault == Some(MockFault::Silent);
            tokio::select! {
                biased;
                () = connection.reset.cancelled() => return Ok(handle.set_linger(Some(Duration::ZERO))?),
                () = connection.black_hole.cancelled(), if !black_holed => {}
                _ = fault_state.changed() => {}
                result = &mut serving, if !silent => return result,
            }
        }
    }

    async fn serve(&self, socket: TcpStream, connection: &MockConnection) -> anyhow::Result<()> {
        let acceptor = TlsAcceptor::from(self.listener.tls.lock().clone());
        let stream = acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates();
        let certificate = chain.and_then(|chain| PresentedCertificate::new(chain, &self.state.cluster.client_ca));
        let service =
            service_fn(|request| api::receive(self.state.clone(), connection.clone(), certificate.clone(), request));
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(2 << 20);
        builder.http2().max_concurrent_streams(100).max_header_list_size(1 << 20);
        let mut http = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
        if let Some(result) = connection.go_away.run_until_cancelled(http.as_mut()).await {
            return result.map_err(anyhow::Error::from_boxed);
        }
        http.as_mut().graceful_shutdown();
        http.await.map_err(anyhow::Error::from_boxed)
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // A listener that was told to stop may not have been dropped yet.
    socket.set_reuseport(address.port() != 0)?;
    socket.bind(address)?;
    socket.set_reuseport(true)?;
    Ok(socket)
}
