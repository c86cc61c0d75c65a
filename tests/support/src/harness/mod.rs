//! A cluster, a node's files and a proxy, and the words that tests use about them.

pub mod keys;
mod observe;
mod process;
mod requests;
mod rig;
mod slow_reader;
mod watch;

pub use std::time::{Duration, Instant, SystemTime};

pub use bytes::Bytes;
pub use http::{Request, Response};
pub use http_body_util::BodyExt;
pub use leasegate::mock::*;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use tokio::time::sleep;
pub use tokio_util::sync::CancellationToken;

pub use self::process::*;
pub use self::requests::*;
pub use self::rig::*;
pub use self::slow_reader::*;
pub use self::watch::*;
pub use crate::paths::binary;

/// How long anything may take on a loaded machine. No test that passes waits for this.
pub const WAIT_LIMIT: Duration = Duration::from_secs(25);
/// Settings for tests that move so much data that every check is slow.
pub const LONG_TIMEOUTS: [(&str, &str); 3] =
    [("check_patience", "20s"), ("check_timeout", "20s"), ("hang_limit", "20s")];

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !soon(what, holds()).await {
        assert!(start.elapsed() < WAIT_LIMIT, "gave up waiting until {what}");
        sleep((start.elapsed() / 4).clamp(ms(10), ms(200))).await;
    }
}

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_LIMIT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
