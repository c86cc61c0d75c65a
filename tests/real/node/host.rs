//! A host that is in the way: read-only directories, a local user, and a caller on the relay's port.

use super::machine::Machine;
use super::workers::all_stay_ready;
use crate::lab::{Lab, binary, secs, wait_until};

#[test]
fn install_and_uninstall_cope_with_the_host_or_refuse_before_any_change() {
    all_stay_ready(&[("read-only", read_only), ("shared", with_a_local_user_and_a_caller)]);
}

fn read_only(_: &Lab, machine: &Machine) {
    machine.sh("for dir in /opt /etc/kubernetes/manifests; do mount --bind -o ro $dir $dir; done");
    for command in [&["check"][..], &["install", "--dry-run"], &["install"]] {
        let output = machine.output(&[&[binary()], command].concat());
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(!output.status.success() && text.contains("Read-only file system") && !text.contains("/opt"), "{text}");
    }
    assert_eq!(machine.installed_files(), "");

    machine.run(&["umount", "/etc/kubernetes/manifests"]);
    machine.leasegate(&["install"]);
    assert!(machine.run(&["/usr/local/libexec/leasegate/kubelet/leasegate", "status"]).starts_with("protected"));
    machine.leasegate(&["uninstall"]);
    assert!(!machine.path("/usr/local/libexec/leasegate").exists());
}

fn with_a_local_user_and_a_caller(_: &Lab, machine: &Machine) {
    machine.leasegate(&["install", "--systemd"]);
    let lock_all =
        "for path in $(find /run/leasegate); do flock $path sleep 600 & done; touch /run/shared/locked; wait";
    machine.sh("mkdir -m 777 /run/shared");
    machine.spawn("user", &["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-c", lock_all]);
    wait_until("the user's locks", secs(10), || machine.path("/run/shared/locked").exists());
    machine.leasegate(&["install"]);

    let _caller = machine.connect(([127, 0, 0, 1], 7449).into()).unwrap();
    wait_until("the relay to count it", secs(5), || {
        !machine.output(&[binary(), "uninstall", "--dry-run"]).status.success()
    });
    let before = machine.installed_files();
    let error = machine.error_of(&[binary(), "uninstall"]);
    assert!(error.contains("--force") && machine.installed_files() == before, "{error}");
    machine.leasegate(&["uninstall", "--force"]);
    assert_eq!(machine.installed_files(), "");
}
