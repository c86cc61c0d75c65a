//! A handle on one connection, through which health tracking reads its activity, pings it and closes it.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use h2::{Ping, PingPong};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::network::Io;
use crate::health::{Activity, ConnectionId};

/// A link of 64 kbit/s brings this much within the time that a connection may be blocked.
const PROGRESS_BYTES: usize = 16 << 10;

static OPENED: AtomicU64 = AtomicU64::new(0);

pub struct ConnHandle {
    pub id: ConnectionId,
    last_alive: Mutex<Instant>,
    last_progress: Mutex<Instant>,
    received: AtomicU64,
    pub(super) streams: AtomicUsize,
    pub(super) used: AtomicBool,
    /// New requests prefer another connection.
    pub(super) avoided: AtomicBool,
    /// It takes no new request.
    pub(super) retired: AtomicBool,
    was_reset: AtomicBool,
    abandoned: CancellationToken,
    /// Its socket has been dropped.
    ended: CancellationToken,
    pinger: tokio::sync::Mutex<Option<PingPong>>,
    task: OnceLock<AbortHandle>,
}

impl ConnHandle {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            id: ConnectionId(OPENED.fetch_add(1, Relaxed)),
            last_alive: Mutex::new(Instant::now()),
            last_progress: Mutex::new(Instant::now()),
            received: AtomicU64::new(0),
            streams: AtomicUsize::new(0),
            used: AtomicBool::new(false),
            avoided: AtomicBool::new(false),
            retired: AtomicBool::new(false),
            was_reset: AtomicBool::new(false),
            abandoned: CancellationToken::new(),
            ended: CancellationToken::new(),
            pinger: tokio::sync::Mutex::default(),
            task: OnceLock::new(),
        })
    }

    /// Runs the connection until it ends or is closed. Dropping `driver` fails every stream on it.
    pub(super) async fn run(&self, driver: impl Future + Send + 'static, pinger: Option<PingPong>) {
        *self.pinger.lock().await = pinger;
        self.task.get_or_init(|| tokio::spawn(async { _ = driver.await }).abort_handle());
    }

    pub fn heard(&self) -> Instant {
        *self.last_alive.lock()
    }

    /// How many bytes have arrived.
    pub(super) fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    pub fn activity(&self) -> Activity {
        Activity {
            heard: self.heard(),
            progressed: *self.last_progress.lock(),
            streams: self.streams.load(Relaxed),
            used: self.used.swap(false, Relaxed),
            retired: self.retired.load(Relaxed),
            was_reset: self.was_reset.load(Relaxed),
        }
    }

    /// Returns whether the pong came. It has no time limit of its own.
    pub async fn ping(&self) -> bool {
        match &mut *self.pinger.lock().await {
            Some(pinger) => pinger.ping(Ping::opaque()).await.is_ok(),
            None => false,
        }
    }

    /// Waits until no ping is unanswered.
    pub async fn pong(&self) {
        drop(self.pinger.lock().await);
    }

    pub fn avoid(&self, avoided: bool) {
        self.avoided.store(avoided, Relaxed);
    }

    /// Retires the connection, and wakes the requests that can move to another without loss.
    pub fn abandon(&self) {
        self.retired.store(true, Relaxed);
        self.abandoned.cancel();
    }

    pub async fn abandoned(&self) {
        self.abandoned.cancelled().await;
    }

    pub fn close(&self) {
        self.retired.store(true, Relaxed);
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

/// A socket that records in its [`ConnHandle`] when the peer last sent or acknowledged something.
pub struct Metered {
    io: Box<dyn Io>,
    conn: Arc<ConnHandle>,
    /// The last write found no room. Only the peer's acknowledgements make more.
    blocked: bool,
    /// Bytes read since the last progress.
    trickled: usize,
}

impl Metered {
    pub fn new(io: Box<dyn Io>, conn: Arc<ConnHandle>) -> Self {
        Self { io, conn, blocked: false, trickled: 0 }
    }

    fn mark_alive(&mut self, bytes: usize) {
        let now = Instant::now();
        *self.conn.last_alive.lock() = now;
        self.trickled += bytes;
        if self.trickled >= PROGRESS_BYTES {
            self.trickled = 0;
            *self.conn.last_progress.lock() = now;
        }
    }

    fn wrote(&mut self, result: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if std::mem::replace(&mut self.blocked, result.is_pending()) && matches!(result, Poll::Ready(Ok(_))) {
            self.mark_alive(PROGRESS_BYTES);
        }
        result
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.conn.ended.cancel();
    }
}

impl AsyncRead for Metered {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buffer))
            .inspect_err(|error| self.conn.was_reset.store(error.kind() == io::ErrorKind::ConnectionReset, Relaxed))?;
        let bytes = buffer.filled().len() - before;
        self.conn.received.fetch_add(bytes as u64, Relaxed);
        self.mark_alive(bytes);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write(cx, bytes);
        self.wrote(result)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.io).poll_write_vectored(cx, slices);
        self.wrote(result)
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
