//! Lease calls over a connection that behaves as a kubelet's does, so that it suffers what a kubelet would.
//!
//! That is: one connection, with a watch held open on it; 10 s for a call; and after a failed call, a new connection
//! only if the old one is broken or idle. [`ApiClient`]'s connection brings client-go's pings.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures_util::TryFutureExt;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::measurement::Measurement;
use super::side::ComparedSide;
use crate::base::staged_network::StagedNetwork;
use crate::base::staging::Stage;
use crate::k8s::client::{ApiClient, ApiError, status_message, within};
use crate::k8s::credentials::{Credentials, Source};
use crate::k8s::direct::Direct;
use crate::k8s::resolve;
use crate::policy::classify::LeaseName;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// As in Go, each of a name's addresses gets a share of the time, and no less than this.
const MIN_DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const REWATCH_PAUSE: Duration = Duration::from_secs(1);
const MAX_LEASE_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    DryRun,
    /// For simulated servers only.
    Real,
}

pub struct Heartbeat {
    source: Source,
    lease: LeaseName,
    writes: Writes,
    /// Where a drill stages its fault for this side.
    pub stage: Stage,
    /// Takes the first connection, in place of whichever server the kubeconfig's address leads to.
    pub first_server: Option<SocketAddr>,
    connection: Option<KubeletConnection>,
    /// The Lease as last read. Without it, the next call is a GET.
    cached: Option<Value>,
}

struct KubeletConnection {
    client: ApiClient,
    watching: Arc<AtomicBool>,
    _watch: AbortOnDropHandle<()>,
}

/// One call. Times are seconds from the start of the measurement.
#[derive(Serialize, Deserialize)]
pub struct HeartbeatCall {
    pub side: ComparedSide,
    pub began: f64,
    pub ended: f64,
    pub error: Option<String>,
}

/// Runs the direct and the proxied heartbeat into `measurement`, until it is dropped.
pub async fn interleave(
    measurement: &RefCell<Measurement>,
    heartbeats: [Heartbeat; 2],
    period: Duration,
) -> Infallible {
    let names = heartbeats.each_ref().map(|heartbeat| heartbeat.lease.name.clone());
    let start = measurement.borrow().now();
    for side in ComparedSide::BOTH {
        measurement.borrow_mut().tally(side).renew(&names[side as usize], start);
    }
    let record = |call: HeartbeatCall| call.add_to(&mut measurement.borrow_mut(), &names[call.side as usize]);
    run_both(heartbeats, period, || measurement.borrow().now(), record).await
}

/// Runs them half a period apart, until it is dropped.
pub async fn run_both(
    [direct, proxied]: [Heartbeat; 2],
    period: Duration,
    clock: impl Fn() -> f64,
    record: impl Fn(HeartbeatCall),
) -> Infallible {
    let run = async |mut heartbeat: Heartbeat, side, first| {
        let mut ticks = interval_at(first, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            let began = clock();
            let error = heartbeat.call().await.err().map(|error| format!("{error:#}"));
            record(HeartbeatCall { side, began, ended: clock(), error });
        }
    };
    let now = Instant::now();
    tokio::select! {
        never = run(direct, ComparedSide::Direct, now) => never,
        never = run(proxied, ComparedSide::Proxied, now + period / 2) => never,
    }
}

impl HeartbeatCall {
    pub fn add_to(&self, measurement: &mut Measurement, name: &str) {
        let tally = measurement.tally(self.side);
        match &self.error {
            None => {
                tally.sample(self.began, self.ended - self.began);
                tally.renew(name, self.ended);
            }
            Some(error) => tally.fail(self.began, self.ended - self.began, 1, error.clone()),
        }
    }
}

impl Heartbeat {
    pub fn new(source: Source, lease: LeaseName, writes: Writes) -> Self {
        Self { source, lease, writes, stage: Stage::default(), first_server: None, connection: None, cached: None }
    }

    /// Connects, so that the first sample has no handshake in it. An outage is for the measurement to show; only
    /// a refusal that no amount of waiting would mend is an error.
    pub async fn prepare(&mut self) -> anyhow::Result<()> {
        let Ok(reply) = within(MIN_DIAL_TIMEOUT, self.exchange()).await else { return Ok(()) };
        let LeaseName { namespace, name } = &self.lease;
        anyhow::ensure!(
            !matches!(reply.status().as_u16(), 401 | 403 | 404),
            "cannot read the Lease {namespace}/{name}: {}; check the credentials, or name another with --lease",
            refusal(&reply)
        );
        Ok(())
    }

    async fn call(&mut self) -> anyhow::Result<()> {
        let result = within(CALL_TIMEOUT, self.exchange()).await.and_then(|reply| self.accept(&reply));
        if result.is_err() {
            self.connection.take_if(|connection| !connection.watching.load(Ordering::Relaxed));
        }
        result
    }

    fn accept(&mut self, reply: &Response<Bytes>) -> anyhow::Result<()> {
        match reply.status() {
            // The real client has renewed since our read. Only storage can say so, so the path to it works.
            StatusCode::CONFLICT => self.cached = None,
            // A dry run's answer may carry a resourceVersion that was never stored.
            StatusCode::OK if self.cached.is_some() && self.writes == Writes::DryRun => {}
            StatusCode::OK => {
                let lease = serde_json::from_slice(reply.body()).ok().filter(|lease: &Value| lease["spec"].is_object());
                self.cached = Some(lease.context("the answer is no Lease")?);
            }
            status => {
                // The certificate may have been rotated, and a kubelet would then reconnect.
                if status == StatusCode::UNAUTHORIZED {
                    self.connection = None;
                }
                anyhow::bail!(refusal(reply));
            }
        }
        Ok(())
    }

    /// A connection that turns out to be broken, or to have had GOAWAY, costs a kubelet only an immediate second try.
    async fn exchange(&mut self) -> anyhow::Result<Response<Bytes>> {
        if let Some(connection) = &self.connection {
            match self.send(&connection.client).await {
                Ok(reply) => return Ok(reply),
                Err(_) => self.connection = None,
            }
        }
        let opened = KubeletConnection::open(&self.source, &self.stage, self.first_server.take()).await?;
        let client = self.connection.insert(opened).client.clone();
        Ok(self.send(&client).await?)
    }

    async fn send(&self, client: &ApiClient) -> Result<Response<Bytes>, ApiError> {
        let LeaseName { namespace, name } = &self.lease;
        let mut uri = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}?timeout=10s");
        let (method, body) = match (self.cached.clone(), self.writes) {
            (None, _) => (Method::GET, String::new()),
            (Some(lease), Writes::DryRun) => {
                uri.push_str("&dryRun=All");
                (Method::PUT, lease.to_string())
            }
            (Some(mut lease), Writes::Real) => {
                lease["spec"]["renewTime"] = format!("{:.6}", jiff::Timestamp::now()).into();
                (Method::PUT, lease.to_string())
            }
        };
        let head = Request::builder().method(method).uri(uri).header("accept", "application/json");
        client.send(head.header("content-type", "application/json"), body.into()).await
    }
}

impl KubeletConnection {
    async fn open(source: &Source, stage: &Stage, server: Option<SocketAddr>) -> anyhow::Result<Self> {
        let credentials = Credentials::load(source).await?;
        let addresses = match server {
            Some(server) => vec![server],
            None => resolve::lookup(&credentials.server.host, credentials.server.port).await?,
        };
        let share = (CALL_TIMEOUT / addresses.len().max(1) as u32).max(MIN_DIAL_TIMEOUT);
        let mut last_error = anyhow::anyhow!("{} has no address", credentials.server.host);
        for address in addresses {
            let open = Direct::open_on(Arc::new(StagedNetwork(stage.clone())), credentials.clone(), address);
            last_error = match within(share, open.err_into()).await {
                Ok(direct) => {
                    let client = ApiClient::from(direct).with_body_limit(MAX_LEASE_BYTES);
                    let watching = Arc::new(AtomicBool::new(true));
                    let watch = tokio::spawn(hold_watch(client.clone(), credentials.node.clone(), watching.clone()));
                    return Ok(Self { client, watching, _watch: AbortOnDropHandle::new(watch) });
                }
                Err(ApiError::TimedOut(_)) => anyhow::anyhow!("{address}: no connection in {} s", share.as_secs()),
                Err(error) => anyhow::anyhow!("{address}: {error}"),
            };
        }
        Err(last_error)
    }
}

/// A node watches itself. Anyone else watches the `kubernetes` Service, as most control-plane users may.
async fn hold_watch(client: ApiClient, node: Option<String>, watching: Arc<AtomicBool>) {
    let (collection, name) = node.as_deref().map_or(("services", "kubernetes"), |node| ("nodes", node));
    let query = [("watch", "true"), ("resourceVersion", "0"), ("fieldSelector", &format!("metadata.name={name}"))];
    let uri = format!(
        "/api/v1/{collection}?{}",
        form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish()
    );
    loop {
        watching.store(true, Ordering::Relaxed);
        let mut pause = REWATCH_PAUSE;
        if let Ok(reply) = client.stream(&uri).await {
            if !reply.status().is_success() {
                pause *= 30;
            }
            let mut events = std::pin::pin!(reply.into_body());
            while let Some(Ok(_)) = events.frame().await {}
        }
        watching.store(false, Ordering::Relaxed);
        sleep(pause).await;
    }
}

fn refusal(reply: &Response<Bytes>) -> String {
    let message = status_message(reply.body()).map(|text| format!(" ({})", String::from_iter(text.chars().take(300))));
    format!("{}{}", reply.status(), message.unwrap_or_default())
}
