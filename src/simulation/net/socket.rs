//! A program's end of a connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::endpoint::Side;
use super::fabric::Fabric;

pub struct Socket {
    fabric: Arc<Mutex<Fabric>>,
    id: u64,
    side: Side,
    shut: bool,
}

impl Socket {
    pub(super) fn new(fabric: Arc<Mutex<Fabric>>, id: u64, side: Side) -> Self {
        Self { fabric, id, side, shut: false }
    }

    pub fn host(&self) -> usize {
        self.fabric.lock().connections[&self.id].host
    }

    /// Takes no more while this much has yet to be sent.
    pub fn limit_unsent(&self, bytes: usize) {
        self.fabric.lock().connections.get_mut(&self.id).unwrap().flows[self.side as usize].unsent_limit = Some(bytes);
    }

    fn shut(&mut self) {
        if !std::mem::replace(&mut self.shut, true) {
            let mut fabric = self.fabric.lock();
            fabric.connections.get_mut(&self.id).unwrap().flows[self.side as usize].close();
            fabric.transmit(self.id, self.side, Instant::now());
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut fabric = self.fabric.lock();
        let connection = fabric.connections.get_mut(&self.id).unwrap();
        let flow = &mut connection.flows[self.side.other() as usize];
        match flow.readable.front_mut() {
            Some(data) => {
                let count = data.len().min(buffer.remaining());
                buffer.put_slice(&data[..count]);
                data.advance(count);
                // The FIN, which was empty from the start, stays for every later read.
                if count > 0 && data.is_empty() {
                    flow.readable.pop_front();
                }
                Poll::Ready(Ok(()))
            }
            None if connection.ends[self.side as usize].reset => {
                Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
            }
            None => {
                flow.reader = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context<'_>, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let mut fabric = self.fabric.lock();
        let connection = fabric.connections.get_mut(&self.id).unwrap();
        if self.shut || connection.ends[self.side as usize].reset {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let flow = &mut connection.flows[self.side as usize];
        let taken = parts.iter().map(|part| flow.write(part)).sum();
        if taken == 0 && parts.iter().any(|part| !part.is_empty()) {
            flow.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        fabric.transmit(self.id, self.side, Instant::now());
        Poll::Ready(Ok(taken))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    /// As a kernel does, this goes on sending what was written, so a request can arrive after its sender gave up.
    fn drop(&mut self) {
        self.shut();
        self.fabric.lock().release(self.id, self.side);
    }
}
