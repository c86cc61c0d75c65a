//! The decisions, as plain functions and state machines that take `now` and do no I/O.

pub mod classify;
pub mod delay;
pub mod drain;
pub mod hedge;
pub mod injection;
pub mod lease_hedge;
pub mod listing;
pub mod load;
pub mod lookout_report;
pub mod probe;
pub mod quantity;
pub mod reply;
pub mod resource_version;
pub mod server_list;
pub mod skew;
pub mod suspicion;
