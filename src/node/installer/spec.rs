//! What the chart asks of a node.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::node::client::Client;
use crate::node::files::image::fingerprint;
use crate::node::setup::ProxyOptions;

pub const SETTINGS_DIR: &str = "/etc/leasegate";
pub const OPTIONS_FLAG: &str = "--proxy-options";
pub const SETTINGS_PREFIX: &str = "chart-settings-";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ChartSpec {
    /// The clients to protect. The proxies that the chart has installed for others are removed.
    pub clients: Vec<Client>,
    /// So are those that were installed by hand.
    pub remove_all: bool,
    pub systemd: bool,
    pub settings: Map<String, Value>,
    pub backends: Vec<String>,
    /// The `--relay-listen` of the kubelet's proxy.
    pub relay_listen: Option<String>,
    pub open_metrics: bool,
    pub proxy: ProxyOptions,
    /// Remove leasegate even while other clients use the relay's port.
    pub strand_callers: bool,
}

/// A spec, with the pod's own details that the job needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstallerTask {
    #[serde(rename = "order")]
    pub spec: ChartSpec,
    /// The DaemonSet's name.
    pub rollout: String,
    /// The hash of its pod template.
    pub revision: String,
    pub host_ip: IpAddr,
    /// The `--timeout` of each install.
    #[serde(default)]
    pub timeout: Duration,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct JobOutcome {
    pub rollout: String,
    pub revision: String,
    pub failure: Option<String>,
}

impl InstallerTask {
    /// The path and text of the proxy's config file. It is named after its content, so that an install that is undone
    /// finds the earlier settings untouched.
    pub fn settings_file(&self) -> (PathBuf, String) {
        let text = format!("{:#}\n", Value::Object(self.spec.settings.clone()));
        (format!("{SETTINGS_DIR}/{SETTINGS_PREFIX}{}.yaml", fingerprint(text.as_bytes())).into(), text)
    }

    /// The flags for `install`. Each that the chart owns is given, so that none is kept from an earlier install.
    pub fn flags(&self, client: Client) -> Vec<String> {
        let spec = &self.spec;
        let mut metrics = client.default_addresses().1;
        if spec.open_metrics {
            let any = if self.host_ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            metrics = SocketAddr::new(any, metrics.port());
        }
        let mut flags = vec![
            format!("--for={client}"),
            format!("--config={}", self.settings_file().0.display()),
            format!("--metrics-listen={metrics}"),
            format!("{OPTIONS_FLAG}={}", serde_json::json!(spec.proxy)),
        ];
        flags.extend(spec.systemd.then(|| "--systemd".into()));
        flags.extend(spec.backends.is_empty().then(|| "--no-backends".into()));
        flags.extend(spec.backends.iter().map(|backend| format!("--backend={backend}")));
        let relay = spec.relay_listen.as_ref().filter(|_| client == Client::Kubelet);
        flags.extend(relay.map(|address| format!("--relay-listen={address}")));
        flags
    }

    /// A hash of all that decides the install for `client`: its flags, and `program`, the binary's own hash.
    pub fn install_fingerprint(&self, client: Client, program: &str) -> String {
        let mut flags = self.flags(client);
        // A record that is older than the options stays valid while there are none.
        flags.retain(|flag| !flag.starts_with(OPTIONS_FLAG) || self.spec.proxy != ProxyOptions::default());
        fingerprint(format!("{program} {flags:?}").as_bytes())
    }

    pub fn outcome(&self, failure: Option<String>) -> JobOutcome {
        JobOutcome { rollout: self.rollout.clone(), revision: self.revision.clone(), failure }
    }
}
