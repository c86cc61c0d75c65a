//! Integration tests that keep both cores busy. Cargo runs one test program at a time, so here they starve no others.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use support::harness;

mod greedy;
mod stalled;

use harness::*;

/// Lets one heavy test run at a time, since several would starve each other past [`WAIT_LIMIT`].
async fn run_alone() -> impl Drop {
    static RUNNING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    tokio::time::timeout(20 * WAIT_LIMIT, RUNNING.lock()).await.expect("gave up waiting for the other heavy tests")
}
