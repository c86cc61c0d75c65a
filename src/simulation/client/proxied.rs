//! The proxy under test. Every call into `Backends` is here. It stands in for the listener, which it leaves out.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::{Request, Response};
use http_body_util::BodyExt;
use jiff::Timestamp;
use tokio::io::{DuplexStream, duplex};
use tokio::time::Instant;
use tower::Service;

use super::rest::{Body, Transport, TransportError};
use crate::base::config::Live;
use crate::base::network::{Io, Network};
use crate::base::splice::{Splice, Traffic};
use crate::health::state::BackendState;
use crate::k8s::budget::Trust;
use crate::k8s::credentials::Reloader;
use crate::k8s::transport::{Head, Payload, Pool};
use crate::policy::classify::{Class, classify};
use crate::simulation::clock::ms;
use crate::simulation::history::LoggedAttempt;
use crate::simulation::net::{NodeKind, address};
use crate::simulation::world::World;
use crate::upstream::routing::{AttemptLog, Call, DispatchMode};
use crate::upstream::{BackendEvent, Backends, UpstreamOptions};

// The same values as in the serving process.
const FIRST_CHECKS_WAIT: Duration = ms(300);
const UNSENT_LIMIT: usize = 16 << 10;

pub struct ProxiedClient {
    world: Arc<World>,
    pub backends: Arc<Backends>,
    /// A stranger's own connections.
    stranger: Option<Pool>,
}

impl ProxiedClient {
    pub async fn start(world: &Arc<World>, reloader: Arc<Reloader>) -> Arc<Self> {
        let observed = world.clone();
        let backends = Backends::start(UpstreamOptions {
            reloader,
            config: Live::default(),
            network: Arc::new(ProxyNetwork(world.clone())),
            configured: Vec::new(),
            client_version: None,
            store: None,
            host_files: None,
            follows_drains: true,
            observer: Box::new(move |backend_event| observe(&observed, backend_event)),
        });
        backends.settled(FIRST_CHECKS_WAIT).await;
        Arc::new(Self { world: world.clone(), backends, stranger: None })
    }

    /// The same proxy, as seen by a caller with no certificate.
    pub fn stranger(&self) -> Arc<Self> {
        let Self { world, backends, .. } = self;
        let stranger = Some(backends.internal.pool.for_stranger(backends.budget.open(Trust::Authenticated)));
        Arc::new(Self { world: world.clone(), backends: backends.clone(), stranger })
    }

    /// A connection to the relay's port.
    pub fn dial_relay(&self) -> DuplexStream {
        let (caller, accepted) = duplex(1 << 20);
        let backends = self.backends.clone();
        tokio::spawn(async move {
            let (server, session) = backends.relayer.connect().await?;
            let traffic = Traffic::default();
            let splice = Splice::new(&traffic);
            tokio::select! { biased; () = splice.carry(accepted, server) => {}, _ = session.ends(&splice) => {} }
            Some(())
        });
        caller
    }

    /// What is wrong with the proxy, given that the control plane is healthy.
    pub fn problems(&self) -> Vec<String> {
        let ranking = self.backends.monitor.snapshot.ranking();
        let works = |server| ranking.iter().any(|backend| backend.address == server && backend.assessment().works);
        let servers = (0..self.world.scenario.round_trips.len()).map(address);
        let missed = servers.filter(|server| !works(*server)).map(|server| format!("{server} is not known to work"));
        missed
            .chain(self.backends.tasks.lost().now_or_never().map(|task| format!("the task for {task} has ended")))
            .collect()
    }

    async fn handle(&self, id: usize, request: Request<Bytes>) -> Result<Response<Body>, TransportError> {
        let recorder = AttemptRecorder { world: &self.world, id, attempt_log: AttemptLog::default() };
        // While a request crosses the loopback, the proxy takes in what has just happened to its connections.
        tokio::task::yield_now().await;
        let (parts, body) = request.into_parts();
        let kind = classify(&parts.method, &parts.uri, &parts.headers);
        let call = Call {
            pool: self.stranger.as_ref().unwrap_or(&self.backends.internal.pool),
            head: &Head::forwarded(parts, false),
            payload: Payload::Whole(body),
            kind: &kind,
            arrived: Instant::now(),
            mode: DispatchMode::ByClass,
            stranger: self.stranger.is_some(),
            attempt_log: &recorder.attempt_log,
        };
        // The listener answers 429 to a watch that no server took, and a reflector resumes after that.
        let resumes = kind.class == Class::Watch;
        let unanswered = |why| TransportError { why: format!("{why} ({})", recorder.attempt_log.describe()), resumes };
        Ok((&self.backends.router).call(call).await.map_err(unanswered)?.map(stream))
    }
}

struct ProxyNetwork(Arc<World>);

impl Network for ProxyNetwork {
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
        let world = self.0.clone();
        let connect = async move {
            let socket = world.net.connect(NodeKind::Proxied, address).await?;
            socket.limit_unsent(UNSENT_LIMIT);
            Ok(Box::new(socket) as Box<dyn Io>)
        };
        connect.boxed()
    }

    fn is_local(&self, _: IpAddr) -> bool {
        false
    }

    fn wall_clock(&self) -> Timestamp {
        self.0.node_time()
    }
}

impl Transport for ProxiedClient {
    fn send(&self, id: usize, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, TransportError>> {
        self.handle(id, request).boxed()
    }
}

/// Saves the attempt log when it is dropped, as the journal's entry does, so that a cancelled request has one too.
struct AttemptRecorder<'a> {
    world: &'a World,
    id: usize,
    attempt_log: AttemptLog,
}

impl Drop for AttemptRecorder<'_> {
    fn drop(&mut self) {
        let attempts = self.attempt_log.take().into_iter().map(|record| LoggedAttempt {
            backend: record.backend,
            status: record.ended.and_then(|(_, result)| result.ok()),
            won: record.won,
        });
        self.world.history.lock().requests[self.id].attempt_log = Some(attempts.collect());
    }
}

fn stream(body: impl http_body::Body<Data = Bytes, Error: ToString> + Send + 'static) -> Body {
    body.into_data_stream().map_err(|error| TransportError { why: error.to_string(), resumes: false }).boxed()
}

fn observe(world: &World, backend_event: BackendEvent) {
    match backend_event {
        BackendEvent::Changed { now, .. } => {
            world.clock.trace(format_args!("PROXY: {} is {}: {}", now.address, now.state.name(), now.reason));
            if now.state == BackendState::Failed {
                world.history.lock().verdicts.push((world.clock.now(), format!("{} {:?}", now.address, now.cause)));
            }
        }
        BackendEvent::Activated(backend) => {
            world.clock.trace(format_args!("PROXY: new requests go to {backend}"));
            world.history.lock().active = (0..world.cpus.len()).find(|server| address(*server) == backend);
        }
        BackendEvent::BudgetChanged(state) => world.clock.trace(format_args!("PROXY: the budget is {}", state.name())),
        _ => {}
    }
}
