//! One open connection, and the right to send one request on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use bytes::Bytes;
use http_body_util::{Either, Full};

use super::DialTarget;
use super::handle::ConnHandle;
use super::upload::Replay;
use crate::base::staging::Stage;
use crate::k8s::budget::Account;
use crate::k8s::credentials::Upstream;

/// An API server's default. h2 would queue further streams without bound, so we count them and open more connections.
pub(super) const MAX_STREAMS: usize = 100;

pub struct Connection {
    pub(super) sender: HttpSender,
    pub conn: Arc<ConnHandle>,
    pub(super) target: DialTarget,
    pub(super) upstream: Arc<Upstream>,
    /// What arrives on it counts against this.
    pub(super) account: Option<Arc<Account>>,
    pub(super) stage: Option<Stage>,
}

pub(super) enum HttpSender {
    Http2(h2::client::SendRequest<Bytes>),
    Http1(tokio::sync::Mutex<hyper::client::conn::http1::SendRequest<Either<Full<Bytes>, Replay>>>),
}

pub struct Slot(pub(super) Arc<Connection>);

impl Connection {
    /// It takes no new request: it has ended, been sent GOAWAY, or been given up.
    pub(super) fn is_closed(&self) -> bool {
        self.conn.retired.load(Relaxed)
            || match &self.sender {
                HttpSender::Http2(sender) => {
                    matches!(
                        sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
                        std::task::Poll::Ready(Err(_))
                    )
                }
                HttpSender::Http1(sender) => sender.try_lock().is_ok_and(|sender| sender.is_closed()),
            }
    }

    /// One stream is kept free for a check of this very connection.
    pub(super) fn has_room(&self) -> bool {
        let limit = match &self.sender {
            HttpSender::Http2(sender) => sender.current_max_send_streams().min(MAX_STREAMS),
            HttpSender::Http1(_) => 1,
        };
        self.conn.streams.load(Relaxed) < limit.saturating_sub(1).max(1)
    }

    pub fn slot(self: &Arc<Self>) -> Slot {
        self.conn.streams.fetch_add(1, Relaxed);
        self.conn.used.store(true, Relaxed);
        Slot(self.clone())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.conn.retired.store(true, Relaxed);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.conn.streams.fetch_sub(1, Relaxed);
    }
}
