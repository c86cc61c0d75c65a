//! A node's link: what it drops, and how long a packet waits in its queue.

use std::time::Duration;

use tokio::time::Instant;

use super::endpoint::Side;

/// What one Ethernet frame carries.
pub const SEGMENT: usize = 1448;
/// Where single frames can be neither lost nor queued, they travel in bundles, which is far cheaper to simulate.
const BUNDLE: usize = 64 << 10;
const HEADERS: usize = 66;
/// As on most slow links, the way down is wider than the way up.
pub const DOWNLINK_FACTOR: u32 = 4;

/// What both nodes' links suffer at present.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    pub down: bool,
    /// The share of packets lost, each way.
    pub loss: f64,
    pub narrow: Option<Narrow>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Narrow {
    /// Of the uplink.
    pub bits_per_second: u32,
    /// A packet that would wait longer is dropped.
    pub queue: Duration,
}

impl Weather {
    pub fn segment_size(&self) -> usize {
        if self.loss > 0.0 || self.narrow.is_some() { SEGMENT } else { BUNDLE }
    }
}

impl Narrow {
    pub fn time_for(&self, bytes: usize, to: Side) -> Duration {
        let rate = self.bits_per_second * if to == Side::Node { DOWNLINK_FACTOR } else { 1 };
        Duration::from_secs(bytes as u64 * 8) / rate
    }
}

/// The one link that all of a node's connections share.
pub struct Link {
    /// For each direction, when its queue will be empty.
    free_at: [Instant; 2],
    luck: fastrand::Rng,
}

impl Link {
    pub fn new(luck: fastrand::Rng) -> Self {
        Self { free_at: [Instant::now(); 2], luck }
    }

    /// When the packet has crossed the link, unless it is dropped.
    pub fn carry(&mut self, weather: &Weather, to: Side, bytes: usize, now: Instant) -> Option<Instant> {
        if weather.down || (weather.loss > 0.0 && self.luck.f64() < weather.loss) {
            return None;
        }
        let free_at = &mut self.free_at[to as usize];
        let Some(narrow) = weather.narrow else {
            *free_at = now;
            return Some(now);
        };
        if *free_at > now + narrow.queue {
            return None;
        }
        *free_at = now.max(*free_at) + narrow.time_for(bytes + HEADERS, to);
        Some(*free_at)
    }
}
