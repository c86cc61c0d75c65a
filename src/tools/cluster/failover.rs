//! A client that waits when it is told to, and turns to another API server when its own does not answer.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::{Method, Request, Response, StatusCode, header};
use kube::client::Body;
use kube::client::retry::RetryPolicy;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, ServiceBuilder};

use super::access::{ClusterAccess, ServerRole};
use super::servers;
use crate::k8s::objects::explain;
use crate::k8s::resolve::HostPort;

/// A read that has had no answer for this long is also sent to the next server.
const HEDGE_DELAY: Duration = Duration::from_millis(1500);
/// An API server's own limit.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(30);
/// As in client-go.
const RETRIES: u32 = 10;

/// The one that answered last comes first.
type RankedServers = Mutex<VecDeque<(HostPort, kube::Client)>>;

pub fn connect(access: ClusterAccess) -> Result<kube::Client> {
    let entry = access.entry();
    let client = access.client(&entry, ServerRole::Entry, false)?;
    let servers = Arc::new(RankedServers::new([(entry, client)].into()));
    if access.verifies {
        tokio::spawn(discover(access, Arc::downgrade(&servers)));
    }
    let policy = RetryPolicy::new(Duration::from_millis(100), Duration::from_secs(2), RETRIES, true)?;
    let service = ServiceBuilder::new().retry(policy).service_fn(move |request| send(servers.clone(), request));
    Ok(kube::Client::new(service, "default"))
}

async fn discover(access: ClusterAccess, servers: Weak<RankedServers>) {
    while let Some(servers) = servers.upgrade() {
        let asked = servers.clone();
        let client = kube::Client::new(tower::service_fn(move |request| send(asked.clone(), request)), "default");
        let listed = servers::listed(&client.into()).await.unwrap_or_default();
        for address in listed.into_iter().map(HostPort::from) {
            let mut servers = servers.lock();
            if servers.iter().all(|(known, _)| *known != address) {
                servers.extend(access.client(&address, ServerRole::ApiServer, false).map(|client| (address, client)));
            }
        }
        drop(servers);
        sleep(DISCOVERY_INTERVAL).await;
    }
}

async fn send(servers: Arc<RankedServers>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await?;
    let is_read = head.method == Method::GET && !head.headers.contains_key(header::UPGRADE);
    let mut deadline = Instant::now() + ANSWER_TIMEOUT;
    let mut tried = Vec::new();
    let mut attempts = FuturesUnordered::new();
    let mut first_failure = None;
    while Instant::now() < deadline {
        let next = servers.lock().iter().find(|(address, _)| !tried.contains(address)).cloned();
        if let Some((address, client)) = next.filter(|_| is_read || tried.is_empty()) {
            tried.push(address.clone());
            let request = Request::from_parts(head.clone(), body.clone().into());
            attempts.push(async move { (address, client.send(request).await) });
        }
        let Ok(ended) = timeout(HEDGE_DELAY, attempts.next()).await else { continue };
        let Some((address, answer)) = ended else { break };
        // Credentials that a gateway takes may mean nothing to the servers behind it.
        let is_first = tried.first() == Some(&address);
        let is_refusal =
            |status: StatusCode| status.is_server_error() || (!is_first && matches!(status.as_u16(), 401 | 403));
        match answer {
            Ok(response) if !is_refusal(response.status()) => {
                servers.lock().make_contiguous().sort_by_key(|(known, _)| *known != address);
                return Ok(response);
            }
            failure if is_first => {
                first_failure = Some(failure.map_err(|error| format!("{address}: {:#}", explain(error)).into()));
                // The other addresses may be out of reach from here, and must not hold up the news for long.
                deadline = deadline.min(Instant::now() + HEDGE_DELAY * servers.lock().len() as u32);
            }
            _ => {}
        }
    }
    first_failure.unwrap_or_else(|| Err(format!("no API server answered in {} s", ANSWER_TIMEOUT.as_secs()).into()))
}
