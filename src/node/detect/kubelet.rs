//! Finds out how this host starts its kubelet.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::kubelet_config::KubeletConfig;
use super::service::{UnitService, last_flag};
use super::systemd::LoadedUnit;
use super::{microk8s, unit_files};
use crate::k8s::credentials::{Credentials, Source};
use crate::node::client::{Client, KUBELET_UNIT};
use crate::node::host::Host;
use crate::node::setup;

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
        let Some(service) = service(host)? else {
            let why = match UNSUPPORTED.iter().find(|(_, path)| host.has(path)) {
                Some((name, _)) => format!("{name} starts its own kubelet, which `install` does not support"),
                None => format!("this host has no {KUBELET_UNIT}, and `install` supports no other kind of kubelet"),
            };
            bail!("{why}: start `leasegate run` yourself, and give the client the kubeconfig that it writes");
        };
        let mut arguments = service.arguments();
        let is_ours = |path: &str| setup::leads_to_proxy(host, Client::Kubelet, Path::new(path));
        arguments.retain(|argument| !argument.strip_prefix("--kubeconfig=").is_some_and(is_ours));
        Ok(Self {
            binary: arguments.first().map(PathBuf::from).filter(|path| path.is_absolute() && path.ends_with("kubelet")),
            variable: service.variable_for_kubeconfig(),
            has_https_proxy: service.variables.iter().any(|(name, value)| is_https_proxy(name, value)),
            ..Self::of_arguments(host, &arguments)?
        })
    }

    pub async fn credentials(host: &Host) -> Result<Arc<Credentials>> {
        let Self { kubeconfig, cert_dir, .. } = Self::find(host)?;
        let path = kubeconfig.context("the kubelet names no kubeconfig")?;
        Credentials::load(&Source::Kubeconfig { path, cert_dir, root: host.root() }).await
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

/// The running kubelet's own command line, or what its files say while it does not run.
fn service(host: &Host) -> Result<Option<UnitService>> {
    if host.is_live() && host.has("/run/systemd/system") {
        let Some(loaded) = LoadedUnit::ask(KUBELET_UNIT)? else { return Ok(None) };
        if let Some(running) = loaded.running() {
            return Ok(Some(running));
        }
    }
    unit_files::service(host, KUBELET_UNIT)
}

/// The kubelet that systemd is about to start, as a program sees it that runs before it in the same environment.
pub fn about_to_start(host: &Host) -> Result<UnitService> {
    let service = match host.is_live() {
        true => LoadedUnit::ask(KUBELET_UNIT)?.map(|LoadedUnit { command, .. }| UnitService {
            command,
            variables: Default::default(),
            real_arguments: None,
        }),
        false => unit_files::service(host, KUBELET_UNIT)?,
    };
    let service = service.context("there is no such unit")?;
    let own = std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    Ok(UnitService { variables: service.variables.into_iter().chain(own).collect(), ..service })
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
