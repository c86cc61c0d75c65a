//! Time in which the client did not go through the proxy, so that only the watchdog saw its renewals.

use super::clock::Moment;
use super::incident::{DraftIncident, IncidentKind};
use crate::telemetry::record::Route;

/// A proxy that is being stopped still finishes what it has been sent.
const SHUTDOWN_GRACE: f64 = 2.0;
const MAX_REASON_CHARS: usize = 300;

pub struct UnproxiedPeriod {
    pub route: Route,
    pub from: Moment,
    pub longest_gap: Option<f64>,
    pub unobserved: f64,
    reason: String,
}

/// Time in which the Lease may have been renewed with no record of it, unless a later read rules that out.
#[derive(Clone, Copy)]
pub struct BlindSpell {
    /// Every renewal up to here is known.
    pub from: Moment,
    /// The same, less any time that the watchdog took to notice that the proxy hung.
    pub gap_until: Moment,
    /// When the client returned to the proxy, or lost its route.
    pub to: Option<Moment>,
}

impl UnproxiedPeriod {
    /// `None` for the route through the proxy.
    pub fn begin(route: Route, reason: &str, from: Moment) -> Option<Self> {
        (route != Route::Protected).then(|| Self {
            route,
            from,
            longest_gap: None,
            unobserved: 0.0,
            reason: reason.chars().take(MAX_REASON_CHARS).collect(),
        })
    }

    /// Whether the client could reach the API, so that the Lease may have been renewed throughout.
    pub fn has_service(&self) -> bool {
        self.route != Route::Unserved
    }

    /// Whether a renewal through the proxy that began at `began` ends the period, with no word from the watchdog.
    pub fn is_ended_by_renewal(&self, began: Moment) -> bool {
        began.at - self.from.at > SHUTDOWN_GRACE
    }

    pub fn end(self, to: Moment) -> DraftIncident {
        let verdict = match self.route {
            Route::Relayed => IncidentKind::Relayed,
            Route::Direct => IncidentKind::Direct,
            Route::Protected | Route::Unserved => IncidentKind::ProxyNotRunning,
        };
        let evidence = format!("The watchdog's reason: {}.", self.reason);
        let draft = DraftIncident::new(verdict, self.from, self.from.later(to), evidence);
        DraftIncident { longest_gap: self.longest_gap, unobserved: self.unobserved, ..draft }
    }
}
