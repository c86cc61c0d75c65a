//! Applies changes to the config file and the credentials while the proxy runs.
//!
//! Each set of files has its own task, since each may be on its own disk, and one that hangs must not stop the others.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Options, Proxy};
use crate::base::config::{Config, Live};
use crate::base::disk::{Stamp, offload};
use crate::base::handover::Handover;
use crate::health::HealthEvent;
use crate::k8s::credentials::{Credentials, keyring};

const NOTE: &str = "settings";
/// A look at a few small files that takes this long is reported.
const HUNG_AFTER: Duration = Duration::from_secs(5);

pub struct Settings {
    pub live: Live,
    pub state: Mutex<State>,
    handover: Handover,
}

#[derive(Default)]
pub struct State {
    /// `None` until this process has read the file.
    stamp: Option<Stamp>,
    pub warnings: Vec<String>,
    pub errors: u64,
}

impl Settings {
    /// A predecessor's settings if there are any, and otherwise the file's.
    pub async fn take_over(options: &Options) -> anyhow::Result<Self> {
        let this = Self { live: Live::default(), state: Mutex::default(), handover: options.handover.clone() };
        let inherited = this.handover.recall::<String>(NOTE).and_then(|text| Config::parse(&text).ok());
        match (inherited, &options.config) {
            (Some((config, _)), _) => this.live.store(Arc::new(config)),
            (None, Some(path)) => _ = this.read(path).await?,
            (None, None) => {}
        }
        Ok(this)
    }

    /// Returns whether the file has changed.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    async fn read(&self, path: &Path) -> anyhow::Result<bool> {
        let path = path.to_owned();
        let before = self.state.lock().stamp;
        let read =
            move || Some(Stamp::of(&path)).filter(|now| Some(*now) != before).map(|now| (now, Config::load(&path)));
        let Some((stamp, loaded)) = offload(read).await else { return Ok(false) };
        let mut state = self.state.lock();
        state.stamp = Some(stamp);
        let (config, warnings) = loaded.inspect_err(|error| {
            state.errors += 1;
            state.warnings = vec![format!("keeping the last good settings: {error:#}")];
        })?;
        state.warnings = warnings;
        self.handover.keep(NOTE, config.to_yaml());
        let old = self.live.swap(Arc::new(config));
        Ok(before.is_some() || old != self.live.load_full())
    }
}

impl Proxy {
    pub(super) async fn follow_config(self: Arc<Self>, path: PathBuf) {
        loop {
            if let Ok(true) = self.reporting_a_hang("the config file", self.settings.read(&path)).await {
                tracing::info!("applied the changes to {}", path.display());
            }
            self.pause().await;
        }
    }

    pub(super) async fn follow_credentials(self: Arc<Self>) {
        let reloader = &self.backends.reloader;
        let mut credentials = reloader.current();
        loop {
            self.reporting_a_hang("the credentials", reloader.reload()).await;
            let old = std::mem::replace(&mut credentials, reloader.current());
            if !Arc::ptr_eq(&old.upstream, &credentials.upstream) || old.problem != credentials.problem {
                self.backends.monitor.tell(HealthEvent::CredentialsChanged);
            }
            self.pause().await;
        }
    }

    /// Keeps the kubeconfigs that we write in step with the credentials, of which they hold `written`.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub(super) async fn follow_kubeconfigs(self: Arc<Self>, mut written: Option<Arc<Credentials>>) {
        loop {
            let this = self.clone();
            let rewritten = offload(move || this.serving.is_bypassed_by(&this.kubeconfig())).await;
            self.kubeconfig_rewritten.store(rewritten, Relaxed);
            let current = self.backends.reloader.current();
            let old = written.replace(current.clone());
            // A kubeconfig that the client rewrote is left as the evidence that it did.
            if !rewritten
                && old.is_none_or(|old| !Arc::ptr_eq(&old, &current))
                && let Err(error) = self.write_kubeconfigs().await
            {
                tracing::warn!("{error:#}");
            }
            self.pause().await;
        }
    }

    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub(super) async fn write_kubeconfigs(self: &Arc<Self>) -> anyhow::Result<()> {
        let this = self.clone();
        let credentials = self.backends.reloader.current();
        let write = move || {
            let Self { serving, options, .. } = &*this;
            if options.guarded {
                return keyring::write(&options.dir, &credentials);
            }
            serving.restore(&options.dir)?;
            serving.write_kubeconfig(&credentials, &this.kubeconfig(), 0o600)?;
            options.export.iter().try_for_each(|path| serving.write_kubeconfig(&credentials, path, 0o644))
        };
        offload(write).await
    }

    /// Each warning is logged when it appears, and stands in `status` for as long as it holds.
    pub(super) async fn log_warnings(self: Arc<Self>) {
        let mut warned = Vec::new();
        loop {
            let warnings = self.warnings();
            for warning in warnings.iter().filter(|warning| !warned.contains(*warning)) {
                tracing::warn!("{warning}");
            }
            warned = warnings;
            self.pause().await;
        }
    }

    pub(super) async fn pause(&self) {
        sleep(self.settings.live.load().reload_interval).await;
    }

    async fn reporting_a_hang<T>(&self, files: &'static str, look: impl Future<Output = T>) -> T {
        let mut look = std::pin::pin!(look);
        if let Ok(result) = tokio::time::timeout(HUNG_AFTER, &mut look).await {
            return result;
        }
        self.hung_files.lock().insert(files);
        let result = look.await;
        self.hung_files.lock().remove(files);
        result
    }
}
