//! The health core. It makes every verdict on backends and on connections, and does no I/O: it takes [`HealthEvent`]s
//! and the time, and returns [`HealthAction`]s and a ranking.
//!
//! The more an action costs, the more evidence it needs. A late ping or a lost race prompts a check, and may change the
//! active backend. Watches are ended for a backend that fails while a witness passes. Writes and responses are cut only
//! when that has gone on for seconds, with nothing at all received from the server. All of it draws on one budget.
//!
//! A verdict passes through four files: `schedule` says when an evaluation is due, `evaluation` runs its checks,
//! `phase` says what the finding makes of the backend, and `backends` ranks it.

mod admission;
pub mod assessment;
mod backends;
mod canary;
mod checks;
mod connection;
mod connections;
mod degradation;
mod evaluation;
mod loss;
mod machine;
pub mod member;
mod message;
mod output;
mod peer_check;
mod phase;
mod probe;
mod record;
mod schedule;
pub mod state;
#[cfg(test)]
mod tests;
mod timing;
mod version;

pub use self::backends::NodeIdentity;
pub use self::machine::Core;
pub use self::message::{
    Activity, Check, CheckId, ConnectionId, HealthAction, HealthEvent, LargeAnswer, LeaseAnswer, Leave, Opening,
};
pub use self::probe::{CheckFailure, Question};
pub use self::timing::{CONFIRMING_READS, DEPARTURE, Timing};
