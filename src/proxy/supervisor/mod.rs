//! The supervisor, which is the proxy's first process. It holds the lock, the sockets and what a serving process needs
//! to start, and replaces that process at once when it crashes or hangs: a kubelet's own backoff would soon outlast the
//! node's grace period.

pub mod channel;
pub mod claim;
mod hang;
mod serving;
mod wire;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;
use std::time::Duration;

use tokio::time::sleep;

use self::serving::ServingProcess;
use super::Sockets;
use crate::base::handover::Notes;
use crate::base::signals::StopSignal;

const PAUSE_AFTER_CRASH: Duration = Duration::from_millis(20);
/// Longer, because a start that failed by itself is likely to fail again.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

pub async fn supervise(sockets: Sockets, hang_limit: Duration) -> anyhow::Result<ExitCode> {
    let mut stop = StopSignal::listen()?.ignoring_hangup()?;
    let mut has_served = false;
    let mut notes = Notes::new();
    let mut start_limit = hang_limit;
    for restarts in 0u64.. {
        let spawned = tokio::select! {
            () = stop.requested() => break,
            spawned = ServingProcess::spawn(&sockets, restarts, &notes) => spawned,
        };
        let pause = match spawned {
            Err(error) if !has_served => return Err(error),
            Err(error) => {
                tracing::error!("{error:#}");
                PAUSE_AFTER_ERROR
            }
            Ok(mut serving) => {
                let ended = tokio::select! {
                    biased;
                    () = stop.requested() => None,
                    ended = serving.watch(hang_limit, start_limit) => Some(ended?),
                };
                let Some(ended) = ended else {
                    // A caller that is refused resumes its watches; one left in the backlog would only wait.
                    drop(sockets);
                    serving.stop(hang_limit).await?;
                    return Ok(ExitCode::SUCCESS);
                };
                has_served |= serving.was_ready();
                start_limit = next_start_limit(start_limit, hang_limit, serving.was_ready());
                let gave_up = !serving.was_ready() && ended.signal().is_none();
                notes.extend(serving.reap());
                if gave_up && !has_served {
                    return Ok(ExitCode::FAILURE);
                }
                tracing::error!("the serving process ended ({ended}); starting another");
                if gave_up { PAUSE_AFTER_ERROR } else { PAUSE_AFTER_CRASH }
            }
        };
        tokio::select! { () = stop.requested() => break, () = sleep(pause) => {} }
    }
    Ok(ExitCode::SUCCESS)
}

/// On a starved host a start may need longer than `hang_limit`, and would then never finish.
fn next_start_limit(last: Duration, hang_limit: Duration, was_ready: bool) -> Duration {
    if was_ready { hang_limit } else { (2 * last).min(8 * hang_limit) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_start_that_does_not_finish_gives_the_next_longer_until_one_does() {
        let hang_limit = Duration::from_secs(3);
        let mut limit = Duration::from_secs(3);
        let limits = [false, false, false, false, true].map(|was_ready| {
            limit = next_start_limit(limit, hang_limit, was_ready);
            limit.as_secs()
        });
        assert_eq!(limits, [6, 12, 24, 24, 3]);
    }
}
