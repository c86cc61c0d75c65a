//! The serving process: takes callers' requests to the backends, and keeps the evidence.

mod admission;
mod caller;
mod errors;
mod lease;
mod listener;
mod monitoring;
mod observer;
mod ping;
mod reload;
mod request;
mod tunnel;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::task::TaskTracker;

use self::admission::Admission;
use self::lease::Leases;
pub use self::ping::ping;
use self::reload::Settings;
use crate::backends::{Backends, HostPort};
use crate::credentials::serving::{KUBECONFIG, Serving};
use crate::credentials::{Keeper, Source};
use crate::evidence::journal::Journal;
use crate::evidence::metrics::Metrics;
use crate::evidence::record::Event;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Callers wait in the socket's backlog this long for the first checks, so that they start on the right backend.
const SETTLING: Duration = Duration::from_millis(300);
const JOURNAL_CLOSE: Duration = Duration::from_secs(1);

pub struct Options {
    pub source: Source,
    pub dir: PathBuf,
    pub backends: Vec<HostPort>,
    pub config: Option<PathBuf>,
    /// A second copy of the client's kubeconfig, for another user to read.
    pub export: Option<PathBuf>,
    pub restarts: u64,
}

pub struct Sockets {
    pub callers: TcpListener,
    pub metrics: Option<TcpListener>,
}

pub struct Proxy {
    options: Options,
    settings: Settings,
    serving: Serving,
    backends: Arc<Backends>,
    journal: Journal,
    metrics: Arc<Metrics>,
    admission: Admission,
    leases: Leases,
    started: (Instant, jiff::Timestamp),
    /// Callers' connections, which a shutdown waits for.
    connections: TaskTracker,
}

impl Proxy {
    pub async fn start(options: Options, sockets: Sockets) -> anyhow::Result<Arc<Self>> {
        let settings = Settings::load(&options)?;
        let (config, keeper) = (settings.live.clone(), Keeper::new(options.source.clone()).await?);
        let serving = Serving::load_or_make(&options.dir, sockets.callers.local_addr()?)?;
        let tls = crate::credentials::listener_tls(keeper.clone(), &serving)?;
        let (journal, metrics) = (Journal::open(&options.dir, config.clone())?, Arc::new(Metrics::new()?));
        journal
            .write(Event::Start { version: VERSION.into(), client: keeper.current().client.clone() }, Duration::ZERO);
        let observer = observer::new(journal.clone(), metrics.clone());
        let backends = Backends::start(keeper, config, options.backends.clone(), Some(options.dir.clone()), observer);
        let (admission, leases, connections) = Default::default();
        let started = (Instant::now(), jiff::Timestamp::now());
        let this =
            Self { options, settings, serving, backends, journal, metrics, admission, leases, started, connections };
        let this = Arc::new(this);

        // A client that has a kubeconfig from an earlier start can be served, whatever has become of the disk.
        match this.write_kubeconfigs() {
            Err(error) if this.kubeconfig().is_file() || this.options.restarts > 0 => tracing::warn!("{error:#}"),
            written => written?,
        }
        this.backends.settled(SETTLING).await;
        this.spawn(this.clone().accept(into_async(sockets.callers)?, tls.into()));
        this.spawn(this.clone().serve_control());
        this.spawn(this.clone().follow_files());
        if let Some(metrics) = sockets.metrics {
            this.spawn(this.clone().serve_metrics(into_async(metrics)?));
        }
        Ok(this)
    }

    /// Takes no new connection, ends watches cleanly, and lets running requests finish.
    pub async fn stop(&self) {
        self.backends.stopping.cancel();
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

    fn write_kubeconfigs(&self) -> anyhow::Result<()> {
        let credentials = self.backends.keeper.current();
        self.serving.write_kubeconfig(&credentials, &self.kubeconfig(), 0o600)?;
        self.options.export.iter().try_for_each(|path| self.serving.write_kubeconfig(&credentials, path, 0o644))
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.backends.stopping.clone().run_until_cancelled_owned(task));
    }
}

/// A proxy inside this process, on a free loopback port.
pub async fn embed(kubeconfig: &Path, dir: &Path, backends: Vec<HostPort>) -> anyhow::Result<Arc<Proxy>> {
    std::fs::create_dir_all(dir)?;
    let source = Source::file(kubeconfig);
    let options = Options { source, dir: dir.to_owned(), backends, config: None, export: None, restarts: 0 };
    Proxy::start(options, Sockets { callers: TcpListener::bind("127.0.0.1:0")?, metrics: None }).await
}

fn into_async(listener: TcpListener) -> std::io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}
