//! What the proxy leaves behind for people to read.

pub mod control;
pub mod journal;
pub mod metrics;
pub mod record;
mod segments;
pub mod status;
