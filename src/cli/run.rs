use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::limits::raise_descriptor_limit;
use crate::base::config::Config;
use crate::base::port;
use crate::base::signals::StopSignal;
use crate::k8s::credentials::{SERVICE_ACCOUNT_DIR, Source, serving};
use crate::k8s::resolve::HostPort;
use crate::policy::skew::Minor;
use crate::proxy::supervisor::channel::Lifeline;
use crate::proxy::supervisor::{self, claim};
use crate::proxy::{Options, Proxy, Sockets};

/// Run the proxy for one client
///
/// Writes DIR/kubeconfig: the same user, pointed at the proxy. Give that file to the client. The API servers are
/// found through the cluster and remembered in DIR. SIGTERM lets requests finish and ends watches cleanly.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  leasegate run --kubeconfig /etc/kubernetes/kubelet.conf --state-dir /var/lib/leasegate"
)]
pub struct RunArgs {
    /// The client's own kubeconfig. It is never written
    #[arg(long, value_name = "FILE", required_unless_present = "in_cluster", conflicts_with = "in_cluster")]
    pub kubeconfig: Option<PathBuf>,
    /// Serve this pod's service account, as a sidecar
    #[arg(long)]
    pub in_cluster: bool,
    /// Holds the client's new kubeconfig, the journal and the remembered backends
    #[arg(long, value_name = "DIR")]
    pub state_dir: PathBuf,
    /// Where the client connects. Port 0 takes a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7443")]
    pub listen: SocketAddr,
    /// An API server, in addition to those that are discovered. May be repeated
    #[arg(long = "backend", value_name = "HOST:PORT", value_delimiter = ',')]
    pub backends: Vec<HostPort>,
    /// The client's version of Kubernetes, such as 1.34. Older API servers are passed over [default: from the
    /// User-Agent of a kubelet, controller manager or scheduler; otherwise none]
    #[arg(long, value_name = "VERSION")]
    pub client_version: Option<Minor>,
    /// Where to serve /metrics and /livez, in plain HTTP
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<SocketAddr>,
    /// Also pass TCP on from here, unopened, to the best API server: for kube-proxy and the node's other clients
    #[arg(long, value_name = "ADDR")]
    pub relay_listen: Option<SocketAddr>,
    /// Settings in YAML or JSON, applied again whenever they change. `leasegate config` prints the defaults
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The kubelet's certificate directory [default: where the kubeconfig points, else /var/lib/kubelet/pki]
    #[arg(long, value_name = "DIR", conflicts_with = "in_cluster")]
    pub cert_dir: Option<PathBuf>,
    /// With --in-cluster: where the service account is mounted
    #[arg(long, value_name = "DIR", default_value = SERVICE_ACCOUNT_DIR, conflicts_with = "kubeconfig")]
    pub service_account_dir: PathBuf,
    /// With --in-cluster: also write the kubeconfig here, readable by any user. It holds no secret
    #[arg(long, value_name = "FILE", conflicts_with = "kubeconfig")]
    pub export_kubeconfig: Option<PathBuf>,
    #[arg(skip)]
    pub export_account: Option<PathBuf>,
    /// The host's watchdog may hold this proxy's ports, so wait for them. `install` passes this
    #[arg(long, hide = true, requires = "metrics_listen")]
    pub guarded: bool,
    /// Marks the serving process, and counts the restarts before it
    #[arg(long, hide = true)]
    pub serving: Option<u64>,
}

pub async fn run(args: RunArgs) -> anyhow::Result<ExitCode> {
    match args.serving {
        None => supervise(args).await,
        Some(restarts) => serve(args, restarts).await,
    }
}

async fn supervise(args: RunArgs) -> anyhow::Result<ExitCode> {
    let config = args.config.as_deref().map(Config::load).transpose()?.unwrap_or_default().0;
    let own = args.kubeconfig.as_ref().and_then(|path| path.canonicalize().ok());
    ensure!(
        own.is_none() || own != args.state_dir.join(serving::KUBECONFIG).canonicalize().ok(),
        "--kubeconfig names the file that leasegate writes in --state-dir; name the client's own, or another directory"
    );
    raise_descriptor_limit();

    let _lock = claim::directory(&args.state_dir).await?;
    supervisor::supervise(sockets(&args).await?, config.hang_limit).await
}

async fn sockets(args: &RunArgs) -> anyhow::Result<Sockets> {
    let relay = args.relay_listen.map(port::unbound).transpose().context("cannot listen on --relay-listen")?;
    if args.guarded {
        return Ok(Sockets {
            callers: port::unbound(args.listen)?,
            metrics: args.metrics_listen.map(port::unbound).transpose()?,
            relay,
            door: Some(claim::door(args.listen).await?),
        });
    }
    let callers = claim::port(args.listen, "--listen").await?;
    let metrics = match args.metrics_listen {
        Some(address) => Some(claim::port(address, "--metrics-listen").await?),
        None => None,
    };
    Ok(Sockets { callers, metrics, relay, door: None })
}

#[deny(clippy::disallowed_methods, clippy::print_stderr, clippy::print_stdout)]
async fn serve(args: RunArgs, restarts: u64) -> anyhow::Result<ExitCode> {
    let mut stop = StopSignal::listen()?.ignoring_hangup()?;
    let (lifeline, sockets) = Lifeline::attach(args.metrics_listen.is_some(), args.relay_listen.is_some())?;
    let source = match args.kubeconfig {
        Some(path) => {
            Source::Kubeconfig { path, cert_dir: args.cert_dir.map(std::path::absolute).transpose()?, root: None }
        }
        None => Source::InCluster { dir: args.service_account_dir },
    };
    let options = Options {
        source,
        dir: args.state_dir,
        listen: if args.guarded { args.listen } else { sockets.callers.local_addr()? },
        metrics_listen: args.metrics_listen,
        relay_listen: args.relay_listen,
        guarded: args.guarded,
        backends: args.backends,
        client_version: args.client_version,
        config: args.config,
        export: args.export_kubeconfig,
        export_account: args.export_account,
        restarts,
        handover: lifeline.handover.clone(),
    };
    let proxy = tokio::select! {
        started = Proxy::start(options, sockets) => started?,
        () = stop.requested() => return Ok(ExitCode::SUCCESS),
    };
    lifeline.ready();
    tracing::info!("serving on {}; point the client at {}", proxy.url(), proxy.kubeconfig().display());
    tokio::select! {
        () = stop.requested() => {}
        task = proxy.broken() => anyhow::bail!("the task for {task} has ended, so this serving process must be replaced"),
    }
    proxy.stop().await;
    Ok(ExitCode::SUCCESS)
}
