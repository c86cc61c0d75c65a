//! The log of a process that must never wait: a thread of its own writes standard error, and lines that it cannot
//! write are dropped and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// A reader that has not taken one line in this time has stopped.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// How much may wait for a reader that is slow but has not stopped.
const QUEUE_BYTES: usize = 1 << 20;

static QUEUE: Mutex<LogQueue> = Mutex::new(LogQueue::new());
static CHANGED: Condvar = Condvar::new();

struct LogQueue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    writing_since: Option<Instant>,
    dropped: u64,
    /// Dropped lines that no notice in the log has counted yet.
    unannounced: u64,
}

impl LogQueue {
    const fn new() -> Self {
        Self { lines: VecDeque::new(), bytes: 0, writing_since: None, dropped: 0, unannounced: 0 }
    }

    fn is_stalled(&self, now: Instant) -> bool {
        self.writing_since.is_some_and(|since| now - since >= STALLED_AFTER)
    }

    fn is_busy(&self) -> bool {
        self.writing_since.is_some() || !self.lines.is_empty()
    }

    fn push(&mut self, line: &[u8], now: Instant) {
        if self.is_stalled(now) || self.bytes + line.len() > QUEUE_BYTES {
            self.drop_line();
        } else {
            self.bytes += line.len();
            self.lines.push_back(line.to_vec());
        }
    }

    fn drop_line(&mut self) {
        self.dropped += 1;
        self.unannounced += 1;
    }
}

/// Queues each write as one whole line, which is how `tracing` writes.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        queue().push(line, Instant::now());
        CHANGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// When this is dropped, the last lines get a moment to be written.
pub struct LogFlushGuard(());

impl Drop for LogFlushGuard {
    fn drop(&mut self) {
        let is_flushing = |queue: &mut LogQueue| queue.is_busy() && !queue.is_stalled(Instant::now());
        CHANGED.wait_while_for(&mut queue(), is_flushing, STALLED_AFTER);
    }
}

/// Starts the thread, and sends panics through it too.
pub fn start() -> io::Result<LogFlushGuard> {
    std::thread::Builder::new().name("log".into()).spawn(|| {
        _ = std::panic::catch_unwind(write_lines);
        // A process whose log has died would fail in silence.
        std::process::abort()
    })?;
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let panic = crate::base::terminal::plain(&panic.to_string().replacen('\n', " ", 1));
        let mut text = format!("thread '{}' {panic}\n", thread.name().unwrap_or("unnamed"));
        let trace = std::backtrace::Backtrace::capture();
        if trace.status() == std::backtrace::BacktraceStatus::Captured {
            text += &trace.to_string();
        }
        _ = LogWriter.write(text.as_bytes());
    }));
    Ok(LogFlushGuard(()))
}

pub fn dropped() -> u64 {
    queue().dropped
}

/// Adds lines that the proxy's other processes dropped.
pub fn add_dropped(count: u64) {
    queue().dropped += count;
}

pub fn problem() -> Option<String> {
    let stalled = queue().is_stalled(Instant::now());
    stalled
        .then(|| "nothing reads standard error, so log lines are dropped; check the log collector and its disk".into())
}

fn write_lines() {
    loop {
        let mut waiting = queue();
        CHANGED.wait_while(&mut waiting, |queue| queue.lines.is_empty());
        let line = waiting.lines.pop_front().unwrap_or_default();
        waiting.bytes -= line.len();
        waiting.writing_since = Some(Instant::now());
        drop(waiting);

        let written = io::stderr().write_all(&line);
        let mut queue = queue();
        queue.writing_since = None;
        if written.is_err() {
            queue.drop_line();
        } else if queue.unannounced > 0 && queue.lines.is_empty() {
            let count = std::mem::take(&mut queue.unannounced);
            let notice = format!("leasegate: standard error did not take every line; {count} were dropped\n");
            queue.push(notice.as_bytes(), Instant::now());
        }
        CHANGED.notify_all();
    }
}

fn queue() -> MutexGuard<'static, LogQueue> {
    QUEUE.lock()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_wait_for_a_slow_reader_and_not_for_a_stopped_one() {
        let now = Instant::now();
        let mut queue = LogQueue { writing_since: Some(now), ..LogQueue::new() };
        queue.push(b"kept\n", now + STALLED_AFTER / 2);
        queue.push(b"dropped\n", now + STALLED_AFTER);
        assert_eq!((queue.lines, queue.dropped), ([b"kept\n".to_vec()].into(), 1));
    }

    /// Runs itself again, with a standard error that nobody reads.
    #[tokio::test]
    async fn a_panic_waits_for_no_reader() {
        const INNER: &str = "LEASEGATE_TEST_PANIC";
        if std::env::var_os(INNER).is_some() {
            let _guard = start().unwrap();
            LogWriter.write_all(&vec![b'\n'; QUEUE_BYTES]).unwrap();
            for _ in 0..2000 {
                if problem().is_some() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(10));
            }
            assert!(std::thread::spawn(|| panic!("on purpose")).join().is_err());
            std::process::exit(40 + dropped() as i32);
        }
        let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "telemetry::log::tests::a_panic_waits_for_no_reader", "--nocapture"]).env(INNER, "1");
        command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::piped()).kill_on_drop(true);
        let mut inner = command.spawn().unwrap();
        let ended = tokio::time::timeout(Duration::from_secs(30), inner.wait()).await.unwrap().unwrap();
        assert_eq!(ended.code(), Some(41));
    }

    #[test]
    fn a_flood_takes_bounded_memory() {
        let mut queue = LogQueue::new();
        let now = Instant::now();
        for _ in 0..2000 {
            queue.push(&[b'x'; 1024], now);
        }
        assert_eq!((queue.bytes, queue.dropped), (QUEUE_BYTES, 2000 - 1024));
    }
}
