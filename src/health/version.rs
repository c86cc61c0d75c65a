//! Keeps a backend's version known. An answer holds for as long as the connection that carried it does, since a
//! server cannot change its version without closing that.

use std::net::SocketAddr;

use tokio::time::Instant;

use super::connections::Links;
use super::message::{Action, ConnectionId};
use super::output::Agenda;
use super::timing::VERSION_RETRY_LIMIT;
use crate::policy::skew::ServerVersion;

#[derive(Default)]
pub struct Version {
    /// As it last said.
    pub said: Option<ServerVersion>,
    /// And when.
    vouched_by: Option<(ConnectionId, Instant)>,
    asking: bool,
    /// In a row, and when the last one was.
    failures: Option<(u32, Instant)>,
}

impl Version {
    pub fn holds(&self) -> bool {
        self.vouched_by.is_some()
    }

    /// Whether it has been asked at least once, and has answered or failed to.
    pub fn is_settled(&self) -> bool {
        self.holds() || self.failures.is_some()
    }

    pub fn heard(&mut self, answer: Option<(ConnectionId, ServerVersion)>, now: Instant) {
        self.asking = false;
        self.failures = answer.is_none().then(|| (self.failures.map_or(1, |(count, _)| count + 1), now));
        if let Some((link, version)) = answer {
            self.vouched_by = Some((link, now));
            self.said = Some(version);
        }
    }

    /// Another process may be at the address now.
    pub fn doubt(&mut self) {
        self.vouched_by = None;
    }

    /// It is worth asking at once, however often that has failed.
    pub fn hope(&mut self) {
        self.failures = None;
    }

    /// A `floating` address is asked again only now and then, since each connection may have its own server anyway.
    pub fn step(&mut self, address: SocketAddr, links: &Links, floating: bool, may_answer: bool, agenda: &mut Agenda) {
        self.vouched_by
            .take_if(|(link, at)| !links.is_current(*link) && (!floating || agenda.reached(*at + VERSION_RETRY_LIMIT)));
        if self.holds() || self.asking || !may_answer {
            return;
        }
        let retry = self.failures.map(|(count, at)| at + agenda.timing.retry(count, VERSION_RETRY_LIMIT));
        if retry.is_none_or(|retry| agenda.reached(retry)) {
            self.asking = true;
            agenda.order(Action::Identify(address));
        }
    }
}
