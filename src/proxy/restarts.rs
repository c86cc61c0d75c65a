//! Counts restarts in the state directory, since a container that is killed takes its supervisor's count along.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::base::{disk, version};
use crate::telemetry::journal;

const FILE: &str = "restarts.json";

#[derive(Serialize, Deserialize)]
struct RestartCount {
    boot: String,
    build: String,
    restarts: u64,
}

/// Counts this start, and returns the restarts so far. A reboot or an upgrade is none, and begins the count again.
#[expect(clippy::disallowed_methods, reason = "the caller offloads this")]
pub fn count(dir: &Path, by_supervisor: u64) -> u64 {
    let path = dir.join(FILE);
    let mut now = RestartCount { boot: journal::boot(), build: version::BUILD.into(), restarts: by_supervisor };
    let stored = disk::read(&path).ok().and_then(|json| serde_json::from_slice::<RestartCount>(&json).ok());
    if let Some(before) = stored.filter(|before| (&before.boot, &before.build) == (&now.boot, &now.build)) {
        now.restarts = now.restarts.max(before.restarts.saturating_add(1));
    }
    // The journal reports a disk that cannot be written.
    _ = disk::replace(&path, &serde_json::to_vec(&now).unwrap_or_default(), 0o600);
    now.restarts
}
