//! Finds out how this host starts its kubelet.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use super::unit;
use crate::node::client::KUBELET_UNIT;
use crate::node::host::Host;

/// Distributions that start the kubelet themselves, each with a path that gives it away.
const UNSUPPORTED: [(&str, &str); 4] = [
    ("k3s", "/var/lib/rancher/k3s"),
    ("RKE2", "/var/lib/rancher/rke2"),
    ("MicroK8s", "/var/snap/microk8s"),
    ("k0s", "/var/lib/k0s"),
];

pub struct Kubelet {
    /// `None` if the unit starts it through some other program.
    pub binary: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub cert_dir: Option<PathBuf>,
    pub hostname: Option<String>,
    pub manifest_dir: Option<PathBuf>,
    pub runtime_socket: PathBuf,
    /// The first `$VARIABLE` of its command line after which no `--kubeconfig` follows.
    pub variable: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    static_pod_path: Option<String>,
    container_runtime_endpoint: Option<String>,
}

impl Kubelet {
    pub fn find(host: &Host) -> Result<Self> {
        let Some(words) = unit::command_line(host, KUBELET_UNIT)? else {
            let why = match UNSUPPORTED.iter().find(|(_, path)| host.has(path)) {
                Some((name, _)) => format!("{name} starts its own kubelet, which `install` does not support"),
                None => format!("this host has no {KUBELET_UNIT}, and `install` supports no other kind of kubelet"),
            };
            bail!("{why}: start `leasegate run` yourself, and give the client the kubeconfig that it writes");
        };
        let arguments: Vec<&str> = words.iter().flat_map(|word| &word.arguments).map(String::as_str).collect();
        let flag = |name| last_flag(&arguments, name).filter(|value| !value.is_empty());

        let file = Path::new(flag("--config").unwrap_or_default());
        let text = if file.is_absolute() { host.read_text(file)? } else { None };
        let config = text.map(|text| crate::disk::parse_yaml::<Config>(&text)).transpose();
        let config = config.with_context(|| format!("the kubelet's {}", file.display()))?.unwrap_or_default();
        let beside_config = |path: String| file.parent().unwrap_or(file).join(path);
        let configured_pods = config.static_pod_path.filter(|path| !path.is_empty()).map(beside_config);
        let configured_socket = config.container_runtime_endpoint.as_deref().filter(|socket| !socket.is_empty());
        let socket = flag("--container-runtime-endpoint").or(configured_socket);

        let names_kubeconfig = |word: &unit::Word| word.arguments.iter().any(|a| a.starts_with("--kubeconfig"));
        let last = words.iter().rposition(names_kubeconfig).unwrap_or(0);
        Ok(Self {
            binary: arguments.first().map(PathBuf::from).filter(|path| path.is_absolute() && path.ends_with("kubelet")),
            kubeconfig: flag("--kubeconfig").map(PathBuf::from),
            cert_dir: flag("--cert-dir").map(PathBuf::from),
            hostname: flag("--hostname-override").map(String::from),
            manifest_dir: flag("--pod-manifest-path").map(PathBuf::from).or(configured_pods),
            runtime_socket: socket.unwrap_or("/run/containerd/containerd.sock").trim_start_matches("unix://").into(),
            variable: words.into_iter().skip(last).find_map(|word| word.variable),
        })
    }
}

/// The value of `--name=VALUE` or `--name VALUE`. Kubernetes programs take the last one.
pub fn last_flag<'a>(arguments: &[&'a str], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.strip_prefix(name)? {
        "" => arguments.get(index + 1).copied(),
        rest => rest.strip_prefix('='),
    })
}
