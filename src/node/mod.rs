//! Gets the proxy onto a host, and off it again.
//!
//! The **route** is the way that a client takes to the API: through the proxy, or **direct**. The **setup** is what
//! `install` decided, stored for the watchdog and the next `install`. To **fall back** is to go direct until the
//! host reboots or `install` runs again.

pub mod check;
pub mod client;
mod containerd;
mod controller;
pub mod flags;
pub mod host;
pub mod image;
pub mod install;
pub mod kubelet;
mod mounts;
mod plan;
mod render;
pub mod route;
pub mod setup;
mod state;
pub mod uninstall;
mod unit;
mod version;
pub mod watchdog;
