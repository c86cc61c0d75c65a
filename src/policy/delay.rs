//! How long a lease request waits before it is hedged.

use std::time::Duration;

use tokio::time::Instant;

/// Leaves room for the scatter of a slow etcd, whose next answer may well be slower than its last.
const MARGIN: u32 = 2;
/// The peak falls by a sixteenth of the gap for each faster answer, and by up to a third after this long a pause.
const LONG_PAUSE: Duration = Duration::from_secs(10);

/// Three quick answers in a row show that storage is well, whatever came before. The peak then falls to this, or to so
/// many times the slowest of them.
const QUICK_PEAK: Duration = Duration::from_millis(500);
const SCATTER: u32 = 4;

/// Follows the winning attempts' own latency: up at once, so that a slow etcd is not sent double the work, and
/// down slowly.
#[derive(Clone, Copy, Debug, Default)]
pub struct HedgeDelay {
    peak: Duration,
    sampled: Option<Instant>,
    /// The latest answers' latencies, newest first.
    recent: [Duration; 3],
}

impl HedgeDelay {
    /// Always leaves a hedge a quarter of the request's `budget`.
    pub fn get(&self, floor: Duration, budget: Duration) -> Duration {
        (self.peak * MARGIN).min(budget * 3 / 4).max(floor)
    }

    /// The wait before each hedge after the first. Something is wrong by then, so it needs no margin.
    pub fn spacing(&self, floor: Duration, budget: Duration) -> Duration {
        (self.get(floor, budget) / MARGIN).max(floor)
    }

    pub fn observe(&mut self, latency: Duration, now: Instant) {
        let pause = self.sampled.replace(now).map_or(Duration::ZERO, |last| now - last);
        let weight = (pause.div_duration_f64(LONG_PAUSE) / 3.0).clamp(1.0 / 16.0, 1.0 / 3.0);
        self.peak = latency.max(self.peak - self.peak.saturating_sub(latency).mul_f64(weight));
        self.recent = [latency, self.recent[0], self.recent[1]];
        self.peak = self.peak.min(QUICK_PEAK.max(self.recent.into_iter().max().unwrap_or_default() * SCATTER));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: Duration = Duration::from_millis(50);
    const BUDGET: Duration = Duration::from_secs(10);

    #[tokio::test(start_paused = true)]
    async fn one_slow_answer_raises_it_and_two_minutes_of_fast_ones_bring_it_back() {
        let mut delay = HedgeDelay::default();
        let mut now = Instant::now();
        assert_eq!((delay.get(FLOOR, BUDGET), delay.spacing(FLOOR, BUDGET)), (FLOOR, FLOOR));
        delay.observe(Duration::from_millis(2500), now);
        assert_eq!(delay.spacing(FLOOR, BUDGET), Duration::from_millis(2500));
        assert_eq!(delay.get(FLOOR, BUDGET), Duration::from_secs(5));
        assert_eq!(delay.get(FLOOR, Duration::from_secs(4)), Duration::from_secs(3));
        for renewal in 0..12 {
            now += BUDGET;
            delay.observe(Duration::from_millis(4), now);
            assert!(renewal > 0 || delay.get(FLOOR, BUDGET) > Duration::from_secs(3));
        }
        assert_eq!(delay.get(FLOOR, BUDGET), FLOOR);
    }

    #[tokio::test(start_paused = true)]
    async fn a_scattered_slowdown_is_rarely_hedged_at_either_pace() {
        for pace in [FLOOR, BUDGET] {
            let mut delay = HedgeDelay::default();
            let mut rng = fastrand::Rng::with_seed(1);
            let mut hedged = 0;
            for write in 0..1000 {
                let latency = Duration::from_millis(rng.u64(500..3000));
                hedged += u32::from(latency > delay.get(FLOOR, BUDGET));
                delay.observe(latency, Instant::now() + pace * write);
            }
            assert!(hedged < 20, "{hedged} of 1000 at {pace:?}");
        }
    }
}
