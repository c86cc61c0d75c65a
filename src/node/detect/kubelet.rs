//! Finds out how this host starts its kubelet.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::kubelet_config::KubeletConfig;
use super::{microk8s, unit};
use crate::k8s::credentials::Credentials;
use crate::node::client::{Client, KUBELET_UNIT};
use crate::node::host::Host;

/// Distributions that start the kubelet themselves, each with a path by which it is recognised.
const UNSUPPORTED: [(&str, &str); 3] =
    [("k3s", "/var/lib/rancher/k3s"), ("RKE2", "/var/lib/rancher/rke2"), ("k0s", "/var/lib/k0s")];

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
    /// Its environment names an HTTPS proxy.
    pub has_https_proxy: bool,
    pub config: KubeletConfig,
}

impl Kubelet {
    pub fn find(host: &Host) -> Result<Self> {
        if host.is_microk8s() {
            return Self::of_arguments(host, &microk8s::KubeliteArgs::read(host, Client::Kubelet)?.arguments());
        }
        let Some(unit::UnitService { words, variables }) = unit::service(host, KUBELET_UNIT)? else {
            let why = match UNSUPPORTED.iter().find(|(_, path)| host.has(path)) {
                Some((name, _)) => format!("{name} starts its own kubelet, which `install` does not support"),
                None => format!("this host has no {KUBELET_UNIT}, and `install` supports no other kind of kubelet"),
            };
            bail!("{why}: start `leasegate run` yourself, and give the client the kubeconfig that it writes");
        };
        let arguments: Vec<_> = words.iter().flat_map(|word| word.arguments.clone()).collect();
        let names_kubeconfig = |word: &unit::CommandWord| word.arguments.iter().any(|a| a.starts_with("--kubeconfig"));
        let last = words.iter().rposition(names_kubeconfig).unwrap_or(0);
        Ok(Self {
            binary: arguments.first().map(PathBuf::from).filter(|path| path.is_absolute() && path.ends_with("kubelet")),
            variable: words.into_iter().skip(last).find_map(|word| word.variable),
            has_https_proxy: variables.iter().any(|(name, value)| is_https_proxy(name, value)),
            ..Self::of_arguments(host, &arguments)?
        })
    }

    fn of_arguments(host: &Host, arguments: &[String]) -> Result<Self> {
        let flag = |name| last_flag(arguments, name).filter(|value| !value.is_empty());
        // A service starts in the root directory.
        let path = |text: &str| Path::new("/").join(text);
        let config = KubeletConfig::read(
            host,
            flag("--config").map(path).as_deref(),
            flag("--config-dir").map(path).as_deref(),
        )?;
        let socket = flag("--container-runtime-endpoint").or(config.text("containerRuntimeEndpoint"));
        Ok(Self {
            binary: None,
            kubeconfig: flag("--kubeconfig").map(path),
            cert_dir: flag("--cert-dir").map(path),
            hostname: flag("--hostname-override").map(String::from),
            manifest_dir: flag("--pod-manifest-path").or(config.text("staticPodPath")).map(path),
            runtime_socket: socket.unwrap_or("/run/containerd/containerd.sock").trim_start_matches("unix://").into(),
            variable: None,
            has_https_proxy: false,
            config,
        })
    }
}

/// The name of the Node of the kubelet that has these credentials.
pub fn node_name(host: &Host, credentials: &Credentials) -> String {
    credentials.node.clone().unwrap_or_else(|| {
        let overridden = Kubelet::find(host).ok().and_then(|kubelet| kubelet.hostname);
        overridden.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into()).to_lowercase()
    })
}

/// Whether Go would take this variable for an HTTPS proxy.
pub fn is_https_proxy(name: &str, value: &str) -> bool {
    matches!(name, "HTTPS_PROXY" | "https_proxy") && !value.trim().is_empty()
}

/// The value of `--name=VALUE` or `--name VALUE`. Kubernetes programs take the last one.
pub fn last_flag<'a>(arguments: &'a [impl AsRef<str>], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(index, argument)| match argument.as_ref().strip_prefix(name)? {
        "" => arguments.get(index + 1).map(AsRef::as_ref),
        rest => rest.strip_prefix('='),
    })
}
