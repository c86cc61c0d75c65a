//! Defaults that several commands share.

/// The state directory that `install` gives the kubelet's proxy.
pub const STATE_DIR: &str = "/var/lib/leasegate";
