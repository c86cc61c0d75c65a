//! The settings in force: from the config file, or handed over by the previous serving process.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::options::Options;
use crate::base::config::{Config, Live};
use crate::base::disk::{Stamp, offload};
use crate::base::handover::Handover;

const NOTE: &str = "settings";

pub struct Settings {
    pub live: Live,
    pub state: Mutex<ConfigFileState>,
    handover: Handover,
}

#[derive(Default)]
pub struct ConfigFileState {
    /// `None` until this process has read the file.
    stamp: Option<Stamp>,
    pub warnings: Vec<String>,
    pub errors: u64,
}

impl Settings {
    /// Loads the settings that the previous serving process handed over, and otherwise the file.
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
    pub async fn read(&self, path: &Path) -> anyhow::Result<bool> {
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
