//! Reads the client's Lease through the proxy, to see whether the proxy works.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use http::{Request, Response};
use tokio::time::error::Elapsed;
use tokio::time::{sleep, timeout};

use super::machine::{ObservedProxy, ProxyFault, ProxyHealth};
use super::state::WatchdogState;
use crate::k8s::client::status_message;
use crate::k8s::credentials::Credentials;
use crate::k8s::direct::Direct;
use crate::node::client::Client;
use crate::node::probe_client::{PROBE_TIMEOUT, ProbeSocketClient};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Between test requests through a proxy that reports trouble, which in an outage is every proxy of the fleet.
const TEST_REQUEST_INTERVAL: Duration = Duration::from_secs(5);

/// Sends a real request through a proxy that wants the port, or that says it is in trouble.
pub async fn send_test_requests(shared: Arc<WatchdogState>) {
    let mut has_failed = false;
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(pid) = needs_test_request(&shared) else {
            has_failed = false;
            continue;
        };
        let failure = worse_than_direct(&shared).await;
        // An outage may have ended between the proxied request and the direct one, so only a second failure counts.
        let had_failed = std::mem::replace(&mut has_failed, failure.is_some());
        if failure.is_none() || had_failed {
            let health =
                failure.map_or(ProxyHealth::Healthy, |error| ProxyHealth::Faulty(ProxyFault::WorseThanDirect(error)));
            shared.probes.lock().test_result = Some((pid, health));
            sleep(TEST_REQUEST_INTERVAL).await;
        }
    }
}

fn needs_test_request(shared: &WatchdogState) -> Option<i32> {
    let probes = shared.probes.lock();
    let (ObservedProxy::Running(probed), ObservedProxy::Running(tested)) = (&probes.proxy, probes.proxy()) else {
        return None;
    };
    (probed.health == ProxyHealth::Healthy && (probes.troubled || tested.health != ProxyHealth::Healthy))
        .then_some(tested.pid)
}

/// The error of a read that fails through the proxy and works directly. When both fail, the proxy is not at fault.
async fn worse_than_direct(shared: &WatchdogState) -> Option<String> {
    let credentials = shared.credentials()?;
    let answer = read_through_proxy(shared, &credentials).await;
    let error = evidence(answer, shared.probes.lock().hears_nobody)?;
    works_directly(shared, PROBE_TIMEOUT).await.then_some(error)
}

/// A slow or full server gives timeouts, 429 and 5xx at random, so those say nothing about the way to it. Such a server
/// still answers pings, which a proxy that `hears_nobody` does not get.
fn evidence(answer: Result<Response<Bytes>>, hears_nobody: bool) -> Option<String> {
    let answer = match answer {
        Err(error) if error.is::<Elapsed>() => return hears_nobody.then(|| "it hears no API server".into()),
        Err(error) => return Some(format!("{error:#}")),
        Ok(answer) => answer,
    };
    let is_proxys_own = status_message(answer.body()).is_some_and(|message| message.starts_with("leasegate: "));
    let counts = match answer.status().as_u16() {
        200 | 404 | 429 => false,
        504 => hears_nobody,
        500.. => is_proxys_own,
        _ => true,
    };
    counts.then(|| format!("status {}", answer.status().as_u16()))
}

/// Whether the kubeconfig's server answers a read of the Lease within `limit`.
pub async fn works_directly(shared: &WatchdogState, limit: Duration) -> bool {
    let entry = shared.servers.lock().entries.first().copied();
    let Some((entry, credentials)) = entry.zip(shared.credentials()) else { return false };
    let path = lease_path(shared.setup.load().client, &credentials);
    let read = async { Direct::open(credentials, entry).await?.get(&path).await };
    matches!(timeout(limit, read).await, Ok(Ok(answer)) if matches!(answer.status().as_u16(), 200 | 404))
}

pub async fn read_through_proxy(shared: &WatchdogState, credentials: &Credentials) -> Result<Response<Bytes>> {
    let setup = shared.setup.load_full();
    let request = Request::get(lease_path(setup.client, credentials));
    ProbeSocketClient::connect(&setup, Some(credentials)).await?.get(request).await
}

pub fn lease_path(client: Client, credentials: &Credentials) -> String {
    let lease = |namespace, name: &str| format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}");
    match (client, &credentials.node) {
        (Client::Kubelet, Some(node)) => lease("kube-node-lease", node),
        (Client::Kubelet, None) => "/api".into(),
        (controller, _) => lease("kube-system", &format!("kube-{controller}")),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_sign_of_a_slow_or_full_server_counts_against_the_proxy() {
        let answer = |code: u16, message: &str| {
            let status = json!({"kind": "Status", "message": message}).to_string();
            Ok(Response::builder().status(code).body(status.into()).unwrap())
        };
        let late = async || timeout(PROBE_TIMEOUT, std::future::pending()).await.context("no answer");
        for (answer, hears_nobody, counts) in [
            (late().await, false, false),
            (answer(429, "too many requests"), false, false),
            (answer(429, "leasegate: busy"), true, false),
            (answer(504, "leasegate: no API server answered in time"), false, false),
            (answer(500, "etcdserver: request timed out"), false, false),
            (answer(503, "shutting down"), false, false),
            (late().await, true, true),
            (answer(503, "leasegate: no API server answered"), false, true),
            (answer(401, "Unauthorized"), false, true),
            (Err(anyhow!("connection closed")), false, true),
        ] {
            let shown = format!("{answer:?}");
            assert_eq!(evidence(answer, hears_nobody).is_some(), counts, "{shown}");
        }
    }
}
