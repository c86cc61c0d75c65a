//! What the tests and benchmarks share. It is never part of the product.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

pub mod crowd;
pub mod harness;
pub mod lab;
pub mod paths;
pub mod sample;
