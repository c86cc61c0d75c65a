//! Makes a drill's result of its events, which may have come from another host.

use std::fmt::{self, Display, Formatter};

use anyhow::{Context, Result};
use serde::Serialize;

use super::event::DrillEvent;
use crate::base::staging::StagedFault;
use crate::base::terminal::plain;
use crate::tools::compare::{ComparedSide, Comparison, Measurement, Mode, Winner};
use crate::tools::report::{rounded, seconds};

/// The controller manager's default.
const GRACE: f64 = 50.0;
/// Longer than any drill.
const MAX_SECONDS: f64 = 3600.0;
const MAX_TEXT_CHARS: usize = 300;
const NAME: &str = "drill";

pub struct DrillProgress {
    fault: StagedFault,
    measurement: Option<Measurement>,
    client: String,
    staged: Option<(String, f64)>,
    ended: Option<(f64, Option<String>)>,
}

/// The JSON of `leasegate drill --json`.
#[derive(Serialize)]
pub struct DrillOutcome {
    /// Always true: nothing was wrong with the server.
    staged: bool,
    fault: StagedFault,
    server: String,
    fault_seconds: f64,
    /// The real trouble that ended it early.
    pub stopped: Option<String>,
    #[serde(flatten)]
    pub comparison: Comparison,
}

impl DrillProgress {
    pub fn new(fault: StagedFault) -> Self {
        Self { fault, measurement: None, client: String::new(), staged: None, ended: None }
    }

    pub fn record(&mut self, event: DrillEvent) {
        let short = |text: String| plain(&text.chars().take(MAX_TEXT_CHARS).collect::<String>());
        let time = |seconds: f64| seconds.clamp(0.0, MAX_SECONDS);
        match (event, &mut self.measurement) {
            (DrillEvent::Began { client }, None) => {
                self.client = short(client);
                let measurement = self.measurement.insert(Measurement::new(Mode::Node, String::new(), GRACE));
                for side in ComparedSide::BOTH {
                    measurement.tally(side).renew(NAME, 0.0);
                }
            }
            (DrillEvent::Call(mut call), Some(measurement)) => {
                call.began = time(call.began);
                call.ended = time(call.ended).max(call.began);
                call.error = call.error.map(short);
                call.add_to(measurement, NAME);
            }
            (DrillEvent::Staged { server, at }, _) => self.staged = Some((short(server), time(at))),
            (DrillEvent::Ended { at, trouble }, _) => self.ended = Some((time(at), trouble.map(short))),
            _ => {}
        }
    }

    pub fn line(&self) -> String {
        let Some(measurement) = &self.measurement else { return "starting".into() };
        let staged = self.staged.as_ref().map(|(server, _)| format!(" | {server} looks {}", self.fault.describe()));
        measurement.progress(measurement.now()) + &staged.unwrap_or_default()
    }

    pub fn conclude(self) -> Result<DrillOutcome> {
        let (server, staged_at) = self.staged.context("the drill was stopped before it had staged anything")?;
        let lost = "the drill's node stopped answering; its proxy ends the drill on time by itself";
        let (measurement, (ended_at, stopped)) = self.measurement.zip(self.ended).context(lost)?;
        let fault_seconds = rounded((ended_at - staged_at).max(0.0));
        let mut comparison = measurement.conclude_at(ended_at);
        comparison.scope = format!("A drill for {}", self.client);
        comparison.notes.insert(
            0,
            format!(
                "The fault was staged: for {}, {server} looked {} to this node alone. Nothing was done to it.",
                seconds(fault_seconds),
                self.fault.describe()
            ),
        );
        if self.fault == StagedFault::PowerOff {
            let note = "A balancer or a floating address that resets connections would free the direct side sooner.";
            comparison.notes.insert(1, note.into());
        }
        if let Some(trouble) = &stopped {
            comparison.verdict = Winner::TooFewSamples;
            comparison.summary = format!("The drill was stopped by real trouble, and shows nothing: {trouble}.");
        }
        Ok(DrillOutcome { staged: true, fault: self.fault, server, fault_seconds, stopped, comparison })
    }
}

impl DrillOutcome {
    pub fn html(&self) -> String {
        self.comparison.page("leasegate drill: a staged fault")
    }
}

impl Display for DrillOutcome {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.comparison.fmt(f)
    }
}
