//! Takes a request to the backends: hedged, or to one after another.

mod attempt;
mod comebacks;
mod failover;
mod follow;
mod forward;
mod hedged;
mod race;
mod router;
mod soundings;
#[cfg(test)]
mod tests;
mod trail;

pub use self::attempt::{Answer, Call};
pub use self::failover::Unanswered;
pub use self::follow::Followed;
pub use self::race::race;
pub use self::router::Router;
pub use self::trail::{Trace, Trail};
