//! The two documents that the backends keep in the state directory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use crate::base::disk::offload;
use crate::base::handover::Handover;

pub const BACKENDS: &str = "backends.json";
pub(super) const DRAINS: &str = "drains.json";
pub(super) const VERSION: u32 = 1;
const MAX_ENTRIES: usize = 512;
/// The pause between tries to write to a disk that is full or read-only.
const RETRY: Duration = Duration::from_secs(10);

pub struct StateStore {
    dir: PathBuf,
    /// Has the latest of each document, under its file's name.
    handover: Handover,
    unwritten: Mutex<BTreeMap<&'static str, Value>>,
    /// Whether all that was saved is on the disk. It changes only while `unwritten` is locked.
    is_written: watch::Sender<bool>,
}

impl StateStore {
    /// Loads the documents that the previous serving process handed over, and otherwise the files.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub async fn open(dir: &Path, handover: Handover) -> Arc<Self> {
        let this =
            Self { dir: dir.to_owned(), handover, unwritten: Mutex::default(), is_written: watch::Sender::new(true) };
        for name in [BACKENDS, DRAINS] {
            let path = dir.join(name);
            match this.handover.recall(name) {
                None => this.handover.keep(name, offload(move || read(&path)).await),
                Some(Value::Null) => {}
                // The previous process may have died before this was written.
                Some(document) => this.save(name, document),
            }
        }
        Arc::new(this)
    }

    pub(super) fn load(&self, name: &str) -> Value {
        self.handover.recall(name).unwrap_or_default()
    }

    /// Returns at once. [`Self::write`] takes it to the disk.
    pub(super) fn save(&self, name: &'static str, document: Value) {
        self.handover.keep(name, &document);
        let mut unwritten = self.unwritten.lock();
        unwritten.insert(name, document);
        self.is_written.send_replace(false);
    }

    /// Returns when all that was saved is on the disk, which on a sick one is never.
    pub(super) async fn until_written(&self) {
        _ = self.is_written.subscribe().wait_for(|is_written| *is_written).await;
    }

    /// The writer calls this only after it has finished with the previous document.
    fn next_unwritten(&self) -> Option<(&'static str, Value)> {
        let mut unwritten = self.unwritten.lock();
        self.is_written.send_replace(unwritten.is_empty());
        unwritten.pop_first()
    }

    /// Writes saved documents to the disk, for ever. Of a run of failures, only the first is logged.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub(super) async fn write(self: Arc<Self>) {
        let mut failing = false;
        loop {
            let Some((name, document)) = self.next_unwritten() else {
                _ = self.is_written.subscribe().wait_for(|is_written| !is_written).await;
                continue;
            };
            let path = self.dir.join(name);
            let text = format!("{document:#}\n");
            let Err(error) = offload(move || crate::base::disk::replace(&path, text.as_bytes(), 0o600)).await else {
                failing = false;
                continue;
            };
            if !std::mem::replace(&mut failing, true) {
                tracing::warn!(
                    "cannot write {}: {error}; a restart will not know it until the disk is writable and has room",
                    self.dir.join(name).display()
                );
            }
            self.unwritten.lock().entry(name).or_insert(document);
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// A file that cannot be used counts as empty. It is set aside, so that nothing is lost.
#[expect(clippy::disallowed_methods, reason = "it is listed itself")]
fn read(path: &Path) -> Value {
    let (problem, suffix) = match crate::base::disk::read_yaml::<Value>(path).ok().filter(Value::is_object) {
        None if !path.exists() => return Value::Null,
        None => ("is unreadable or damaged".to_owned(), "damaged"),
        Some(document) if document["version"].is_null() || document["version"] == VERSION => return document,
        Some(document) => {
            let version: String = document["version"].to_string().chars().take(32).collect();
            (format!("has `version` {version}, and this leasegate knows only version {VERSION}"), "unknown-version")
        }
    };
    let aside = path.with_extension(suffix);
    tracing::warn!("{} {problem}; starting without it, and keeping it as {}", path.display(), aside.display());
    _ = std::fs::rename(path, aside);
    Value::Null
}

/// The readable entries of a stored list. One bad entry does not cost the others.
pub(super) fn entries<T: DeserializeOwned>(list: &Value) -> impl Iterator<Item = T> {
    list.as_array().into_iter().flatten().filter_map(|entry| T::deserialize(entry).ok()).take(MAX_ENTRIES)
}
