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
pub struct LinkConditions {
    pub down: bool,
    /// The share of packets lost, each way.
    pub loss: f64,
    pub narrow: Option<Bandwidth>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    /// Of the uplink.
    pub bits_per_second: u32,
    /// A packet that would wait longer is dropped.
    pub queue: Duration,
}

impl LinkConditions {
    pub fn segment_size(&self) -> usize {
        if self.loss > 0.0 || self.narrow.is_some() { SEGMENT } else { BUNDLE }
    }
}

impl Bandwidth {
    pub fn time_for(&self, bytes: usize, to: Side) -> Duration {
        let rate = self.bits_per_second * if to == Side::Node { DOWNLINK_FACTOR } else { 1 };
        Duration::from_secs(bytes as u64 * 8) / rate
    }
}

/// The one link that all of a node's connections share.
pub struct Link {
    /// For each direction, when its queue will be empty.
    free_at: [Instant; 2],
    rng: fastrand::Rng,
}

impl Link {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self { free_at: [Instant::now(); 2], rng }
    }

    /// When the packet has crossed the link, unless it is dropped.
    pub fn carry(&mut self, conditions: &LinkConditions, to: Side, bytes: usize, now: Instant) -> Option<Instant> {
        if conditions.down || (conditions.loss > 0.0 && self.rng.f64() < conditions.loss) {
            return None;
        }
        let free_at = &mut self.free_at[to as usize];
        let Some(narrow) = conditions.narrow else {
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
