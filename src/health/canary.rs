//! Turns the client's renewals into reads that catch a server whose watches have stalled while it passes every check.

use bytes::Bytes;
use http::uri::PathAndQuery;
use tokio::time::Instant;

use super::output::StepOutput;
use crate::policy::probe::at_version;
use crate::policy::resource_version;

#[derive(Default)]
pub struct Canary {
    /// The last renewal that no read has been made for: its path and the server's answer.
    renewal: Option<(PathAndQuery, Bytes)>,
    rests_until: Option<Instant>,
}

impl Canary {
    /// Records a renewal. Returns whether a canary read is due, so that the core needs a step.
    pub fn renewed(&mut self, path: PathAndQuery, answer: Bytes, now: Instant) -> bool {
        self.renewal = Some((path, answer));
        self.rests_until <= Some(now)
    }

    /// The read to make now, if there is one.
    pub fn step(&mut self, output: &mut StepOutput) -> Option<String> {
        if !self.rests_until.is_none_or(|until| output.reached(until)) {
            return None;
        }
        let (path, answer) = self.renewal.take()?;
        self.rests_until = Some(output.now + output.timing.canary_gap());
        Some(at_version(path.path(), &resource_version::of(&answer)?))
    }
}

/// The Lease that a canary's read is about.
pub fn lease_of(read: &str) -> &str {
    read.split_once('?').map_or(read, |(lease, _)| lease)
}
