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
    stream: Arc<Stream>,
}

/// One chunk, which the connection drops when it has written it.
pub struct Parcel {
    data: Bytes,
    stream: Arc<Stream>,
    _charge: Charge,
}

/// It lasts until the last parcel has been written, which may be long after the body has ended.
struct Stream {
    account: Arc<Account>,
    parcels: AtomicUsize,
    all_written: AtomicWaker,
    _charge: Option<Charge>,
}

impl<B> SendBody<B> {
    /// `charge` is for the stream itself.
    pub fn new(body: B, account: Arc<Account>, charge: Option<Charge>) -> Self {
        let stream = Stream { account, parcels: AtomicUsize::new(0), all_written: AtomicWaker::new(), _charge: charge };
        Self { body, stream: Arc::new(stream) }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for SendBody<B> {
    type Data = Parcel;
    type Error = B::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Parcel>, B::Error>>> {
        let Self { body, stream } = self.get_mut();
        if stream.parcels.load(SeqCst) > 0 && stream.account.share().is_tight() {
            stream.all_written.register(cx.waker());
            if stream.parcels.load(SeqCst) > 0 {
                return Poll::Pending;
            }
        }
        let wrap = |data: Bytes| {
            stream.parcels.fetch_add(1, SeqCst);
            let charge = stream.account.charge(Use::Unsent, data.len() as u64 + 4 * CHUNK_OVERHEAD);
            Parcel { data, stream: stream.clone(), _charge: charge }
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

impl Buf for Parcel {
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

impl Drop for Parcel {
    fn drop(&mut self) {
        if self.stream.parcels.fetch_sub(1, SeqCst) == 1 {
            self.stream.all_written.wake();
        }
    }
}
