use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;

use crate::backends::client;
use crate::coordinator::{self, Url};
use crate::credentials::Source;
use crate::signals::Stop;

/// Drain an API server on every node when its Node is cordoned
///
/// Serves an admission webhook that publishes a drain in the ConfigMap kube-system/leasegate-drains and holds the
/// cordon for 2 s, so that the proxies have left before a rollout goes on. It never refuses a cordon. It makes and
/// renews its own certificate and registers itself. Any number of replicas may run.
///
/// `kubectl apply -k deploy/coordinator` runs it in the cluster, and lets the nodes read the drains.
#[derive(clap::Args)]
pub struct Args {
    /// Credentials to use in place of the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to serve the webhook, and /healthz, over TLS
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:9443")]
    listen: SocketAddr,
    /// Where the API servers reach it when it runs outside the cluster, such as https://192.0.2.7:9443
    /// [default: the Service kube-system/leasegate-coordinator]
    #[arg(long)]
    url: Option<Url>,
    /// How long each serving certificate is valid; it is renewed after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = lifetime)]
    certificate_lifetime: Duration,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut stop = Stop::listen()?;
    let listener = TcpListener::bind(args.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}; choose another --listen", args.listen))?;
    let client = tokio::select! {
        client = connect(args.kubeconfig) => client?,
        () = stop.requested() => return Ok(ExitCode::SUCCESS),
    };
    tracing::info!("listening on {}", listener.local_addr()?);
    coordinator::run(client, listener, args.url, args.certificate_lifetime, stop.requested()).await;
    Ok(ExitCode::SUCCESS)
}

async fn connect(kubeconfig: Option<PathBuf>) -> anyhow::Result<kube::Client> {
    match kubeconfig {
        Some(path) => client::connect(Source::file(path)).await,
        None => client::connect(Source::in_cluster()).await.context("outside a pod, give --kubeconfig and --url"),
    }
}

fn lifetime(text: &str) -> anyhow::Result<Duration> {
    let lifetime = humantime::parse_duration(text)?;
    let allowed = Duration::from_secs(20)..=Duration::from_secs(3650 * 86_400);
    anyhow::ensure!(allowed.contains(&lifetime), "expected between 20s and 3650d");
    Ok(lifetime)
}
