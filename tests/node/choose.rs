//! What the drop-in decides each time that the kubelet starts.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use crate::fixture::*;

const ENVIRONMENT: &str = "/run/leasegate/kubelet.env";
const PROXIED: &str = "/var/lib/leasegate/kubeconfig";

#[test]
fn the_proxys_kubeconfig_is_added_to_the_kubelets_own_flags() {
    let root = Root::kubeadm();
    root.install(&[]);
    let mut choose = root.command(&["watchdog", "--choose"]);
    CommandResult::of(choose.env("KUBELET_KUBECONFIG_ARGS", r#"--a="b $c" --d=\e"#)).succeeds(&[]);
    let expected = r#"KUBELET_KUBECONFIG_ARGS="--a=\"b \$c\" --d=\\e --kubeconfig=/var/lib/leasegate/kubeconfig""#;
    assert_eq!(root.read(ENVIRONMENT).trim_end(), expected);
}

#[test]
fn a_kubeconfig_that_was_changed_is_rewritten_under_its_mount() {
    let root = Root::kubeadm();
    root.install(&[]);
    let right = root.read(PROXIED);
    let inode = root.path(PROXIED).metadata().unwrap().ino();
    root.write(PROXIED, &format!("{}{}", root.read(KUBELET_CONF), "# longer\n".repeat(500)));
    root.run(&["watchdog", "--choose"]).succeeds(&[]);
    assert_eq!((root.read(PROXIED), root.path(PROXIED).metadata().unwrap().ino()), (right, inode));
}

#[track_caller]
fn starts_direct(reason: &str, damage: impl Fn(&Root)) {
    let root = Root::kubeadm();
    root.install(&[]);
    damage(&root);
    let before = root.files();
    root.run(&["watchdog", "--choose"]).fails(&["DIRECT", reason]);
    assert_eq!(root.files(), before);
}

#[test]
fn a_kubelet_that_must_join_or_bootstrap_starts_direct() {
    starts_direct("kubelet.conf", |root| fs::remove_file(root.path(KUBELET_CONF)).unwrap());
    starts_direct("kubelet-client-current.pem", |root| fs::remove_file(root.path(FIRST_PEM)).unwrap());
    starts_direct("expired", |root| {
        let key = rcgen::KeyPair::generate().unwrap();
        let past = SystemTime::now() - Duration::from_secs(60);
        root.write(FIRST_PEM, &root.ca.client_with("system:node:worker", &key, past).unwrap().combined());
    });
}

#[test]
fn a_kubelet_starts_direct_if_the_proxy_could_not_serve_it() {
    starts_direct("leasegate.yaml is gone", |root| fs::remove_file(root.path(MANIFEST)).unwrap());
    starts_direct("serving.pem", |root| fs::remove_dir_all(root.path("/var/lib/leasegate")).unwrap());
    starts_direct("not the one that was installed", |root| root.write("/var/lib/leasegate/serving.pem", "torn"));
    starts_direct("names another server", |root| {
        root.write(KUBELET_CONF, &root.read(KUBELET_CONF).replace("127.0.0.1", "moved"))
    });
    starts_direct("it hung", |root| root.write("/run/leasegate/kubelet.fallback", "it hung"));
}

#[test]
fn a_link_in_the_state_directory_is_not_followed() {
    starts_direct(PROXIED, |root| {
        fs::remove_file(root.path(PROXIED)).unwrap();
        root.link(PROXIED, "../../../etc/kubernetes/kubelet.conf");
    });
}

#[test]
fn a_kubelet_that_is_given_another_kubeconfig_starts_on_that_one_and_the_next_install_follows_it() {
    const OTHER: &str = "/etc/other/kubelet.conf";
    for variable in ["KUBELET_KUBECONFIG_ARGS", "KUBELET_EXTRA_ARGS"] {
        let root = Root::kubeadm();
        root.install(&[]);
        root.write(OTHER, &root.read(KUBELET_CONF));
        root.write("/etc/default/kubelet", &format!("{variable}=--kubeconfig={OTHER}\n"));
        root.run(&["watchdog", "--choose"]).fails(&["DIRECT", OTHER]);
        assert!(!root.path(ENVIRONMENT).exists());
        root.install(&[]);
        assert!(root.arguments(MANIFEST).contains(&format!("--kubeconfig={OTHER}")));
    }
}

#[test]
fn the_proxys_kubeconfig_goes_after_a_second_flag_that_names_the_same_file() {
    let root = Root::kubeadm();
    root.install(&[]);
    root.write("/etc/default/kubelet", &format!("KUBELET_EXTRA_ARGS=--kubeconfig={KUBELET_CONF}\n"));
    root.run(&["watchdog", "--choose"]).succeeds(&[]);
    assert!(root.read(ENVIRONMENT).starts_with("KUBELET_EXTRA_ARGS="));
}
