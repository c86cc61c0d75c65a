//! Applies changes to the config file and the credentials while the proxy runs.

use std::path::Path;
use std::sync::Arc;

use super::{Options, Proxy};
use crate::config::{Config, Live};
use crate::disk::Stamp;
use crate::sync::Lock;

/// The last settings that were good, for a serving process that is restarted while the file is not.
const LAST_GOOD: &str = "config.last-good.yaml";

pub struct Settings {
    pub live: Live,
    pub state: Lock<State>,
}

#[derive(Default)]
pub struct State {
    stamp: Stamp,
    pub warnings: Vec<String>,
    pub errors: u64,
}

impl Settings {
    pub fn load(options: &Options) -> anyhow::Result<Self> {
        let this = Self { live: Live::default(), state: Lock::default() };
        let Some(path) = &options.config else { return Ok(this) };
        match this.read(path, &options.dir) {
            Err(_) if options.restarts > 0 => {
                this.live.store(Arc::new(Config::load(&options.dir.join(LAST_GOOD)).unwrap_or_default().0));
            }
            read => read?,
        }
        Ok(this)
    }

    fn read(&self, path: &Path, dir: &Path) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        state.stamp = Stamp::of(path);
        let (config, warnings) = Config::load(path).inspect_err(|error| {
            state.errors += 1;
            state.warnings = vec![format!("keeping the last good settings: {error:#}")];
        })?;
        let (copy, text) = (dir.join(LAST_GOOD), config.to_yaml());
        tokio::task::spawn_blocking(move || crate::disk::replace(&copy, text.as_bytes(), 0o600));
        state.warnings = warnings;
        self.live.store(Arc::new(config));
        Ok(())
    }
}

impl Proxy {
    pub(super) async fn follow_files(self: Arc<Self>) {
        let (keeper, mut warned) = (&self.backends.keeper, Vec::new());
        let mut credentials = keeper.current();
        loop {
            // Each is logged when it appears, and stands in `status` for as long as it holds.
            let warnings = self.warnings();
            warnings
                .iter()
                .filter(|warning| !warned.contains(*warning))
                .for_each(|warning| tracing::warn!("{warning}"));
            warned = warnings;
            tokio::time::sleep(self.settings.live.load().reload_interval).await;

            if let Some(path) =
                self.options.config.as_ref().filter(|path| Stamp::of(path) != self.settings.state.lock().stamp)
                && self.settings.read(path, &self.options.dir).is_ok()
            {
                tracing::info!("applied the changes to {}", path.display());
            }
            keeper.reload();
            let old = std::mem::replace(&mut credentials, keeper.current());
            if !Arc::ptr_eq(&old.upstream, &credentials.upstream) || old.problem != credentials.problem {
                self.backends.recheck();
            }
            // A kubeconfig that the client rewrote is left as the evidence that it did.
            if !Arc::ptr_eq(&old, &credentials) && !self.serving.is_bypassed_by(&self.kubeconfig()) {
                let this = self.clone();
                tokio::task::spawn_blocking(move || {
                    this.write_kubeconfigs().inspect_err(|error| tracing::warn!("{error:#}"))
                });
            }
        }
    }
}
