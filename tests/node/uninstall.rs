use std::fs;

use crate::fixture::*;

#[test]
fn uninstall_leaves_the_host_as_it_was_but_for_the_journal() {
    for flags in [&[][..], &["--systemd"], &["--state-dir", "/srv/gate", "--manifest-dir", "/etc/pods"]] {
        let root = Root::kubeadm();
        root.write("/var/lib/leasegate/journal/client-00000001.jsonl", "{}\n");
        let before = root.files();
        root.install(flags);
        root.run(&["watchdog", "--choose"]).succeeds(&[]);

        let installed = root.files();
        root.run(&["uninstall", "--dry-run"]).succeeds(&["would restart the kubelet", DROP_IN]);
        assert_eq!(root.files(), installed);
        root.run(&["uninstall"]).succeeds(&["The kubelet connects directly."]);
        assert_eq!(root.files(), before);
        root.run(&["uninstall"]).succeeds(&["Nothing to remove"]);
    }
}

#[test]
fn uninstall_clears_an_install_of_which_any_one_file_or_only_one_is_left() {
    let root = Root::kubeadm();
    let before = root.files();
    root.install(&[]);
    let written = root.files().into_keys().filter(|file| !before.contains_key(file));
    let written: Vec<_> = written.map(|file| file.to_str().unwrap().to_owned()).collect();
    let saved: Vec<_> = written.iter().map(|file| fs::read_to_string(root.path(file)).unwrap_or_default()).collect();
    assert_eq!(written.len(), 7, "{written:?}");
    root.run(&["uninstall"]).succeeds(&[]);

    for (odd, is_alone) in (0..written.len()).flat_map(|odd| [(odd, false), (odd, true)]) {
        // A state directory alone may belong to a proxy that someone runs by hand.
        if is_alone && written[odd].starts_with("/var/lib/leasegate/") {
            continue;
        }
        for index in (0..written.len()).filter(|&index| (index == odd) == is_alone) {
            root.write(&written[index], &saved[index]);
        }
        root.run(&["uninstall"]).succeeds(&[]);
        assert_eq!(root.files(), before, "{}, alone: {is_alone}", written[odd]);
    }
}

#[test]
fn uninstall_needs_no_setup_credentials_or_kubelet_config() {
    let root = Root::kubeadm();
    root.install(&[]);
    for file in [SETUP, KUBELET_CONF, "/var/lib/kubelet/config.yaml"] {
        root.write(file, "{\"torn");
    }
    root.run(&["uninstall"]).succeeds(&[]);
    let left: Vec<_> = root.files().into_keys().filter(|file| file.to_str().unwrap().contains("leasegate")).collect();
    assert!(left.is_empty(), "{left:?}");
}
