//! The events that the core takes, and the actions that it returns.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::uri::PathAndQuery;
use tokio::time::Instant;

use super::member::{Members, ResolvedName};
use super::probe::{CheckFailure, Question};
use crate::policy::classify::Lane;
use crate::policy::drain::Drain;
use crate::policy::skew::{Needs, ServerVersion};

/// One connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckId(pub u64);

/// What does not change about a connection.
#[derive(Clone, Copy, Debug)]
pub struct Opening {
    pub address: SocketAddr,
    pub lane: Lane,
    /// It is the client's, which the checks share, and no stranger's.
    pub own: bool,
    /// It serves any request of its lane, and was not opened for one check, hedge or tunnel.
    pub pooled: bool,
    /// The round trip of its first ping. A connection with none cannot be pinged.
    pub round_trip: Option<Duration>,
}

/// A connection's counters. They change too often to be events, so they are read before each step.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    /// When a byte last arrived, or the peer last made room for ours.
    pub heard: Instant,
    /// When the peer last made room for our bytes, or enough of its own had arrived that a pong could be behind them.
    pub progressed: Instant,
    pub streams: usize,
    /// It has taken a request since the last reading.
    pub used: bool,
    /// It takes no new request.
    pub retired: bool,
    /// The peer's kernel did not know it, as after a restart.
    pub was_reset: bool,
}

/// The answer that a lease request of the client's got.
pub struct LeaseAnswer {
    pub backend: SocketAddr,
    pub status: StatusCode,
    /// Of the attempt that was answered.
    pub latency: Duration,
    pub is_write: bool,
    pub was_refused_by_all: bool,
    /// For a renewal, its path and the answer's body.
    pub renewal: Option<(PathAndQuery, Bytes)>,
}

#[derive(Debug)]
pub enum HealthEvent {
    Opened(ConnectionId, Opening),
    Activity(ConnectionId, Activity),
    Pong(ConnectionId),
    Closed(ConnectionId),

    /// A check has its connection, and its probes are on their way.
    Sent(CheckId, ConnectionId),
    Checked(CheckId, Result<(), CheckFailure>),
    /// The version that a backend reported, and on which connection. `None` if the request failed.
    Identified(SocketAddr, Option<(ConnectionId, ServerVersion)>),

    /// A request to the backend failed, or passed against expectation. Any caller can cause that, so it is no alarm.
    CheckRequested(SocketAddr),
    /// A request has had no response for a while. Any caller can cause that too.
    RequestWaits(SocketAddr),
    /// The body of a response to the client has stopped for [`super::Timing::transfer_has_stalled`].
    ResponseStalled(SocketAddr),
    LargeFetched(SocketAddr, LargeAnswer),
    /// The backend has left a lease request of the client's unanswered for long.
    LeaseOverdue(SocketAddr),
    /// `winner` answered a lease request of the client that each of `losers` had been sent first.
    Overtaken {
        losers: Vec<SocketAddr>,
        winner: SocketAddr,
    },
    /// The coordinator suspects it, perhaps of a cache that has not reached this version of the Leases.
    Suspected(SocketAddr, Option<String>),
    /// Every server whose cache of some resource the coordinator now finds stalled, with that resource.
    CachesStalled(Vec<(SocketAddr, String)>),
    /// The coordinator is alive, and these servers pass its checks.
    LookoutReported(Vec<SocketAddr>),
    /// A request's `User-Agent` has shown what the client needs of a server.
    ClientNeeds(Needs),
    /// The credentials have changed, so a check that failed may pass now.
    CredentialsChanged,

    /// The first members: those on disk, and the addresses that need no lookup.
    InitialMembers(Members, Vec<ResolvedName>),
    Resolved(Vec<ResolvedName>),
    /// The cluster's list, and the path that gave it.
    Listed(Vec<SocketAddr>, &'static str),
    ListDenied,
    /// The proxy itself now listens there, so whatever names that address leads to no server.
    Listening(SocketAddr),
    /// The drains in force.
    Drains(Vec<Drain>),
}

#[derive(Debug, PartialEq)]
pub enum HealthAction {
    Ping(ConnectionId),
    /// Whether new requests should prefer another connection.
    Avoid(ConnectionId, bool),
    /// It takes no new request, its watches end, and its waiting reads move. Writes and responses go on.
    Abandon(ConnectionId),
    /// Whatever it still carries fails.
    Close(ConnectionId),

    Check(CheckId, Check),
    /// The check's new connection joins its lane. It takes the place of the others, unless the check is `on` one.
    Adopt(CheckId),
    /// Cancels the check, if it is still running.
    Forget(CheckId),
    /// Ask the backend for its version.
    Identify(SocketAddr),

    /// Ask the backend for a large answer, on a connection of its own.
    FetchLarge(SocketAddr),
    Leave(SocketAddr, Leave),
    /// Read the list and look up the names now.
    Rediscover,
}

/// Probes to send to one backend, all at once and on one connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    pub address: SocketAddr,
    pub lane: Lane,
    /// On a new connection, which at a floating address may lead to another server.
    pub fresh: bool,
    /// Unless it is `fresh`, on this very connection, since each may lead to a server of its own.
    pub on: Option<ConnectionId>,
    /// The probes wait for the pong that their connection owes. A frozen server would find them all when it wakes.
    pub after_pong: bool,
    pub probes: Vec<Question>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LargeAnswer {
    Arrived,
    /// The answer was small, as a gateway's 404 is, so it shows nothing.
    NotOffered,
    Failed,
}

/// Tells the requests on a backend to leave it for a better one. Each variant includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    /// It still works: watches leave one by one.
    Gradually,
    /// Watches and waiting reads leave at once.
    Now,
    /// Tunnels close too. The backend's connections are closed by separate actions.
    Severed,
}
