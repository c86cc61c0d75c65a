//! Request and response bodies, with backpressure both ways.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::upload::Replay;
use super::{Failure, Slot, Upload};
use crate::base::staging::StageGate;
use crate::k8s::budget::{Account, RecvBody};

/// Above the largest object that etcd stores, in any encoding.
const WHOLE_LIMIT: usize = 8 << 20;

pub enum Payload {
    /// Can be sent any number of times.
    Whole(Bytes),
    /// Can be sent until it is spent.
    Stream(Upload),
}

impl Payload {
    pub const EMPTY: Self = Self::Whole(Bytes::new());

    pub fn is_spent(&self) -> bool {
        matches!(self, Self::Stream(upload) if upload.is_spent())
    }
}

/// Reads from the caller only as fast as the server grants window. A body that breaks is reset, never completed.
pub(super) async fn upload(mut body: Replay, mut stream: h2::SendStream<Bytes>) {
    let sent = async {
        loop {
            let frame = tokio::select! {
                frame = body.frame() => frame,
                _ = poll_fn(|cx| stream.poll_reset(cx)) => return None,
            };
            match frame.transpose().ok()?.map(Frame::into_data) {
                None => return stream.send_data(Bytes::new(), true).ok(),
                Some(Err(trailers)) => return stream.send_trailers(trailers.into_trailers().ok()?).ok(),
                Some(Ok(mut data)) => {
                    while !data.is_empty() {
                        stream.reserve_capacity(data.len());
                        while stream.capacity() == 0 {
                            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
                        }
                        stream.send_data(data.split_to(stream.capacity().min(data.len())), false).ok()?;
                    }
                }
            }
        }
    };
    if sent.await.is_none() {
        stream.send_reset(h2::Reason::CANCEL);
    }
}

/// A response body. Its stream counts against the connection's limit until this is dropped.
pub struct Download {
    source: DownloadSource,
    _slot: Option<Slot>,
    /// By which a drill silences a watch.
    gate: Option<Box<StageGate>>,
}

enum DownloadSource {
    Http2(h2::RecvStream),
    /// HTTP/2, with a backlog that counts against the budget.
    Budgeted(RecvBody),
    Http1(Incoming),
    Whole(Bytes),
}

impl Download {
    pub(super) fn http2(stream: h2::RecvStream, account: Option<&Account>, slot: Slot) -> Self {
        let source = match account {
            Some(account) => DownloadSource::Budgeted(RecvBody::new(stream, account)),
            None => DownloadSource::Http2(stream),
        };
        Self { source, _slot: Some(slot), gate: None }
    }

    pub(super) fn http1(body: Incoming, slot: Slot) -> Self {
        Self { source: DownloadSource::Http1(body), _slot: Some(slot), gate: None }
    }

    pub(super) fn behind(self, gate: Option<StageGate>) -> Self {
        Self { gate: gate.map(Box::new), ..self }
    }

    /// Reads a response that is known to be small to its end.
    pub async fn whole(response: Response<Self>) -> Result<Response<Bytes>, Failure> {
        let (parts, body) = response.into_parts();
        let body = Limited::new(body, WHOLE_LIMIT).collect().await;
        let body = body.map_err(|error| error.downcast().map_or_else(|other| Failure::broken(&other), |own| *own))?;
        Ok(Response::from_parts(parts, body.to_bytes()))
    }
}

impl From<Bytes> for Download {
    fn from(bytes: Bytes) -> Self {
        Self { source: DownloadSource::Whole(bytes), _slot: None, gate: None }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        if let Some(gate) = &mut self.gate {
            ready!(gate.poll_open(cx));
        }
        Poll::Ready(match &mut self.source {
            DownloadSource::Whole(bytes) => (!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))),
            DownloadSource::Http1(body) => {
                ready!(Pin::new(body).poll_frame(cx)).map(|frame| frame.map_err(|e| Failure::broken(&e)))
            }
            DownloadSource::Budgeted(body) => {
                ready!(body.poll_frame(cx)).map(|frame| frame.map_err(|e| Failure::broken(&e)))
            }
            DownloadSource::Http2(stream) => match ready!(stream.poll_data(cx)) {
                Some(data) => Some(data.map_err(|error| Failure::broken(&error)).map(|data| {
                    _ = stream.flow_control().release_capacity(data.len());
                    Frame::data(data)
                })),
                None => ready!(stream.poll_trailers(cx)).ok().flatten().map(|trailers| Ok(Frame::trailers(trailers))),
            },
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            DownloadSource::Http2(stream) => stream.is_end_stream(),
            DownloadSource::Budgeted(body) => body.is_end_stream(),
            DownloadSource::Http1(body) => body.is_end_stream(),
            DownloadSource::Whole(bytes) => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            DownloadSource::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            DownloadSource::Http2(_) | DownloadSource::Budgeted(_) | DownloadSource::Http1(_) => SizeHint::default(),
        }
    }
}
