use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::fixture::*;

#[test]
fn a_second_install_writes_nothing_and_keeps_the_flags_of_the_first() {
    let root = Root::kubeadm();
    let original = root.files();
    root.write("/etc/leasegate/config.yaml", "hedge_delay_min: 80ms\n");
    root.install(&["--backend", "cp-1:6443", "--listen", "127.0.0.1:9443", "--config", "/etc/leasegate/config.yaml"]);
    let installed = root.files();
    root.install(&[]);
    assert_eq!(root.files(), installed);
    assert!(original.iter().all(|(file, stamp)| installed[file] == *stamp), "a file of the host's own was written");
    assert_eq!(
        root.yaml("/var/lib/leasegate/kubeconfig")["clusters"][0]["cluster"]["server"],
        "https://127.0.0.1:9443"
    );

    root.install(&["--backend", "[2001:db8::1]:6443"]);
    assert_eq!(root.arguments(MANIFEST).last().unwrap(), "--backend=[2001:db8::1]:6443");
    root.refuses(&["--listen", "127.0.0.1:7443"], &["leasegate uninstall"]);
    root.refuses(&["--systemd"], &["leasegate uninstall"]);
}

#[test]
fn a_client_version_reaches_the_proxy_until_it_is_taken_back() {
    let root = Root::kubeadm();
    root.install(&[]);
    let plain = [root.read(MANIFEST), root.read(SETUP)];
    assert!(plain.iter().all(|text| !text.contains("client-version") && !text.contains("client_version")));
    root.install(&["--client-version", "v1.34.3"]);
    root.install(&[]);
    assert!(root.arguments(MANIFEST).contains(&"--client-version=1.34".into()));
    root.install(&["--client-version", "auto"]);
    assert_eq!([root.read(MANIFEST), root.read(SETUP)], plain);
}

#[test]
fn a_dry_run_shows_the_files_and_writes_none() {
    let root = Root::kubeadm();
    let before = root.files();
    let words = [MANIFEST, DROP_IN, "hostNetwork: true", "would load and pin", "would restart the kubelet"];
    root.run(&["install", "--dry-run"]).succeeds(&words);
    assert_eq!(root.files(), before);
    assert!(!root.path("/var/lib/leasegate").exists());
}

#[test]
fn another_binary_is_an_upgrade_that_keeps_the_serving_key() {
    let root = Root::kubeadm();
    root.install(&[]);
    let image = || root.yaml(MANIFEST)["spec"]["containers"][0]["image"].clone();
    let old_image = image();
    let key = root.read("/var/lib/leasegate/serving.pem");
    // Made by another process, so that no thread of this one holds the file open for writing as it starts.
    let script = r#"cp "$0" "$1/newer" && echo >>"$1/newer" && exec "$1/newer" install --root "$1""#;
    CommandResult::of(std::process::Command::new("sh").args(["-c", script, LEASEGATE]).arg(root.path("/")))
        .succeeds(&[]);
    assert_ne!(image(), old_image);
    assert!(fs::read(root.path("/opt/leasegate/kubelet/leasegate")).unwrap() == fs::read(root.path("/newer")).unwrap());
    assert_eq!(root.read("/var/lib/leasegate/serving.pem"), key);
}

#[test]
fn the_pod_can_write_nothing_that_the_host_runs_or_loads() {
    let root = Root::kubeadm();
    root.install(&[]);
    let expected = [
        "rw /var/lib/leasegate",
        "ro /var/lib/leasegate/kubeconfig",
        "ro /var/lib/leasegate/serving.pem",
        "ro /etc/kubernetes",
        "ro /var/lib/kubelet/pki",
    ];
    assert_eq!(root.mounts(MANIFEST), expected);
    for private in ["/var/lib/leasegate", "/var/lib/leasegate/kubeconfig", "/var/lib/leasegate/serving.pem"] {
        assert_eq!(root.path(private).metadata().unwrap().permissions().mode() & 0o077, 0, "{private}");
    }
}

#[test]
fn the_pod_is_not_shown_the_control_planes_keys_or_other_pods_secrets() {
    let root = Root::kubeadm();
    root.write("/etc/kubernetes/pki/ca.key", "");
    root.write("/var/lib/kubelet/token", "abc");
    root.write_kubeconfig(KUBELET_CONF, json!({"tokenFile": "../../var/lib/kubelet/token"}));
    root.install(&[]);
    assert_eq!(root.mounts(MANIFEST)[3..], ["ro /etc/kubernetes/kubelet.conf", "ro /var/lib/kubelet/token"]);

    let manifest = root.read(MANIFEST);
    root.write("/var/lib/kubelet/token", "def");
    root.install(&[]);
    assert_ne!(root.read(MANIFEST), manifest, "only a new pod sees a file that was replaced");
}

#[test]
fn a_linked_kubeconfig_is_mounted_at_both_ends() {
    let root = Root::kubeadm();
    root.write("/srv/node/kubelet.conf", &root.read(KUBELET_CONF));
    fs::remove_file(root.path(KUBELET_CONF)).unwrap();
    root.link(KUBELET_CONF, "/srv/node/kubelet.conf");
    root.install(&[]);
    assert_eq!(root.mounts(MANIFEST)[3..], ["ro /etc/kubernetes", "ro /srv/node", "ro /var/lib/kubelet/pki"]);
}

#[test]
fn hostile_text_in_a_path_stays_text() {
    let path = r#"/etc/a "b" $(c) %h\: #{d}/kubelet.conf"#;
    let root = Root::kubeadm();
    root.write(path, &root.read(KUBELET_CONF));
    root.install(&["--kubeconfig", path]);
    assert_eq!(root.arguments(MANIFEST)[1], r#"--kubeconfig=/etc/a "b" $$(c) %h\: #{d}/kubelet.conf"#);
    assert_eq!(root.mounts(MANIFEST)[3], r#"ro /etc/a "b" $(c) %h\: #{d}"#);

    root.run(&["uninstall"]).succeeds(&[]);
    root.install(&["--kubeconfig", path, "--systemd"]);
    let unit = root.read("/etc/systemd/system/leasegate.service");
    assert!(unit.contains(r#" "--kubeconfig=/etc/a \"b\" $$(c) %%h\\: #{d}/kubelet.conf" "#), "{unit}");
}

#[test]
fn bad_flags_are_refused_with_the_fix_and_change_nothing() {
    let root = Root::kubeadm();
    root.write("/etc/bad.yaml", "hedge_delay_min: soon\n");
    for (flag, value, words) in [
        ("--kubeconfig", "/etc/k\nExecStartPre=/bin/evil\u{1b}[2J", "control character"),
        ("--kubeconfig", "/etc/missing.conf", "/etc/missing.conf"),
        ("--kubeconfig", "/var/lib/leasegate/kubeconfig", "the client's own"),
        ("--state-dir", "/var/lib/a b", "only letters"),
        ("--state-dir", "/usr/lib", "holds other files"),
        ("--state-dir", "/var/lib/leasegate-scheduler/inner", "overlaps"),
        ("--listen", "0.0.0.0:7443", "loopback"),
        ("--listen", "127.0.0.1:0", "choose a port"),
        ("--listen", "127.0.0.1:7444", "different ports"),
        ("--config", "/etc/bad.yaml", "hedge_delay_min"),
        ("--config", "/var/lib/leasegate/config.yaml", "outside the state directory"),
        ("--for", "scheduler", "control-plane host"),
    ] {
        root.refuses(&[flag, value], &[words]);
    }
    root.write(SETUP, r#"{"version": 2}"#);
    root.refuses(&[], &["format 2", "leasegate uninstall"]);
}

#[test]
fn an_install_that_fails_half_way_is_undone() {
    let root = Root::kubeadm();
    root.write("/var/lib/leasegate/journal/client-00000001.jsonl", "");
    root.link("/var/lib/leasegate/kubeconfig", KUBELET_CONF);
    let before = root.files();
    root.run(&["install"]).fails(&["/var/lib/leasegate/kubeconfig", "Everything was undone"]);
    assert!(root.files().iter().all(|(file, stamp)| before[file] == *stamp), "{:?}", root.files());
}

#[test]
fn json_gives_the_outcome_and_the_checks_and_nothing_else() {
    let root = Root::kubeadm();
    let install = |flags: &[&str]| -> serde_json::Value {
        serde_json::from_slice(&output_of(&mut root.command(&[&["install", "--json"], flags].concat())).stdout).unwrap()
    };
    assert_eq!(install(&["--dry-run"])["outcome"], "dry_run");
    let refused = install(&["--kubeconfig", "/etc/missing.conf"]);
    assert_eq!((&refused["outcome"], &refused["checks"][0]["result"]), (&json!("refused"), &json!("failed")));
    assert!(refused["error"].as_str().unwrap().contains("/etc/missing.conf"));
    let written = install(&[]);
    assert_eq!((&written["outcome"], &written["error"]), (&json!("written"), &json!(null)));
}

#[test]
fn the_relays_port_is_the_kubelets_by_default_and_can_be_moved_or_closed() {
    let root = Root::kubeadm();
    let port = |flags: &[&str]| {
        root.install(flags);
        root.arguments(MANIFEST).iter().find_map(|argument| argument.strip_prefix("--relay-listen=").map(String::from))
    };
    assert_eq!(port(&[]).as_deref(), Some("127.0.0.1:7449"));
    assert_eq!(port(&["--metrics-listen", "127.0.0.1:7449"]), None);
    assert_eq!([port(&["--relay-listen", "[::1]:7000"]), port(&[])], [(); 2].map(|()| Some("[::1]:7000".into())));
    assert_eq!([port(&["--relay-listen", "off"]), port(&[])], [None, None]);
    root.refuses(&["--relay-listen", "0.0.0.0:7000"], &["loopback"]);
    root.refuses(&["--relay-listen", "127.0.0.1:7443"], &["a port of its own"]);
}
