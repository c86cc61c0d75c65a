use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;

use crate::base::signals::StopSignal;
use crate::k8s::credentials::{SERVICE_ACCOUNT_DIR, Source};
use crate::node::host::Host;
use crate::node::installer::job;
use crate::node::installer::progress::{NodeProgress, TurnFacts};
use crate::node::installer::readiness::Readiness;
use crate::node::installer::spec::{ChartSpec, InstallerTask};
use crate::node::installer::steps::Installer;
use crate::node::installer::turns::Turns;
use crate::policy::drain::NAMESPACE;
use crate::upstream::client;

/// Where the chart mounts the host's root directory, and the volume that the pod's containers share.
const HOST_ROOT: &str = "/host";
const SHARED: &str = "/shared";

/// Make this node as the Helm chart says, when it is its turn. The chart's DaemonSets run this
#[derive(clap::Args)]
pub struct InstallerArgs {
    step: InstallerStep,
    /// What to install, as JSON
    #[arg(long, env = "LEASEGATE_ORDER", value_parser = parse_spec)]
    order: ChartSpec,
    /// The DaemonSet's name, which begins those of its Leases
    #[arg(long, value_name = "NAME")]
    rollout: String,
    /// The hash of the pod's template
    #[arg(long, env = "LEASEGATE_REVISION")]
    revision: String,
    /// The hash of the image and the order
    #[arg(long, value_name = "HASH")]
    release: String,
    /// Install only on a node that has nothing, and only while that release is not known to work
    #[arg(long, value_name = "ROLLOUT/RELEASE")]
    fallback_for: Option<String>,
    #[arg(long, env = "LEASEGATE_NODE", value_name = "NAME")]
    node: String,
    #[arg(long, env = "LEASEGATE_HOST_IP", value_name = "IP")]
    host_ip: IpAddr,
    /// How many nodes may be changed at once
    #[arg(long)]
    turns: NonZeroUsize,
    /// How many nodes may fail once one has succeeded
    #[arg(long)]
    max_failed: usize,
    /// How long a silent node keeps its turn
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(6..=86_400))]
    turn_timeout: u32,
    /// The `--timeout` of each install
    #[arg(long, value_name = "SECONDS")]
    install_timeout: u32,
    /// Where to tell the kubelet whether the node is protected
    #[arg(long, value_name = "ADDR")]
    probe_listen: Option<SocketAddr>,
}

/// In their order.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum InstallerStep {
    Inspect,
    Wait,
    Change,
    Stay,
}

/// Carry out the task that an installer's pod has left on this host
#[derive(clap::Args)]
pub struct JobArgs {}

pub async fn run(args: InstallerArgs) -> anyhow::Result<ExitCode> {
    let mut stop = StopSignal::listen()?;
    // A step that was stopped must not let the next begin.
    let when_stopped = if args.step == InstallerStep::Stay { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    tokio::select! { done = step(args) => done.map(|()| ExitCode::SUCCESS), () = stop.requested() => Ok(when_stopped) }
}

async fn step(args: InstallerArgs) -> anyhow::Result<()> {
    if args.step == InstallerStep::Stay {
        let progress = NodeProgress::load(Path::new(SHARED))?;
        let readiness =
            Readiness { progress, clients: args.order.clients.into(), path: format!("/ready/{}", args.rollout) };
        readiness.serve(args.probe_listen).await;
        return Ok(());
    }
    // The image has no systemctl, so a step may move into the host's files. It keeps these by their descriptors.
    let open = |dir| File::open(dir).context("this runs only in the chart's pod");
    let kept = [open(SERVICE_ACCOUNT_DIR)?, open(SHARED)?];
    let [service_account, shared] =
        kept.each_ref().map(|dir| PathBuf::from(format!("/proc/self/fd/{}", dir.as_raw_fd())));
    let connect = async |facts: &TurnFacts| {
        let servers = facts.server.iter().flat_map(|server| server.parse()).collect();
        let client = client::connect_with(Source::InCluster { dir: service_account.clone() }, servers).await?;
        Ok(Turns {
            leases: kube::Api::namespaced(client, NAMESPACE),
            rollout: args.rollout.clone(),
            revision: args.revision.clone(),
            release: args.release.clone(),
            node: args.node.clone(),
            is_control_plane: facts.is_control_plane,
            count: args.turns.get(),
            max_failed: args.max_failed,
            timeout: Duration::from_secs(args.turn_timeout.into()),
        })
    };
    let task = InstallerTask {
        spec: args.order.clone(),
        rollout: args.rollout.clone(),
        revision: args.revision.clone(),
        host_ip: args.host_ip,
        timeout: Duration::from_secs(args.install_timeout.into()),
    };
    let fallback_for = args.fallback_for.as_ref().and_then(|text| text.split_once('/'));
    let fallback_for = fallback_for.map(|(rollout, release)| (rollout.into(), release.into()));
    let installer = Installer { task, fallback_for, connect };
    if args.step == InstallerStep::Wait {
        return match NodeProgress::load(&shared)? {
            NodeProgress::NeedsChange(facts) => installer.wait(&facts).await,
            _ => Ok(()),
        };
    }
    let entered = std::os::unix::fs::chroot(HOST_ROOT).and_then(|()| std::env::set_current_dir("/"));
    entered.with_context(|| format!("cannot enter {HOST_ROOT}"))?;
    let host = Host::new(None)?;
    let progress = match args.step {
        InstallerStep::Inspect => installer.inspect(&host).await?,
        _ => installer.change(&host, NodeProgress::load(&shared)?).await?,
    };
    progress.store(&shared)
}

pub async fn run_job(JobArgs {}: JobArgs) -> anyhow::Result<ExitCode> {
    job::run(&Host::new(None)?).await.map(|()| ExitCode::SUCCESS)
}

fn parse_spec(text: &str) -> serde_json::Result<ChartSpec> {
    serde_json::from_str(text)
}
