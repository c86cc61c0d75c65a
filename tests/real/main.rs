//! Tests against a real control plane. Start them with `tests/real/run`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use support::lab;

mod chart;
mod control_plane;
mod controllers;
mod coordinator;
mod doctor;
mod evidence;
mod failover;
mod identity;
mod injection;
mod network;
mod node;
mod others;
mod partial;
mod sick;
mod sidecar;
mod transparency;
mod vm;
