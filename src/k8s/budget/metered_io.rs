//! A connection to an API server, which counts against its caller's share and tells the share what arrives.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::account::{Account, CONNECTION_BYTES};
use super::usage::{Charge, Trust, Use};

/// After this much, readers and other connections get their turn. h2 would read on for as long as there is more.
const TURN_BYTES: usize = 512 << 10;

/// The right to have one connection.
pub struct Permit {
    account: Arc<Account>,
    trust: Trust,
    charge: Charge,
}

pub struct MeteredIo<T> {
    io: T,
    permit: Option<Permit>,
    this_turn: usize,
}

impl Permit {
    /// `None` if callers like this one have all the connections that they may.
    pub fn new(account: &Arc<Account>) -> Option<Self> {
        let charge = account.reserve(Use::Connections, CONNECTION_BYTES)?;
        Some(Self { account: account.clone(), trust: account.trust(), charge })
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    fn receive(&mut self, bytes: usize) {
        let share = self.account.share();
        if share.trust != self.trust {
            self.trust = share.trust;
            self.charge = self.account.charge(Use::Connections, CONNECTION_BYTES);
        }
        share.receive(bytes as u64);
    }
}

impl<T> MeteredIo<T> {
    pub fn new(io: T, permit: Option<Permit>) -> Self {
        Self { io, permit, this_turn: 0 }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for MeteredIo<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let earlier = std::mem::take(&mut self.this_turn);
        if earlier >= TURN_BYTES {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))?;
        let bytes = buffer.filled().len() - before;
        self.this_turn = earlier + bytes;
        if let Some(permit) = &mut self.permit {
            permit.receive(bytes);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for MeteredIo<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
