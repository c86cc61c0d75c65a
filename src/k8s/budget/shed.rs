//! Which readers are let go when their backlogs do not fit, and how wide a window the others get. No I/O.

use std::cmp::Reverse;
use std::time::Duration;

use tokio::time::Instant;

/// A reader that takes nothing for this long has stalled.
const STALL_AFTER: Duration = Duration::from_secs(1);
/// A reader that has kept reading while behind is slow rather than stuck. The time for which it has done so is added
/// to [`STALL_AFTER`], up to this.
const MAX_STALL_EXTENSION: Duration = Duration::from_secs(30);
/// The narrowest window: one frame of the size that every server sends.
const NARROWEST: u64 = 16 << 10;

/// How a reader has done since it fell behind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lag {
    since: Instant,
    last_read: Instant,
    pub bytes: u64,
}

impl Lag {
    pub fn observe(before: Option<Self>, has_read: bool, bytes: u64, now: Instant) -> Self {
        let since = before.map_or(now, |lag| lag.since);
        let last_read = before.filter(|_| !has_read).map_or(now, |lag| lag.last_read);
        Self { since, last_read, bytes }
    }

    fn stalls_at(&self) -> Instant {
        self.last_read + STALL_AFTER + (self.last_read - self.since).min(MAX_STALL_EXTENSION)
    }
}

/// Removes and returns the readers that must go for the rest to fit in `room`: the stalled ones, largest first, and
/// after them those that are nearest to stalling.
pub(super) fn shed<R>(behind: &mut Vec<(Lag, R)>, room: u64, now: Instant) -> Vec<(Lag, R)> {
    let mut total: u64 = behind.iter().map(|(lag, _)| lag.bytes).sum();
    if total <= room {
        return Vec::new();
    }
    behind.sort_by_key(|(lag, _)| (lag.stalls_at().max(now), Reverse(lag.bytes)));
    let mut count = 0;
    while total > room {
        total -= behind[count].0.bytes;
        count += 1;
    }
    behind.drain(..count).collect()
}

/// Slow readers share half of the room, so that none of them has to go. Stalled ones narrow nobody's window.
pub(super) fn window<R>(behind: &[(Lag, R)], room: u64, before: u64, now: Instant) -> u64 {
    let slow = behind.iter().filter(|(lag, _)| lag.bytes >= NARROWEST / 2 && lag.stalls_at() > now).count() as u64;
    // In steps of two, since each change is a message on every connection.
    let fair = 1 << (room / 2 / slow.max(1)).max(NARROWEST).ilog2();
    if slow <= 1 { fair } else { fair.min(before * 2) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// A reader that is behind from `since` and last read at `last_read`, in seconds after `start`.
    fn lag(start: Instant, since: u64, last_read: u64, bytes: u64) -> Lag {
        let first = Lag::observe(None, false, bytes, start + Duration::from_secs(since));
        Lag::observe(Some(first), true, bytes, start + Duration::from_secs(last_read))
    }

    #[test]
    fn nobody_goes_while_there_is_room_and_then_the_stalled_go_before_the_slow() {
        let start = Instant::now();
        let now = start + Duration::from_secs(10);
        let mut behind = vec![
            (lag(start, 0, 7, 6 * MIB), "slow"),
            (lag(start, 10, 10, 5 * MIB), "new"),
            (lag(start, 0, 0, MIB), "small and stalled"),
            (lag(start, 5, 5, 4 * MIB), "large and stalled"),
        ];
        let mut gone = |room| shed(&mut behind, room, now).into_iter().map(|(_, name)| name).collect::<Vec<_>>();
        assert!(gone(16 * MIB).is_empty());
        assert_eq!(gone(15 * MIB), ["large and stalled"]);
        assert_eq!(gone(6 * MIB), ["small and stalled", "new"]);
        assert_eq!(gone(0), ["slow"]);
    }

    #[test]
    fn slow_readers_narrow_the_window_and_stalled_ones_do_not() {
        let start = Instant::now();
        let behind = vec![(lag(start, 0, 0, MIB), ()); 100];
        let narrow = window(&behind, 128 * MIB, 64 * MIB, start);
        assert_eq!(narrow, MIB / 2);
        assert_eq!(window(&behind[..4], 128 * MIB, narrow, start), MIB, "it widens gradually");
        assert_eq!(window(&behind, 128 * MIB, narrow, start + STALL_AFTER), 64 * MIB);
        assert_eq!(window(&behind, 0, narrow, start), NARROWEST);
    }
}
