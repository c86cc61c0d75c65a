//! Accepts callers' connections, and serves HTTP on each.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tower_http::sensitive_headers::SetSensitiveRequestHeadersLayer;
use tracing::Instrument;

use super::Proxy;
use super::admission::Seat;
use super::caller::Caller;
use super::request::UPLOAD_WINDOW;
use super::socket::Socket;
use super::standby::wait_for_port;
use crate::k8s::budget::Trust;
use crate::k8s::credentials;

/// Time for the connection that was shed to give its descriptor back.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(5);
/// client-go opens another connection when it has this many streams on one.
const MAX_STREAMS: u32 = 4096;
const SEND_BUFFER: usize = 128 << 10;
/// An API server's, for HTTP/1.1.
const IDLE_LIMIT: Duration = Duration::from_secs(90);
/// How long a caller may go on writing after it has been told that its headers are too large.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Entrance {
    Port,
    /// Only the guard comes this way.
    Door,
}

impl Proxy {
    pub(super) async fn accept(self: Arc<Self>, socket: std::net::TcpListener, tls: credentials::Acceptor) {
        let Ok(listener) = wait_for_port(socket, self.options.listen).await else { return };
        self.has_port.store(true, Relaxed);
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                self.admission.shed();
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            self.let_in(stream, &tls, Entrance::Port);
            // In a flood, each connection gets its turn at a handshake before a later one can push it out.
            tokio::task::yield_now().await;
        }
    }

    pub(super) fn let_in(self: &Arc<Self>, stream: TcpStream, tls: &credentials::Acceptor, entrance: Entrance) {
        let (seat, evicted) = self.admission.seat(self.stranger_limit());
        if evicted {
            self.metrics.refused.with_label_values(&["connections"]).inc();
        }
        let this = self.clone();
        let tls = tls.clone();
        self.connections.spawn(async move {
            let closed = seat.closed.clone();
            let seat = Arc::new(seat);
            closed.run_until_cancelled(this.connection(stream, tls, seat.clone(), entrance)).await;
            this.admission.release(&seat);
        });
    }

    async fn connection(
        self: &Arc<Self>,
        stream: TcpStream,
        tls: credentials::Acceptor,
        seat: Arc<Seat>,
        entrance: Entrance,
    ) {
        let config = self.settings.live.load_full();
        let stopping = &self.backends.tasks.stopping;
        _ = stream.set_nodelay(true);
        let handshake = Box::pin(stopping.run_until_cancelled(timeout(config.handshake_timeout, tls.accept(stream))));
        let stream = match handshake.await.map(|ended| ended.unwrap_or_else(|late| Err(late.into()))) {
            Some(Ok(stream)) => stream,
            Some(Err(error)) => {
                self.metrics.refused.with_label_values(&["handshake"]).inc();
                return tracing::debug!("a caller's handshake failed: {error}");
            }
            None => return,
        };
        let session = stream.get_ref().1;
        let public_key = session.peer_certificates().and_then(|chain| credentials::public_key(chain.first()?));
        let may_be_client = public_key.is_some() || !self.backends.reloader.current().uses_certificate;
        let _tether = may_be_client.then(|| self.options.handover.tether(stream.get_ref().0));
        let route = self.backends.own.route.for_stranger(seat.account.clone());
        let caller = Arc::new(Caller {
            seat,
            public_key,
            route,
            is_guard: entrance == Entrance::Door,
            retired: Default::default(),
        });
        // The connection's window covers all of the client's streams, so that no stalled upload can block a renewal.
        let (header_limit, window) = if caller.public_key.is_some() {
            self.trust(&caller, Trust::Client);
            (config.max_header_bytes, UPLOAD_WINDOW * MAX_STREAMS)
        } else {
            (config.max_header_bytes / 8, UPLOAD_WINDOW * 16)
        };

        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT).max_buf_size(header_limit as usize);
        (server.http2())
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(UPLOAD_WINDOW)
            .initial_connection_window_size(window)
            .max_send_buf_size(SEND_BUFFER)
            .max_header_list_size(header_limit as u32)
            // A kubelet that deletes a pod cancels many watches at once.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize / 4);
        let service = tower::ServiceBuilder::new()
            .layer(SetSensitiveRequestHeadersLayer::new([http::header::AUTHORIZATION]))
            .service_fn({
                let this = self.clone();
                let caller = caller.clone();
                move |request: http::Request<hyper::body::Incoming>| {
                    let span = tracing::debug_span!("request", method = %request.method(), path = request.uri().path());
                    let this = this.clone();
                    let caller = caller.clone();
                    // Boxed, so that an open watch does not keep the memory that opening it took.
                    Box::pin(async move { Ok::<_, Infallible>(this.handle(&caller, request).await) }.instrument(span))
                }
            });
        let (socket, returned) = Socket::new(stream, caller.seat.account.clone());
        let served = {
            let mut serving =
                pin!(server.serve_connection_with_upgrades(TokioIo::new(socket), TowerToHyperService::new(service)));
            let ended = tokio::select! {
                biased;
                served = &mut serving => Some(served),
                () = stopping.cancelled() => None,
                () = caller.retired.notified() => None,
            };
            match ended {
                Some(served) => served,
                None => {
                    serving.as_mut().graceful_shutdown();
                    serving.await
                }
            }
        };
        if served.is_err_and(|error| error.downcast_ref().is_some_and(hyper::Error::is_parse_too_large)) {
            self.metrics.refused.with_label_values(&["headers"]).inc();
            // Closing with bytes unread would reset the connection, and the caller would never see its 431.
            let discard = async { tokio::io::copy(&mut returned.await.ok()?, &mut tokio::io::sink()).await.ok() };
            Box::pin(stopping.run_until_cancelled(timeout(LINGER, discard))).await;
        }
    }
}
