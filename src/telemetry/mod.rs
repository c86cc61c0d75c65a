//! How the proxy and the watchdog are observed: the journal, the log, metrics, and the control socket.

pub mod admin;
pub mod control;
pub mod journal;
#[allow(clippy::disallowed_methods)]
pub mod log;
pub mod metrics;
pub mod record;
pub mod route;
mod segments;
pub mod standing;
pub mod status;
