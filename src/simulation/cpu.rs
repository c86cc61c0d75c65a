//! A server's CPU: one queue, in which each request and each handshake takes its time.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::clock::{ms, secs};

/// What a TLS handshake costs, in requests.
pub const HANDSHAKE: f64 = 3.0;
/// What a 429 costs.
pub const REJECTION: f64 = 0.5;
/// Flow control rejects a request that would wait longer.
const QUEUE_LIMIT: Duration = secs(10);
/// For this long after a start, all work costs [`COLD_FACTOR`] times as much.
const COLD_FOR: Duration = secs(10);
const COLD_FACTOR: f64 = 2.0;
/// A connection's own task, which answers pings, waits for this part of the queue.
const RUN_QUEUE_DIVISOR: u32 = 4;

pub struct Cpu {
    /// Zero for a server that never tires.
    per_request: Mutex<Duration>,
    busy_until: Mutex<Instant>,
    cold_until: Mutex<Instant>,
}

impl Cpu {
    pub fn unlimited() -> Self {
        Self { per_request: Mutex::default(), busy_until: Instant::now().into(), cold_until: Instant::now().into() }
    }

    pub fn limit(&self, per_request: Duration) {
        *self.per_request.lock() = per_request;
    }

    pub fn restart(&self) {
        *self.busy_until.lock() = Instant::now();
        *self.cold_until.lock() = Instant::now() + COLD_FOR;
    }

    pub fn is_full(&self) -> bool {
        self.backlog() > QUEUE_LIMIT
    }

    /// Queues the work of so many `requests`. It takes its time even if nobody waits for it any more.
    pub async fn work(&self, requests: f64) {
        let per_request = *self.per_request.lock();
        if per_request.is_zero() {
            return;
        }
        let now = Instant::now();
        let factor = if now < *self.cold_until.lock() { COLD_FACTOR } else { 1.0 };
        let done = now + self.backlog() + per_request.mul_f64(requests * factor);
        *self.busy_until.lock() = done;
        sleep_until(done).await;
    }

    /// Runs a task that must wait for the CPU each time that it wakes.
    pub async fn schedule<T>(&self, task: impl Future<Output = T>) -> T {
        let mut task = pin!(task);
        loop {
            let wait = self.backlog() / RUN_QUEUE_DIVISOR;
            if wait >= ms(10) {
                sleep(wait).await;
            }
            if let Poll::Ready(output) = futures_util::poll!(&mut task) {
                return output;
            }
            futures_util::pending!();
        }
    }

    fn backlog(&self) -> Duration {
        *self.busy_until.lock() - Instant::now()
    }
}
