//! What can go wrong.

use std::time::Duration;

use jiff::SignedDuration;

use super::net::Bandwidth;
use super::state::ServerFault;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SimFault {
    Server(FaultTarget, ServerFault),
    Drain(FaultTarget),
    /// The lookout suspects a server that is well.
    WrongSuspicion(FaultTarget),
    /// The coordinator is dead.
    LookoutDown,
    /// Each request waits this long, and is then served.
    SlowServer(FaultTarget, Duration),
    /// It answers 429 at once, with only `Retry-After`.
    Reject(FaultTarget),
    /// Its path drops full-size packets both ways. Handshakes, pings and Leases pass.
    DropsLargePackets(FaultTarget),
    FrozenStorage,
    OutOfSpace,
    /// One GOAWAY on every connection.
    GoAway,
    /// An election if it is short, and a lost quorum if it is long.
    NoLeader,
    SlowStorage(Duration),
    /// The Endpoints name one server at a time, and another after each such period.
    FlappingList(Duration),
    /// Every server but the one in use is this far away, there and back.
    Detour(Duration),
    /// The nodes' links are down.
    Blink,
    Loss(f64),
    Narrow(Bandwidth),
    /// A firewall loses its table, and drops the packets of every open connection for good.
    ForgottenFlows,
    /// Every open connection is reset.
    ResetFlows,
    /// The nodes' wall clocks step, and step back when it ends.
    ClockStep(SignedDuration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultTarget {
    /// The server that has the proxied client's watch when the fault strikes.
    InUse,
    /// This many servers after that one.
    Next(usize),
    Index(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScheduledFault {
    pub at: Duration,
    pub lasts: Duration,
    pub fault: SimFault,
}
