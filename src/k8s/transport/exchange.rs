//! Sends one request on a connection, and waits for its response headers.

use std::sync::atomic::Ordering::Relaxed;

use http::Response;
use http_body_util::{Either, Full};
use tokio_util::task::AbortOnDropHandle;

use super::connection::HttpSender;
use super::{Download, Failure, Head, Payload, Slot, body, strip_hop_by_hop};
use crate::base::staging::StagedFault;
use crate::health::state::Blame;

impl Slot {
    pub async fn send(self, head: &Head, payload: &mut Payload) -> Result<Response<Download>, Failure> {
        let Some(stage) = self.0.stage.clone() else { return self.exchange(head, payload).await };
        let server = self.0.target.address;
        if stage.server().is_some() && head.needs_storage() {
            stage.gate(server, StagedFault::StorageLoss).open().await;
        }
        let gate = head.is_watch().then(|| stage.gate(server, StagedFault::StorageLoss));
        Ok(self.exchange(head, payload).await?.map(|body| body.behind(gate)))
    }

    async fn exchange(self, head: &Head, payload: &mut Payload) -> Result<Response<Download>, Failure> {
        let connection = self.0.clone();
        let closed = |error: &dyn std::fmt::Display| {
            connection.conn.retired.store(true, Relaxed);
            Failure::never_sent(Blame::Exchange, format!("the connection had closed: {error}"))
        };
        let spent = || Failure::never_sent(Blame::Ourselves, "the request's body has already been sent");
        match &connection.sender {
            _ if payload.is_spent() => Err(spent()),
            HttpSender::Http2(sender) => {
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
                if let Some(task) = uploading {
                    task.detach();
                }
                Ok(response.map(|stream| Download::http2(stream, connection.account.as_deref(), self)))
            }
            HttpSender::Http1(sender) => {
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
