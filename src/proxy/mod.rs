//! The serving process: takes callers' requests to the backends, and records what happens in the journal and the
//! metrics.

mod accept;
pub mod account_copy;
mod admission;
mod bypass;
mod caller;
mod control_socket;
mod drill;
mod errors;
mod lease;
mod listener;
mod monitoring;
mod observer;
mod options;
mod relay_port;
mod reload;
mod request;
mod restarts;
mod settings;
mod socket;
mod starvation;
mod state;
pub mod supervisor;
mod tunnel;
mod watchdog_probe;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::lease::Leases;
use self::monitoring::Monitoring;
pub use self::options::{Options, Sockets};
use self::relay_port::RelayPort;
use self::settings::Settings;
use self::state::ProxyState;
use crate::base::disk::offload;
use crate::base::handover::Handover;
use crate::base::staged_network::StagedNetwork;
use crate::base::staging::Stage;
use crate::k8s::credentials::serving::ServingCertificate;
use crate::k8s::credentials::{Acceptor, Reloader, Source};
use crate::k8s::resolve::HostPort;
use crate::telemetry::journal::Journal;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::record::Event;
use crate::upstream::{Backends, StateStore, UpstreamOptions};

/// Callers wait in the socket's backlog this long for the first checks, so that they start on the right backend.
const FIRST_CHECKS_WAIT: Duration = Duration::from_millis(300);
const JOURNAL_CLOSE: Duration = Duration::from_secs(1);

/// A running proxy. Its work is done by the tasks that [`Proxy::start`] spawns.
pub struct Proxy {
    state: Arc<ProxyState>,
}

impl Proxy {
    /// A restarted serving process waits for no disk here: it starts from what was handed over, and reads the files
    /// later.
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
        let stage = Stage::default();
        let observer = observer::new(journal.clone(), metrics.clone(), stage.clone());
        let backends = Backends::start(UpstreamOptions {
            reloader,
            config,
            network: Arc::new(StagedNetwork(stage.clone())),
            configured: options.backends.clone(),
            client_version: options.client_version,
            store: Some(StateStore::open(&options.dir, handover.clone()).await),
            host_files: options.guarded.then(|| options.dir.clone()),
            follows_drains: true,
            observer,
        });
        let state = Arc::new(ProxyState {
            has_port: AtomicBool::new(!options.guarded),
            watchdog_counters: Mutex::default(),
            restarts: options.restarts.into(),
            stage,
            drill: Mutex::default(),
            drill_is_cancelled: AtomicBool::new(false),
            options,
            settings,
            serving,
            admission: Admission::new(backends.budget.clone()),
            backends,
            leases: Leases::new(journal.clone(), metrics.clone()),
            journal,
            metrics,
            started: (Instant::now(), jiff::Timestamp::now()),
            connections: TaskTracker::new(),
            kubeconfig_rewritten: AtomicBool::new(false),
            direct_connection: Mutex::default(),
            hung_files: Mutex::default(),
        });

        let relay = Arc::new(RelayPort::new(state.clone()));
        let monitoring = Arc::new(Monitoring { state: state.clone(), relay: relay.clone() });
        let tasks = &state.backends.tasks;
        if let (Source::InCluster { dir }, Some(copy)) = (&state.options.source, &state.options.export_account) {
            tasks.spawn("copying the service account", account_copy::follow(state.clone(), dir.clone(), copy.clone()));
            tasks.spawn("noticing a bypass", bypass::look_out(state.clone()));
        }
        if is_first {
            reload::write_first_kubeconfigs(&state).await?;
        }
        tasks.spawn("reloading the credentials", reload::follow_credentials(state.clone()));
        tasks.spawn("writing kubeconfigs", reload::follow_kubeconfigs(state.clone(), is_first.then_some(credentials)));
        if let Some(path) = state.options.config.clone() {
            tasks.spawn("reloading the settings", reload::follow_config(state.clone(), path));
        }
        tasks.spawn("the journal", state.journal.clone().watch());
        tasks.spawn("noticing starvation", starvation::record(state.journal.clone()));
        let counted = state.clone();
        tokio::spawn(offload(move || {
            counted.restarts.store(restarts::count(&counted.options.dir, counted.options.restarts), Relaxed);
        }));
        tasks.spawn("keeping the binary cached", crate::base::disk::keep_binary_cached());
        state.backends.settled(FIRST_CHECKS_WAIT).await;
        if let Some(door) = sockets.door {
            door.set_nonblocking(true)?;
            tasks.spawn(
                "the side door",
                listener::accept_probes(state.clone(), tokio::net::UnixListener::from_std(door)?, tls.clone()),
            );
        }
        if let Some((socket, address)) = sockets.relay.zip(state.options.relay_listen) {
            tasks.spawn("the relay", relay.serve(socket, address));
        }
        tasks.spawn("the listener", listener::accept(state.clone(), sockets.callers, tls));
        tasks.spawn("the control socket", control_socket::serve(state.clone(), monitoring.clone()));
        tasks.spawn("logging warnings", monitoring.clone().log_warnings());
        if let Some((socket, address)) = sockets.metrics.zip(state.options.metrics_listen) {
            tasks.spawn("the metrics", monitoring.serve_metrics(socket, address));
        }
        Ok(Arc::new(Self { state }))
    }

    /// Waits until one of its background tasks has ended or panicked, and names it. It must not serve on without it.
    pub async fn broken(&self) -> &'static str {
        self.state.backends.tasks.lost().await
    }

    /// Takes no new connection, ends watches cleanly, and lets running requests finish.
    pub async fn stop(&self) {
        self.state.backends.tasks.stopping.cancel();
        self.state.connections.close();
        let config = self.state.settings.live.load_full();
        _ = timeout(config.shutdown_grace.max(config.watch_min_age), self.state.connections.wait()).await;
        // What is still running is cancelled now, while the journal can still record it.
        self.state.admission.close_all();
        _ = timeout(JOURNAL_CLOSE, self.state.connections.wait()).await;
        _ = timeout(JOURNAL_CLOSE, self.state.leases.idle()).await;
        self.state.journal.write(Event::Stop, Duration::ZERO);
        _ = timeout(JOURNAL_CLOSE, self.state.journal.close()).await;
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.state.kubeconfig()
    }

    pub fn url(&self) -> String {
        self.state.serving.url()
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
        export_account: None,
        restarts: 0,
        handover,
    };
    Proxy::start(options, Sockets { callers, metrics: None, relay: None, door: None }).await
}
