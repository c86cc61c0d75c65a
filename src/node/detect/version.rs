//! Finds out which version of Kubernetes the client is, for `check`.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use super::controller::Manifest;
use super::kubelet::Kubelet;
use crate::node::client::Client;
use crate::node::host::{self, Host};
use crate::node::setup::Setup;
use crate::policy::skew::Minor;
use crate::telemetry::control;

const VERSION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct DetectedVersion {
    pub version: Minor,
    /// Where it came from, for the operator.
    pub source: String,
}

/// The client's version as the proxy would know it: from `--client-version`, or else from the client.
pub async fn of_client(host: &Host, setup: &Setup) -> Option<DetectedVersion> {
    if let Some(version) = setup.client_version.as_ref().and_then(|text| text.parse().ok()) {
        return Some(DetectedVersion { version, source: "--client-version".into() });
    }
    match of_running_proxy(setup).await {
        None => on_disk(host, &setup.kubeconfig).await,
        found => found,
    }
}

async fn of_running_proxy(setup: &Setup) -> Option<DetectedVersion> {
    let status = control::status(&setup.state_dir).await.ok()?;
    let version = status.client_version?.parse().ok()?;
    (status.kubeconfig? == setup.kubeconfig).then(|| DetectedVersion { version, source: "the running proxy".into() })
}

/// The version of whichever program on this host is started with `kubeconfig`.
pub async fn on_disk(host: &Host, kubeconfig: &Path) -> Option<DetectedVersion> {
    let kubelet = Kubelet::find(host).ok()?;
    if kubelet.kubeconfig.as_deref() == Some(kubeconfig) {
        return of_binary(&host.path(kubelet.binary?)).await;
    }
    let dir = kubelet.manifest_dir?;
    let manifests = [Client::ControllerManager, Client::Scheduler].map(|client| Manifest::read(host, &dir, client));
    let uses_it = |manifest: &Manifest| manifest.original(host).is_ok_and(|file| file == kubeconfig);
    let manifest = manifests.into_iter().flatten().flatten().find(uses_it)?;
    Some(DetectedVersion { version: of_image(manifest.image()?)?, source: manifest.file.display().to_string() })
}

async fn of_binary(binary: &Path) -> Option<DetectedVersion> {
    let mut command = Command::new(binary);
    let printed =
        tokio::time::timeout(VERSION_TIMEOUT, host::run(command.arg("--version"), Stdio::null())).await.ok()?.ok()?;
    // It prints `Kubernetes v1.34.3`.
    let version = printed.split_whitespace().last()?.parse().ok()?;
    Some(DetectedVersion { version, source: binary.display().to_string() })
}

fn of_image(image: &str) -> Option<Minor> {
    let (_, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    tag.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_images_tag_is_its_version() {
        for (image, version) in [
            ("192.0.2.1:5000/kube-scheduler:v1.34.3", Some("1.34")),
            ("kube-scheduler:v1.29.4-vendor.2@sha256:12.34", Some("1.29")),
            ("192.0.2.1:5000/kube-scheduler@sha256:12.34", None),
            ("kube-scheduler:latest", None),
        ] {
            assert_eq!(of_image(image).map(|minor| minor.to_string()).as_deref(), version, "{image}");
        }
    }

    #[tokio::test]
    async fn the_program_that_uses_the_kubeconfig_is_asked_and_a_wrapper_is_never_run() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(Some(root.path())).unwrap();
        let write = |path: &str, text: &str| host.write(Path::new(path), text.as_bytes(), 0o755).unwrap();
        let start = |program: &str| {
            write(program, "#!/bin/sh\n[ \"$*\" = --version ] && echo Kubernetes v1.33.4\n");
            let unit = format!("[Service]\nExecStart={program} --kubeconfig=/kubelet.conf --pod-manifest-path=/pods");
            write("/etc/systemd/system/kubelet.service", &unit);
        };
        let pod = "spec:
  containers: [{image: 'kube-scheduler:v1.34.3', args: [--kubeconfig=/s.conf], volumeMounts: [{name: k, mountPath: /s.conf}]}]
  volumes: [{name: k, hostPath: {path: /s.conf}}]";
        write("/pods/kube-scheduler.yaml", pod);
        let version = async |file| on_disk(&host, Path::new(file)).await.map(|found| found.version.to_string());

        start("/bin/kubelet");
        assert_eq!(version("/kubelet.conf").await.as_deref(), Some("1.33"));
        assert_eq!(version("/s.conf").await.as_deref(), Some("1.34"));
        assert_eq!(version("/operator.conf").await, None);
        start("/bin/start-kubelet");
        assert_eq!(version("/kubelet.conf").await, None);
    }
}
