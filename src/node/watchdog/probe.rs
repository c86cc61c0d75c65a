//! Probes the proxy as its client would call it: with the client's key, and trusting what the client trusts.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::machine::{ObservedProxy, ProxyFault, ProxyHealth, ProxyProcess};
use super::state::WatchdogState;
use crate::base::probe_socket::{self, ProbeAnswer};
use crate::k8s::credentials::{Credentials, serving};
use crate::k8s::direct::Direct;
use crate::node::client::Client;
use crate::node::setup::Setup;

const INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// A connection is replaced after this many probes, since only a new one tests the handshake.
const PROBES_PER_CONNECTION: usize = 20;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Between test requests through a proxy that reports trouble, which in an outage is every proxy of the fleet.
const TEST_REQUEST_INTERVAL: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 1 << 20;

/// Probes the proxy for ever. The state machine detects a hang when the count of answers stops growing.
pub async fn probe_proxy(shared: Arc<WatchdogState>) {
    let mut last_fault = None;
    loop {
        let Some((stream, pid)) = probe_socket::connect(shared.setup.load().listen).await else {
            shared.probes.lock().proxy = ObservedProxy::Absent;
            sleep(INTERVAL).await;
            continue;
        };
        let pid = pid.as_raw_pid();
        update_process(&shared, pid, |_| {});
        let fault = probe_connection(&shared, stream, pid).await.err().flatten();
        // A crash in mid-handshake looks like a refusal, so a fault counts only when it is seen twice in a row.
        match (std::mem::replace(&mut last_fault, fault.clone()), fault) {
            (Some(_), Some(fault)) => {
                update_process(&shared, pid, |running| {
                    running.answers += 1;
                    running.health = ProxyHealth::Faulty(fault);
                });
                sleep(INTERVAL).await;
            }
            _ => sleep(RETRY_DELAY).await,
        }
    }
}

fn update_process(shared: &WatchdogState, pid: i32, change: impl FnOnce(&mut ProxyProcess)) {
    let proxy = &mut shared.probes.lock().proxy;
    let mut running = match std::mem::take(proxy) {
        ObservedProxy::Running(running) if running.pid == pid => running,
        _ => ProxyProcess { pid, answers: 0, has_port: None, health: ProxyHealth::Untested },
    };
    change(&mut running);
    *proxy = ObservedProxy::Running(running);
}

/// An error with no fault is a connection that broke or went silent.
async fn probe_connection(shared: &WatchdogState, stream: UnixStream, pid: i32) -> Result<(), Option<ProxyFault>> {
    let setup = shared.setup.load_full();
    let credentials = shared.credentials();
    // A plugin gives each of its callers another token, so the proxy could not know ours.
    let identity = credentials.as_deref().filter(|credentials| !credentials.runs_plugin);
    let mut connection = ProbeSocketClient::open(stream, &setup, identity).await.map_err(|error| {
        error
            .downcast_ref::<io::Error>()
            .filter(|error| error.kind() == io::ErrorKind::InvalidData)
            .map(|_| ProxyFault::Untrusted)
    })?;
    for round_trip in 0..PROBES_PER_CONNECTION {
        let answer = match connection.probe(shared).await {
            Ok(answer) => answer,
            // The proxy closes the connection of a key that it does not know, but answers a caller with no key.
            Err(_) if round_trip == 0 && identity.is_some() => {
                let mut anonymous = ProbeSocketClient::connect(&setup, None).await.map_err(|_| None)?;
                anonymous.probe(shared).await.map_err(|_| None)?
            }
            Err(_) => return Err(None),
        };
        update_process(shared, pid, |running| running.has_port = Some(answer.has_port));
        if identity.is_some() && !answer.knows_client {
            return Err(Some(ProxyFault::RefusesClient));
        }
        update_process(shared, pid, |running| {
            running.answers += 1;
            running.health = ProxyHealth::Healthy;
        });
        shared.probes.lock().troubled = answer.troubled;
        if answer.has_port {
            shared.servers.lock().detour = answer.detour.map(|address| (address, Instant::now()));
        }
        sleep(INTERVAL).await;
        if shared.credentials().as_ref().map(Arc::as_ptr) != credentials.as_ref().map(Arc::as_ptr) {
            break;
        }
    }
    Ok(())
}

/// Sends a real request through a proxy that wants the port, or that says it is in trouble.
pub async fn send_test_requests(shared: Arc<WatchdogState>) {
    let mut has_failed = false;
    loop {
        sleep(INTERVAL).await;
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
    let setup = shared.setup.load_full();
    let credentials = shared.credentials()?;
    let lease = |namespace, name: &str| format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}");
    let path = match (setup.client, &credentials.node) {
        (Client::Kubelet, Some(node)) => lease("kube-node-lease", node),
        (Client::Kubelet, None) => "/api".into(),
        (controller, _) => lease("kube-system", &format!("kube-{controller}")),
    };
    let works = |answer: Response<Bytes>| {
        ensure!(matches!(answer.status().as_u16(), 200 | 404), "status {}", answer.status().as_u16());
        Ok(())
    };
    let proxied =
        async { works(ProbeSocketClient::connect(&setup, Some(&credentials)).await?.get(Request::get(&path)).await?) };
    let error = proxied.await.err()?;
    let entry = *shared.servers.lock().entries.first()?;
    let direct = async { works(Direct::open(credentials.clone(), entry).await?.get(&path).await?) };
    timeout(PROBE_TIMEOUT, direct).await.ok()?.ok().map(|()| format!("{error:#}"))
}

/// One connection to the proxy's probe socket.
struct ProbeSocketClient {
    sender: http1::SendRequest<Empty<Bytes>>,
    token: Option<HeaderValue>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl ProbeSocketClient {
    async fn connect(setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        Self::open(probe_socket::connect(setup.listen).await.context("it is not running")?.0, setup, identity).await
    }

    async fn open(stream: UnixStream, setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        let handshake = serving::connector(&setup.serving_ca, identity)?.connect(setup.listen.ip().into(), stream);
        let tls = timeout(PROBE_TIMEOUT, handshake).await.context("no handshake")??;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        let token = match identity {
            Some(identity) => identity.token.header().await?,
            None => None,
        };
        Ok(Self { sender, token, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    async fn probe(&mut self, shared: &WatchdogState) -> Result<ProbeAnswer> {
        let tally = serde_json::to_string(&shared.view.lock().tally)?;
        Ok(serde_json::from_slice(
            self.get(Request::get(probe_socket::PATH).header(probe_socket::TALLY, tally)).await?.body(),
        )?)
    }

    async fn get(&mut self, request: http::request::Builder) -> Result<Response<Bytes>> {
        let agent = concat!("leasegate/", env!("CARGO_PKG_VERSION"));
        let mut request =
            request.header(header::HOST, "leasegate").header(header::USER_AGENT, agent).body(Empty::new())?;
        request.headers_mut().extend(self.token.clone().map(|token| (header::AUTHORIZATION, token)));
        let exchange = async {
            self.sender.ready().await?;
            let (parts, body) = self.sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, LARGEST_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
            Ok(Response::from_parts(parts, body.to_bytes()))
        };
        timeout(PROBE_TIMEOUT, exchange).await.context("no answer")?
    }
}
