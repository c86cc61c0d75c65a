//! What each of the pod's containers leaves for the next, in a volume that they share.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

const FILE: &str = "progress.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeProgress {
    UpToDate,
    NeedsChange(TurnFacts),
    Failed(String),
}

/// What a container with no sight of the host needs in order to wait for a turn.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TurnFacts {
    /// The kubelet's API server. The Service's address needs kube-proxy, which may itself wait for the relay's port.
    pub server: Option<String>,
    pub is_control_plane: bool,
}

impl NodeProgress {
    pub fn load(dir: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(dir.join(FILE)).context("the step before has left nothing")?)?)
    }

    pub fn store(&self, dir: &Path) -> Result<()> {
        crate::base::disk::replace(&dir.join(FILE), &serde_json::to_vec(self)?, 0o644)
            .context("cannot write the pod's volume")
    }
}
