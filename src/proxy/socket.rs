//! A caller's connection, as the HTTP server sees it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

use crate::k8s::budget::{Account, Trust};

/// h2 sets memory aside for every request that it can read before any of them is looked at, and a request can be as
/// short as 13 bytes. So a stranger is read this much at a time, and then waits for its turn.
const TURN_BYTES: usize = 512;
/// In a flood, the client waits for one turn of every stranger's connection, each time that it needs the thread.
const CROWDED_TURN_BYTES: usize = 64;

pub struct CallerSocket<T> {
    /// Only `None` while this is dropped.
    inner: Option<(T, oneshot::Sender<T>)>,
    account: Arc<Account>,
    this_turn: usize,
    /// The caller is not reading what it is sent.
    is_write_blocked: bool,
}

impl<T: Unpin> CallerSocket<T> {
    /// The receiver gets `io` back when the HTTP server drops this.
    pub fn new(io: T, account: Arc<Account>) -> (Self, oneshot::Receiver<T>) {
        let (back, returned) = oneshot::channel();
        (Self { inner: Some((io, back)), account, this_turn: 0, is_write_blocked: false }, returned)
    }

    fn io(&mut self) -> io::Result<Pin<&mut T>> {
        self.inner.as_mut().map(|(io, _)| Pin::new(io)).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    fn wrote(&mut self, cx: &Context<'_>, result: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let was_blocked = std::mem::replace(&mut self.is_write_blocked, result.is_pending());
        if was_blocked && result.is_ready() && self.account.trust() < Trust::Client {
            cx.waker().wake_by_ref();
        }
        result
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for CallerSocket<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.account.trust() == Trust::Client {
            return self.io()?.poll_read(cx, buffer);
        }
        // Read nothing from a caller that does not read, or even our refusals would pile up. The blocked write wakes
        // this task.
        if self.is_write_blocked {
            return Poll::Pending;
        }
        let turn = if self.account.is_crowded() { CROWDED_TURN_BYTES } else { TURN_BYTES };
        let earlier = std::mem::take(&mut self.this_turn);
        if earlier >= turn {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(buffer.remaining().min(turn - earlier)));
        ready!(self.io()?.poll_read(cx, &mut part))?;
        let bytes = part.filled().len();
        buffer.advance(bytes);
        self.this_turn = earlier + bytes;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for CallerSocket<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let result = self.io()?.poll_write(cx, data);
        self.wrote(cx, result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = self.io()?.poll_write_vectored(cx, data);
        self.wrote(cx, result)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.as_ref().is_some_and(|(io, _)| io.is_write_vectored())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io()?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io()?.poll_shutdown(cx)
    }
}

impl<T> Drop for CallerSocket<T> {
    fn drop(&mut self) {
        if let Some((io, back)) = self.inner.take() {
            _ = back.send(io);
        }
    }
}
