//! Reads the host, and changes nothing: how it starts its kubelet and its controllers, and what setup follows.

pub mod controller;
pub mod flags;
pub mod kubelet;
mod kubelet_config;
pub mod microk8s;
pub mod service;
pub mod systemd;
mod unit_files;
pub mod version;
