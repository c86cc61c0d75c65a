//! Turns observations of nodes' Leases into gaps, and keeps the observer's own blind spells out of them.

use std::collections::HashMap;

use jiff::Timestamp;

use super::measurement::{BLIND_AFTER, Measurement};
use super::side::ComparedSide;
use crate::tools::report::seconds;

/// A renewal seen within this many seconds of a blind spell may have happened during it.
const CATCH_UP: f64 = 1.0;

#[derive(Default)]
pub struct View {
    cohorts: HashMap<String, ComparedSide>,
    nodes: HashMap<String, ObservedNode>,
    /// When the view was last known to be current.
    pub confirmed: f64,
    /// When the last blind spell ended.
    blind_until: Option<f64>,
}

struct ObservedNode {
    side: ComparedSide,
    renewed: Option<Timestamp>,
    period: f64,
    /// Its open gap began with a renewal that was seen, and has been watched throughout.
    gap_fully_observed: bool,
}

pub struct LeaseObservation<'a> {
    pub node: &'a str,
    pub renewed: Option<Timestamp>,
    /// How often the node should renew.
    pub period: f64,
}

impl View {
    pub fn set_cohorts(&mut self, measurement: &mut Measurement, cohorts: HashMap<String, ComparedSide>) {
        for (name, node) in self.nodes.extract_if(|name, node| cohorts.get(name) != Some(&node.side)) {
            measurement.tally(node.side).discard_gap(&name);
        }
        self.cohorts = cohorts;
    }

    /// The view is current at `now`. Call it before passing on what was learned then.
    pub fn confirm(&mut self, measurement: &mut Measurement, now: f64) {
        let unseen = now - std::mem::replace(&mut self.confirmed, now);
        if unseen > BLIND_AFTER {
            measurement.blind.push(unseen);
            for tally in &mut measurement.tallies {
                tally.skip(unseen);
            }
            for node in self.nodes.values_mut() {
                node.gap_fully_observed = false;
            }
            self.blind_until = Some(now);
        }
    }

    /// Returns whether the node is new to the view, or has renewed.
    pub fn record(
        &mut self,
        measurement: &mut Measurement,
        LeaseObservation { node: name, renewed, period }: LeaseObservation,
    ) -> bool {
        let Some(&side) = self.cohorts.get(name) else { return false };
        let tally = measurement.tally(side);
        let now = self.confirmed;
        let Some(node) = self.nodes.get_mut(name) else {
            self.nodes.insert(name.to_owned(), ObservedNode { side, renewed, period, gap_fully_observed: false });
            tally.renew(name, now);
            return true;
        };
        if node.renewed == renewed {
            return false;
        }
        // The node's own clock takes out our delay in seeing the renewal, and ours keeps a step of that clock out.
        let by_node = renewed.zip(node.renewed).map(|(new, old)| new.duration_since(old).as_secs_f64());
        let at = match by_node.filter(|gap| node.gap_fully_observed && *gap > 0.0).zip(tally.since(name)) {
            Some((gap, since)) => (since + gap).clamp(now - BLIND_AFTER, now),
            None => now,
        };
        let gap = tally.renew(name, at).unwrap_or(0.0);
        if node.gap_fully_observed {
            tally.sample(at, gap);
        }
        count_misses(measurement, name, node, at, gap);
        let gap_fully_observed = self.blind_until.is_none_or(|until| now - until > CATCH_UP);
        *node = ObservedNode { side, renewed, period, gap_fully_observed };
        true
    }

    /// Forgets the nodes that are gone, and their open gaps. One that is being removed stops renewing first,
    /// and that is no stall.
    pub fn retain(&mut self, measurement: &mut Measurement, exists: impl Fn(&str) -> bool) {
        for (name, node) in self.nodes.extract_if(|name, _| !exists(name)) {
            measurement.tally(node.side).discard_gap(&name);
        }
    }

    pub fn close(mut self, measurement: &mut Measurement, now: f64) {
        self.confirm(measurement, now);
        for (name, node) in &self.nodes {
            let gap = measurement.tally(node.side).end_gap(name, now).unwrap_or(0.0);
            count_misses(measurement, name, node, now, gap);
        }
    }
}

fn count_misses(measurement: &mut Measurement, name: &str, node: &ObservedNode, at: f64, gap: f64) {
    let missed = (gap / node.period - 0.5) as u64;
    if missed > 0 {
        measurement.tally(node.side).fail(at, gap, missed, format!("{name} did not renew for {}", seconds(gap)));
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::super::{Comparison, Mode};
    use super::*;

    /// Looks at one node every second but those in `blind`. `stamp` is its renewTime at each second, if it exists.
    fn observe(blind: Range<i64>, stamp: impl Fn(i64) -> Option<i64>) -> Comparison {
        let mut measurement = Measurement::new(Mode::Fleet, String::new(), 50.0);
        let mut view = View::default();
        view.set_cohorts(&mut measurement, HashMap::from([("a".into(), ComparedSide::Direct)]));
        for second in (0..=200).filter(|second| !blind.contains(second)) {
            view.confirm(&mut measurement, second as f64);
            view.retain(&mut measurement, |_| stamp(second).is_some());
            if let Some(stamp) = stamp(second) {
                let renewed = Timestamp::from_second(stamp).ok();
                view.record(&mut measurement, LeaseObservation { node: "a", renewed, period: 10.0 });
            }
        }
        view.close(&mut measurement, 200.0);
        measurement.conclude()
    }

    fn steady(second: i64) -> i64 {
        second / 10 * 10
    }

    #[test]
    fn blind_time_is_reported_and_is_no_gap() {
        let seen = observe(43..125, |second| Some(steady(second)));
        assert_eq!((seen.blind_seconds, seen.direct.worst_gap_seconds, seen.direct.failures), (83.0, 10.0, 0));
        assert_eq!(seen.direct.percentiles.unwrap().p50_ms, 10_000.0);
        let seen = observe(150..201, |second| Some(steady(second)));
        assert_eq!((seen.blind_seconds, seen.direct.worst_gap_seconds), (51.0, 10.0));
    }

    #[test]
    fn a_stall_counts_whether_or_not_it_ends_and_only_as_far_as_it_was_seen() {
        let stalled = |until: i64| move |second| Some(if (40..until).contains(&second) { 40 } else { steady(second) });
        let figures =
            |seen: Comparison| (seen.direct.worst_gap_seconds, seen.direct.gaps_past_grace, seen.direct.failures);
        assert_eq!(figures(observe(0..0, stalled(140))), (100.0, 1, 9));
        assert_eq!(figures(observe(0..0, stalled(999))), (160.0, 1, 15));
        assert_eq!(figures(observe(61..80, stalled(140))), (80.0, 1, 7));
    }

    #[test]
    fn a_stepped_node_clock_or_a_late_event_makes_no_gap() {
        for step in [-3600, 3600] {
            let seen = observe(0..0, |second| Some(steady(second) + if second >= 100 { step } else { 0 }));
            assert_eq!(seen.direct.worst_gap_seconds, 10.0);
        }
        let seen = observe(100..103, |second| Some(steady(second)));
        assert_eq!((seen.blind_seconds, seen.direct.worst_gap_seconds), (0.0, 10.0));
    }

    #[test]
    fn a_node_that_is_removed_has_not_stalled() {
        let seen = observe(0..0, |second| (second < 150).then_some(steady(second.min(50))));
        assert_eq!((seen.direct.worst_gap_seconds, seen.direct.gaps_past_grace), (10.0, 0));
    }
}
