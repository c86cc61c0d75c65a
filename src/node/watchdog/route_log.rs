//! The watchdog's series of the journal: which route the client took, and the renewals that no proxy saw.

use std::fs::DirBuilder;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::base::disk::offload;
use crate::telemetry::journal::{self, Segments, Series};
use crate::telemetry::record::{Event, Record};
use crate::telemetry::route::Route;

/// An unprotected route is recorded as often as a proxy writes, so that a reader can tell when the watchdog stopped.
const REPEAT_INTERVAL: Duration = Duration::from_secs(15);
/// Enough for a week with no proxy at all.
const MAX_BYTES: u64 = 16 << 20;
/// Records that may wait for a disk that hangs.
const QUEUE_LENGTH: usize = 1024;

#[derive(Clone)]
pub struct HostJournal(mpsc::Sender<Record>);

impl HostJournal {
    /// Records an event that began `age` ago.
    pub fn write(&self, event: Event, age: Duration) {
        _ = self.0.try_send(journal::stamp(event, age));
    }
}

pub struct RouteLog {
    pub journal: HostJournal,
    last: Option<(Route, Instant)>,
}

impl RouteLog {
    /// Also returns the task that writes the records to disk.
    pub fn new(state_dir: PathBuf) -> (Self, impl Future<Output = ()>) {
        let (queue, mut records) = mpsc::channel::<Record>(QUEUE_LENGTH);
        let writer = async move {
            let boot = journal::boot();
            let mut failing = false;
            while let Some(record) = records.recv().await {
                let dir = state_dir.join("journal");
                let record = Record { boot: boot.clone(), ..record };
                let error = offload(move || append(&dir, &record)).await.err();
                if let Some(error) = error.as_ref().filter(|_| !failing) {
                    tracing::warn!("cannot write the journal in {}: {error}", state_dir.display());
                }
                failing = error.is_some();
            }
        };
        (Self { journal: HostJournal(queue), last: None }, writer)
    }

    /// Returns whether the route has changed.
    pub fn record(&mut self, route: Route, reason: &str) -> bool {
        let changed = self.last.is_none_or(|(last, _)| last != route);
        if changed || (route != Route::Protected && self.last.is_some_and(|(_, at)| at.elapsed() >= REPEAT_INTERVAL)) {
            self.last = Some((route, Instant::now()));
            self.journal.write(Event::Route { route, reason: reason.into() }, Duration::ZERO);
        }
        changed
    }
}

/// The pod may have put a link in the folder's place, so the folder is reached only through a descriptor.
fn append(folder: &Path, record: &Record) -> io::Result<()> {
    _ = DirBuilder::new().mode(0o700).create(folder);
    let folder = rustix::fs::open(folder, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    let mut segments = Segments::in_folder(format!("/proc/self/fd/{}", folder.as_raw_fd()).into(), Series::Host);
    segments.append((serde_json::to_string(record)? + "\n").as_bytes(), MAX_BYTES)?;
    segments.sync();
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_link_that_a_pod_has_left_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [journal, elsewhere] = ["journal", "elsewhere"].map(|name| dir.path().join(name));
        let record = journal::stamp(Event::Route { route: Route::Relayed, reason: String::new() }, Duration::ZERO);
        std::fs::create_dir(&elsewhere).unwrap();
        symlink(&elsewhere, &journal).unwrap();
        assert!(append(&journal, &record).is_err());

        std::fs::remove_file(&journal).unwrap();
        append(&journal, &record).unwrap();
        let [file] = &journal::files(dir.path(), Series::Host).unwrap()[..] else { panic!() };
        assert_eq!(serde_json::from_slice::<Record>(&std::fs::read(file).unwrap()).unwrap(), record);
        std::fs::remove_file(file).unwrap();
        symlink(elsewhere.join("file"), file).unwrap();
        assert!(append(&journal, &record).is_err());
        assert_eq!(elsewhere.read_dir().unwrap().count(), 0);
    }
}
