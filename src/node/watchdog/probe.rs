//! Tries the proxy as its client would: with the client's key, and trusting what the client trusts.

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

use super::machine::{Fault, Health, Proxy, Running};
use super::state::Board;
use crate::base::probe_socket::{self, ProbeAnswer};
use crate::k8s::credentials::{Credentials, serving};
use crate::k8s::direct::Direct;
use crate::node::client::Client;
use crate::node::setup::Setup;

const INTERVAL: Duration = Duration::from_millis(500);
const AFTER_AN_ERROR: Duration = Duration::from_millis(100);
/// A connection is kept for this many questions, since only a new one tries the handshake.
const QUESTIONS: usize = 20;
const PATIENCE: Duration = Duration::from_secs(5);
/// Between trials of a proxy that is in trouble, which in an outage is every proxy of the fleet.
const BETWEEN_TRIALS: Duration = Duration::from_secs(5);
const LARGEST_ANSWER: usize = 1 << 20;

/// Asks at the side door, for ever. The judge tells silence from the answers that do not come.
pub async fn follow_proxy(board: Arc<Board>) {
    let mut suspicion = None;
    loop {
        let Some((stream, pid)) = probe_socket::connect(board.setup.load().listen).await else {
            board.sighting.lock().proxy = Proxy::Absent;
            sleep(INTERVAL).await;
            continue;
        };
        let pid = pid.as_raw_pid();
        note(&board, pid, |_| {});
        let fault = converse(&board, stream, pid).await.err().flatten();
        // A crash in mid-handshake looks like a refusal, but not twice.
        match (std::mem::replace(&mut suspicion, fault.clone()), fault) {
            (Some(_), Some(fault)) => {
                note(&board, pid, |running| {
                    (running.answers, running.health) = (running.answers + 1, Health::Faulty(fault))
                });
                sleep(INTERVAL).await;
            }
            _ => sleep(AFTER_AN_ERROR).await,
        }
    }
}

fn note(board: &Board, pid: i32, change: impl FnOnce(&mut Running)) {
    let proxy = &mut board.sighting.lock().proxy;
    let mut running = match std::mem::take(proxy) {
        Proxy::Running(running) if running.pid == pid => running,
        _ => Running { pid, answers: 0, has_port: None, health: Health::Unproven },
    };
    change(&mut running);
    *proxy = Proxy::Running(running);
}

/// An error with no fault is a connection that broke or went silent.
async fn converse(board: &Board, stream: UnixStream, pid: i32) -> Result<(), Option<Fault>> {
    let setup = board.setup.load_full();
    let credentials = board.credentials();
    // A plugin gives each of its callers another token, so the proxy could not know ours.
    let identity = credentials.as_deref().filter(|it| !it.runs_plugin);
    let mut visit = Visit::open(stream, &setup, identity).await.map_err(|error| {
        error.downcast_ref::<io::Error>().filter(|it| it.kind() == io::ErrorKind::InvalidData).map(|_| Fault::Untrusted)
    })?;
    for question in 0..QUESTIONS {
        let answer = match visit.ask(board).await {
            Ok(answer) => answer,
            // It closes the connection of a key that it does not know, and answers a caller with none.
            Err(_) if question == 0 && identity.is_some() => {
                Visit::knock(&setup, None).await.map_err(|_| None)?.ask(board).await.map_err(|_| None)?
            }
            Err(_) => return Err(None),
        };
        note(board, pid, |running| running.has_port = Some(answer.has_port));
        if identity.is_some() && !answer.knows_client {
            return Err(Some(Fault::RefusesClient));
        }
        note(board, pid, |running| (running.answers, running.health) = (running.answers + 1, Health::Sound));
        board.sighting.lock().troubled = answer.troubled;
        if answer.has_port {
            board.servers.lock().detour = answer.detour.map(|address| (address, Instant::now()));
        }
        sleep(INTERVAL).await;
        if board.credentials().as_ref().map(Arc::as_ptr) != credentials.as_ref().map(Arc::as_ptr) {
            break;
        }
    }
    Ok(())
}

/// Sends a real request through a proxy that wants the port, or that says it is in trouble.
pub async fn try_requests(board: Arc<Board>) {
    let mut has_failed = false;
    loop {
        sleep(INTERVAL).await;
        let Some(pid) = needs_trial(&board) else {
            has_failed = false;
            continue;
        };
        let failure = worse_than_direct(&board).await;
        // An outage may have ended between the two requests, but not twice.
        let had_failed = std::mem::replace(&mut has_failed, failure.is_some());
        if failure.is_none() || had_failed {
            let health = failure.map_or(Health::Sound, |error| Health::Faulty(Fault::WorseThanDirect(error)));
            board.sighting.lock().tried = Some((pid, health));
            sleep(BETWEEN_TRIALS).await;
        }
    }
}

fn needs_trial(board: &Board) -> Option<i32> {
    let sighting = board.sighting.lock();
    let (Proxy::Running(at_door), Proxy::Running(tried)) = (&sighting.proxy, sighting.proxy()) else { return None };
    (at_door.health == Health::Sound && (sighting.troubled || tried.health != Health::Sound)).then_some(tried.pid)
}

/// The error of a read that fails through the proxy and works directly. When both fail, the proxy is not at fault.
async fn worse_than_direct(board: &Board) -> Option<String> {
    let setup = board.setup.load_full();
    let credentials = board.credentials()?;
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
    let proxied = async { works(Visit::knock(&setup, Some(&credentials)).await?.get(Request::get(&path)).await?) };
    let error = proxied.await.err()?;
    let entry = *board.servers.lock().entries.first()?;
    let direct = async { works(Direct::open(credentials.clone(), entry).await?.get(&path).await?) };
    timeout(PATIENCE, direct).await.ok()?.ok().map(|()| format!("{error:#}"))
}

/// One connection through the side door.
struct Visit {
    sender: http1::SendRequest<Empty<Bytes>>,
    token: Option<HeaderValue>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Visit {
    async fn knock(setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        Self::open(probe_socket::connect(setup.listen).await.context("it is not running")?.0, setup, identity).await
    }

    async fn open(stream: UnixStream, setup: &Setup, identity: Option<&Credentials>) -> Result<Self> {
        let handshake = serving::connector(&setup.serving_ca, identity)?.connect(setup.listen.ip().into(), stream);
        let tls = timeout(PATIENCE, handshake).await.context("no handshake")??;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await?;
        let token = match identity {
            Some(identity) => identity.token.header().await?,
            None => None,
        };
        Ok(Self { sender, token, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    async fn ask(&mut self, board: &Board) -> Result<ProbeAnswer> {
        let tally = serde_json::to_string(&board.view.lock().tally)?;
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
        timeout(PATIENCE, exchange).await.context("no answer")?
    }
}
