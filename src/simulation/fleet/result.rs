//! What a fleet went through, and the figures that come from it.

use std::ops::Range;
use std::time::Duration;

use crate::simulation::clock::{ms, secs};
use crate::simulation::history::History;

/// A node with no renewal for this long turns NotReady.
const GRACE_PERIOD: Duration = secs(40);
/// The control plane has recovered once nine reads in ten take less than this.
const PROMPT_READ: Duration = ms(500);
const WINDOW: Duration = secs(2);

#[derive(Clone, Default)]
pub struct FleetResult {
    /// When each node renewed.
    pub renewals: Vec<Vec<Duration>>,
    pub reads: Vec<TimedRead>,
    pub ended_watches: usize,
    /// The largest share of all watches that one server held.
    pub busiest_share: f64,
    pub history: History,
    length: Duration,
}

#[derive(Clone)]
pub struct TimedRead {
    pub began: Duration,
    pub ended: Option<Duration>,
    pub ok: bool,
}

impl FleetResult {
    pub fn new(nodes: usize, length: Duration) -> Self {
        Self { renewals: vec![Vec::new(); nodes], length, ..Self::default() }
    }

    /// How long after `healed` reads were still slow. Without a recovery, that is about the rest of the run.
    pub fn recovery(&self, healed: Duration) -> Duration {
        let is_slow = |read: &&TimedRead| {
            read.ended.unwrap_or(self.length) - read.began > PROMPT_READ || (read.ended.is_some() && !read.ok)
        };
        let was_slow = |start: &Duration| {
            let under_way =
                |read: &&TimedRead| read.began < *start + WINDOW && read.ended.is_none_or(|end| end > *start);
            let reads = self.reads.iter().filter(under_way);
            reads.clone().filter(is_slow).count() * 10 > reads.count()
        };
        let starts = (0..).map(|window| healed + WINDOW * window).take_while(|start| *start + WINDOW <= self.length);
        starts.filter(was_slow).last().map_or(Duration::ZERO, |start| start + WINDOW - healed)
    }

    /// Each node's longest time without a renewal.
    pub fn longest_gaps(&self) -> impl Iterator<Item = Duration> {
        self.renewals.iter().map(|times| {
            let nexts = times.iter().skip(1).chain([&self.length]);
            times.iter().zip(nexts).map(|(last, next)| next.saturating_sub(*last)).max().unwrap_or(self.length)
        })
    }

    pub fn late_nodes(&self) -> usize {
        self.longest_gaps().filter(|gap| *gap > GRACE_PERIOD).count()
    }

    /// The requests and handshakes that reached the servers, for each node and second.
    pub fn load(&self, during: &Range<Duration>) -> f64 {
        let History { requests, own_requests, handshakes, .. } = &self.history;
        let copies = requests.iter().flat_map(|request| &request.arrivals).map(|arrival| &arrival.at);
        self.rate(copies.chain(own_requests.iter().map(|own| &own.at)).chain(handshakes), during)
    }

    /// The requests that the clients made, for each node and second.
    pub fn calls(&self, during: &Range<Duration>) -> f64 {
        self.rate(self.history.requests.iter().map(|request| &request.at), during)
    }

    fn rate<'a>(&self, times: impl Iterator<Item = &'a Duration>, during: &Range<Duration>) -> f64 {
        let count = times.filter(|time| during.contains(*time)).count();
        count as f64 / self.renewals.len() as f64 / (during.end - during.start).as_secs_f64()
    }
}
