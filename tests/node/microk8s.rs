//! A host laid out as the MicroK8s snap leaves it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::fixture::*;

const DATA: &str = "/var/snap/microk8s/7";
const CURRENT: &str = "/var/snap/microk8s/current";
const DROP_INS: &str = "/etc/systemd/system/snap.microk8s.daemon-kubelite.service.d";
/// Each client, its file in `args`, and its kubeconfig.
const CLIENTS: [(&str, &str, &str); 3] = [
    ("kubelet", "kubelet", "kubelet.config"),
    ("controller-manager", "kube-controller-manager", "controller.config"),
    ("scheduler", "kube-scheduler", "scheduler.config"),
];

fn microk8s() -> Root {
    let root = Root::bare();
    root.link(CURRENT, "7");
    for (_, args, kubeconfig) in CLIENTS {
        let file = format!("{DATA}/args/{args}");
        root.write(
            &file,
            &format!("--kubeconfig=${{SNAP_DATA}}/credentials/{kubeconfig}\n--cert-dir=${{SNAP_DATA}}/certs\n"),
        );
        fs::set_permissions(root.path(&file), fs::Permissions::from_mode(0o660)).unwrap();
        root.write_kubeconfig(&format!("{DATA}/credentials/{kubeconfig}"), json!({"token": "abc"}));
    }
    root
}

/// The file that kubelite would give the client, by the environment that the drop-in has chosen.
fn kubeconfig_of(root: &Root, (client, args, _): (&str, &str, &str)) -> String {
    let environment = fs::read_to_string(root.path(&format!("/run/leasegate/{client}.env"))).unwrap_or_default();
    let script = format!(
        "{environment}\nSNAP_DATA={CURRENT}; echo {}",
        root.read(&format!("{CURRENT}/args/{args}")).lines().next().unwrap()
    );
    let flag = CommandResult::of(std::process::Command::new("/bin/sh").args(["-c", &script]).env_clear()).succeeds(&[]);
    let path = flag.trim().strip_prefix("--kubeconfig=").unwrap();
    root.path(path).read_link().map_or(path.into(), |target| target.to_str().unwrap().into())
}

#[test]
fn each_client_gets_a_unit_and_is_direct_unless_the_drop_in_has_chosen_the_proxy() {
    let root = microk8s();
    let before = root.files();
    let args = root.read(&format!("{DATA}/args/kubelet"));
    for entry @ (client, _, own) in CLIENTS {
        let name = if client == "kubelet" { "leasegate".into() } else { format!("leasegate-{client}") };
        root.install(&["--for", client]);
        let unit = root.read(&format!("/etc/systemd/system/{name}.service"));
        assert!(unit.contains(&format!("--kubeconfig={CURRENT}/credentials/{own} ")), "{unit}");
        assert!(root.read(&format!("{DROP_INS}/zz-{name}.conf")).contains("watchdog --choose"));
        assert_eq!(kubeconfig_of(&root, entry), format!("{CURRENT}/credentials/{own}"));
        root.run(&["watchdog", "--choose", "--for", client]).succeeds(&[]);
        assert_eq!(kubeconfig_of(&root, entry), format!("/var/lib/{name}/kubeconfig"));
    }
    root.run(&["uninstall"]).succeeds(&["The kubelet connects directly.", "The scheduler connects directly."]);
    assert!(root.files().into_keys().eq(before.into_keys()));
    let file = format!("{DATA}/args/kubelet");
    assert_eq!((root.read(&file), root.path(&file).metadata().unwrap().permissions().mode() & 0o777), (args, 0o660));
}

#[test]
fn a_revision_that_has_never_seen_leasegate_is_put_behind_the_proxy_at_its_first_start() {
    let root = microk8s();
    let pristine = microk8s();
    root.install(&[]);
    fs::rename(pristine.path(DATA), root.path("/var/snap/microk8s/6")).unwrap();
    fs::remove_file(root.path(CURRENT)).unwrap();
    root.link(CURRENT, "6");
    fs::remove_dir_all(root.path(DATA)).unwrap();
    root.run(&["watchdog", "--choose"]).succeeds(&[]);
    assert_eq!(kubeconfig_of(&root, CLIENTS[0]), "/var/lib/leasegate/kubeconfig");

    fs::remove_dir_all(root.path("/var/snap")).unwrap();
    root.run(&["uninstall"]).succeeds(&[]);
    assert!(!root.path(DROP_INS).exists());
}

#[test]
fn a_workers_controllers_and_a_strict_snaps_default_directory_are_refused() {
    let root = microk8s();
    root.write(&format!("{DATA}/var/lock/clustered.lock"), "");
    root.refuses(&["--for", "scheduler"], &["worker runs no scheduler"]);
    root.write("/snap/microk8s/current/meta/snap.yaml", "name: microk8s\nconfinement: strict\n");
    root.refuses(&[], &["strictly confined", "--state-dir"]);
    root.install(&["--state-dir", "/var/snap/microk8s/common/leasegate"]);
}
