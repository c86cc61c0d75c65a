use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;

use crate::base::signals::StopSignal;
use crate::coordinator::{self, CoordinatorOptions, Lookout, WebhookUrl};
use crate::k8s::credentials::{Reloader, Source};
use crate::policy::injection::SidecarImage;
use crate::upstream::client;

/// Drain an API server on every node when its Node is cordoned
///
/// Serves an admission webhook that publishes a drain in the ConfigMap kube-system/leasegate-drains and holds the
/// cordon for 2 s, so that the proxies have left before a rollout goes on. It never refuses a cordon. It makes and
/// renews its own certificate and registers itself. Any number of replicas may run.
///
/// It also keeps a lookout: it checks each API server's storage and watch cache several times a second, and tells
/// the proxies to check one that fails while another works.
///
/// With --sidecar-image, it adds the sidecar to new pods that have the label leasegate/inject=true, or whose
/// namespace has.
///
/// `kubectl apply -k deploy/coordinator` runs it in the cluster, and lets the nodes read the drains.
#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// Credentials to use in place of the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to serve the webhook, and /healthz, over TLS
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:9443")]
    listen: SocketAddr,
    /// Where to serve /metrics, in plain HTTP
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
    /// Add a sidecar with this image to labelled pods
    #[arg(long, value_name = "IMAGE", value_parser = super::inject::image_name)]
    sidecar_image: Option<String>,
    /// That image is private: leave alone a pod that lacks this among its imagePullSecrets. May be repeated
    #[arg(long, value_name = "NAME", requires = "sidecar_image")]
    sidecar_pull_secret: Vec<String>,
    /// Where the API servers reach it when it runs outside the cluster, such as https://192.0.2.7:9443
    /// [default: the Service kube-system/leasegate-coordinator]
    #[arg(long)]
    url: Option<WebhookUrl>,
    /// How long each serving certificate is valid; it is renewed after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = lifetime)]
    certificate_lifetime: Duration,
    /// Do not check the API servers; each proxy then finds a failure at its own, slower pace
    #[arg(long)]
    no_lookout: bool,
    /// Go on serving for this long after SIGTERM, while a Service drops the pod; a second signal ends the wait
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    shutdown_delay: Duration,
}

pub async fn run(args: CoordinatorArgs) -> anyhow::Result<ExitCode> {
    let mut stop = StopSignal::listen()?;
    let listener = listen(args.listen, "--listen").await?;
    let metrics_listener = match args.metrics_listen {
        Some(address) => Some(listen(address, "--metrics-listen").await?),
        None => None,
    };
    let (client, lookout) = tokio::select! {
        connected = connect(args.kubeconfig, !args.no_lookout) => connected?,
        () = stop.requested() => return Ok(ExitCode::SUCCESS),
    };
    tracing::info!("listening on {}", listener.local_addr()?);
    let stopping = async {
        stop.requested().await;
        if !args.shutdown_delay.is_zero() {
            tracing::info!("stopping in {}", humantime::format_duration(args.shutdown_delay));
            tokio::time::timeout(args.shutdown_delay, stop.requested()).await.ok();
        }
    };
    let options = CoordinatorOptions {
        lookout,
        listener,
        metrics_listener,
        url: args.url,
        certificate_lifetime: args.certificate_lifetime,
        sidecar: args.sidecar_image.map(|name| SidecarImage { name, pull_secrets: args.sidecar_pull_secret }),
    };
    coordinator::run(client, options, stopping).await.map(|()| ExitCode::SUCCESS)
}

async fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; choose another {flag}"))
}

async fn connect(kubeconfig: Option<PathBuf>, with_lookout: bool) -> anyhow::Result<(kube::Client, Option<Lookout>)> {
    let source = kubeconfig.as_ref().map_or_else(Source::in_cluster, Source::file);
    let client = match client::connect(source.clone()).await {
        Err(error) if kubeconfig.is_none() => return Err(error.context("outside a pod, give --kubeconfig and --url")),
        client => client?,
    };
    let lookout = if with_lookout { Some(Lookout::new(client.clone(), Reloader::new(source).await?)) } else { None };
    Ok((client, lookout))
}

fn lifetime(text: &str) -> anyhow::Result<Duration> {
    let lifetime = humantime::parse_duration(text)?;
    let allowed = Duration::from_secs(20)..=Duration::from_secs(3650 * 86_400);
    anyhow::ensure!(allowed.contains(&lifetime), "expected between 20s and 3650d");
    Ok(lifetime)
}
