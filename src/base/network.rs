//! All that the backends need from the host: TCP, and the time of day. The simulation has a host of its own.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::staging::Stage;

/// Tunnels have no pings, so only TCP can notice that their server is gone.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
/// With no more than this waiting in the kernel, a ping does not queue behind an upload on a slow link, and a write
/// that gets through shows that the peer is acknowledging.
const UNSENT_LIMIT: u32 = 16 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub trait Network: Send + Sync + 'static {
    /// One TCP connect, with no time limit of its own.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>>;
    fn is_local(&self, ip: IpAddr) -> bool;
    fn wall_clock(&self) -> Timestamp;
    /// Whether its TCP is a real one, which gains from repeated acknowledgements.
    fn has_kernel_tcp(&self) -> bool {
        false
    }
    /// Where a drill stages its fault, if one can.
    fn stage(&self) -> Option<&Stage> {
        None
    }
}

/// Whether a connection to `address` ends at this host's socket that listens on `listener`.
pub fn reaches(address: SocketAddr, listener: SocketAddr, is_local: impl Fn(IpAddr) -> bool) -> bool {
    let bound = listener.ip().to_canonical();
    // Linux takes an unspecified destination for loopback.
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    let takes_any = bound.is_unspecified() && (bound.is_ipv6() || ip.is_ipv4());
    address.port() == listener.port() && (ip == bound || (takes_any && is_local(ip)))
}

/// The operating system's sockets and clock.
pub struct System;

impl Network for System {
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
        let connect = async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let socket = socket2::SockRef::from(&stream);
            let keepalive = socket2::TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE / 6);
            socket.set_tcp_keepalive(&keepalive)?;
            // Sandboxed kernels lack it, and do well enough without.
            _ = socket.set_tcp_notsent_lowat(UNSENT_LIMIT);
            Ok(Box::new(stream) as Box<dyn Io>)
        };
        connect.boxed()
    }

    /// Connecting a UDP socket sends nothing; it only asks the kernel which source address it would use.
    fn is_local(&self, ip: IpAddr) -> bool {
        let any: IpAddr = if ip.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
        let source = UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((ip, 9)).and(socket.local_addr()));
        ip.is_loopback() || source.is_ok_and(|source| source.ip() == ip)
    }

    fn wall_clock(&self) -> Timestamp {
        Timestamp::now()
    }

    fn has_kernel_tcp(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_reached_by_every_spelling_of_its_address_and_by_no_other() {
        for (address, listener, expected) in [
            ("127.0.0.1:6443", "127.0.0.1:6443", true),
            ("[::ffff:127.0.0.1]:6443", "127.0.0.1:6443", true),
            ("0.0.0.0:6443", "127.0.0.1:6443", true),
            ("[::]:6443", "[::1]:6443", true),
            ("192.0.2.1:6443", "0.0.0.0:6443", true),
            ("127.0.0.2:6443", "[::]:6443", true),
            ("192.0.2.2:6443", "0.0.0.0:6443", false),
            ("192.0.2.1:6443", "127.0.0.1:6443", false),
            ("[::1]:6443", "0.0.0.0:6443", false),
            ("127.0.0.1:6444", "127.0.0.1:6443", false),
        ] {
            let is_local = |ip: IpAddr| ip.is_loopback() || ip == Ipv4Addr::new(192, 0, 2, 1);
            assert_eq!(reaches(address.parse().unwrap(), listener.parse().unwrap(), is_local), expected, "{address}");
        }
    }
}
