//! What a proxy does besides, when the host's guard stands behind it: it waits for its ports, and answers at the door.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response};
use tokio::net::{TcpStream, UnixListener};
use tokio::time::{Instant, sleep};

use super::Proxy;
use super::caller::Caller;
use super::listener::{ACCEPT_PAUSE, Entrance};
use crate::base::{port, probe_socket};
use crate::health::state::BackendState;
use crate::k8s::credentials::Acceptor;
use crate::telemetry::route::WatchdogCounters;

/// Callers are refused for at most this long after the relay has let go of a port.
const TRY_AGAIN: Duration = Duration::from_millis(20);
/// A guard that has been silent for this long is gone, and what it last said no longer holds.
const TALLY_LASTS: Duration = Duration::from_secs(30);

/// Returns at once if `socket` has its port already.
pub(super) async fn wait_for_port(
    socket: TcpListener,
    address: SocketAddr,
) -> std::io::Result<tokio::net::TcpListener> {
    while port::take(&socket, address).is_err() {
        sleep(TRY_AGAIN).await;
    }
    port::into_async(socket)
}

impl Proxy {
    pub(super) async fn keep_door(self: Arc<Self>, door: UnixListener, tls: Acceptor) {
        // It is only ever read and written, which is the same for both kinds of socket.
        let as_tcp = |stream: tokio::net::UnixStream| TcpStream::from_std(OwnedFd::from(stream.into_std()?).into());
        loop {
            match door.accept().await {
                Ok((stream, _)) if !probe_socket::is_own_user(&stream) => tokio::task::yield_now().await,
                Ok((stream, _)) => _ = as_tcp(stream).map(|stream| self.let_in(stream, &tls, Entrance::Door)),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    pub(super) async fn answer_guard(&self, caller: &Caller, headers: &HeaderMap) -> Response<Bytes> {
        let is_client = || self.identify(caller, headers).is_ok_and(|identity| !identity.stranger);
        // The guard may have seen a new token before we have.
        if !is_client() && headers.contains_key(http::header::AUTHORIZATION) {
            self.backends.reloader.reload().await;
        }
        // Root in a host-network pod can knock too. A plugin gives the guard no token that we would know.
        if is_client() || self.backends.reloader.current().runs_plugin {
            let tally =
                headers.get(probe_socket::TALLY).and_then(|tally| serde_json::from_slice(tally.as_bytes()).ok());
            *self.tally.lock() = tally.map(|tally| (Instant::now(), tally));
        }
        let ranking: Vec<_> = self.backends.monitor.snapshot.ranking().iter().map(|it| it.standing()).collect();
        let active = ranking.first().filter(|active| active.works);
        let entry_failed = ranking.iter().filter(|it| it.member.entry).all(|entry| entry.state == BackendState::Failed);
        let answer = probe_socket::ProbeAnswer {
            knows_client: is_client(),
            has_port: self.has_port.load(Relaxed),
            troubled: active.is_none() || self.leases.seen.lock().last_failed,
            detour: active.filter(|_| entry_failed).map(|active| active.address),
        };
        Response::new(serde_json::to_vec(&answer).unwrap_or_default().into())
    }

    pub(super) fn guards_tally(&self) -> Option<WatchdogCounters> {
        self.tally.lock().clone().filter(|(at, _)| at.elapsed() < TALLY_LASTS).map(|(_, tally)| tally)
    }
}
