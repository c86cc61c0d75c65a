//! client-go's transport: one HTTP/2 connection to the kubeconfig's server. It shares no code with the proxy.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt};
use h2::client::SendRequest;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;

use super::proxied::ProxiedClient;
use super::rest::{Body, Transport, TransportError};
use crate::base::network::Io;
use crate::simulation::clock::secs;
use crate::simulation::net::{FLOATING, NodeKind};
use crate::simulation::pki::Pki;
use crate::simulation::world::World;

const DIAL_TIMEOUT: Duration = secs(30);
const HANDSHAKE_TIMEOUT: Duration = secs(10);
const PING_AFTER: Duration = secs(30);
const PING_TIMEOUT: Duration = secs(15);
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

pub struct DirectClient {
    world: Arc<World>,
    tls: TlsConnector,
    /// It dials this proxy's relay in place of the kubeconfig's server.
    relay: Option<Arc<ProxiedClient>>,
    dial: Mutex<Option<Dial>>,
    /// Ends its watches cleanly.
    left: Mutex<CancellationToken>,
}

type Dial = Shared<BoxFuture<'static, Result<DirectConnection, TransportError>>>;

#[derive(Clone)]
struct DirectConnection {
    sender: SendRequest<Bytes>,
    lost_ping: CancellationToken,
    /// `None` through a relay.
    server: Option<usize>,
}

impl DirectClient {
    pub fn new(world: &Arc<World>, pki: &Pki) -> Arc<Self> {
        Self::through(None, world, pki)
    }

    pub fn through(relay: Option<Arc<ProxiedClient>>, world: &Arc<World>, pki: &Pki) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            tls: pki.client(world.tls_time(true)).into(),
            relay,
            dial: Mutex::default(),
            left: Mutex::default(),
        })
    }

    /// The server that its connection leads to.
    pub fn server(&self) -> Option<usize> {
        self.dial.lock().clone()?.now_or_never()?.ok()?.server
    }

    /// Moves to a new connection at no cost but the handshake. Requests that are under way finish on the old one.
    pub fn reconnect(&self) {
        self.dial.lock().take();
        std::mem::take(&mut *self.left.lock()).cancel();
        drop(self.connection());
    }

    fn connection(&self) -> Dial {
        let is_usable = |connection: &DirectConnection| {
            connection.sender.clone().ready().now_or_never().is_none_or(|ready| ready.is_ok())
        };
        let mut current = self.dial.lock();
        current.take_if(|dial| {
            dial.clone().now_or_never().is_some_and(|dialled| !dialled.is_ok_and(|connection| is_usable(&connection)))
        });
        let start = || {
            tokio::spawn(dial(self.world.clone(), self.tls.clone(), self.relay.clone()))
                .map(Result::unwrap)
                .boxed()
                .shared()
        };
        current.get_or_insert_with(start).clone()
    }

    async fn round_trip(&self, mut request: Request<Bytes>) -> Result<Response<Body>, TransportError> {
        *request.uri_mut() = format!("https://{FLOATING}{}", request.uri()).parse().unwrap();
        let (head, body) = request.into_parts();
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let left = if is_watch { self.left.lock().clone() } else { CancellationToken::new() };
        loop {
            let DirectConnection { mut sender, lost_ping, .. } = self.connection().await?;
            let Ok((response, mut stream)) =
                sender.send_request(Request::from_parts(head.clone(), ()), body.is_empty())
            else {
                continue;
            };
            if !body.is_empty() {
                _ = stream.send_data(body.clone(), true);
            }
            let broken = move |error: h2::Error| TransportError {
                why: error.to_string(),
                resumes: !error.is_reset() && !lost_ping.is_cancelled(),
            };
            let mut response = match response.await {
                // Above the last stream of a GOAWAY, so the server never took it.
                Err(error) if error.is_go_away() && error.is_remote() => continue,
                result => result.map_err(&broken)?,
            };
            let window = response.body_mut().flow_control().clone();
            return Ok(response.map(|mut stream| {
                let mut window = window;
                let data = futures_util::stream::poll_fn(move |cx| stream.poll_data(cx));
                data.map(move |data| data.inspect(|data| _ = window.release_capacity(data.len())).map_err(&broken))
                    .take_until(left.cancelled_owned())
                    .boxed()
            }));
        }
    }
}

impl Transport for DirectClient {
    fn send(&self, _: usize, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, TransportError>> {
        self.round_trip(request).boxed()
    }
}

async fn dial(
    world: Arc<World>,
    tls: TlsConnector,
    relay: Option<Arc<ProxiedClient>>,
) -> Result<DirectConnection, TransportError> {
    let broken = |error: std::io::Error| TransportError {
        why: error.to_string(),
        resumes: error.kind() == ErrorKind::ConnectionRefused,
    };
    let mut server = None;
    let connecting = async {
        let socket: Box<dyn Io> = match relay {
            Some(proxy) => Box::new(proxy.dial_relay()),
            None => {
                let socket = timeout(DIAL_TIMEOUT, world.net.connect(NodeKind::Direct, FLOATING)).await??;
                server = Some(socket.host());
                Box::new(socket)
            }
        };
        timeout(HANDSHAKE_TIMEOUT, tls.connect(FLOATING.ip().into(), socket)).await?
    };
    let stream = connecting.await.map_err(broken)?;
    let last_read = Arc::new(Mutex::new(Instant::now()));
    let reader_clock = last_read.clone();
    let (sender, mut driver) = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        // h2 measures this on the real clock, which must not matter.
        .reset_stream_duration(secs(86_400))
        .handshake(InspectReader::new(stream, move |_| *reader_clock.lock() = Instant::now()))
        .await
        .map_err(|error| broken(std::io::Error::other(error)))?;
    let mut ping = driver.ping_pong().unwrap();
    // With the proxy's luck, its retransmissions are in step with the proxy's too. It gives up no sooner for that.
    let ping_after = if world.scenario.same_server.is_some() { secs(1) } else { PING_AFTER };
    let lost_ping = CancellationToken::new();
    let connection = DirectConnection { sender, lost_ping: lost_ping.clone(), server };
    tokio::spawn(async move {
        let pinging = async {
            loop {
                let last = *last_read.lock();
                sleep_until(last + ping_after).await;
                if last == *last_read.lock()
                    && !matches!(
                        timeout(PING_AFTER + PING_TIMEOUT - ping_after, ping.ping(h2::Ping::opaque())).await,
                        Ok(Ok(_))
                    )
                {
                    lost_ping.cancel();
                    return;
                }
            }
        };
        tokio::select! { biased; _ = driver => {}, () = pinging => {} }
    });
    Ok(connection)
}
