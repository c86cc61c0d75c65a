//! Notices when this process gets no CPU, which from inside looks just like slow servers.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::telemetry::journal::Journal;
use crate::telemetry::record::Event;

const TICK: Duration = Duration::from_secs(1);
/// A request that is not held up for this long in a second is not made slow by it.
const NOTABLE_WAIT: Duration = Duration::from_millis(300);

pub async fn record(journal: Journal) {
    let mut queued = time_in_run_queue();
    loop {
        let began = Instant::now();
        sleep(TICK).await;
        let passed = began.elapsed();
        let before = std::mem::replace(&mut queued, time_in_run_queue());
        // A process that is stopped, or whose machine is paused, is in no queue, and wakes late instead.
        let waited = queued.saturating_sub(before).max(passed.saturating_sub(TICK)).min(passed);
        if waited >= NOTABLE_WAIT {
            journal.write(
                Event::Starved { waited_ms: waited.as_millis() as u64, of_ms: passed.as_millis() as u64 },
                passed,
            );
        }
    }
}

/// Of the request thread, since its start. It is zero where the kernel does not count it.
#[expect(clippy::disallowed_methods, reason = "/proc is on no disk")]
fn time_in_run_queue() -> Duration {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(figures.split(' ').nth(1).and_then(|nanos| nanos.parse().ok()).unwrap_or(0))
}
