//! How a lab's control plane is built.

use super::{Lab, Release};

pub struct Layout<'a> {
    pub(super) servers: usize,
    pub(super) stacked: bool,
    pub(super) relays: bool,
    pub(super) release: Release,
    pub(super) flags: Vec<&'a str>,
}

impl<'a> Layout<'a> {
    /// API servers of the release under test, which share one etcd on a host of its own.
    pub fn of(servers: usize) -> Self {
        Layout { servers, stacked: false, relays: false, release: Release::under_test(), flags: Vec::new() }
    }

    /// As under kubeadm, each server's host has an etcd member, and the server uses no other.
    pub fn stacked(self) -> Self {
        Layout { stacked: true, ..self }
    }

    /// Puts the relays before etcd that slow-storage and watch-stall need.
    pub fn relays(self) -> Self {
        Layout { relays: true, ..self }
    }

    pub fn release(self, release: &Release) -> Self {
        Layout { release: release.clone(), ..self }
    }

    /// More flags for every API server. They override the lab's own.
    pub fn flags(self, flags: &[&'a str]) -> Self {
        Layout { flags: flags.to_vec(), ..self }
    }

    pub fn start(self) -> Lab {
        Lab::new(&self)
    }
}
