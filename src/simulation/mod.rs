//! The real routing, health core and discovery on a paused clock and an in-memory network, beside a model of a direct
//! connection. A seed draws a [`plan::Plan`], [`run::run`] carries it out, and [`judge::judge`] holds the result
//! against the promises. `docs/simulation.md` has the commands.
//!
//! A run must replay exactly, so nothing here or under `Backends` may use an unbiased `select!`, the order of a hash
//! map, tokio's `watch` channel, the real clock, or randomness that is not `fastrand`'s.

mod client;
mod clock;
mod cluster;
mod fault;
mod judge;
mod ledger;
mod net;
mod pki;
mod plan;
mod run;
mod state;
mod strike;
mod tests;
mod world;
