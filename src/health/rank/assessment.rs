//! What is known of one backend at one moment, and how that compares with another.

use std::net::SocketAddr;

use tokio::time::Instant;

use crate::health::member::Member;
use crate::health::state::{BackendState, Cause};
use crate::policy::hedge::Outlook;
use crate::policy::skew::PassedOver;

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    pub address: SocketAddr,
    pub state: BackendState,
    pub cause: Option<Cause>,
    pub reason: String,
    pub member: Member,
    /// Its last check passed, and nothing has overtaken it since.
    pub works: bool,
    pub stalled: bool,
    /// It is drained, or has said that it is shutting down.
    pub going_away: bool,
    /// The version of its binary, as it last reported.
    pub version: Option<String>,
    pub passed_over: Option<PassedOver>,
    pub outlook: Outlook,
    /// When it was seen to start, if that was after we did.
    pub started: Option<Instant>,
    /// When it last came back from an absence in which it may have restarted.
    pub returned: Option<Instant>,
}

/// The first thing that backends are compared by. Their states come second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Serves,
    ServesAnOlderApi,
    DoesNotServe,
    Barred,
}

impl Assessment {
    pub fn is_leaving(&self) -> bool {
        self.going_away || self.member.departed
    }

    pub fn is_barred(&self) -> bool {
        self.passed_over.is_some_and(PassedOver::is_barred)
    }

    pub fn is_older(&self) -> bool {
        matches!(self.passed_over, Some(PassedOver::Older { .. }))
    }

    /// Whether it has nothing against it but, perhaps, a recent return.
    pub fn is_fit(&self) -> bool {
        self.state <= BackendState::Recovering && self.passed_over.is_none()
    }

    /// Whether an API server is there, however badly it serves.
    pub fn is_present(&self) -> bool {
        self.state < BackendState::Unverified
            || matches!(self.cause, Some(Cause::Hung | Cause::Unready | Cause::Stalled))
    }

    /// Whether requests may be sent to it. An address that has never been reached may be blocked for good.
    pub fn is_reachable(&self) -> bool {
        self.member.verified.is_some() || self.member.is_named()
    }

    /// Whether this backend's watches should move to `other`, though it has not failed.
    pub fn should_migrate_to(&self, other: &Self) -> bool {
        (self.is_leaving() || self.is_older()) && other.works && other.place() < self.place()
    }

    /// Lower is better.
    pub(super) fn place(&self) -> impl Ord + use<> {
        let fitness = match self.state {
            _ if self.is_barred() => Fitness::Barred,
            BackendState::Unverified | BackendState::Failed => Fitness::DoesNotServe,
            _ if self.is_older() => Fitness::ServesAnOlderApi,
            _ => Fitness::Serves,
        };
        // A drain must not lift the entry above its own place, nor a shutdown lift a server above the entry.
        let sinks = self.state == BackendState::Draining && (!self.works || self.member.hides_others());
        (fitness, if sinks { BackendState::Fallback } else { self.state }, sinks)
    }
}
