//! The proxy as `install` leaves it: a real static pod under a real kubelet, with a stand-in for systemd.

mod capacity;
mod cold;
mod controllers;
mod dns;
mod flags;
mod host;
mod lifecycle;
pub mod machine;
pub mod readiness;
mod rejoin;
mod relay;
mod relay_servers;
pub mod renewals;
mod rotation;
mod systemd;
mod upgrade;
mod workers;
