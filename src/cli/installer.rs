use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use crate::base::signals::StopSignal;
use crate::k8s::credentials::{Credentials, SERVICE_ACCOUNT_DIR, Source};
use crate::k8s::resolve::HostPort;
use crate::node::detect::kubelet::Kubelet;
use crate::node::files::image;
use crate::node::host::Host;
use crate::node::installer::spec::{ChartSpec, InstallerTask};
use crate::node::installer::turns::Turns;
use crate::node::installer::{Installer, job};
use crate::policy::drain::NAMESPACE;
use crate::upstream::client;

/// Make this node as the Helm chart says, when it is its turn. The chart's DaemonSets run this
#[derive(clap::Args)]
pub struct InstallerArgs {
    /// Where the host's root directory is mounted
    #[arg(long, value_name = "DIR")]
    root: PathBuf,
    /// What to install, as JSON
    #[arg(long, env = "LEASEGATE_ORDER", value_parser = parse_spec)]
    order: ChartSpec,
    /// The DaemonSet's name, which begins those of its Leases
    #[arg(long, value_name = "NAME")]
    rollout: String,
    /// The hash of the pod's template
    #[arg(long, env = "LEASEGATE_REVISION")]
    revision: String,
    #[arg(long, env = "LEASEGATE_NODE", value_name = "NAME")]
    node: String,
    #[arg(long, env = "LEASEGATE_HOST_IP", value_name = "IP")]
    host_ip: IpAddr,
    /// How many nodes may be changed at once
    #[arg(long)]
    turns: NonZeroUsize,
    /// How long a silent node keeps its turn
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(6..=86_400))]
    turn_timeout: u32,
    /// Where to tell the kubelet whether the node is protected
    #[arg(long, value_name = "ADDR")]
    probe_listen: SocketAddr,
}

/// Carry out the task that an installer's pod has left on this host
#[derive(clap::Args)]
pub struct JobArgs {}

pub async fn run(args: InstallerArgs) -> anyhow::Result<ExitCode> {
    let mut stop = StopSignal::listen()?;
    tokio::select! { error = serve(args) => error, () = stop.requested() => Ok(ExitCode::SUCCESS) }
}

async fn serve(args: InstallerArgs) -> anyhow::Result<ExitCode> {
    // The image has no systemctl, so this process moves into the host's files, and keeps its token by a descriptor.
    let service_account = File::open(SERVICE_ACCOUNT_DIR).context("this runs only in the chart's pod")?;
    let entered = std::os::unix::fs::chroot(&args.root).and_then(|()| std::env::set_current_dir("/"));
    entered.with_context(|| format!("cannot enter {}", args.root.display()))?;
    let host = Host::new(None)?;
    let source = Source::InCluster { dir: format!("/proc/self/fd/{}", service_account.as_raw_fd()).into() };
    let client = client::connect_with(source, kubelets_server(&host).await.into_iter().collect()).await?;

    let InstallerArgs { order, rollout, revision, node, host_ip, .. } = args;
    let turns = Turns {
        leases: kube::Api::namespaced(client, NAMESPACE),
        rollout: rollout.clone(),
        revision: revision.clone(),
        node,
        count: args.turns.get(),
        timeout: Duration::from_secs(args.turn_timeout.into()),
    };
    let task = InstallerTask { spec: order, rollout, revision, host_ip };
    let fingerprint = image::fingerprint(&image::own_binary()?);
    match (Installer { host, task, turns, fingerprint }).run(args.probe_listen).await {}
}

/// The Service address needs kube-proxy, which may itself be waiting for the relay's port.
async fn kubelets_server(host: &Host) -> Option<HostPort> {
    let path = Kubelet::find(host).ok()?.kubeconfig?;
    // With a root, no exec plugin is run.
    let credentials = Credentials::load(&Source::Kubeconfig { path, cert_dir: None, root: Some("/".into()) }).await;
    Some(HostPort::from(&credentials.ok()?.server))
}

pub async fn run_job(JobArgs {}: JobArgs) -> anyhow::Result<ExitCode> {
    job::run(&Host::new(None)?).await.map(|()| ExitCode::SUCCESS)
}

fn parse_spec(text: &str) -> serde_json::Result<ChartSpec> {
    serde_json::from_str(text)
}
