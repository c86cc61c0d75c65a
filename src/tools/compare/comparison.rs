//! The result of a measurement.

use jiff::Timestamp;
use serde::Serialize;

use super::side::Mode;
use super::tally::Summary;
use super::verdict::{Difference, Winner};
use crate::tools::report::draw::chart::Chart;

/// The JSON of `leasegate compare --json`.
#[derive(Serialize)]
pub struct Comparison {
    pub version: u32,
    pub mode: Mode,
    pub scope: String,
    pub start: Timestamp,
    pub duration_seconds: f64,
    pub grace_seconds: f64,
    pub blind_seconds: f64,
    pub verdict: Winner,
    pub summary: String,
    pub direct: Summary,
    pub proxied: Summary,
    pub difference: Option<Difference>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(super) chart: Chart,
}
