//! The figures that the manual quotes, measured from a moment of a run to its end.

use std::time::Duration;

use http::Method;

use crate::simulation::history::{CallerKind, ClientHistory, History, Work};

impl ClientHistory {
    /// From the start of a renewal until it succeeds.
    pub fn worst_renewal(&self, from: Duration) -> Duration {
        let delays =
            self.renewals.iter().filter(|renewal| renewal.done >= from).map(|renewal| renewal.done - renewal.began);
        delays.max().unwrap_or(Duration::MAX)
    }

    pub fn first_renewal(&self, from: Duration) -> Duration {
        self.renewals.iter().map(|renewal| renewal.done).find(|done| *done >= from).unwrap_or(Duration::MAX)
    }

    pub fn first_event(&self, from: Duration) -> Duration {
        self.events.iter().copied().find(|seen| *seen >= from).unwrap_or(Duration::MAX)
    }

    pub fn longest_silence(&self, from: Duration, end: Duration) -> Duration {
        let nexts = self.events.iter().skip(1).chain([&end]);
        let gaps = self.events.iter().zip(nexts).filter(|(_, next)| **next >= from);
        gaps.map(|(last, next)| next.saturating_sub(*last)).max().unwrap_or(Duration::MAX)
    }

    pub fn failed_tries(&self) -> u32 {
        self.renewals.iter().map(|renewal| renewal.failed_tries).sum()
    }

    /// How many succeeded, and how many failed.
    pub fn tally(&self, work: Work) -> (usize, usize) {
        let count = |ok| self.jobs.iter().filter(|(job, finish)| job.1 == work && finish.result.is_ok() == ok).count();
        (count(true), count(false))
    }
}

impl History {
    /// The proxied client's Lease PUTs that began in that time, and how many copies of them reached a server.
    pub fn writes_and_copies(&self, from: Duration, to: Duration) -> (usize, usize) {
        let writes = self
            .requests
            .iter()
            .filter(|request| request.caller == CallerKind::Proxied && request.method == Method::PUT);
        let copies: Vec<_> =
            writes.filter(|write| (from..to).contains(&write.at)).map(|write| write.arrivals.len()).collect();
        (copies.len(), copies.iter().sum())
    }

    pub fn own_requests_a_second(&self, from: Duration, end: Duration) -> f64 {
        self.own_requests.iter().filter(|own| own.at >= from).count() as f64 / (end - from).as_secs_f64()
    }

    /// How many connections the proxy held at each sample, fewest first.
    pub fn connection_counts(&self, from: Duration) -> Vec<usize> {
        let mut counts: Vec<_> = self.connections.iter().filter(|(at, _)| *at >= from).map(|(_, open)| *open).collect();
        counts.sort_unstable();
        counts
    }
}
