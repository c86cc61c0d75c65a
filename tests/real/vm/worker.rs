//! A virtual machine that kubeadm has joined to the lab.

use std::time::Duration;

use jiff::Timestamp;

use super::guest::{Guest, NAME};
use super::kubeadm;
use crate::lab::{Lab, Release, secs};
use crate::node::renewals::{assert_renews_through, assert_undisturbed, wait_for_first_lists};

/// An emulated kubelet is seconds late by itself. A lost renewal would still give 20 s or more.
pub const LONGEST_GAP: Duration = secs(18);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunAs {
    Pod,
    Unit,
}

pub struct Worker<'a> {
    pub lab: &'a Lab,
    pub guest: Guest,
    pub join_command: String,
    pub run_as: RunAs,
}

impl<'a> Worker<'a> {
    pub fn join(lab: &'a Lab, run_as: RunAs) -> Self {
        let join_command = kubeadm::prepare(lab);
        let guest = Guest::start(lab);
        guest.sh(&join_command);
        lab.wait_until_ready(NAME);
        Worker { lab, guest, join_command, run_as }
    }

    /// A first install of one of the binaries in /lab. Returns when the kubelet, which that restarts, has settled.
    pub fn install(&self, binary: &str, flags: &str) {
        let systemd = if self.run_as == RunAs::Unit { "--systemd" } else { "" };
        let since = Timestamp::now();
        self.guest.sh(&format!("/lab/{binary} install --timeout 3m {systemd} {flags}"));
        wait_for_first_lists(self.lab, NAME, since);
        self.lab.leases.wait_for_renewals(NAME, 1);
    }

    /// The kubelet must renew on time, and neither restart nor list again.
    #[track_caller]
    pub fn assert_undisturbed(&self, event: &str, action: impl FnOnce()) {
        let starts = self.guest.kubelet_starts();
        assert_undisturbed(self.lab, NAME, &format!("{:?}, {event}", self.run_as), LONGEST_GAP, action);
        assert_eq!(self.guest.kubelet_starts(), starts, "{event}");
    }

    /// The kubelet must restart exactly `restarts` times, and renew within the node controller's grace.
    #[track_caller]
    pub fn assert_stays_ready(&self, event: &str, restarts: usize, action: impl FnOnce()) {
        let starts = self.guest.kubelet_starts();
        let grace = Release::under_test().node_grace();
        assert_renews_through(self.lab, NAME, &format!("{:?}, {event}", self.run_as), grace, action);
        assert_eq!(self.guest.kubelet_starts(), starts + restarts, "{event}");
    }

    /// Only a real systemd applies the units' sandboxing.
    pub fn assert_units_are_confined(&self) {
        let units: &[&str] = match self.run_as {
            RunAs::Pod => &["leasegate-watchdog"],
            RunAs::Unit => &["leasegate-watchdog", "leasegate"],
        };
        for unit in units {
            let script = format!(
                "systemd-analyze security --threshold=25 {unit}.service >/tmp/exposure; tail -1 /tmp/exposure
                 grep -q '^Seccomp:.2' /proc/$(systemctl show -P MainPID {unit})/status"
            );
            eprint!("{}", self.guest.sh(&script));
        }
    }
}
