//! What the journal has said so far about each backend.

use std::collections::BTreeMap;

use super::draw::chart::{ChartLane, ChartState};
use super::draw::strip::Strip;
use super::incident::Drainer;
use super::latency::Latencies;
use super::model::BackendSummary;
use crate::telemetry::record::{Attempt, BackendState, Outcome};

/// Enough for years of rollouts. Beyond it, the backend that was seen longest ago is forgotten.
const MAX_BACKENDS: usize = 512;

#[derive(Default)]
pub struct BackendHistories {
    known: BTreeMap<String, BackendHistory>,
    /// Where the report's window opens; nothing before it is drawn.
    origin: Option<f64>,
}

#[derive(Default)]
pub struct BackendHistory {
    /// `current.state` is `None` while no proxy has a view of it.
    pub current: ChartState,
    /// Outlives a restart, so that a proxy that finds the same dead server again starts no new incident.
    pub down: bool,
    /// It is the kubeconfig's server, and may be another backend under a floating address.
    pub entry: bool,
    /// When it last left the cluster's list.
    pub departed: f64,
    /// Who has drained it, and since when.
    pub drained: Option<(Drainer, f64)>,
    drawn_until: f64,
    last_seen: f64,
    last_state: Option<BackendState>,
    lane: Strip<ChartState>,
    attempts: u64,
    won: u64,
    hedges_won: u64,
    latencies: Latencies,
}

impl BackendHistories {
    pub fn open_window(&mut self, at: f64) {
        self.origin = Some(at);
    }

    /// The backend, with its lane drawn up to `at` and ready for a change.
    pub fn advance(&mut self, address: &str, at: f64) -> &mut BackendHistory {
        if self.known.len() >= MAX_BACKENDS && !self.known.contains_key(address) {
            let oldest =
                self.known.iter().min_by(|a, b| a.1.last_seen.total_cmp(&b.1.last_seen)).map(|(name, _)| name.clone());
            self.known.remove(&oldest.unwrap_or_default());
        }
        let backend = self.known.entry(address.to_owned()).or_default();
        backend.draw(self.origin, at);
        backend.last_seen = at;
        backend
    }

    pub fn activate(&mut self, address: &str, at: f64) {
        for backend in self.known.values_mut().filter(|backend| backend.current.active) {
            backend.draw(self.origin, at);
            backend.current.active = false;
        }
        self.advance(address, at).current.active = true;
    }

    /// The proxy ended at `at`, so no backend's state is known after that.
    pub fn forget_states(&mut self, at: f64) {
        for backend in self.known.values_mut() {
            backend.draw(self.origin, at);
            backend.current = ChartState::default();
        }
    }

    pub fn count(&mut self, attempt: &Attempt, is_hedge: bool, at: f64) {
        let backend = match self.known.get_mut(&attempt.backend) {
            Some(backend) => backend,
            None => self.advance(&attempt.backend, at),
        };
        let won = attempt.outcome == Outcome::Won;
        backend.last_seen = at;
        backend.attempts += 1;
        backend.won += u64::from(won);
        backend.hedges_won += u64::from(won && is_hedge);
        if attempt.status.is_some() {
            backend.latencies.record(attempt.latency_ms / 1e3);
        }
    }

    /// The backends that are not known to be broken or gone.
    pub fn candidates(&self) -> impl Iterator<Item = &str> {
        let usable = |backend: &BackendHistory| {
            !backend.down && backend.current.state.is_some_and(|s| s != BackendState::Departed)
        };
        self.known.iter().filter(move |(_, backend)| usable(backend)).map(|(address, _)| address.as_str())
    }

    pub fn finish(mut self, at: f64) -> (Vec<BackendSummary>, Vec<ChartLane>) {
        self.forget_states(at);
        let seen = self.known.into_iter().filter(|(_, backend)| backend.attempts > 0 || !backend.lane.is_empty());
        seen.map(|(address, backend)| {
            let BackendHistory { attempts, won, hedges_won, last_state: state, .. } = backend;
            let lane = ChartLane { name: address.clone(), strip: backend.lane, last_seen: backend.last_seen };
            let latency = backend.latencies.percentiles();
            (BackendSummary { address, state, attempts, won, hedges_won, latency }, lane)
        })
        .unzip()
    }
}

impl BackendHistory {
    fn draw(&mut self, origin: Option<f64>, until: f64) {
        if let Some(origin) = origin.filter(|origin| until >= *origin && self.current.state.is_some()) {
            self.lane.paint(self.drawn_until - origin, until - origin, self.current);
        }
        self.last_state = self.current.state.or(self.last_state);
        self.drawn_until = until;
    }
}
