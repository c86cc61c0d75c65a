//! Percentiles of any number of durations, in a fixed amount of memory.

use hdrhistogram::Histogram;
use serde::Serialize;

use super::format::{rounded, seconds};

const DAY_MICROS: u64 = 86_400_000_000;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

impl Percentiles {
    pub const HEADINGS: [&str; 4] = ["p50", "p90", "p99", "max"];

    pub fn cells(percentiles: Option<Self>) -> [String; 4] {
        let figures = percentiles.map(|p| [p.p50_ms, p.p90_ms, p.p99_ms, p.max_ms]);
        figures.map_or_else(|| ["-"; 4].map(String::from), |figures| figures.map(|ms| seconds(ms / 1e3)))
    }
}

/// Percentiles are within 1 %, and the maximum is exact.
#[derive(Default)]
pub struct Latencies {
    micros: Option<Histogram<u64>>,
    max: f64,
}

impl Latencies {
    pub fn record(&mut self, seconds: f64) {
        if self.micros.is_none() {
            self.micros = Histogram::new_with_max(DAY_MICROS, 2).ok();
        }
        if let Some(micros) = &mut self.micros {
            micros.saturating_record((seconds * 1e6) as u64);
        }
        self.max = self.max.max(seconds);
    }

    pub fn percentiles(&self) -> Option<Percentiles> {
        let micros = self.micros.as_ref()?;
        let max_ms = rounded(self.max * 1e3);
        let at = |quantile| (micros.value_at_quantile(quantile) as f64 / 1e3).min(max_ms);
        Some(Percentiles { p50_ms: at(0.5), p90_ms: at(0.9), p99_ms: at(0.99), max_ms })
    }
}
