//! A `kube::Client` that uses the proxy's discovery, ranking and failover, so that it survives a rollout of the API
//! servers.

use std::sync::Arc;

use anyhow::anyhow;
use futures_util::FutureExt;
use http::{Request, Response};
use tokio::time::Instant;
use tower::Service;

use super::routing::{AttemptLog, Call, DispatchMode, ResponseBody};
use super::{Backends, UpstreamOptions};
use crate::base::config::{Config, Live};
use crate::base::network::System;
use crate::k8s::credentials::{Reloader, Source};
use crate::k8s::resolve::HostPort;
use crate::k8s::transport::{Head, Payload};
use crate::policy::classify::classify;

pub async fn connect(source: Source) -> anyhow::Result<kube::Client> {
    connect_with(source, Vec::new()).await
}

/// `configured` are API servers to try besides that of `source`.
pub async fn connect_with(source: Source, configured: Vec<HostPort>) -> anyhow::Result<kube::Client> {
    let reloader = Reloader::new(source).await?;
    if let Some(problem) = &reloader.current().problem {
        anyhow::bail!("cannot use the credentials: {problem}");
    }
    let backends = Backends::start(UpstreamOptions {
        reloader: reloader.clone(),
        config: Live::default(),
        network: Arc::new(System),
        configured,
        client_version: None,
        store: None,
        host_files: None,
        follows_drains: false,
        observer: Box::new(|_| {}),
    });
    // In a task of its own, so that no request waits for a disk.
    backends.tasks.spawn("reloading the credentials", async move {
        loop {
            tokio::time::sleep(Config::default().reload_interval).await;
            reloader.reload().await;
        }
    });
    let stops = Arc::new(backends.tasks.stopping.clone().drop_guard());
    let service = tower::service_fn(move |request| {
        let backends = backends.clone();
        let _stops = &stops;
        async move { send(&backends, request).await }
    });
    Ok(kube::Client::new(service, "default"))
}

async fn send(backends: &Backends, request: Request<kube::client::Body>) -> anyhow::Result<Response<ResponseBody>> {
    if let Some(task) = backends.tasks.lost().now_or_never() {
        anyhow::bail!("this client's task for {task} has ended; start the program again");
    }
    let (parts, body) = request.into_parts();
    let kind = classify(&parts.method, &parts.uri, &parts.headers);
    let head = Head::own(parts, &backends.reloader.current()).await?;
    let payload = Payload::Whole(body.collect_bytes().await?);
    let attempt_log = AttemptLog::default();
    let call = Call {
        pool: &backends.internal.pool,
        head: &head,
        payload,
        kind: &kind,
        arrived: Instant::now(),
        // These Leases are locks and records, not heartbeats. A hedged write could conflict with its own copy, and
        // the health checks would take it for the client's renewal.
        mode: DispatchMode::Unhedged,
        stranger: false,
        attempt_log: &attempt_log,
    };
    (&backends.router).call(call).await.map_err(|error| anyhow!("{error} ({})", attempt_log.describe()))
}
