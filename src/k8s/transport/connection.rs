//! One open connection, and the right to send one request on it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use bytes::Bytes;
use http::Response;
use http_body_util::{Either, Full};
use tokio_util::task::AbortOnDropHandle;

use super::handle::ConnHandle;
use super::upload::Replay;
use super::{DialTarget, Download, Failure, Head, Payload, body, strip_hop_by_hop};
use crate::health::state::Blame;
use crate::k8s::budget::Account;
use crate::k8s::credentials::Upstream;

/// An API server's default. h2 would queue further streams without bound, so we count them and open more connections.
pub(super) const MAX_STREAMS: usize = 100;

pub struct Connection {
    pub(super) sender: Sender,
    pub conn: Arc<ConnHandle>,
    pub(super) target: DialTarget,
    pub(super) upstream: Arc<Upstream>,
    /// What arrives on it counts against this.
    pub(super) account: Option<Arc<Account>>,
}

pub(super) enum Sender {
    Http2(h2::client::SendRequest<Bytes>),
    Http1(tokio::sync::Mutex<hyper::client::conn::http1::SendRequest<Either<Full<Bytes>, Replay>>>),
}

pub struct Slot(Arc<Connection>);

impl Connection {
    /// It takes no new request: it has ended, been sent GOAWAY, or been given up.
    pub(super) fn is_closed(&self) -> bool {
        self.conn.retired.load(Relaxed)
            || match &self.sender {
                Sender::Http2(sender) => {
                    matches!(
                        sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
                        std::task::Poll::Ready(Err(_))
                    )
                }
                Sender::Http1(sender) => sender.try_lock().is_ok_and(|sender| sender.is_closed()),
            }
    }

    pub(super) fn has_room(&self) -> bool {
        self.conn.streams.load(Relaxed)
            < match &self.sender {
                Sender::Http2(sender) => sender.current_max_send_streams().clamp(1, MAX_STREAMS),
                Sender::Http1(_) => 1,
            }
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

impl Slot {
    pub async fn send(self, head: &Head, payload: &mut Payload) -> Result<Response<Download>, Failure> {
        let connection = self.0.clone();
        let closed = |error: &dyn std::fmt::Display| {
            connection.conn.retired.store(true, Relaxed);
            Failure::never_sent(Blame::Exchange, format!("the connection had closed: {error}"))
        };
        let spent = || Failure::never_sent(Blame::Ourselves, "the request's body has already been sent");
        match &connection.sender {
            _ if payload.is_spent() => Err(spent()),
            Sender::Http2(sender) => {
                let empty = matches!(payload, Payload::Whole(bytes) if bytes.is_empty());
                let request = head.to(&connection.target, true)?;
                let (response, mut stream) = sender.clone().send_request(request, empty).map_err(|e| closed(&e))?;
                let mut uploading = None;
                match payload {
                    Payload::Whole(_) if empty => {}
                    // A failure shows in the response.
                    Payload::Whole(bytes) => _ = stream.send_data(bytes.clone(), true),
                    Payload::Stream(body) => {
                        let task = tokio::spawn(body::upload(body.replay().ok_or_else(spent)?, stream));
                        uploading = Some(AbortOnDropHandle::new(task));
                    }
                }
                let response = response.await.map_err(|error| Failure::awaiting(&error))?;
                // A server may answer before it has read the body.
                uploading.map(AbortOnDropHandle::detach);
                Ok(response.map(|stream| Download::http2(stream, connection.account.as_deref(), self)))
            }
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await.map_err(|error| closed(&error))?;
                let body = match payload {
                    Payload::Whole(bytes) => Either::Left(Full::new(bytes.clone())),
                    Payload::Stream(body) => Either::Right(body.replay().ok_or_else(spent)?),
                };
                let sent = sender.try_send_request(head.to(&connection.target, false)?.map(|()| body)).await;
                let mut response = sent.map_err(|mut error| match error.take_message() {
                    Some(_) => closed(&error.into_error()),
                    None => Failure::broken(&error.into_error()),
                })?;
                if response.status() != http::StatusCode::SWITCHING_PROTOCOLS {
                    strip_hop_by_hop(response.headers_mut());
                }
                Ok(response.map(|body| Download::http1(body, self)))
            }
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.conn.streams.fetch_sub(1, Relaxed);
    }
}
