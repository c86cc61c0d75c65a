//! Writes the journal on a thread of its own, so that no disk can hold up a request.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::record::{Event, Record, VERSION};
use super::segments::Segments;
pub use super::segments::{Series, files};
use crate::config::Live;
use crate::sync::Lock;

/// Records of each series that may wait for a slow disk. Past it they are counted and dropped.
const QUEUE: usize = 16_384;
/// Longer than a kubelet's pause between renewals, so that it costs nothing while all is well.
const ALIVE_AFTER: Duration = Duration::from_secs(15);
/// What a power cut can lose. SIGKILL loses only what is queued.
const SYNC_AFTER: Duration = Duration::from_secs(5);
/// Under load, records gather for this long, which saves a thread switch and a write for each.
const GATHER: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Journal {
    queue: Sender<Message>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    queued: [AtomicUsize; 2],
    dropped: AtomicU64,
    problem: Lock<Option<String>>,
}

enum Message {
    Write(Series, Record),
    Close(oneshot::Sender<()>),
}

impl Journal {
    pub fn open(dir: &Path, config: Live) -> std::io::Result<Self> {
        let ((queue, messages), shared) = (std::sync::mpsc::channel(), Arc::<Shared>::default());
        let writer = Writer {
            dir: dir.to_owned(),
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .unwrap_or_default()
                .chars()
                .take(8)
                .collect(),
            series: [Series::Client, Series::Strangers].map(|series| Batch::new(dir, series)),
            config,
            shared: shared.clone(),
            admitted: 0,
        };
        std::thread::Builder::new().name("journal".into()).spawn(move || writer.run(&messages))?;
        Ok(Self { queue, shared })
    }

    /// Records an event that began `age` ago.
    pub fn write(&self, event: Event, age: Duration) {
        let series =
            if matches!(&event, Event::Lease(lease) if lease.stranger) { Series::Strangers } else { Series::Client };
        let queued = &self.shared.queued[series as usize];
        if queued.fetch_add(1, Relaxed) >= QUEUE || self.queue.send(Message::Write(series, stamp(event, age))).is_err()
        {
            queued.fetch_sub(1, Relaxed);
            self.shared.dropped.fetch_add(1, Relaxed);
        }
    }

    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Relaxed)
    }

    /// Why the last write failed, if it did.
    pub fn problem(&self) -> Option<String> {
        self.shared.problem.lock().clone()
    }

    /// Returns when all that was written before is on disk.
    pub async fn close(&self) {
        let (done, closed) = oneshot::channel();
        _ = self.queue.send(Message::Close(done));
        _ = closed.await;
    }
}

/// `boot` is filled in by the writer.
fn stamp(event: Event, age: Duration) -> Record {
    let uptime = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).unwrap_or_default();
    let time =
        Timestamp::from_millisecond(Timestamp::now().as_millisecond() - age.as_millis() as i64).unwrap_or_default();
    Record { v: VERSION, time, boot: String::new(), uptime_ms: uptime.saturating_sub(age).as_millis() as u64, event }
}

struct Writer {
    dir: PathBuf,
    boot: String,
    series: [Batch; 2],
    config: Live,
    shared: Arc<Shared>,
    /// How many of the dropped records the journal itself has been told of.
    admitted: u64,
}

struct Batch {
    segments: Segments,
    lines: Vec<u8>,
    records: u64,
}

impl Batch {
    fn new(dir: &Path, series: Series) -> Self {
        Self { segments: Segments::new(dir, series), lines: Vec::new(), records: 0 }
    }
}

impl Writer {
    fn run(mut self, messages: &Receiver<Message>) {
        let (mut synced, mut spoke, mut woke) = (Instant::now(), Instant::now(), Instant::now());
        loop {
            let first = match messages.recv_timeout(SYNC_AFTER) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let busy = std::mem::replace(&mut woke, Instant::now()).elapsed() < 2 * GATHER;
            let mut closing = None;
            for message in first.into_iter().chain(messages.try_iter().take(QUEUE)) {
                match message {
                    Message::Write(series, record) => {
                        self.shared.queued[series as usize].fetch_sub(1, Relaxed);
                        spoke = if series == Series::Client { woke } else { spoke };
                        self.add(series, record, 1);
                    }
                    Message::Close(done) => closing = Some(done),
                }
            }
            if spoke.elapsed() >= ALIVE_AFTER {
                spoke = woke;
                self.add(Series::Client, stamp(Event::Alive, Duration::ZERO), 0);
            }
            self.flush(Series::Strangers);
            if self.flush(Series::Client) {
                self.admit_losses();
            }
            if closing.is_some() || synced.elapsed() >= SYNC_AFTER {
                synced = Instant::now();
                self.series.iter_mut().for_each(|batch| batch.segments.sync());
            }
            match closing {
                Some(done) => return done.send(()).unwrap_or_default(),
                None if busy => std::thread::sleep(GATHER),
                None => {}
            }
        }
    }

    /// `weight` is what its loss would add to the count.
    fn add(&mut self, series: Series, mut record: Record, weight: u64) {
        record.boot.clone_from(&self.boot);
        let batch = &mut self.series[series as usize];
        _ = serde_json::to_writer(&mut batch.lines, &record);
        batch.lines.push(b'\n');
        batch.records += weight;
        if batch.lines.len() >= batch.segments.batch_limit(self.config.load().journal_bytes) {
            self.flush(series);
        }
    }

    /// Returns whether something was written.
    fn flush(&mut self, series: Series) -> bool {
        let Batch { segments, lines, records } = &mut self.series[series as usize];
        if lines.is_empty() {
            return false;
        }
        let written = segments.append(lines, self.config.load().journal_bytes);
        lines.clear();
        self.shared.dropped.fetch_add(std::mem::take(records) * u64::from(written.is_err()), Relaxed);
        *self.shared.problem.lock() = written.as_ref().err().map(|error| {
            let dir = self.dir.display();
            format!("cannot write the journal in {dir}: {error}; records are dropped until it is writable and has room")
        });
        written.is_ok()
    }

    fn admit_losses(&mut self) {
        let dropped = self.shared.dropped.load(Relaxed);
        if dropped > self.admitted {
            self.add(Series::Client, stamp(Event::Dropped { count: dropped - self.admitted }, Duration::ZERO), 0);
            self.flush(Series::Client);
            if self.shared.problem.lock().is_none() {
                self.admitted = dropped;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const VERSION_1: &str = r#"{"v":1,"time":"2026-01-01T00:00:00.123Z","boot":"0a1b2c3d","uptime_ms":31536000000,"kind":"lease","namespace":"kube-node-lease","name":"ip-10-123-123-123.eu-central-1.compute.internal","method":"PUT","status":200,"latency_ms":12.345,"attempts":[{"backend":"[2001:db8:1234:5678::1234]:6443","start_ms":0.012,"latency_ms":12.333,"outcome":"won","status":200}]}"#;

    #[test]
    fn version_1_reads_and_writes_unchanged() {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Record>(VERSION_1).unwrap()).unwrap(), VERSION_1);
    }

    #[test]
    fn the_default_size_holds_two_weeks_of_renewals() {
        let kept = Config::default().journal_bytes * 7 / 8 * 15 / 16;
        assert!(14 * 8640 * (VERSION_1.len() as u64 + 1) < kept);
    }

    #[tokio::test]
    async fn records_that_cannot_be_written_are_counted_and_owned_up_to() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("journal"), "in the way").unwrap();
        let journal = Journal::open(dir.path(), Live::default()).unwrap();
        (0..3).for_each(|_| journal.write(Event::Stop, Duration::ZERO));
        while journal.dropped() < 3 || journal.problem().is_none() {
            std::thread::yield_now();
        }
        std::fs::remove_file(dir.path().join("journal")).unwrap();
        journal.write(Event::Stop, Duration::ZERO);
        journal.close().await;
        let text = std::fs::read_to_string(&files(dir.path(), Series::Client).unwrap()[0]).unwrap();
        let events: Vec<_> = text.lines().map(|line| serde_json::from_str::<Record>(line).unwrap().event).collect();
        assert_eq!((events, journal.problem()), (vec![Event::Stop, Event::Dropped { count: 3 }], None));
    }
}
