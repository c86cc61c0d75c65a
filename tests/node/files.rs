//! What the kubelet, kubectl or systemd accepts is accepted, with the same meaning.

use std::fs;

use serde_json::json;

use crate::fixture::*;

const CONFIG: &str = "/var/lib/kubelet/config.yaml";
const PROXIED: &str = "/var/lib/leasegate/kubeconfig";

#[test]
fn of_a_key_that_is_given_twice_the_last_counts() {
    let root = Root::kubeadm();
    root.write(CONFIG, "maxPods: 1\nstaticPodPath: /etc/first\nmaxPods: 2\nstaticPodPath: /etc/last\n");
    let twice = root.read(KUBELET_CONF).replace("  cluster:\n", "  cluster:\n    server: http://first\n");
    root.write(KUBELET_CONF, &format!("kind: Config\ncurrent-context: first\n{twice}"));
    root.install(&[]);
    assert!(root.path("/etc/last/leasegate.yaml").exists());
}

#[test]
fn a_comment_in_a_unit_or_its_environment_may_be_in_any_encoding() {
    let root = Root::kubeadm();
    fs::write(root.path("/etc/default/kubelet"), b"# caf\xe9\nKUBELET_EXTRA_ARGS=--pod-manifest-path=/etc/pods\n")
        .unwrap();
    fs::write(root.path(KUBEADM_DROP_IN), [b"; \xff\n", root.read(KUBEADM_DROP_IN).as_bytes()].concat()).unwrap();
    root.install(&[]);
    assert!(root.path("/etc/pods/leasegate.yaml").exists());
}

#[test]
fn the_drop_ins_of_the_kubelets_config_dir_apply_in_its_order() {
    let root = Root::kubeadm();
    root.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--config-dir /etc/kubelet.d/\n");
    for (file, dir) in [("10.conf", "early"), ("20/a.conf", "nested"), ("30.conf.bak", "backup"), ("40.yaml", "other")]
    {
        root.write(&format!("/etc/kubelet.d/{file}"), &format!("staticPodPath: /etc/{dir}\n"));
    }
    root.write("/etc/kubelet.d/50.conf", "{\"containerRuntimeEndpoint\": \"unix:///run/k/containerd.sock\"}");
    root.install(&[]);
    assert!(root.path("/etc/nested/leasegate.yaml").exists() && !root.path(MANIFEST).exists());
    assert_eq!(root.yaml(SETUP)["containerd_socket"], "/run/k/containerd.sock");
}

#[test]
fn an_image_policy_that_would_stop_the_pod_is_named_with_the_way_out() {
    let root = Root::kubeadm();
    let policy = |text: &str| {
        root.write(CONFIG, &format!("staticPodPath: /etc/pods\nimagePullCredentialsVerificationPolicy: {text}\n"))
    };
    let listing = |pattern| format!("NeverVerifyAllowlistedImages\npreloadedImagesVerificationAllowlist: [{pattern}]");
    for stops in ["AlwaysVerify".into(), listing("localhost/leasegate")] {
        policy(&stops);
        root.refuses(&[], &["image policy", "--systemd"]);
        root.install(&["--systemd", "--dry-run"]);
    }
    for allows in
        ["NeverVerifyPreloadedImages".into(), listing("localhost/leasegate/*"), listing("localhost/leasegate/kubelet")]
    {
        policy(&allows);
        root.install(&["--dry-run"]);
    }
}

#[test]
fn with_root_no_link_leads_out_of_the_tree_and_no_plugin_runs() {
    let root = Root::kubeadm();
    let outside = tempfile::tempdir().unwrap();
    // The same name exists on this machine, and is empty there.
    let moved = outside.path().join("kubelet").to_str().unwrap().to_owned();
    fs::create_dir_all(root.path(&moved).parent().unwrap()).unwrap();
    fs::rename(root.path("/var/lib/kubelet"), root.path(&moved)).unwrap();
    root.link("/var/lib/kubelet", &moved);
    root.run(&["install"]).succeeds(&["system:node:worker"]);
    assert!(root.mounts(MANIFEST).contains(&format!("ro {moved}/pki")));
    root.run(&["uninstall"]).succeeds(&[]);

    let exec = json!({"command": "/bin/mkdir", "args": [outside.path().join("ran")]});
    root.write_kubeconfig(KUBELET_CONF, json!({"exec": exec}));
    root.install(&["--systemd", "--dry-run"]);
    root.install(&["--systemd"]);
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_clusters_own_settings_reach_the_client_and_a_certificate_needs_no_plugin() {
    let root = Root::kubeadm();
    let user = json!({"client-certificate": CURRENT_PEM, "client-key": CURRENT_PEM, "exec": {"command": "/missing"}});
    let mut kubeconfig = root.kubeconfig().user(user);
    kubeconfig.cluster["disable-compression"] = true.into();
    kubeconfig.cluster["extensions"] = json!([{"name": "client.authentication.k8s.io/exec", "extension": {"a": [1]}}]);
    root.write(KUBELET_CONF, &kubeconfig.to_string());
    root.install(&[]);
    let written = root.yaml(PROXIED);
    for key in ["disable-compression", "extensions"] {
        assert_eq!(written["clusters"][0]["cluster"][key], kubeconfig.cluster[key]);
    }
    assert!(root.path(MANIFEST).exists());
}

#[test]
fn a_kubeconfig_with_no_ca_is_refused_by_name() {
    let root = Root::kubeadm();
    root.write(KUBELET_CONF, &root.read(KUBELET_CONF).replace("certificate-authority-data", "comment"));
    root.refuses(&[], &["no `certificate-authority`", "the system's"]);
}

#[test]
fn a_file_that_ends_in_a_document_marker_works_like_a_clean_one() {
    let root = Root::kubeadm();
    for file in [CONFIG, KUBELET_CONF] {
        root.write(file, &format!("---\n{}\n---\n", root.read(file)));
    }
    root.install(&[]);
    assert!(root.path(MANIFEST).exists());
}

#[test]
fn the_binary_goes_where_it_can_and_any_other_place_that_cannot_be_written_stops_a_dry_run() {
    let root = Root::kubeadm();
    root.write("/opt", "");
    let before = root.files();
    root.install(&[]);
    assert!(root.read(DROP_IN).contains("/usr/local/libexec/leasegate/kubelet/leasegate watchdog"));
    root.run(&["uninstall"]).succeeds(&[]);
    assert_eq!(root.files(), before);

    for dir in ["/etc/kubernetes/manifests", "/run/leasegate", "/var/lib/leasegate"] {
        let root = Root::kubeadm();
        root.write(dir, "");
        root.refuses(&["--dry-run"], &[dir, "cannot write there"]);
    }
}
