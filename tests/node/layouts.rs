//! Finding the kubelet's settings.

use serde_json::json;

use crate::fixture::*;

#[track_caller]
fn assert_found(root: &Root, manifest: &str, variable: &str, socket: &str) {
    root.install(&[]);
    assert!(root.arguments(manifest).contains(&format!("--kubeconfig={KUBELET_CONF}")));
    let setup = root.yaml(SETUP);
    assert_eq!((&setup["variable"], &setup["containerd_socket"]), (&json!(variable), &json!(socket)));
}

#[test]
fn kubeadms_layout_is_found() {
    assert_found(&Root::kubeadm(), MANIFEST, "KUBELET_KUBECONFIG_ARGS", "/run/containerd/containerd.sock");
}

#[test]
fn cluster_apis_layout_is_found_on_flatcar_too() {
    let root = Root::bare();
    root.write("/etc/systemd/system/kubelet.service", "[Service]\nExecStart=/opt/bin/kubelet\n");
    let drop_in =
        include_str!("kubeadm.conf").replace("/usr/bin", "/opt/bin").replace("/etc/default", "/etc/sysconfig");
    root.write("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", &drop_in);
    root.write("/etc/systemd/system/kubelet.service.d/11-resource-sizing.conf", "[Service]\nExecStartPre=/bin/true\n");
    let flags = "--cloud-provider=external --container-runtime-endpoint=unix:///var/run/containerd/containerd.sock";
    root.write("/var/lib/kubelet/kubeadm-flags.env", &format!("KUBELET_KUBEADM_ARGS=\"{flags}\"\n"));
    root.write(
        "/var/lib/kubelet/config.yaml",
        "kind: KubeletConfiguration\nstaticPodPath: /etc/kubernetes/manifests/\n",
    );
    assert_found(&root, MANIFEST, "KUBELET_KUBECONFIG_ARGS", "/var/run/containerd/containerd.sock");
}

#[test]
fn kubesprays_layout_is_found() {
    let root = Root::bare();
    root.write(
        "/etc/systemd/system/kubelet.service",
        "[Service]\nEnvironmentFile=-/etc/kubernetes/kubelet.env\nExecStart=/usr/local/bin/kubelet \\\n\
         \t\t$KUBE_LOG_LEVEL \\\n\t\t$KUBELET_API_SERVER \\\n\t\t$KUBELET_ARGS \\\n\t\t$KUBELET_CLOUDPROVIDER\n",
    );
    root.write(
        "/etc/kubernetes/kubelet.env",
        "KUBE_LOG_LEVEL=\"--v=2\"\n\nKUBELET_ARGS=\"--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\\n\
         --config=/etc/kubernetes/kubelet-config.yaml \\\n--kubeconfig=/etc/kubernetes/kubelet.conf \\\n \"\n\
         KUBELET_CLOUDPROVIDER=\"\"\n",
    );
    root.write(
        "/etc/kubernetes/kubelet-config.yaml",
        "staticPodPath: \"/etc/kubernetes/manifests\"\n\
         containerRuntimeEndpoint : unix:///var/run/containerd/containerd.sock\n",
    );
    assert_found(&root, MANIFEST, "KUBELET_ARGS", "/var/run/containerd/containerd.sock");
}

#[test]
fn files_saved_on_windows_and_json_for_yaml_work_like_clean_ones() {
    let root = Root::kubeadm();
    for file in [KUBEADM_DROP_IN, KUBELET_CONF, "/var/lib/kubelet/kubeadm-flags.env"] {
        root.write(file, &format!("\u{feff}{}", root.read(file).replace('\n', "\r\n")));
    }
    root.write("/var/lib/kubelet/config.yaml", "\u{feff}{\"staticPodPath\": \"static\", \"new\": 1}\r\n");
    let manifest = "/var/lib/kubelet/static/leasegate.yaml";
    assert_found(&root, manifest, "KUBELET_KUBECONFIG_ARGS", "/run/containerd/containerd.sock");
}

#[test]
fn the_last_flag_and_the_last_drop_in_decide() {
    let root = Root::kubeadm();
    root.write("/etc/other/kubelet.conf", &root.read(KUBELET_CONF));
    root.write("/etc/systemd/system/kubelet.service.d/override.conf", "[Service]\nEnvironmentFile=/etc/extra\n");
    root.write("/etc/extra", "KUBELET_EXTRA_ARGS=--kubeconfig /etc/other/kubelet.conf --pod-manifest-path /etc/pods\n");
    root.install(&[]);
    assert_eq!(root.arguments("/etc/pods/leasegate.yaml")[1], "--kubeconfig=/etc/other/kubelet.conf");
    assert_eq!(root.yaml(SETUP)["variable"], "KUBELET_EXTRA_ARGS");
}

#[test]
fn another_layout_is_told_which_flags_it_needs() {
    let root = Root::bare();
    let unit = "[Service]\nExecStart=/bin/kubelet --container-runtime-endpoint=unix:///run/cri.sock";
    root.write("/etc/systemd/system/kubelet.service", unit);
    let flags = ["--kubeconfig", KUBELET_CONF, "--manifest-dir", "/etc/pods/", "--containerd-socket", "/run/cri.sock"];
    root.refuses(&[], &["pass --kubeconfig"]);
    root.refuses(&flags[..2], &["staticPodPath", "--manifest-dir"]);
    root.refuses(&flags[..4], &["/run/cri.sock", "--systemd", "--containerd-socket"]);
    root.refuses(&flags, &["add $KUBELET_EXTRA_ARGS"]);
    root.write("/etc/systemd/system/kubelet.service", &format!("{unit} $KUBELET_EXTRA_ARGS\n"));
    root.install(&flags);
    assert_eq!(root.yaml("/etc/pods/leasegate.yaml")["kind"], "Pod");
}

#[test]
fn an_unsupported_distribution_is_named() {
    Root::bare().refuses(&[], &["no kubelet.service", "leasegate run"]);
    for (name, dir) in [("k3s", "/var/lib/rancher/k3s"), ("RKE2", "/var/lib/rancher/rke2"), ("k0s", "/var/lib/k0s")] {
        let root = Root::bare();
        root.write(&format!("{dir}/file"), "");
        root.refuses(&[], &[name, "leasegate run"]);
    }
}

#[test]
fn an_exec_plugin_needs_the_unit() {
    let root = Root::kubeadm();
    let version = "client.authentication.k8s.io/v1beta1";
    let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "t"}});
    let exec = json!({"apiVersion": version, "command": "/bin/echo", "args": [answer.to_string()]});
    root.write_kubeconfig(KUBELET_CONF, json!({"exec": exec}));
    root.refuses(&[], &["exec plugin", "--systemd"]);
    root.install(&["--systemd"]);
    assert!(root.path("/etc/systemd/system/leasegate.service").exists() && !root.path(MANIFEST).exists());
}

#[test]
fn what_only_systemd_can_read_for_certain_is_refused_by_name() {
    const DROP_INS: &str = "/etc/systemd/system/kubelet.service.d";
    for (setting, word) in [
        ("EnvironmentFile=-/etc/default/%p", "%p"),
        ("Environment=KUBELET_EXTRA_ARGS=--kubeconfig=%E/k", "%E"),
        ("EnvironmentFile=-/etc/kubelet.d/*.env", "*.env"),
        ("EnvironmentFile=-/run/metadata/kubelet", "only at boot"),
        ("EnvironmentFile=/etc/absent", "/etc/absent is missing"),
        ("UnsetEnvironment=KUBELET_KUBECONFIG_ARGS", "UnsetEnvironment"),
        ("PassEnvironment=KUBELET_EXTRA_ARGS", "PassEnvironment"),
        (r"Environment=KUBELET_EXTRA_ARGS=--kubeconfig\x3d/k", "backslash"),
        ("ExecStart=\nExecStart=/opt/bin/start $KUBELET_KUBECONFIG_ARGS", "/opt/bin/start"),
        ("WorkingDirectory=/srv\nEnvironment=KUBELET_CONFIG_ARGS=--config=config.yaml", "WorkingDirectory"),
        ("Environment=KUBELET_CONFIG_ARGS=--config=/etc/absent", "/etc/absent"),
        ("Environment=\"KUBELET_CONFIG_ARGS=--config-dir /etc/absent\"", "/etc/absent"),
    ] {
        for dir in [DROP_INS, "/etc/systemd/system/service.d"] {
            let root = Root::kubeadm();
            root.write(&format!("{dir}/20.conf"), &format!("[Service]\n{setting}\n"));
            root.refuses(&[], &[word]);
        }
    }
    for (file, text, word) in [
        (format!("{DROP_INS}/zzz.conf"), "[Service]\nEnvironmentFile=-/etc/last", "after leasegate's own"),
        ("/etc/systemd/system.conf.d/k.conf".into(), "[Manager]\nDefaultEnvironment=A=--v=2", "DefaultEnvironment"),
    ] {
        let root = Root::kubeadm();
        root.write(&file, text);
        root.refuses(&[], &[word, &file]);
    }
}

#[test]
fn a_setting_of_another_section_is_none_and_a_flag_may_have_underscores() {
    let root = Root::kubeadm();
    root.write("/etc/systemd/system/kubelet.service.d/20.conf", "[Unit]\nDescription=%n\nExecStart=\n");
    root.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--pod_manifest_path=/etc/pods\n");
    assert_found(&root, "/etc/pods/leasegate.yaml", "KUBELET_KUBECONFIG_ARGS", "/run/containerd/containerd.sock");
}
