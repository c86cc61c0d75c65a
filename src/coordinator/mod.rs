//! Drains an API server on every node when its Node is cordoned, keeps a [`lookout`] for those that fail, and adds the
//! sidecar to labelled pods.
//!
//! Replicas need no leader: each write names the version that it replaces, and all of them want the same result.

mod cordons;
pub mod events;
mod identity;
mod injector;
pub mod lookout;
mod metrics;
mod pod_registration;
pub mod publish;
mod reconciler;
mod registration;
mod webhook;

use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

pub use lookout::Lookout;
pub use registration::WebhookUrl;

use self::injector::Injector;
use self::metrics::CoordinatorMetrics;
use crate::policy::injection::SidecarImage;
use crate::telemetry::admin;

const ROUND_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const ROUND_TIMEOUT: Duration = Duration::from_secs(20);
const METRICS_INTERVAL: Duration = Duration::from_secs(1);
const RBAC_HINT: &str = "`kubectl apply -k deploy/coordinator` grants what is needed";

pub struct CoordinatorOptions {
    pub lookout: Option<Lookout>,
    pub listener: TcpListener,
    pub metrics_listener: Option<TcpListener>,
    pub url: Option<WebhookUrl>,
    pub certificate_lifetime: Duration,
    /// Turns injection on.
    pub sidecar: Option<SidecarImage>,
}

/// Runs until `stop`. Trouble with the cluster is logged and retried, never fatal.
pub async fn run(
    client: kube::Client,
    options: CoordinatorOptions,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let CoordinatorOptions { lookout, listener, metrics_listener, url, certificate_lifetime, sidecar } = options;
    let metrics = CoordinatorMetrics::new()?;
    if let Some(listener) = metrics_listener {
        tokio::spawn(admin::serve(listener, metrics.clone()));
    }
    let injects = sidecar.is_some();
    let injector =
        sidecar.map(|image| Injector { client: client.clone().into(), image, results: metrics.pods.clone() });
    let (credentials, current_credentials) = watch::channel(None);
    let webhook = webhook::Webhook::new(client.clone(), current_credentials, injector, metrics.reviews.clone());
    let reconciler = reconciler::Reconciler::new(client.clone());
    let never = Notify::new();
    // Several rounds fit between the steps of a renewal, which are a sixth of a lifetime apart.
    let renewal_round = ROUND_INTERVAL.min(certificate_lifetime / 24);
    let renew = async || {
        registration::refresh(&client, url.as_ref(), certificate_lifetime, &credentials).await?;
        let current = credentials.borrow().clone().context("there is no certificate yet")?;
        Ok(current.client_config(url.as_ref(), registration::PODS_PATH))
    };
    let register =
        async || if injects { pod_registration::refresh(&client, &renew).await } else { renew().await.map(drop) };
    let reconcile = async || reconciler.reconcile().await;
    let measure = async || {
        let (drains, hosts) = &*reconciler.last.borrow();
        metrics.update(lookout.as_ref().map(Lookout::health).unwrap_or_default(), drains, hosts);
        Ok(())
    };
    tokio::select! {
        () = webhook.serve(listener, stop) => {}
        () = repeat("register the webhook", renewal_round, &never, register) => {}
        () = repeat("reconcile the drains", ROUND_INTERVAL, &reconciler.changed, reconcile) => {}
        () = repeat("update the metrics", METRICS_INTERVAL, &never, measure) => {}
        () = reconciler.watch() => {}
        () = run_lookout(lookout.as_ref()) => {}
    }
    Ok(())
}

async fn run_lookout(lookout: Option<&Lookout>) {
    let Some(lookout) = lookout else { return std::future::pending().await };
    let never = Notify::new();
    tokio::join!(
        repeat("keep a lookout", lookout::ROUND_INTERVAL, &never, async || lookout.refresh().await),
        lookout.watch()
    );
}

/// Runs `round` for ever, and logs each new kind of failure once.
async fn repeat(job: &str, every: Duration, wake: &Notify, round: impl AsyncFn() -> anyhow::Result<()>) {
    let mut reported = None;
    loop {
        let failure = match timeout(ROUND_TIMEOUT, round()).await {
            Ok(Ok(())) => None,
            Ok(Err(error)) => {
                let denied = crate::k8s::objects::is_forbidden(&error);
                let why = crate::base::terminal::plain(&format!("{error:#}"));
                Some(if denied || why.contains("forbidden") { format!("{why}; {RBAC_HINT}") } else { why })
            }
            Err(_) => Some(format!("no API server answered within {ROUND_TIMEOUT:?}")),
        };
        match &failure {
            _ if failure == reported => {}
            Some(why) if why.ends_with(RBAC_HINT) => tracing::warn!("cannot {job}: {why}"),
            Some(why) => tracing::warn!("cannot {job}, and will keep trying: {why}"),
            None => tracing::info!("can {job} again"),
        }
        let pause = if failure.is_some() { RETRY_INTERVAL.min(every) } else { every };
        reported = failure;
        timeout(pause, wake.notified()).await.ok();
    }
}
