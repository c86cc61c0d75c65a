//! Repeats TCP's acknowledgement when a download pauses, by sending a frame that means nothing.
//!
//! A server with little in flight waits out a doubling timeout for each acknowledgement that is lost. client-go hides
//! that by chance, with a window update for every 4 KiB. h2 sends one for each half of a window.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};

use super::ConnHandle;

/// A pong that nobody asked for. It draws no answer, and changes no state.
const FRAME: [u8; 17] = [0, 0, 8, 6, 1, 0, 0, 0, 0, b'r', b'e', b'p', b'e', b'a', b't', b'e', b'd'];
/// So many bytes earn one frame, so a server gets no more packets than client-go would send it.
const BYTES_PER_FRAME: u64 = 4 << 10;
const MOST_SAVED: u64 = 16 * BYTES_PER_FRAME;
/// Far below TCP's shortest timeout.
const PAUSE: Duration = Duration::from_millis(10);

/// Lies between h2 and TLS.
pub struct AckRepeater<T> {
    io: T,
    /// Counts the socket's bytes, since TLS shows nothing of a record until it is whole.
    conn: Arc<ConnHandle>,
    seen: u64,
    saved: u64,
    /// Nothing has been sent since the last bytes arrived.
    is_owed: bool,
    /// h2 flushes only whole frames, and has written nothing since it last did.
    is_between_frames: bool,
    pause: Pin<Box<Sleep>>,
}

impl<T: AsyncWrite + Unpin> AckRepeater<T> {
    pub fn new(io: T, conn: Arc<ConnHandle>) -> Self {
        let seen = conn.received();
        Self { io, conn, seen, saved: 0, is_owed: false, is_between_frames: false, pause: Box::pin(sleep(PAUSE)) }
    }

    fn count_arrivals(&mut self) {
        let arrived = self.conn.received() - self.seen;
        self.seen += arrived;
        self.saved = (self.saved + arrived).min(MOST_SAVED);
        if arrived > 0 && self.saved >= BYTES_PER_FRAME {
            self.is_owed = true;
            self.pause.as_mut().reset(Instant::now() + PAUSE);
        }
    }

    fn poll_repeat(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_owed || !self.is_between_frames {
            return Poll::Pending;
        }
        ready!(self.pause.as_mut().poll(cx));
        // After a flush, TLS has room for all of it.
        if ready!(Pin::new(&mut self.io).poll_write(cx, &FRAME))? < FRAME.len() {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.is_owed = false;
        self.is_between_frames = false;
        self.saved -= BYTES_PER_FRAME;
        Pin::new(self).poll_flush(cx)
    }

    fn writing(&mut self) -> Pin<&mut T> {
        self.is_owed = false;
        self.is_between_frames = false;
        Pin::new(&mut self.io)
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for AckRepeater<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.io).poll_read(cx, buffer);
        if read.is_ready() {
            return read;
        }
        self.count_arrivals();
        ready!(self.poll_repeat(cx))?;
        Poll::Pending
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for AckRepeater<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writing().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writing().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        self.is_between_frames = true;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing().poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
    use tokio::time::timeout;

    use super::super::Metered;
    use super::*;

    async fn pair() -> (AckRepeater<Metered>, DuplexStream) {
        let (near, far) = duplex(1 << 20);
        let conn = ConnHandle::new();
        let mut client = AckRepeater::new(Metered::new(Box::new(near), conn.clone()), conn);
        client.flush().await.unwrap();
        (client, far)
    }

    /// What the client sends while it reads so many bytes, and then waits for `pause`.
    async fn sent_for(
        bytes: usize,
        pause: Duration,
        (client, server): &mut (AckRepeater<Metered>, DuplexStream),
    ) -> Vec<u8> {
        server.write_all(&vec![0; bytes]).await.unwrap();
        timeout(pause, client.read_to_end(&mut Vec::new())).await.unwrap_err();
        let mut sent = Vec::new();
        server.read_buf(&mut sent).now_or_never();
        sent
    }

    const LONG: Duration = Duration::from_secs(5);

    #[tokio::test(start_paused = true)]
    async fn each_pause_in_a_download_brings_one_frame_and_a_steady_flow_brings_none() {
        let mut pair = pair().await;
        for _ in 0..50 {
            assert_eq!(sent_for(8000, PAUSE / 2, &mut pair).await, b"");
        }
        assert_eq!(sent_for(0, LONG, &mut pair).await, FRAME);
        assert_eq!(sent_for(0, LONG, &mut pair).await, b"");
        assert_eq!(sent_for(1400, LONG, &mut pair).await, FRAME);
    }

    #[tokio::test(start_paused = true)]
    async fn small_events_bring_no_more_frames_than_client_go_sends() {
        let mut pair = pair().await;
        let mut sent = 0;
        for _ in 0..64 {
            sent += sent_for(512, LONG, &mut pair).await.len();
        }
        assert_eq!(sent, 8 * FRAME.len());
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_is_put_into_the_middle_of_a_frame() {
        let mut pair = pair().await;
        pair.0.write_all(b"half").await.unwrap();
        assert_eq!(sent_for(8000, LONG, &mut pair).await, b"half");
    }
}
