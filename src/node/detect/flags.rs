//! Turns the operator's flags, the earlier install and the host's layout into a setup.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tracing_subscriber::filter::Targets;

use super::controller::Manifest;
use super::kubelet::Kubelet;
use super::microk8s;
use super::service::last_flag;
use crate::k8s::credentials::serving::{KEY_FILE as SERVING, KUBECONFIG};
use crate::k8s::resolve::HostPort;
use crate::node::client::{Client, KUBELET_UNIT, PROGRAM_DIRS};
use crate::node::host::{Host, absolute};
use crate::node::setup::{self, ProxyOptions, RelayFlag, ResourceRequests, Setup};
use crate::policy::skew::Minor;

const RELAY_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7449);

// The flags that `check` and `install` share.
#[derive(clap::Args)]
pub struct ProxyFlags {
    /// The program that the proxy serves
    #[arg(long = "for", value_name = "CLIENT", default_value = "kubelet")]
    pub client: Client,
    /// The client's own kubeconfig [default: the one that it is started with]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Where the kubelet keeps its rotated certificates [default: found from its flags and kubeconfig]
    #[arg(long, value_name = "DIR")]
    pub cert_dir: Option<PathBuf>,
    /// An API server, besides those that are discovered; may be repeated
    #[arg(long = "backend", value_name = "HOST:PORT", value_delimiter = ',')]
    pub backends: Vec<HostPort>,
    /// Forget each --backend of an earlier install
    #[arg(long, conflicts_with = "backends")]
    no_backends: bool,
    /// The proxy's address [default: 127.0.0.1:7443; port 7445 for the controller manager, 7447 for the scheduler]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The address of /metrics and /livez [default: 127.0.0.1:7444; port 7446 or 7448 likewise]
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<SocketAddr>,
    /// The relay's port for kube-proxy and the node's other clients, or `off` [default: 127.0.0.1:7449 for the kubelet's
    /// proxy, and otherwise off]
    #[arg(long, value_name = "ADDR", value_parser = relay_flag)]
    relay_listen: Option<RelayFlag>,
    /// A file of tunables for the proxy
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The client's version of Kubernetes, such as 1.34; older API servers are passed over. `auto` takes back an
    /// earlier install's [default: learnt from the client]
    #[arg(long, value_name = "VERSION", value_parser = ClientVersion::parse)]
    client_version: Option<ClientVersion>,
    /// The chart's values for the proxy's own pod
    #[arg(long, hide = true, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<ProxyOptions>(text))]
    proxy_options: Option<ProxyOptions>,
}

#[derive(Clone, Copy)]
enum ClientVersion {
    Auto,
    Fixed(Minor),
}

impl ClientVersion {
    fn parse(text: &str) -> Result<Self, &'static str> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Fixed) }
    }
}

fn relay_flag(text: &str) -> Result<RelayFlag, &'static str> {
    let address = || text.parse().map(RelayFlag::At).map_err(|_| "write an address such as 127.0.0.1:7449, or `off`");
    if text == "off" { Ok(RelayFlag::Off) } else { address() }
}

// The flags that say where on the host the proxy goes.
#[derive(clap::Args)]
pub struct HostFlags {
    /// Run the proxy as a systemd unit, not a static pod. Exec plugins and runtimes other than containerd need this
    #[arg(long)]
    systemd: bool,
    /// The proxy's own directory [default: /var/lib/leasegate, or /var/lib/leasegate-CLIENT]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where the kubelet looks for static pods [default: its staticPodPath]
    #[arg(long, value_name = "DIR")]
    manifest_dir: Option<PathBuf>,
    /// containerd's socket [default: the kubelet's runtime endpoint]
    #[arg(long, value_name = "FILE", conflicts_with = "systemd")]
    containerd_socket: Option<PathBuf>,
}

impl ProxyFlags {
    /// A setup for `kubeconfig` that is not yet placed on a host. What no flag gives is kept from `earlier`.
    fn setup(&self, kubeconfig: &Path, earlier: Option<&Setup>) -> Result<Setup> {
        let (listen, metrics) =
            earlier.map_or(self.client.default_addresses(), |earlier| (earlier.listen, earlier.metrics_listen));
        let given: Vec<_> = self.backends.iter().map(HostPort::to_string).collect();
        let own_ports = [self.listen.unwrap_or(listen).port(), self.metrics_listen.unwrap_or(metrics).port()];
        let relay_flag = self.relay_listen.or(earlier.and_then(|earlier| earlier.relay_flag));
        Ok(Setup {
            version: setup::VERSION,
            client: self.client,
            kubeconfig: absolute(kubeconfig)?,
            cert_dir: first([self.cert_dir.as_ref(), earlier.and_then(|earlier| earlier.cert_dir.as_ref())])?,
            config: first([self.config.as_ref(), earlier.and_then(|earlier| earlier.config.as_ref())])?,
            backends: earlier
                .filter(|_| given.is_empty() && !self.no_backends)
                .map_or(given, |earlier| earlier.backends.clone()),
            client_version: match self.client_version {
                Some(ClientVersion::Fixed(version)) => Some(version.to_string()),
                Some(ClientVersion::Auto) => None,
                None => earlier.and_then(|earlier| earlier.client_version.clone()),
            },
            state_dir: earlier.map_or(self.client.default_state_dir(), |earlier| earlier.state_dir.clone()),
            listen: self.listen.unwrap_or(listen),
            metrics_listen: self.metrics_listen.unwrap_or(metrics),
            containerd_socket: None,
            manifest_dir: None,
            variable: None,
            relay_listen: match relay_flag {
                Some(RelayFlag::At(address)) => Some(address),
                Some(RelayFlag::Off) => None,
                None => Some(RELAY_LISTEN)
                    .filter(|relay| self.client == Client::Kubelet && !own_ports.contains(&relay.port())),
            },
            relay_flag,
            started_with: None,
            program_dir: earlier.and_then(|earlier| earlier.program_dir.clone()),
            options: self.proxy_options.clone().or(earlier.map(|earlier| earlier.options.clone())).unwrap_or_default(),
            guarded: true,
            relay_to: None,
            requests: ResourceRequests::USUAL,
            serving_ca: earlier.map(|earlier| earlier.serving_ca.clone()).unwrap_or_default(),
        })
    }

    /// As much of the setup as `check` needs. With `--kubeconfig`, the host need not have a kubelet.
    pub fn setup_for_check(&self, host: &Host, installed: Option<&Setup>, systemd: bool) -> Result<Setup> {
        let kubelet = Kubelet::find(host);
        let (mut setup, kubelet) = match &self.kubeconfig {
            Some(file) => {
                let setup = self.setup(file, installed.filter(|installed| installed.kubeconfig == *file))?;
                (setup, kubelet.ok().filter(|kubelet| kubelet.kubeconfig.as_ref() == Some(file)))
            }
            None => {
                let kubelet = kubelet.context("pass --kubeconfig, as none was found")?;
                (self.find(host, &kubelet, installed)?, Some(kubelet))
            }
        };
        if let Some(kubelet) =
            kubelet.filter(|_| !systemd && !host.is_microk8s() && installed.is_none_or(Setup::is_pod))
        {
            setup.manifest_dir = installed.and_then(|setup| setup.manifest_dir.clone()).or(kubelet.manifest_dir);
            setup.containerd_socket = setup.manifest_dir.is_some().then_some(kubelet.runtime_socket);
        }
        Ok(setup)
    }

    /// As [`Self::setup`], for the client as this host starts it.
    fn find(&self, host: &Host, kubelet: &Kubelet, earlier: Option<&Setup>) -> Result<Setup> {
        let client = self.client;
        let mut in_pod = None;
        let found = match client {
            Client::Kubelet => kubelet.kubeconfig.clone(),
            _ if host.is_microk8s() => {
                ensure!(
                    !microk8s::is_worker(host),
                    "this MicroK8s worker runs no {client}: run this on a control-plane node"
                );
                last_flag(&microk8s::KubeliteArgs::read(host, client)?.arguments(), "--kubeconfig").map(PathBuf::from)
            }
            _ => {
                let manifest = controller(host, kubelet.manifest_dir.as_deref(), client)?;
                in_pod = Some(PathBuf::from(&manifest.kubeconfig));
                Some(manifest.original(host)?)
            }
        };
        // What was remembered holds only while the client names the same file as it did then.
        let kept = earlier.filter(|earlier| found.as_ref().is_none_or(|found| found == earlier.named_by_client()));
        let kubeconfig = self.kubeconfig.clone().or(kept.map(|earlier| earlier.kubeconfig.clone())).or(found.clone());
        let kubeconfig =
            kubeconfig.with_context(|| format!("{} names no kubeconfig: pass --kubeconfig", host.kubelet_unit()))?;
        let mut setup = self.setup(&kubeconfig, earlier)?;
        setup.started_with =
            found.filter(|found| *found != setup.kubeconfig || in_pod.is_some_and(|path| path != *found));
        if client == Client::Kubelet {
            setup.cert_dir = first([self.cert_dir.as_ref(), kubelet.cert_dir.as_ref(), setup.cert_dir.as_ref()])?;
        }
        if host.can_hold_programs(setup.binary().parent().unwrap_or(Path::new("/"))).is_err() {
            setup.program_dir = Some(host.program_dir().to_owned()).filter(|dir| dir != Path::new(PROGRAM_DIRS[0]));
        }
        Ok(setup)
    }
}

pub fn build_setup(host: &Host, proxy: &ProxyFlags, flags: &HostFlags, earlier: Option<&Setup>) -> Result<Setup> {
    let mut kubelet = Kubelet::find(host)?;
    let kept_dir = earlier.and_then(|earlier| earlier.manifest_dir.as_ref());
    kubelet.manifest_dir = first([flags.manifest_dir.as_ref(), kept_dir, kubelet.manifest_dir.as_ref()])?;
    let mut setup = proxy.find(host, &kubelet, earlier)?;
    setup.state_dir = first([flags.state_dir.as_ref()])?.unwrap_or(setup.state_dir);
    setup.manifest_dir = kubelet.manifest_dir;

    if !flags.systemd && !host.is_microk8s() && earlier.is_none_or(Setup::is_pod) {
        ensure!(
            setup.manifest_dir.is_some(),
            "the kubelet has no staticPodPath: pass --systemd, or --manifest-dir if it does run static pods"
        );
        let named =
            first([flags.containerd_socket.as_ref(), earlier.and_then(|earlier| earlier.containerd_socket.as_ref())])?;
        let socket = kubelet.runtime_socket.to_string_lossy();
        ensure!(
            named.is_some() || socket.contains("containerd"),
            "the kubelet's runtime is at {socket}, and images can be loaded into containerd only: pass --systemd, or \
             --containerd-socket if that is containerd"
        );
        setup.containerd_socket = named.or(Some(kubelet.runtime_socket));
    }
    if host.is_microk8s() {
        ensure!(
            !microk8s::is_strict(host) || setup.state_dir.starts_with(microk8s::COMMON),
            "a strictly confined MicroK8s cannot read {}: pass a --state-dir in {}",
            setup.state_dir.display(),
            microk8s::COMMON
        );
        microk8s::KubeliteArgs::read(host, setup.client)?.with_variable()?;
        setup.variable = Some(microk8s::variable(setup.client));
    } else if setup.client == Client::Kubelet {
        setup.variable = Some(kubelet.variable.with_context(|| {
            format!(
                "{KUBELET_UNIT} leaves no room for another flag: add $KUBELET_EXTRA_ARGS to the end of its ExecStart"
            )
        })?);
    } else {
        let manifest = controller(host, setup.manifest_dir.as_deref(), setup.client)?;
        let proxied = setup.state_dir.join(KUBECONFIG).to_string_lossy().into_owned();
        manifest.edited(&proxied)?;
    }
    validate(host, &setup, earlier)?;
    Ok(setup)
}

fn controller(host: &Host, dir: Option<&Path>, client: Client) -> Result<Manifest> {
    let manifest = dir.map(|dir| Manifest::read(host, dir, client)).transpose()?.flatten();
    manifest
        .with_context(|| format!("this host has no static pod kube-{client}.yaml: run this on a control-plane host"))
}

fn validate(host: &Host, setup: &Setup, earlier: Option<&Setup>) -> Result<()> {
    let listen = setup.listen;
    let dir = &setup.state_dir;
    ensure!(listen.ip().is_loopback(), "--listen {listen} is open to other hosts: use a loopback address");
    ensure!(listen.port() != 0 && setup.metrics_listen.port() != 0, "port 0 changes at each start: choose a port");
    ensure!(listen.port() != setup.metrics_listen.port(), "--listen and --metrics-listen need different ports");
    if let Some(relay) = setup.relay_listen {
        ensure!(relay.ip().is_loopback(), "--relay-listen {relay} is open to other hosts: use a loopback address");
        ensure!(
            ![0, listen.port(), setup.metrics_listen.port()].contains(&relay.port()),
            "--relay-listen {relay} needs a port of its own: choose another, or pass `--relay-listen off`"
        );
    }
    // The state directory's path goes into a command line, unit settings and another program's manifest, each with its
    // own quoting.
    ensure!(
        dir.to_string_lossy().chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)),
        "--state-dir {}: use only letters, digits and / . _ -",
        dir.display()
    );
    ensure!(!setup.kubeconfig.starts_with(dir), "--kubeconfig must be the client's own, outside the state directory");
    let holds_config = setup.config.as_ref().is_some_and(|config| config.starts_with(dir));
    ensure!(!holds_config, "--config must be outside the state directory: put it in /etc/leasegate");
    if let Some(filter) = &setup.options.log {
        let is_plain = filter.chars().all(|c| c.is_ascii_alphanumeric() || "=,_:".contains(c));
        ensure!(is_plain && filter.parse::<Targets>().is_ok(), "the log level {filter:?} is none: try `debug`");
    }
    if let Some(earlier) = earlier {
        let place = |s: &Setup| (s.is_pod(), s.listen, s.state_dir.clone(), s.proxy_file());
        ensure!(
            place(earlier) == place(setup),
            "--systemd, --listen, --state-dir and --manifest-dir cannot change under a running client: run \
             `leasegate uninstall --for {}` first",
            setup.client
        );
    }
    for other in <Client as clap::ValueEnum>::value_variants().iter().filter(|&&other| other != setup.client) {
        let theirs = setup::state_dir(host, *other);
        let overlaps = dir.starts_with(&theirs) || theirs.starts_with(dir);
        ensure!(!overlaps, "--state-dir {} overlaps that of the {other}: choose another", dir.display());
    }
    // The pod may write to the state directory, so that must hold nobody else's files.
    let is_ours = earlier.is_some() || [SERVING, "journal"].iter().any(|name| host.has(dir.join(name)));
    let mut names = host.path(dir).read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    if !is_ours && names.any(|name| name != "lost+found") {
        bail!("--state-dir {} holds other files: choose a new or empty directory", dir.display());
    }
    Ok(())
}

/// The first path that is given, made absolute.
fn first<const N: usize>(paths: [Option<&PathBuf>; N]) -> Result<Option<PathBuf>> {
    paths.into_iter().flatten().next().map(|path| absolute(path)).transpose()
}
