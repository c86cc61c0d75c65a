//! Formats durations, times and figures for reports.

use std::time::Duration;

use jiff::Timestamp;

/// Formats a duration. One that is negative or not finite, as a damaged file may give, reads as zero.
pub fn seconds(seconds: f64) -> String {
    crate::base::terminal::span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn date(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// To three decimals, which keeps JSON free of binary noise.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
