//! Keeps the service account directory of a sidecar's pod: the kubelet's files, with the proxy's CA added.
//!
//! They are copies, since links would dangle in a container that another webhook gives this volume.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::state::ProxyState;
use crate::base::disk::{self, offload};

/// It is written last, so the directory is whole once it is there.
pub const AUTHORITY: &str = "ca.crt";

#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn follow(state: Arc<ProxyState>, from: PathBuf, to: PathBuf) {
    let mut has_failed = false;
    loop {
        let (shared, from, to) = (state.clone(), from.clone(), to.clone());
        let copied = offload(move || copy(&from, &to, &shared.serving.ca_pem)).await;
        if let Some(error) = copied.as_ref().err().filter(|_| !has_failed) {
            tracing::warn!("cannot copy the service account for the pod's other containers: {error}");
        }
        has_failed = copied.is_err();
        state.pause().await;
        // A caller with a token that the proxy has not read would be a stranger.
        state.backends.reloader.reload().await;
    }
}

/// Keeps each file's mode, so that nobody can read a token who could not before.
#[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
pub fn copy(from: &Path, to: &Path, own_ca: &str) -> io::Result<()> {
    let mut names: Vec<_> = from.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<_>>()?;
    names.sort_by_key(|name| name == AUTHORITY);
    for name in names {
        let (source, target) = (from.join(&name), to.join(&name));
        let metadata = source.metadata();
        let Some(metadata) = metadata.ok().filter(|metadata| metadata.is_file()) else { continue };
        let mut content = disk::read(&source)?;
        if name == AUTHORITY {
            // The cluster's stays first, for a program that reads only one, and stays at all for one that dials the
            // Service by name.
            content.extend(content.last().filter(|last| **last != b'\n').map(|_| b'\n'));
            content.extend(own_ca.bytes());
        }
        if disk::read(&target).ok().as_ref() != Some(&content) {
            disk::replace(&target, &content, metadata.permissions().mode() & 0o777)?;
        }
    }
    Ok(())
}
