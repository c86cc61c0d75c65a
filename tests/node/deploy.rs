//! Holds the files in `deploy/node` to what `install` writes.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::fixture::*;

/// Without the two fingerprints, which differ with each build and each host.
fn general(text: &str) -> String {
    let line = |line: &str| match line.trim_start().split_once(": ") {
        Some(("image", name)) => line.replace(name.rsplit('-').next().unwrap(), "BINARY") + "\n",
        Some(("leasegate/inputs", value)) => line.replace(value, "\"INPUTS\"") + "\n",
        _ => format!("{line}\n"),
    };
    text.lines().map(line).collect()
}

#[track_caller]
fn assert_shipped(root: &Root, path: &str) {
    let shipped = format!("{}/deploy/node/{}", env!("CARGO_MANIFEST_DIR"), path.rsplit('/').next().unwrap());
    let written = general(&root.read(path));
    if std::env::var_os("UPDATE_DEPLOY").is_some() {
        std::fs::write(&shipped, &written).unwrap();
    }
    assert_eq!(std::fs::read_to_string(&shipped).unwrap(), written, "UPDATE_DEPLOY=1 rewrites {shipped}");
}

#[test]
fn the_cluster_api_patch_installs_the_shipped_pod_and_units() {
    let patch: Value = serde_json::from_str(include_str!("../../deploy/cluster-api/install.json")).unwrap();
    let command = patch[0]["value"].as_str().unwrap();
    let root = Root::kubeadm();
    root.run(&command.split(' ').skip(2).take_while(|word| *word != "||").collect::<Vec<_>>()).succeeds(&[]);
    for path in [MANIFEST, DROP_IN, "/etc/systemd/system/leasegate-watchdog.service"] {
        assert_shipped(&root, path);
    }
}

#[test]
fn the_shipped_proxy_unit_is_the_one_that_is_installed() {
    let root = Root::kubeadm();
    root.install(&["--systemd"]);
    assert_shipped(&root, "/etc/systemd/system/leasegate.service");
    assert!(root.read(DROP_IN).contains("Wants=leasegate.service\nAfter=leasegate.service\n"));
}

/// A chart can read no file outside itself, but Helm follows links, and packages what they lead to.
#[test]
fn the_charts_files_are_links_to_the_only_copy_of_each_manifest() {
    let deploy = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy");
    let links = deploy.join("chart/files");
    for entry in links.read_dir().unwrap().flat_map(|dir| dir.unwrap().path().read_dir().unwrap()) {
        let link = entry.unwrap().path();
        let original = deploy.join(link.strip_prefix(&links).unwrap());
        assert_eq!(link.canonicalize().unwrap(), original.canonicalize().unwrap(), "make it a symbolic link");
    }
}

#[test]
fn the_charts_version_is_the_programs() {
    let chart: Value = serde_saphyr::from_str(include_str!("../../deploy/chart/Chart.yaml")).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}

#[test]
fn the_pod_is_locked_down_unthrottled_and_needs_no_api_server_to_start() {
    let pod: k8s_openapi::api::core::v1::Pod =
        serde_saphyr::from_str(include_str!("../../deploy/node/leasegate.yaml")).unwrap();
    let spec = pod.spec.unwrap();
    let container = &spec.containers[0];
    let security = spec.containers[0].security_context.clone().unwrap();
    assert_eq!((spec.host_network, spec.priority), (Some(true), Some(2_000_001_000)));
    assert!(spec.volumes.unwrap().iter().all(|volume| volume.host_path.is_some()));
    assert_eq!((security.read_only_root_filesystem, security.allow_privilege_escalation), (Some(true), Some(false)));
    assert_eq!(security.capabilities.unwrap().drop.unwrap(), ["ALL"]);
    assert_eq!(container.resources.as_ref().unwrap().limits, None);
}

#[test]
fn the_charts_schema_knows_every_setting_and_no_other() {
    let schema: Value = serde_json::from_str(include_str!("../../deploy/chart/values.schema.json")).unwrap();
    let patterns = schema["properties"]["settings"]["patternProperties"].as_object().unwrap().keys();
    let known: BTreeSet<_> = patterns.map(|pattern| pattern.trim_matches(['^', '$']).replace("[-_]", "_")).collect();
    let printed = CommandResult::of(std::process::Command::new(LEASEGATE).arg("config")).succeeds(&[]);
    let settings: Value = serde_saphyr::from_str(&printed).unwrap();
    assert_eq!(known, settings.as_object().unwrap().keys().cloned().collect());
}
