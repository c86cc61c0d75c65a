//! Applies changes to the config file and the credentials while the proxy runs.
//!
//! Each set of files has its own task, since each may be on its own disk, and one that hangs must not stop the others.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::state::ProxyState;
use crate::base::disk::offload;
use crate::health::HealthEvent;
use crate::k8s::credentials::{Credentials, keyring};

/// Reading a few small files for longer than this is reported as a hung disk.
const HUNG_AFTER: Duration = Duration::from_secs(5);

pub async fn follow_config(state: Arc<ProxyState>, path: PathBuf) {
    loop {
        if let Ok(true) = report_if_hung(&state, "the config file", state.settings.read(&path)).await {
            tracing::info!("applied the changes to {}", path.display());
        }
        state.pause().await;
    }
}

pub async fn follow_credentials(state: Arc<ProxyState>) {
    let reloader = &state.backends.reloader;
    let mut credentials = reloader.current();
    loop {
        report_if_hung(&state, "the credentials", reloader.reload()).await;
        let old = std::mem::replace(&mut credentials, reloader.current());
        if !Arc::ptr_eq(&old.upstream, &credentials.upstream) || old.problem != credentials.problem {
            state.backends.monitor.send(HealthEvent::CredentialsChanged);
        }
        state.pause().await;
    }
}

/// Keeps the kubeconfigs that we write in step with the credentials. `written` is what they hold at the start.
#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn follow_kubeconfigs(state: Arc<ProxyState>, mut written: Option<Arc<Credentials>>) {
    loop {
        let shared = state.clone();
        let rewritten = offload(move || shared.serving.is_bypassed_by(&shared.kubeconfig())).await;
        state.kubeconfig_rewritten.store(rewritten, Relaxed);
        let current = state.backends.reloader.current();
        let old = written.replace(current.clone());
        // A kubeconfig that the client rewrote is left as the evidence that it did.
        if !rewritten
            && old.is_none_or(|old| !Arc::ptr_eq(&old, &current))
            && let Err(error) = write_kubeconfigs(&state, false).await
        {
            tracing::warn!("{error:#}");
        }
        state.pause().await;
    }
}

#[expect(clippy::disallowed_methods, reason = "offloaded")]
async fn write_kubeconfigs(state: &Arc<ProxyState>, is_first: bool) -> anyhow::Result<()> {
    let state = state.clone();
    let credentials = state.backends.reloader.current();
    let write = move || {
        let ProxyState { serving, options, .. } = &*state;
        if options.guarded {
            return keyring::write(&options.dir, &credentials);
        }
        serving.restore(&options.dir)?;
        // The client may have rewritten it since the last look.
        let path = state.kubeconfig();
        serving.write_kubeconfig(&credentials, &path, 0o600, || !is_first && serving.is_bypassed_by(&path))?;
        if let Some(path) = &options.export {
            serving.write_kubeconfig(&credentials, path, 0o644, || false)?;
        }
        Ok(())
    };
    offload(write).await
}

/// A client that has a kubeconfig from an earlier start can be served, though the disk is full or read-only.
#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn write_first_kubeconfigs(state: &Arc<ProxyState>) -> anyhow::Result<()> {
    let Err(error) = write_kubeconfigs(state, true).await else { return Ok(()) };
    let path = state.kubeconfig();
    if !offload(move || path.is_file()).await {
        return Err(error);
    }
    tracing::warn!("{error:#}");
    Ok(())
}

async fn report_if_hung<T>(state: &ProxyState, files: &'static str, read: impl Future<Output = T>) -> T {
    let mut read = std::pin::pin!(read);
    if let Ok(result) = tokio::time::timeout(HUNG_AFTER, &mut read).await {
        return result;
    }
    state.hung_files.lock().insert(files);
    let result = read.await;
    state.hung_files.lock().remove(files);
    result
}
