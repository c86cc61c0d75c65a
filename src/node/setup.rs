//! What `install` decided, stored in `/etc/leasegate` where no pod can write.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::client::{Client, PROGRAM_DIRS, unit_file};
use super::host::Host;
use crate::k8s::credentials::serving::{KEY_FILE, KUBECONFIG};
use crate::k8s::credentials::{Credentials, Source};

pub const VERSION: u32 = 1;

/// What the operator must do about a setup that this release cannot use.
pub const REINSTALL: &str = "run `leasegate uninstall`, then `leasegate install`";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub version: u32,
    pub client: Client,
    /// The client's own kubeconfig, not the one that points at the proxy.
    pub kubeconfig: PathBuf,
    pub cert_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
    pub backends: Vec<String>,
    /// The client's version of Kubernetes, such as `1.34`. Without it, the proxy learns it from the client.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client_version: Option<String>,
    pub state_dir: PathBuf,
    pub listen: SocketAddr,
    pub metrics_listen: SocketAddr,
    /// `None` if the proxy is a systemd unit.
    pub containerd_socket: Option<PathBuf>,
    /// Where the kubelet looks for static pods, if it does.
    pub manifest_dir: Option<PathBuf>,
    /// The variable of the kubelet's unit to which the proxy's `--kubeconfig` is added.
    pub variable: Option<String>,
    /// What the client verifies the proxy with, in PEM.
    pub serving_ca: String,
    /// Always written as true, because earlier releases read it. It is false only in an install from before the relay,
    /// which this release can remove but not upgrade.
    #[serde(default)]
    pub guarded: bool,
    /// The kubeconfig's server, as `HOST:PORT`. `None` if the client could not use a relay to it.
    #[serde(default)]
    pub relay_to: Option<String>,
    #[serde(default)]
    pub requests: ResourceRequests,
    /// The port for the node's other clients. `None` if it is off, or was taken at the install.
    #[serde(default)]
    pub relay_listen: Option<SocketAddr>,
    /// What `--relay-listen` last said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relay_flag: Option<RelayFlag>,
    /// The host's file that the client was started with, unless that is `kubeconfig` and the client knows it by that
    /// path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_with: Option<PathBuf>,
    /// `None` for the usual one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program_dir: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "ProxyOptions::is_default")]
    pub options: ProxyOptions,
}

/// The chart's values for the proxy's own pod or unit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProxyOptions {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The filter for `--log`.
    pub log: Option<String>,
    /// Quantities of `cpu` and `memory`, in place of [`ResourceRequests::USUAL`].
    pub requests: BTreeMap<String, serde_json::Value>,
}

impl ProxyOptions {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RelayFlag {
    Off,
    At(SocketAddr),
}

/// What the proxy's pod requests. A resource that is zero is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceRequests {
    pub millicores: u64,
    pub mebibytes: u64,
}

impl ResourceRequests {
    pub const USUAL: Self = Self { millicores: 25, mebibytes: 32 };
}

/// The installed state directory, or the default one if the setup is lost.
pub fn state_dir(host: &Host, client: Client) -> PathBuf {
    Setup::load(host, client).ok().flatten().map_or(client.default_state_dir(), |setup| setup.state_dir)
}

/// Whether `path` is a kubeconfig that leads to a proxy. It can tell even if the setup is lost.
pub fn leads_to_proxy(host: &Host, client: Client, path: &Path) -> bool {
    let is_state_dir = |dir: &Path| dir == state_dir(host, client) || host.has(dir.join(KEY_FILE));
    path.ends_with(KUBECONFIG) && path.parent().is_some_and(is_state_dir)
}

impl Setup {
    pub fn load(host: &Host, client: Client) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct SetupVersion {
            version: u32,
        }
        let file = client.setup_file();
        let Some(bytes) = host.read(&file)? else { return Ok(None) };
        let damaged = || format!("{} is damaged: run `leasegate uninstall`, then install again", file.display());
        let SetupVersion { version } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            version == VERSION,
            "{} is of format {version}, from another release: run `leasegate uninstall`, then install again",
            file.display()
        );
        serde_json::from_slice(&bytes).map(Some).with_context(damaged)
    }

    pub fn is_pod(&self) -> bool {
        self.containerd_socket.is_some()
    }

    /// The copy of the binary that the units run.
    pub fn binary(&self) -> PathBuf {
        self.client.binary_in(self.program_dir.as_deref().unwrap_or(Path::new(PROGRAM_DIRS[0])))
    }

    /// The kubeconfig that the client named at the install. If it names another now, the proxy is not for it.
    pub fn named_by_client(&self) -> &Path {
        self.started_with.as_deref().unwrap_or(&self.kubeconfig)
    }

    /// The manifest or unit that runs the proxy.
    pub fn proxy_file(&self) -> PathBuf {
        match &self.manifest_dir {
            Some(dir) if self.is_pod() => dir.join(self.client.manifest_name()),
            _ => unit_file(&self.client.proxy_unit()),
        }
    }

    /// Whether a client that was started under `earlier` must be restarted to use this setup.
    pub fn changes_trust_of(&self, earlier: &Self) -> bool {
        (&self.serving_ca, self.relay_to.is_some()) != (&earlier.serving_ca, earlier.relay_to.is_some())
    }

    pub fn source(&self, host: &Host) -> Source {
        Source::Kubeconfig { path: self.kubeconfig.clone(), cert_dir: self.cert_dir.clone(), root: host.root() }
    }

    pub async fn credentials(&self, host: &Host) -> Result<Arc<Credentials>> {
        let source = self.source(host);
        // The kubelet's start waits for this, so it must not hang.
        let loaded = tokio::time::timeout(Duration::from_secs(15), Credentials::load(&source)).await;
        loaded.with_context(|| format!("the credentials of {} took too long to load", self.kubeconfig.display()))?
    }

    /// Where an operator finds the proxy's log.
    pub fn log_hint(&self) -> String {
        if self.is_pod() {
            format!("/var/log/pods/kube-system_{}-* and `journalctl -u kubelet`", self.client.proxy_name())
        } else {
            format!("`journalctl -u {}`", self.client.proxy_unit())
        }
    }
}
