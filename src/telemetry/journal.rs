//! Writes the journal on a thread of its own, so that no disk can hold up a request.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::record::{Event, Record, VERSION};
pub use super::segments::{Segments, Series, files, open_for_reading};
use crate::base::config::Live;
use crate::base::handover::Handover;

/// Records of each series that may wait for a slow disk. Past it they are counted and dropped.
const QUEUE_LIMIT: usize = 16_384;
/// An idle journal gets an `Alive` record after this long. A kubelet renews more often, so normally none is written.
const ALIVE_AFTER: Duration = Duration::from_secs(15);
/// The interval between syncs, and so what a power cut can lose. SIGKILL loses only what is queued.
const SYNC_AFTER: Duration = Duration::from_secs(5);
/// Under load, records are batched for this long, which saves a thread switch and a write for each.
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// A disk that takes this long may never answer, so the queued records are reported to the supervisor as lost.
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// A disk that takes this long is reported in `status`.
const HUNG_AFTER: Duration = Duration::from_secs(5);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// The supervisor's note of how many records would be lost, and counted nowhere, if this process died now.
const UNRECORDED_NOTE: &str = "unrecorded";

#[derive(Clone)]
pub struct Journal {
    queue: Sender<WriterMessage>,
    shared: Arc<JournalState>,
    thread: Arc<JoinHandle<()>>,
}

#[derive(Default)]
struct JournalState {
    dir: PathBuf,
    handover: Handover,
    queued: [AtomicUsize; 2],
    dropped: AtomicU64,
    /// Records that found the queue full, since the last of the client's that did not.
    overflow: AtomicU64,
    /// Records that the journal neither holds nor counts yet.
    unrecorded: AtomicU64,
    busy_since: Mutex<Option<Instant>>,
    problem: Mutex<Option<String>>,
}

enum WriterMessage {
    Write { series: Series, record: Record, lost_before: u64 },
    Close(oneshot::Sender<()>),
}

impl Journal {
    pub fn open(dir: &Path, config: Live, handover: Handover) -> std::io::Result<Self> {
        let (queue, messages) = std::sync::mpsc::channel();
        let lost: u64 = handover.recall(UNRECORDED_NOTE).unwrap_or(0);
        let dropped = lost.into();
        let unrecorded = lost.into();
        let shared =
            Arc::new(JournalState { dir: dir.to_owned(), handover, dropped, unrecorded, ..JournalState::default() });
        let series = [Series::Client, Series::Strangers].map(|series| SeriesBatch::new(dir, series));
        let writer = JournalWriter { boot: String::new(), series, config, shared: shared.clone(), lost };
        let thread = std::thread::Builder::new().name("journal".into()).spawn(move || writer.run(&messages))?;
        Ok(Self { queue, shared, thread: Arc::new(thread) })
    }

    /// Records an event that began `age` ago.
    pub fn write(&self, event: Event, age: Duration) {
        let series =
            if matches!(&event, Event::Lease(lease) if lease.stranger) { Series::Strangers } else { Series::Client };
        let JournalState { queued, dropped, overflow, unrecorded, .. } = &*self.shared;
        unrecorded.fetch_add(1, Relaxed);
        self.hand_over_if_stuck();
        if queued[series as usize].load(Relaxed) >= QUEUE_LIMIT {
            dropped.fetch_add(1, Relaxed);
            overflow.fetch_add(1, Relaxed);
        } else {
            queued[series as usize].fetch_add(1, Relaxed);
            let lost_before = if series == Series::Client { overflow.swap(0, Relaxed) } else { 0 };
            _ = self.queue.send(WriterMessage::Write { series, record: stamp(event, age), lost_before });
        }
    }

    /// Returns if the writer's thread ends, which it should only when it is closed.
    pub async fn watch(self) {
        while !self.thread.is_finished() {
            self.hand_over_if_stuck();
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    }

    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Relaxed)
    }

    /// Why records are not reaching the disk, if they are not.
    pub fn problem(&self) -> Option<String> {
        let dir = self.shared.dir.display();
        let hung = self.is_busy_for(HUNG_AFTER).then(|| {
            format!("the disk under {dir} does not answer, so the journal's records wait in memory; check that disk")
        });
        hung.or_else(|| self.shared.problem.lock().clone())
    }

    fn is_busy_for(&self, time: Duration) -> bool {
        self.shared.busy_since.lock().is_some_and(|since| since.elapsed() >= time)
    }

    /// The writer updates the note after each batch. While the disk blocks it, the callers must.
    fn hand_over_if_stuck(&self) {
        if self.is_busy_for(STUCK_AFTER) {
            self.shared.handover.keep(UNRECORDED_NOTE, self.shared.unrecorded.load(Relaxed));
        }
    }

    /// Returns when all that was written before is on disk.
    pub async fn close(&self) {
        let (done, closed) = oneshot::channel();
        _ = self.queue.send(WriterMessage::Close(done));
        _ = closed.await;
    }
}

/// Makes a record of an event that began `age` ago. Its `boot` is filled in by the writer.
pub fn stamp(event: Event, age: Duration) -> Record {
    let uptime = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).unwrap_or_default();
    let time =
        Timestamp::from_millisecond(Timestamp::now().as_millisecond() - age.as_millis() as i64).unwrap_or_default();
    Record { v: VERSION, time, boot: String::new(), uptime_ms: uptime.saturating_sub(age).as_millis() as u64, event }
}

/// The start of the kernel's boot ID, as records store it.
#[expect(clippy::disallowed_methods, reason = "/proc is on no disk")]
pub fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().chars().take(8).collect()
}

struct JournalWriter {
    boot: String,
    series: [SeriesBatch; 2],
    config: Live,
    shared: Arc<JournalState>,
    /// Lost records, whose count goes before the client's next one: a reader must meet it inside the gap.
    lost: u64,
}

struct SeriesBatch {
    segments: Segments,
    lines: Vec<u8>,
    records: u64,
    /// The sum of the counts in the batch's `dropped` records.
    lost_counted: u64,
}

impl SeriesBatch {
    fn new(dir: &Path, series: Series) -> Self {
        Self { segments: Segments::new(dir, series), lines: Vec::new(), records: 0, lost_counted: 0 }
    }

    fn push(&mut self, record: &Record) {
        _ = serde_json::to_writer(&mut self.lines, record);
        self.lines.push(b'\n');
    }
}

#[expect(clippy::disallowed_methods, reason = "this is the journal's own thread")]
impl JournalWriter {
    fn run(mut self, messages: &Receiver<WriterMessage>) {
        self.boot = boot();
        let mut synced_at = Instant::now();
        let mut last_client_write = Instant::now();
        let mut woke_at = Instant::now();
        loop {
            let first = match messages.recv_timeout(SYNC_AFTER) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let busy = woke_at.elapsed() < 2 * BATCH_DELAY;
            woke_at = Instant::now();
            *self.shared.busy_since.lock() = Some(woke_at);
            let mut closing = None;
            for message in first.into_iter().chain(messages.try_iter().take(QUEUE_LIMIT)) {
                match message {
                    WriterMessage::Write { series, record, lost_before } => {
                        self.shared.queued[series as usize].fetch_sub(1, Relaxed);
                        if series == Series::Client {
                            last_client_write = woke_at;
                        }
                        self.lost += lost_before;
                        self.add(series, record);
                    }
                    WriterMessage::Close(done) => closing = Some(done),
                }
            }
            if last_client_write.elapsed() >= ALIVE_AFTER
                && self.shared.queued[Series::Client as usize].load(Relaxed) == 0
            {
                last_client_write = woke_at;
                self.shared.unrecorded.fetch_add(1, Relaxed);
                self.lost += self.shared.overflow.swap(0, Relaxed);
                self.add(Series::Client, stamp(Event::Alive, Duration::ZERO));
            }
            self.flush(Series::Strangers);
            self.flush(Series::Client);
            if closing.is_some() || synced_at.elapsed() >= SYNC_AFTER {
                synced_at = Instant::now();
                for batch in &mut self.series {
                    batch.segments.sync();
                }
            }
            *self.shared.busy_since.lock() = None;
            self.shared.handover.keep(UNRECORDED_NOTE, self.lost + self.shared.overflow.load(Relaxed));
            if let Some(done) = closing {
                _ = done.send(());
                return;
            }
            if busy {
                std::thread::sleep(BATCH_DELAY);
            }
        }
    }

    fn add(&mut self, series: Series, mut record: Record) {
        record.boot.clone_from(&self.boot);
        let batch = &mut self.series[series as usize];
        if series == Series::Client && self.lost > 0 {
            let count = std::mem::take(&mut self.lost);
            batch.push(&Record { event: Event::Dropped { count }, ..record.clone() });
            batch.lost_counted += count;
        }
        batch.push(&record);
        batch.records += 1;
        if batch.lines.len() >= batch.segments.batch_limit(self.config.load().journal_bytes) {
            self.flush(series);
        }
    }

    fn flush(&mut self, series: Series) {
        let SeriesBatch { segments, lines, records, lost_counted } = &mut self.series[series as usize];
        if lines.is_empty() {
            return;
        }
        let written = segments.append(lines, self.config.load().journal_bytes);
        lines.clear();
        let records = std::mem::take(records);
        let lost_counted = std::mem::take(lost_counted);
        if written.is_ok() {
            self.shared.unrecorded.fetch_sub(records + lost_counted, Relaxed);
        } else {
            self.shared.dropped.fetch_add(records, Relaxed);
            self.lost += records + lost_counted;
        }
        *self.shared.problem.lock() = written.err().map(|error| {
            let dir = self.shared.dir.display();
            format!("cannot write the journal in {dir}: {error}; records are dropped until it is writable and has room")
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::config::Config;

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

    const TEST_TIMEOUT: Duration = Duration::from_secs(20);

    async fn until(what: &str, holds: impl Fn() -> bool) {
        let start = Instant::now();
        while !holds() {
            assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    async fn close_and_read(journal: &Journal) -> Vec<Event> {
        tokio::time::timeout(TEST_TIMEOUT, journal.close()).await.unwrap();
        let files = files(&journal.shared.dir, Series::Client).unwrap();
        let text: String = files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
        text.lines().map(|line| serde_json::from_str::<Record>(line).unwrap().event).collect()
    }

    #[tokio::test]
    async fn records_that_cannot_be_written_are_counted_where_they_are_missing_even_by_a_successor() {
        for replaced in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let handover = Handover::default();
            let open = || Journal::open(dir.path(), Live::default(), handover.clone()).unwrap();
            std::fs::write(dir.path().join("journal"), "in the way").unwrap();
            let first = open();
            for _ in 0..3 {
                first.write(Event::Stop, Duration::ZERO);
            }
            until("they are counted", || first.dropped() == 3 && first.problem().is_some()).await;
            until("they are handed over", || handover.recall(UNRECORDED_NOTE) == Some(3)).await;
            let journal = if replaced { open() } else { first.clone() };
            drop(first);
            std::fs::remove_file(dir.path().join("journal")).unwrap();
            journal.write(Event::Stop, Duration::ZERO);
            assert_eq!(close_and_read(&journal).await, [Event::Dropped { count: 3 }, Event::Stop]);
            assert_eq!((journal.problem(), journal.dropped(), handover.recall(UNRECORDED_NOTE)), (None, 3, Some(0)));
        }
    }

    #[tokio::test]
    async fn what_overflows_behind_a_stuck_writer_is_counted_after_what_was_queued() {
        let dir = tempfile::tempdir().unwrap();
        let handover = Handover::default();
        let journal = Journal::open(dir.path(), Live::default(), handover.clone()).unwrap();
        // The writer needs this lock after each write, so holding it stands in for a disk that hangs.
        let (release, released) = std::sync::mpsc::channel::<()>();
        let (held, holding) = oneshot::channel();
        let shared = journal.shared.clone();
        std::thread::spawn(move || {
            let _problem = shared.problem.lock();
            held.send(()).unwrap();
            _ = released.recv_timeout(TEST_TIMEOUT);
        });
        tokio::time::timeout(TEST_TIMEOUT, holding).await.unwrap().unwrap();
        journal.write(Event::Alive, Duration::ZERO);
        until("it is stuck", || journal.is_busy_for(STUCK_AFTER) && journal.shared.unrecorded.load(Relaxed) == 0).await;
        for _ in 0..QUEUE_LIMIT + 5 {
            journal.write(Event::Alive, Duration::ZERO);
        }
        assert_eq!((journal.dropped(), handover.recall(UNRECORDED_NOTE)), (5, Some(QUEUE_LIMIT + 5)));

        drop(release);
        until("the queue is empty", || journal.shared.queued[0].load(Relaxed) == 0).await;
        journal.write(Event::Stop, Duration::ZERO);
        assert_eq!(close_and_read(&journal).await[QUEUE_LIMIT + 1..], [Event::Dropped { count: 5 }, Event::Stop]);
    }

    #[tokio::test]
    async fn the_end_of_the_writers_thread_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::open(dir.path(), Live::default(), Handover::default()).unwrap();
        let mut watching = std::pin::pin!(journal.clone().watch());
        assert!(futures_util::poll!(&mut watching).is_pending());
        tokio::time::timeout(TEST_TIMEOUT, journal.close()).await.unwrap();
        tokio::time::timeout(TEST_TIMEOUT, watching).await.unwrap();
    }
}
