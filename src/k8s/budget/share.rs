//! The memory of one level of trust, and the sweep that keeps its responses within it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::backlog::Backlog;
use super::shed;
use super::usage::{BytesByUse, CallerUsage, Trust, Use};
use crate::base::config::Live;

/// A sweep is due each time that this part of the limit has arrived, so the limit is overrun by no more.
const SWEEP_PARTS: u64 = 32;
/// Bytes come slowly through narrowed windows, so then any arrival brings a sweep, this far apart.
const SWEEP_SPACING: Duration = Duration::from_millis(100);
/// However low the limit is set, one response must be able to flow.
const LEAST_LIMIT: u64 = 1 << 20;

pub(super) struct Share {
    pub trust: Trust,
    pub held: Arc<BytesByUse>,
    config: Live,
    readers: Mutex<BTreeMap<u64, Arc<BudgetedReader>>>,
    next_reader: AtomicU64,
    /// Bytes that have arrived since the last sweep.
    arrived: AtomicU64,
    last_sweep: Mutex<LastSweep>,
}

pub(super) struct BudgetedReader {
    pub backlog: Mutex<Backlog>,
    pub caller: Arc<CallerUsage>,
}

/// What the last sweep found and decided.
#[derive(Clone, Copy, Default)]
struct LastSweep {
    backlog: u64,
    /// The window and when it was set, while it holds streams back.
    narrowed: Option<(u64, Instant)>,
    let_go: u64,
}

impl Share {
    pub fn new(trust: Trust, config: Live) -> Self {
        Self {
            trust,
            config,
            held: Arc::default(),
            readers: Mutex::default(),
            next_reader: AtomicU64::new(0),
            arrived: AtomicU64::new(0),
            last_sweep: Mutex::default(),
        }
    }

    /// Part of `stranger_bytes` is left for what is not counted: their own connections, and the allocator's slack.
    pub fn limit(&self) -> u64 {
        let config = self.config.load();
        match self.trust {
            Trust::Unknown => config.stranger_bytes / 8 * 5,
            Trust::Authenticated => config.stranger_bytes / 4 * 3,
            Trust::Client => config.buffer_bytes,
        }
    }

    /// Whether so much is unwritten that callers get one block at a time. What has been handed to their connections
    /// cannot be taken back.
    pub fn is_tight(&self) -> bool {
        let unsent = self.held.of(Use::Unsent);
        unsent > LEAST_LIMIT && unsent > self.limit() / 4
    }

    pub fn window(&self) -> u32 {
        let narrowed = self.last_sweep.lock().narrowed;
        let window = narrowed.map_or_else(|| self.limit().max(LEAST_LIMIT) / 2, |(window, _)| window);
        window.try_into().unwrap_or(u32::MAX)
    }

    /// Unread bytes, as of the last sweep.
    pub fn backlog(&self) -> u64 {
        self.last_sweep.lock().backlog
    }

    pub fn let_go(&self) -> u64 {
        self.last_sweep.lock().let_go
    }

    pub fn register(&self, reader: Arc<BudgetedReader>) -> u64 {
        let id = self.next_reader.fetch_add(1, Relaxed);
        self.readers.lock().insert(id, reader);
        id
    }

    pub fn unregister(&self, id: u64) {
        let mut readers = self.readers.lock();
        readers.remove(&id);
        if readers.is_empty() {
            let mut last_sweep = self.last_sweep.lock();
            *last_sweep = LastSweep { let_go: last_sweep.let_go, ..LastSweep::default() };
        }
    }

    /// Notes memory that was just set aside, at the expense of backlogs if need be.
    pub fn make_room(&self, bytes: u64) {
        let backlog = self.backlog();
        if backlog > 0 && backlog + self.held.total() > self.limit() {
            self.receive(bytes);
        }
    }

    pub fn receive(&self, bytes: u64) {
        let limit = self.limit().max(LEAST_LIMIT);
        let arrived = self.arrived.fetch_add(bytes, Relaxed) + bytes;
        let may_widen = self.last_sweep.lock().narrowed.is_some_and(|(_, since)| since.elapsed() >= SWEEP_SPACING);
        if may_widen || arrived >= limit / SWEEP_PARTS {
            self.arrived.store(0, Relaxed);
            self.sweep(limit);
        }
    }

    fn sweep(&self, limit: u64) {
        let now = Instant::now();
        let readers = self.readers.lock();
        let mut behind: Vec<_> =
            readers.values().filter_map(|reader| Some((reader.backlog.lock().measure(now)?, reader))).collect();
        let held = self.held.total();
        let room = limit.saturating_sub(held).max(limit / 8);
        let gone = shed::shed(&mut behind, room, now);
        for (_, reader) in &gone {
            reader.backlog.lock().let_go();
        }

        let window = shed::window(&behind, room, self.window().into(), now);
        let mut last_sweep = self.last_sweep.lock();
        last_sweep.backlog = behind.iter().map(|(lag, _)| lag.bytes).sum();
        last_sweep.narrowed = (window < self.config.load().widest_window().min(limit / 4)).then_some((window, now));
        last_sweep.let_go += gone.len() as u64;
        // Only closing a connection frees what it has been handed.
        if self.trust < Trust::Client && held > limit + limit / 8 {
            let heaviest = readers.values().max_by_key(|reader| reader.caller.held.total());
            if let Some(reader) = heaviest {
                reader.caller.closed.cancel();
            }
        }
    }
}
