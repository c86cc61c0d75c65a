//! Tells from the journal what happened to a Lease.
//!
//! One pass, in bounded memory: [`reader`] yields records, [`clock`] puts them on a line that cannot step, and
//! [`analysis`] hands each to the parts that count it. Trouble with backends gathers in an [`episode`]; time in
//! which nobody renewed is explained by a [`interval`]. Both end as an [`incident`].

mod analysis;
mod backends;
mod clock;
pub mod draw;
mod episode;
mod format;
mod html;
mod incident;
mod interval;
mod journal_end;
pub mod latency;
mod merge;
mod model;
mod read;
mod reader;
mod slow;
mod stalls;
#[cfg(test)]
mod tests;
mod text;
mod unproxied;
mod window;

pub use self::format::{date, rounded, seconds};
pub use self::incident::{IncidentKind, describe_cause};
pub use self::model::Report;
pub use self::window::Window;
