//! A response on its way into a caller's connection, where it counts until it has been written.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;
use http_body::{Body, Frame, SizeHint};

use super::account::Account;
use super::usage::{CHUNK_OVERHEAD, Charge, Use};

pub struct SendBody<B> {
    body: B,
    state: Arc<SendState>,
}

/// One chunk, which the connection drops when it has written it.
pub struct SendChunk {
    data: Bytes,
    state: Arc<SendState>,
    _charge: Charge,
}

/// It lasts until the last chunk has been written, which may be long after the body has ended.
struct SendState {
    account: Arc<Account>,
    unwritten_chunks: AtomicUsize,
    all_written: AtomicWaker,
    _charge: Option<Charge>,
}

impl<B> SendBody<B> {
    /// `charge` is for the stream itself.
    pub fn new(body: B, account: Arc<Account>, charge: Option<Charge>) -> Self {
        let state = SendState {
            account,
            unwritten_chunks: AtomicUsize::new(0),
            all_written: AtomicWaker::new(),
            _charge: charge,
        };
        Self { body, state: Arc::new(state) }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for SendBody<B> {
    type Data = SendChunk;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<SendChunk>, B::Error>>> {
        let Self { body, state } = self.get_mut();
        if state.unwritten_chunks.load(SeqCst) > 0 && state.account.share().is_tight() {
            state.all_written.register(cx.waker());
            if state.unwritten_chunks.load(SeqCst) > 0 {
                return Poll::Pending;
            }
        }
        let wrap = |data: Bytes| {
            state.unwritten_chunks.fetch_add(1, SeqCst);
            let charge = state.account.charge(Use::Unsent, data.len() as u64 + 4 * CHUNK_OVERHEAD);
            SendChunk { data, state: state.clone(), _charge: charge }
        };
        Pin::new(body).poll_frame(cx).map_ok(|frame| frame.map_data(wrap))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Buf for SendChunk {
    fn remaining(&self) -> usize {
        self.data.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.data
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}

impl Drop for SendChunk {
    fn drop(&mut self) {
        if self.state.unwritten_chunks.fetch_sub(1, SeqCst) == 1 {
            self.state.all_written.wake();
        }
    }
}
