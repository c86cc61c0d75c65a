//! Accepts callers' connections, and serves HTTP on each.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpStream, UnixListener};
use tokio::time::{sleep, timeout};
use tower_http::sensitive_headers::SetSensitiveRequestHeadersLayer;
use tracing::Instrument;

use super::accept::{ACCEPT_PAUSE, wait_for_port};
use super::admission::ConnectionPermit;
use super::caller::Caller;
use super::request::{UPLOAD_WINDOW, handle};
use super::socket::CallerSocket;
use super::state::ProxyState;
use crate::base::probe_socket;
use crate::k8s::budget::Trust;
use crate::k8s::credentials;

/// client-go opens another connection when it has this many streams on one.
const MAX_STREAMS: u32 = 4096;
const SEND_BUFFER: usize = 128 << 10;
/// How long an HTTP/1.1 connection may be idle. An API server has the same limit.
const IDLE_LIMIT: Duration = Duration::from_secs(90);
/// How long a caller may go on writing after it has been told that its headers are too large.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum ListenerKind {
    Port,
    /// Only the watchdog connects here.
    ProbeSocket,
}

pub async fn accept(state: Arc<ProxyState>, socket: std::net::TcpListener, tls: credentials::Acceptor) {
    let Ok(listener) = wait_for_port(&state, socket, state.options.listen).await else { return };
    state.has_port.store(true, Relaxed);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            state.admission.shed();
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        spawn_connection(&state, stream, &tls, ListenerKind::Port);
        // In a flood, each connection gets its turn at a handshake before a later one can push it out.
        tokio::task::yield_now().await;
    }
}

pub async fn accept_probes(state: Arc<ProxyState>, socket: UnixListener, tls: credentials::Acceptor) {
    // The stream is only read and written, which works the same on both kinds of socket.
    let as_tcp = |stream: tokio::net::UnixStream| TcpStream::from_std(OwnedFd::from(stream.into_std()?).into());
    loop {
        match socket.accept().await {
            Ok((stream, _)) if !probe_socket::is_own_user(&stream) => tokio::task::yield_now().await,
            Ok((stream, _)) => {
                if let Ok(stream) = as_tcp(stream) {
                    spawn_connection(&state, stream, &tls, ListenerKind::ProbeSocket);
                }
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

fn spawn_connection(
    state: &Arc<ProxyState>,
    stream: TcpStream,
    tls: &credentials::Acceptor,
    listener_kind: ListenerKind,
) {
    let (permit, evicted) = state.admission.admit(state.stranger_limit());
    if evicted {
        state.metrics.refused.with_label_values(&["connections"]).inc();
    }
    let shared = state.clone();
    let tls = tls.clone();
    state.connections.spawn(async move {
        let closed = permit.closed.clone();
        let permit = Arc::new(permit);
        closed.run_until_cancelled(serve_connection(&shared, stream, tls, permit.clone(), listener_kind)).await;
        shared.admission.release(&permit);
    });
}

async fn serve_connection(
    state: &Arc<ProxyState>,
    stream: TcpStream,
    tls: credentials::Acceptor,
    permit: Arc<ConnectionPermit>,
    listener_kind: ListenerKind,
) {
    let config = state.settings.live.load_full();
    let stopping = &state.backends.tasks.stopping;
    _ = stream.set_nodelay(true);
    let handshake = Box::pin(stopping.run_until_cancelled(timeout(config.handshake_timeout, tls.accept(stream))));
    let stream = match handshake.await.map(|ended| ended.unwrap_or_else(|late| Err(late.into()))) {
        Some(Ok(stream)) => stream,
        Some(Err(error)) => {
            state.metrics.refused.with_label_values(&["handshake"]).inc();
            tracing::debug!("a caller's handshake failed: {error}");
            return;
        }
        None => return,
    };
    let session = stream.get_ref().1;
    let public_key = session.peer_certificates().and_then(|chain| credentials::public_key(chain.first()?));
    let may_be_client = public_key.is_some() || !state.backends.reloader.current().uses_certificate;
    let _fd_guard = may_be_client.then(|| state.options.handover.tether(stream.get_ref().0));
    let pool = state.backends.internal.pool.for_stranger(permit.account.clone());
    let caller = Arc::new(Caller {
        permit,
        public_key,
        pool,
        is_watchdog: listener_kind == ListenerKind::ProbeSocket,
        retired: Default::default(),
    });
    // The connection's window covers all of the client's streams, so that no stalled upload can block a renewal.
    let (header_limit, window) = if caller.public_key.is_some() {
        state.promote(&caller.permit, Trust::Client);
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
            let state = state.clone();
            let caller = caller.clone();
            move |request: http::Request<hyper::body::Incoming>| {
                let span = tracing::debug_span!("request", method = %request.method(), path = request.uri().path());
                let state = state.clone();
                let caller = caller.clone();
                // Boxed, so that an open watch does not keep the memory that opening it took.
                Box::pin(async move { Ok::<_, Infallible>(handle(&state, &caller, request).await) }.instrument(span))
            }
        });
    let (socket, returned) = CallerSocket::new(stream, caller.permit.account.clone());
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
        state.metrics.refused.with_label_values(&["headers"]).inc();
        // Closing with bytes unread would reset the connection, and the caller would never see its 431.
        let discard = async { tokio::io::copy(&mut returned.await.ok()?, &mut tokio::io::sink()).await.ok() };
        Box::pin(stopping.run_until_cancelled(timeout(LINGER, discard))).await;
    }
}
