//! `leasegate drill`: stages a failure for one node, and compares the two sides through it.
//!
//! [`local`] runs on the node and yields [`event`]s, which [`remote`] carries to an administrator's machine. Wherever
//! the command was given, [`outcome`] makes the result of them.

pub mod event;
pub mod local;
pub mod outcome;
pub mod remote;
