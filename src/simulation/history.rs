//! What happened in a run, as the servers and the clients saw it. The invariants are checked on this alone.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};

use super::fault::ScheduledFault;

/// The header that numbers each request of a client's. The proxy's own have none.
pub const REQUEST_ID: &str = "x-request";
pub const STRANGER_TOKEN: &str = "Bearer stranger";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    pub direct: ClientHistory,
    pub proxied: ClientHistory,
    /// Indexed by [`REQUEST_ID`].
    pub requests: Vec<Request>,
    pub own_requests: Vec<OwnRequest>,
    /// When each connection was accepted.
    pub handshakes: Vec<Duration>,
    /// When each change of the watched object was committed.
    pub events: Vec<Duration>,
    pub injected: Vec<ScheduledFault>,
    /// When the server with the proxied client's watch was powered off.
    pub lost_watches: Vec<Duration>,
    /// Where the proxied client last opened its watch.
    pub in_use: usize,
    pub direct_watch: usize,
    /// Where its new requests last went, if that was to one server.
    pub active: Option<usize>,
    /// From time to time, how many connections the proxy held.
    pub connections: Vec<(Duration, usize)>,
    /// When the proxy closed a connection that client-go would have closed too.
    pub given_up: Vec<Duration>,
    /// When the proxy took a backend for failed, and why.
    pub verdicts: Vec<(Duration, String)>,
    /// What was still wrong with the proxy when the run ended.
    pub left_over: Vec<String>,
    pub packets: u64,
}

/// What one client saw.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientHistory {
    pub renewals: Vec<RenewalResult>,
    /// Writes and lists. Both clients begin the same ones at the same times.
    pub jobs: BTreeMap<(Duration, Work), JobResult>,
    /// When it learnt of each change of the watched object.
    pub events: Vec<Duration>,
    pub ended_watches: Vec<Duration>,
    /// Those of them that were on a server of the older release.
    pub left_older: Vec<Duration>,
    pub expired_watches: Vec<ExpiredWatch>,
    pub relists: Vec<Duration>,
    /// Events that skipped or repeated a change.
    pub disorder: Vec<Duration>,
}

/// A watch that got 410.
#[derive(Clone, Debug, PartialEq)]
pub struct ExpiredWatch {
    /// How many events the client had.
    pub known: usize,
    /// A sound server would have taken it.
    pub could_resume: bool,
}

/// One renewal, with all the tries that it took.
#[derive(Clone, Debug, PartialEq)]
pub struct RenewalResult {
    pub due: Duration,
    pub began: Duration,
    pub done: Duration,
    pub failed_tries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Write,
    List,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobResult {
    pub at: Duration,
    pub result: Result<(), JobError>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobError {
    TimedOut,
    Broke(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub caller: CallerKind,
    pub at: Duration,
    pub method: Method,
    pub is_lease: bool,
    pub body: Bytes,
    pub arrivals: Vec<Arrival>,
    /// The body is missing for a watch, and if it broke off.
    pub received: Option<(StatusCode, Option<Bytes>)>,
    /// The proxy's record of its attempts.
    pub attempt_log: Option<Vec<LoggedAttempt>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallerKind {
    Direct,
    Proxied,
    /// Uses the proxy too, with a token and no certificate.
    Stranger,
}

/// A copy of a request that reached a server.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub at: Duration,
    pub dialled: SocketAddr,
    pub connection: u64,
    pub has_certificate: bool,
    pub has_token: bool,
    pub is_intact: bool,
    pub reached_handler: bool,
    pub answer: Option<(StatusCode, Bytes)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LoggedAttempt {
    pub backend: SocketAddr,
    pub status: Option<StatusCode>,
    pub won: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OwnRequest {
    pub at: Duration,
    pub method: Method,
}

impl History {
    pub fn client_mut(&mut self, caller: CallerKind) -> &mut ClientHistory {
        if caller == CallerKind::Direct { &mut self.direct } else { &mut self.proxied }
    }
}
