//! The decisions, as plain functions and state machines that take `now` and do no I/O.

pub mod drain;
pub mod state;
