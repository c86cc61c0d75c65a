//! A worker's life after its install. A boot and a join take minutes under emulation, so the steps share one machine.

use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::Timestamp;
use serde_json::json;

use super::guest::NAME;
use super::worker::{RunAs, Worker};
use crate::lab::{BUSYBOX, Lab, secs, wait_until};

const MANIFEST: &str = "/etc/kubernetes/manifests/leasegate.yaml";
/// The supervisor and the serving process, for the guest's shell.
const PROXY_PIDS: &str = "$(pgrep -f -- 'leasegate run .*--guarded')";

/// Each begins and ends with a protected kubelet.
type Step = fn(&Worker);

const STEPS: [(&str, Step); 7] = [
    ("upgrade", upgrade),
    ("bad version", bad_version),
    ("death", death),
    ("hang", hang),
    ("shutdown and boot", shutdown_and_boot),
    ("reset and join", reset_and_join),
    ("uninstall and install", uninstall_and_install),
];

#[test]
#[ignore = "needs the virtual machine"]
fn as_a_pod() {
    run_steps(RunAs::Pod);
}

#[test]
#[ignore = "needs the virtual machine"]
fn as_a_unit() {
    run_steps(RunAs::Unit);
}

fn run_steps(run_as: RunAs) {
    let lab = Lab::start(1);
    let worker = Worker::join(&lab, run_as);
    worker.assert_stays_ready("an install", 1, || worker.install("leasegate", ""));
    worker.assert_units_are_confined();

    // A run is long, so one step's failure should not hide the next one's.
    let mut failed = Vec::new();
    for (name, step) in STEPS {
        if catch_unwind(AssertUnwindSafe(|| step(&worker))).is_err() {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these steps failed: {failed:?}");
}

fn upgrade(worker: &Worker) {
    worker.assert_undisturbed("an upgrade", || {
        worker.guest.sh("/lab/newer install --timeout 3m");
    });
}

fn bad_version(worker: &Worker) {
    worker.assert_undisturbed("a bad version and its rollback", || {
        let result = worker.guest.json("/lab/bad install --json --timeout 70s");
        assert!(result["outcome"] == "undone" && result["standing"]["state"] == "protected", "{result:#}");
    });
}

fn death(worker: &Worker) {
    let guest = &worker.guest;
    let (keep_away, bring_back) = match worker.run_as {
        RunAs::Pod => (format!("mv {MANIFEST} /root"), format!("mv /root/leasegate.yaml {MANIFEST}")),
        RunAs::Unit => ("systemctl stop leasegate".into(), "systemctl start leasegate".into()),
    };
    worker.assert_undisturbed("a death", || {
        guest.sh(&format!("kill -KILL {PROXY_PIDS}; {keep_away}"));
        guest.wait_for_state("relayed");
        worker.lab.leases.wait_for_renewals(NAME, 3);
        eprint!("{}", guest.sh("leasegate status --exit-code || test $? = 3"));
        guest.sh(&bring_back);
        guest.wait_for_state("protected");
    });
}

fn hang(worker: &Worker) {
    let guest = &worker.guest;
    // The relay may come and go between two looks at `status`, but it leaves a record.
    let relayed_records = || guest.sh("cat /var/lib/leasegate/journal/host-*").matches(r#""route":"relayed""#).count();
    let before = relayed_records();
    worker.assert_stays_ready("a hang", 0, || {
        guest.sh(&format!("kill -STOP {PROXY_PIDS}"));
        wait_until("the relay", secs(120), || {
            std::thread::sleep(secs(4));
            relayed_records() > before
        });
        guest.wait_for_state("protected");
    });
}

/// The proxy must outlast a critical pod that takes 30 s to stop, so that the kubelet can report its end.
fn shutdown_and_boot(worker: &Worker) {
    const NAMESPACE: &str = "/api/v1/namespaces/kube-system";
    let api = worker.lab.api();
    let guest = &worker.guest;
    let container = json!({"name": "flush", "image": BUSYBOX, "imagePullPolicy": "Never",
        "command": ["sh", "-c", "trap 'sleep 30; exit 0' TERM; sleep 86400 & wait"]});
    let spec = json!({"nodeName": NAME, "hostNetwork": true, "automountServiceAccountToken": false,
        "priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 45, "containers": [container]});
    api.send("POST", &format!("{NAMESPACE}/serviceaccounts"), &json!({"metadata": {"name": "default"}}));
    api.send("POST", &format!("{NAMESPACE}/pods"), &json!({"metadata": {"name": "flush"}, "spec": spec}));
    let status = || api.get(&format!("{NAMESPACE}/pods/flush")).json()["status"].take();
    wait_until("the pod to run", secs(120), || status()["phase"] == "Running");

    guest.shut_down();
    assert_eq!(status()["containerStatuses"][0]["state"]["terminated"]["exitCode"], 0, "{:#}", status());

    let booted = Timestamp::now();
    guest.boot();
    guest.wait_for_state("protected");
    worker.lab.leases.wait_for_renewals(NAME, 1);
    let first = worker.lab.leases.renewals(NAME).into_iter().find(|time| *time > booted).unwrap();
    eprintln!("{:?}, a boot: first renewal after {:.0?}", worker.run_as, booted.duration_until(first).unsigned_abs());
    let report = guest.json("leasegate report --json");
    let incidents = report["incidents"].as_array().unwrap();
    let verdicts: Vec<_> = incidents.iter().map(|incident| incident["verdict"].as_str().unwrap()).collect();
    assert!(report["reboots"] == 1 && verdicts.ends_with(&["host_rebooted", "relayed"]), "{report:#}");
    assert_eq!(guest.kubelet_starts(), 1);
    eprint!("{}", guest.sh("leasegate status; leasegate check; leasegate report"));
}

fn reset_and_join(worker: &Worker) {
    let guest = &worker.guest;
    guest.sh("kubeadm reset --force");
    eprint!("{}", guest.sh("leasegate status --exit-code | grep -B1 -A1 'has been reset'"));
    // `status` sees the reset at once, and the watchdog in its next round.
    wait_until("the copied key to go", secs(60), || guest.succeeds("test ! -s /var/lib/leasegate/kubeconfig"));
    worker.lab.kubectl(&["delete", "node", NAME]);
    guest.sh(&worker.join_command);
    let starts = guest.kubelet_starts();
    assert_eq!(guest.json("leasegate check --json")["passed"], false);
    guest.wait_for_state("protected");
    worker.lab.leases.wait_for_renewals(NAME, 2);
    assert!(guest.json("leasegate status --json")["renewals"].as_u64() > Some(0));
    assert_eq!(guest.kubelet_starts(), starts + 1);
}

fn uninstall_and_install(worker: &Worker) {
    let guest = &worker.guest;
    worker.assert_stays_ready("an uninstall", 1, || {
        guest.sh("leasegate uninstall");
    });
    assert_eq!(guest.sh("find /etc /opt /run/leasegate/ -path '*leasegate*' ! -type d; ss -Hltn 'sport = 7443'"), "");
    // The state directory that an uninstall leaves must not stand in the way.
    worker.assert_stays_ready("a second install", 1, || worker.install("leasegate", ""));
}
