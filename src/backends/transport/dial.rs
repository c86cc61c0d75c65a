//! Opens one verified connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::uri::Authority;
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::io::InspectReader;

use super::connection::{MAX_STREAMS, Sender};
use super::pulse::Pulse;
use super::{Connection, Failure};
use crate::backends::{Backend, HostPort};
use crate::config::Config;
use crate::credentials::{Credentials, Handshake};
use crate::policy::member::Member;
use crate::policy::state::Cause;

/// The kernel backs off for seconds between SYNs; a server that returns must be found sooner.
const RECONNECT: Duration = Duration::from_millis(400);
/// Tunnels have no pings, so only TCP can notice that their server is gone.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
/// Fewer, larger frames cost less CPU for each byte of a list.
const MAX_FRAME: u32 = 256 << 10;
/// rustls reads 4 KiB at a time, which would be 256 system calls for each MiB of a list.
const READ_BUFFER: usize = 128 << 10;

/// Each kind of traffic has connections of its own, so that none can delay another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lane {
    Lease,
    Watch,
    Other,
    Tunnel,
}

/// How a server is addressed.
#[derive(Clone, Debug)]
pub struct Target {
    pub address: SocketAddr,
    pub authority: Authority,
    pub prefix: String,
    entry: bool,
}

impl Target {
    pub fn new(address: SocketAddr, member: &Member, credentials: &Credentials) -> Result<Self, Failure> {
        let server = &credentials.server;
        // A gateway may route by this name, and an API server ignores it.
        let authority = HostPort::from(server).to_string();
        // A prefix belongs to a gateway in front of the API servers, never to one that the cluster lists.
        let prefix = if member.is_named() || !member.discovered { server.prefix.clone() } else { String::new() };
        let authority = authority.parse().map_err(super::head::unaddressable)?;
        Ok(Self { address, authority, prefix, entry: member.hides_others() })
    }
}

/// With a `backend`, the connection is pinged often and reports to it. With none, it is pinged as client-go's are.
pub async fn dial(
    target: Target,
    lane: Lane,
    with_certificate: bool,
    credentials: &Credentials,
    config: &Config,
    backend: Option<Arc<Backend>>,
) -> Result<Arc<Connection>, Failure> {
    let pulse = Arc::new(Pulse::new(lane, backend));
    let upstream = credentials.upstream.clone();
    let open = async {
        let handshake = Handshake { entry: target.entry, with_certificate, http1_only: lane == Lane::Tunnel };
        let connector = upstream.connector(handshake).map_err(io::Error::other)?;
        // Reads that are larger than the buffer go past it.
        let buffer = if lane == Lane::Other { READ_BUFFER } else { 1 };
        let tcp = BufReader::with_capacity(buffer, connect(target.address).await?);
        let tls = connector.connect(upstream.name.clone(), tcp).await?;
        let http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
        let listener = pulse.clone();
        let io = InspectReader::new(tls, move |_| listener.hear());
        if !http2 {
            let (sender, driver) =
                hyper::client::conn::http1::handshake(TokioIo::new(io)).await.map_err(io::Error::other)?;
            tokio::spawn(pulse.clone().drive(driver.with_upgrades(), None));
            return Ok(Sender::Http1(sender.into()));
        }
        let window = if lane == Lane::Watch { config.watch_window_bytes } else { config.stream_window_bytes } as u32;
        let (sender, mut driver) = h2::client::Builder::new()
            .initial_window_size(window)
            // Covers every stream's window, or a few stalled readers would block them all.
            .initial_connection_window_size(window * MAX_STREAMS as u32)
            .max_frame_size(MAX_FRAME)
            .max_header_list_size(config.max_header_bytes as u32)
            // Late frames for cancelled hedges count as errors, and enough of them would close the connection.
            .max_local_error_reset_streams(None)
            .enable_push(false)
            .handshake(io)
            .await
            .map_err(io_error)?;
        // The first pong shows that the server accepted us, and follows its limit on streams.
        let mut ping = driver.ping_pong().ok_or(io::ErrorKind::Unsupported)?;
        tokio::select! {
            biased;
            ended = &mut driver => return Err(ended.map_or_else(io_error, |()| io::ErrorKind::UnexpectedEof.into())),
            pong = ping.ping(h2::Ping::opaque()) => pong.map_err(io_error)?,
        };
        tokio::spawn(pulse.clone().drive(driver, Some(ping)));
        Ok(Sender::Http2(sender))
    };
    match timeout(config.connect_timeout, open).await {
        Ok(Ok(sender)) => Ok(Arc::new(Connection { sender, pulse, target, upstream })),
        Ok(Err(error)) => Err(Failure::connecting(&error)),
        Err(_) => Err(Failure::never_sent(Cause::Silent, format!("no connection in {:?}", config.connect_timeout))),
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let again = async {
        sleep(RECONNECT).await;
        loop {
            if let Ok(result) = timeout(RECONNECT, TcpStream::connect(address)).await {
                return result;
            }
        }
    };
    // The first try stays open, for links that are slower than `RECONNECT`.
    let stream = tokio::select! { first = TcpStream::connect(address) => first?, later = again => later? };
    stream.set_nodelay(true)?;
    let keepalive = socket2::TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE / 6);
    socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    Ok(stream)
}

fn io_error(error: h2::Error) -> io::Error {
    let text = error.to_string();
    error.into_io().unwrap_or_else(|| io::Error::other(text))
}
