//! `leasegate report`: works out from the journal what happened to a Lease.
//!
//! It makes one pass, in bounded memory. [`reader`] yields records, [`clock`] puts them on a monotonic timeline, and
//! [`analysis`] hands each to the parts that count it. Trouble with backends is grouped into an [`episode`], and a long
//! wait between two renewals is explained by an [`interval`]. Both become an [`incident`] of the [`model`].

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
mod starvation;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod unproxied;
mod window;

pub use self::format::{date, rounded, seconds};
pub use self::incident::{Drainer, IncidentKind, describe_cause};
pub use self::model::Report;
pub use self::window::Window;
