//! The time by which servers' certificates are judged.
//!
//! A direct connection is verified once, and does not notice when the host's clock steps. We open new ones all the
//! time, so a certificate is also accepted by the clock as it would read had it not stepped since one last verified.

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Debug, Default)]
pub struct TrustedTime {
    /// When a certificate last verified by the host's clock, and what that read.
    anchor: Mutex<Option<(Instant, Timestamp)>>,
}

impl TrustedTime {
    /// Tries `verify` at `now`, which the host's clock gave, and then at the time that is counted from the anchor.
    pub(super) fn verify<T, E>(&self, now: Timestamp, verify: impl Fn(Timestamp) -> Result<T, E>) -> Result<T, E> {
        let mut anchor = self.anchor.lock();
        let counted = anchor.and_then(|(at, read)| read.checked_add(at.elapsed()).ok());
        verify(now)
            .inspect(|_| *anchor = Some((Instant::now(), now)))
            .or_else(|error| counted.and_then(|counted| verify(counted).ok()).ok_or(error))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn day(number: i64) -> Timestamp {
        Timestamp::from_second(number * 86_400).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_step_either_way_is_ridden_out_and_a_certificate_still_expires() {
        let time = TrustedTime::default();
        let verifies = |now| time.verify(now, |at| (day(10)..day(20)).contains(&at).then_some(()).ok_or(())).is_ok();
        assert!(!verifies(day(8)), "with no anchor there is only the host's clock");
        assert!(verifies(day(11)));
        assert!(verifies(day(8)) && verifies(day(400)));
        tokio::time::advance(Duration::from_secs(9 * 86_400)).await;
        assert!(!verifies(day(8)) && !verifies(day(20)));
    }
}
