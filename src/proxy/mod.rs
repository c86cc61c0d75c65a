//! The serving process: takes callers' requests to the backends, and keeps the evidence.

mod admission;
mod caller;
mod errors;
mod lease;
mod listener;
mod monitoring;
mod observer;
mod relay_port;
mod reload;
mod request;
mod socket;
mod standby;
pub mod supervisor;
mod tunnel;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::lease::Leases;
use self::relay_port::RelayPort;
use self::reload::Settings;
use crate::base::disk::offload;
use crate::base::handover::Handover;
use crate::base::network::System;
use crate::k8s::credentials::serving::{KUBECONFIG, ServingCertificate};
use crate::k8s::credentials::{Acceptor, Reloader, Source};
use crate::k8s::resolve::HostPort;
use crate::policy::skew::Minor;
use crate::telemetry::journal::Journal;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::record::Event;
use crate::telemetry::route::WatchdogCounters;
use crate::upstream::{Backends, Store, UpstreamOptions};

/// Callers wait in the socket's backlog this long for the first checks, so that they start on the right backend.
const SETTLING: Duration = Duration::from_millis(300);
const JOURNAL_CLOSE: Duration = Duration::from_secs(1);

pub struct Options {
    pub source: Source,
    pub dir: PathBuf,
    pub listen: SocketAddr,
    pub metrics_listen: Option<SocketAddr>,
    pub relay_listen: Option<SocketAddr>,
    /// The host's guard stands behind it, and writes the client's kubeconfig.
    pub guarded: bool,
    pub backends: Vec<HostPort>,
    /// Overrides what the client's requests say.
    pub client_version: Option<Minor>,
    pub config: Option<PathBuf>,
    /// A second copy of the client's kubeconfig, for another user to read.
    pub export: Option<PathBuf>,
    pub restarts: u64,
    pub handover: Handover,
}

/// Those of a guarded proxy get their ports only when it is ready, and they are free.
pub struct Sockets {
    pub callers: TcpListener,
    pub metrics: Option<TcpListener>,
    /// Never bound yet: a port that is taken must not keep the client waiting.
    pub relay: Option<TcpListener>,
    pub door: Option<UnixListener>,
}

pub struct Proxy {
    options: Options,
    settings: Settings,
    serving: ServingCertificate,
    backends: Arc<Backends>,
    journal: Journal,
    metrics: Arc<Metrics>,
    admission: Admission,
    leases: Leases,
    relay: RelayPort,
    started: (Instant, jiff::Timestamp),
    /// Callers' connections, which a shutdown waits for.
    connections: TaskTracker,
    /// The kubeconfig that we wrote for the client now names another server.
    kubeconfig_rewritten: AtomicBool,
    has_port: AtomicBool,
    /// What the guard last said, and when.
    tally: Mutex<Option<(Instant, WatchdogCounters)>>,
    /// Those whose disk does not answer.
    hung_files: Mutex<BTreeSet<&'static str>>,
}

impl Proxy {
    /// A successor waits for no disk here: it starts from what was handed over, and looks at the files afterwards.
    pub async fn start(options: Options, sockets: Sockets) -> anyhow::Result<Arc<Self>> {
        let handover = &options.handover;
        let settings = Settings::take_over(&options).await?;
        let config = settings.live.clone();
        let reloader = Reloader::take_over(options.source.clone(), handover.clone()).await?;
        let is_first = options.restarts == 0;
        if options.guarded && is_first {
            reloader.recall_keys(options.dir.clone()).await?;
        }
        let serving = ServingCertificate::take_over(&options.dir, options.listen, reloader.current(), handover).await?;
        let tls = Acceptor::new(reloader.clone(), &serving)?;
        let journal = Journal::open(&options.dir, config.clone(), handover.clone())?;
        let metrics = Arc::new(Metrics::new()?);
        let credentials = reloader.current();
        journal.write(
            Event::Start { version: crate::base::version::RELEASE.into(), client: credentials.client.clone() },
            Duration::ZERO,
        );
        let observer = observer::new(journal.clone(), metrics.clone());
        let backends = Backends::start(UpstreamOptions {
            reloader,
            config,
            network: Arc::new(System),
            configured: options.backends.clone(),
            client_version: options.client_version,
            store: Some(Store::open(&options.dir, handover.clone()).await),
            host_files: options.guarded.then(|| options.dir.clone()),
            follows_drains: true,
            observer,
        });
        let this = Arc::new(Self {
            has_port: AtomicBool::new(!options.guarded),
            tally: Mutex::default(),
            options,
            settings,
            serving,
            admission: Admission::new(backends.budget.clone()),
            backends,
            journal,
            metrics,
            leases: Leases::default(),
            relay: RelayPort::default(),
            started: (Instant::now(), jiff::Timestamp::now()),
            connections: TaskTracker::new(),
            kubeconfig_rewritten: AtomicBool::new(false),
            hung_files: Mutex::default(),
        });

        let tasks = &this.backends.tasks;
        if is_first {
            this.write_first_kubeconfigs().await?;
        }
        tasks.spawn("reloading the credentials", this.clone().follow_credentials());
        tasks.spawn("writing kubeconfigs", this.clone().follow_kubeconfigs(is_first.then_some(credentials)));
        if let Some(path) = this.options.config.clone() {
            tasks.spawn("reloading the settings", this.clone().follow_config(path));
        }
        tasks.spawn("the journal", this.journal.clone().watch());
        tasks.spawn("keeping the binary cached", crate::base::disk::keep_binary_cached());
        this.backends.settled(SETTLING).await;
        if let Some(door) = sockets.door {
            door.set_nonblocking(true)?;
            tasks
                .spawn("the side door", this.clone().keep_door(tokio::net::UnixListener::from_std(door)?, tls.clone()));
        }
        if let Some((socket, address)) = sockets.relay.zip(this.options.relay_listen) {
            tasks.spawn("the relay", this.clone().serve_relay(socket, address));
        }
        tasks.spawn("the listener", this.clone().accept(sockets.callers, tls));
        tasks.spawn("the control socket", this.clone().serve_control());
        tasks.spawn("logging warnings", this.clone().log_warnings());
        if let Some((socket, address)) = sockets.metrics.zip(this.options.metrics_listen) {
            tasks.spawn("the metrics", this.clone().serve_metrics(socket, address));
        }
        Ok(this)
    }

    /// Waits until one of its background tasks has ended or panicked, and names it. It must not serve on without it.
    pub async fn broken(&self) -> &'static str {
        self.backends.tasks.lost().await
    }

    /// Takes no new connection, ends watches cleanly, and lets running requests finish.
    pub async fn stop(&self) {
        self.backends.tasks.stopping.cancel();
        self.connections.close();
        let config = self.settings.live.load_full();
        _ = timeout(config.shutdown_grace.max(config.watch_min_age), self.connections.wait()).await;
        // What is still running is cancelled now, while the journal can still record it.
        self.admission.close_all();
        _ = timeout(JOURNAL_CLOSE, self.connections.wait()).await;
        _ = timeout(JOURNAL_CLOSE, self.leases.idle()).await;
        self.journal.write(Event::Stop, Duration::ZERO);
        _ = timeout(JOURNAL_CLOSE, self.journal.close()).await;
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.options.dir.join(KUBECONFIG)
    }

    pub fn url(&self) -> String {
        self.serving.url()
    }

    /// A client that has a kubeconfig from an earlier start can be served, though the disk is full or read-only.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    async fn write_first_kubeconfigs(self: &Arc<Self>) -> anyhow::Result<()> {
        let Err(error) = self.write_kubeconfigs().await else { return Ok(()) };
        let path = self.kubeconfig();
        if !offload(move || path.is_file()).await {
            return Err(error);
        }
        tracing::warn!("{error:#}");
        Ok(())
    }
}

/// A proxy inside this process, on a free loopback port.
#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn embed(kubeconfig: &Path, dir: &Path, backends: Vec<HostPort>) -> anyhow::Result<Arc<Proxy>> {
    let made = dir.to_owned();
    offload(move || std::fs::create_dir_all(made)).await?;
    let source = Source::file(kubeconfig);
    let handover = Handover::default();
    let callers = TcpListener::bind("127.0.0.1:0")?;
    let options = Options {
        source,
        dir: dir.to_owned(),
        listen: callers.local_addr()?,
        metrics_listen: None,
        relay_listen: None,
        guarded: false,
        backends,
        client_version: None,
        config: None,
        export: None,
        restarts: 0,
        handover,
    };
    Proxy::start(options, Sockets { callers, metrics: None, relay: None, door: None }).await
}
