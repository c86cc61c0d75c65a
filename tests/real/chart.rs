//! A fleet's whole life by Helm, with a real scheduler and DaemonSet controller.

pub mod operator;
mod templates;

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use self::operator::{NEWER, Operator, images};
use crate::lab::{Fault, Lab, Release, secs, wait_until};
use crate::node::machine::{KUBELET, Machine};
use crate::node::readiness::ReadinessLog;
use crate::node::renewals::LONGEST_GAP;

const WORKERS: [&str; 3] = ["worker-1", "worker-2", "worker-3"];

struct Fleet<'a> {
    lab: &'a Lab,
    operator: Operator<'a>,
    machines: [Machine; 3],
}

#[test]
fn a_fleet_is_installed_explained_upgraded_rolled_back_and_removed() {
    let lab = Lab::start(2);
    let operator = Operator::new(&lab);
    operator.start_controllers();
    let archives = images(&lab);
    let machines = WORKERS.map(|name| {
        let machine = Machine::new(&lab, &lab.host(name));
        machine
            .sh(&format!("mount --make-rshared /; for a in {archives}/*.tar; do ctr -n k8s.io images import $a; done"));
        machine
    });
    machines.iter().for_each(|machine| machine.boot(&lab));

    let lapses = ReadinessLog::observe(lab.servers()[0].api(), &WORKERS);
    let fleet = Fleet { lab: &lab, operator, machines };
    fleet.step("a first install", 1, Fleet::install);
    fleet.step("a fault", 0, Fleet::explain_a_fault);
    fleet.step("an upgrade", 0, Fleet::upgrade);
    fleet.step("a bad upgrade and its rollback", 0, Fleet::stop_and_roll_back);
    fleet.step("the removal", 1, Fleet::remove);
    assert_eq!(lapses.unexplained(), [Value::Null; 0]);
}

impl Fleet<'_> {
    fn step(&self, event: &str, kubelet_restarts: usize, happen: fn(&Self)) {
        let starts = || self.machines.each_ref().map(|machine| machine.systemd.starts(KUBELET));
        let before = starts();
        let since = Timestamp::now();
        happen(self);
        if kubelet_restarts > 0 {
            self.lab.leases.wait_for_renewals(WORKERS[2], 1);
        }
        let gaps = WORKERS.map(|name| self.lab.leases.longest_gap(name, since));
        eprintln!(
            "chart, {event}: longest gaps {gaps:.1?} in {:.0}",
            since.duration_until(Timestamp::now()).as_secs_f64()
        );
        let limit = if kubelet_restarts > 0 { Release::under_test().node_grace() } else { LONGEST_GAP };
        assert!(gaps.iter().all(|gap| *gap <= limit), "{event}: {gaps:?}");
        assert_eq!(starts(), before.map(|starts| starts + kubelet_restarts), "{event}");
    }

    fn install(&self) {
        assert_eq!(self.operator.status()["states"], json!({"absent": 3}));
        self.operator.helm("install leasegate CHART --set image.tag=good,image.pullPolicy=Never,metrics.open=true");
        let mut together = Vec::<BTreeSet<String>>::new();
        wait_until("the rollout", secs(400), || {
            together.extend(Some(self.operator.turn_holders()).filter(|holders| !holders.is_empty()));
            self.operator.has_rolled_out("leasegate-installer", 3)
        });
        let first = together[0].first().unwrap();
        assert!(together.iter().all(|holders| holders.len() <= if holders.contains(first) { 1 } else { 2 }));
        assert_eq!(together.iter().flatten().collect::<BTreeSet<_>>().len(), 3);

        self.operator
            .wait_for_nodes("protected", |node| node["state"] == "protected" && node["api_server"].is_string());
        eprint!("{}", self.operator.leasegate("status --fleet --exit-code"));
        assert!(self.lab.kubectl(&["describe", "node", WORKERS[0]]).contains("the kubelet goes through the proxy"));
        assert!(self.lab.kubectl(&["get", "events"]).contains("LeasegateProtected"));
        let scraped = self.lab.desk.http_get((self.machines[0].ip, 7444).into(), "/metrics").unwrap();
        assert!(scraped.body.contains("leasegate_build_info"));

        // Its pods come and go, and take no turn.
        let state = || self.machines.each_ref().map(|machine| (machine.proxy_pid(), machine.installed_files()));
        let before = state();
        self.lab.kubectl(&["-n=kube-system", "delete", "pods", "-l", "app.kubernetes.io/name=leasegate-installer"]);
        wait_until("new installers", secs(120), || {
            assert_eq!(self.operator.turn_holders(), BTreeSet::new());
            self.operator.has_rolled_out("leasegate-installer", 3)
        });
        assert_eq!(state(), before);
    }

    fn explain_a_fault(&self) {
        self.machines.iter().for_each(|machine| machine.proxy.wait_for_healthy(2));
        let since = Timestamp::now();
        let victim = self.machines[0].proxy.active(self.lab);
        let mut users: Vec<_> = self.machines.iter().map(|machine| &machine.proxy).collect();
        users.retain(|proxy| proxy.active(self.lab).ip == victim.ip);
        self.lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
        WORKERS.iter().for_each(|name| self.lab.leases.wait_for_renewals(name, 1));
        // Each node comes to its verdict a second after its own renewal.
        let condemns = |record: &Value| record["backend"] == json!(victim.address()) && record["state"] == "failed";
        wait_until("each user's verdict", secs(30), || {
            users.iter().all(|proxy| proxy.journal("backend", since).iter().any(condemns))
        });
        self.lab.heal();

        let page = format!("{}/fleet.html", env!("CARGO_TARGET_TMPDIR"));
        eprint!("{}", self.operator.leasegate(&format!("report --fleet --html {page}")));
        let report = self.operator.json(&format!("report --fleet --since {since} --until 0s"));
        let [incident] = &report["incidents"].as_array().unwrap()[..] else { panic!("{report:#}") };
        assert_eq!(
            (&incident["verdict"], &incident["servers"][0]["address"], &report["unanswered"]),
            (&json!("backend_failed"), &json!(victim.address()), &json!([])),
            "{report:#}"
        );
        assert!(incident["nodes"].as_u64() >= Some(users.len() as u64), "{report:#}");
    }

    fn upgrade(&self) {
        self.operator.helm("upgrade leasegate CHART --reuse-values --set image.tag=newer,settings.drain_spread=17s");
        self.wait_until_on_the_newer();
        let settings = "cat /etc/leasegate/chart-settings-*";
        assert!(self.machines.iter().all(|machine| machine.sh(settings).contains("17s")));
    }

    fn stop_and_roll_back(&self) {
        let pods = || self.machines.each_ref().map(Machine::proxy_pid);
        for (change, reason, touched) in
            [("settings.drain_spread=soon", "drain_spread", 0), ("image.tag=bad", "earlier install is back", 1)]
        {
            let before = pods();
            self.operator.helm(&format!("upgrade leasegate CHART --reuse-values --set {change}"));
            wait_until("the rollout to stop", secs(400), || self.operator.has_stopped());
            self.operator.wait_for_nodes("as they were", is_on_the_newer);
            eprint!("{}", self.operator.leasegate("status --fleet"));
            let stops = self.operator.status()["stopped_rollouts"].take();
            assert!(stops[0]["reason"].as_str().is_some_and(|said| said.contains(reason)), "{stops:#}");

            self.operator.helm("rollback leasegate");
            self.wait_until_on_the_newer();
            assert_eq!(self.operator.status()["stopped_rollouts"], json!([]));
            assert_eq!(pods().iter().zip(before).filter(|(now, before)| *now != before).count(), touched, "{change}");
        }
    }

    fn wait_until_on_the_newer(&self) {
        wait_until("the rollout", secs(400), || self.operator.has_rolled_out("leasegate-installer", 3));
        self.operator.wait_for_nodes("on the newer version", is_on_the_newer);
    }

    fn remove(&self) {
        self.lab.kubectl(&["label", "node", WORKERS[0], "leasegate/enabled=false"]);
        wait_until("one node's removal", secs(200), || self.operator.has_rolled_out("leasegate-remover", 1));
        self.operator.wait_for_nodes("one fewer", |node| {
            node["state"] == if node["name"] == WORKERS[0] { "absent" } else { "protected" }
        });

        self.operator.helm("upgrade leasegate CHART --reuse-values --set state=removed");
        wait_until("the removal", secs(300), || self.operator.has_rolled_out("leasegate-remover", 3));
        assert!(!self.operator.helm("uninstall leasegate").contains("still-on-the-nodes"));
        self.operator.wait_for_nodes("bare", |node| node["state"] == "absent");
        for machine in &self.machines {
            assert!(!machine.kubelet_is_proxied());
            assert_eq!(machine.installed_files(), "");
        }
    }
}

fn is_on_the_newer(node: &Value) -> bool {
    node["state"] == "protected" && node["version"].as_str().is_some_and(|version| version.ends_with(NEWER))
}
