//! The real controller manager and scheduler, from the manifests that the real kubeadm writes.

use std::thread::sleep;

use jiff::Timestamp;

use super::machine::{Machine, is_renewal};
use crate::lab::{BUSYBOX, Lab, Proxy, Release, Signal, binary, secs, signal, wait_until};

const MANIFESTS: &str = "/etc/kubernetes/manifests";
const MANAGER: &str = "controller-manager";
const SCHEDULER: &str = "scheduler";

#[test]
fn the_controller_manager_keeps_its_leadership_through_an_upgrade_of_its_proxy() {
    let lab = Lab::start(2);
    let (machine, [proxy]) = control_plane_host(&lab, [MANAGER]);
    wait_until("the proxy to prefer its own host's server", secs(60), || proxy.active(&lab).ip == machine.ip);
    // Its controllers call with tokens of their own, through the same proxy.
    lab.kubectl(&["create", "namespace", "new"]);
    wait_until("a service account", secs(90), || {
        lab.api().get("/api/v1/namespaces/new/serviceaccounts/default").status == 200
    });

    assert_keeps_leadership(&lab, MANAGER, || {
        machine.leasegate(&["install", "--for", MANAGER, "--metrics-listen=127.0.0.1:7556"]);
    });
}

#[test]
fn the_scheduler_keeps_its_leadership_on_the_relay_when_its_proxy_dies() {
    let lab = Lab::start(1);
    let (machine, [proxy]) = control_plane_host(&lab, [SCHEDULER]);
    let argument = format!("--state-dir={}", proxy.state_dir);
    machine.refuse_containers(&argument);
    assert_keeps_leadership(&lab, SCHEDULER, || signal(machine.container_pid(&argument).unwrap(), Signal::KILL));
    let status = machine.output(&[binary(), "status", &argument]).stdout;
    assert!(status.starts_with(b"relayed: the scheduler"), "{}", String::from_utf8_lossy(&status));
}

#[test]
fn a_manifest_that_kubeadm_rewrites_is_patched_again_once_it_has_settled() {
    let lab = Lab::start(1);
    let (machine, [proxy]) = control_plane_host(&lab, [MANAGER]);
    write_manifest(&machine, MANAGER, 2);
    let upgraded = manifest(&machine, MANAGER);
    // The watchdog looks at the manifest at least twice in this time.
    sleep(secs(25));
    assert_eq!(manifest(&machine, MANAGER), upgraded, "the watchdog disturbed an upgrade that may be under way");

    machine.sh(&format!("touch -d '-5 minutes' {MANIFESTS}/kube-{MANAGER}.yaml"));
    wait_until("the manifest to be patched", secs(60), || manifest(&machine, MANAGER).contains("/var/lib/leasegate"));
    leads_through(&proxy, Timestamp::now());

    machine.leasegate(&["uninstall"]);
    assert_eq!(manifest(&machine, MANAGER), upgraded);
    lab.leases.wait_for_renewals("kube-controller-manager", 2);
}

#[test]
fn a_reset_deletes_the_copied_key_and_one_uninstall_then_removes_both_proxies() {
    let lab = Lab::start(1);
    let (machine, [_, scheduler]) = control_plane_host(&lab, [MANAGER, SCHEDULER]);
    let copy = || machine.read(&scheduler.kubeconfig());
    assert!(copy().contains("client-key-data"));
    // As `kubeadm reset` does.
    machine.sh("rm /etc/kubernetes/scheduler.conf");
    wait_until("the copied key to go", secs(60), || copy().is_empty());

    machine.leasegate(&["uninstall"]);
    assert_eq!(machine.installed_files(), "");
}

/// Runs the components as static pods on the last server's host. Returns when each leads through its own proxy.
fn control_plane_host<const N: usize>(lab: &Lab, components: [&str; N]) -> (Machine, [Proxy; N]) {
    lab.apply(include_str!("../../../deploy/node/scheduler-rbac.yaml"));
    let server = lab.servers().pop().unwrap();
    let machine = Machine::new(lab, &server);
    let dir = lab.dir().display();
    machine.sh(&format!(
        "cd /etc/kubernetes/pki; cp {dir}/ca.key {dir}/sa.key .
         cp ca.crt front-proxy-ca.crt; cp ca.key front-proxy-ca.key"
    ));
    for name in components {
        let kubeconfig = lab.kubeconfig(&format!("system:kube-{name}"), "", server.address());
        machine.sh(&format!("cp {kubeconfig} /etc/kubernetes/{name}.conf"));
        write_manifest(&machine, name, 1);
    }
    machine.boot(lab);

    let proxies = components.map(|name| {
        lab.leases.wait_until_seen(&format!("kube-{name}"), secs(60));
        machine.leasegate(&["install", "--for", name]);
        let proxy = Proxy::at(&machine, &format!("/var/lib/leasegate-{name}"));
        leads_through(&proxy, Timestamp::MIN);
        proxy.wait_for_healthy(lab.servers().len());
        assert_eq!(proxy.status()["client"], format!("system:kube-{name}"));
        proxy
    });
    machine.verify_units();
    (machine, proxies)
}

/// A leader that cannot renew for 10 s exits, and its successor has a new identity. Six renewals take longer than that.
#[track_caller]
fn assert_keeps_leadership(lab: &Lab, component: &str, action: impl FnOnce()) {
    let lease = format!("kube-{component}");
    let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{lease}");
    let leader = || lab.api().get(&path).json()["spec"]["holderIdentity"].as_str().unwrap().to_owned();
    let before = leader();
    action();
    lab.leases.wait_for_renewals(&lease, 6);
    assert_eq!(leader(), before);
}

fn manifest(machine: &Machine, component: &str) -> String {
    machine.read(&format!("{MANIFESTS}/kube-{component}.yaml"))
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
