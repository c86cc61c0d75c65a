//! Pauses for the loops that poll.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// Between 0.8 and 1.2 times `interval`, so that a fleet does not act in step.
pub fn jittered(interval: Duration) -> Duration {
    interval.mul_f64(0.8 + 0.4 * fastrand::f64())
}

/// `first`, doubled for each failure after the first, up to `limit`.
pub fn backoff(first: Duration, failures: u32, limit: Duration) -> Duration {
    jittered(first.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(limit))
}

/// Waits for `pause`, or until `wake` is notified, but never for less than `least`.
pub async fn rest(pause: Duration, least: Duration, wake: &Notify) {
    let least = least.min(pause);
    sleep(least).await;
    _ = timeout(pause - least, wake.notified()).await;
}

/// Repeats `attempt` until it succeeds, or returns its last error once `limit` has passed.
pub async fn until<T>(limit: Duration, attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let began = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < limit => tokio::time::sleep(Duration::from_millis(200)).await,
            outcome => return outcome,
        }
    }
}
