//! Waiting on conditions, and threads that end with their owner.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use jiff::Timestamp;

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn sleep_until(time: Timestamp) {
    thread::sleep(Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default());
}

#[track_caller]
pub fn wait_until(what: &str, limit: Duration, mut condition: impl FnMut() -> bool) {
    wait_for(what, limit, || condition().then_some(()));
}

/// Polls until `probe` finds something. The pause grows, so that long waits leave the cores to other labs.
#[track_caller]
pub fn wait_for<T>(what: &str, limit: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} for {what}");
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(250)));
    }
}

/// A thread that is stopped and joined when this is dropped.
pub struct Background {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// Runs `work` after each `pause`.
    pub fn every(pause: Duration, mut work: impl FnMut() + Send + 'static) -> Background {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                work();
            }
        });
        Background { stop, thread: Some(thread) }
    }

    pub fn after(pause: Duration, work: impl FnOnce() + Send + 'static) -> Background {
        let mut work = Some(work);
        Background::every(pause, move || {
            if let Some(work) = work.take() {
                work();
            }
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!failed || thread::panicking(), "a background thread failed");
    }
}
