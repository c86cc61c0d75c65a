//! One server's listener and connections, and the faults that it can suffer.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::access::PresentedCertificate;
use super::store::MockStore;
use super::{FRONT_IP, Identity, MockClusterState, api, lock, tls};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The process is gone: connections are reset, and new ones refused.
    Terminated,
    /// Powered off, frozen or cut off: nothing comes back. Once healed, old connections carry on.
    Silent,
    /// It answers pings and nothing else.
    Hung,
    /// It has lost etcd: reads and writes hang, watches go deaf, and `/readyz` fails after 2 s.
    StorageLoss,
    /// Each answer from etcd takes this long. Above 2 s, `/readyz` fails.
    Slow(Duration),
    /// Its watches and cached reads stand still, while it writes and passes `/readyz`.
    StalledCache,
    /// Just restarted: ready, and refusing everything else with 403.
    Forbidding,
    /// It works, and reports shutdown on `/readyz`.
    ShuttingDown,
}

#[derive(Clone)]
pub struct Server(pub(super) Arc<MockServerState>);

pub(super) struct MockServerState {
    pub cluster: Arc<MockClusterState>,
    pub fault_state: watch::Sender<FaultState>,
    pub watches: AtomicUsize,
    pub version: Mutex<String>,
    address: SocketAddr,
    /// Bound and not listening: keeps the port ours while the server is away.
    _reservation: TcpSocket,
    listening: Mutex<Option<CancellationToken>>,
    tls: Mutex<Arc<rustls::ServerConfig>>,
    connections: Mutex<HashMap<u64, MockConnection>>,
    accepted: AtomicUsize,
}

#[derive(Default)]
pub(super) struct FaultState {
    pub fault: Option<Fault>,
    /// What the watch cache holds, while it stands still.
    pub stale: Option<MockStore>,
}

/// The switches of one connection.
#[derive(Clone, Default)]
pub(super) struct MockConnection {
    pub id: u64,
    pub reset: CancellationToken,
    pub go_away: CancellationToken,
    forgotten: CancellationToken,
}

impl Server {
    pub(super) fn start(cluster: Arc<MockClusterState>, address: SocketAddr) -> anyhow::Result<Self> {
        let reservation = bind(address)?;
        // As under kubeadm, a certificate names no peer's address.
        let names = ["kubernetes", "kubernetes.default.svc", &address.ip().to_string(), &FRONT_IP.to_string()];
        let server = Self(Arc::new(MockServerState {
            tls: Mutex::new(tls::server(&cluster.server_ca.serving(&names)?, true)?),
            cluster,
            fault_state: watch::Sender::default(),
            watches: AtomicUsize::new(0),
            version: Mutex::new("v1.34.3".into()),
            address: reservation.local_addr()?,
            _reservation: reservation,
            listening: Mutex::default(),
            connections: Mutex::default(),
            accepted: AtomicUsize::new(0),
        }));
        server.heal()?;
        Ok(server)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// Replaces any earlier fault. Only [`Self::heal`] undoes [`Fault::Terminated`].
    pub fn fail(&self, fault: Fault) {
        let stalls = matches!(fault, Fault::StorageLoss | Fault::StalledCache | Fault::Hung);
        let stale = stalls.then(|| self.0.cluster.store.borrow().clone());
        self.0.fault_state.send_replace(FaultState { fault: Some(fault), stale });
        if fault == Fault::Terminated {
            lock(&self.0.listening).take().inspect(|listening| listening.cancel());
            self.reset_connections();
        }
    }

    pub fn heal(&self) -> anyhow::Result<()> {
        self.0.fault_state.send_replace(FaultState::default());
        let mut listening = lock(&self.0.listening);
        if listening.is_none() {
            let listener = bind(self.address())?.listen(1024)?;
            let server = self.clone();
            let stop = listening.insert(self.0.cluster.stop.child_token()).clone();
            tokio::spawn(stop.run_until_cancelled_owned(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    server.adopt(socket);
                }
            }));
        }
        Ok(())
    }

    pub fn reset_connections(&self) {
        lock(&self.0.connections).values().for_each(|connection| connection.reset.cancel());
    }

    /// Sends GOAWAY on every connection, and goes on serving.
    pub fn go_away(&self) {
        lock(&self.0.connections).values().for_each(|connection| connection.go_away.cancel());
    }

    /// Silences one connection for good, as a firewall does that has lost its state.
    pub fn forget(&self, id: u64) {
        lock(&self.0.connections).get(&id).inspect(|connection| connection.forgotten.cancel());
    }

    /// New connections get this serving certificate, and only TLS 1.2 and HTTP/1.1 unless `modern`.
    pub fn present(&self, identity: &Identity, modern: bool) -> anyhow::Result<()> {
        *lock(&self.0.tls) = tls::server(identity, modern)?;
        Ok(())
    }

    pub fn set_version(&self, version: &str) {
        version.clone_into(&mut lock(&self.0.version));
    }

    /// The open connections.
    pub fn connections(&self) -> Vec<u64> {
        lock(&self.0.connections).keys().copied().collect()
    }

    /// How many connections it has ever accepted.
    pub fn accepted(&self) -> usize {
        self.0.accepted.load(Ordering::Relaxed)
    }

    /// The open watches, other than the proxy's own.
    pub fn watches(&self) -> usize {
        self.0.watches.load(Ordering::Relaxed)
    }

    pub(super) fn fault(&self) -> Option<Fault> {
        self.0.fault_state.borrow().fault
    }

    pub(super) fn adopt(&self, socket: TcpStream) {
        if self.fault() == Some(Fault::Terminated) {
            return;
        }
        let id = self.0.cluster.connections.fetch_add(1, Ordering::Relaxed);
        let connection = MockConnection { id, reset: self.0.cluster.stop.child_token(), ..MockConnection::default() };
        self.0.accepted.fetch_add(1, Ordering::Relaxed);
        lock(&self.0.connections).insert(id, connection.clone());
        let server = self.clone();
        tokio::spawn(async move {
            // A connection's errors are its peer's business.
            let _ = server.drive(socket, &connection).await;
            lock(&server.0.connections).remove(&id);
        });
    }

    /// Silence is a connection that is not polled.
    async fn drive(&self, socket: TcpStream, connection: &MockConnection) -> anyhow::Result<()> {
        socket.set_nodelay(true)?;
        let handle = SockRef::from(&socket).try_clone()?;
        let mut serving = pin!(self.serve(socket, connection));
        let mut fault_state = self.0.fault_state.subscribe();
        loop {
            let forgotten = connection.forgotten.is_cancelled();
            let silent = forgotten || fault_state.borrow_and_update().fault == Some(Fault::Silent);
            tokio::select! {
                biased;
                () = connection.reset.cancelled() => return Ok(handle.set_linger(Some(Duration::ZERO))?),
                () = connection.forgotten.cancelled(), if !forgotten => {}
                _ = fault_state.changed() => {}
                result = &mut serving, if !silent => return result,
            }
        }
    }

    async fn serve(&self, socket: TcpStream, connection: &MockConnection) -> anyhow::Result<()> {
        let acceptor = TlsAcceptor::from(lock(&self.0.tls).clone());
        let stream = acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates();
        let certificate = chain.and_then(|chain| PresentedCertificate::new(chain, &self.0.cluster.client_ca));
        let service =
            service_fn(|request| api::receive(self.clone(), connection.clone(), certificate.clone(), request));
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
