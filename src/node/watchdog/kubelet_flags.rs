//! Checks that a kubelet which was handed the proxy's kubeconfig runs with it. A later flag or drop-in can override it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::state::WatchdogState;
use crate::base::disk::offload;
use crate::base::terminal::plain;
use crate::node::client::{Client, KUBELET_UNIT};
use crate::node::detect::service::last_flag;
use crate::node::detect::systemd::{LoadedUnit, arguments_of};
use crate::node::files::state::KUBECONFIG;
use crate::node::host::Host;
use crate::node::route;
use crate::node::setup::Setup;

const INTERVAL: Duration = Duration::from_secs(2);

pub async fn verify(shared: Arc<WatchdogState>) {
    let mut verified = None;
    loop {
        let host = shared.host.clone();
        let setup = shared.setup.load_full();
        verified = offload(move || step(&host, &setup, verified)).await.unwrap_or_default();
        sleep(INTERVAL).await;
    }
}

/// Returns the kubelet's process if there is nothing wrong with it. systemd is not asked again while that lives.
fn step(host: &Host, setup: &Setup, verified: Option<u32>) -> Result<Option<u32>> {
    if let Some(pid) = verified.filter(|pid| !arguments_of(*pid).is_empty()) {
        return Ok(Some(pid));
    }
    if !route::is_proxied(host, Client::Kubelet) {
        return Ok(None);
    }
    let Some(pid) = LoadedUnit::ask(KUBELET_UNIT)?.and_then(|unit| unit.pid) else { return Ok(None) };
    let arguments = arguments_of(pid);
    let Some(named) = last_flag(&arguments, "--kubeconfig") else { return Ok(None) };
    if Path::new(named) == setup.state_dir.join(KUBECONFIG) {
        return Ok(Some(pid));
    }
    let Some(_lock) = host.try_lock()? else { return Ok(None) };
    // It may have been restarted meanwhile.
    if route::is_proxied(host, Client::Kubelet) && arguments_of(pid) == arguments {
        let reason = format!("its unit gives it --kubeconfig={named} after the proxy's");
        tracing::error!("the kubelet runs DIRECT, because {}", plain(&reason));
        route::record_direct_start(host, &reason)?;
    }
    Ok(None)
}
