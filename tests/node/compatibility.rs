//! A host on which version 0.1.0 (commit def6d19) was installed. `version-1` holds the files that it wrote.

use crate::fixture::*;

const STATE: &str = "/var/lib/leasegate";
const FILES: [&str; 6] = [
    SETUP,
    MANIFEST,
    DROP_IN,
    "/etc/systemd/system/leasegate-watchdog.service",
    "/var/lib/leasegate/kubeconfig",
    "/var/lib/leasegate/serving.pem",
];

fn old_host() -> Root {
    let root = Root::kubeadm();
    let mut kubeconfig = root.kubeconfig().user(root.yaml(KUBELET_CONF)["users"][0]["user"].take());
    kubeconfig.cluster["server"] = "https://api.example:6443".into();
    root.write(KUBELET_CONF, &kubeconfig.to_string());
    for path in FILES {
        let fixture =
            format!("{}/tests/node/version-1/{}", env!("CARGO_MANIFEST_DIR"), path.rsplit('/').next().unwrap());
        root.write(path, &std::fs::read_to_string(fixture).unwrap());
    }
    root.write("/opt/leasegate/kubelet/leasegate", "the old binary");
    root.write("/etc/leasegate/config.yaml", "");
    root.write(&format!("{STATE}/backends.json"), "remembered");
    root.write(&format!("{STATE}/journal/client-00000001.jsonl"), "recorded");
    root
}

#[test]
fn an_upgrade_keeps_the_flags_the_journal_and_the_servers_and_makes_the_kubeconfig_fit_for_the_relay() {
    let root = old_host();
    let arguments = root.arguments(MANIFEST);
    let old_setup = root.yaml(SETUP);
    root.run(&["watchdog", "--choose"]).succeeds(&[]);
    root.run(&["install", "--dry-run"]).succeeds(&["would restart the kubelet"]);
    root.install(&[]);

    assert!(arguments.len() > 6 && arguments.iter().all(|argument| root.arguments(MANIFEST).contains(argument)));
    let setup = root.yaml(SETUP);
    for (key, value) in old_setup.as_object().unwrap().iter().filter(|(key, _)| *key != "serving_ca") {
        assert_eq!(&setup[key], value, "{key}");
    }
    assert_eq!(root.read(&format!("{STATE}/backends.json")), "remembered");
    assert_eq!(root.read(&format!("{STATE}/journal/client-00000001.jsonl")), "recorded");
    let cluster = &root.yaml(&format!("{STATE}/kubeconfig"))["clusters"][0]["cluster"];
    assert_eq!((&cluster["tls-server-name"], &setup["relay_to"]), (&"api.example".into(), &"api.example:6443".into()));
    assert!(!root.run(&["install", "--dry-run"]).succeeds(&[]).contains("would restart"));
}

#[test]
fn uninstall_removes_it() {
    let root = old_host();
    root.run(&["uninstall"]).succeeds(&["The kubelet connects directly."]);
    assert!(FILES.iter().all(|file| !root.path(file).exists()));
}
