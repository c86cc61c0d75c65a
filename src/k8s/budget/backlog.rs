//! What has arrived of one response, and has not been read.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Bytes, BytesMut};
use http_body::Frame;
use tokio::time::Instant;

use super::shed::Lag;
use super::usage::{BLOCK, CHUNK_OVERHEAD};

#[derive(Debug, thiserror::Error)]
pub enum Interrupted {
    #[error(transparent)]
    Broken(#[from] h2::Error),
    #[error("its reader was too far behind when memory ran out")]
    LetGo,
}

/// The server gets no window back for what is here, so one backlog is at most a window long.
pub(super) struct Backlog {
    /// `None` once it has been let go.
    stream: Option<h2::RecvStream>,
    /// Taken out of `stream`, and ahead of what is still in it.
    queue: VecDeque<Bytes>,
    queued: usize,
    has_read: bool,
    lag: Option<Lag>,
}

impl Backlog {
    pub fn new(stream: h2::RecvStream) -> Self {
        Self { stream: Some(stream), queue: VecDeque::new(), queued: 0, has_read: false, lag: None }
    }

    /// With `limit_to_block`, it hands out no more than a block at a time.
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        limit_to_block: bool,
    ) -> Poll<Option<Result<Frame<Bytes>, Interrupted>>> {
        let Some(stream) = &mut self.stream else { return Poll::Ready(Some(Err(Interrupted::LetGo))) };
        let mut data = match self.queue.pop_front() {
            Some(data) => {
                self.queued -= data.len();
                data
            }
            None => match ready!(stream.poll_data(cx)?) {
                Some(data) => data,
                None => return stream.poll_trailers(cx).map(|end| end.ok().flatten().map(Frame::trailers).map(Ok)),
            },
        };
        if limit_to_block && data.len() > BLOCK {
            let rest = data.split_off(BLOCK);
            self.queued += rest.len();
            self.queue.push_front(rest);
        }
        if limit_to_block || data.len() < BLOCK {
            data = Bytes::copy_from_slice(&data);
        }
        self.has_read = true;
        _ = stream.flow_control().release_capacity(data.len());
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    pub fn is_end_stream(&self) -> bool {
        self.queue.is_empty() && self.stream.as_ref().is_some_and(h2::RecvStream::is_end_stream)
    }

    /// Returns `None` if the reader is not behind.
    pub fn measure(&mut self, now: Instant) -> Option<Lag> {
        let has_read = std::mem::take(&mut self.has_read);
        self.compact(has_read);
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
        let bytes = self.queued as u64 + self.queue.len() as u64 * CHUNK_OVERHEAD;
        self.lag = (bytes > 0).then(|| Lag::observe(self.lag, has_read, bytes, now));
        self.lag
    }

    /// Moves what has arrived into blocks of its own, so that its length is what it costs. Only the large chunks of a
    /// reader that is on its way to them are spared the copy.
    fn compact(&mut self, is_reading: bool) {
        let Some(stream) = &mut self.stream else { return };
        let mut arrived = stream.flow_control().used_capacity().saturating_sub(self.queued);
        let mut block = BytesMut::new();
        // The reader's waker is not lost: it was woken when these bytes arrived.
        while arrived > 0
            && let Poll::Ready(Some(Ok(mut data))) = stream.poll_data(&mut Context::from_waker(Waker::noop()))
        {
            self.queued += data.len();
            arrived = arrived.saturating_sub(data.len());
            if is_reading && block.is_empty() && data.len() >= BLOCK {
                self.queue.push_back(data);
                continue;
            }
            while !data.is_empty() {
                if block.is_empty() {
                    block.reserve(BLOCK.min(data.len() + arrived));
                }
                block.extend_from_slice(&data.split_to(data.len().min(BLOCK - block.len())));
                if block.len() == BLOCK {
                    self.queue.push_back(std::mem::take(&mut block).freeze());
                }
            }
        }
        if !block.is_empty() {
            self.queue.push_back(block.freeze());
        }
    }

    /// Cancels the response at its server. The reader learns of it when it next reads.
    pub fn let_go(&mut self) {
        self.stream = None;
        self.queue = VecDeque::new();
        self.queued = 0;
    }
}
