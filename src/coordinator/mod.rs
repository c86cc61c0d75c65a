//! Drains an API server on every node when its Node is cordoned, and keeps a [`lookout`] for those that fail.
//!
//! Replicas need no leader: each write names the version that it replaces, and all of them want the same result.

mod cordons;
mod identity;
pub mod lookout;
pub mod publish;
mod reconciler;
mod registration;
mod webhook;

use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

pub use lookout::Lookout;
pub use registration::WebhookUrl;

const ROUND_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const ROUND_TIMEOUT: Duration = Duration::from_secs(20);
const RBAC_HINT: &str = "`kubectl apply -k deploy/coordinator` grants what is needed";

/// Runs until `stop`. Trouble with the cluster is logged and retried, never fatal.
pub async fn run(
    client: kube::Client,
    lookout: Option<Lookout>,
    listener: TcpListener,
    url: Option<WebhookUrl>,
    certificate_lifetime: Duration,
    stop: impl Future<Output = ()>,
) {
    let (credentials, current_credentials) = watch::channel(None);
    let webhook = webhook::Webhook::new(client.clone(), current_credentials);
    let reconciler = reconciler::Reconciler::new(client.clone());
    let never = Notify::new();
    // Several rounds fit between the steps of a renewal, which are a sixth of a lifetime apart.
    let renewal_round = ROUND_INTERVAL.min(certificate_lifetime / 24);
    let register = async || registration::refresh(&client, url.as_ref(), certificate_lifetime, &credentials).await;
    let reconcile = async || reconciler.reconcile().await;
    tokio::select! {
        () = webhook.serve(listener, stop) => {}
        () = repeat("register the webhook", renewal_round, &never, register) => {}
        () = repeat("reconcile the drains", ROUND_INTERVAL, &reconciler.changed, reconcile) => {}
        () = reconciler.watch() => {}
        () = run_lookout(lookout) => {}
    }
}

async fn run_lookout(lookout: Option<Lookout>) {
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
