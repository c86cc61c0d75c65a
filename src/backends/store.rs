//! The two documents that the backends keep in the state directory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Notify;

use crate::sync::Lock;

pub(super) const BACKENDS: &str = "backends.json";
pub(super) const DRAINS: &str = "drains.json";
pub(super) const VERSION: u32 = 1;
const MAX_ENTRIES: usize = 512;
/// Between tries to write to a disk that is full or read-only.
const RETRY: Duration = Duration::from_secs(10);

pub struct Store {
    dir: PathBuf,
    found: BTreeMap<&'static str, Value>,
    unwritten: Lock<BTreeMap<&'static str, Value>>,
    changed: Notify,
}

impl Store {
    pub async fn open(dir: &Path) -> Arc<Self> {
        let paths = [BACKENDS, DRAINS].map(|name| (name, dir.join(name)));
        let found = tokio::task::spawn_blocking(|| paths.map(|(name, path)| (name, read(&path))).into());
        let found = found.await.unwrap_or_default();
        Arc::new(Self { dir: dir.to_owned(), found, unwritten: Lock::default(), changed: Notify::new() })
    }

    /// As it was at the start.
    pub(super) fn load(&self, name: &str) -> Value {
        self.found.get(name).cloned().unwrap_or_default()
    }

    /// Returns at once. [`Self::write`] takes it to the disk.
    pub(super) fn save(&self, name: &'static str, document: Value) {
        self.unwritten.lock().insert(name, document);
        self.changed.notify_one();
    }

    /// Of a run of failures, only the first is logged.
    pub(super) async fn write(self: Arc<Self>) {
        let mut failing = false;
        loop {
            let Some((name, document)) = self.unwritten.lock().pop_first() else {
                self.changed.notified().await;
                continue;
            };
            let (path, text) = (self.dir.join(name), format!("{document:#}\n"));
            let written = tokio::task::spawn_blocking(move || crate::disk::replace(&path, text.as_bytes(), 0o600));
            let Err(error) = written.await.unwrap_or_else(|error| Err(error.into())) else {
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
fn read(path: &Path) -> Value {
    let (problem, suffix) = match crate::disk::read_yaml::<Value>(path).ok().filter(Value::is_object) {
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
