//! Streams records out of journal files, whatever state they are in.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::Context;
use jiff::Timestamp;
use serde::Deserialize;

use crate::telemetry::record::{Attempt, Event, LeaseRequest, Record, VERSION};

/// Far above any record, and keeps a file with no newline out of memory.
const MAX_LINE_BYTES: u64 = 1 << 20;
const BATCH_BYTES: usize = 256 << 10;
const CENTURY_MS: f64 = 100.0 * 365.0 * 86_400_000.0;

pub struct JournalEntry {
    pub record: Record,
    /// How many lines were skipped just before it.
    pub skipped: u64,
}

pub struct JournalReader<'a> {
    files: std::slice::Iter<'a, PathBuf>,
    open: Option<(&'a Path, BufReader<File>)>,
    line: Vec<u8>,
    pub damaged: u64,
    /// Lines in a later version of the format.
    pub newer: u64,
}

impl<'a> JournalReader<'a> {
    pub fn new(files: &'a [PathBuf]) -> Self {
        Self { files: files.iter(), open: None, line: Vec::new(), damaged: 0, newer: 0 }
    }

    /// Parses on this thread while another visits, which is what fits ten journals into a few seconds.
    pub fn visit_all(&mut self, mut visit: impl FnMut(&JournalEntry) + Send) -> anyhow::Result<()> {
        let (filled, batches) = mpsc::sync_channel::<Vec<JournalEntry>>(2);
        let (spent, spares) = mpsc::channel();
        std::thread::scope(move |scope| {
            std::thread::Builder::new().spawn_scoped(scope, move || {
                for batch in batches {
                    for entry in &batch {
                        visit(entry);
                    }
                    // Memory is freed fastest by the thread that allocated it.
                    let _ = spent.send(batch);
                }
            })?;
            loop {
                let mut stale: Vec<_> = spares.try_recv().unwrap_or_default();
                let mut batch = Vec::with_capacity(stale.len());
                let mut bytes = 0;
                while bytes < BATCH_BYTES
                    && let Some(entry) = self.next_entry()?
                {
                    // One is freed for each that is made, so that the allocator reuses its memory at once.
                    stale.pop();
                    batch.push(entry);
                    bytes += self.line.len();
                }
                if batch.is_empty() || filled.send(batch).is_err() {
                    return Ok(());
                }
            }
        })
    }

    fn next_entry(&mut self) -> anyhow::Result<Option<JournalEntry>> {
        let mut skipped = 0;
        while self.next_line()? {
            let line = self.line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.line).trim_ascii();
            if line.is_empty() {
                continue;
            }
            match parse(line) {
                Some(record) => return Ok(Some(JournalEntry { record, skipped })),
                None if is_newer(line) => self.newer += 1,
                None => self.damaged += 1,
            }
            skipped += 1;
        }
        Ok(None)
    }

    fn next_line(&mut self) -> anyhow::Result<bool> {
        let unreadable = |path: &Path| format!("cannot read {}", path.display());
        loop {
            if let Some((path, file)) = &mut self.open {
                self.line.clear();
                let read = file.take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line);
                if read.with_context(|| unreadable(path))? > 0 {
                    if !self.line.ends_with(b"\n") {
                        file.skip_until(b'\n').with_context(|| unreadable(path))?;
                    }
                    return Ok(true);
                }
            }
            let Some(path) = self.files.next() else { return Ok(false) };
            self.open = match crate::telemetry::journal::open_for_reading(path) {
                // A running proxy has rotated it away.
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                file => Some((path, BufReader::with_capacity(1 << 16, file.with_context(|| unreadable(path))?))),
            };
        }
    }
}

impl Iterator for JournalReader<'_> {
    type Item = anyhow::Result<JournalEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_entry().transpose()
    }
}

fn parse(line: &[u8]) -> Option<Record> {
    let line = str::from_utf8(line).ok()?;
    let record = match serde_json::from_str::<LeaseLine>(line) {
        Ok(lease) if lease.kind == "lease" => lease.into(),
        _ => serde_json::from_str::<Record>(line).ok()?,
    };
    let plausible = |ms: f64| (0.0..CENTURY_MS).contains(&ms);
    let timed = match &record.event {
        Event::Lease(request) => {
            plausible(request.latency_ms) && request.attempts.iter().all(|attempt| plausible(attempt.latency_ms))
        }
        _ => true,
    };
    (record.v == VERSION && timed && plausible(record.uptime_ms as f64)).then_some(record)
}

fn is_newer(line: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct VersionedLine {
        v: u32,
    }
    serde_json::from_slice(line).is_ok_and(|line: VersionedLine| line.v > VERSION)
}

/// A lease record with its fields in one struct. Nearly every line is one, and this parses faster than a flattened,
/// tagged [`Record`], which serde buffers twice.
#[derive(Deserialize)]
struct LeaseLine<'a> {
    v: u32,
    time: Timestamp,
    boot: String,
    uptime_ms: u64,
    kind: &'a str,
    namespace: String,
    name: String,
    method: String,
    status: Option<u16>,
    latency_ms: f64,
    #[serde(default)]
    dry_run: bool,
    #[serde(default)]
    stranger: bool,
    error: Option<String>,
    #[serde(default)]
    own_conflict: bool,
    attempts: Vec<Attempt>,
}

impl From<LeaseLine<'_>> for Record {
    fn from(line: LeaseLine) -> Self {
        let LeaseLine { namespace, name, method, status, latency_ms, dry_run, stranger, error, attempts, .. } = line;
        let request = LeaseRequest {
            namespace,
            name,
            method,
            status,
            latency_ms,
            dry_run,
            stranger,
            error,
            own_conflict: line.own_conflict,
            attempts,
        };
        Self { v: line.v, time: line.time, boot: line.boot, uptime_ms: line.uptime_ms, event: Event::Lease(request) }
    }
}
