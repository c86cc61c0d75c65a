//! The proxy as `install` leaves it: a real static pod under a real kubelet, with a stand-in for systemd.

mod cold;
mod controllers;
mod dns;
mod lifecycle;
mod machine;
mod rotation;
mod systemd;
