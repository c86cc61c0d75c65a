//! Passes a TCP connection on unopened, so that the caller does TLS with the API server itself.
//!
//! Nothing here holds a key, or looks at a byte. It knows only how many passed, and when.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::InspectReader;

use super::network::{Io, Network};
use super::waiting::CallerWait;

/// client-go's own limit on a dial.
const DIAL_LIMIT: Duration = Duration::from_secs(30);
/// client-go relists after a watch that ends within a second of its opening. A caller that has sent nothing for this
/// long has no such watch, and most likely no request in flight.
const IDLE_AFTER: Duration = Duration::from_millis(1300);
/// How often a wait for the moment to close looks at the connection.
const LOOK_AGAIN: Duration = Duration::from_millis(50);
/// How long a server may go on sending after its caller has hung up.
const LINGER: Duration = Duration::from_secs(30);
const UP_BUFFER: usize = 8 << 10;
const DOWN_BUFFER: usize = 64 << 10;

/// Connects to the first of `servers` that answers. Each has `head_start` to itself, unless it fails sooner.
pub async fn dial(
    network: &dyn Network,
    servers: &[SocketAddr],
    head_start: Duration,
) -> Option<(SocketAddr, Box<dyn Io>)> {
    let mut untried = servers.iter();
    let mut dials = FuturesUnordered::new();
    loop {
        let dial = |&address| async move { (address, timeout(DIAL_LIMIT, network.connect(address)).await) };
        if let Some(address) = untried.next() {
            dials.push(dial(address));
        }
        let ended = tokio::select! {
            biased;
            ended = dials.next() => ended?,
            () = sleep(head_start), if untried.len() > 0 => continue,
        };
        if let (address, Ok(Ok(io))) = ended {
            return Some((address, io));
        }
    }
}

#[derive(Default)]
pub struct Traffic {
    pub to_servers: AtomicU64,
    pub to_callers: AtomicU64,
}

/// One relayed connection. Dropping the future of [`Self::carry`] closes both ends, after which client-go resumes
/// its watches.
pub struct Splice<'a> {
    traffic: &'a Traffic,
    wait: Mutex<CallerWait>,
}

impl<'a> Splice<'a> {
    pub fn new(traffic: &'a Traffic) -> Self {
        Self { traffic, wait: Mutex::new(CallerWait::new(Instant::now())) }
    }

    /// Returns when either end has closed the connection.
    pub async fn carry(&self, caller: impl Io, server: impl Io) {
        let (from_caller, to_caller) = tokio::io::split(caller);
        let (from_server, to_server) = tokio::io::split(server);
        let up = copy(from_caller, to_server, UP_BUFFER, |count| {
            self.traffic.to_servers.fetch_add(count, Relaxed);
            self.wait.lock().caller_sent(count, Instant::now());
        });
        let mut down = pin!(copy(from_server, to_caller, DOWN_BUFFER, |count| {
            self.traffic.to_callers.fetch_add(count, Relaxed);
            self.wait.lock().server_sent(count, Instant::now());
        }));
        tokio::select! {
            biased;
            _ = &mut down => {}
            // A server that has stopped reading may still have an answer on its way.
            _ = up => drop(timeout(LINGER, down).await),
        }
    }

    /// Waits for a moment at which closing most likely costs the caller nothing, but for no longer than `limit`.
    pub async fn lull(&self, limit: Duration) {
        _ = timeout(limit, self.until(|wait, now| !wait.is_certain() && now >= wait.last_caller_byte() + IDLE_AFTER))
            .await;
    }

    /// Waits until the caller has no request that may be unanswered, however long that takes.
    pub async fn answered(&self) {
        self.until(|wait, now| now >= wait.ends()).await;
    }

    /// Waits until anything has followed the caller's last request.
    pub async fn heard(&self) {
        self.until(|wait, _| !wait.is_certain()).await;
    }

    /// How long the server has sent nothing but control frames, since it was last asked.
    pub fn silence(&self) -> Duration {
        self.wait.lock().silent_since().elapsed()
    }

    async fn until(&self, holds: impl Fn(&CallerWait, Instant) -> bool) {
        while !holds(&self.wait.lock(), Instant::now()) {
            sleep(LOOK_AGAIN).await;
        }
    }
}

async fn copy(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    buffer: usize,
    count: impl Fn(u64),
) -> io::Result<()> {
    let from = InspectReader::new(from, |bytes: &[u8]| count(bytes.len() as u64));
    tokio::io::copy_buf(&mut BufReader::with_capacity(buffer, from), &mut to).await?;
    to.shutdown().await
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::BoxFuture;
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const REFUSES: u16 = 0;
    const SILENT: u16 = u16::MAX;

    /// A server's port is the milliseconds that it takes to answer.
    struct ByPort;

    impl Network for ByPort {
        fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
            let connect = async move {
                sleep(Duration::from_millis(address.port().into())).await;
                let io: Box<dyn Io> = Box::new(duplex(1).0);
                if address.port() == REFUSES { Err(io::ErrorKind::ConnectionRefused.into()) } else { Ok(io) }
            };
            connect.boxed()
        }

        fn is_local(&self, _: std::net::IpAddr) -> bool {
            false
        }

        fn wall_clock(&self) -> jiff::Timestamp {
            jiff::Timestamp::UNIX_EPOCH
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_server_is_dialled_at_once_after_a_refusal_and_after_the_head_start_in_silence() {
        for (ports, winner, millis) in [
            (&[600, 10][..], Some(600), 600),
            (&[REFUSES, 10], Some(10), 10),
            (&[SILENT, SILENT, 10], Some(10), 2010),
            (&[1500, SILENT], Some(1500), 1500),
            (&[REFUSES, REFUSES], None, 0),
            (&[SILENT], None, 30_000),
            (&[], None, 0),
        ] {
            let servers: Vec<SocketAddr> = ports.iter().map(|&port| ([192, 0, 2, 1], port).into()).collect();
            let began = Instant::now();
            let found = dial(&ByPort, &servers, SECOND).await.map(|(address, _)| address.port());
            assert_eq!((found, began.elapsed().as_millis()), (winner, millis), "{ports:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_still_arrives_after_the_caller_has_finished_and_a_mute_server_is_let_go() {
        let traffic = Traffic::default();
        let splice = Splice::new(&traffic);
        let (mut caller, near) = duplex(64);
        let (far, mut server) = duplex(64);
        let ends = async {
            caller.write_all(b"question").await.unwrap();
            caller.shutdown().await.unwrap();
            let mut asked = Vec::new();
            let mut answered = Vec::new();
            server.read_to_end(&mut asked).await.unwrap();
            server.write_all(b"answer").await.unwrap();
            caller.read_to_end(&mut answered).await.unwrap();
            (asked, answered)
        };
        let both = timeout(2 * LINGER, async { tokio::join!(splice.carry(near, far), ends) });
        assert_eq!(both.await.unwrap().1, (b"question".to_vec(), b"answer".to_vec()));
        assert_eq!((traffic.to_servers.load(Relaxed), traffic.to_callers.load(Relaxed)), (8, 6));
    }

    #[tokio::test(start_paused = true)]
    async fn it_is_idle_over_a_second_after_the_callers_last_byte_or_at_the_limit() {
        for (sends, millis) in [(3, 2000 + IDLE_AFTER.as_millis()), (100, 10_000)] {
            let traffic = Traffic::default();
            let splice = Splice::new(&traffic);
            let (mut caller, near) = duplex(512);
            let (far, _server) = duplex(512);
            let sending = async {
                for _ in 0..sends {
                    caller.write_all(b"x").await.unwrap();
                    sleep(SECOND).await;
                }
                std::future::pending::<()>().await;
            };
            let began = Instant::now();
            tokio::select! {
                () = splice.lull(10 * SECOND) => {}
                () = splice.carry(near, far) => {}
                () = sending => {}
            }
            assert_eq!(began.elapsed().as_millis(), millis);
        }
    }
}
