//! The real controller manager and scheduler, from the manifests that the real kubeadm writes.

use jiff::Timestamp;

use super::machine::{Machine, is_renewal};
use crate::lab::{BUSYBOX, Lab, Proxy, Release, Signal, binary, secs, signal, sleep_until, wait_until};

const MANIFESTS: &str = "/etc/kubernetes/manifests";

#[test]
fn the_controllers_are_installed_relayed_follow_kubeadm_and_are_removed() {
    let lab = Lab::start(2);
    lab.apply(include_str!("../../../deploy/node/scheduler-rbac.yaml"));
    let home = lab.servers()[1].clone();
    let machine = Machine::new(&lab, &home);
    let dir = lab.dir().display();
    machine.sh(&format!(
        "cd /etc/kubernetes/pki; cp {dir}/ca.key {dir}/sa.key .
         cp ca.crt front-proxy-ca.crt; cp ca.key front-proxy-ca.key"
    ));
    for name in ["controller-manager", "scheduler"] {
        let kubeconfig = lab.kubeconfig(&format!("system:kube-{name}"), "", home.address());
        machine.sh(&format!("cp {kubeconfig} /etc/kubernetes/{name}.conf"));
        write_manifest(&machine, name, 1);
    }
    machine.boot(&lab);
    lab.leases.wait_until_seen("kube-scheduler", secs(60));

    let proxies = ["controller-manager", "scheduler"].map(|name| {
        machine.leasegate(&["install", "--for", name]);
        Proxy::at(&machine, &format!("/var/lib/leasegate-{name}"))
    });
    machine.verify_units();
    for (proxy, user) in proxies.iter().zip(["system:kube-controller-manager", "system:kube-scheduler"]) {
        leads_through(proxy, Timestamp::MIN);
        proxy.wait_for_healthy(2);
        assert_eq!((&proxy.status()["client"], proxy.active(&lab).ip), (&user.into(), home.ip));
    }
    // Its controllers call with tokens of their own, through the same proxy.
    lab.kubectl(&["create", "namespace", "new"]);
    wait_until("a service account", secs(60), || {
        lab.api().get("/api/v1/namespaces/new/serviceaccounts/default").status == 200
    });

    // Neither an upgrade of the manager's proxy, nor the death of the scheduler's, costs a leadership.
    let leaders = || {
        let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
        let holder = |name| lab.api().get(&format!("{leases}/kube-{name}")).json()["spec"]["holderIdentity"].take();
        ["controller-manager", "scheduler"].map(holder)
    };
    let before = leaders();
    let since = Timestamp::now();
    machine.write("/run/refused", "--state-dir=/var/lib/leasegate-scheduler");
    signal(machine.container_pid("--state-dir=/var/lib/leasegate-scheduler").unwrap(), Signal::KILL);
    machine.leasegate(&["install", "--for", "controller-manager", "--metrics-listen=127.0.0.1:7556"]);
    lab.leases.wait_for_renewals("kube-scheduler", 6);
    let gaps = ["kube-controller-manager", "kube-scheduler"].map(|lease| lab.leases.longest_gap(lease, since));
    eprintln!("the manager's upgrade and the scheduler's death: longest gaps {gaps:.1?}");
    assert_eq!(leaders(), before);
    let status = machine.output(&[binary(), "status", "--state-dir", "/var/lib/leasegate-scheduler"]).stdout;
    assert!(status.starts_with(b"relayed: the scheduler"), "{}", String::from_utf8_lossy(&status));

    let manifest = |name| machine.read(&format!("{MANIFESTS}/kube-{name}.yaml"));
    write_manifest(&machine, "controller-manager", 2);
    let upgraded = manifest("controller-manager");
    let rewritten = Timestamp::now();
    sleep_until(rewritten + secs(35));
    assert_eq!(manifest("controller-manager"), upgraded, "the watchdog disturbed an upgrade that may be under way");
    machine.sh(&format!("touch -d '-5 minutes' {MANIFESTS}/kube-controller-manager.yaml"));
    wait_until("the manager's return", secs(60), || manifest("controller-manager").contains("/var/lib/leasegate"));
    leads_through(&proxies[0], Timestamp::now());
    lab.leases.wait_for_renewals("kube-scheduler", 1);

    // As `kubeadm reset` does.
    let copy = || machine.read("/var/lib/leasegate-scheduler/kubeconfig");
    assert!(copy().contains("client-key-data"));
    machine.sh("rm /etc/kubernetes/scheduler.conf");
    wait_until("the copied key to go", secs(20), || copy().is_empty());

    machine.leasegate(&["uninstall"]);
    assert_eq!((manifest("controller-manager"), machine.installed_files()), (upgraded, String::new()));
    lab.leases.wait_for_renewals("kube-controller-manager", 2);
}

#[track_caller]
fn leads_through(proxy: &Proxy, since: Timestamp) {
    wait_until("a leader's renewal", secs(90), || proxy.journal("lease", since).iter().any(is_renewal));
}

/// Runs the step of `kubeadm init` that `kubeadm upgrade` repeats. The image is busybox, with the program
/// and its loader mounted.
fn write_manifest(machine: &Machine, name: &str, patch_version: u32) {
    let release = Release::under_test();
    let program = release.program(&format!("kube-{name}"));
    let version = format!("v1.{}.{patch_version}", release.minor());
    let config_version = if release.minor() < 31 { "v1beta3" } else { "v1beta4" };
    let patch = serde_json::json!({"spec": {
        "containers": [{
            "name": format!("kube-{name}"),
            "image": BUSYBOX,
            "env": [{"name": "VERSION", "value": version}],
            "volumeMounts": [
                {"name": "program", "mountPath": format!("/bin/kube-{name}")},
                {"name": "lib", "mountPath": "/lib"},
                {"name": "lib64", "mountPath": "/lib64"},
            ],
        }],
        "volumes": [
            {"name": "program", "hostPath": {"path": program}},
            {"name": "lib", "hostPath": {"path": "/lib"}},
            {"name": "lib64", "hostPath": {"path": "/lib64", "type": "DirectoryOrCreate"}},
        ],
    }});
    machine.write(&format!("/run/patches/kube-{name}.json"), patch.to_string());
    let config = format!(
        "apiVersion: kubeadm.k8s.io/{config_version}
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {}}}
patches: {{directory: /run/patches}}
---
apiVersion: kubeadm.k8s.io/{config_version}
kind: ClusterConfiguration
kubernetesVersion: {version}
",
        machine.ip
    );
    machine.write("/run/kubeadm.yaml", config);
    machine.run(&["kubeadm", "init", "phase", "control-plane", name, "--config", "/run/kubeadm.yaml"]);
}
