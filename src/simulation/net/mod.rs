//! The network between two nodes and the control plane's hosts. Each node has its own link, with the same faults.

mod endpoint;
mod fabric;
mod flow;
mod link;
mod socket;

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::endpoint::{NodeKind, Side};
use self::fabric::{Fabric, TcpConnection};
pub use self::link::Bandwidth;
pub use self::socket::Socket;
use super::clock::secs;

/// The kubeconfig's server.
pub const FLOATING: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 100)), 6443);
/// Linux's default.
const SYN_RETRIES: u32 = 6;

pub fn address(host: usize) -> SocketAddr {
    SocketAddr::new(Ipv4Addr::new(192, 0, 2, 10 + host as u8).into(), FLOATING.port())
}

pub struct Accepted {
    pub socket: Socket,
    pub node: NodeKind,
    pub dialled: SocketAddr,
    pub connection: u64,
}

pub struct Net {
    fabric: Arc<Mutex<Fabric>>,
    listeners: Mutex<Vec<Option<mpsc::UnboundedSender<Accepted>>>>,
}

impl Net {
    pub fn start(round_trips: &[Duration], rng: &mut fastrand::Rng) -> Self {
        let fabric = Arc::new(Mutex::new(Fabric::new(round_trips, rng)));
        tokio::spawn(pump(fabric.clone()));
        Self { fabric, listeners: Mutex::new(vec![None; round_trips.len()]) }
    }

    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.fabric.lock()
    }

    /// Connections are refused once the receiver is dropped.
    pub fn listen(&self, host: usize) -> mpsc::UnboundedReceiver<Accepted> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.listeners.lock()[host] = Some(sender);
        receiver
    }

    /// Sends no packet, so the peers find out only if something answers at that address later.
    pub fn power_off(&self, host: usize) {
        let mut fabric = self.fabric();
        fabric.hosts[host].powered = false;
        for connection in fabric.connections.values_mut().filter(|connection| connection.host == host) {
            connection.reset(Side::Server);
        }
    }

    pub fn open_connections(&self, node: NodeKind) -> usize {
        let is_open =
            |connection: &&TcpConnection| connection.node == node && !connection.ends[Side::Node as usize].dropped;
        self.fabric().connections.values().filter(is_open).count()
    }

    pub async fn connect(&self, node: NodeKind, dialled: SocketAddr) -> io::Result<Socket> {
        for retry in 0..=SYN_RETRIES {
            let again = Instant::now() + secs(1 << retry);
            if let Some(result) = self.handshake(node, dialled).await {
                return result;
            }
            sleep_until(again).await;
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// `None` if the SYN or its answer is lost.
    async fn handshake(&self, node: NodeKind, dialled: SocketAddr) -> Option<io::Result<Socket>> {
        let began = Instant::now();
        let hosts = self.fabric().hosts.len();
        let mut balanced = self.fabric().balanced.clone();
        let floats = dialled == FLOATING && balanced.is_empty();
        // A balancer that is refused tries the next server.
        balanced.retain(|host| self.listeners.lock()[*host].as_ref().is_some_and(|listener| !listener.is_closed()));
        let host = match dialled {
            FLOATING if balanced.is_empty() => self.fabric().floating[node as usize],
            FLOATING => balanced[fastrand::usize(..balanced.len())],
            _ => (0..hosts).find(|host| address(*host) == dialled)?,
        };
        for to in [Side::Server, Side::Node] {
            let arrival = self.fabric().carry(node, host, to, 0, Instant::now())?;
            sleep_until(arrival).await;
            if !self.fabric().hosts[host].powered {
                return None;
            }
        }
        let Some(listener) = self.listeners.lock()[host].clone().filter(|listener| !listener.is_closed()) else {
            return Some(Err(io::ErrorKind::ConnectionRefused.into()));
        };
        let id = self.fabric().add(TcpConnection::new(node, host, floats, began.elapsed()));
        _ = listener.send(Accepted {
            socket: Socket::new(self.fabric.clone(), id, Side::Server),
            node,
            dialled,
            connection: id,
        });
        Some(Ok(Socket::new(self.fabric.clone(), id, Side::Node)))
    }
}

/// Delivers each packet at its time.
async fn pump(fabric: Arc<Mutex<Fabric>>) {
    let mut timer = pin!(sleep(Duration::ZERO));
    poll_fn(|cx| {
        let mut fabric = fabric.lock();
        fabric.pump = None;
        if let Some(next) = fabric.advance(Instant::now()) {
            timer.as_mut().reset(next);
            if timer.as_mut().poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
        }
        fabric.pump = Some(cx.waker().clone());
        Poll::Pending
    })
    .await
}
