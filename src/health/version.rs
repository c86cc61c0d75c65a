//! Keeps a backend's version known. An answer holds for as long as the connection that carried it does, since a
//! server cannot change its version without closing that.

use std::net::SocketAddr;

use tokio::time::Instant;

use super::connections::BackendConnections;
use super::message::{ConnectionId, HealthAction};
use super::output::StepOutput;
use super::timing::VERSION_RETRY_LIMIT;
use crate::policy::load::Urgency;
use crate::policy::skew::ServerVersion;

#[derive(Default)]
pub struct VersionTracker {
    /// The version that the backend last reported.
    pub reported: Option<ServerVersion>,
    /// The connection that carried the report, and when. `None` once the report may be out of date.
    answered_on: Option<(ConnectionId, Instant)>,
    asking: bool,
    /// How many requests in a row have failed, and when the last one did.
    failures: Option<(u32, Instant)>,
}

impl VersionTracker {
    pub fn holds(&self) -> bool {
        self.answered_on.is_some()
    }

    /// Whether it has been asked at least once, and has answered or failed to.
    pub fn is_settled(&self) -> bool {
        self.holds() || self.failures.is_some()
    }

    pub fn record_answer(&mut self, answer: Option<(ConnectionId, ServerVersion)>, now: Instant) {
        self.asking = false;
        self.failures = answer.is_none().then(|| (self.failures.map_or(1, |(count, _)| count + 1), now));
        if let Some((conn, version)) = answer {
            self.answered_on = Some((conn, now));
            self.reported = Some(version);
        }
    }

    /// Marks the version as out of date, because another process may be at the address now.
    pub fn invalidate(&mut self) {
        self.answered_on = None;
    }

    /// Lets the version be asked for at once, however often that has failed.
    pub fn reset_backoff(&mut self) {
        self.failures = None;
    }

    /// A `floating` address is asked again only now and then, since each connection may have its own server anyway.
    /// With no `urgency`, the backend is not worth asking.
    pub fn step(
        &mut self,
        address: SocketAddr,
        conns: &BackendConnections,
        floating: bool,
        urgency: Option<Urgency>,
        output: &mut StepOutput,
    ) {
        self.answered_on
            .take_if(|(conn, at)| !conns.is_current(*conn) && (!floating || output.reached(*at + VERSION_RETRY_LIMIT)));
        if self.holds() || self.asking {
            return;
        }
        let retry = self.failures.map(|(count, at)| at + output.timing.retry(count, VERSION_RETRY_LIMIT));
        if retry.is_none_or(|retry| output.reached(retry)) && urgency.is_some_and(|it| output.budget.spend(it, 1)) {
            self.asking = true;
            output.push(HealthAction::Identify(address));
        }
    }
}
