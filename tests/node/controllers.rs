//! The controller manager and the scheduler.

use crate::fixture::*;

const MANAGER: &str = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const SCHEDULER: &str = "/etc/kubernetes/manifests/kube-scheduler.yaml";

fn manifest(name: &str) -> String {
    format!(
        "# Tuned by hand; reads /etc/kubernetes/{name}.conf
apiVersion: v1
kind: Pod
spec:
  containers:
  - command:
    - kube-{name}
    - --authentication-kubeconfig=/etc/kubernetes/{name}.conf
    - --kubeconfig=/etc/kubernetes/{name}.conf
    image: kube-{name}:v1.34.3
    volumeMounts:
    - mountPath: /etc/kubernetes/{name}.conf
      name: kubeconfig
  volumes:
  - hostPath:
      path: /etc/ssl/certs
    name: ca-certs
  - hostPath:
      path: /etc/kubernetes/{name}.conf
      type: FileOrCreate
    name: kubeconfig
"
    )
}

fn control_plane() -> Root {
    let root = Root::kubeadm();
    for name in ["controller-manager", "scheduler"] {
        let identity = root.ca.client(&format!("system:kube-{name}")).unwrap();
        root.write(&format!("/etc/kubernetes/{name}.conf"), &root.kubeconfig().certificate(&identity).to_string());
        root.write(&format!("/etc/kubernetes/manifests/kube-{name}.yaml"), &manifest(name));
    }
    root
}

#[test]
fn each_has_its_own_identity_port_and_directory_and_is_removed_alone() {
    let root = control_plane();
    root.install(&[]);
    for (name, port) in [("controller-manager", 7445), ("scheduler", 7447)] {
        root.install(&["--for", name]);
        let own = format!("/etc/kubernetes/{name}.conf");
        let dir = format!("/var/lib/leasegate-{name}");
        let expected = manifest(name).replace(&format!(" path: {own}"), &format!(" path: {dir}/kubeconfig"));
        assert_eq!(root.read(&format!("/etc/kubernetes/manifests/kube-{name}.yaml")), expected);
        let kubeconfig = root.yaml(&format!("{dir}/kubeconfig"));
        assert_eq!(kubeconfig["clusters"][0]["cluster"]["server"], format!("https://127.0.0.1:{port}"));
        assert_eq!(kubeconfig["users"][0]["user"], root.yaml(&own)["users"][0]["user"]);
        let mounts = root.mounts(&format!("/etc/kubernetes/manifests/leasegate-{name}.yaml"));
        assert_eq!((&mounts[0], &mounts[3..]), (&format!("rw {dir}"), &[format!("ro {own}")][..]));
    }

    root.run(&["uninstall", "--for", "scheduler"]).succeeds(&[]);
    assert_eq!(root.read(SCHEDULER), manifest("scheduler"));
    assert!(root.read(MANAGER).contains("leasegate") && root.path(DROP_IN).exists());
    root.run(&["uninstall"]).succeeds(&[]);
    assert!(root.files().into_keys().eq(control_plane().files().into_keys()));
}

#[test]
fn uninstall_keeps_later_edits_and_needs_nothing_but_the_manifest() {
    let root = control_plane();
    root.install(&["--for", "scheduler"]);
    let edited = root.read(SCHEDULER).replace("v1.34.3", "v1.35.0");
    let root = control_plane();
    root.write(SCHEDULER, &edited);
    root.run(&["uninstall"]).succeeds(&["The scheduler connects directly."]);
    assert_eq!(root.read(SCHEDULER), manifest("scheduler").replace("v1.34.3", "v1.35.0"));
}

#[test]
fn a_manifest_in_json_or_with_crlf_comes_back_byte_for_byte() {
    let root = control_plane();
    for text in [root.yaml(SCHEDULER).to_string(), format!("\u{feff}{}", manifest("scheduler").replace('\n', "\r\n"))] {
        root.write(SCHEDULER, &text);
        root.install(&["--for", "scheduler"]);
        assert_eq!(root.read(SCHEDULER).matches("/var/lib/leasegate-scheduler/kubeconfig").count(), 1);
        root.run(&["uninstall"]).succeeds(&[]);
        assert_eq!(root.read(SCHEDULER), text);
    }
}

#[test]
fn the_proxy_stays_while_an_unreadable_manifest_may_still_name_it() {
    let root = control_plane();
    root.install(&[]);
    root.install(&["--for", "scheduler"]);
    root.write(SCHEDULER, &(root.read(SCHEDULER) + "}torn: ["));
    root.run(&["uninstall"]).fails(&["kube-scheduler.yaml", "left running"]);
    assert!(root.path("/etc/kubernetes/manifests/leasegate-scheduler.yaml").exists() && !root.path(MANIFEST).exists());
}

#[test]
fn a_manifest_of_another_shape_is_refused() {
    let root = control_plane();
    root.write(
        SCHEDULER,
        &manifest("scheduler").replace("mountPath: /etc/kubernetes/scheduler.conf", "mountPath: /etc"),
    );
    root.refuses(&["--for", "scheduler"], &["kube-scheduler.yaml is not supported"]);
}

#[test]
fn a_kubeconfig_that_is_mounted_elsewhere_comes_back_and_is_never_guessed() {
    const RECORD: &str = "/etc/leasegate/scheduler.json";
    for on_host in ["/etc/kubernetes/scheduler/kubeconfig", "/srv//scheduler.yaml"] {
        for flags in [&[][..], &["--kubeconfig", "/etc/kubernetes/controller-manager.conf"]] {
            let root = control_plane();
            let own = "/etc/kubernetes/scheduler.conf";
            root.write(on_host, &root.read(own));
            let text = manifest("scheduler").replace(&format!(" path: {own}"), &format!(" path: {on_host}"));
            let text = text.replace(own, "/in/the/pod");
            root.write(SCHEDULER, &text);
            root.run(&["uninstall"]).succeeds(&["Nothing to remove"]);
            for _ in 0..2 {
                root.install(&[&["--for", "scheduler"], flags].concat());
            }
            let record = root.read(RECORD);
            root.write(RECORD, "{torn");
            root.run(&["uninstall"]).fails(&["put its path in the place of", "left running"]);
            root.write(RECORD, &record);
            root.run(&["uninstall"]).succeeds(&[]);
            assert_eq!(root.read(SCHEDULER), text);
        }
    }
}
