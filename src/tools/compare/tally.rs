//! One side's samples, failures and gaps between renewals.

use std::collections::BTreeMap;

use serde::Serialize;

use super::side::Mode;
use crate::tools::report::draw::chart::Column;
use crate::tools::report::draw::strip::Strip;
use crate::tools::report::latency::{Latencies, Percentiles};
use crate::tools::report::rounded;

/// Two weeks at the default pace.
const MAX_HISTORY: usize = 2_500_000;

pub struct Tally {
    pub samples: u64,
    pub failures: u64,
    pub past_grace: u64,
    pub plot: Strip<Column>,
    /// One node's latencies, in order.
    pub history: Vec<f32>,
    nodes: BTreeMap<String, NodeGaps>,
    last_error: Option<String>,
    latencies: Latencies,
    mode: Mode,
    grace: f64,
}

#[derive(Default)]
struct NodeGaps {
    /// The start of its open gap, while it is watched.
    since: Option<f64>,
    worst: f64,
}

#[derive(Serialize)]
pub struct Summary {
    pub nodes: usize,
    pub samples: u64,
    /// Calls that failed; in a fleet, renewals that were due and never came.
    pub failures: u64,
    pub last_error: Option<String>,
    pub percentiles: Option<Percentiles>,
    pub worst_gap_seconds: f64,
    pub worst_node: Option<String>,
    pub gaps_past_grace: u64,
}

impl Tally {
    pub fn new(mode: Mode, grace: f64) -> Self {
        Self {
            samples: 0,
            failures: 0,
            past_grace: 0,
            plot: Strip::default(),
            history: Vec::new(),
            nodes: BTreeMap::new(),
            last_error: None,
            latencies: Latencies::default(),
            mode,
            grace,
        }
    }

    pub fn sample(&mut self, at: f64, seconds: f64) {
        self.samples += 1;
        self.latencies.record(seconds);
        self.plot.add(at, Column::sample(seconds, false));
        if self.mode == Mode::Node && self.history.len() < MAX_HISTORY {
            self.history.push(seconds as f32);
        }
    }

    pub fn fail(&mut self, at: f64, seconds: f64, failures: u64, error: String) {
        self.failures += failures;
        self.last_error = Some(error);
        self.plot.add(at, Column::failure(seconds));
    }

    /// Starts a gap of `node` at `at`, and returns the length of the one that this ends.
    pub fn renew(&mut self, node: &str, at: f64) -> Option<f64> {
        let gap = self.end_gap(node, at);
        self.nodes.entry(node.to_owned()).or_default().since = Some(at);
        gap
    }

    /// Ends the gap of `node` at `at`, and starts none.
    pub fn end_gap(&mut self, node: &str, at: f64) -> Option<f64> {
        let node = self.nodes.get_mut(node)?;
        let gap = (at - node.since.take()?).max(0.0);
        node.worst = node.worst.max(gap);
        self.past_grace += u64::from(gap > self.grace);
        Some(gap)
    }

    pub fn end_all_gaps(&mut self, at: f64) {
        for node in Vec::from_iter(self.nodes.keys().cloned()) {
            self.end_gap(&node, at);
        }
    }

    /// Drops the open gap of `node` uncounted.
    pub fn discard_gap(&mut self, node: &str) {
        if let Some(node) = self.nodes.get_mut(node) {
            node.since = None;
        }
    }

    /// Takes `seconds` out of every open gap.
    pub fn skip(&mut self, seconds: f64) {
        for since in self.nodes.values_mut().filter_map(|node| node.since.as_mut()) {
            *since += seconds;
        }
    }

    pub fn since(&self, node: &str) -> Option<f64> {
        self.nodes.get(node)?.since
    }

    /// Open gaps count as far as `at`.
    pub fn worst_gap(&self, at: f64) -> f64 {
        self.nodes.values().map(|node| node.worst.max(at - node.since.unwrap_or(at))).fold(0.0, f64::max)
    }

    /// Each node's worst gap, shortest first.
    pub fn worst_gaps(&self) -> Vec<f64> {
        let mut gaps: Vec<_> = self.nodes.values().map(|node| node.worst).collect();
        gaps.sort_by(f64::total_cmp);
        gaps
    }

    pub fn share_past_grace(&self) -> f64 {
        self.nodes.values().filter(|node| node.worst > self.grace).count() as f64 / self.nodes.len().max(1) as f64
    }

    pub fn summary(&self) -> Summary {
        let worst = self.nodes.iter().max_by(|a, b| a.1.worst.total_cmp(&b.1.worst));
        Summary {
            nodes: self.nodes.len(),
            samples: self.samples,
            failures: self.failures,
            last_error: self.last_error.clone(),
            percentiles: self.latencies.percentiles(),
            worst_gap_seconds: worst.map_or(0.0, |(_, node)| rounded(node.worst)),
            worst_node: worst.map(|(name, _)| name.clone()),
            gaps_past_grace: self.past_grace,
        }
    }
}
