//! A measurement in progress: both sides' tallies, on one clock.

use jiff::Timestamp;
use tokio::time::Instant;

use super::comparison::Comparison;
use super::side::{ComparedSide, Mode};
use super::tally::Tally;
use super::verdict;
use crate::base::terminal::count;
use crate::tools::report::draw::chart::{Chart, ChartSeries, Tone};
use crate::tools::report::{rounded, seconds};

/// After this many seconds with no event or list, the view is *blind*: it may have missed a renewal.
/// It is half of a kubelet's period.
pub const BLIND_AFTER: f64 = 5.0;

pub struct Measurement {
    mode: Mode,
    scope: String,
    started: (Instant, Timestamp),
    grace: f64,
    pub(super) tallies: [Tally; 2],
    /// The length of each spell in which the observer could not see.
    pub(super) blind: Vec<f64>,
}

impl Measurement {
    pub fn new(mode: Mode, scope: String, grace: f64) -> Self {
        let tallies = ComparedSide::BOTH.map(|_| Tally::new(mode, grace));
        Self { mode, scope, started: (Instant::now(), Timestamp::now()), grace, tallies, blind: Vec::new() }
    }

    /// Seconds since it began.
    pub fn now(&self) -> f64 {
        self.started.0.elapsed().as_secs_f64()
    }

    pub fn tally(&mut self, side: ComparedSide) -> &mut Tally {
        &mut self.tallies[side as usize]
    }

    /// Ends every open gap here, because observation stops.
    pub fn pause(&mut self) {
        let now = self.now();
        for tally in &mut self.tallies {
            tally.end_all_gaps(now);
        }
    }

    /// `known_until` is the last moment that was observed.
    pub fn progress(&self, known_until: f64) -> String {
        let [direct, proxied] = self.tallies.each_ref().map(|tally| {
            let samples = count(tally.samples, "sample");
            let worst = seconds(tally.worst_gap(known_until));
            format!("{samples}, {} failed, worst gap {worst}", tally.failures)
        });
        let blind = if self.now() - known_until > BLIND_AFTER { " | blind" } else { "" };
        format!("{:.0} s | direct: {direct} | proxied: {proxied}{blind}", self.now())
    }

    pub fn conclude(self) -> Comparison {
        let now = self.now();
        self.conclude_at(now)
    }

    /// For one whose samples were timed by another host's clock.
    pub fn conclude_at(mut self, duration: f64) -> Comparison {
        for tally in &mut self.tallies {
            tally.end_all_gaps(duration);
        }
        let blind = self.blind.iter().fold(0.0, |sum, spell| sum + spell);
        let [direct, proxied] = &self.tallies;
        let difference = verdict::difference(self.mode, direct, proxied);
        let (verdict, summary) = verdict::verdict(self.mode, direct, proxied, difference.as_ref(), blind / duration);

        let mut notes = Vec::new();
        if blind > 0.0 {
            let spells = count(self.blind.len() as u64, "spell");
            notes.push(format!("This view was blind for {}, in {spells}. That time is in no gap.", seconds(blind)));
        }
        let [direct, proxied] = self.tallies.each_ref().map(Tally::summary);
        for (name, side) in [("direct", &direct), ("proxied", &proxied)] {
            notes.extend(side.last_error.as_ref().map(|error| format!("The last {name} failure: {error}.")));
        }
        let series = self.tallies.into_iter().zip([("direct", Tone::Direct), ("proxied", Tone::Proxied)]);
        let series = series.map(|(tally, (name, tone))| ChartSeries { name, tone, strip: tally.plot }).collect();
        Comparison {
            version: 1,
            mode: self.mode,
            scope: self.scope,
            start: self.started.1,
            duration_seconds: rounded(duration),
            grace_seconds: self.grace,
            blind_seconds: rounded(blind),
            verdict,
            summary,
            direct,
            proxied,
            difference,
            notes,
            chart: Chart { end: Timestamp::now(), seconds: duration, series, ..Chart::default() },
        }
    }
}
