//! The real binary, as a black box, against mock API servers. One file per behaviour.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use support::harness;

mod buffers;
mod canary;
mod compatibility;
mod credentials;
mod discovery;
mod drains;
mod handover;
mod hedging;
mod identity;
mod injected;
mod journal;
mod layouts;
mod limits;
mod network;
mod operation;
mod ranking;
mod relay;
mod reload;
mod retries;
mod sick;
mod sidecar;
mod skew;
mod soak;
mod streaming;
mod supervisor;
mod watches;
