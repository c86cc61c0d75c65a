//! Opens one verified connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::time::{Instant, sleep, timeout};

use super::ack_repeater::AckRepeater;
use super::connection::{HttpSender, MAX_STREAMS};
use super::handle::Metered;
use super::{ConnHandle, Connection, DialTarget, Failure, window};
use crate::base::config::{Config, Live};
use crate::base::network::{Io, Network};
use crate::k8s::budget::{Account, MeteredIo, Permit, Trust};
use crate::k8s::credentials::{Credentials, Handshake, TrustedTime};
use crate::policy::classify::Lane;

/// The kernel backs off for seconds between SYNs; a server that returns must be found sooner.
const RECONNECT: Duration = Duration::from_millis(400);
/// Fewer, larger frames cost less CPU for each byte of a list.
const MAX_FRAME: u32 = 256 << 10;
/// rustls reads 4 KiB at a time, which would be 256 system calls for each MiB of a list.
const READ_BUFFER: usize = 128 << 10;
/// The frame size and the read buffer on strangers' connections, which may be many.
const STRANGER_BUFFER: u32 = 32 << 10;

pub struct Dialler {
    pub network: Arc<dyn Network>,
    pub config: Live,
    time: Arc<TrustedTime>,
}

impl Dialler {
    pub fn new(network: Arc<dyn Network>, config: Live) -> Self {
        Self { network, config, time: Arc::default() }
    }

    /// Also returns the first ping's round trip, if the server speaks HTTP/2. With no `permit`, it is in no budget.
    pub async fn dial(
        &self,
        target: DialTarget,
        lane: Lane,
        with_certificate: bool,
        credentials: &Credentials,
        permit: Option<Permit>,
    ) -> Result<(Arc<Connection>, Option<Duration>), Failure> {
        let config = self.config.load_full();
        let conn = ConnHandle::new();
        let upstream = credentials.upstream.clone();
        let account = permit.as_ref().map(|permit| permit.account().clone());
        let open = async {
            // Reads that are larger than the buffer go past it.
            let buffer = match lane {
                Lane::Lease | Lane::Tunnel => 1,
                Lane::Main | Lane::Watch if belongs_to_stranger(account.as_deref()) => STRANGER_BUFFER as usize,
                Lane::Main | Lane::Watch => READ_BUFFER,
            };
            let tcp = BufReader::with_capacity(buffer, Metered::new(self.connect(target.address).await?, conn.clone()));
            let now = self.network.wall_clock();
            let handshake = Handshake { entry: target.entry, with_certificate, http1_only: lane == Lane::Tunnel, now };
            let connector = upstream.connector(handshake, self.time.clone()).map_err(io::Error::other)?;
            let tls = connector.connect(upstream.name.clone(), tcp).await?;
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            let io = MeteredIo::new(tls, permit);
            if is_http2 {
                // Nothing is downloaded on the lease lane.
                let io: Box<dyn Io> = match lane != Lane::Lease && self.network.has_kernel_tcp() {
                    true => Box::new(AckRepeater::new(io, conn.clone())),
                    false => Box::new(io),
                };
                return handshake_http2(io, lane, &config, account.clone(), &conn).await;
            }
            let (sender, driver) =
                hyper::client::conn::http1::handshake(TokioIo::new(io)).await.map_err(io::Error::other)?;
            conn.run(driver.with_upgrades(), None).await;
            Ok((HttpSender::Http1(sender.into()), None))
        };
        let opened = timeout(config.connect_timeout, open)
            .await
            .map_err(|_| Failure::unanswered_dial(config.connect_timeout))?;
        let (sender, round_trip) = opened.map_err(|error| Failure::connecting(&error))?;
        let stage = self.network.stage().cloned();
        Ok((Arc::new(Connection { sender, conn, target, upstream, account, stage }), round_trip))
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Box<dyn Io>> {
        let again = async {
            sleep(RECONNECT).await;
            loop {
                if let Ok(result) = timeout(RECONNECT, self.network.connect(address)).await {
                    return result;
                }
            }
        };
        // The first try stays open, for links that are slower than `RECONNECT`.
        tokio::select! { biased; first = self.network.connect(address) => first, later = again => later }
    }
}

async fn handshake_http2(
    io: impl Io + 'static,
    lane: Lane,
    config: &Config,
    account: Option<Arc<Account>>,
    conn: &ConnHandle,
) -> io::Result<(HttpSender, Option<Duration>)> {
    let widest = if lane == Lane::Watch { config.watch_window_bytes } else { config.stream_window_bytes } as u32;
    let window = account.as_ref().map_or(widest, |account| account.window(widest));
    let (sender, mut driver) = h2::client::Builder::new()
        .initial_window_size(window)
        // Covers every stream's window, or a few stalled readers would block them all.
        .initial_connection_window_size(widest * MAX_STREAMS as u32)
        .max_frame_size(if belongs_to_stranger(account.as_deref()) { STRANGER_BUFFER } else { MAX_FRAME })
        .max_header_list_size(config.max_header_bytes as u32)
        // Late frames for cancelled hedges count as errors, and enough of them would close the connection.
        .max_local_error_reset_streams(None)
        .enable_push(false)
        .handshake(io)
        .await
        .map_err(io_error)?;
    // The first pong shows that the server accepted us, and follows its limit on streams.
    let mut pinger = driver.ping_pong().ok_or(io::ErrorKind::Unsupported)?;
    let pinged = Instant::now();
    tokio::select! {
        biased;
        ended = &mut driver => return Err(ended.map_or_else(io_error, |()| io::ErrorKind::UnexpectedEof.into())),
        pong = pinger.ping(h2::Ping::opaque()) => pong.map_err(io_error)?,
    };
    conn.run(window::follow(driver, window, widest, account), Some(pinger)).await;
    Ok((HttpSender::Http2(sender), Some(pinged.elapsed())))
}

fn belongs_to_stranger(account: Option<&Account>) -> bool {
    account.is_some_and(|account| account.trust() < Trust::Client)
}

fn io_error(error: h2::Error) -> io::Error {
    let text = error.to_string();
    error.into_io().unwrap_or_else(|| io::Error::other(text))
}
