//! Hosts on which an earlier release is installed.

use crate::fixture::*;

/// The files that commit def6d19 wrote. That release has no relay.
const BEFORE_RELAY: &str = "version-1";
/// The files that commit 0b6ff6a wrote, and the `kubelet.conf` that it was given.
const PREVIOUS: &str = "release-0b6ff6a";

const WATCHDOG: &str = "/etc/systemd/system/leasegate-watchdog.service";
const PROXIED: &str = "/var/lib/leasegate/kubeconfig";
const SERVING: &str = "/var/lib/leasegate/serving.pem";
const BACKENDS: &str = "/var/lib/leasegate/backends.json";
const JOURNAL: &str = "/var/lib/leasegate/journal/client-00000001.jsonl";

/// With the files that neither an install nor an uninstall may touch.
fn host() -> Root {
    let root = Root::kubeadm();
    let mut kubeconfig = root.kubeconfig().user(root.yaml(KUBELET_CONF)["users"][0]["user"].take());
    kubeconfig.cluster["server"] = "https://api.example:6443".into();
    root.write(KUBELET_CONF, &kubeconfig.to_string());
    root.write("/etc/leasegate/config.yaml", "");
    root.write(BACKENDS, "remembered");
    root.write(JOURNAL, "recorded");
    root
}

fn fixture(release: &str, path: &str) -> String {
    let name = path.rsplit('/').next().unwrap();
    std::fs::read_to_string(format!("{}/tests/node/{release}/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Also starts the kubelet on the proxy, which works only if the stored flags and serving key can be read.
fn install_release(root: &Root, release: &str) {
    for path in [SETUP, MANIFEST, DROP_IN, WATCHDOG, PROXIED, SERVING] {
        root.write(path, &fixture(release, path));
    }
    root.write("/opt/leasegate/kubelet/leasegate", "the old binary");
    root.run(&["watchdog", "--choose"]).succeeds(&[]);
}

/// The previous release reads these files again after a rollback, so their bytes must not change.
#[test]
fn an_upgrade_from_the_previous_release_restarts_no_client_and_writes_what_that_release_wrote() {
    let root = host();
    root.write(KUBELET_CONF, &fixture(PREVIOUS, KUBELET_CONF));
    install_release(&root, PREVIOUS);
    let pod = || {
        let mut pod = root.yaml(MANIFEST);
        pod["spec"]["containers"][0]["livenessProbe"].take();
        (pod["spec"]["containers"][0]["image"].take(), pod)
    };
    let (old_image, old_pod) = pod();

    assert!(!root.run(&["install", "--dry-run"]).succeeds(&[]).contains("would restart"));
    root.install(&[]);
    let (new_image, new_pod) = pod();
    for path in [SETUP, DROP_IN, PROXIED, SERVING] {
        assert_eq!(root.read(path), fixture(PREVIOUS, path), "{path}");
    }
    assert_eq!([root.read(BACKENDS), root.read(JOURNAL)], ["remembered", "recorded"]);
    assert_eq!(new_pod, old_pod);
    assert_ne!(new_image, old_image);
}

#[test]
fn an_install_from_before_the_relay_is_not_upgraded_until_it_has_been_uninstalled() {
    let root = host();
    install_release(&root, BEFORE_RELAY);
    for flags in [&[][..], &["--dry-run"]] {
        root.refuses(flags, &["nothing was changed", "run `leasegate uninstall`, then `leasegate install`"]);
    }
    root.run(&["uninstall"]).succeeds(&[]);
    root.install(&[]);
    assert_eq!(root.yaml(SETUP)["relay_to"], "api.example:6443");
    assert_eq!([root.read(BACKENDS), root.read(JOURNAL)], ["remembered", "recorded"]);
}

#[test]
fn uninstall_removes_an_earlier_release_whole_and_leaves_the_kubelet_direct() {
    for release in [BEFORE_RELAY, PREVIOUS] {
        let root = host();
        let before = root.files();
        install_release(&root, release);
        root.run(&["uninstall"]).succeeds(&["restarted the kubelet on the direct", "The kubelet connects directly."]);
        assert_eq!(root.files(), before, "{release}");
    }
}
