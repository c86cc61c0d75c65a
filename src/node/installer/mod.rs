//! The chart's pod on one node. Each of its [`steps`] is a container, so that privilege ends with the step that needs it.
//!
//! It compares the node with its [`spec`], waits for one of the [`turns`], and has the host's systemd run the [`job`]. So
//! a pod that is deleted, evicted or stuck leaves nothing half done. What stays gives only its [`readiness`].

mod control_plane;
pub mod job;
mod job_runner;
pub mod progress;
pub mod readiness;
pub mod record;
pub mod spec;
pub mod steps;
pub mod turns;
