//! Workers for the chart to be installed on.

use std::time::Duration;

use jiff::Timestamp;

use super::operator::{Image, Operator};
use crate::lab::{Lab, REGISTRY, Registry, Release, secs, wait_until};
use crate::node::machine::{KUBELET, Machine};
use crate::node::readiness::ReadinessLog;
use crate::node::renewals::LONGEST_GAP;

/// The chart's DaemonSets.
pub const INSTALLERS: &str = "leasegate-installer";
pub const REMOVERS: &str = "leasegate-remover";

pub struct Fleet<'a> {
    pub operator: Operator<'a>,
    pub machines: Vec<Machine>,
    lab: &'a Lab,
}

impl<'a> Fleet<'a> {
    /// Starts workers that are Ready on the direct connection. The `images` are in a registry.
    pub fn start(lab: &'a Lab, workers: usize, images: &[Image]) -> Self {
        let operator = Operator::new(lab);
        operator.start_controllers();
        let registry = Registry::start(lab);
        for image in images {
            image.push(&registry);
        }
        let start_worker = |number| Self::start_worker(lab, &format!("worker-{number}"));
        let machines = std::thread::scope(|scope| {
            let threads: Vec<_> = (1..=workers).map(|number| scope.spawn(move || start_worker(number))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        Fleet { operator, machines, lab }
    }

    pub fn start_worker(lab: &Lab, name: &str) -> Machine {
        let machine = Machine::new(lab, &lab.host(name));
        machine.run(&["mount", "--make-rshared", "/"]);
        machine.boot(lab);
        machine
    }

    /// The usual values, and then `more`.
    pub fn values(more: &str) -> String {
        format!(
            "--set image.repository={REGISTRY}/leasegate,image.tag=good,metrics.open=true,rollout.installTimeout=60,{more}"
        )
    }

    pub fn begin_install(&self) {
        self.operator.helm(&format!("install leasegate CHART {}", Self::values("state=installed")));
    }

    pub fn install(&self) {
        self.assert_restarts_each_kubelet_once("the install", || {
            self.begin_install();
            self.wait_until_running(Image::Good);
        });
    }

    pub fn wait_until_running(&self, image: Image) {
        self.operator.wait_for_rollout(INSTALLERS, self.machines.len());
        self.operator.wait_for_image(image);
    }

    /// Every node must stay Ready, renew on time and keep its kubelet.
    #[track_caller]
    pub fn assert_undisturbed(&self, event: &str, action: impl FnOnce()) {
        self.assert_stays_ready(event, 0, LONGEST_GAP, action);
    }

    /// Every node must stay Ready all the same.
    #[track_caller]
    pub fn assert_restarts_each_kubelet_once(&self, event: &str, action: impl FnOnce()) {
        self.assert_stays_ready(event, 1, Release::under_test().node_grace(), action);
    }

    #[track_caller]
    fn assert_stays_ready(&self, event: &str, kubelet_restarts: usize, longest_gap: Duration, action: impl FnOnce()) {
        let leases = &self.lab.leases;
        let names: Vec<_> = self.machines.iter().map(|machine| machine.name.as_str()).collect();
        let starts: Vec<_> = self.machines.iter().map(|machine| machine.systemd.starts(KUBELET)).collect();
        let readiness = ReadinessLog::observe(self.lab.api(), &names);
        let since = Timestamp::now();
        action();
        // A kubelet that was lost in the last moment has no long gap yet.
        let end = Timestamp::now();
        wait_until("each node to renew", secs(60), || {
            names.iter().all(|name| leases.renewals(name).last() > Some(&end))
        });

        readiness.assert_always_ready();
        for (machine, starts) in self.machines.iter().zip(starts) {
            let gap = leases.longest_gap(&machine.name, since);
            eprintln!(
                "{}, {event}: longest gap {gap:.1?} in {:.0?}",
                machine.name,
                since.duration_until(end).unsigned_abs()
            );
            assert!(gap <= longest_gap, "{event}: a gap of {gap:?}");
            assert_eq!(machine.systemd.starts(KUBELET), starts + kubelet_restarts, "{event}");
        }
    }
}
