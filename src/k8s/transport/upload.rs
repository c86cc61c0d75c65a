//! A request body that flows as it arrives, and is kept meanwhile so that it can be sent again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tower::BoxError;

use crate::k8s::budget::{Account, BLOCK, CHUNK_OVERHEAD, Charge, Use};

pub struct Upload(Arc<Mutex<Recording>>);

/// The body from its start, for one attempt. It fails once a later attempt has begun.
pub(super) struct Replay {
    recording: Arc<Mutex<Recording>>,
    attempt: u32,
    length: SizeHint,
}

struct Recording {
    body: Incoming,
    length: SizeHint,
    account: Arc<Account>,
    kept: VecDeque<(Bytes, Charge)>,
    /// How much more may be kept. `None` once the body can no longer be sent from its start.
    allowance: Option<u64>,
    has_ended: bool,
    attempt: u32,
    /// How many of the kept chunks the latest attempt has had.
    sent: usize,
}

impl Upload {
    /// A body is kept for as long as it is within `limit`, and the budget has room.
    pub fn new(body: Incoming, limit: u64, account: Arc<Account>) -> Self {
        let length = body.size_hint();
        let allowance = Some(if length.lower() > limit { 0 } else { limit });
        let kept = VecDeque::new();
        let recording = Recording { body, length, account, kept, allowance, has_ended: false, attempt: 0, sent: 0 };
        Self(Arc::new(Mutex::new(recording)))
    }

    pub(super) fn is_spent(&self) -> bool {
        self.0.lock().allowance.is_none()
    }

    pub(super) fn replay(&self) -> Option<Replay> {
        let mut recording = self.0.lock();
        recording.allowance?;
        recording.attempt += 1;
        recording.sent = 0;
        Some(Replay { recording: self.0.clone(), attempt: recording.attempt, length: recording.length })
    }
}

/// The request has its answer, and the rest of its body may still be flowing.
impl Drop for Upload {
    fn drop(&mut self) {
        self.0.lock().stop_keeping();
    }
}

impl Recording {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        if let Some((data, _)) = self.kept.get(self.sent) {
            let data = data.clone();
            self.sent += 1;
            if self.allowance.is_none() {
                self.stop_keeping();
            }
            return Poll::Ready(Some(Ok(Frame::data(data))));
        }
        if self.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let is_kept = match &frame {
            Some(Ok(frame)) => frame.data_ref().and_then(|data| self.keep(data)).is_some(),
            Some(Err(_)) => false,
            None => {
                self.has_ended = true;
                true
            }
        };
        if !is_kept {
            self.stop_keeping();
        }
        Poll::Ready(frame)
    }

    fn keep(&mut self, data: &Bytes) -> Option<()> {
        let length = data.len() as u64;
        self.allowance = Some(self.allowance?.checked_sub(length)?);
        let charge = self.account.reserve(Use::Replay, length + 2 * CHUNK_OVERHEAD)?;
        self.kept.push_back((if data.len() < BLOCK { Bytes::copy_from_slice(data) } else { data.clone() }, charge));
        self.sent += 1;
        Some(())
    }

    fn stop_keeping(&mut self) {
        self.allowance = None;
        self.kept.drain(..std::mem::take(&mut self.sent));
    }
}

impl Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut recording = self.recording.lock();
        if recording.attempt != self.attempt {
            return Poll::Ready(Some(Err("the request has been sent elsewhere".into())));
        }
        recording.poll(cx).map_err(BoxError::from)
    }

    fn size_hint(&self) -> SizeHint {
        self.length
    }
}
