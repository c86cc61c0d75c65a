//! The real routing, health core and discovery on a paused clock and an in-memory network, beside a model of a direct
//! connection. A seed draws a [`scenario::Scenario`], [`run::run`] carries it out, and [`invariants::violations`] holds the result
//! against the promises. `docs/simulation.md` has the commands.
//!
//! A run must replay exactly, so nothing here or under `Backends` may use an unbiased `select!`, the order of a hash
//! map, tokio's `watch` channel, the real clock, or randomness that is not `fastrand`'s.

mod client;
mod clock;
mod cluster;
mod cpu;
mod fault;
mod fleet;
mod history;
mod inject;
mod invariants;
mod luck;
mod net;
mod pki;
mod run;
mod scenario;
mod state;
mod tests;
mod world;
