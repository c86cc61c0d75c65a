//! The proxy as `install` leaves it: a real static pod under a real kubelet, with a stand-in for systemd.

pub mod calm;
mod cold;
mod controllers;
mod dns;
mod fleet;
pub mod lapses;
mod lifecycle;
pub mod machine;
mod relay;
mod room;
mod rotation;
mod systemd;
