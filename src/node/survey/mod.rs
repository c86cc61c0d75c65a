//! Reads the host, and changes nothing: how it starts its kubelet and its controllers, and what setup follows.

pub mod controller;
pub mod flags;
pub mod kubelet;
mod unit;
pub mod version;
