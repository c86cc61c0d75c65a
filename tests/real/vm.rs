//! A worker's whole life under a real systemd and the real kubeadm. Start it with `tests/real/run --vm`.

mod chart;
mod guest;
mod kubeadm;
mod microk8s;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use self::guest::{Guest, NAME};
use crate::lab::{BUSYBOX, Lab, secs, wait_until};
use crate::node::renewals::{assert_renews_through, assert_undisturbed};

/// An emulated kubelet on a busy CPU is seconds late by itself. The tests with a native one hold it to 12 s.
const LONGEST_GAP: Duration = secs(15);
const MANIFEST: &str = "/etc/kubernetes/manifests/leasegate.yaml";
/// The proxy's two processes.
const PROXY: &str = "$(pgrep -f -- 'leasegate run .*--guarded')";

struct Life<'a> {
    lab: &'a Lab,
    guest: Guest,
    join: String,
    is_pod: bool,
}

#[test]
#[ignore = "takes twenty minutes"]
fn as_a_pod() {
    live(true);
}

#[test]
#[ignore = "takes twenty minutes"]
fn as_a_unit() {
    live(false);
}

fn live(is_pod: bool) {
    let lab = Lab::start(1);
    let life = Life { join: kubeadm::prepare(&lab), guest: Guest::start(&lab), lab: &lab, is_pod };
    life.guest.sh(&life.join);
    lab.wait_until_ready(NAME);
    let steps = [
        Life::upgrade_from_the_first_release,
        Life::upgrade,
        Life::death_and_hang,
        Life::shutdown_and_boot,
        Life::reset_and_join,
        Life::uninstall_and_install,
    ];
    // A run is long, so one step's failure should not hide the next one's.
    let failed = steps.into_iter().filter(|step| catch_unwind(AssertUnwindSafe(|| step(&life))).is_err()).count();
    assert_eq!(failed, 0, "steps failed: see above");
}

impl Life<'_> {
    fn kind(&self) -> &'static str {
        if self.is_pod { "pod" } else { "unit" }
    }

    fn install(&self, binary: &str) -> String {
        format!("/lab/{binary} install {}", if self.is_pod { "" } else { "--systemd" })
    }

    /// For an event that may restart the kubelet, this many times.
    #[track_caller]
    fn restarts(&self, event: &str, times: usize, happen: impl FnOnce()) {
        let starts = self.guest.kubelet_starts();
        let since = self.lab.leases.wait_until_due(NAME);
        happen();
        self.lab.leases.wait_for_renewals(NAME, 1);
        let gap = self.lab.leases.longest_gap(NAME, since);
        eprintln!("{}, {event}: longest gap {gap:.1?}", self.kind());
        assert!(gap < secs(40) && self.guest.kubelet_starts() == starts + times, "{event}");
    }

    #[track_caller]
    fn assert_undisturbed(&self, event: &str, happen: impl FnOnce()) {
        let starts = self.guest.kubelet_starts();
        assert_undisturbed(self.lab, NAME, &format!("{}, {event}", self.kind()), LONGEST_GAP, happen);
        assert_eq!(self.guest.kubelet_starts(), starts, "{event}");
    }

    fn upgrade_from_the_first_release(&self) {
        let guest = &self.guest;
        let backend = self.lab.servers()[0].address();
        guest.sh(&format!("{} --timeout 3m --backend {backend}", self.install("first")));
        self.lab.leases.wait_for_renewals(NAME, 1);
        let journal = "cat /var/lib/leasegate/journal/client-*";
        let old_journal = guest.sh(journal);
        self.restarts("an upgrade from the first release", 1, || _ = guest.sh("leasegate install --timeout 3m"));
        assert!(guest.sh(journal).starts_with(&old_journal));
        let status = guest.json("leasegate status --json");
        let sources = status["backends"][0]["sources"].to_string();
        assert!(status["state"] == "protected" && sources.contains("configured"), "{status:#}");
        assert!(sources.contains("remembered"), "{status:#}");

        let units = ["leasegate-watchdog", "leasegate"];
        for unit in &units[..if self.is_pod { 1 } else { 2 }] {
            let script = format!(
                "systemd-analyze security --threshold=25 {unit}.service >/tmp/exposure; tail -1 /tmp/exposure
                 grep -q '^Seccomp:.2' /proc/$(systemctl show -P MainPID {unit})/status"
            );
            eprint!("{}", guest.sh(&script));
        }
    }

    fn upgrade(&self) {
        let guest = &self.guest;
        self.assert_undisturbed("an upgrade", || _ = guest.sh("/lab/newer install --timeout 3m"));
        self.assert_undisturbed("a bad version and its rollback", || {
            let outcome = guest.json("/lab/bad install --json --timeout 70s");
            assert!(outcome["outcome"] == "undone" && outcome["standing"]["state"] == "protected", "{outcome:#}");
        });
    }

    fn death_and_hang(&self) {
        let guest = &self.guest;
        // By the guest's clock, to the guard's record.
        let strike = |event: &str, signal: &str, then: &str, limit: f64| {
            let script = format!("pids={PROXY}; read -r now _ </proc/uptime; kill -{signal} $pids; {then}; echo $now");
            let struck: f64 = guest.sh(&script).trim().parse().unwrap();
            guest.wait_for_state("relayed");
            let records = guest.sh("cat /var/lib/leasegate/journal/host-*");
            let relayed = records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let mut after = relayed
                .filter(|it| it["route"] == "relayed")
                .map(|it| it["uptime_ms"].as_f64().unwrap() / 1e3 - struck);
            let after = after.find(|after| *after > 0.0).unwrap();
            eprintln!("{}, {event}: relayed after {after:.2} s", self.kind());
            assert!(after <= limit, "{event}");
        };
        let (keep_away, bring_back) = match self.is_pod {
            true => (format!("mv {MANIFEST} /root"), format!("mv /root/leasegate.yaml {MANIFEST}")),
            false => ("systemctl stop leasegate".into(), "systemctl start leasegate".into()),
        };
        self.assert_undisturbed("a death", || {
            strike("a death", "KILL", &keep_away, 2.0);
            self.lab.leases.wait_for_renewals(NAME, 3);
            eprint!("{}", guest.sh("leasegate status --exit-code || test $? = 3"));
            guest.sh(&bring_back);
            guest.wait_for_state("protected");
        });
        let starts = guest.kubelet_starts();
        assert_renews_through(self.lab, NAME, &format!("{}, a hang", self.kind()), LONGEST_GAP + secs(5), || {
            strike("a hang", "STOP", "true", 5.0);
            guest.wait_for_state("protected");
        });
        assert_eq!(guest.kubelet_starts(), starts);
    }

    fn shutdown_and_boot(&self) {
        const PODS: &str = "/api/v1/namespaces/kube-system";
        let api = self.lab.api();
        let guest = &self.guest;
        let container = json!({"name": "flush", "image": BUSYBOX, "imagePullPolicy": "Never",
            "command": ["sh", "-c", "trap 'sleep 30; exit 0' TERM; sleep 86400 & wait"]});
        let spec = json!({"nodeName": NAME, "hostNetwork": true, "automountServiceAccountToken": false,
            "priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 45, "containers": [container]});
        api.send("POST", &format!("{PODS}/serviceaccounts"), &json!({"metadata": {"name": "default"}}));
        api.send("POST", &format!("{PODS}/pods"), &json!({"metadata": {"name": "flush"}, "spec": spec}));
        let status = || api.get(&format!("{PODS}/pods/flush")).json()["status"].take();
        wait_until("the pod to run", secs(120), || status()["phase"] == "Running");

        let began = Instant::now();
        guest.shut_down();
        eprintln!("{}, a shutdown: {:.0?}, and the pod is {}", self.kind(), began.elapsed(), status()["phase"]);
        assert_eq!(status()["containerStatuses"][0]["state"]["terminated"]["exitCode"], 0, "{:#}", status());

        let booted = Timestamp::now();
        guest.boot();
        guest.wait_for_state("protected");
        self.lab.leases.wait_for_renewals(NAME, 1);
        let first = self.lab.leases.renewals(NAME).into_iter().find(|time| *time > booted).unwrap();
        let report = guest.json("leasegate report --json");
        let incidents = report["incidents"].as_array().unwrap();
        let verdicts: Vec<_> = incidents.iter().map(|incident| incident["verdict"].as_str().unwrap()).collect();
        eprintln!(
            "{}, a boot: first renewal after {:.0?}; {verdicts:?}",
            self.kind(),
            booted.duration_until(first).unsigned_abs()
        );
        assert!(report["reboots"] == 1 && verdicts.ends_with(&["host_rebooted", "relayed"]), "{report:#}");
        assert_eq!(guest.kubelet_starts(), 1);
        eprint!("{}", guest.sh("leasegate status; leasegate check; leasegate report"));
    }

    fn reset_and_join(&self) {
        let guest = &self.guest;
        guest.sh("kubeadm reset --force");
        eprint!("{}", guest.sh("leasegate status --exit-code | grep -B1 -A1 'has been reset'"));
        // `status` sees the reset at once, and the watchdog in its next round.
        wait_until("the copied key to go", secs(10), || guest.succeeds("test ! -s /var/lib/leasegate/kubeconfig"));
        self.lab.kubectl(&["delete", "node", NAME]);
        guest.sh(&self.join);
        let joined = Instant::now();
        let starts = guest.kubelet_starts();
        assert_eq!(guest.json("leasegate check --json")["passed"], false);
        guest.wait_for_state("protected");
        eprintln!("{}, a reset and a join: protected after {:.0?}", self.kind(), joined.elapsed());
        self.lab.leases.wait_for_renewals(NAME, 2);
        assert!(guest.json("leasegate status --json")["renewals"].as_u64() > Some(0));
        assert_eq!(guest.kubelet_starts(), starts + 1);
    }

    fn uninstall_and_install(&self) {
        let guest = &self.guest;
        self.restarts("an uninstall", 1, || _ = guest.sh("leasegate uninstall"));
        assert_eq!(
            guest.sh("find /etc /opt /run/leasegate/ -path '*leasegate*' ! -type d; ss -Hltn 'sport = 7443'"),
            ""
        );
        self.restarts("an install", 1, || _ = guest.sh(&self.install("leasegate")));
        // That release's watchdog waits 20 s for a pod, and an emulated kubelet takes longer to start one.
        if !self.is_pod {
            // As the manual says for a slow host: that release takes a wait for the CPU for a hang.
            guest.sh("echo 'hang_limit: 30s' >/etc/leasegate.yaml");
            let roll_back = "/lab/first install --timeout 3m --config /etc/leasegate.yaml";
            self.restarts("a rollback to the first release", 0, || _ = guest.sh(roll_back));
        }
    }
}
