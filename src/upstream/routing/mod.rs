//! Takes a request to the backends: hedged, or to one after another.

mod attempt;
mod attempt_log;
mod failover;
mod forward;
mod hedged;
mod race;
mod read;
mod recovered;
mod router;
#[cfg(test)]
mod tests;
mod watch;

pub use self::attempt::{Call, DispatchMode};
pub use self::attempt_log::{AttemptLog, AttemptRecord};
pub use self::failover::Unanswered;
pub use self::race::race;
pub use self::router::{ResponseBody, Router, class_deadline};
