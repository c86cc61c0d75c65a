//! The body of a response to a read. It is passed on untouched, and reported if it stops.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http_body::{Body, Frame, SizeHint};

use crate::health::HealthEvent;
use crate::k8s::transport::{Download, Failure};
use crate::upstream::monitor::Monitor;

pub struct ReadBody {
    body: Download,
    backend: SocketAddr,
    monitor: Arc<Monitor>,
    /// Runs only while the caller waits for the server, so a slow reader counts against nobody.
    alarm: Option<BoxFuture<'static, ()>>,
}

impl ReadBody {
    pub(super) fn new(body: Download, backend: SocketAddr, monitor: Arc<Monitor>) -> Self {
        Self { body, backend, monitor, alarm: None }
    }
}

impl Body for ReadBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let Self { body, backend, monitor, alarm } = self.get_mut();
        let frame = Pin::new(body).poll_frame(cx);
        if frame.is_ready() {
            *alarm = None;
        } else {
            _ = alarm.get_or_insert_with(|| report_stall(monitor.clone(), *backend).fuse().boxed()).poll_unpin(cx);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

async fn report_stall(monitor: Arc<Monitor>, backend: SocketAddr) {
    monitor.awaiting(backend, tokio::time::sleep(monitor.timing().transfer_has_stalled())).await;
    monitor.send(HealthEvent::ResponseStalled(backend));
}
