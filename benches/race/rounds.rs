//! The stored rounds of one scenario, summed up.

use crate::faults::{self, Round};
use crate::lab::{Experience, Fault};
use crate::results::{load, median, worst};

/// Reads one figure from what a contender went through.
pub type Measure = fn(&Experience) -> f64;
pub const DELAY: Measure = |seen| seen.worst_delay;
pub const SILENCE: Measure = |seen| seen.worst_silence;

pub struct Rounds(pub Vec<Round>);

impl Rounds {
    pub fn of(scenario: impl Into<Option<Fault>>) -> Option<Rounds> {
        load(&faults::name(scenario.into())).map(Rounds)
    }

    pub fn median(&self, contender: usize, measure: Measure) -> f64 {
        median(self.0.iter().map(|round| measure(&round.contenders[contender])))
    }

    pub fn worst(&self, contender: usize, measure: Measure) -> f64 {
        worst(self.0.iter().map(|round| measure(&round.contenders[contender])))
    }

    /// For each round, and infinite where no renewal came.
    pub fn after_election(&self, contender: usize) -> impl Iterator<Item = f64> {
        self.0.iter().map(move |round| round.after_election[contender].unwrap_or(f64::INFINITY))
    }

    pub fn attempts(&self) -> Option<f64> {
        self.0.iter().map(|round| round.attempts).collect::<Option<Vec<_>>>().map(worst)
    }

    pub fn show(&self, seconds: f64) -> String {
        show(seconds, self.0[0].window)
    }
}

/// A wait that filled the window had not ended.
pub fn show(seconds: f64, window: f64) -> String {
    match seconds {
        _ if seconds > window - 0.3 => format!("over {window}"),
        ..1.0 => format!("{seconds:.2}"),
        _ => format!("{seconds:.1}"),
    }
}
