//! What the proxy leaves behind for people to read.

pub mod control;
pub mod journal;
pub mod metrics;
pub mod pages;
pub mod record;
pub mod route;
mod segments;
pub mod status;
