//! Passes what happens to the backends on to the journal, the metrics and the log.

use std::sync::Arc;
use std::time::Duration;

use crate::base::staging::Stage;
use crate::health::state::BackendState;
use crate::telemetry::journal::Journal;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::record::Event;
use crate::upstream::{BackendEvent, Observer};

pub fn new(journal: Journal, metrics: Arc<Metrics>, stage: Stage) -> Observer {
    Box::new(move |backend_event| match backend_event {
        BackendEvent::Changed { before, now } => {
            let backend = now.address;
            let state = now.state.name();
            let reason = crate::base::terminal::plain(&now.reason);
            let reason = if stage.server() == Some(backend) { format!("staged by a drill: {reason}") } else { reason };
            let was_troubled = before.is_some_and(|before| before.cause.is_some() || before.is_leaving());
            match now.state {
                BackendState::Failed => tracing::warn!("{backend} has failed: {reason}"),
                BackendState::Degraded => tracing::warn!("{backend} is degraded: {reason}"),
                _ if was_troubled || now.is_leaving() => tracing::info!("{backend} is {state}: {reason}"),
                _ => tracing::debug!("{backend} is {state}: {reason}"),
            }
            let event = Event::Backend { backend: backend.to_string(), state: now.state, cause: now.cause, reason };
            journal.write(event, Duration::ZERO);
        }
        BackendEvent::SkewChanged(now) => match now.passed_over.filter(|_| now.is_older()) {
            Some(why) => tracing::info!("{} is passed over: {why}", now.address),
            None => tracing::debug!("{} is no longer known to be older than the client", now.address),
        },
        BackendEvent::Activated(backend) => {
            tracing::debug!("new requests go to {backend}");
            journal.write(Event::Active { backend: backend.to_string() }, Duration::ZERO);
        }
        BackendEvent::BudgetChanged(state) => {
            tracing::info!("the load budget is now `{}`: {}", state.name(), state.describe());
            journal.write(Event::Budget { state }, Duration::ZERO);
        }
        BackendEvent::Retried { class, reason, ok } => {
            metrics
                .retries
                .with_label_values(&[class.handling().label, reason, if ok { "ok" } else { "failed" }])
                .inc();
        }
    })
}
