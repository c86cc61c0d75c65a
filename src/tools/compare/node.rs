//! The two heartbeats of one node: as its proxy's client would connect directly, and through that proxy.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use super::heartbeat::{Heartbeat, Writes};
use crate::base::staging::Stage;
use crate::k8s::credentials::{Credentials, Source};
use crate::policy::classify::LeaseName;
use crate::telemetry::control;
use crate::telemetry::status::Status;

const DRILL_POLL: Duration = Duration::from_millis(250);

/// Each `None` is taken from the running proxy.
#[derive(Default)]
pub struct NodeOptions {
    pub kubeconfig: Option<PathBuf>,
    pub cert_dir: Option<PathBuf>,
    pub lease: Option<LeaseName>,
}

/// Direct first. Neither has connected yet.
pub async fn heartbeats(
    dir: &Path,
    status: &Status,
    options: NodeOptions,
) -> anyhow::Result<([Heartbeat; 2], LeaseName)> {
    let cert_dir = options.cert_dir.or(status.cert_dir.clone());
    let source = |path| Source::Kubeconfig { path, cert_dir: cert_dir.clone(), root: None };
    let own = options.kubeconfig.or(status.kubeconfig.clone()).map_or_else(Source::in_cluster, source);
    let credentials = Credentials::load(&own).await?;
    if let Some(problem) = &credentials.problem {
        anyhow::bail!("cannot act as the proxy's client: {problem}");
    }
    let proxied = source(dir.join("kubeconfig"));
    Credentials::load(&proxied).await?;

    let renewed =
        status.last_renewal.clone().map(|renewal| LeaseName { namespace: renewal.namespace, name: renewal.name });
    let nodes = credentials.node.clone().map(|name| LeaseName { namespace: "kube-node-lease".into(), name });
    let lease = options.lease.or(renewed).or(nodes);
    let lease =
        lease.context("the proxy's client has renewed no Lease yet; wait for that, or give `compare` a --lease")?;
    Ok(([own, proxied].map(|source| Heartbeat::new(source, lease.clone(), Writes::DryRun)), lease))
}

/// Connects both. If one side is refused, the comparison shows it. If both are, the credentials or the Lease are wrong.
pub async fn prepare([direct, proxied]: &mut [Heartbeat; 2]) -> anyhow::Result<()> {
    match tokio::join!(direct.prepare(), proxied.prepare()) {
        (Err(error), Err(_)) => Err(error),
        _ => Ok(()),
    }
}

/// Stages on `stage` whatever a drill stages for the proxy in `dir`, so that both sides meet it.
pub async fn follow_drills(dir: &Path, stage: &Stage, on_drill: impl Fn()) -> Infallible {
    let mut staged = None;
    loop {
        let drill = control::status(dir).await.ok().and_then(|status| status.drill).filter(|drill| drill.running);
        match drill {
            Some(drill) if staged.is_none() => {
                staged = Some(stage.begin(drill.backend, drill.fault));
                on_drill();
            }
            Some(_) => {}
            None => staged = None,
        }
        tokio::time::sleep(DRILL_POLL).await;
    }
}
