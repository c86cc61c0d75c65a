//! Waiting for a condition or a future, with a limit.

use std::time::{Duration, Instant};

use tokio::time::sleep;

/// How long anything may take on a loaded machine. No test that passes waits for this.
pub const WAIT_LIMIT: Duration = Duration::from_secs(25);

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Polls until `holds`, and fails the test after [`WAIT_LIMIT`].
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !soon(what, holds()).await {
        assert!(start.elapsed() < WAIT_LIMIT, "gave up waiting until {what}");
        sleep((start.elapsed() / 4).clamp(ms(10), ms(200))).await;
    }
}

/// Awaits `future`, and fails the test after [`WAIT_LIMIT`].
pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_LIMIT, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
